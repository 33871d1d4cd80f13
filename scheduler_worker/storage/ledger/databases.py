"""All that differs between SQLite, PostgreSQL and MariaDB."""

import fcntl
import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite

from scheduler_worker.model.errors import ConfigError, OptionFault
from scheduler_worker.storage.ledger.errors import LedgerUnavailable, MigrationUnderWay, detail_of
from scheduler_worker.storage.ledger.migration_lease import migration_lease
from scheduler_worker.storage.ledger.prepared import Prepared, PreparedBulkInsert, driver_cursor
from scheduler_worker.storage.ledger.schema import records

_KEY = ("kind", "id_digest")
_REPLACED = ("sequence", "body", "written_at")
# A transaction that has waited for the head row must see what the row's last holder wrote.
_ISOLATION = "READ COMMITTED"
# SQLite starts its write-ahead log afresh after 1,000 pages, which is a little less than this.
_USUAL_LOG_BYTES = 4 << 20
# A migration converts records between two of its statements, which may take this long.
_MIGRATION_IDLE_SECONDS = 600
# Migrations on one PostgreSQL database take turns by this advisory lock. The number is arbitrary.
_MIGRATION_LOCK = 0x5C4ED


class Database(ABC):
    """One database, set up so that no wait on it outlasts a few times `timeout` seconds."""

    DRIVER: ClassVar[str]

    def __init__(self, url: sa.URL, timeout: float) -> None:
        self.url = url.set(drivername=self.DRIVER)
        self.timeout = timeout
        self.engine = sa.create_engine(self.url, hide_parameters=True, **self.engine_options())

    @abstractmethod
    def engine_options(self) -> dict[str, Any]: ...

    def session_settings(self) -> list[str]:
        """The statements to run on each new connection."""
        return []

    def inserting(self, statement: sa.Insert) -> Prepared:
        """Prepare an INSERT of whole rows. The dialect is only known after the first connection."""
        return Prepared(statement, self.engine.dialect)

    @abstractmethod
    def upsert(self) -> sa.Insert:
        """A statement that adds or replaces a record."""

    @abstractmethod
    def is_conflict(self, error: Any) -> bool:
        """Whether the driver's error means only that another transaction came first.

        Any other error ends the connection, as the next one may reach a server that can write.
        """

    def is_detached(self, connection: sa.Connection) -> bool:
        """Whether the connection is to a file that has since been deleted or replaced."""
        return False

    def server_time(self, connection: sa.Connection) -> float | None:
        """The time by the server's clock, in seconds since the epoch. SQLite has no clock."""
        return None

    def vacuum(self, tables: Sequence[str]) -> None:  # noqa: B027
        """Let new rows take the space of deleted ones, where that does not happen at once."""

    def compact(self, tables: Sequence[str]) -> None:  # noqa: B027
        """Have a server write the tables anew, which gives their unused space back to its disk."""

    def connect(self) -> sa.Connection:
        try:
            connection = self.engine.connect()
        except sa.exc.SQLAlchemyError:
            raise
        except Exception as error:
            # PyMySQL raises built-in errors for an unknown option or a missing certificate.
            raise LedgerUnavailable("The ledger is unavailable.", detail_of(error)) from None
        try:
            for statement in self.session_settings():
                connection.exec_driver_sql(statement)
            connection.commit()
        except BaseException:
            connection.close()
            raise
        return connection

    @contextmanager
    def migration(self) -> Iterator[sa.Connection]:
        """A transaction in which to change the tables. Other migrations wait until it ends."""
        with self.connect() as connection, connection.begin():
            yield connection


class SQLite(Database):
    """A commit waits for the disk if it `is_durable`. Otherwise a power cut may undo it."""

    DRIVER = "sqlite+pysqlite"

    def __init__(self, url: sa.URL, timeout: float, is_durable: bool = True) -> None:
        super().__init__(url, timeout)
        self._is_durable = is_durable

    @functools.cached_property
    def path(self) -> Path | None:
        name = self.url.database
        return Path(name) if name and name != ":memory:" else None

    def engine_options(self) -> dict[str, Any]:
        return {
            # A database in memory lives only as long as its one connection.
            "poolclass": sa.NullPool if self.path else sa.StaticPool,
            "connect_args": {"timeout": self.timeout, "check_same_thread": False},
        }

    def session_settings(self) -> list[str]:
        return [
            "PRAGMA journal_mode = WAL",
            f"PRAGMA synchronous = {'FULL' if self._is_durable else 'NORMAL'}",
            # The write-ahead log would otherwise keep the largest size that it ever had.
            f"PRAGMA journal_size_limit = {_USUAL_LOG_BYTES}",
        ]

    def upsert(self) -> sa.Insert:
        return _on_conflict_replace(sqlite.insert(records))

    def is_conflict(self, error: Any) -> bool:
        return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")

    def connect(self) -> sa.Connection:
        connection = super().connect()
        connection.info["inode"] = self._inode()
        return connection

    def is_detached(self, connection: sa.Connection) -> bool:
        return bool(connection.info["inode"] != self._inode())

    def _inode(self) -> int | None:
        try:
            return self.path.stat().st_ino if self.path else None
        except OSError:
            return None

    @contextmanager
    def migration(self) -> Iterator[sa.Connection]:
        with self.sole_migrator(), super().migration() as connection:
            # The driver opens no transaction for DDL, so a crash would leave half the tables.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def sole_migrator(self) -> Iterator[None]:
        """Let one process at a time set the file up, as SQLite's switch to WAL takes no turns."""
        if self.path is None:
            yield
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        directory = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            yield
        finally:
            os.close(directory)


class Server(Database):
    """A database across the network."""

    def __init__(self, url: sa.URL, timeout: float) -> None:
        super().__init__(url, timeout)
        sa.event.listen(self.engine, "handle_error", self._hang_up)

    def _hang_up(self, context: sa.engine.ExceptionContext) -> None:
        """Close a connection whose COMMIT or ROLLBACK is refused, as by a cut-off Galera node."""
        ends_transaction = context.connection is not None and context.statement is None
        if ends_transaction and not self.is_conflict(context.original_exception):
            context.is_disconnect = True

    @property
    def seconds(self) -> int:
        return math.ceil(self.timeout)

    @abstractmethod
    def driver_options(self) -> dict[str, Any]:
        """The driver's connection options, which must limit the wait for a dead server."""

    def engine_options(self) -> dict[str, Any]:
        return {
            "poolclass": sa.NullPool,
            "pool_reset_on_return": None,
            "isolation_level": _ISOLATION,
            "connect_args": {"connect_timeout": self.seconds, **self.driver_options()},
        }


class PostgreSQL(Server):
    """Every setting is made for one transaction, as a pooler may swap the session after each."""

    DRIVER = "postgresql+psycopg"
    # These are the SQLSTATEs of a serialisation failure, a deadlock and a lock time-out.
    CONFLICTS = ("40001", "40P01", "55P03")

    def __init__(self, url: sa.URL, timeout: float) -> None:
        super().__init__(url, timeout)
        # This must precede SQLAlchemy's first queries: a pooler with no server never answers them.
        sa.event.listen(self.engine, "connect", self._bound_waits, insert=True)
        sa.event.listen(self.engine, "begin", self._begin)

    def engine_options(self) -> dict[str, Any]:
        # The driver's own BEGIN would leave the time-outs to a round trip of their own.
        return super().engine_options() | {"isolation_level": "AUTOCOMMIT"}

    def _begin(self, connection: sa.Connection) -> None:
        try:
            with driver_cursor(connection) as cursor:
                cursor.execute(
                    f"BEGIN ISOLATION LEVEL {_ISOLATION};"
                    "SELECT extract(epoch FROM pg_postmaster_start_time()),"
                    f"set_config('idle_in_transaction_session_timeout', '{self.seconds}s', true),"
                    f"set_config('lock_timeout', '{self.seconds}s', true),"
                    f"set_config('statement_timeout', '{2 * self.seconds}s', true)"
                )
                started_at, *_ = cursor.set_result(-1).fetchone()
            # A pooler's connection outlives a failover to a server with another history.
            if connection.info.setdefault("server_started_at", started_at) != started_at:
                reason = ConnectionError("the server behind the pooler was restarted or replaced")
                raise sa.exc.DBAPIError(None, None, reason, connection_invalidated=True)
        except BaseException:
            # With no transaction begun, each later statement would be committed on its own.
            connection.close()
            raise

    def _bound_waits(self, connection: Any, record: object) -> None:
        """libpq has no read time-out, and the kernel of a frozen server still answers TCP."""
        connection.wait = functools.partial(connection.wait, timeout=3 * self.seconds)

    def driver_options(self) -> dict[str, Any]:
        return {
            "prepare_threshold": None,
            "tcp_user_timeout": self.seconds * 1000,
            "keepalives_idle": self.seconds,
            "keepalives_interval": 1,
        }

    @contextmanager
    def migration(self) -> Iterator[sa.Connection]:
        with super().migration() as connection:
            idle_limit = f"idle_in_transaction_session_timeout = '{_MIGRATION_IDLE_SECONDS}s'"
            connection.exec_driver_sql(f"SET LOCAL {idle_limit}")
            try:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            except sa.exc.DBAPIError as error:
                if self.is_conflict(error.orig):
                    raise MigrationUnderWay from None
                raise
            yield connection

    def server_time(self, connection: sa.Connection) -> float:
        return float(connection.exec_driver_sql("SELECT extract(epoch FROM now())").scalar_one())

    def vacuum(self, tables: Sequence[str]) -> None:
        """Autovacuum comes only once a minute, in which a flood may write gigabytes."""
        self._outside_a_transaction(f"VACUUM (SKIP_LOCKED) {', '.join(tables)}")

    def compact(self, tables: Sequence[str]) -> None:
        self._outside_a_transaction(f"VACUUM FULL {', '.join(tables)}")

    def _outside_a_transaction(self, statement: str) -> None:
        with self.connect() as connection, driver_cursor(connection) as cursor:
            cursor.execute(statement)

    def inserting(self, statement: sa.Insert) -> Prepared:
        return PreparedBulkInsert(statement, self.engine.dialect)

    def upsert(self) -> sa.Insert:
        return _on_conflict_replace(postgresql.insert(records))

    def is_conflict(self, error: Any) -> bool:
        return getattr(error, "sqlstate", None) in self.CONFLICTS


class MariaDB(Server):
    DRIVER = "mysql+pymysql"
    # These errors are a changed record, a lock time-out, and a deadlock or a conflict in Galera.
    CONFLICTS = (1020, 1205, 1213)

    def driver_options(self) -> dict[str, Any]:
        # These are longer than the wait for a lock, so that the server ends that wait itself.
        return {"read_timeout": 2 * self.seconds, "write_timeout": 2 * self.seconds}

    def session_settings(self) -> list[str]:
        # MySQL lacks the second setting, and skips a comment that MariaDB runs.
        return [
            f"SET SESSION innodb_lock_wait_timeout = {self.seconds}"
            f" /*M! , idle_transaction_timeout = {self.seconds} */"
        ]

    @contextmanager
    def migration(self) -> Iterator[sa.Connection]:
        with self._alone_in_the_cluster(), super().migration() as connection:
            connection.exec_driver_sql(
                f"SET SESSION lock_wait_timeout = {self.seconds}"
                f" /*M! , idle_transaction_timeout = {_MIGRATION_IDLE_SECONDS} */"
            )
            self._wait_for_other_migrations(connection)
            yield connection

    @contextmanager
    def _alone_in_the_cluster(self) -> Iterator[None]:
        with self.connect() as connection, ExitStack() as held:
            galera = connection.exec_driver_sql("SHOW VARIABLES LIKE 'wsrep_on'").first()
            connection.rollback()
            if galera and galera.Value == "ON":
                held.enter_context(migration_lease(connection, self.timeout, self.is_conflict))
            yield

    def _wait_for_other_migrations(self, connection: sa.Connection) -> None:
        """The lock lasts until the connection closes, so it outlives the commits that DDL makes."""
        locking = f"SELECT GET_LOCK(CONCAT('scheduler-', MD5(DATABASE())), {self.seconds})"
        try:
            is_ours = connection.exec_driver_sql(locking).scalar_one()
        except sa.exc.NotSupportedError:
            return  # Some releases of Galera have no such locks.
        if not is_ours:
            raise MigrationUnderWay

    def server_time(self, connection: sa.Connection) -> float:
        return float(connection.exec_driver_sql("SELECT UNIX_TIMESTAMP()").scalar_one())

    def compact(self, tables: Sequence[str]) -> None:
        # OPTIMIZE TABLE does the same, but reports a failure as a row of its result.
        with self.connect() as connection:
            for table in tables:
                connection.exec_driver_sql(f"ALTER TABLE {table} FORCE")

    def upsert(self) -> sa.Insert:
        insert = mysql.insert(records)
        return insert.on_duplicate_key_update({name: insert.inserted[name] for name in _REPLACED})

    def is_conflict(self, error: Any) -> bool:
        return bool(error.args) and error.args[0] in self.CONFLICTS


def _on_conflict_replace(insert: sqlite.Insert | postgresql.Insert) -> sa.Insert:
    replaced = {name: insert.excluded[name] for name in _REPLACED}
    return insert.on_conflict_do_update(index_elements=_KEY, set_=replaced)


_DATABASES: dict[str, type[Database]] = {
    "sqlite": SQLite,
    "postgresql": PostgreSQL,
    "mysql": MariaDB,
    "mariadb": MariaDB,
}


def database_at(url: str, timeout: float) -> Database:
    """Errors never quote the URL, which may hold a password."""
    try:
        parsed = sa.make_url(url)
        kind = _DATABASES[parsed.get_backend_name()]
        if kind is SQLite or "@" not in f"{parsed.host}{parsed.database}":
            return kind(parsed, timeout)
        # The rest of the password would be logged as the name of a host that cannot be reached.
        fault = "has an @ in its password, which must be written %40"
    except (KeyError, ValueError, sa.exc.ArgumentError):
        fault = "is not a URL of SQLite (sqlite:///PATH), PostgreSQL or MariaDB"
    except ImportError as error:
        fault = f"needs the Python package {error.name or 'of its driver'}, which is not installed"
    raise ConfigError(OptionFault("ledger", "connection", fault, separator=" "))
