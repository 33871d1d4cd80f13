"""Limits the rate of warnings, so that a faulty sender cannot flood the log."""

import logging
import threading
import time
from collections.abc import Hashable

LOG = logging.getLogger(__name__)

WINDOW_SECONDS = 60
WARNINGS_PER_WINDOW = 50


class Throttle:
    """Logs each subject at most once in a window of time, and limits the subjects per window."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._window_ends = 0.0
        self._subjects: set[Hashable] = set()
        self._withheld = 0

    def warn(
        self, subject: Hashable, message: str, *args: object, cause: BaseException | None = None
    ) -> None:
        """Logs a warning, unless the subject is being throttled.

        Give a `cause` if the fault is ours or a plug-in's. It is logged as an error, with a
        traceback.
        """
        if self.admits(subject):
            LOG.log(logging.ERROR if cause else logging.WARNING, message, *args, exc_info=cause)

    def admits(self, subject: Hashable) -> bool:
        """Tells whether to log about the subject now, and counts it as logged or withheld."""
        with self._lock:
            if (now := time.monotonic()) >= self._window_ends:
                if self._withheld:
                    LOG.warning("Withheld %d more warnings like those above", self._withheld)
                self._window_ends, self._subjects, self._withheld = now + WINDOW_SECONDS, set(), 0
            if subject in self._subjects or len(self._subjects) >= WARNINGS_PER_WINDOW:
                self._withheld += 1
                return False
            self._subjects.add(subject)
            return True
