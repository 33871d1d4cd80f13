"""Keeps count of what each domain needs, and notes which fallbacks a change puts in doubt."""

from collections import Counter
from collections.abc import Callable, Iterable

from scheduler_worker.planning.failover.fallbacks import Domain
from scheduler_worker.planning.failover.needs import Census, Count, Need
from scheduler_worker.plugin import HostState
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.topology.domains import Domains, Names

_NOTHING = Count(Counter(), 0, frozenset())


def division_by(scope: str, fleet: Fleet) -> Domains:
    """A host that lacks the key is a domain by itself, so that its instances are not left out."""
    return Domains.hosts(fleet) if scope == "host" else Domains.by_metadata(fleet, scope, True)


class DomainBook:
    def __init__(self, scope: str, fleet: Fleet, census: Census) -> None:
        self._fleet = fleet
        self._census = census
        self._names_of: Callable[[HostState], Names] = division_by(scope, fleet).of
        self.by_name: dict[str, Domain] = {}
        # The fallbacks of these domains must be looked at. It is a dict for the sake of its order.
        self.doubted: dict[Domain, None] = {}
        # How many instances are of a size that is not known.
        self.unknown = 0
        self._domains: dict[HostState, list[Domain]] = {}
        self._counts: dict[HostState, Count] = {}
        self._by_group: dict[str, set[Domain]] = {}

    def of(self, node: HostState) -> list[Domain]:
        """The node must have been counted."""
        return self._domains[node]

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

    def count(self, node: HostState, now: float, has_new_facts: bool) -> None:
        """Looks through a node that has changed, or has left the fleet."""
        partners = self._counts.get(node, _NOTHING).partners
        is_in_fleet = self._fleet.get(node.key) is node
        # New facts may put the node in other domains, be they ours or those of a group's rule.
        if has_new_facts or not is_in_fleet:
            self._set_count(node, _NOTHING)
            self._set_domains(node, self._names_of(node) if is_in_fleet else ())
        if is_in_fleet:
            self._set_count(node, count := self._census.count(node, now))
            partners |= count.partners
        else:
            del self._domains[node], self._counts[node]
        # An instance that two nodes have counts on one of them, which may now be the other.
        for other in partners:
            if other in self._counts and self._fleet.get(other.key) is other:
                self._set_count(other, self._census.count(other, now))

    def _set_domains(self, node: HostState, names: Names) -> None:
        for domain in self._domains.get(node, ()):
            domain.nodes.discard(node)
            if not domain.nodes and domain.name not in names:
                del self.by_name[domain.name]
            self.doubt_needs(domain, domain.fallbacks.unrebuildable)
        self._domains[node] = [self.by_name.setdefault(name, Domain(name)) for name in names]
        for domain in self._domains[node]:
            domain.nodes.add(node)

    def _set_count(self, node: HostState, count: Count) -> None:
        old, self._counts[node] = self._counts.get(node, _NOTHING), count
        self.unknown += count.unknown - old.unknown
        for need in {need for need, _ in old.needs.items() ^ count.needs.items()}:
            for domain in self._domains[node]:
                self._add(domain, need, count.needs[need] - old.needs[need])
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
