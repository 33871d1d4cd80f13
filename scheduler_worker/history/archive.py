"""The history's tables. They share the ledger's database, but not its lock or its connection."""

import contextlib
import hashlib
import math
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec
import sqlalchemy as sa

from scheduler_worker.history.entry import Entry, Outcome
from scheduler_worker.ledger.databases import SQLite, database_at
from scheduler_worker.ledger.errors import LedgerUnavailable, detail_of
from scheduler_worker.ledger.schema import Schema
from scheduler_worker.model.value import Value

SCHEMA = Schema(
    "history", "scheduler_worker.history.migrations", "scheduler_history_version", "0001"
)
# The most rows that one statement reads or purges.
PAGE_SIZE = 1_000
PURGE_SIZE = 5_000

_WRITTEN = "time", "outcome", "project", "body"
_decisions = sa.table("scheduler_decisions", *map(sa.column, ("id", *_WRITTEN)))
# A decision's instances and request id. They lead to its time, which very few others share.
_names = sa.table("scheduler_decision_names", sa.column("time"), sa.column("name"))


class Row(NamedTuple):
    """An entry, ready to be stored."""

    time: float
    outcome: str
    project: int
    body: bytes
    names: list[int]

    @classmethod
    def of(cls, entry: Entry) -> "Row":
        # Setting up zlib's usual tables would take longer than packing so little.
        packer, names = zlib.compressobj(1, wbits=12, memLevel=4), list(map(_hash, entry.names))
        body = packer.compress(msgspec.json.encode(entry)) + packer.flush()
        return cls(entry.time, entry.outcome, _hash(entry.project_id or ""), body, names)


class Query(Value, frozen=True, forbid_unknown_fields=True):
    # In seconds since the epoch.
    since: float | None = None
    project: str | None = None
    outcome: Outcome | None = None
    # The time and id of the last row of the page before.
    marker: tuple[float, Annotated[int, msgspec.Meta(ge=0, le=2**53)]] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1)] = PAGE_SIZE
    # With the steps, the ranking and the request.
    detail: bool = False


class Archive:
    """Any thread may use it. Each method raises LedgerUnavailable."""

    def __init__(self, ledger_url: str, timeout: float) -> None:
        database = database_at(ledger_url, timeout)
        self._is_in_memory = isinstance(database, SQLite) and not database.path
        if isinstance(database, SQLite) and (path := database.path):
            # SQLite has one lock for the whole file.
            beside = path.with_name(f"{path.stem}-history{path.suffix}")
            database = SQLite(database.url.set(database=str(beside)), timeout)
        self._database = database
        self._lock = threading.Lock()
        self._connection: sa.Connection | None = None

    def migrate(self) -> None:
        with _outages(), self._database.migration() as connection:
            SCHEMA.upgrade(connection)

    def close(self) -> None:
        self._disconnect()
        self._database.engine.dispose()

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """One transaction, on the connection that is kept."""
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
                yield self._connection
                self._connection.commit()
            except BaseException:
                self._disconnect()
                raise

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """On a connection of its own, so that a long search holds up no write."""
        is_shared = self._is_in_memory or self._connection is None  # which checks the tables
        with _outages(), self.writing() if is_shared else self._database.connect() as connection:
            yield connection

    def add(self, rows: Sequence[Row]) -> None:
        names = dict.fromkeys((row.time, name) for row in rows for name in row.names)
        with self.writing() as connection:
            add_decisions, add_names = self._inserts
            add_decisions.run(connection, *(dict(zip(_WRITTEN, x, strict=False)) for x in rows))
            add_names.run(connection, *({"time": time, "name": name} for time, name in names))

    def purge(self, before: float, keep: int) -> bool:
        """Drop some of what is too old, or beyond the newest `keep`. Says whether more is left."""
        time = _decisions.c.time
        with self.writing() as connection:
            one = sa.select(time).limit(1)
            surplus = connection.scalar(one.order_by(time.desc()).offset(keep))
            last = max(before, surplus or -math.inf)
            portion = connection.scalar(one.where(time < last).order_by(time).offset(PURGE_SIZE))
            for table in _decisions, _names:
                connection.execute(sa.delete(table).where(table.c.time <= (portion or last)))
        return portion is not None

    def about(self, name: str) -> list[Entry]:
        """The latest decisions on this instance or request, newest first."""
        statement = (
            sa.select(_decisions.c.body)
            .join(_names, _names.c.time == _decisions.c.time)
            .where(_names.c.name == _hash(name))
            .order_by(_names.c.time.desc(), _decisions.c.id.desc())
        )
        with self.reading() as connection:
            bodies = connection.scalars(statement.limit(PAGE_SIZE)).all()
        return [entry for entry in map(_entry, bodies) if name in entry.names]

    def page(self, query: Query) -> list[tuple[int, Entry]]:
        """Oldest first, each with its id."""
        id, time, outcome, project, body = _decisions.c
        statement = sa.select(id, body).order_by(time, id).limit(min(query.limit, PAGE_SIZE))
        if query.since is not None:
            statement = statement.where(time >= query.since)
        if query.project is not None:
            statement = statement.where(project == _hash(query.project))
        if query.outcome:
            statement = statement.where(outcome == query.outcome)
        if marker := query.marker:
            statement = statement.where(time >= marker[0], (time > marker[0]) | (id > marker[1]))
        with self.reading() as connection:
            rows = connection.execute(statement).all()
        return [(row.id, _entry(row.body)) for row in rows]

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(sa.exc.SQLAlchemyError):
                connection.close()


@contextlib.contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except (sa.exc.SQLAlchemyError, OSError) as error:
        raise LedgerUnavailable("The history is unavailable.", detail_of(error)) from None


def _hash(name: str) -> int:
    """Keeps an index small, whatever the length and the letters of a name."""
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _entry(body: bytes) -> Entry:
    return msgspec.json.decode(zlib.decompress(body), type=Entry)
