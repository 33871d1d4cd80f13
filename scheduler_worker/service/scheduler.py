"""The cache, the engine and the ledger, and the locks that make them one scheduler."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from scheduler_worker.engine.driver import Driver
from scheduler_worker.hosts.cache import HostCache
from scheduler_worker.hosts.settings import CacheSettings
from scheduler_worker.hosts.trial import Trial
from scheduler_worker.ledger import Ledger, LedgerConflict
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from scheduler_worker.model.records import Changes, News
from scheduler_worker.model.request import Request

T = TypeVar("T")

# Workers whose turns collided should not try again in step.
_BACK_OFF_SECONDS = 0.01

# Work on the cache, in a turn of the ledger. It lists how to undo itself if the turn fails.
Undo = list[Callable[[], None]]


class Refusal(NoValidHost):
    """NoValidHost with the engine's record, which stays in the worker."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.refusal or "")
        self.decision = decision


class Scheduler:
    """Thread-safe. The cache's lock is never held while the database is waited for."""

    def __init__(
        self,
        driver: Driver,
        settings: CacheSettings,
        ledger: Ledger,
        timeout: float = 10,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.driver = driver
        self.ledger = ledger
        self.clock = clock
        # How many turns had to be tried again.
        self.conflicts = 0
        self._timeout = timeout
        self._cache = HostCache(settings)
        self._cache_lock = threading.Lock()
        self._ledger_lock = threading.Lock()

    def configure(self, driver: Driver, settings: CacheSettings) -> None:
        with self.reading() as cache:
            self.driver = driver
            cache.configure(settings)

    @contextlib.contextmanager
    def reading(self) -> Iterator[HostCache]:
        """The cache, under its lock. Casts also change it this way; the ledger hears later."""
        with self._cache_lock:
            yield self._cache

    def select(self, request: Request) -> Decision:
        """Decide and claim, as one step across all workers. Raises NoValidHost."""

        def decide(now: float, undo: Undo) -> Decision:
            with Trial(self._cache, request, now) as trial:
                decision = self.driver.decide(trial)
                if decision.refusal is None:
                    trial.keep()
                    undo.append(trial.revert)
            return decision

        decision = self._in_turn(decide)
        if decision.refusal is not None:
            raise Refusal(decision)
        return decision

    def release(self, instance_uuids: Iterable[str]) -> int:
        """End the instances' unconfirmed claims. Returns how many there were."""
        uuids = set(instance_uuids)
        released: set[str] = set()  # across retries, as an ended claim stays ended

        def end(now: float, undo: Undo) -> int:
            claims = self._cache.claims.unconfirmed(uuids)
            self._cache.claims.end(claims)
            released.update(claim.id for claim in claims)
            return len(released)

        return self._in_turn(end)

    def sync(self) -> None:
        """Tell the ledger what casts changed, hear the other workers, and let old things go."""
        self._in_turn(lambda now, undo: self._cache.forget_silent_nodes(now))

    def status(self) -> dict[str, int]:
        with self.reading() as cache:
            return {
                "hosts": len(cache.fleet),
                "hosts_up": int(cache.fleet.is_up(self.clock()).sum()),
                "aggregates": len(cache.aggregates),
                "claims": cache.claims.open_count,
            }

    def _in_turn(self, work: Callable[[float, Undo], T]) -> T:
        deadline = time.monotonic() + self._timeout
        if not self._ledger_lock.acquire(timeout=self._timeout):
            raise SchedulerUnavailable("The scheduler is too busy.")
        try:
            while True:
                try:
                    return self._try_turn(work)
                except LedgerConflict:
                    self.conflicts += 1
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(random.uniform(0, _BACK_OFF_SECONDS))
        finally:
            self._ledger_lock.release()

    def _try_turn(self, work: Callable[[float, Undo], T]) -> T:
        undo: Undo = []
        changes: Changes = {}
        try:
            with self.ledger.turn() as turn:
                with self._cache_lock:
                    now = self.clock()
                    if turn.is_rewound:
                        self._restore(turn.news)
                    self._cache.absorb(turn.news, now)
                    result = work(now, undo)
                    changes = self._cache.take_unsaved()
                turn.write(changes)
        except BaseException:
            with self._cache_lock:
                self._cache.unsaved.update(changes)
                for step in undo:
                    step()
            raise
        return result

    def _restore(self, news: News) -> None:
        """Give back to the ledger what it has lost. A claim too many errs on the safe side."""
        keys = {(type(record), record.id) for record in self._cache.records()}
        self._cache.unsaved.update(keys - news.changes.keys())
