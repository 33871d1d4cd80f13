"""The rules of a claim: what one report of its node means for it."""

import msgspec

from scheduler_worker.model.records import Claim
from scheduler_worker.model.report import HostReport

# Stands for the time of a report without a timestamp: no other report is provably later.
UNDATED = 1e18


class Holding:
    """A claim as this worker counts it.

    Workers see reports at different moments. The claim says when its instance was first
    reported; each worker goes on counting it until its own report of the node is that recent.
    """

    __slots__ = ("claim", "counts_instance", "counts_resources", "has_lapsed")

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.counts_resources = True
        self.counts_instance = True
        # Confirmed so long ago that every live report is later. Only its group places remain.
        self.has_lapsed = False

    def review(self, report: HostReport, keep_until: float) -> bool:
        """Take in a report of the claim's node. Says whether the claim still stands."""
        claim = self.claim
        listed = report.instances.get(claim.instance_uuid) if report.instances else None
        shows_instance = listed is not None and (
            not claim.in_place
            or (claim.flavor_id is not None and listed.flavor_id == claim.flavor_id)
        )
        if report.consumers is None:
            shows_resources = shows_instance
        else:
            is_consumer = claim.instance_uuid in report.consumers
            shows_resources = is_consumer and (shows_instance or not claim.in_place)

        after_instance = self._follows(report, claim.instance_seen_at, self.counts_instance)
        after_resources = self._follows(report, claim.resources_seen_at, self.counts_resources)
        if listed is None:
            left_node = after_instance and (report.instances is not None or self.has_lapsed)
            left_placement = after_resources and report.consumers is not None and not is_consumer
            if left_node or left_placement:
                return False

        self.counts_instance = not (shows_instance or after_instance)
        self.counts_resources = not (shows_resources or after_resources)
        seen_at = UNDATED if report.timestamp is None else report.timestamp
        if shows_resources and claim.resources_seen_at is None:
            self.claim = msgspec.structs.replace(self.claim, resources_seen_at=seen_at)
        if shows_instance and claim.instance_seen_at is None:
            self.claim = msgspec.structs.replace(
                self.claim, instance_seen_at=seen_at, expires_at=max(claim.expires_at, keep_until)
            )
        return True

    def _follows(self, report: HostReport, seen_at: float | None, was_counted: bool) -> bool:
        """Whether the report was measured after the one that first showed the claim."""
        if self.has_lapsed:
            return True
        if seen_at is None:
            return False
        if report.timestamp is None or seen_at == UNDATED:
            return not was_counted  # with no times to compare, trust only what we saw ourselves
        return report.timestamp > seen_at
