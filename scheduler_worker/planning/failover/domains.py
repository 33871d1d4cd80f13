"""Keeps count of what each domain needs, and notes which fallbacks a change puts in doubt."""

import dataclasses
from collections.abc import Iterable, Mapping

from scheduler_worker.engine.filters.rules import division
from scheduler_worker.model.report import Instance
from scheduler_worker.planning.failover.fallbacks import Domain
from scheduler_worker.planning.failover.needs import Census, Need
from scheduler_worker.plugin import HostState
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.fleet.pools import pool_ids, sole_pools


@dataclasses.dataclass(slots=True)
class _Counted:
    """A node as it was last counted."""

    whereabouts: object
    domains: list[Domain]
    instances: Mapping[str, Instance]
    # This has the instance of each claim on the node, by the claim's id.
    claims: dict[str, str]
    # This has the need of each instance that counts on this node, or None if its size is not known.
    needs: dict[str, Need | None]


def _whereabouts(node: HostState) -> object:
    facts = node.report.facts
    machine = (
        facts.cell_uuid,
        facts.hypervisor_type,
        facts.cpu_info,
        bool(node.report.hardware.cells),
    )
    pools = node.report.shared_pools and (pool_ids(node), sole_pools(node))
    return facts.labels, node.aggregates, node.zones, machine, pools


class DomainBook:
    def __init__(self, scope: str, cache: HostCache, census: Census) -> None:
        self._cache = cache
        self._fleet = fleet = cache.fleet
        self._census = census
        # A host that lacks the key is a domain by itself, so that its instances are not left out.
        self._names_of = division("" if scope == "host" else scope, or_host=True)(fleet).of
        self.by_name: dict[str, Domain] = {}
        # The fallbacks of these domains must be looked at. It is a dict for the sake of its order.
        self.doubted: dict[Domain, None] = {}
        # How many instances are of a size that is not known.
        self.unknown = 0
        self._counted: dict[HostState, _Counted] = {}
        self._by_group: dict[str, set[Domain]] = {}

    def of(self, node: HostState) -> list[Domain]:
        """The node must have been counted."""
        return self._counted[node].domains

    def has_moved(self, node: HostState) -> bool:
        """Whether the node may now be in other pools, or in other domains of ours or of a rule."""
        return node not in self._counted or self._counted[node].whereabouts != _whereabouts(node)

    def need_of(self, uuid: str, node: HostState) -> Need | None:
        return self._counted[node].needs.get(uuid)

    def needs_in(self, domain: Domain) -> dict[str, Need]:
        """Returns the need of each instance and slot of known size, in the order of their UUIDs."""
        needs = (item for node in domain.nodes for item in self._counted[node].needs.items())
        return {uuid: need for uuid, need in sorted(needs, key=lambda x: x[0]) if need}

    def with_members_of(self, group_id: str) -> Iterable[Domain]:
        return self._by_group.get(group_id, ())

    def doubt_needs(self, domain: Domain, needs: Iterable[Need]) -> None:
        domain.doubted_needs.update(needs)
        self.doubted[domain] = None

    def doubt_node(self, node: HostState, domains: Iterable[Domain]) -> None:
        for domain in domains:
            domain.doubted_nodes.add(node)
            self.doubted[domain] = None

    def settle(self, domain: Domain) -> None:
        domain.doubted_needs.clear()
        domain.doubted_nodes.clear()
        self.doubted.pop(domain, None)

    def count(self, node: HostState, now: float, afresh: bool) -> None:
        """Takes in the changes to a node's instances, or that it has left the fleet.

        Count it `afresh` if it has moved, or if its instances may be of other kinds now.
        """
        changed = set[str]()
        is_in_fleet = self._fleet.has(node)
        if (afresh or not is_in_fleet) and node in self._counted:
            changed.update(self._counted[node].instances)
            self._forget(node)
        if is_in_fleet:
            counted = self._counted.get(node) or self._enter(node)
            instances, before = node.instances, counted.instances
            claims = {x.id: x.instance_uuid for x in self._cache.claims.on_node(node.key)}
            changed.update(uuid for uuid, x in instances.items() if before.get(uuid) is not x)
            changed.update(before.keys() - instances.keys())
            # A claim that is read after its instance has been reported still says what that joins.
            changed.update(claims[id] for id in claims.keys() - counted.claims.keys())
        for uuid in changed:
            self._count_instance(uuid, node, now)
        if is_in_fleet:
            counted.instances, counted.claims = instances, claims

    def _count_instance(self, uuid: str, node: HostState, now: float) -> None:
        """An instance that two nodes have counts on only one, which may now be the other."""
        nodes, home = self._fleet.locate(uuid), self._census.home_of(uuid, now)
        for each in nodes if node in nodes else (node, *nodes):
            if not (counted := self._counted.get(each)):
                continue
            need = self._census.need_of(uuid, each, now) if each is home else None
            if uuid in counted.needs:
                if each is home and need == counted.needs[uuid]:
                    continue
                self._tally(each, counted.needs.pop(uuid), -1)
            if each is home:
                counted.needs[uuid] = need
                self._tally(each, need, 1)

    def _enter(self, node: HostState) -> _Counted:
        domains = [self.by_name.setdefault(name, Domain(name)) for name in self._names_of(node)]
        for domain in domains:
            domain.nodes.add(node)
        return self._counted.setdefault(node, _Counted(_whereabouts(node), domains, {}, {}, {}))

    def _forget(self, node: HostState) -> None:
        for need in self._counted[node].needs.values():
            self._tally(node, need, -1)
        is_in_fleet = self._fleet.has(node)
        for domain in self._counted.pop(node).domains:
            domain.nodes.remove(node)
            self.doubt_needs(domain, domain.fallbacks.unrebuildable)
            if not (domain.nodes or (is_in_fleet and domain.name in self._names_of(node))):
                del self.by_name[domain.name]

    def _tally(self, node: HostState, need: Need | None, count: int) -> None:
        if need is None:
            self.unknown += count
            return
        for domain in self._counted[node].domains:
            self._add(domain, need, count)
        for group_id in need.group_ids:
            self._doubt_members(group_id, node)

    def _add(self, domain: Domain, need: Need, count: int) -> None:
        domain.needs[need] += count
        domain.ram += count * need.kind.ram
        self.doubt_needs(domain, [need])
        if is_gone := not domain.needs[need]:
            del domain.needs[need]
        for group_id in need.group_ids:
            members = domain.members.setdefault(group_id, set())
            domains = self._by_group.setdefault(group_id, set())
            (members.discard if is_gone else members.add)(need)
            (domains.add if members else domains.discard)(domain)
            if not members:
                del domain.members[group_id]
            if not domains:
                del self._by_group[group_id]

    def _doubt_members(self, group_id: str, node: HostState) -> None:
        """A member of the group has come to the node, or has left it."""
        for domain in self.with_members_of(group_id):
            for need in domain.members[group_id] - domain.doubted_needs:
                if self._may_be_affected(need, domain, node):
                    self.doubt_needs(domain, [need])

    def _may_be_affected(self, need: Need, domain: Domain, node: HostState) -> bool:
        if (divisions := domain.fallbacks.divisions.get(need)) is None:
            return True
        (fallback,) = domain.fallbacks.placed[need]
        names_of = (divide(self._fleet).of for divide in divisions)
        return any(not set(of(node)).isdisjoint(of(fallback)) for of in names_of)
