"""Work that is repeated on a thread of its own, whatever goes wrong."""

import logging
import threading
from collections.abc import Callable

LOG = logging.getLogger(__name__)

RETRY_PAUSE = 1.0


class Routine(threading.Thread):
    """`work` returns the seconds until its next turn. A run of failures is logged once."""

    def __init__(self, purpose: str, work: Callable[[], float]) -> None:
        # The bridge has nothing to save, so its threads just end with the process.
        super().__init__(name=purpose, daemon=True)
        self._work = work
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        pause, is_failing = 0.0, False
        while not self._stopping.wait(pause):
            try:
                pause = self._work()
            except Exception:
                if not is_failing:
                    LOG.exception("Cannot %s; will keep trying", self.name)
                pause, is_failing = RETRY_PAUSE, True
            else:
                if is_failing:
                    LOG.info("Able to %s again", self.name)
                is_failing = False
