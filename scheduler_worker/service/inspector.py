"""Questions about the scheduler that claim nothing, asked so that decisions need not wait."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from scheduler_worker.engine.drivers.driver import Driver
from scheduler_worker.engine.holds.offers import bind, free_slots_for, in_the_way
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from scheduler_worker.model.request import Request
from scheduler_worker.planning.capacity import Capacity, by_arithmetic, by_placing
from scheduler_worker.planning.explain.explanation import Explanation, explain, last_to_go
from scheduler_worker.planning.explain.misses import Miss
from scheduler_worker.planning.holds.search import Prefilter
from scheduler_worker.service.owner import Work
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.snapshot import Snapshot

T = TypeVar("T")

# Explaining a request for more instances than this is slow enough to be done on a snapshot.
_FEW_INSTANCES = 10
_SNAPSHOT_WAIT_SECONDS = 30


class Inspector:
    def __init__(self, scheduler: Scheduler, prefilter: Prefilter) -> None:
        self._scheduler = scheduler
        self._prefilter = prefilter
        self._snapshot_lock = threading.Lock()

    def look(self, work: Work[T]) -> T:
        """On the cache, once it has heard what the other workers have claimed."""
        with contextlib.suppress(SchedulerUnavailable):  # the cache is worth showing regardless
            self._scheduler.transactions.catch_up()
        return self._scheduler.owner.run(work)

    def explain(self, request: Request, host: str | None = None) -> Explanation:
        run = self.look if len(request.instance_uuids) <= _FEW_INSTANCES else self.on_snapshot

        def tell(driver: Driver, cache: HostCache, asked: Request, now: float) -> Explanation:
            found = explain(driver, cache, asked, now, host)
            if found.refusal is None:
                return found
            return replace(found, holds=list(in_the_way(driver, Draft(cache, now), asked)))

        try:
            return run(self._asking(tell, request))
        except NoValidHost as refusal:
            return Explanation(refusal=refusal.reason)

    def capacity(self, request: Request) -> Capacity:
        try:
            counted = self.look(self._asking(by_arithmetic, request, to_all=True))
            counted = counted or self.on_snapshot(self._asking(by_placing, request, to_all=True))
        except NoValidHost as refusal:
            counted = Capacity(0, reason=refusal.reason)
        held = self._scheduler.owner.run(lambda cache, now: free_slots_for(request, cache))
        return replace(counted, held=held)

    def last_to_go(self, request: Request) -> list[Miss]:
        return self._scheduler.owner.run(self._asking(last_to_go, request))

    def _asking(
        self,
        question: Callable[[Driver, HostCache, Request, float], T],
        request: Request,
        to_all: bool = False,
    ) -> Work[T]:
        driver = self._scheduler.driver

        def ask(cache: HostCache, now: float) -> T:
            with Draft(cache, now) as draft:
                asked = bind(driver, draft, self._prefilter(request, cache), to_all)
                if asked.held:
                    draft.remove(filter(None, map(cache.claims.get, asked.held.set_aside)))
                return question(driver, cache, asked, now)

        return ask

    def on_snapshot(self, work: Work[T]) -> T:
        """On this thread. One at a time, as each takes as much memory as the cache does."""
        if not self._snapshot_lock.acquire(timeout=_SNAPSHOT_WAIT_SECONDS):
            raise SchedulerUnavailable("The worker is busy with another such question.")
        try:
            snapshot, settings = self.look(
                lambda cache, now: (Snapshot.of(cache, now), cache.fleet.settings)
            )
            return work(snapshot.restore(settings), snapshot.taken_at)
        finally:
            self._snapshot_lock.release()
