"""The history's tables. They share the ledger's database, but not its lock or its connection."""

import contextlib
import hashlib
import math
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from scheduler_worker.conf.history import DEFAULT_MAX_SIZE_MB
from scheduler_worker.model.clock import DOUBT_SECONDS, Clock
from scheduler_worker.model.history import DecisionOutcome, HistoryEntry
from scheduler_worker.model.limits import MAX_REPLY_BYTES
from scheduler_worker.model.value import Value
from scheduler_worker.storage.history.sqlite_file import Pages, SQLiteFile
from scheduler_worker.storage.ledger.databases import SQLite, database_at
from scheduler_worker.storage.ledger.errors import LedgerUnavailable, detail_of
from scheduler_worker.storage.ledger.schema import Schema

T = TypeVar("T")

SCHEMA = Schema(
    "history", "scheduler_worker.storage.history.migrations", "scheduler_history_version", "0001"
)
# One statement reads or deletes at most this many rows.
PAGE_SIZE = 1_000
# One transaction adds or deletes at most this much, unless a single decision is larger.
PORTION_BYTES = 1 << 20
# A row of either table takes about this much with its indexes, besides a decision's body.
ROW_BYTES = 110

_WRITTEN = "time", "outcome", "project", "body"
_decisions = sa.table("scheduler_decisions", *map(sa.column, ("id", *_WRITTEN)))
# A decision is found by a hash of its request id, or of one of its instances' UUIDs. This table
# leads from such a name to the decision's time, which very few other decisions share.
_names = sa.table("scheduler_decision_names", sa.column("time"), sa.column("name"))
_TABLES = _decisions.name, _names.name, "scheduler_comparisons"

_LISTED = sa.select(_decisions.c.id, sa.func.length(_decisions.c.body))
_NAME_COUNT = sa.select(sa.func.count()).where(_names.c.time == _decisions.c.time)
_SIZE = sa.func.length(_decisions.c.body) + ROW_BYTES * (1 + _NAME_COUNT.scalar_subquery())
_STORED = sa.select(_decisions.c.id, _decisions.c.time, _decisions.c.project, _SIZE.label("size"))
_LAST_STORED = sa.select(_decisions.c.time).order_by(_decisions.c.id.desc()).limit(PAGE_SIZE)
# The very last decisions may have been dated by the wrong clock, so this takes the earliest date.
_LAST_USED_AT = sa.select(sa.func.min(_LAST_STORED.subquery().c.time))


class Row(NamedTuple):
    """An entry, ready to be stored."""

    time: float
    outcome: str
    project: int
    body: bytes
    names: list[int]

    @classmethod
    def of(cls, entry: HistoryEntry) -> "Row":
        # Setting up zlib's usual tables would take longer than packing so little.
        packer, names = zlib.compressobj(1, wbits=12, memLevel=4), list(map(_hash, entry.names))
        body = packer.compress(msgspec.json.encode(entry)) + packer.flush()
        return cls(entry.time, entry.outcome, _hash(entry.project_id or ""), body, names)

    @property
    def size(self) -> int:
        return len(self.body) + ROW_BYTES * (1 + len(self.names))


class Stored(NamedTuple):
    """A row that is in the table, without its contents."""

    id: int
    time: float
    project: int
    size: int


class Span(NamedTuple):
    """Decisions that were stored one after the other, and how many they were when counted."""

    first_id: int
    last_id: int
    decisions: int


class _Start(NamedTuple):
    """What the history said of the time when this process first opened it."""

    # The earliest date among the decisions that were stored last. None if there were none.
    last_used_at: float | None
    # This is the reading of the steady clock at that moment.
    steady: float


class Query(Value, frozen=True, forbid_unknown_fields=True):
    """Which decisions `Archive.page` lists."""

    # This is in seconds since the epoch.
    since: float | None = None
    project: str | None = None
    outcome: DecisionOutcome | None = None
    # The page starts after the row that has this time and id.
    marker: tuple[float, Annotated[int, msgspec.Meta(ge=0, le=2**53)]] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1)] = PAGE_SIZE
    # Each decision is shown with its steps, its ranking and its request.
    detail: bool = False


class Limits(NamedTuple):
    """How much history may be kept. `Retention` drops the decisions that are over these limits."""

    max_bytes: int = DEFAULT_MAX_SIZE_MB << 20
    keep_seconds: float = math.inf
    max_decisions: float = math.inf


class Archive:
    """The stored decisions. Any thread may use it, and each method may raise LedgerUnavailable."""

    def __init__(
        self,
        ledger_url: str,
        timeout: float,
        clock: Clock | None = None,
        limits: Limits | None = None,
    ) -> None:
        self._limits = limits or Limits()
        self.file: SQLiteFile | None = None
        database = database_at(ledger_url, timeout)
        self._is_in_memory = isinstance(database, SQLite) and not database.path
        if isinstance(database, SQLite) and (path := database.path):
            # SQLite has one lock for a whole file, so the history gets a file of its own.
            beside = path.with_name(f"{path.stem}-history{path.suffix}")
            # No decision rests on the history, so its commits need not wait for the disk.
            database = SQLite(database.url.set(database=str(beside)), timeout, is_durable=False)
            self.file = SQLiteFile(beside)
        self._database = database
        self._lock = threading.Lock()
        self._connection: sa.Connection | None = None
        self._clock = clock or Clock()
        self._start: _Start | None = None

    @property
    def limits(self) -> Limits:
        return self._limits

    def reconfigure(self, limits: Limits) -> None:
        """Takes up the limits of a reloaded config. They apply from the next step of upkeep."""
        self._limits = limits

    def migrate(self) -> None:
        with _outages():
            if self.file and isinstance(self._database, SQLite):
                with self._database.sole_migrator():
                    self.file.create()
            with self._database.migration() as connection:
                SCHEMA.upgrade(connection)

    def close(self) -> None:
        self._disconnect()
        self._database.engine.dispose()

    @contextlib.contextmanager
    def writing(self, adds_bytes: int = 0) -> Iterator[sa.Connection]:
        """One transaction, on the connection that is kept. Raises if it would add too much."""
        with self._lock, _outages():
            try:
                if self._connection and self._database.is_detached(self._connection):
                    self._disconnect()
                if self._connection is None:
                    if isinstance(self._database, SQLite):
                        self.migrate()
                    self._connection = self._database.connect()
                    SCHEMA.check(self._connection)
                    tables = sa.table(_decisions.name, *map(sa.column, _WRITTEN)), _names
                    self._inserts = [self._database.inserting(sa.insert(x)) for x in tables]
                if self._start is None:
                    last_used_at = self._connection.scalar(_LAST_USED_AT)
                    self._start = _Start(last_used_at, self._clock.steady())
                if self.file and adds_bytes:
                    self.file.check_room(self._connection, adds_bytes, self._limits.max_bytes)
                yield self._connection
                self._connection.commit()
            except BaseException:
                self._disconnect()
                raise

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A connection of its own, so that a long search holds up no write."""
        # The first use goes through `writing`, which checks that the tables are there.
        is_shared = self._is_in_memory or self._connection is None
        with _outages(), self.writing() if is_shared else self._database.connect() as connection:
            yield connection

    def add(self, rows: Sequence[Row]) -> None:
        names = dict.fromkeys((row.time, name) for row in rows for name in row.names)
        with self.writing(sum(row.size for row in rows)) as connection:
            add_decisions, add_names = self._inserts
            add_decisions.run(connection, *(dict(zip(_WRITTEN, x, strict=False)) for x in rows))
            add_names.run(connection, *({"time": time, "name": name} for time, name in names))

    def certain_time(self) -> float:
        """A time that has certainly come. Whatever is deleted for its age must go by this.

        A clock that is weeks ahead would otherwise erase the history. `Clock` notices a step while
        the process runs. A clock that was already wrong at the start shows no step, so for as long
        as a step would be doubted, the time is also counted from the history's last use.
        """
        with self.writing() as connection:
            assert self._start
            times = [self._clock.read().certain, self._database.server_time(connection)]
            running_for = self._clock.steady() - self._start.steady
            if self._start.last_used_at is not None and running_for < DOUBT_SECONDS:
                times.append(self._start.last_used_at + running_for)
        return min(time for time in times if time is not None)

    def allowance(self) -> int:
        """The bytes that the history may take: `max_bytes`, or less on a disk that is filling."""
        with _outages():
            return (
                self.file.allowance(self._limits.max_bytes) if self.file else self._limits.max_bytes
            )

    def pages(self) -> Pages | None:
        """How the SQLite file uses its space. None for any other database."""
        with self.writing() as connection:
            return Pages.of(connection) if self.file else None

    def count(self) -> int:
        with self.writing() as connection:
            return connection.execute(sa.select(sa.func.count(_decisions.c.time))).scalar_one()

    def usage(self) -> Iterator[tuple[Span, list[tuple[int, int, int]]]]:
        """For each span, oldest first: its projects, each with its decisions and their bytes."""
        last_id = -1
        while True:
            rows = _STORED.where(_decisions.c.id > last_id).order_by(_decisions.c.id)
            id, _, project, size = rows.limit(PAGE_SIZE).subquery().c
            totals = sa.select(project, sa.func.count(), sa.func.sum(size), sa.func.max(id))
            with self.writing() as connection:
                found = connection.execute(totals.group_by(project)).all()
            if not found:
                return
            span = Span(last_id + 1, max(row[3] for row in found), sum(row[1] for row in found))
            yield span, [(project, count, int(size)) for project, count, size, _ in found]
            last_id = span.last_id

    def within(self, span: Span) -> list[Stored]:
        id = _decisions.c.id
        return self._stored(_STORED.where(id.between(span.first_id, span.last_id)).order_by(id))

    def older_than(self, moment: float) -> list[Stored]:
        """One page of the decisions that are dated before the moment, oldest first."""
        time = _decisions.c.time
        return self._stored(_STORED.where(time < moment).order_by(time).limit(PAGE_SIZE))

    def dated_ahead(self, before_id: int) -> list[Stored]:
        """One page of the decisions that were stored before this one, and are dated in the future.

        A worker whose clock was ahead made them, so their own dates say nothing of their age.
        """
        is_ahead = _decisions.c.time > self._clock.wall() + DOUBT_SECONDS
        return self._stored(_STORED.where(is_ahead, _decisions.c.id < before_id).limit(PAGE_SIZE))

    def delete(self, rows: Sequence[Stored]) -> None:
        has_a_decision = sa.exists().where(_decisions.c.time == _names.c.time)
        of_these = _names.c.time.in_({row.time for row in rows})
        with self.writing() as connection:
            if self.file:
                self.file.empty_log(connection, self._limits.max_bytes)
            connection.execute(sa.delete(_decisions).where(_decisions.c.id.in_(x.id for x in rows)))
            connection.execute(sa.delete(_names).where(of_these, ~has_a_decision))

    def vacuum(self) -> None:
        """Have the space of deleted rows used again, or given back."""
        if self.file:
            with self.writing() as connection:
                self.file.empty_log(connection, self._limits.max_bytes)
        with _outages():
            self._database.vacuum(_TABLES)

    def compact(self) -> None:
        """Have a server write the tables anew, with no gaps. They are locked meanwhile."""
        with _outages():
            self._database.compact(_TABLES)

    def rebuild(self, dropped_ids: list[int], kept_bytes: int) -> None:
        """Replace the SQLite file with one that lacks these decisions."""
        assert self.file and isinstance(self._database, SQLite)
        with self._lock, _outages(), self._database.sole_migrator():
            self._disconnect()
            self.file.rebuild(dropped_ids, kept_bytes)

    def about(self, name: str) -> list[HistoryEntry]:
        """The latest decisions on this instance or request, newest first."""
        statement = (
            _LISTED.join(_names, _names.c.time == _decisions.c.time)
            .where(_names.c.name == _hash(name))
            .order_by(_names.c.time.desc(), _decisions.c.id.desc())
        )
        found = self._entries(statement.limit(PAGE_SIZE))
        return [entry for _, entry in found if name in entry.names]

    def page(self, query: Query) -> list[tuple[int, HistoryEntry]]:
        """The decisions that the query asks for, oldest first, each with its id."""
        id, time, outcome, project, _ = _decisions.c
        statement = _LISTED.order_by(time, id).limit(min(query.limit, PAGE_SIZE))
        if query.since is not None:
            statement = statement.where(time >= query.since)
        if query.project is not None:
            statement = statement.where(project == _hash(query.project))
        if query.outcome:
            statement = statement.where(outcome == query.outcome)
        if marker := query.marker:
            statement = statement.where(time >= marker[0], (time > marker[0]) | (id > marker[1]))
        return self._entries(statement)

    def _entries(self, listing: sa.Select[Any, Any]) -> list[tuple[int, HistoryEntry]]:
        """Read as many of the listed decisions as fill a reply. All of them may be gigabytes."""
        with self.reading() as connection:
            listed = connection.execute(listing).all()
            ids = [id for id, _ in _filling_a_reply(listed, lambda x: x[1])]
            statement = sa.select(_decisions.c.id, _decisions.c.body)
            found = connection.execute(statement.where(_decisions.c.id.in_(ids)))
            bodies = {row.id: row.body for row in found}
        texts = ((id, zlib.decompress(bodies[id])) for id in ids if id in bodies)
        return [
            (id, msgspec.json.decode(text, type=HistoryEntry))
            for id, text in _filling_a_reply(texts, lambda x: len(x[1]))
        ]

    def _stored(self, statement: sa.Select[Any]) -> list[Stored]:
        with self.writing() as connection:
            return list(map(Stored._make, connection.execute(statement)))

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(sa.exc.SQLAlchemyError):
                connection.close()


@contextlib.contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except (sa.exc.SQLAlchemyError, sqlite3.Error, OSError) as error:
        raise LedgerUnavailable("The history is unavailable.", detail_of(error)) from None


def _hash(name: str) -> int:
    """Names are stored as hashes, which keeps an index small whatever their length."""
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _filling_a_reply(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[T]:
    room = MAX_REPLY_BYTES
    for item in items:
        yield item
        if (room := room - size_of(item)) <= 0:
            return
