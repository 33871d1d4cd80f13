"""Ends the claims whose allocations have gone from Placement.

Nova deletes the allocation of a build that it gives up. If that happens between two of the host's
reports, no report ever shows the instance, and its claim would keep the room until it expired.
"""

import contextlib
import math
import threading
import time

from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.records import Claim
from scheduler_worker.openstack.placement.api import Placement, allocations_of
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft

# The background audit checks a claim only this long after it was made, or was last checked.
REST_SECONDS = 10.0
_CLAIMS_AT_A_TIME = 50
# The background audit takes no more of the time, as a storm of boots leaves many claims open.
_TIME_SHARE = 0.02


class Audit:
    """Asks Placement about the claims that are allocated, and that no report bears out."""

    def __init__(self, placement: Placement, scheduler: Scheduler) -> None:
        self._placement = placement
        self._scheduler = scheduler
        self._lock = threading.Lock()
        self._looked_at: dict[str, float] = {}
        self._next_start = -math.inf

    def start(self) -> None:
        """Run an audit in the background, unless one is under way."""
        is_due = time.monotonic() >= self._next_start and not self._lock.locked()
        if is_due and self._scheduler.summary.open_claims:
            threading.Thread(target=self._run_in_background, name="audit", daemon=True).start()

    def run(self, rest: float = 0) -> None:
        """Check the claims that nobody has checked since `rest` seconds before this call."""
        cutoff = time.monotonic() - rest
        with self._lock:
            began = time.monotonic()
            suspects = self._scheduler.owner.run(_suspects, rest)
            self._looked_at = {id: self._looked_at.get(id, -math.inf) for id in suspects}
            due = [id for id, looked_at in self._looked_at.items() if looked_at < cutoff]
            due = sorted(due, key=self._looked_at.__getitem__)[:_CLAIMS_AT_A_TIME]
            if gone := [suspects[id] for id in due if self._is_gone(suspects[id])]:
                self._scheduler.committer.run(_end_unchanged, gone)
            self._looked_at |= dict.fromkeys(due, began)

    def _run_in_background(self) -> None:
        began = time.monotonic()
        with contextlib.suppress(SchedulerUnavailable):  # The outage has been logged already.
            self.run(REST_SECONDS)
            self._next_start = began + (time.monotonic() - began) / _TIME_SHARE

    def _is_gone(self, claim: Claim) -> bool:
        assert claim.allocation
        held = self._placement.consumer(claim.instance_uuid).allocations
        return held.keys().isdisjoint(allocations_of(claim.allocation))


def _suspects(cache: HostCache, now: float, min_age: float) -> dict[str, Claim]:
    def is_reported(claim: Claim) -> bool:
        node = cache.fleet.get(claim.node_key)
        return claim.instance_uuid in ((node and node.report.consumers) or ())

    return {
        claim.id: claim
        for claim in cache.claims.open()
        if claim.is_allocated and claim.created_at <= now - min_age and not is_reported(claim)
    }


def _end_unchanged(draft: Draft, claims: list[Claim]) -> None:
    """A claim that has changed since its check may have been allocated again, by a new attempt."""
    draft.remove([claim for claim in claims if draft.cache.claims.get(claim.id) == claim])
