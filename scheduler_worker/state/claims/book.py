"""The claims in force: how reports confirm them, and when they end."""

import heapq
from collections import deque
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from scheduler_worker.model.records import Claim, RecordKey
from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.book import Book
from scheduler_worker.state.charges import Charges
from scheduler_worker.state.claims import attempts
from scheduler_worker.state.claims.tracked import TrackedClaim, may_be_an_earlier_stay
from scheduler_worker.state.columns.index import Index
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.groups.members import MemberIndex

RECENT_CLAIMS = 1_000


class ClaimBook(Book[Claim]):
    """A claim is *open* until a report lists its instance, and *confirmed* from then on."""

    kind = Claim

    def __init__(
        self, unsaved: set[RecordKey], fleet: Fleet, charges: Charges, members: MemberIndex
    ) -> None:
        super().__init__(unsaved)
        self._fleet = fleet
        self._charges = charges
        self._members = members
        self._tracked: dict[str, TrackedClaim] = {}
        # This keeps what we knew of the claims that a draft has removed, in case it puts them back.
        self._set_aside: dict[str, TrackedClaim] = {}
        self._by_node: Index[NodeKey, TrackedClaim] = Index()
        self._by_instance: Index[str, TrackedClaim] = Index()
        self._open_ids: set[str] = set()
        # This is a heap of (time, claim id) at which to check for expiry.
        # Outdated entries are skipped.
        self._expiries: list[tuple[float, str]] = []
        # The ids of the claims that are final, and not just a draft's.
        self._final_ids: set[str] = set()
        # These open claims are overdue, and are kept until a Nova bridge says
        # what became of their builds.
        self._awaiting_nova: set[str] = set()
        self._expired: list[Claim] = []
        # The latest claims of all workers wait here for FragmentationWeigher,
        # which learns from them.
        self.recent = deque[Claim](maxlen=RECENT_CLAIMS)

    # Look-ups

    @property
    def open_count(self) -> int:
        return len(self._open_ids)

    def open(self) -> list[Claim]:
        return [self._by_id[id] for id in self._open_ids]

    def on_node(self, key: NodeKey) -> list[Claim]:
        return [tracked.claim for tracked in self._by_node[key]]

    def of_instance(self, instance_uuid: str) -> list[Claim]:
        return [tracked.claim for tracked in self._by_instance[instance_uuid]]

    def unconfirmed(self, instance_uuids: Iterable[str]) -> list[Claim]:
        return [
            tracked.claim
            for instance_uuid in instance_uuids
            for tracked in self._by_instance[instance_uuid]
            if not tracked.claim.is_confirmed
        ]

    # What callers do

    def end(self, claims: Iterable[Claim]) -> None:
        self.write(dict.fromkeys(claim.id for claim in claims))

    def amend(self, claim: Claim) -> None:
        """Stores the claim, in place of any that has its id."""
        self.write({claim.id: claim})

    def withdraw(self, attempt_id: str, instance_uuids: Iterable[str]) -> None:
        """Takes a failed attempt out of its open claims. A claim with no other attempt ends."""
        open_claims = self.unconfirmed(instance_uuids)
        rests = ((claim, attempts.without(claim, attempt_id)) for claim in open_claims)
        self.write({claim.id: rest for claim, rest in rests if rest is not claim})

    def renew(self, instance_uuids: Iterable[str], now: float) -> None:
        """Give the instances' open claims a whole `claim_ttl` from now."""
        expires_at = now + self._fleet.settings.claim_ttl
        for claim in self.unconfirmed(instance_uuids):
            self.amend(replace(claim, expires_at=max(claim.expires_at, expires_at)))

    def finish_build(self, claim_id: str) -> None:
        """Stops counting a claim as an I/O operation.

        A simulation needs this, as no report comes.
        """
        if (tracked := self._tracked.get(claim_id)) and (node := self._fleet.get(tracked.node_key)):
            tracked.is_build = False
            self._charges.recount(node)

    # What reports do

    def review(self, node: HostState, now: float) -> list[Claim]:
        """Checks a node's claims against its new report.

        A claim is confirmed if the report lists its instance. If the instance has come and gone,
        the claim is ended and returned. The node must be recounted afterwards.
        """
        left = [
            x.claim for x in self._by_node[node.key] if not x.apply_report(node.own_report, now)
        ]
        self.end(left)
        self._confirm(node, now)
        return left

    def confirm(self, claims: Iterable[Claim], now: float) -> None:
        """Check these claims against what their nodes have reported already."""
        for key in dict.fromkeys(claim.node_key for claim in claims):
            if (node := self._fleet.get(key)) and self._confirm(node, now):
                self._charges.recount(node)

    def follow(self, instance_uuids: Iterable[str], node: HostState, now: float) -> None:
        """The node has begun to list these instances, so their claims elsewhere were not used.

        If an instance has no claim here, it was built on an alternate. Its claim then moves here,
        which frees the first choice and takes the instance's groups along.
        """
        unused = [
            claim
            for claim in self.unconfirmed(instance_uuids)
            if claim.node_key != node.key
            and node.host.lower() not in claim.origins
            and not may_be_an_earlier_stay(claim, node.report.timestamp)
        ]
        if not unused:
            return
        here = {claim.instance_uuid for claim in self.on_node(node.key)}
        latest = {claim.instance_uuid: claim for claim in unused}
        arrived = {x.id: _moved(x, node) for uuid, x in latest.items() if uuid not in here}
        self.write({claim.id: arrived.get(claim.id) for claim in unused})
        self.confirm(self.on_node(node.key), now)

    def _confirm(self, node: HostState, now: float) -> bool:
        """Confirms the claims that the node's report shows.

        Returns whether it must be recounted.
        """
        # Other workers may hold an older report for as long as it is live, and hear it late.
        keep_for = 2 * self._fleet.settings.stale_after
        counts_less = False
        for tracked in self._by_node[node.key]:
            before, counted = tracked.claim, (tracked.counts_instance, tracked.counts_resources)
            tracked.confirm(node.own_report, node.reported_at, now + keep_for)
            if sighting := node.sightings.get(before.instance_uuid):
                tracked.note_dropped_report(sighting.instance, sighting.at, sighting.at + keep_for)
            if tracked.claim is not before:
                self.amend(tracked.claim)
            counts_less |= counted != (tracked.counts_instance, tracked.counts_resources)
        return counts_less

    # What time does

    def overdue(self, now: float, has_bridge: bool) -> list[Claim]:
        """Returns the claims that must end now.

        Behind Nova, an overdue open claim is kept until the bridge says whether Nova is still
        building the instance, but for no longer than a silent node is remembered.
        """
        settings = self._fleet.settings
        longest_silence = max(settings.forget_after, settings.stale_after)
        overdue = {}
        while self._expiries and self._expiries[0][0] <= now:
            claim = self.get(heapq.heappop(self._expiries)[1])
            if claim is None or claim.expires_at > now:
                continue
            give_up_at = claim.expires_at + longest_silence
            if has_bridge and now < give_up_at and self._may_be_built_by_nova(claim):
                self._awaiting_nova.add(claim.id)
                heapq.heappush(self._expiries, (give_up_at, claim.id))
            else:
                overdue[claim.id] = claim
        return list(overdue.values())

    def lapse(self, claims: list[Claim]) -> None:
        """End claims whose time has run out."""
        self.end(claims)
        self._expired += (claim for claim in claims if not claim.is_confirmed)

    def take_expired(self) -> list[Claim]:
        """Returns the open claims that have expired in this worker since this was last called."""
        expired, self._expired = self._expired, []
        return expired

    def awaiting_nova(self, now: float) -> list[Claim]:
        """Returns the open claims that `overdue` has kept, and that nobody has renewed since."""
        still_open = (self._by_id[id] for id in self._awaiting_nova & self._open_ids)
        overdue = [claim for claim in still_open if claim.expires_at <= now]
        self._awaiting_nova = {claim.id for claim in overdue}
        return overdue

    def _may_be_built_by_nova(self, claim: Claim) -> bool:
        """Whether the claim is open, and its node is in a Nova cell or has not reported yet."""
        node = self._fleet.get(claim.node_key)
        return not claim.is_confirmed and (node is None or bool(node.report.facts.cell_uuid))

    # What other workers do

    def absorb(self, theirs: Mapping[str, Claim | None], now: float) -> dict[str, Claim | None]:
        taken = super().absorb(theirs, now)
        fresh = list(filter(None, taken.values()))
        self.confirm(fresh, now)
        self._follow_earlier_reports([claim for claim in fresh if not claim.is_confirmed], now)
        return taken

    def _prefers_own(self, id: str, theirs: Claim | None) -> bool:
        """Ours wins if we have ended or confirmed the claim, and have yet to store that."""
        if not self.is_unsaved(id):
            return False
        if ours := self.get(id):
            return theirs is None and ours.is_confirmed
        # We ended the claim. But if another attempt has joined it since, that call may have been
        # answered, so the claim must stay.
        known = {attempt for old in self._replaced.get(id, ()) if old for attempt in old.attempts}
        return theirs is None or known.issuperset(theirs.attempts)

    def _follow_earlier_reports(self, claims: list[Claim], now: float) -> None:
        """An alternate may have been reported before this worker heard of the claim."""
        listed: dict[HostState, list[str]] = {}
        for claim in claims:
            for node in self._fleet.locate(claim.instance_uuid):
                is_listed = claim.instance_uuid in (node.report.instances or ())
                if is_listed and node.reported_at >= claim.created_at:
                    listed.setdefault(node, []).append(claim.instance_uuid)
        for node, instance_uuids in listed.items():
            self.follow(set(instance_uuids), node, now)

    # Indexes

    def _note_final(self, id: str) -> None:
        self._set_aside.pop(id, None)
        if claim := self.get(id):
            self._final_ids.add(id)
            if claim.slot_id is None:
                self._members.joined_without_slot.update(claim.group_ids)
            heapq.heappush(self._expiries, (claim.expires_at, id))
            self.recent.append(claim)
        else:
            self._final_ids.discard(id)

    def _reindex(self, changes: list[tuple[Claim | None, Claim | None]]) -> None:
        removed, added = [], []
        for old, new in changes:
            self._members.replace(old, new)
            if old and new and _charge_alike(old, new):
                self._tracked[new.id].claim = new
            else:
                removed += [self._untrack(old)] if old else []
                added += [self._track(new)] if new else []
            if new and not new.is_confirmed:
                self._open_ids.add(new.id)
            elif old:
                self._open_ids.discard(old.id)
        self._charges.update(removed, added)

    def _track(self, claim: Claim) -> TrackedClaim:
        tracked = self._set_aside.get(claim.id)
        if not (tracked and _charge_alike(tracked.claim, claim)):
            tracked = TrackedClaim(claim)
        tracked.claim = claim
        self._tracked[claim.id] = tracked
        self._by_node.add(claim.node_key, tracked)
        self._by_instance.add(claim.instance_uuid, tracked)
        return tracked

    def _untrack(self, claim: Claim) -> TrackedClaim:
        tracked = self._tracked.pop(claim.id)
        if claim.id in self._final_ids:
            self._set_aside.setdefault(claim.id, tracked)
        self._by_node.remove(claim.node_key, tracked)
        self._by_instance.remove(claim.instance_uuid, tracked)
        return tracked


def _charge_alike(one: Claim, other: Claim) -> bool:
    """Whether two versions of a claim charge the same node with the same room."""
    return (one.node_key, one.created_at, one.usage) == (
        other.node_key,
        other.created_at,
        other.usage,
    )


def _moved(claim: Claim, node: HostState) -> Claim:
    """Returns the claim on another node, without the fields that were true only of the first."""
    return replace(
        claim,
        host=node.host,
        node=node.nodename,
        usage=replace(claim.usage, host_type=None),
        labels={},
        in_place=False,
        resources_seen_at=None,
        report_timestamp=None,
        allocation=None,
        allocated_by=(),
        owned_allocation=None,
    )
