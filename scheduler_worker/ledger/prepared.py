"""The statements of every turn, which SQLAlchemy compiles once and the driver then runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa


class Prepared:
    """Running them through SQLAlchemy would cost more than the work that SQLite does.

    Values reach the driver as they are, so the statement's columns must have no types.
    """

    def __init__(self, statement: sa.ClauseElement, dialect: sa.Dialect) -> None:
        compiled = statement.compile(dialect=dialect)
        assert isinstance(compiled, sa.sql.compiler.SQLCompiler)
        self._sql = compiled.string
        self._order = compiled.positiontup

    def run(self, connection: sa.Connection, rows: Sequence[Mapping[str, Any]] = ()) -> Any:
        """Once for each of `rows` or else just once. Returns the first row of any result."""
        if not connection.in_transaction():
            connection.begin()
        driver, cursor = connection.connection, None
        try:
            cursor = driver.cursor()
            if rows:
                cursor.executemany(self._sql, [self._arranged(row) for row in rows])
            else:
                cursor.execute(self._sql)
            return next(iter(cursor.fetchall()), None) if cursor.description else None
        except connection.dialect.loaded_dbapi.Error as error:
            is_lost = connection.dialect.is_disconnect(error, driver, cursor)
            raise sa.exc.DBAPIError(None, None, error, connection_invalidated=is_lost) from None

    def _arranged(self, row: Mapping[str, Any]) -> Any:
        return row if self._order is None else [row[name] for name in self._order]
