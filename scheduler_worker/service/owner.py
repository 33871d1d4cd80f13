"""The one thread that touches the cache. Other threads send it work, or read its summary.

A piece of work is a function of the cache, the time, and any arguments that were sent with it. It
must not wait for anything, and must return nothing that changes along with the cache.
"""

import collections
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import numpy as np

from scheduler_worker.model.clock import Clock
from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.model.load import LoadSettings
from scheduler_worker.model.priority import never_give_way
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.plugin import Plugin
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.columns.table import Column, Mask
from scheduler_worker.state.fleet.load import Loads

LOG = logging.getLogger(__name__)

T = TypeVar("T")
Args = TypeVarTuple("Args")

# How many reports or casts one sender may have waiting. The rest stay in the broker.
MAX_BACKLOG = 2_000
STUCK_SECONDS = 30.0

_throttle = Throttle()


class SlotCounts(NamedTuple):
    """How many slots of all holds are in each state."""

    free: int
    taken: int
    short: int


class Summary(NamedTuple):
    """What any thread may know of the cache without waiting for the owner."""

    aggregates: int
    open_claims: int
    # When each node last reported, and what it said of its state, as in `Figures`. These are
    # read-only views, which later reports alter.
    alive_at: Column
    condition: Column
    stale_after: float
    # How many nodes were up when a worker last told the ledger.
    fleet_size: int
    has_bridge: bool
    slots: SlotCounts
    # The workers' tickets in the ledger, and how often it has been replaced or set back.
    tickets: tuple[str, ...]
    rewinds: int
    # These are read-only views too.
    loads: Loads
    load_settings: LoadSettings

    def are_up(self, now: float) -> Mask:
        return self.alive_at >= now - self.stale_after

    def status(self, now: float) -> dict[str, int]:
        return {
            "hosts": len(self.alive_at),
            "hosts_up": int(np.count_nonzero(self.are_up(now))),
            "aggregates": self.aggregates,
            "claims": self.open_claims,
        }

    def hosts_by_load(self, now: float) -> dict[str, int]:
        """Counts the nodes that are up, and have shared CPUs, as `hot`, `cool` or `unknown`."""
        loads, settings = self.loads, self.load_settings
        counted = self.are_up(now) & (loads.per_cpu > 0)
        known, hot = loads.are_known(settings, now), loads.are_hot(settings, now)
        states = {"hot": hot, "cool": known & ~hot, "unknown": ~known}
        return {name: int(np.count_nonzero(mask & counted)) for name, mask in states.items()}


class _Backlog(threading.local):
    def __init__(self) -> None:
        self.posted: collections.deque[tuple[Future[None], int]] = collections.deque()
        self.size = 0


class Owner:
    """Does work in the order in which it was sent, and publishes a summary after each piece."""

    def __init__(self, cache: HostCache, clock: Clock) -> None:
        self._cache = cache
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, "owner", never_give_way)
        self._backlog = _Backlog()
        self._pieces = 0
        self._progress, self._progress_at = (0, 0), time.monotonic()
        self._thread_id = self.run(lambda cache, now: threading.get_ident())

    def run(self, work: Callable[[HostCache, float, *Args], T], *args: *Args) -> T:
        """Have `work(cache, now, *args)` run, and wait for its result."""
        return self._send(work, *args).result()

    def post(
        self, work: Callable[[HostCache, float, *Args], None], *args: *Args, size: int = 1
    ) -> None:
        """Like `run`, but wait only if this thread has a whole backlog waiting. Errors are logged.

        `size` is how many reports or records the work counts for in that backlog.
        """
        backlog = self._backlog
        while backlog.posted and (backlog.posted[0][0].done() or backlog.size > MAX_BACKLOG):
            oldest, its_size = backlog.posted.popleft()
            backlog.size -= its_size
            oldest.result()
        backlog.posted.append((self._send(_log_failure_of, work, args), size))
        backlog.size += size

    def wait_for_earlier_work(self) -> None:
        self._last_sent.exception()

    def stuck_in(self) -> str | None:
        """The name of the plug-in in which the owner has long made no progress, if there is one.

        Progress is measured from one call of this method to the next, so call it regularly.
        """
        now, progress = time.monotonic(), (self._pieces, self._cache.fleet.changes.latest[-1])
        if progress != self._progress:
            self._progress, self._progress_at = progress, now
        if now - self._progress_at < STUCK_SECONDS:
            return None
        stack = traceback.walk_stack(sys._current_frames()[self._thread_id])
        owners = (frame.f_locals.get("self") for frame, _ in stack)
        return next((each.name for each in owners if isinstance(each, Plugin)), None)

    def _send(self, work: Callable[[HostCache, float, *Args], T], *args: *Args) -> Future[T]:
        future = self._thread.submit(self._do, work, args)
        self._last_sent: Future[Any] = future
        return future

    def _do(self, work: Callable[..., T], args: tuple[Any, ...]) -> T:
        cache, reading = self._cache, self._clock.read()
        now = reading.now
        self._pieces += 1
        if reading.step:
            direction = "ahead" if reading.step > 0 else "back"
            LOG.warning("The clock has stepped %.0f s %s", abs(reading.step), direction)
        cache.note_clock(reading)
        try:
            return work(cache, now, *args)
        finally:
            cache.settler.settle(now)
            counts = cache.slots.counts
            self.summary = Summary(
                len(cache.aggregates),
                cache.claims.open_count,
                cache.fleet.figures.alive_at,
                cache.fleet.figures.condition,
                cache.fleet.settings.stale_after,
                cache.fleet_size.hosts_up,
                cache.fleet_size.has_bridge,
                SlotCounts(counts["free"], counts["taken"], counts["short"]),
                cache.fleet_size.tickets,
                cache.rewinds,
                cache.fleet.loads,
                cache.fleet.settings.load,
            )


def _log_failure_of(
    cache: HostCache, now: float, work: Callable[..., None], args: tuple[Any, ...]
) -> None:
    try:
        work(cache, now, *args)
    except SchedulerError as fault:
        _throttle.warn(str(fault), "Dropped a cast: %.500r", str(fault))
    except Exception as error:
        _throttle.warn(type(error).__name__, "Could not apply a cast", cause=error)
