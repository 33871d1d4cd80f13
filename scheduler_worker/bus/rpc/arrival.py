"""When the call that is being served arrived, which may be long before it got a thread."""

import contextvars
import time

arrived_at: contextvars.ContextVar[float] = contextvars.ContextVar("arrived_at")


def of_this_call() -> float:
    """When the call arrived, by `time.monotonic`. Outside a call, this is the present time."""
    return arrived_at.get(time.monotonic())
