"""The rules of a claim: what one report of its node means for it."""

from msgspec.structs import replace

from scheduler_worker.model.records import Claim
from scheduler_worker.model.report import HostReport, Instance
from scheduler_worker.state.fleet.charge import Charge

# This stands for the timestamp of a report that has none. No other report is provably later.
UNDATED = 1e18
# If two reports' timestamps are further apart than their arrivals by more than this, the host's
# clock has stepped.
CLOCK_STEP_SECONDS = 30


class TrackedClaim(Charge):
    """A claim as this worker counts it.

    Workers see reports at different moments. The claim says when its instance was first
    reported; each worker goes on counting it until its own report of the node shows the
    instance, or is provably later than that.
    """

    __slots__ = ("claim",)

    def __init__(self, claim: Claim) -> None:
        super().__init__(
            claim.instance_uuid,
            claim.node_key,
            claim.usage,
            claim.fitting_turn,
            claim.created_at,
            claim.report_timestamp,
        )
        self.claim = claim
        self.measured_cpus = claim.measured_cpus

    def apply_report(self, report: HostReport, now: float) -> bool:
        """Takes in a report that has just arrived. Returns False if the claim must end.

        Only a new report can show that the instance has come and gone. One from the cache may be
        stale, or dated by a clock that has since been set back.
        """
        claim, uuid = self.claim, self.claim.instance_uuid
        # A lapsed claim was confirmed so long ago that every live report is later,
        # whatever its timestamp.
        has_lapsed = claim.is_confirmed and now >= claim.expires_at
        after_instance = has_lapsed or self._is_later_than(
            report, now, claim.instance_seen_at, self.counts_instance
        )
        after_resources = has_lapsed or self._is_later_than(
            report, now, claim.resources_seen_at, self.counts_resources
        )
        self.counts_instance, self.counts_resources = not after_instance, not after_resources
        if uuid in (report.instances or ()):
            return True
        left_node = after_instance and report.instances is not None
        left_placement = (
            after_resources and report.consumers is not None and uuid not in report.consumers
        )
        return not (left_node or left_placement)

    def confirm(self, report: HostReport, arrived_at: float, keep_until: float) -> None:
        """Stop counting whatever part of the claim the cached report includes."""
        claim = self.claim
        shows_instance = self._is_shown_by((report.instances or {}).get(claim.instance_uuid))
        if report.consumers is None:
            shows_resources = shows_instance
        else:
            is_consumer = claim.instance_uuid in report.consumers
            shows_resources = is_consumer and (shows_instance or not claim.in_place)

        self.counts_instance &= not shows_instance
        self.counts_resources &= not shows_resources
        seen_at = UNDATED if report.timestamp is None else report.timestamp
        if shows_resources and claim.resources_seen_at is None:
            self.claim = replace(self.claim, resources_seen_at=seen_at)
        if shows_instance and claim.instance_seen_at in (None, UNDATED):
            self._note_instance(seen_at, arrived_at, keep_until)

    def note_dropped_report(self, listed: Instance, arrived_at: float, keep_until: float) -> None:
        """Take note of a report that lists the instance but was dropped as old.

        The host's clock may have been set back. Then the instance runs, and the cached report,
        which leaves it out, is the old one: the claim must count until that has gone stale.
        """
        if self._is_shown_by(listed) and arrived_at >= self.claim.created_at:
            if not self.claim.is_confirmed:
                self._note_instance(UNDATED, arrived_at, keep_until)
            # The claim is extended only now and then, so that not every report causes a write to
            # the ledger.
            elif self.claim.expires_at < (arrived_at + keep_until) / 2:
                self.claim = replace(self.claim, expires_at=keep_until)

    def _is_shown_by(self, listed: Instance | None) -> bool:
        """Whether a report's entry shows the claim. A resize in place needs the new flavor."""
        claim = self.claim
        return listed is not None and (
            not claim.in_place
            or (claim.usage.flavor_id is not None and listed.flavor_id == claim.usage.flavor_id)
        )

    def _note_instance(self, seen_at: float, arrived_at: float, keep_until: float) -> None:
        if seen_at != self.claim.instance_seen_at:
            self.claim = replace(
                self.claim,
                instance_seen_at=seen_at,
                confirmed_at=arrived_at,
                expires_at=max(self.claim.expires_at, keep_until),
            )

    def _is_later_than(
        self, report: HostReport, now: float, seen_at: float | None, was_counted: bool
    ) -> bool:
        """Whether the report was measured after the one that first showed the claim."""
        claim = self.claim
        if seen_at is None or may_be_an_earlier_stay(claim, seen_at):
            return False
        if report.timestamp is None or seen_at == UNDATED:
            # With no timestamps to compare, trust only what this worker has seen.
            return not was_counted
        elapsed = now - (claim.confirmed_at or claim.created_at)
        return 0 < report.timestamp - seen_at <= elapsed + CLOCK_STEP_SECONDS


def may_be_an_earlier_stay(claim: Claim, seen_at: float | None) -> bool:
    """Whether a report may list the instance only because it was on that node before a move.

    This compares two machines' clocks, so callers may use it only to make a claim last longer.
    """
    return bool(claim.origins) and seen_at is not None and seen_at < claim.created_at
