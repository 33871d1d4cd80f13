"""Retries calls to the cloud's APIs, and to the workers, during an outage."""

import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.text import duration

T = TypeVar("T")
Args = TypeVarTuple("Args")

POLL_SECONDS = 1
# Until the cloud has answered once, a wrong address is likelier than an outage,
# so retries end soon.
FIRST_CONTACT_SECONDS = 10
# After that, retries go on for long enough to let a controller fail over.
OUTAGE_SECONDS = 300


class Retrier:
    """Retries a step while it raises SchedulerUnavailable. It is also the executor's clock."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._seconds = FIRST_CONTACT_SECONDS

    def __call__(self, step: Callable[[*Args], T], *args: *Args) -> T:
        """Returns `step(*args)`.

        A retry runs the whole step again, so a step that changes something must first check whether
        it has already done so.
        """
        deadline = None
        while True:
            try:
                result = step(*args)
            except SchedulerUnavailable as error:
                if deadline is None:
                    deadline = self.now() + self._seconds
                    self._say(f"Trying again for up to {duration(self._seconds)}. {error}")
                elif self.now() >= deadline:
                    raise
                self.pause()
            else:
                self._seconds = OUTAGE_SECONDS
                return result

    def now(self) -> float:
        return time.monotonic()

    def pause(self, seconds: float = 0) -> None:
        time.sleep(max(seconds, POLL_SECONDS))
