"""Lets a worker's long work stand aside while a call for a decision is being answered.

Python runs one thread at a time, and gives each its turn. A call passes through four threads, and
would wait for a busy fifth at every step. So long work calls `give_way` between its own steps.
Where no such call is under way, as in `scheduler-manage`, that costs next to nothing.
"""

import contextlib
import enum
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


class Urgency(enum.IntEnum):
    """Work gives way to the calls that are more urgent than itself."""

    NONE = 0
    MANY_REQUESTS = 1
    ONE_REQUEST = 2


_MOST_URGENT = max(Urgency)

# The urgency of each call that is under way, and when its precedence ends. This is global, as all
# threads share one interpreter.
_calls: dict[object, tuple[Urgency, float]] = {}
_call_ended = threading.Condition()


class _Thread(threading.local):
    urgency = Urgency.NONE
    may_run_until = 0.0


_this_thread = _Thread()


@contextlib.contextmanager
def precedence(urgency: Urgency) -> Iterator[None]:
    """Less urgent work gives way to this block, at least to its beginning."""
    usual, _this_thread.urgency = _this_thread.urgency, urgency
    call = object()
    # Nothing gives way to a call of no urgency, so nothing needs to know of its start or its end.
    if urgency is not Urgency.NONE:
        with _call_ended:
            _calls[call] = urgency, time.monotonic() + _LONGEST_PRECEDENCE
    try:
        yield
    finally:
        _this_thread.urgency = usual
        if urgency is not Urgency.NONE:
            with _call_ended:
                del _calls[call]
                _call_ended.notify_all()


def never_give_way() -> None:
    """For a thread that calls wait for."""
    _this_thread.urgency = _MOST_URGENT


def seconds_to_give(urgency: Urgency) -> float:
    """How much longer the calls that are under way take precedence over work of this urgency."""
    ends = [end for theirs, end in _calls.copy().values() if theirs > urgency]
    return max(max(ends) - time.monotonic(), 0) if ends else 0


def give_way() -> None:
    """Waits, for a few milliseconds at most, until no more urgent call is under way."""
    if not _calls:
        return
    urgency = _this_thread.urgency
    if urgency is _MOST_URGENT or time.monotonic() < _this_thread.may_run_until:
        return
    with _call_ended:
        if not _call_ended.wait_for(lambda: not seconds_to_give(urgency), seconds_to_give(urgency)):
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
