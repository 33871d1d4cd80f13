"""Sitting out an outage of the cloud's APIs."""

import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from scheduler_worker.model.errors import SchedulerUnavailable

T = TypeVar("T")
Args = TypeVarTuple("Args")

POLL_SECONDS = 1
# Until the cloud has answered once, a wrong address is likelier than an outage.
FIRST_CONTACT_SECONDS = 10
# Long enough for a controller to fail over.
OUTAGE_SECONDS = 300


class Patience:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._seconds = FIRST_CONTACT_SECONDS

    def __call__(self, step: Callable[[*Args], T], *args: *Args) -> T:
        """The whole step is run again, so one that changes something must look first."""
        deadline = None
        while True:
            try:
                result = step(*args)
            except SchedulerUnavailable as error:
                if deadline is None:
                    deadline = self.now() + self._seconds
                    self._say(f"Trying again for up to {self._seconds} s. {error}")
                elif self.now() >= deadline:
                    raise
                self.pause()
            else:
                self._seconds = OUTAGE_SECONDS
                return result

    def now(self) -> float:
        return time.monotonic()

    def pause(self) -> None:
        time.sleep(POLL_SECONDS)
