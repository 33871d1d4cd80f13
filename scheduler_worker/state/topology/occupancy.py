"""Where the members of a group are, and how many of them each domain holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from scheduler_worker.model.holds import Slot
from scheduler_worker.model.report import HostFacts, HostReport
from scheduler_worker.model.spec import ServerGroup
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.columns.table import Column
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.groups.members import MemberRecord
from scheduler_worker.state.topology.domains import Domains

# The nodes that one member is on: two while it moves.
Place = list[HostState]


class Occupancy:
    def __init__(self, domains: Domains, places: Iterable[Place] = ()) -> None:
        self.domains = domains
        self.by_domain: Column = np.zeros(domains.size)
        # Including those that are in no domain.
        self.members = 0
        for place in places:
            self.add(place)

    def add(self, place: Place, count: int = 1) -> None:
        self.members += count
        for id in self.domains.ids({name for node in place for name in self.domains.of(node)}):
            self.by_domain[id] += count

    def add_by_node(self, counts: Column) -> None:
        """Add many members at once, given how many each node has."""
        self.members += int(counts.sum())
        self.by_domain += self.domains.totals(counts)


class Locator:
    """Finds where members are. A node that has not reported gets a stand-in, with what is known."""

    def __init__(self, cache: HostCache) -> None:
        self._cache = cache
        self._fleet = cache.fleet

    def node_of(self, record: MemberRecord | Slot) -> HostState:
        key = record.node_key
        assert key
        return self._fleet.get(key) or self._stand_in(*key, record.labels)

    def members(self, group: ServerGroup) -> dict[str, Place]:
        """By instance: those that the ledger has in the group, and those that reports name."""
        places = defaultdict(list)
        for record in self._cache.members.of_group(group.id):
            places[record.instance_uuid].append(self.node_of(record))
        for instance_uuid, node in self._fleet.listed_in(group.id):
            places[instance_uuid].append(node)
        for instance_uuid in group.members:
            if nodes := self._fleet.locate(instance_uuid):
                places[instance_uuid].extend(nodes)
        return places

    def scope(self, group_id: str) -> str | None:
        """The metadata key that its members go by: empty for hosts, None if it has no member."""
        cache = self._cache
        has_members = cache.members.has_group(group_id) or cache.slots.free_count(group_id)
        if has_members and (group := cache.groups.get(group_id)):
            return group.scope
        # A member that joined with no scope of its own has that of the others.
        groups = (node.listed[uuid].group for uuid, node in self._fleet.listed_in(group_id))
        scopes = {group.scope or "" for group in groups if group}
        # One host's misspelling must not stand for them all.
        known = set(filter(self._fleet.has_scope, scopes))
        return max(known or scopes, default=None)

    def named(self, group: ServerGroup, known: Iterable[Place]) -> Iterator[Place]:
        """One member for each node or host that the caller names and no known member is on."""
        if not (group.hosts or group.nodes):
            return
        occupied = [node for place in known for node in place]
        for name in sorted(group.nodes - {node.nodename for node in occupied}):
            nodes = [node for node in self._fleet.named(name) if node.nodename == name]
            occupied += nodes
            yield nodes or [self._stand_in("", name, {})]
        for name in group.hosts - {node.host for node in occupied}:
            # The name of a bare-metal compute host does not say which of its nodes is meant.
            nodes = [node for node in self._fleet.nodes_of(name) if not node.is_bare_metal]
            yield nodes or [self._stand_in(name, "", {})]

    def _stand_in(self, host: str, nodename: str, labels: dict[str, str]) -> HostState:
        siblings = self._fleet.named(host)
        hypervisor = siblings[0].hypervisor_type if siblings else None
        facts = HostFacts(hypervisor_type=hypervisor, labels=labels)
        node = HostState(HostReport(host, nodename, facts=facts), -1, self._fleet.settings)
        node.look_up_aggregates(self._fleet.aggregates.listing)
        return node
