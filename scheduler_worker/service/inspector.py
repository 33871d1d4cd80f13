"""Questions about the scheduler that claim nothing, asked so that decisions need not wait."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from scheduler_worker.engine.capacity import Capacity, by_arithmetic, by_placing
from scheduler_worker.engine.explain import Explanation, explain, last_to_go
from scheduler_worker.engine.misses import Miss
from scheduler_worker.hosts.cache import HostCache
from scheduler_worker.hosts.snapshot import Snapshot
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from scheduler_worker.model.request import Request
from scheduler_worker.service.scheduler import Scheduler

# Explaining a request for more instances than this is slow enough to be done on a copy.
_FEW_INSTANCES = 10
_COPY_WAIT_SECONDS = 30

# What serving does to a request before the engine sees it. May raise NoValidHost.
Prefilter = Callable[[Request, HostCache], Request]


class Inspector:
    def __init__(self, scheduler: Scheduler, prefilter: Prefilter) -> None:
        self._scheduler = scheduler
        self._prefilter = prefilter
        self._copy_lock = threading.Lock()

    def catch_up(self) -> None:
        """Hear what the other workers have claimed."""
        with contextlib.suppress(SchedulerUnavailable):  # the cache is worth showing regardless
            self._scheduler.sync()

    @contextlib.contextmanager
    def current(self) -> Iterator[HostCache]:
        self.catch_up()
        with self._scheduler.reading() as cache:
            yield cache

    def explain(self, request: Request, host: str | None = None) -> Explanation:
        driver, clock = self._scheduler.driver, self._scheduler.clock
        with self.current() as cache:
            try:
                request = self._prefilter(request, cache)
            except NoValidHost as refusal:
                return Explanation(refusal=refusal.reason)
            if len(request.instance_uuids) <= _FEW_INSTANCES:
                return explain(driver, cache, request, clock(), host)
        with self._copy() as (cache, now):
            return explain(driver, cache, request, now, host)

    def capacity(self, request: Request) -> Capacity:
        driver, clock = self._scheduler.driver, self._scheduler.clock
        with self.current() as cache:
            try:
                request = self._prefilter(request, cache)
            except NoValidHost:
                return Capacity(0)
            if counted := by_arithmetic(driver, cache, request, clock()):
                return counted
        with self._copy() as (cache, now):
            return by_placing(driver, cache, request, now)

    def last_to_go(self, request: Request) -> list[Miss]:
        scheduler = self._scheduler
        with scheduler.reading() as cache:
            request = self._prefilter(request, cache)
            return last_to_go(scheduler.driver, cache, request, scheduler.clock())

    @contextlib.contextmanager
    def _copy(self) -> Iterator[tuple[HostCache, float]]:
        """A private cache and its time. One at a time, as each is as large as the real one."""
        if not self._copy_lock.acquire(timeout=_COPY_WAIT_SECONDS):
            raise SchedulerUnavailable("The worker is busy with another such question.")
        try:
            with self._scheduler.reading() as cache:
                snapshot = Snapshot.of(cache, self._scheduler.clock())
                settings = cache.fleet.settings
            yield snapshot.restore(settings), snapshot.taken_at
        finally:
            self._copy_lock.release()
