"""Trying again, for a moment, what failed for a reason that passes."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from scheduler_worker.model.errors import SchedulerUnavailable

T = TypeVar("T")

# A load balancer finds another server in this time. A call that timed out is not made again.
OUTAGE_SECONDS = 2.0
_FIRST_PAUSE = 0.05


def retrying(work: Callable[[], T], passing: type[Exception], seconds: float) -> T:
    """Try the work again whenever it raises `passing`, for up to `seconds`, and then raise that."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while True:
        try:
            return work()
        except passing:
            if (left := deadline - time.monotonic()) <= 0:
                raise
        time.sleep(min(random.uniform(pause / 2, pause), left))
        pause *= 2


def through_outage(work: Callable[[], T]) -> T:
    return retrying(work, SchedulerUnavailable, OUTAGE_SECONDS)
