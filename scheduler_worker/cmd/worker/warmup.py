"""When to ask the hosts for reports, and when enough have come to take calls."""

import math

# Reports have stopped coming when no node has come up for this long.
QUIET_SECONDS = 1.5
_ASK_AGAIN_SECONDS = 2 * QUIET_SECONDS


class Warmup:
    """The wait for reports after connecting, so that an empty cache refuses no request."""

    def __init__(self, longest: float, now: float) -> None:
        self.began_at = now
        self._ends_at = now + longest
        self._hosts_up = 0
        self._progress_at = now
        self._asked_at: float | None = None

    def is_over(self, hosts_up: int, expected: int, now: float) -> bool:
        """`expected` is how many nodes should be up, or 0 if nobody knows."""
        if hosts_up > self._hosts_up:
            self._hosts_up, self._progress_at = hosts_up, now
        if now >= self._ends_at:
            return True
        if expected:
            return hosts_up >= expected
        return hosts_up > 0 and self.is_quiet(now)

    def is_quiet(self, now: float) -> bool:
        return now - self._progress_at >= QUIET_SECONDS

    def should_ask(self, now: float) -> bool:
        """Ask at first, and again after a silence, as publishers may reconnect after we did."""
        asked_at = self._asked_at
        if asked_at is not None and now - max(asked_at, self._progress_at) < _ASK_AGAIN_SECONDS:
            return False
        self._asked_at = now
        return True


class StaleWatch:
    """Notices nodes going stale, whose reports may only have been lost."""

    def __init__(self) -> None:
        self._hosts_down = 0
        self._is_wanted = False
        self._asked_at = -math.inf

    def should_ask(self, hosts_down: int, pause: float, now: float) -> bool:
        """Every host answers, so two requests are at least `pause` seconds apart."""
        self._is_wanted = hosts_down > (0 if self._is_wanted else self._hosts_down)
        self._hosts_down = hosts_down
        if not self._is_wanted or now - self._asked_at < pause:
            return False
        self._is_wanted, self._asked_at = False, now
        return True
