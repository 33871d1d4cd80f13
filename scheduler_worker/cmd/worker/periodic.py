"""A task that a worker repeats. Each has a thread, so a dead database does not hold up the bus."""

import threading
from abc import ABC, abstractmethod

from scheduler_worker.model.throttle import Throttle

ROUND_SECONDS = 1.0


class PeriodicTask(ABC):
    def __init__(self) -> None:
        self._throttle = Throttle()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=type(self).__name__, daemon=True)

    @abstractmethod
    def _do_round(self) -> float:
        """Do the task once. Returns the seconds until the next round."""

    def _finish(self) -> None:  # noqa: B027
        """This runs on the task's thread after the last round."""

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout: float) -> bool:
        """Returns whether the task ended within `timeout`. It may be waiting for a dead server."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                pause = self._do_round()
            except Exception as error:
                self._throttle.warn("round", "Housekeeping failed", cause=error)
                pause = ROUND_SECONDS
        self._finish()
