"""Connects to one of Nova's databases. No error here quotes the URL, which has a password."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from scheduler_worker.model.errors import ConfigError, SchedulerUnavailable

# A URL may name any driver that Nova's environment has. We use those that our extras install.
_DRIVERS = {
    "sqlite": "sqlite+pysqlite",
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
    "postgresql": "postgresql+psycopg",
}
# These time-outs apply unless the URL sets its own. Without any, the drivers wait for ever.
_DEFAULT_PARAMETERS = {
    "mysql+pymysql": {"connect_timeout": "10", "read_timeout": "60", "write_timeout": "60"},
    "postgresql+psycopg": {"connect_timeout": "10", "tcp_user_timeout": "60000"},
}


def db_time(seconds: float) -> datetime:
    """Converts a Unix time to the naive UTC datetime that Nova's tables use."""
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)


class Database:
    """One of Nova's databases, which is not connected to until it is used.

    `name` is what errors call it. `options` is a config section such as `[database]`, and `schema`
    has the tables and columns that the database must have.
    """

    def __init__(self, name: str, url: str, options: Any, schema: sa.MetaData) -> None:
        self._name = name
        self._schema = schema
        try:
            self._engine = sa.create_engine(
                _for_our_driver(url, options.connection_parameters),
                # Each query must see all that was committed before it.
                isolation_level="AUTOCOMMIT",
                pool_pre_ping=True,
                pool_recycle=options.connection_recycle_time,
            )
        except (KeyError, ValueError, sa.exc.ArgumentError):
            raise ConfigError(
                f"{name}: is not a valid URL of MariaDB, SQLite or PostgreSQL "
                "(an @ in a password must be written %40)"
            ) from None
        except ImportError as error:
            raise ConfigError(f"{name}: needs the Python package {error.name}") from None
        sync_wait = options.mysql_wsrep_sync_wait
        if sync_wait is not None and self._engine.name == "mysql":
            setting = f"SET SESSION wsrep_sync_wait = {sync_wait:d}"
            sa.event.listen(self._engine, "connect", lambda opened, _: opened.query(setting))

    @contextlib.contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """Yields a connection in autocommit mode.

        A bad schema or URL parameter raises ConfigError. Any other failure of the database raises
        SchedulerUnavailable.
        """
        with self._translate_outages(), self._open() as connection:
            try:
                yield connection
            except sa.exc.DBAPIError as error:
                if not error.connection_invalidated:
                    self._check_schema(connection)
                raise

    def check_schema(self) -> None:
        with self._translate_outages(), self._open() as connection:
            self._check_schema(connection)

    def close(self) -> None:
        self._engine.dispose()

    def _open(self) -> sa.Connection:
        try:
            return self._engine.connect()
        except (TypeError, OSError) as error:  # A parameter is unknown, or a file is unreadable.
            raise ConfigError(f"{self._name}: its parameters cannot be used: {error}") from None

    @contextlib.contextmanager
    def _translate_outages(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            raise SchedulerUnavailable(f"{self._name}: {error.orig}") from None

    def _check_schema(self, connection: sa.Connection) -> None:
        if missing := list(_missing(self._schema, sa.inspect(connection))):
            raise ConfigError(
                f"{self._name}: cannot read this schema, which has no {', '.join(missing)}. "
                "The bridge knows Nova's from Yoga (25) to 34"
            ) from None


def _for_our_driver(text: str, parameters: str) -> sa.URL:
    url = sa.make_url(text).update_query_string(parameters)
    driver = _DRIVERS[url.get_backend_name()]
    if url.host and "@" in f"{url.host}{url.database}":
        raise ValueError("the rest of the password would be logged as the name of the host")
    query = {**_DEFAULT_PARAMETERS.get(driver, {}), **url.query}
    # This parameter names a SQLAlchemy plug-in that only Nova's environment has,
    # such as DevStack's.
    query.pop("plugin", None)
    return url.set(drivername=driver, query=query)


def _missing(schema: sa.MetaData, inspector: sa.Inspector) -> Iterator[str]:
    for name, table in schema.tables.items():
        if inspector.has_table(name):
            found = {column["name"] for column in inspector.get_columns(name)}
            yield from (f"column {column}" for column in table.c if column.name not in found)
        else:
            yield f"table {name}"
