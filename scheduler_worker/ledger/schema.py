"""The tables, and the form that a record takes in them."""

import json
from importlib import resources
from threading import Lock

import msgspec
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from scheduler_worker.ledger.errors import LedgerUnavailable
from scheduler_worker.model.records import Aggregate, Claim, HostType, Record

REVISION = "0001"

head = sa.table(
    "scheduler_head",
    sa.column("ledger_id"),
    sa.column("sequence"),
    # Tombstones up to this sequence are gone.
    sa.column("purged_to"),
)
records = sa.table(
    "scheduler_records",
    sa.column("kind"),
    # Bytes, so that no database folds case, pads with spaces or refuses a character.
    sa.column("id"),
    sa.column("sequence"),
    # JSON, or NULL for a tombstone, which tells other workers that the record is gone.
    sa.column("body"),
    sa.column("written_at"),
)
version = sa.table("scheduler_version", sa.column("version_num"))

KINDS: dict[str, type[Record]] = {"claim": Claim, "aggregate": Aggregate, "host_type": HostType}
KIND_NAMES = {kind: name for name, kind in KINDS.items()}

# Alembic keeps the migration in progress in module globals.
_alembic_lock = Lock()


# Whatever a JSON message can carry must be storable, or one odd name would fail every turn.
# That includes half a surrogate pair and infinity, which msgspec's own encoder does not keep.
def encode_id(record_id: str) -> bytes:
    return record_id.encode(errors="surrogatepass")


def decode_id(stored: bytes) -> str:
    return str(stored, errors="surrogatepass")


def encode_body(record: Record) -> str:
    return json.dumps(msgspec.to_builtins(record))


def decode_body(kind: type[Record], body: str) -> Record:
    return msgspec.convert(json.loads(body), kind, str_keys=True)


def upgrade(connection: sa.Connection) -> None:
    config = Config(attributes={"connection": connection, "version_table": version.name})
    scripts = resources.files("scheduler_worker.ledger") / "migrations"
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    with _alembic_lock:
        try:
            command.upgrade(config, REVISION)
        except CommandError:
            check(connection)
            raise


def check(connection: sa.Connection) -> None:
    """Refuse a database whose tables are not the ones that this release reads."""
    found = None
    if sa.inspect(connection).has_table(version.name):
        found = connection.scalar(sa.select(version.c.version_num))
    if found is None:
        raise LedgerUnavailable("The ledger has no tables yet: run 'scheduler-manage db sync'.")
    if found != REVISION:
        raise LedgerUnavailable(
            f"The ledger has schema {found}, and this release needs {REVISION}: "
            "run the newest release everywhere, and its 'scheduler-manage db sync'."
        )
