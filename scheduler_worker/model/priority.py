"""Lets a worker's long work stand aside while a call for a decision is being answered.

Python runs one thread at a time, and gives each its turn. A call passes through four threads, and
would wait for a busy fifth at every step. So long work calls `give_way` between its own steps.
Where no such call is under way, as in `scheduler-manage`, that costs next to nothing.
"""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# A call that takes longer than this is waiting for something else, such as Placement or a report.
_LONGEST_PRECEDENCE = 0.02
# When calls overlap without a pause, long work gets this much time after each wait.
_GUARANTEED_RUN = 0.01
_SLICE_SECONDS = 0.001

# When each call that is under way began. This is global, as all threads share one interpreter.
_calls: dict[object, float] = {}
_call_ended = threading.Condition()


class _Thread(threading.local):
    may_run_until = 0.0


_this_thread = _Thread()


@contextlib.contextmanager
def precedence() -> Iterator[None]:
    """Long work gives way to this block, at least to its beginning."""
    with _call_ended:
        _calls[call := object()] = time.monotonic()
    try:
        yield
    finally:
        with _call_ended:
            del _calls[call]
            if not _calls:
                _call_ended.notify_all()


def never_give_way() -> None:
    """For a thread that calls wait for."""
    _this_thread.may_run_until = float("inf")


def give_way() -> None:
    """Waits, for a few milliseconds at most, until no call is under way."""
    if not _calls or (now := time.monotonic()) < _this_thread.may_run_until:
        return
    with _call_ended:
        latest = max(_calls.values(), default=now)
        if not _call_ended.wait_for(lambda: not _calls, latest + _LONGEST_PRECEDENCE - now):
            _this_thread.may_run_until = time.monotonic() + _GUARANTEED_RUN


def in_slices(results: Iterable[T], most: int = 20) -> Iterator[list[T]]:
    """Yields a few results of lazy work at a time, and gives way between those slices.

    A slice ends after a millisecond, or at `most` results, as the cache's owner may get it next.
    """
    taken: list[T] = []
    ends_at = time.monotonic() + _SLICE_SECONDS
    for result in results:
        taken.append(result)
        if len(taken) == most or time.monotonic() >= ends_at:
            yield taken
            give_way()
            taken, ends_at = [], time.monotonic() + _SLICE_SECONDS
    if taken:
        yield taken
