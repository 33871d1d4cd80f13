"""Repeats a piece of work on a thread of its own, whatever goes wrong."""

import logging
import threading
from collections.abc import Callable

from scheduler_worker.model.errors import ConfigError, SchedulerUnavailable

LOG = logging.getLogger(__name__)

RETRY_PAUSE = 1.0


class PeriodicTask(threading.Thread):
    """Calls `work`, which returns the seconds until the next call, or None if it is finished.

    After an exception it tries again in `retry_pause` seconds. Consecutive failures of one type are
    logged once, as "Cannot <purpose>".
    """

    def __init__(
        self, purpose: str, work: Callable[[], float | None], retry_pause: float = RETRY_PAUSE
    ) -> None:
        # The bridge has nothing to save, so its threads just end with the process.
        super().__init__(name=purpose, daemon=True)
        self.is_failing = False
        self._work = work
        self._retry_pause = retry_pause
        self._is_stopping = False
        self._woken = threading.Event()

    def wake(self) -> None:
        """Makes the next call of `work` begin now, or as soon as the current one ends."""
        self._woken.set()

    def stop(self) -> None:
        self._is_stopping = True
        self.wake()

    def run(self) -> None:
        failure = None
        while not self._is_stopping:
            earlier, failure = failure, None
            try:
                pause = self._work()
            except Exception as error:
                pause, failure = self._retry_pause, error
            self.is_failing = failure is not None
            if type(failure) is not type(earlier):
                self._log(failure)
            if pause is None:
                return
            self._woken.wait(pause)
            self._woken.clear()

    def _log(self, failure: Exception | None) -> None:
        if failure is None:
            LOG.info("Able to %s again", self.name)
            return
        trace = None if isinstance(failure, ConfigError | SchedulerUnavailable) else failure
        LOG.error("Cannot %s; will keep trying: %s", self.name, failure, exc_info=trace)
