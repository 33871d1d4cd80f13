"""A store of records, which one worker at a time may write.

A transaction starts by raising the sequence in the one head row. That locks the row, so the
database lets no other transaction start until this one ends. Each record carries the sequence of
the transaction that wrote it, so a worker catches up by reading the records above the last
sequence that it saw.
"""

import logging
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from scheduler_worker.model.records import Changes, Update
from scheduler_worker.storage.ledger import schema
from scheduler_worker.storage.ledger.databases import SQLite, database_at
from scheduler_worker.storage.ledger.errors import (
    LedgerConflict,
    LedgerInService,
    LedgerUnavailable,
    UnreadableRecord,
    detail_of,
)
from scheduler_worker.storage.ledger.prepared import Prepared
from scheduler_worker.storage.ledger.schema import head, records

LOG = logging.getLogger(__name__)

# Tombstones are kept at least this long. A worker that is further behind reads everything.
TOMBSTONE_SECONDS = 60.0

# A worker that has more than this to catch up with does so before it locks the ledger.
BRIEF_RECORDS = 2_000
BRIEF_BYTES = 1 << 20

_ADVANCE = sa.update(head).values(sequence=head.c.sequence + sa.literal_column("1"))
_READ = sa.select(records.c.kind, records.c.id, records.c.body)
_READ_ALL = _READ.where(records.c.body.is_not(None))
# Without the order, PostgreSQL may hope to reach the limit sooner by walking the whole table.
_READ_SINCE = _READ.where(records.c.sequence > sa.bindparam("position")).order_by(
    records.c.sequence
)
_READ_BRIEFLY = _READ_SINCE.limit(BRIEF_RECORDS + 1)
_NOTHING_NEW = Update()

# A row is a record's kind, id and body.
_Row = Sequence[Any]


class FarBehind(Exception):
    """The worker has too much to read with the ledger locked, and should call `Ledger.read`."""


class _Head(NamedTuple):
    ledger_id: str
    sequence: int
    purged_to: int
    is_shadow: bool


class DamagedRow(NamedTuple):
    """A row that no worker can read, as an operator is shown it."""

    fault: str
    body: str


class LedgerTransaction:
    """One worker's sole use of the ledger. `update` is what others wrote since it last looked."""

    def __init__(self, update: Update) -> None:
        self.update = update
        self.written: Changes = {}

    def write(self, changes: Changes) -> None:
        self.written.update(changes)


class Ledger:
    """One worker's view of the store. Any thread may use it, but only one at a time."""

    def __init__(self, url: str, timeout: float = 10, is_shadow: bool = False) -> None:
        self.id: str | None = None
        self._is_shadow = is_shadow
        self._database = database_at(url, timeout)
        self._connection: sa.Connection | None = None
        # This worker has seen everything up to this sequence.
        self._position = 0
        self._must_read_all = True
        # The next purge removes the tombstones up to here, which was the position at the last one.
        self._purge_to = 0
        self._purge_at = 0.0

    @property
    def is_sqlite(self) -> bool:
        return isinstance(self._database, SQLite)

    def migrate(self) -> None:
        """Create the tables, or bring them up to this release."""
        try:
            with self._database.migration() as connection:
                schema.LEDGER.upgrade(connection)
        except (sa.exc.SQLAlchemyError, OSError) as error:
            raise LedgerUnavailable("The ledger cannot be set up.", detail_of(error)) from None

    def check(self) -> None:
        """Raises LedgerUnavailable unless the database answers, and this worker may use it."""
        with self._connected() as connection:
            self._check_role(_read_head(connection))
            connection.rollback()

    def read(self) -> Update:
        """What has been written since this worker last looked. This takes no lock."""
        with self._connected() as connection:
            current = _read_head(connection)
            update, rows = self._unread(connection, current, is_brief=False)
            # Tombstones may have been purged between the two statements.
            has_moved = current.sequence > self._position and not update.is_complete
            has_gap = has_moved and self._position < _read_head(connection).purged_to
            connection.rollback()
        # The position moves only once the rows are decoded, so an unreadable one comes again.
        update = replace(update, changes=schema.decode_rows(rows))
        self._position, self.id = current.sequence, current.ledger_id
        self._must_read_all = has_gap
        return update

    def find_damaged(self) -> list[DamagedRow]:
        """Every record that stops workers because they cannot read it. This takes no lock."""
        with self._connected_as_operator() as connection:
            rows = connection.execute(_READ_ALL).all()
        return [damaged for _, damaged in _damaged_among(rows)]

    def discard_damaged(self) -> list[DamagedRow]:
        """Replace those records with tombstones. Running workers then go on by themselves."""
        with self._connected_as_operator() as connection:
            rows = connection.execute(_READ_ALL).all()
            connection.rollback()
            found = list(_damaged_among(rows))
            for (kind, stored_id, body), _ in found:
                connection.execute(_ADVANCE)
                sequence = _read_head(connection).sequence
                # The body is compared too, as a worker may have replaced the record meanwhile.
                is_this_row = records.c.kind == kind, records.c.id == stored_id
                discarding = sa.update(records).where(*is_this_row, records.c.body == body)
                connection.execute(discarding.values(body=None, sequence=sequence))
                connection.commit()
        return [damaged for _, damaged in found]

    @contextmanager
    def transaction(self, is_brief: bool = False) -> Iterator[LedgerTransaction]:
        """Wait for the ledger, catch up, and store all that the block writes or none of it.

        After a transaction that fails, the next one brings the same update again. If the failed one
        was stored after all, as when a connection breaks during the commit, it brings that too.
        With `is_brief`, raises FarBehind rather than catch up at length.
        """
        with self._connected() as connection:
            current = self._advance(connection)
            before = current._replace(sequence=current.sequence - 1)
            update, rows = self._unread(connection, before, is_brief)
            if rows:
                update = replace(update, changes=schema.decode_rows(rows))
            transaction = LedgerTransaction(update)
            yield transaction
            self._finish(connection, current, transaction.written)

    @contextmanager
    def _connected(self) -> Iterator[sa.Connection]:
        if self._connection and self._database.is_detached(self._connection):
            LOG.warning("The ledger's file was deleted or replaced: opening it anew")
            self._disconnect()
            self.migrate()
        was_connected = self._connection is not None
        try:
            yield self._connection or self._connect()
        except sa.exc.SQLAlchemyError as error:
            raise self._failure(error, was_connected) from None
        except BaseException:
            self._roll_back()
            raise

    @contextmanager
    def _connected_as_operator(self) -> Iterator[sa.Connection]:
        """Unlike a worker's connection, this one does not mark the ledger as being in service."""
        try:
            with self._database.connect() as connection:
                schema.LEDGER.check(connection)
                yield connection
        except sa.exc.SQLAlchemyError as error:
            raise LedgerUnavailable("The ledger is unavailable.", detail_of(error)) from None

    def close(self) -> None:
        self._disconnect()
        self._database.engine.dispose()

    def _connect(self) -> sa.Connection:
        self._connection = connection = self._database.connect()
        try:
            schema.LEDGER.check(connection)
            self._adopt(connection)
        except BaseException:
            self._disconnect()
            raise
        # Only now does the dialect know what the server can do.
        dialect = connection.dialect
        returning = [_ADVANCE.returning(*head.c)]
        advance = returning if dialect.update_returning else [_ADVANCE, sa.select(head)]
        self._advancing = [Prepared(statement, dialect) for statement in advance]
        self._read_briefly = Prepared(_READ_BRIEFLY, dialect)
        self._upsert = self._database.inserting(self._database.upsert())
        return connection

    def _adopt(self, connection: sa.Connection) -> None:
        """A shadow takes a ledger that nobody has used. A worker that serves takes any."""
        current = _read_head(connection)
        adopting = _ADVANCE.where(head.c.ledger_id == current.ledger_id)
        if current.is_shadow and not self._is_shadow:
            adopting = adopting.values(ledger_id=str(uuid.uuid4()), is_shadow=False)
        elif current.sequence:
            return
        elif self._is_shadow:
            adopting = adopting.where(head.c.sequence == 0).values(is_shadow=True)
        connection.execute(adopting)
        connection.commit()

    def _check_role(self, current: _Head) -> None:
        if self._is_shadow and not current.is_shadow:
            raise LedgerInService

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
            return LedgerConflict("The ledger is busy.", detail_of(error))
        self._disconnect()
        found_dead = was_connected and getattr(error, "connection_invalidated", False)
        failure = LedgerConflict if found_dead else LedgerUnavailable
        return failure("The ledger is unavailable.", detail_of(error))

    def _advance(self, connection: sa.Connection) -> _Head:
        *_, rows = (statement.run(connection) for statement in self._advancing)
        return _head(next(iter(rows), None))

    def _unread(
        self, connection: sa.Connection, current: _Head, is_brief: bool
    ) -> tuple[Update, Sequence[_Row]]:
        """An update that lacks only its changes, and the rows from which to decode those."""
        self._check_role(current)
        position = self._position
        is_rewound = self.id not in (None, current.ledger_id) or current.sequence < position
        if self._must_read_all or is_rewound or position < current.purged_to:
            if is_brief:
                raise FarBehind
            self._purge_to = 0
            return Update({}, True, is_rewound), connection.execute(_READ_ALL).all()
        if position == current.sequence:
            return _NOTHING_NEW, ()
        if not is_brief:
            return _NOTHING_NEW, connection.execute(_READ_SINCE, {"position": position}).all()
        rows = self._read_briefly.run(connection, {"position": position})
        if len(rows) > BRIEF_RECORDS or sum(len(body or "") for *_, body in rows) > BRIEF_BYTES:
            raise FarBehind
        return _NOTHING_NEW, rows

    def _finish(self, connection: sa.Connection, current: _Head, written: Changes) -> None:
        if written:
            self._upsert.run(connection, *_encode(written, current.sequence))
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
            connection.execute(sa.update(head).values(tombstones_purged_to=purge_to))
        return bool(deleted.rowcount)


def _read_head(connection: sa.Connection) -> _Head:
    return _head(connection.execute(sa.select(head)).first())


def _head(row: Sequence[Any] | None) -> _Head:
    if row is None:
        raise LedgerUnavailable("The ledger has lost its head row.", f"{head.name} is empty")
    return _Head(*row)


def _damaged_among(rows: Iterable[_Row]) -> Iterator[tuple[_Row, DamagedRow]]:
    for row in rows:
        try:
            schema.decode_rows([row])
        except UnreadableRecord as error:
            yield row, DamagedRow(error.detail, str(row[-1]))


def _encode(changes: Changes, sequence: int) -> list[dict[str, object]]:
    now = time.time()
    return [
        {
            "kind": schema.KIND_NAMES[kind],
            "id": (stored_id := schema.encode_id(record_id)),
            "id_digest": schema.digest_of(stored_id),
            "sequence": sequence,
            "body": None if record is None else schema.encode_body(record),
            "written_at": now,
        }
        for (kind, record_id), record in changes.items()
    ]
