"""Waiting for work that has been queued for another thread."""

from concurrent.futures import Future
from typing import TypeVar

from scheduler_worker.model.errors import SchedulerUnavailable

T = TypeVar("T")


def result_if_started_within(future: Future[T], seconds: float, excuse: str) -> T:
    """Cancel work that is still queued after `seconds`, and raise SchedulerUnavailable(excuse).

    Work that has started is waited for however long it takes, because it may have an effect.
    """
    try:
        return future.result(seconds)
    except TimeoutError:
        if future.cancel():
            raise SchedulerUnavailable(excuse) from None
    return future.result()
