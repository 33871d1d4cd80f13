"""Records decisions after their replies have been sent, and answers questions about them."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace
from oslo_config import cfg
from prometheus_client import CollectorRegistry, Counter

from scheduler_worker.bus.rpc.after_reply import after_reply
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.conf.worker import ledger_url
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.history import HistoryEntry
from scheduler_worker.model.request import Request
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.service.history.entry import entry_of
from scheduler_worker.service.monitoring.metrics import PREFIX
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.storage.history.archive import PORTION_BYTES, Archive, Limits, Query, Row
from scheduler_worker.storage.history.backlog import Backlog
from scheduler_worker.storage.history.retention import Retention
from scheduler_worker.storage.ledger import LedgerUnavailable

# A round of upkeep ends after this long, so that a worker which is told to stop can.
_ROUND_SECONDS = 2.0
_DAY = 86_400
_DETAILS = ("steps", "ranking", "spec")


class History:
    """The stored decisions. A failure to store one is logged and counted, and fails no call."""

    def __init__(
        self, conf: cfg.ConfigOpts, registry: CollectorRegistry, scheduler: Scheduler
    ) -> None:
        self.archive = Archive(ledger_url(conf), conf.ledger.timeout, limits=_limits(conf))
        self.is_on = _is_on(conf)
        self._scheduler = scheduler
        self._is_shadow: bool = conf.scheduler.shadow
        self._dropped = Counter(
            f"{PREFIX}_history_dropped", "Decisions that could not be stored.", registry=registry
        )
        self._throttle = Throttle()
        self._backlog = Backlog()
        # A reader that has stored the backlog must also see what another thread took from it.
        self._storing = threading.Lock()
        self._retention = Retention(self.archive)
        self._upkeep: Iterator[None] | None = None
        if self.is_on:
            with self._tolerating(lost=0):
                self._retention.free_a_full_disk()

    def configure(self, conf: cfg.ConfigOpts) -> None:
        """Takes up the `[history]` options of a reloaded config."""
        self.is_on = _is_on(conf)
        self.archive.reconfigure(_limits(conf))

    # Writing

    def record(self, request: Request, outcome: Decision | Exception) -> None:
        """Queue an entry once the caller has its reply. `keep_up` stores it."""
        if self.is_on:
            after_reply(functools.partial(self._enqueue, request, outcome))

    def keep_up(self) -> None:
        """Store what is waiting, and drop what the limits leave no room for."""
        self._store()
        if not self.is_on:
            return
        deadline = time.monotonic() + _ROUND_SECONDS
        upkeep, self._upkeep = self._upkeep or self._retention.steps(), None
        with self._tolerating(lost=0):
            for _ in upkeep:
                self._store()
                if time.monotonic() > deadline:
                    self._upkeep = upkeep
                    return
        self._store()

    def close(self) -> None:
        self._store()
        self.archive.close()

    def _enqueue(self, request: Request, outcome: Decision | Exception) -> None:
        with self._tolerating(lost=1):
            entry = entry_of(request, outcome, self._is_shadow, self._scheduler.redactor())
            if not self._backlog.add(Row.of(entry)):
                raise LedgerUnavailable("Decisions come faster than they can be stored.")

    def _store(self) -> None:
        with self._storing, self._tolerating(lost=0):
            while self._retention.admits_more and (rows := self._backlog.take(PORTION_BYTES)):
                try:
                    self.archive.add(rows)
                except Exception:
                    self._dropped.inc(len(rows))
                    raise
                self._retention.note_added(sum(row.size for row in rows))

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
        """The decisions on this request id or instance UUID, newest first."""
        return [_shown(entry) for entry in self._about(name)]

    def refused_request(self, name: str, reader: RequestReader) -> Request | None:
        """The latest refused request with this request id or instance UUID."""
        with contextlib.suppress(LedgerUnavailable):  # Another worker may remember it.
            for entry in self._about(name):
                if entry.outcome == "refused":
                    request = reader.read(entry.spec, entry.instance_uuids)
                    return replace(request, filter_names=entry.filter_names)
        return None

    def page(self, query: Query) -> list[dict[str, Any]]:
        self._store()
        return [
            _shown(entry, query.detail) | {"marker": [entry.time, id]}
            for id, entry in (self.archive.page(query) if self.is_on else ())
        ]

    def _about(self, name: str) -> list[HistoryEntry]:
        self._store()
        return self.archive.about(name) if self.is_on else []


def _is_on(conf: cfg.ConfigOpts) -> bool:
    return bool(conf.history.keep_days and conf.history.max_decisions)


def _limits(conf: cfg.ConfigOpts) -> Limits:
    """An option of 0 turns the history off. Upkeep under way must not take 0 as a limit."""
    options = conf.history
    return Limits(
        max_bytes=options.max_size_mb << 20,
        keep_seconds=options.keep_days * _DAY or math.inf,
        max_decisions=options.max_decisions or math.inf,
    )


def _shown(entry: HistoryEntry, detail: bool = True) -> dict[str, Any]:
    fields = msgspec.structs.asdict(entry)
    fields["time"] = datetime.fromtimestamp(entry.time, UTC).isoformat(timespec="microseconds")
    return {
        name: msgspec.to_builtins(value)
        for name, value in fields.items()
        if detail or name not in _DETAILS
    }
