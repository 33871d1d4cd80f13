"""Questions about the scheduler that claim nothing, asked so that decisions need not wait."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.holds.offers import free_slots_for
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from scheduler_worker.model.request import Request
from scheduler_worker.planning.capacity import Capacity, by_arithmetic, by_placing
from scheduler_worker.planning.explain.explanation import Explanation, explain, last_to_go
from scheduler_worker.planning.explain.misses import Miss
from scheduler_worker.service.owner import Work
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.snapshot import Snapshot

T = TypeVar("T")

# Explaining a request for more instances than this is slow enough to be done on a snapshot.
_FEW_INSTANCES = 10
_SNAPSHOT_WAIT_SECONDS = 30


class Inspector:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._snapshot_lock = threading.Lock()

    def look(self, work: Work[T]) -> T:
        """On the cache, once it has heard what the other workers have claimed."""
        with contextlib.suppress(SchedulerUnavailable):  # the cache is worth showing regardless
            self._scheduler.transactions.catch_up()
        return self._scheduler.owner.run(work)

    def explain(self, request: Request, host: str | None = None) -> Explanation:
        run = self.look if len(request.instance_uuids) <= _FEW_INSTANCES else self.on_snapshot
        return run(self._asking(functools.partial(explain, host=host), request))

    def capacity(self, request: Request) -> Capacity:
        try:
            counted = self.look(self._asking(by_arithmetic, request))
            counted = counted or self.on_snapshot(self._asking(by_placing, request))
        except NoValidHost as refusal:
            counted = Capacity(0, reason=refusal.reason)
        held = self._scheduler.owner.run(lambda cache, now: free_slots_for(request, cache))
        return replace(counted, held=held)

    def last_to_go(self, request: Request) -> list[Miss]:
        return self._scheduler.owner.run(self._asking(last_to_go, request))

    def _asking(self, question: Callable[[Engine, Draft, Request], T], request: Request) -> Work[T]:
        engine = self._scheduler.engine
        return lambda cache, now: question(engine, Draft(cache, now), request)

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
