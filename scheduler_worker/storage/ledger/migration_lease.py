"""Lets one migration at a time run on a Galera cluster, whose locks hold on one node only.

The turn is a row, since the cluster lets only one node insert a key. Its holder renews it, and a
row that was left by a killed process is taken away.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator

import sqlalchemy as sa

from scheduler_worker.storage.ledger.errors import MigrationUnderWay

LEASE_SECONDS = 30
_RETRY_SECONDS = 0.2

_lease = sa.Table(
    "scheduler_migration_lease",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("holder", sa.String(32), nullable=False),
    sa.Column("renewed_at", sa.BigInteger, nullable=False),
    mysql_engine="InnoDB",
)
_NOW = sa.func.unix_timestamp()


@contextlib.contextmanager
def migration_lease(
    connection: sa.Connection, timeout: float, is_conflict: Callable[[object], bool]
) -> Iterator[None]:
    """Holds the lease for the block, on a connection that is used for nothing else meanwhile."""
    # Another node's write aborts an open transaction, and then even its ROLLBACK fails.
    connection.execution_options(isolation_level="AUTOCOMMIT")
    holder, deadline = secrets.token_hex(16), time.monotonic() + timeout
    while not _take(connection, holder, is_conflict):
        if time.monotonic() > deadline:
            raise MigrationUnderWay
        time.sleep(_RETRY_SECONDS)

    is_done = threading.Event()
    keeper = threading.Thread(target=_keep, args=[connection, holder, is_done], daemon=True)
    keeper.start()
    try:
        yield
    finally:
        is_done.set()
        keeper.join()


def _take(connection: sa.Connection, holder: str, is_conflict: Callable[[object], bool]) -> bool:
    try:
        if not sa.inspect(connection).has_table(_lease.name):
            connection.execute(sa.schema.CreateTable(_lease, if_not_exists=True))
        connection.execute(_lease.delete().where(_lease.c.renewed_at < _NOW - LEASE_SECONDS))
        connection.execute(_lease.insert().values(id=1, holder=holder, renewed_at=_NOW))
    except sa.exc.DBAPIError as error:
        if not (isinstance(error, sa.exc.IntegrityError) or is_conflict(error.orig)):
            raise
        return False
    return True


def _keep(connection: sa.Connection, holder: str, is_done: threading.Event) -> None:
    """Renews the lease until the migration is done, and then gives it up."""
    is_ours = _lease.c.holder == holder
    while not is_done.wait(LEASE_SECONDS / 10):
        _try_to_run(connection, _lease.update().where(is_ours).values(renewed_at=_NOW))
    _try_to_run(connection, _lease.delete().where(is_ours))


def _try_to_run(connection: sa.Connection, statement: sa.Executable) -> None:
    """A renewal that fails is soon tried again, and a lease that is not given up runs out."""
    with contextlib.suppress(sa.exc.SQLAlchemyError):
        connection.execute(statement)
