"""Work that the ledger must order. All that is waiting shares one transaction.

The owner of the cache never waits for the database. Instead, a caller that finds the connection
free locks the ledger, has the owner run whatever is waiting, and commits for everybody.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.records import Update
from scheduler_worker.service.owner import Owner
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.storage.ledger import FarBehind, Ledger, LedgerConflict, LedgerTransaction

T = TypeVar("T")

# A change that may be made any number of times, and is until a transaction has stored it.
Correction = Callable[[HostCache], None]

# A transaction admits no more work after this long, so that other workers get their turn.
ADMIT_SECONDS = 0.05
# Workers whose turns collided should not try again in step.
_BACK_OFF_SECONDS = 0.01
# If other workers write faster than this one reads, it has to catch up with the ledger locked.
_MAX_CATCH_UPS = 3


@dataclasses.dataclass(eq=False)
class _Job:
    work: Callable[[Draft], Any]
    undo: Correction | None
    deadline: float
    result: Any = None
    error: BaseException | None = None
    is_done: bool = False


class Transactions:
    def __init__(self, owner: Owner, ledger: Ledger, timeout: float) -> None:
        # How many transactions had to be tried again.
        self.conflicts = 0
        self._owner = owner
        self._ledger = ledger
        self._timeout = timeout
        # Guards the next two.
        self._changed = threading.Condition()
        self._waiting: collections.deque[_Job] = collections.deque()
        self._is_connection_free = True
        # Only the owner touches these.
        self._corrections: list[Correction] = []

    def run(self, work: Callable[[Draft], T], undo: Correction | None = None) -> T:
        """Run it in a draft of its own, which is kept unless it raises, and return once stored.

        If the commit fails, it may yet have reached the ledger: `undo` must take it back.
        """
        return self.queue(work, undo)()

    def run_durably(self, work: Callable[[Draft], T], undo: Correction | None = None) -> T:
        """Like `run`, but return only once the change would outlast a power cut.

        This is for an operator's changes, which no report from a host would bring back.
        """
        result = self.run(work, undo)
        try:
            self._ledger.flush()
        except SchedulerUnavailable:
            if undo:
                self.correct(undo)
            raise
        return result

    def queue(self, work: Callable[[Draft], T], undo: Correction | None = None) -> Callable[[], T]:
        """The first half of `run`. What it returns is the second, and must be called."""
        job = _Job(work, undo, time.monotonic() + self._timeout)
        with self._changed:
            self._waiting.append(job)
        return functools.partial(self._finish, job)

    def _finish(self, job: _Job) -> Any:
        while not job.is_done:
            with self._connection(job) as is_ours:
                if is_ours:
                    self._lead()
        if job.error:
            raise job.error
        return job.result

    def correct(self, correction: Correction) -> None:
        """Make the change now, and see that the ledger gets it once it can be reached."""

        def note(cache: HostCache, now: float) -> None:
            self._corrections.append(correction)
            correction(cache)

        self._owner.run(note)

    def catch_up(self) -> None:
        """Hear the other workers, without the ledger's lock."""
        job = _Job(lambda draft: None, None, time.monotonic() + self._timeout)
        with self._connection(job, is_queued=False) as is_ours:
            if is_ours:
                self._catch_up()

    @contextlib.contextmanager
    def _connection(self, job: _Job, is_queued: bool = True) -> Iterator[bool]:
        """Waits for it. Gives False if somebody else has done the job meanwhile."""
        with self._changed:
            while not (job.is_done or self._is_connection_free):
                left = job.deadline - time.monotonic()
                if left <= 0 and (job in self._waiting or not is_queued):
                    self._waiting = collections.deque(x for x in self._waiting if x is not job)
                    raise SchedulerUnavailable("The ledger or an earlier call takes too long.")
                self._changed.wait(left if left > 0 else None)
            is_ours = not job.is_done
            self._is_connection_free &= not is_ours
        try:
            yield is_ours
        finally:
            if is_ours:
                with self._changed:
                    self._is_connection_free = True
                    self._changed.notify_all()

    def _lead(self) -> None:
        admitted: list[_Job] = []
        try:
            self._transact(admitted)
        except BaseException as error:
            self._fail(admitted, error)
        else:
            for job in admitted:
                job.is_done = True

    def _transact(self, admitted: list[_Job]) -> None:
        for _ in range(_MAX_CATCH_UPS):
            with contextlib.suppress(FarBehind):
                return self._take_turn(admitted, is_brief=True)
            self._catch_up()
        self._take_turn(admitted, is_brief=False)

    def _take_turn(self, admitted: list[_Job], is_brief: bool) -> None:
        self._owner.wait_for_earlier_work()  # which other workers should not have to wait for
        made: list[Correction] = []
        transaction = None
        try:
            with self._ledger.transaction(is_brief) as transaction:
                self._owner.run(functools.partial(self._decide, transaction, admitted, made))
        except BaseException:
            if transaction:
                made += filter(None, (job.undo for job in admitted))
                self._owner.run(functools.partial(self._take_back, transaction, made))
            raise

    def _fail(self, admitted: list[_Job], error: BaseException) -> None:
        """After a conflict the jobs that have time left wait again. Otherwise all of them fail."""
        is_conflict, now = isinstance(error, LedgerConflict), time.monotonic()
        with self._changed:
            jobs, self._waiting = [*admitted, *self._waiting], collections.deque()
            for job in jobs:
                if is_conflict and now < job.deadline:
                    self._waiting.append(job)
                else:
                    job.error, job.is_done = error, True
        if is_conflict:
            self.conflicts += 1
            time.sleep(random.uniform(0, _BACK_OFF_SECONDS))

    def _catch_up(self) -> None:
        self._owner.run(functools.partial(self._absorb, self._ledger.read()))

    # On the owner's thread

    def _absorb(self, update: Update, cache: HostCache, now: float) -> None:
        cache.absorb(update, now)
        for correction in self._corrections:
            correction(cache)

    def _decide(
        self,
        transaction: LedgerTransaction,
        admitted: list[_Job],
        made: list[Correction],
        cache: HostCache,
        now: float,
    ) -> None:
        self._absorb(transaction.update, cache, now)
        made += self._corrections
        self._corrections = []
        cache.expire(now)
        started = time.monotonic()
        while not admitted or time.monotonic() - started < ADMIT_SECONDS:
            with self._changed:
                if not self._waiting:
                    break
                admitted.append(job := self._waiting.popleft())
            try:
                with Draft(cache, now) as draft:
                    job.result, job.error = job.work(draft), None
                    draft.keep()
            except BaseException as error:
                job.error = error
            now = math.nextafter(now, math.inf)  # every worker fits claims in the order of age
        transaction.write(cache.take_unsaved())

    def _take_back(
        self,
        transaction: LedgerTransaction,
        corrections: list[Correction],
        cache: HostCache,
        now: float,
    ) -> None:
        cache.unsaved.update(transaction.written)
        self._corrections += corrections
        self._absorb(Update(), cache, now)
