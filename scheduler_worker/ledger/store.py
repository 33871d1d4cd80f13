"""A store of records that workers read and write in turns.

A turn starts by raising the sequence in the one head row, so the database lets no other turn
start until this one ends. Each record carries the sequence of the turn that wrote it, so a
worker catches up by reading those above the last sequence that it saw.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import sqlalchemy as sa

from scheduler_worker.ledger import schema
from scheduler_worker.ledger.databases import SQLite, database_at
from scheduler_worker.ledger.errors import LedgerConflict, LedgerUnavailable
from scheduler_worker.ledger.prepared import Prepared
from scheduler_worker.ledger.schema import head, records
from scheduler_worker.model.records import Changes, News

LOG = logging.getLogger(__name__)

# Tombstones are kept at least this long. A worker that is further behind reads everything.
TOMBSTONE_SECONDS = 60.0

_ADVANCE = sa.update(head).values(sequence=head.c.sequence + sa.literal_column("1"))
_READ = sa.select(records.c.kind, records.c.id, records.c.body)
_READ_ALL = _READ.where(records.c.body.is_not(None))
_READ_SINCE = _READ.where(records.c.sequence > sa.bindparam("position"))
_NO_NEWS = News()


class _Head(NamedTuple):
    ledger_id: str
    sequence: int
    purged_to: int


class Turn:
    """One worker's sole use of the ledger. What it writes is stored when the turn ends."""

    def __init__(self, news: News, is_rewound: bool) -> None:
        self.news = news
        # The ledger was replaced or set back, so a record that it lacks may never have ended.
        self.is_rewound = is_rewound
        self.written: Changes = {}

    def write(self, changes: Changes) -> None:
        self.written.update(changes)


class Ledger:
    """One worker's view of the store. Any thread may use it, but only one at a time."""

    def __init__(self, url: str, timeout: float = 10) -> None:
        self.id: str | None = None
        self._database = database_at(url, timeout)
        self._connection: sa.Connection | None = None
        # The sequence up to which this worker has seen everything.
        self._position = 0
        self._must_read_all = True
        # The position at the last purge: the next one removes the tombstones up to it.
        self._purge_to = 0
        self._purge_at = 0.0

    @property
    def is_sqlite(self) -> bool:
        return isinstance(self._database, SQLite)

    def migrate(self) -> None:
        """Create the tables, or bring them up to this release."""
        try:
            with self._database.migration() as connection:
                schema.upgrade(connection)
        except (sa.exc.SQLAlchemyError, OSError) as error:
            raise LedgerUnavailable("The ledger cannot be set up.", _detail(error)) from None

    @contextmanager
    def turn(self) -> Iterator[Turn]:
        """Wait for the ledger, catch up, and store all that the block writes or none of it.

        After a turn that fails, the next one brings the same news again. If the failed one was
        stored after all, as when a connection breaks during the commit, it brings that too.
        """
        was_connected = self._connection is not None
        try:
            connection = self._connection or self._connect()
            current = self._advance(connection)
            turn = Turn(self._news(connection, current), self._is_rewound(current))
            yield turn
            self._finish(connection, current, turn.written)
        except sa.exc.SQLAlchemyError as error:
            raise self._failure(error, was_connected) from None
        except BaseException:
            self._roll_back()
            raise

    def close(self) -> None:
        self._disconnect()
        self._database.engine.dispose()

    def _connect(self) -> sa.Connection:
        self._connection = connection = self._database.connect()
        try:
            schema.check(connection)
        except BaseException:
            self._disconnect()
            raise
        # Only now does the dialect know what the server can do.
        dialect = connection.dialect
        returning = [_ADVANCE.returning(*head.c)]
        advance = returning if dialect.update_returning else [_ADVANCE, sa.select(head)]
        self._advancing = [Prepared(statement, dialect) for statement in advance]
        self._upsert = Prepared(self._database.upsert(), dialect)
        return connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        # The next connection may find a replica or a backup, with another history.
        self._must_read_all = True
        if connection is not None:
            with suppress(sa.exc.SQLAlchemyError):
                connection.close()

    def _roll_back(self) -> None:
        try:
            if self._connection is not None:
                self._connection.rollback()
        except sa.exc.SQLAlchemyError:
            self._disconnect()

    def _failure(self, error: sa.exc.SQLAlchemyError, was_connected: bool) -> LedgerUnavailable:
        if isinstance(error, sa.exc.DBAPIError) and self._database.is_conflict(error.orig):
            self._roll_back()
            return LedgerConflict("The ledger is busy.", _detail(error))
        self._disconnect()
        found_dead = was_connected and getattr(error, "connection_invalidated", False)
        failure = LedgerConflict if found_dead else LedgerUnavailable
        return failure("The ledger is unavailable.", _detail(error))

    def _advance(self, connection: sa.Connection) -> _Head:
        *_, row = (statement.run(connection) for statement in self._advancing)
        if row is None:
            raise LedgerUnavailable("The ledger has lost its head row.")
        return _Head(*row)

    def _news(self, connection: sa.Connection, current: _Head) -> News:
        position = self._position
        if self._must_read_all or self._is_rewound(current) or position < current.purged_to:
            self._purge_to = 0
            return News(_decode(connection.execute(_READ_ALL)), is_complete=True)
        if position == current.sequence - 1:
            return _NO_NEWS
        return News(_decode(connection.execute(_READ_SINCE, {"position": position})))

    def _is_rewound(self, current: _Head) -> bool:
        return self.id not in (None, current.ledger_id) or current.sequence <= self._position

    def _finish(self, connection: sa.Connection, current: _Head, written: Changes) -> None:
        if written:
            self._upsert.run(connection, _encode(written, current.sequence))
        if self._purge(connection, current) or written:
            connection.commit()
            self._position = current.sequence
        else:
            # Leaving the sequence as it was spares the disk a write and other workers a read.
            connection.rollback()
            self._position = current.sequence - 1
        self.id, self._must_read_all = current.ledger_id, False

    def _purge(self, connection: sa.Connection, current: _Head) -> bool:
        """Now and then, delete the tombstones that were already there the time before."""
        now = time.monotonic()
        if now < self._purge_at:
            return False
        purge_to, self._purge_to = self._purge_to, current.sequence - 1
        self._purge_at = now + TOMBSTONE_SECONDS
        if purge_to <= current.purged_to:
            return False
        is_old = records.c.sequence.between(current.purged_to, purge_to)
        deleted = connection.execute(sa.delete(records).where(is_old, records.c.body.is_(None)))
        if deleted.rowcount:
            connection.execute(sa.update(head).values(purged_to=purge_to))
        return bool(deleted.rowcount)


def _encode(changes: Changes, sequence: int) -> list[dict[str, object]]:
    now = time.time()
    return [
        {
            "kind": schema.KIND_NAMES[kind],
            "id": schema.encode_id(record_id),
            "sequence": sequence,
            "body": None if record is None else schema.encode_body(record),
            "written_at": now,
        }
        for (kind, record_id), record in changes.items()
    ]


def _decode(rows: sa.CursorResult[str, bytes, str | None]) -> Changes:
    changes: Changes = {}
    for kind_name, stored_id, body in rows.all():
        # A later release may store kinds that this one does not know.
        if kind := schema.KINDS.get(kind_name):
            try:
                record = None if body is None else schema.decode_body(kind, body)
                changes[kind, schema.decode_id(stored_id)] = record
            except ValueError as error:
                LOG.error("Skipping the unreadable %s %r: %s", kind_name, stored_id, error)
    return changes


def _detail(error: Exception) -> str:
    """The first line from the driver, without the statement that SQLAlchemy adds."""
    return str(getattr(error, "orig", error)).partition("\n")[0]
