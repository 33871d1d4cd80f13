"""Threads behind a queue of bounded length."""

import logging
import queue
import threading
from collections.abc import Callable

LOG = logging.getLogger(__name__)

Job = Callable[[], None]


class Pool:
    """Its threads never keep the process alive: a reply waits for a dead broker for ever."""

    def __init__(self, name: str, max_threads: int, max_waiting: int) -> None:
        self._name = name
        self._max_threads = max_threads
        self._max_unfinished = max_threads + max_waiting
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._threads = 0
        self._unfinished = 0
        self._changed = threading.Condition()

    def submit(self, job: Job) -> bool:
        """Returns False, and drops the job, if too many are waiting."""
        with self._changed:
            if self._unfinished >= self._max_unfinished:
                return False
            self._unfinished += 1
            if self._threads < min(self._unfinished, self._max_threads):
                self._threads += 1
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
        self._jobs.put(job)
        return True

    def drain(self, timeout: float) -> bool:
        """Finish the jobs and end the threads. Returns False if time ran out."""
        with self._changed:
            for _ in range(self._threads):
                self._jobs.put(None)
            return self._changed.wait_for(lambda: not self._unfinished, timeout)

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:
                LOG.exception("A job of the pool %s failed", self._name)
            with self._changed:
                self._unfinished -= 1
                self._changed.notify_all()
