"""Records decisions behind their replies, and answers questions about them."""

import contextlib
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace
from oslo_config import cfg
from prometheus_client import CollectorRegistry, Counter

from scheduler_worker.conf.worker import ledger_url
from scheduler_worker.history.archive import Archive, Query, Row
from scheduler_worker.history.entry import Entry, entry_of
from scheduler_worker.ledger import LedgerUnavailable
from scheduler_worker.model.decision import Decision, Select
from scheduler_worker.model.request import Request
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.monitoring.metrics import PREFIX
from scheduler_worker.rpc.after_reply import after_reply
from scheduler_worker.service.redaction import redactor_of
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.wire.request import RequestReader

# So much may wait for a slow database: some ten thousand decisions.
MAX_WAITING_BYTES = 8 << 20
# Finding the surplus walks an index, so it gets only this share of the time.
_PURGE_SHARE = 0.01
_SHORTEST_PURGE_PAUSE = 2.0
_DAY = 86_400
_DETAILS = ("steps", "ranking", "spec")


class History:
    """A failure here costs history, and never a decision."""

    def __init__(
        self, conf: cfg.ConfigOpts, registry: CollectorRegistry, scheduler: Scheduler
    ) -> None:
        self._scheduler = scheduler
        self.configure(conf)
        self.archive = Archive(ledger_url(conf), conf.ledger.timeout)
        self._is_shadow: bool = conf.scheduler.shadow
        self._dropped = Counter(
            f"{PREFIX}_history_dropped", "Decisions that could not be stored.", registry=registry
        )
        self._throttle = Throttle()
        # Guards the next two.
        self._lock = threading.Lock()
        self._waiting: list[Row] = []
        self._waiting_bytes = 0
        self._purge_at = 0.0

    def configure(self, conf: cfg.ConfigOpts) -> None:
        self._options = options = conf.history
        self._is_on = bool(options.keep_days and options.max_decisions)

    # Writing

    def prepared(self, request: Request) -> Request:
        return replace(request, wants_ranking=self._is_on)

    def wrap(self, select: Select) -> Select:
        def recorded(request: Request) -> Decision:
            if not self._is_on:
                return select(request)
            try:
                decision = select(self.prepared(request))
            except Exception as error:
                self._after_reply(request, error)
                raise
            self._after_reply(request, decision)
            return decision

        return recorded

    def keep_up(self) -> None:
        """Store what is waiting and, now and then, purge."""
        self._store()
        if self._is_on and (began := time.monotonic()) >= self._purge_at:
            has_more = False
            with self._tolerating(lost=0):
                oldest = time.time() - self._options.keep_days * _DAY
                has_more = self.archive.purge(max(oldest, 0), self._options.max_decisions)
            pause = max((time.monotonic() - began) / _PURGE_SHARE, _SHORTEST_PURGE_PAUSE)
            self._purge_at = began + (0 if has_more else min(pause, 60))

    def close(self) -> None:
        self._store()
        self.archive.close()

    def _after_reply(self, request: Request, result: Decision | Exception) -> None:
        def enqueue() -> None:
            with self._tolerating(lost=1):
                row = Row.of(
                    entry_of(request, result, self._is_shadow, redactor_of(self._scheduler))
                )
                with self._lock:
                    if self._waiting_bytes > MAX_WAITING_BYTES:
                        raise LedgerUnavailable("The database is too slow.")
                    self._waiting.append(row)
                    self._waiting_bytes += len(row.body)

        after_reply(enqueue)

    def _store(self) -> None:
        with self._lock:
            rows, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if rows:
            with self._tolerating(lost=len(rows)):
                self.archive.add(rows)

    @contextlib.contextmanager
    def _tolerating(self, lost: int) -> Iterator[None]:
        try:
            yield
        except LedgerUnavailable as error:
            self._dropped.inc(lost)
            self._throttle.warn(str(error), "Keeping no history: %s", error.for_operators())
        except Exception as error:
            self._dropped.inc(lost)
            self._throttle.warn("fault", "Could not record a decision", cause=error)

    # Reading

    def about(self, name: str) -> list[dict[str, Any]]:
        """Newest first."""
        return [_shown(entry) for entry in self._about(name)]

    def refused_request(self, name: str, reader: RequestReader) -> Request | None:
        """The latest refused request with this request id or instance UUID."""
        with contextlib.suppress(LedgerUnavailable):  # another worker may remember it
            for entry in self._about(name):
                if entry.outcome == "refused":
                    request = reader.read(entry.spec, entry.instance_uuids)
                    return replace(request, filter_names=entry.filter_names)
        return None

    def page(self, query: Query) -> list[dict[str, Any]]:
        self._store()
        return [
            _shown(entry, query.detail) | {"marker": [entry.time, id]}
            for id, entry in (self.archive.page(query) if self._is_on else ())
        ]

    def _about(self, name: str) -> list[Entry]:
        self._store()
        return self.archive.about(name) if self._is_on else []


def _shown(entry: Entry, detail: bool = True) -> dict[str, Any]:
    fields = msgspec.structs.asdict(entry)
    fields["time"] = datetime.fromtimestamp(entry.time, UTC).isoformat(timespec="microseconds")
    return {
        name: msgspec.to_builtins(value)
        for name, value in fields.items()
        if detail or name not in _DETAILS
    }
