"""Waiting on conditions, so that no test depends on the speed of the machine."""

import time

DEADLINE = 90.0


def wait_until(condition, what="the condition", *, timeout=DEADLINE, ignore=()):
    """Return the first true value of `condition()`. Exceptions in `ignore` count as false."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while True:
        try:
            if outcome := condition():
                return outcome
        except ignore as error:
            outcome = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}; last saw {outcome!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
