"""The one thread that runs ledger transactions. What all workers must agree on is queued here.

For each transaction, the committer locks the ledger, has the owner of the cache run the jobs that
are waiting, commits what they changed, and only then gives their callers the results. So calls
that arrive together share one commit, and the owner never waits for the database.
"""

import collections
import contextlib
import dataclasses
import math
import queue
import random
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar, TypeVarTuple

from scheduler_worker.model.errors import SchedulerUnavailable, outcome_of
from scheduler_worker.model.priority import Urgency, seconds_to_give
from scheduler_worker.model.records import Update
from scheduler_worker.service.owner import Owner
from scheduler_worker.service.waiting import result_if_started_within
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.storage.ledger import FarBehind, Ledger, LedgerConflict, LedgerTransaction

T = TypeVar("T")
Args = TypeVarTuple("Args")

# A change to the cache that must reach the ledger even if that is down just now. It is made again
# after each read of the ledger until a transaction has stored it, so it must be idempotent.
PendingWrite = Callable[[HostCache], None]

# A transaction starts no more jobs after this long, so that other workers get the lock.
ADMIT_SECONDS = 0.05
# A caller whose last job has run waits no longer than this for others' jobs to share its commit.
LINGER_SECONDS = 0.002
# One caller's run of jobs ends its transaction this soon after a more urgent call has arrived.
# That call's thread would otherwise get no turn in which to queue its own job.
STEP_ASIDE_SECONDS = 0.0005
# Workers whose transactions collided pause for a random time, so as not to collide again.
_BACK_OFF_SECONDS = 0.01
# If other workers write faster than this one reads, it has to catch up with the ledger locked.
_MAX_CATCH_UPS = 3
_TOO_SLOW = "The ledger or an earlier call takes too long."


@dataclasses.dataclass(eq=False)
class Job(Generic[T]):
    """Work to run in a draft of its own, which is kept unless the work raises.

    After a conflict with another worker the work is run again. A commit that fails may have
    reached the ledger all the same, and `undo` must then take the work back.
    """

    work: Callable[[Draft], T]
    undo: PendingWrite | None = None
    # The caller waits here for the work's result or exception. A `Future` for each request would
    # add a twentieth to the time of a `select_many`.
    outcome: queue.SimpleQueue[T | BaseException] = dataclasses.field(
        default_factory=queue.SimpleQueue, init=False
    )
    # A conflict after this time fails the job, rather than have it run again.
    deadline: float = dataclasses.field(default=math.inf, init=False)
    # Its caller has more jobs in the queue, and so is not yet waiting for a commit.
    has_followers: bool = dataclasses.field(default=False, init=False)


@dataclasses.dataclass
class _Batch:
    """What one transaction has taken on."""

    jobs: list[Job[Any]]
    # The result or the exception of each job that has run. Callers get them after the commit.
    outcomes: dict[Job[Any], Any] = dataclasses.field(default_factory=dict)
    pending_writes: list[PendingWrite] = dataclasses.field(default_factory=list)


class _FairQueue:
    """Callers take turns, one job each, and each caller's jobs keep their order. Thread-safe."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._callers: collections.deque[collections.deque[Job[Any]]] = collections.deque()
        self._retries: collections.deque[Job[Any]] = collections.deque()

    def __len__(self) -> int:
        with self._lock:
            return len(self._retries) + sum(map(len, self._callers))

    @property
    def has_one_caller(self) -> bool:
        return len(self._callers) == 1

    def add(self, jobs: Iterable[Job[Any]]) -> None:
        """Queue the jobs of one caller."""
        with self._lock:
            self._line_up(collections.deque(jobs))

    def retry(self, jobs: Sequence[Job[Any]]) -> None:
        """Put jobs that have been taken back at the front."""
        with self._lock:
            self._retries.extendleft(reversed(jobs))

    def take(self) -> Job[Any] | None:
        """The next job. From now on its caller cannot withdraw it."""
        with self._lock:
            if self._retries:
                return self._retries.popleft()
            if not self._callers:
                return None
            jobs = self._callers.popleft()
            job = jobs.popleft()
            job.has_followers = bool(jobs)
            self._line_up(jobs)
            return job

    def withdraw(self, job: Job[Any]) -> Iterable[Job[Any]]:
        """If the job is its caller's next, remove and return it and that caller's later jobs."""
        with self._lock:
            for position, jobs in enumerate(self._callers):
                if jobs[0] is job:
                    del self._callers[position]
                    return jobs
            return ()

    def _line_up(self, jobs: collections.deque[Job[Any]]) -> None:
        if jobs:
            jobs[0].deadline = time.monotonic() + self._timeout
            self._callers.append(jobs)


class Committer:
    """Any thread but the owner may call it. A job that waits for `timeout` seconds fails."""

    def __init__(self, owner: Owner, ledger: Ledger, timeout: float) -> None:
        # How many transactions had to be tried again.
        self.conflicts = 0
        self._owner = owner
        self._ledger = ledger
        self._timeout = timeout
        self._queue = _FairQueue(timeout)
        self._thread = ThreadPoolExecutor(1, "committer")
        # This is held from when a transaction is asked for until it starts.
        self._transaction_due = threading.Lock()
        # Only the owner's thread touches this list.
        self._pending_writes: list[PendingWrite] = []

    def run(
        self, work: Callable[[Draft, *Args], T], *args: *Args, undo: PendingWrite | None = None
    ) -> T:
        """Run `work(draft, *args)` as a `Job`, and return its result once that is stored."""
        job = Job(lambda draft: work(draft, *args), undo)
        self._submit([job])
        return self._result(job)

    def run_each(self, jobs: Sequence[Job[T]]) -> list[T | Exception]:
        """Run jobs in order, each to succeed or fail alone. Other callers' jobs run in between."""
        self._submit(jobs)
        return [outcome_of(self._result, job) for job in jobs]

    def write_later(self, write: PendingWrite) -> None:
        """Change the cache now, and have the next transaction that succeeds store the change."""
        self._owner.run(self._add_pending_write, write)

    def store_pending_writes(self) -> None:
        """Try to store them at once. If the ledger is down, a later transaction stores them."""
        with contextlib.suppress(SchedulerUnavailable):
            self.run(lambda draft: None)

    def catch_up(self) -> None:
        """Read what the other workers have written, without taking the ledger's lock."""
        result_if_started_within(self._thread.submit(self._catch_up), self._timeout, _TOO_SLOW)

    def close(self) -> None:
        """Close the ledger's connection, once the transaction that is under way has ended."""
        self._thread.submit(self._ledger.close).result()

    def _submit(self, jobs: Iterable[Job[Any]]) -> None:
        self._queue.add(jobs)
        self._ask_for_transaction()

    def _ask_for_transaction(self) -> None:
        if self._transaction_due.acquire(blocking=False):
            self._thread.submit(self._commit_waiting_jobs)

    def _result(self, job: Job[T]) -> T:
        """A job that has started may have an effect, so it is waited for however long it takes."""
        try:
            outcome = job.outcome.get(timeout=self._timeout)
        except queue.Empty:
            # The caller's later jobs fail too, as each would wait just as long.
            for withdrawn in self._queue.withdraw(job):
                withdrawn.outcome.put(SchedulerUnavailable(_TOO_SLOW))
            outcome = job.outcome.get()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    # On the committer's thread

    def _commit_waiting_jobs(self) -> None:
        self._transaction_due.release()
        # Taking the first job now means that, if the database is slow, its caller learns why.
        if not (first := self._queue.take()):
            return
        batch = _Batch([first])
        try:
            self._commit(batch)
        except LedgerConflict as conflict:
            self._retry_or_fail(batch.jobs, conflict)
        except BaseException as error:
            for job in [*batch.jobs, *iter(self._queue.take, None)]:
                job.outcome.put(error)
        else:
            for job, outcome in batch.outcomes.items():
                job.outcome.put(outcome)
        if self._queue:
            self._ask_for_transaction()

    def _commit(self, batch: _Batch) -> None:
        for _ in range(_MAX_CATCH_UPS):
            with contextlib.suppress(FarBehind):
                return self._run_transaction(batch, is_brief=True)
            self._catch_up()
        self._run_transaction(batch, is_brief=False)

    def _run_transaction(self, batch: _Batch, is_brief: bool) -> None:
        # Other workers should not wait for the lock while our owner gets through its backlog.
        self._owner.wait_for_earlier_work()
        transaction = None
        try:
            with self._ledger.transaction(is_brief) as transaction:
                self._owner.run(self._run_jobs, transaction, batch)
        except BaseException:
            if transaction:
                self._owner.run(self._take_back, transaction, batch)
            raise

    def _retry_or_fail(self, jobs: list[Job[Any]], conflict: LedgerConflict) -> None:
        self.conflicts += 1
        now = time.monotonic()
        self._queue.retry([job for job in jobs if now < job.deadline])
        for job in jobs:
            if now >= job.deadline:
                job.outcome.put(conflict)
        time.sleep(random.uniform(0, _BACK_OFF_SECONDS))

    def _catch_up(self) -> None:
        self._owner.run(self._absorb, self._ledger.read())

    # On the owner's thread

    def _run_jobs(
        self, cache: HostCache, now: float, transaction: LedgerTransaction, batch: _Batch
    ) -> None:
        self._absorb(cache, now, transaction.update)
        batch.pending_writes, self._pending_writes = self._pending_writes, []
        cache.expire(now)
        admit_until, job = time.monotonic() + ADMIT_SECONDS, batch.jobs[0]
        while True:
            try:
                with Draft(cache, now) as draft:
                    result = job.work(draft)  # For a call, this is `Scheduler._place`.
                    draft.keep()
                batch.outcomes[job] = result
            except BaseException as error:
                batch.outcomes[job] = error
            if not job.has_followers:
                admit_until = min(admit_until, time.monotonic() + LINGER_SECONDS)
            elif self._queue.has_one_caller and seconds_to_give(Urgency.MANY_REQUESTS):
                admit_until = min(admit_until, time.monotonic() + STEP_ASIDE_SECONDS)
            if time.monotonic() >= admit_until or not (following := self._queue.take()):
                break
            batch.jobs.append(job := following)
            # An instance's latest claim is found by its time, so no two jobs may tie.
            now = math.nextafter(now, math.inf)
        transaction.write(cache.records.take_unsaved())

    def _take_back(
        self, cache: HostCache, now: float, transaction: LedgerTransaction, batch: _Batch
    ) -> None:
        cache.records.unsaved.update(transaction.written)
        self._pending_writes += batch.pending_writes
        self._pending_writes += [job.undo for job in batch.jobs if job.undo]
        self._absorb(cache, now, Update())

    def _absorb(self, cache: HostCache, now: float, update: Update) -> None:
        cache.absorb(update, now)
        for write in self._pending_writes:
            write(cache)

    def _add_pending_write(self, cache: HostCache, now: float, write: PendingWrite) -> None:
        self._pending_writes.append(write)
        write(cache)
