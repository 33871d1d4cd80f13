"""Questions about the scheduler. They claim nothing, and never take the ledger's lock."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.rehearsal import rehearse
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.request import Request
from scheduler_worker.openstack.nova_plugins.process import once_plugins_run
from scheduler_worker.planning.capacity import Capacity, count
from scheduler_worker.planning.explain.explanation import (
    Explanation,
    explain,
    last_to_go,
    unread_hints,
)
from scheduler_worker.planning.explain.misses import Miss
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.service.waiting import result_if_started_within
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.snapshot import Snapshot

T = TypeVar("T")
Args = TypeVarTuple("Args")

# Explaining a request for more instances than this is slow enough to be done on a snapshot.
_FEW_INSTANCES = 10
_SNAPSHOT_WAIT_SECONDS = 30


class Inspector:
    """Make one for each scheduler: it has the one thread that runs the `snapshot_engine`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._snapshot_thread = ThreadPoolExecutor(1, "snapshot")

    def explain(self, request: Request, host: str | None = None) -> Explanation:
        if len(request.instance_uuids) > _FEW_INSTANCES:
            return self.on_snapshot(explain, request, host)
        return self.on_cache(explain, request, host)

    def capacity(self, request: Request) -> Capacity:
        return count(request, self.on_cache, self.on_snapshot)

    def last_to_go(self, request: Request) -> list[Miss]:
        """The nodes that came closest to taking a request that has just been refused."""
        return self._scheduler.owner.run(self._ask, last_to_go, (request,))

    def unread_hints(self, request: Request) -> list[str]:
        """The request's scheduler hints that no enabled plug-in is known to read."""
        if request.filter_names:  # Its own filters must be built and asked, as only the owner may.
            return self._scheduler.owner.run(self._unread_hints, request)
        return unread_hints(self._scheduler.engine, request)

    def rehearse(self, requests: list[Request]) -> None:
        """Build the columns that such requests need, so that the first call is like any other."""
        self._scheduler.owner.run(self._rehearse, requests)

    def snapshot(self) -> Snapshot:
        """All that the cache holds, at one moment."""
        return self.look(Snapshot.of)

    # Where a question can run

    def look(self, work: Callable[[HostCache, float, *Args], T], *args: *Args) -> T:
        """Have the owner run `work(cache, now, *args)`, after reading the other workers' changes.

        Calls wait meanwhile, so the work must be quick.
        """
        self.catch_up()
        return self._scheduler.owner.run(work, *args)

    def catch_up(self) -> None:
        with contextlib.suppress(SchedulerUnavailable):  # The cache is worth showing regardless.
            self._scheduler.committer.catch_up()

    def on_cache(self, question: Callable[[Engine, Draft, *Args], T], *args: *Args) -> T:
        """Like `look`, for `question(engine, draft, *args)`. The draft is not kept."""
        return once_plugins_run(lambda: self.look(self._ask, question, args))

    def on_snapshot(self, question: Callable[[Engine, Draft, *Args], T], *args: *Args) -> T:
        """Run a slow `question(engine, draft, *args)` on a copy of the cache, while calls go on.

        The question must use no engine but the one that it is given. Such questions run one at a
        time, as each copy takes as much memory as the cache does.
        """
        answer = self._snapshot_thread.submit(self._ask_a_copy, question, args)
        excuse = "The worker is busy with another such question."
        return result_if_started_within(answer, _SNAPSHOT_WAIT_SECONDS, excuse)

    def _ask_a_copy(self, question: Callable[..., T], args: tuple[object, ...]) -> T:
        configuration, snapshot = self._scheduler.configuration, self.snapshot()
        draft = Draft(snapshot.restore(configuration.cache_settings), snapshot.taken_at)
        return question(configuration.snapshot_engine, draft, *args)

    # On the owner's thread

    def _ask(
        self, cache: HostCache, now: float, question: Callable[..., T], args: tuple[object, ...]
    ) -> T:
        with Draft(cache, now) as draft:
            return question(self._scheduler.engine, draft, *args)

    def _unread_hints(self, cache: HostCache, now: float, request: Request) -> list[str]:
        return unread_hints(self._scheduler.engine, request)

    def _rehearse(self, cache: HostCache, now: float, requests: list[Request]) -> None:
        rehearse(self._scheduler.engine, requests, cache, now)
