"""The rules of a claim: what one report of its node means for it."""

import msgspec

from scheduler_worker.model.records import Claim
from scheduler_worker.model.report import HostReport

# Stands for the time of a report without a timestamp: no other report is provably later.
UNDATED = 1e18


class Holding:
    """A claim as this worker counts it.

    Workers see reports at different moments. The claim says when its instance was first
    reported; each worker goes on counting it until its own report of the node shows the
    instance, or is provably later than that.
    """

    __slots__ = ("claim", "counts_instance", "counts_resources", "forget_at")

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.counts_resources = True
        self.counts_instance = True
        # When to give up a place in a group on a node that this worker has never heard from.
        self.forget_at: float | None = None

    def hear(self, report: HostReport, now: float) -> bool:
        """Take in a report that has just arrived. Says whether the claim still stands.

        Only such a report can show that the instance has come and gone. One from the cache may
        be stale, or dated by a clock that has since been set back.
        """
        claim, uuid = self.claim, self.claim.instance_uuid
        # Confirmed so long ago that every live report is later, whatever its timestamp.
        has_lapsed = claim.is_confirmed and now >= claim.expires_at
        after_instance = has_lapsed or self._follows(
            report, claim.instance_seen_at, self.counts_instance
        )
        after_resources = has_lapsed or self._follows(
            report, claim.resources_seen_at, self.counts_resources
        )
        self.counts_instance, self.counts_resources = not after_instance, not after_resources
        if uuid in (report.instances or ()):
            return True
        left_node = has_lapsed or (after_instance and report.instances is not None)
        left_placement = (
            after_resources and report.consumers is not None and uuid not in report.consumers
        )
        return not (left_node or left_placement)

    def confirm(self, report: HostReport, keep_until: float) -> None:
        """Stop counting whatever part of the claim the report includes."""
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

        self.counts_instance &= not shows_instance
        self.counts_resources &= not shows_resources
        seen_at = UNDATED if report.timestamp is None else report.timestamp
        if shows_resources and claim.resources_seen_at is None:
            self.claim = msgspec.structs.replace(self.claim, resources_seen_at=seen_at)
        if shows_instance and claim.instance_seen_at is None:
            self.claim = msgspec.structs.replace(
                self.claim, instance_seen_at=seen_at, expires_at=max(claim.expires_at, keep_until)
            )

    def _follows(self, report: HostReport, seen_at: float | None, was_counted: bool) -> bool:
        """Whether the report was measured after the one that first showed the claim."""
        if seen_at is None or may_be_an_earlier_stay(self.claim, seen_at):
            return False
        if report.timestamp is None or seen_at == UNDATED:
            return not was_counted  # with no times to compare, trust only what we saw ourselves
        return report.timestamp > seen_at


def may_be_an_earlier_stay(claim: Claim, seen_at: float | None) -> bool:
    """A report from before a move was decided may list the instance on a node that it has left.

    This compares two machines' clocks, so it may only ever make a claim last longer.
    """
    return bool(claim.origins) and seen_at is not None and seen_at < claim.created_at
