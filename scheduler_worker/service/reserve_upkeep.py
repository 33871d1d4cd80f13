"""Keeps the reserve for failures in step with the cache, outside the ledger's lock.

The work runs on the owner's thread, in pieces between which calls get their turn.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable

from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters.spelling import did_you_mean, suggest
from scheduler_worker.model.errors import SchedulerError, SchedulerUnavailable
from scheduler_worker.model.request import Request
from scheduler_worker.planning.failover.check import FailoverCheck
from scheduler_worker.planning.failover.status import ReserveStatus, status_of
from scheduler_worker.service.owner import Owner
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.state import ZONE_KEY

LOG = logging.getLogger(__name__)

# A decision spends no more than this on other changes than its own while the ledger is locked.
PIECE_SECONDS = 0.01
# On average, a round spends this long on work that can wait, in pieces of the shorter time.
_TIDYING_SECONDS, _TIDYING_PIECE_SECONDS = 0.015, 0.003
# A call that has waited this long for the reserve fails.
_LONGEST_WAIT_SECONDS = 30


class ReserveBehind(SchedulerUnavailable):
    """More has changed than a decision should take in while it has the ledger locked."""

    def __init__(self) -> None:
        super().__init__("The scheduler is taking in many changes to its hosts just now.")


class ReserveUpkeep:
    """Any thread but the owner may call it. It does nothing unless `[failover] scope` is set."""

    def __init__(self, owner: Owner, engine: Callable[[], Engine]) -> None:
        # This is as of the last round.
        self.status: ReserveStatus | None = None
        self._owner = owner
        self._engine = engine
        self._tidying_left = 0.0

    def do_round(self) -> None:
        """The worker calls this about once a second."""
        before = self.status
        if not (before or FailoverCheck.of(self._engine())):
            return
        self.update()
        # Packing a whole rack overruns a piece, and later rounds make up for that.
        self._tidying_left = min(self._tidying_left, 0) + _TIDYING_SECONDS
        while self._tidying_left > 0 and self._owner.run(self._tidy):
            pass
        while not self._owner.run(self._update_status):
            pass
        if self.status:
            self._log_news(before, self.status)

    def update(self, seconds: float = math.inf) -> bool:
        """Brings the whole reserve up to date. Returns False if the time was not enough."""
        deadline = time.monotonic() + seconds
        # After an error, as when Nova's plug-ins are starting, a later round or a call goes on.
        with contextlib.suppress(SchedulerError):
            while not self._owner.run(self._update):
                if time.monotonic() > deadline:
                    return False
        return True

    def wait_for(self, request: Request, began_at: float) -> ReserveBehind | None:
        """Updates what a request needs. Returns a failure if that takes too long."""
        while time.monotonic() - began_at < _LONGEST_WAIT_SECONDS:
            # The decision will meet any such error again, and knows what to do about it.
            with contextlib.suppress(SchedulerError):
                if not self._owner.run(self._is_ready_for, request):
                    continue
            return None
        return ReserveBehind()

    def _log_news(self, before: ReserveStatus | None, status: ReserveStatus) -> None:
        if status.short_domains and not (before and before.short_domains):
            LOG.warning("%s See 'scheduler-manage plan repair'.", status.shortfall_in_words())
        elif before and before.short_domains and not status.short_domains:
            LOG.info("The reserve for failures is whole again")
        if status.nodes_without_key and not (before and before.nodes_without_key):
            keys = self._owner.run(lambda cache, now: {ZONE_KEY, *cache.fleet.metadata_keys()})
            LOG.warning(
                "[failover] scope: %d nodes have no %r, so each counts as failing alone.%s",
                status.nodes_without_key,
                status.scope,
                "" if status.scope in keys else did_you_mean(suggest([status.scope], keys)),
            )

    # On the owner's thread

    def is_ready_for(self, draft: Draft, request: Request) -> bool:
        check = FailoverCheck.of(self._engine())
        return check is None or check.catch_up(draft, request, PIECE_SECONDS)

    def _is_ready_for(self, cache: HostCache, now: float, request: Request) -> bool:
        return self.is_ready_for(Draft(cache, now), request)

    def _tidy(self, cache: HostCache, now: float) -> bool:
        """Returns whether there is more to do."""
        check, began_at = FailoverCheck.of(self._engine()), time.monotonic()
        has_more = check is not None and check.reserve_in(cache).tidy(now, _TIDYING_PIECE_SECONDS)
        self._tidying_left -= time.monotonic() - began_at
        return has_more

    def _update(self, cache: HostCache, now: float) -> bool:
        check = FailoverCheck.of(self._engine())
        return check is None or check.reserve_in(cache).update(now, PIECE_SECONDS)

    def _update_status(self, cache: HostCache, now: float) -> bool:
        """Returns False if there is more to do first."""
        if not self._update(cache, now):
            return False
        if check := FailoverCheck.of(self._engine()):
            self.status = status_of(check.reserve_in(cache))
        else:
            self.status = cache.failover_reserve = None
        return True
