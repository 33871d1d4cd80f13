"""The claims in force, and their charge on the fleet."""

import heapq
from collections.abc import Iterable, Iterator

import msgspec

from scheduler_worker.hosts.derived import Change
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.hosts.holding import Holding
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
        self._expiries: list[tuple[float, str]] = []

    # Look-ups

    def __iter__(self) -> Iterator[Claim]:
        return (holding.claim for holding in self._by_id.values())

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

    def hold(self, claim: Claim) -> None:
        """Charge a new claim on top of its node's others."""
        self._file(Holding(claim))
        if node := self._fleet.get(claim.node_key):
            instances_before = node.instances
            node.charge_resources(claim)
            node.charge_instance(claim)
            change = Change.HARDWARE if claim.hardware else Change.USAGE
            self._fleet.write(node, change, instances_before)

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
        """Confirm or end the node's claims by its report, and charge the rest."""
        # Other workers may hold an older report for as long as it is live, and hear it late.
        keep_until = now + 2 * self._fleet.settings.stale_after
        for holding in self._by_node[node.key]:
            claim = holding.claim
            if not holding.review(node.report, keep_until):
                self._unfile(claim.id)
                self.save([claim])
            elif holding.claim is not claim:
                self.save([holding.claim])
        self.recount(node, change)

    def follow(self, instance_uuids: Iterable[str], node: HostState, now: float) -> None:
        """Move claims to a node that has begun to list their instances: an alternate was used.

        The move frees the first choice, and takes the instance's group places along.
        """
        for claim in self.unconfirmed(instance_uuids):
            if claim.node_key != node.key and node.host.lower() not in claim.origins:
                self.drop([claim])
                moved = msgspec.structs.replace(
                    claim,
                    host=node.host,
                    node=node.nodename,
                    host_type=None,
                    in_place=False,
                    resources_seen_at=None,
                )
                self._file(Holding(moved))
                self.save([moved])
                self.review(node, now)

    def expire(self, now: float) -> None:
        while self._expiries and self._expiries[0][0] <= now:
            holding = self._by_id.get(heapq.heappop(self._expiries)[1])
            if holding is None or holding.claim.expires_at > now:
                continue
            if holding.claim.is_confirmed and holding.claim.groups:
                holding.has_lapsed = True
                if node := self._fleet.get(holding.claim.node_key):
                    self.review(node, now)
            else:
                self.end([holding.claim])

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
        else:
            self.drop([ours.claim] if ours else [])
            self._file(Holding(claim))
        heapq.heappush(self._expiries, (claim.expires_at, claim.id))
        if node := self._fleet.get(claim.node_key):
            self.review(node, now)
        for other in self._fleet.holding(claim.instance_uuid):
            if claim.instance_uuid in (other.report.instances or ()):
                self.follow([claim.instance_uuid], other, now)

    def recount(self, node: HostState, change: Change = Change.USAGE) -> None:
        """Charge the node's claims afresh on top of its report."""
        instances_before = node.instances
        hardware_before = node.hardware, node.hardware_overbooked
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

    def _file(self, holding: Holding) -> None:
        claim = holding.claim
        self._by_id[claim.id] = holding
        self._by_node.add(claim.node_key, holding)
        self._by_instance.add(claim.instance_uuid, holding)
        for group_id in claim.groups:
            self._by_group.add(group_id, holding)

    def _unfile(self, claim_id: str) -> Holding:
        holding = self._by_id.pop(claim_id)
        claim = holding.claim
        self._by_node.remove(claim.node_key, holding)
        self._by_instance.remove(claim.instance_uuid, holding)
        for group_id in claim.groups:
            self._by_group.remove(group_id, holding)
        return holding
