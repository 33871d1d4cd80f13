"""The claims in force, and their charge on the fleet."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from scheduler_worker.model.holds import SLOT_PREFIX, Slot
from scheduler_worker.model.records import Claim, RecordKey
from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.claims import attempts
from scheduler_worker.state.claims.tracked import TrackedClaim, may_be_an_earlier_stay
from scheduler_worker.state.columns.index import Index
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.hardware.fit import consume

RECENT_CLAIMS = 1_000


class ClaimBook:
    """Claims may name nodes that have not reported yet; they count from the first report.

    Counting a node's claims afresh takes as long as it has claims, so a change to many claims
    counts each of their nodes once.
    """

    def __init__(self, fleet: Fleet, unsaved: set[RecordKey]) -> None:
        self._fleet = fleet
        self._unsaved = unsaved
        self._by_id: dict[str, TrackedClaim] = {}
        self._by_node: Index[NodeKey, TrackedClaim] = Index()
        self._by_instance: Index[str, TrackedClaim] = Index()
        self._by_group: Index[str, TrackedClaim] = Index()
        self._open_ids: set[str] = set()
        self._free_slots: Index[tuple[str, int], TrackedClaim] = Index()
        self.free_slot_count = 0
        # By slot, the last claim to come or go, until the holds have been settled.
        self.changed_slots: dict[str, Claim] = {}
        self._expiries: list[tuple[float, str]] = []
        # The attempts of each claim that has ended here, until the ledger has heard of that.
        self._ended: dict[str, tuple[str, ...]] = {}
        # The ids of open claims that are past their time, and kept until a Nova bridge is asked.
        self._awaiting_nova: set[str] = set()
        self._expired: list[Claim] = []
        # The latest that any worker has kept, until a weigher that learns from them takes them.
        self.recent = deque[Claim](maxlen=RECENT_CLAIMS)

    # Look-ups

    def __iter__(self) -> Iterator[Claim]:
        return (tracked.claim for tracked in self._by_id.values())

    @property
    def open_count(self) -> int:
        """How many claims no report has confirmed yet."""
        return len(self._open_ids)

    def open(self) -> list[Claim]:
        return [self._by_id[claim_id].claim for claim_id in self._open_ids]

    def get(self, claim_id: str) -> Claim | None:
        tracked = self._by_id.get(claim_id)
        return tracked.claim if tracked else None

    def on_node(self, key: NodeKey) -> list[Claim]:
        return [tracked.claim for tracked in self._by_node[key]]

    def of_instance(self, instance_uuid: str) -> list[Claim]:
        return [tracked.claim for tracked in self._by_instance[instance_uuid]]

    def of_group(self, group_id: str) -> list[Claim]:
        """The group's places, confirmed or not."""
        return [tracked.claim for tracked in self._by_group[group_id]]

    def free_slots(self, hold_id: str, member: int) -> list[Claim]:
        return [tracked.claim for tracked in self._free_slots[hold_id, member]]

    def unconfirmed(self, instance_uuids: Iterable[str]) -> list[Claim]:
        return [
            tracked.claim
            for instance_uuid in instance_uuids
            for tracked in self._by_instance[instance_uuid]
            if not (tracked.claim.is_confirmed or tracked.claim.slot)
        ]

    # Changes that stay in this worker until `save` is called, as a draft needs

    def add(self, claims: Iterable[Claim]) -> None:
        """Charge new claims on top of their nodes' others."""
        by_node: dict[NodeKey, list[TrackedClaim]] = {}
        for claim in claims:
            by_node.setdefault(claim.node_key, []).append(self._file(TrackedClaim(claim)))
        for key, own in by_node.items():
            if not (node := self._fleet.get(key)):
                continue
            converts_a_spare = any(each.claim.host_type != node.host_type for each in own)
            if converts_a_spare or (node.held_hardware and not own[0].claim.slot):
                self.recount(node)
            else:
                self._charge(node, own)
                has_hardware = any(each.claim.hardware for each in own)
                self._fleet.write(node, Change.HARDWARE if has_hardware else Change.USAGE)

    def swap(self, ids: Iterable[str], others: Iterable[TrackedClaim] = ()) -> list[TrackedClaim]:
        """Take out the claims with these ids, which are returned, and put the others in."""
        taken = [self._unfile(claim_id) for claim_id in ids if claim_id in self._by_id]
        for node in self._nodes_of(each.claim for each in (*taken, *map(self._file, others))):
            self.recount(node)
        return taken

    def save(self, claims: Iterable[Claim]) -> None:
        """Have the ledger told the state of these claims, be they held or gone."""
        for claim in claims:
            self._unsaved.add((Claim, claim.id))
            if tracked := self._by_id.get(claim.id):
                self._watch(tracked.claim)
            else:
                self._ended[claim.id] = claim.attempts

    # Changes that the ledger will hear of

    def end(self, claims: list[Claim]) -> None:
        self.swap(claim.id for claim in claims)
        self.save(claims)

    def amend(self, claim: Claim) -> None:
        """Put it in place of the claim with its id, which must take the same from the same node."""
        self._by_id[claim.id].claim = claim
        self.save([claim])

    def withdraw(self, attempt_id: str, instance_uuids: Iterable[str]) -> None:
        """An attempt has failed. Its claims end, unless they have other attempts."""
        ending = []
        for claim in self.unconfirmed(instance_uuids):
            if (rest := attempts.without(claim, attempt_id)) is None:
                ending.append(claim)
            elif rest is not claim:
                self.amend(rest)
        self.end(ending)

    def review(self, node: HostState, now: float, change: Change = Change.USAGE) -> None:
        """Confirm or end the node's claims by its new report, and charge the rest."""
        for tracked in self._by_node[node.key]:
            if not tracked.hear(node.report, now):
                self.save([self._unfile(tracked.claim.id).claim])
        self._confirm(node, now, change)

    def confirm(self, claims: Iterable[Claim], now: float) -> None:
        """Check these claims against what their nodes have reported already."""
        for node in self._nodes_of(claims):
            self._confirm(node, now)

    def follow(self, instance_uuids: Iterable[str], node: HostState, now: float) -> None:
        """The node has begun to list these instances, so their claims elsewhere were not used.

        If an instance has no claim here, an alternate was. Its claim then moves, which frees the
        first choice and takes the instance's group places along.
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
        arrived = [moved(claim, node) for uuid, claim in latest.items() if uuid not in here]
        self.swap((claim.id for claim in unused), map(TrackedClaim, arrived))
        self.save(unused)
        self._confirm(node, now)

    def renew(self, instance_uuids: Iterable[str], now: float) -> None:
        """Give the instances' open claims a whole `claim_ttl` from now."""
        expires_at = now + self._fleet.settings.claim_ttl
        for claim in self.unconfirmed(instance_uuids):
            self.amend(replace(claim, expires_at=max(claim.expires_at, expires_at)))

    def expire(self, now: float, has_bridge: bool = False) -> None:
        settings = self._fleet.settings
        longest_silence = max(settings.forget_after, settings.stale_after)
        ending = []
        while self._expiries and self._expiries[0][0] <= now:
            tracked = self._by_id.get(heapq.heappop(self._expiries)[1])
            if tracked is None or tracked.claim.expires_at > now:
                continue
            claim = tracked.claim
            give_up_at = claim.expires_at + longest_silence
            if has_bridge and now < give_up_at and self._may_be_built_by_nova(claim):
                self._awaiting_nova.add(claim.id)
                heapq.heappush(self._expiries, (give_up_at, claim.id))
                continue
            is_group_place = claim.is_confirmed and claim.groups
            if is_group_place and self._fleet.get(claim.node_key):
                continue  # it ends when a report leaves the instance out, or the node is forgotten
            if is_group_place and tracked.forget_at is None:
                tracked.forget_at = now + longest_silence
                heapq.heappush(self._expiries, (tracked.forget_at, claim.id))
            if now >= (tracked.forget_at or now):
                ending.append(claim)
        self.lapse(ending)

    def lapse(self, claims: list[Claim]) -> None:
        """End claims whose time has run out."""
        self.end(claims)
        # A claim may be due twice over, as each change to it sets another alarm.
        self._expired += {each.id: each for each in claims if not each.is_confirmed}.values()

    def take_expired(self) -> list[Claim]:
        """The open claims that have run out in this worker since the last time."""
        expired, self._expired = self._expired, []
        return expired

    def awaiting_nova(self, now: float) -> list[Claim]:
        """The open claims that `expire` has spared, and that nobody has renewed since."""
        still_open = (self._by_id[id].claim for id in self._awaiting_nova & self._open_ids)
        overdue = [claim for claim in still_open if claim.expires_at <= now]
        self._awaiting_nova = {claim.id for claim in overdue}
        return overdue

    def postpone(self, seconds: float, now: float) -> None:
        """Our clock has jumped ahead, which must bring no claim nearer to its end."""
        settings = self._fleet.settings
        latest = now + max(settings.claim_ttl, 2 * settings.stale_after)
        for claim in list(self):
            if now - seconds < claim.expires_at < latest and not claim.slot:
                self.amend(replace(claim, expires_at=min(claim.expires_at + seconds, latest)))

    def absorb(self, theirs: Mapping[str, Claim | None], now: float) -> None:
        """Take in what other workers wrote."""
        fresh, gone = [], []
        for claim_id, claim in theirs.items():
            ours = self._by_id.get(claim_id)
            if (ours and ours.claim == claim) or self._knows_better(claim_id, ours, claim):
                continue
            if ours and claim and ours.claim.node_key == claim.node_key:
                ours.claim = claim
                self._note_state(claim)
            else:
                gone += [self._unfile(claim_id).claim] if ours else []
                if claim:
                    self._file(TrackedClaim(claim))
            if claim:
                fresh.append(claim)
                self._watch(claim)
        self._ended = {id: each for id, each in self._ended.items() if (Claim, id) in self._unsaved}
        self.confirm([*gone, *fresh], now)
        self._follow_earlier_reports([claim for claim in fresh if not claim.is_confirmed], now)

    def recount(self, node: HostState, change: Change = Change.USAGE) -> None:
        """Charge the node's claims afresh on top of its report."""
        hardware_before = node.hardware, node.hardware_overbooked, node.held_hardware
        if node.spare and node.spare.settle(node, self.on_node(node.key)):
            change = Change.FACTS
        self._fleet.drop_claims(node)
        self._charge(node, sorted(self._by_node[node.key], key=_order_of_arrival))
        if (node.hardware, node.hardware_overbooked, node.held_hardware) != hardware_before:
            change = min(change, Change.HARDWARE)
        self._fleet.write(node, change)

    def _may_be_built_by_nova(self, claim: Claim) -> bool:
        """A node that has not reported to this worker yet may be in one of Nova's cells too."""
        node = self._fleet.get(claim.node_key)
        return not claim.is_confirmed and (node is None or bool(node.report.facts.cell_uuid))

    def _knows_better(self, claim_id: str, ours: TrackedClaim | None, theirs: Claim | None) -> bool:
        """Whether we have ended it, or seen its instance, and the ledger is about to hear."""
        if (Claim, claim_id) not in self._unsaved:
            return False
        if ours:
            return theirs is None and ours.claim.is_confirmed
        # An attempt that has joined since may have been answered.
        return theirs is None or set(theirs.attempts) <= set(self._ended.get(claim_id, ()))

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

    def _confirm(self, node: HostState, now: float, change: Change = Change.USAGE) -> None:
        # Other workers may hold an older report for as long as it is live, and hear it late.
        keep_for = 2 * self._fleet.settings.stale_after
        for tracked in self._by_node[node.key]:
            before = tracked.claim
            tracked.confirm(node.report, node.reported_at, now + keep_for)
            if sighting := node.sightings.get(before.instance_uuid):
                tracked.vouch(sighting.instance, sighting.at, sighting.at + keep_for)
            if tracked.claim is not before:
                self._note_state(tracked.claim)
                self.save([tracked.claim])
        self.recount(node, change)

    def _charge(self, node: HostState, claims: Iterable[TrackedClaim]) -> None:
        for tracked in claims:
            claim = tracked.claim
            if tracked.counts_resources:
                node.charge_resources(claim)
            if tracked.counts_instance:
                self._fleet.charge_instance(node, claim)
                if claim.hardware:
                    if claim.slot:
                        unheld, demands = node.held_hardware or (node.hardware, ())
                        node.held_hardware = unheld, (*demands, claim.hardware)
                    fitted = consume(node.hardware, claim.hardware, node.fit_rules)
                    node.hardware = fitted or node.hardware
                    node.hardware_overbooked |= fitted is None

    def _nodes_of(self, claims: Iterable[Claim]) -> Iterator[HostState]:
        return filter(None, map(self._fleet.get, {claim.node_key: None for claim in claims}))

    def _watch(self, claim: Claim) -> None:
        if not claim.slot:  # which ends with its hold
            heapq.heappush(self._expiries, (claim.expires_at, claim.id))
            self.recent.append(claim)

    def _note_state(self, claim: Claim) -> None:
        if claim.is_confirmed or claim.slot:
            self._open_ids.discard(claim.id)
        else:
            self._open_ids.add(claim.id)

    def _file(self, tracked: TrackedClaim) -> TrackedClaim:
        claim = tracked.claim
        self._note_state(claim)
        self._by_id[claim.id] = tracked
        self._by_node.add(claim.node_key, tracked)
        self._by_instance.add(claim.instance_uuid, tracked)
        for group_id in claim.groups:
            self._by_group.add(group_id, tracked)
            if group_id.startswith(SLOT_PREFIX):
                self.changed_slots[group_id] = claim
        if claim.slot:
            self._free_slots.add(Slot.parse(claim.slot)[:2], tracked)
            self.free_slot_count += 1
        return tracked

    def _unfile(self, claim_id: str) -> TrackedClaim:
        tracked = self._by_id.pop(claim_id)
        self._open_ids.discard(claim_id)
        claim = tracked.claim
        self._by_node.remove(claim.node_key, tracked)
        self._by_instance.remove(claim.instance_uuid, tracked)
        for group_id in claim.groups:
            self._by_group.remove(group_id, tracked)
            if group_id.startswith(SLOT_PREFIX):
                self.changed_slots[group_id] = claim
        if claim.slot:
            self._free_slots.remove(Slot.parse(claim.slot)[:2], tracked)
            self.free_slot_count -= 1
        return tracked


def _order_of_arrival(tracked: TrackedClaim) -> tuple[bool, float]:
    """Every worker fits NUMA guests in this order. A free slot's comes after any instance."""
    return bool(tracked.claim.slot), tracked.claim.created_at


def moved(claim: Claim, node: HostState) -> Claim:
    return replace(
        claim,
        host=node.host,
        node=node.nodename,
        labels={},
        host_type=None,
        in_place=False,
        resources_seen_at=None,
        report_timestamp=None,
        allocation=None,
        allocated_by=(),
        loan=None,
    )
