"""The time of day, and how far it can be trusted."""

import time
from collections.abc import Callable
from typing import NamedTuple

# A smaller change is drift, or a leap second.
_STEP_SECONDS = 2
# A clock that has stepped ahead is believed once it has kept to its new time for this long.
DOUBT_SECONDS = 3600


class Reading(NamedTuple):
    now: float
    # By how many seconds the clock has jumped since it was last read. Usually 0.
    step: float
    # By how many seconds `now` may be ahead of the true time, because of a recent jump. Usually 0.
    doubt: float

    @property
    def certain(self) -> float:
        """A time that has certainly come. Whatever is deleted for its age must go by this."""
        return self.now - self.doubt


class Clock:
    """Notices when the wall clock jumps, by comparing it with a steady one. Not thread-safe."""

    def __init__(
        self, wall: Callable[[], float] = time.time, steady: Callable[[], float] = time.monotonic
    ) -> None:
        self.wall = wall
        self.steady = steady
        self._offset = wall() - steady()
        # How the two clocks differed before each recent jump, and the steady time of that jump.
        self._earlier_offsets: list[tuple[float, float]] = []

    def read(self) -> Reading:
        now, steady = self.wall(), self.steady()
        before, self._offset = self._offset, now - steady
        step = self._offset - before
        if abs(step) > _STEP_SECONDS:
            self._earlier_offsets.append((before, steady))
        elif self._earlier_offsets:
            step = 0
        else:
            return Reading(now, 0, 0)
        recent = [
            (offset, at) for offset, at in self._earlier_offsets if steady - at < DOUBT_SECONDS
        ]
        self._earlier_offsets = recent
        return Reading(now, step, max([0, *(self._offset - offset for offset, _ in recent)]))
