"""When the call that is being served arrived, which may be long before it got a thread."""

import contextvars
import time

arrived_at: contextvars.ContextVar[float] = contextvars.ContextVar("arrived_at")


def of_this_call() -> float:
    """By `time.monotonic`. Outside a call it is now."""
    return arrived_at.get(time.monotonic())
