"""The claims in force, and their charge on the fleet."""

import heapq
from collections.abc import Iterable, Iterator

import msgspec

from scheduler_worker.hosts.derived import Change
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.hosts.holding import Holding, may_be_an_earlier_stay
from scheduler_worker.hosts.index import Index
from scheduler_worker.hosts.state import HostState
from scheduler_worker.model.records import Claim, RecordKey
from scheduler_worker.model.value import NodeKey


class ClaimBook:
    """Claims may name nodes that have not reported yet; they count from the first report."""

    def __init__(self, fleet: Fleet, unsaved: set[RecordKey]) -> None:
        self._fleet = fleet
        self._unsaved = unsaved
        self._by_id: dict[str, Holding] = {}
        self._by_node: Index[NodeKey, Holding] = Index()
        self._by_instance: Index[str, Holding] = Index()
        self._by_group: Index[str, Holding] = Index()
        self._open_ids: set[str] = set()
        self._expiries: list[tuple[float, str]] = []

    # Look-ups

    def __iter__(self) -> Iterator[Claim]:
        return (holding.claim for holding in self._by_id.values())

    @property
    def open_count(self) -> int:
        """How many claims no report has confirmed yet."""
        return len(self._open_ids)

    def get(self, claim_id: str) -> Claim | None:
        holding = self._by_id.get(claim_id)
        return holding.claim if holding else None

    def on_node(self, key: NodeKey) -> list[Claim]:
        return [holding.claim for holding in self._by_node[key]]

    def of_instance(self, instance_uuid: str) -> list[Claim]:
        return [holding.claim for holding in self._by_instance[instance_uuid]]

    def of_group(self, group_id: str) -> list[Claim]:
        """The group's places, confirmed or not."""
        return [holding.claim for holding in self._by_group[group_id]]

    def unconfirmed(self, instance_uuids: Iterable[str]) -> list[Claim]:
        return [
            holding.claim
            for instance_uuid in instance_uuids
            for holding in self._by_instance[instance_uuid]
            if not holding.claim.is_confirmed
        ]

    # Changes that stay in this worker until `save` is called, as a trial needs

    def hold(self, *claims: Claim) -> None:
        """Charge new claims on top of their nodes' others."""
        by_node: dict[NodeKey, list[Claim]] = {}
        for claim in claims:
            self._file(Holding(claim))
            by_node.setdefault(claim.node_key, []).append(claim)
        for key, own in by_node.items():
            if node := self._fleet.get(key):
                self._charge(node, own)

    def drop(self, claims: Iterable[Claim]) -> None:
        dropped = [self._unfile(claim.id) for claim in claims if claim.id in self._by_id]
        for key in {holding.claim.node_key for holding in dropped}:
            if node := self._fleet.get(key):
                self.recount(node)

    def save(self, claims: Iterable[Claim]) -> None:
        """Have the ledger told the state of these claims, be they held or gone."""
        for claim in claims:
            self._unsaved.add((Claim, claim.id))
            if claim.id in self._by_id:
                heapq.heappush(self._expiries, (claim.expires_at, claim.id))

    # Changes that the ledger will hear of

    def end(self, claims: list[Claim]) -> None:
        self.drop(claims)
        self.save(claims)

    def review(self, node: HostState, now: float, change: Change = Change.USAGE) -> None:
        """Confirm or end the node's claims by its new report, and charge the rest."""
        for holding in self._by_node[node.key]:
            if not holding.hear(node.report, now):
                self.save([self._unfile(holding.claim.id).claim])
        self.confirm(node, now, change)

    def confirm(self, node: HostState, now: float, change: Change = Change.USAGE) -> None:
        """Confirm the claims that the node's cached report includes, and charge the rest."""
        # Other workers may hold an older report for as long as it is live, and hear it late.
        keep_until = now + 2 * self._fleet.settings.stale_after
        for holding in self._by_node[node.key]:
            before = holding.claim
            holding.confirm(node.report, keep_until)
            if holding.claim is not before:
                self._note_state(holding.claim)
                self.save([holding.claim])
        self.recount(node, change)

    def follow(self, instance_uuids: Iterable[str], node: HostState, now: float) -> None:
        """Move claims to a node that has begun to list their instances: an alternate was used.

        The move frees the first choice, and takes the instance's group places along.
        """
        for claim in self.unconfirmed(instance_uuids):
            is_news = node.host.lower() not in claim.origins and not may_be_an_earlier_stay(
                claim, node.report.timestamp
            )
            if is_news and claim.node_key != node.key:
                self.drop([claim])
                moved = msgspec.structs.replace(
                    claim,
                    host=node.host,
                    node=node.nodename,
                    labels={},
                    host_type=None,
                    in_place=False,
                    resources_seen_at=None,
                )
                self._file(Holding(moved))
                self.save([moved])
                self.confirm(node, now)

    def expire(self, now: float) -> None:
        while self._expiries and self._expiries[0][0] <= now:
            holding = self._by_id.get(heapq.heappop(self._expiries)[1])
            if holding is None or holding.claim.expires_at > now:
                continue
            claim = holding.claim
            is_group_place = claim.is_confirmed and claim.groups
            if is_group_place and self._fleet.get(claim.node_key):
                continue  # it ends when a report leaves the instance out, or the node is forgotten
            if is_group_place and holding.forget_at is None:
                settings = self._fleet.settings
                holding.forget_at = now + max(settings.forget_after, settings.stale_after)
                heapq.heappush(self._expiries, (holding.forget_at, claim.id))
            if now >= (holding.forget_at or now):
                self.end([claim])

    def absorb(self, claim_id: str, claim: Claim | None, now: float) -> None:
        """Take in what another worker wrote."""
        ours = self._by_id.get(claim_id)
        if (Claim, claim_id) in self._unsaved and (ours is None or claim is None):
            return  # we have ended it, or seen its instance, and the ledger is about to hear
        if claim is None:
            self.drop([ours.claim] if ours else [])
            return

        if ours and ours.claim.node_key == claim.node_key:
            ours.claim = claim
            self._note_state(claim)
        else:
            self.drop([ours.claim] if ours else [])
            self._file(Holding(claim))
        heapq.heappush(self._expiries, (claim.expires_at, claim.id))
        if node := self._fleet.get(claim.node_key):
            self.confirm(node, now)
        for other in self._fleet.holding(claim.instance_uuid):
            is_listed = claim.instance_uuid in (other.report.instances or ())
            if is_listed and other.reported_at >= claim.created_at:
                self.follow([claim.instance_uuid], other, now)

    def recount(self, node: HostState, change: Change = Change.USAGE) -> None:
        """Charge the node's claims afresh on top of its report."""
        instances_before = node.instances
        hardware_before = node.hardware, node.hardware_overbooked
        if node.spare and node.settle_type(self.on_node(node.key)):
            change = Change.FACTS
        node.drop_claims()
        # Oldest first, so that every worker fits NUMA guests in the same order.
        for holding in sorted(self._by_node[node.key], key=lambda each: each.claim.created_at):
            if holding.counts_resources:
                node.charge_resources(holding.claim)
            if holding.counts_instance:
                node.charge_instance(holding.claim)
        if (node.hardware, node.hardware_overbooked) != hardware_before:
            change = min(change, Change.HARDWARE)
        self._fleet.write(node, change, instances_before)

    def _charge(self, node: HostState, claims: list[Claim]) -> None:
        if any(claim.host_type != node.host_type for claim in claims):  # one converts a spare
            self.recount(node)
            return
        instances_before, change = node.instances, Change.USAGE
        for claim in claims:
            node.charge_resources(claim)
            node.charge_instance(claim)
            if claim.hardware:
                change = Change.HARDWARE
        self._fleet.write(node, change, instances_before)

    def _note_state(self, claim: Claim) -> None:
        if claim.is_confirmed:
            self._open_ids.discard(claim.id)
        else:
            self._open_ids.add(claim.id)

    def _file(self, holding: Holding) -> None:
        claim = holding.claim
        self._note_state(claim)
        self._by_id[claim.id] = holding
        self._by_node.add(claim.node_key, holding)
        self._by_instance.add(claim.instance_uuid, holding)
        for group_id in claim.groups:
            self._by_group.add(group_id, holding)

    def _unfile(self, claim_id: str) -> Holding:
        holding = self._by_id.pop(claim_id)
        self._open_ids.discard(claim_id)
        claim = holding.claim
        self._by_node.remove(claim.node_key, holding)
        self._by_instance.remove(claim.instance_uuid, holding)
        for group_id in claim.groups:
            self._by_group.remove(group_id, holding)
        return holding
