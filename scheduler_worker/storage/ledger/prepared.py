"""Statements that every decision runs. SQLAlchemy compiles them once, and the driver runs them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import sqlalchemy as sa


@contextmanager
def driver_cursor(connection: sa.Connection) -> Iterator[Any]:
    """The driver's own cursor, whose errors are raised as SQLAlchemy would raise them."""
    driver, cursor = connection.connection, None
    try:
        cursor = driver.cursor()
        yield cursor
    except connection.dialect.loaded_dbapi.Error as error:
        is_lost = connection.dialect.is_disconnect(error, driver, cursor)
        raise sa.exc.DBAPIError(None, None, error, connection_invalidated=is_lost) from None


class Prepared:
    """A compiled statement. Running it through SQLAlchemy would cost more than SQLite's own work.

    Values reach the driver as they are, so the statement's columns must have no types.
    """

    def __init__(self, statement: sa.ClauseElement, dialect: sa.Dialect) -> None:
        compiled = statement.compile(dialect=dialect)
        assert isinstance(compiled, sa.sql.compiler.SQLCompiler)
        self._sql = compiled.string
        self._order = compiled.positiontup
        # These are the values that the statement came with, such as that of its LIMIT.
        self._constants = {name: bind.value for bind, name in compiled.bind_names.items()}

    def run(self, connection: sa.Connection, *rows: Mapping[str, Any]) -> Sequence[Sequence[Any]]:
        """Run the statement for each of `rows`, or once if there are none. Returns its result."""
        if not connection.in_transaction():
            connection.begin()
        with driver_cursor(connection) as cursor:
            if len(rows) > 1:
                cursor.executemany(self._sql, list(map(self._parameters, rows)))
            else:
                cursor.execute(self._sql, *map(self._parameters, rows))
            return cursor.fetchall() if cursor.description else ()

    def _parameters(self, row: Mapping[str, Any]) -> Any:
        values = {**self._constants, **row}
        return values if self._order is None else [values[name] for name in self._order]


class PreparedBulkInsert(Prepared):
    """An INSERT that sends many rows as one JSON value, as psycopg would run it once for each."""

    def __init__(self, statement: sa.Insert, dialect: sa.Dialect) -> None:
        super().__init__(statement, dialect)
        names, row_type = statement.table.c.keys(), sa.text(f"NULL::{statement.table}")
        rows = sa.func.json_populate_recordset(row_type, sa.bindparam("rows")).table_valued(*names)
        self._from_json = Prepared(statement.from_select(names, sa.select(rows)), dialect)

    def run(self, connection: sa.Connection, *rows: Mapping[str, Any]) -> Sequence[Sequence[Any]]:
        if len(rows) == 1:
            return super().run(connection, *rows)
        plain = [
            {name: rf"\x{x.hex()}" if isinstance(x, bytes) else x for name, x in row.items()}
            for row in rows
        ]
        return self._from_json.run(connection, {"rows": msgspec.json.encode(plain).decode()})
