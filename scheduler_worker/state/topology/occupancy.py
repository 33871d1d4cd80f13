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

# These are the nodes that one member of a group is on. It is on two while it moves.
MemberNodes = list[HostState]


class Occupancy:
    """How many members of a group each domain holds."""

    def __init__(self, domains: Domains, members: Iterable[MemberNodes] = ()) -> None:
        self.domains = domains
        self.by_domain: Column = np.zeros(domains.size)
        # This counts all the members, including those that are in no domain.
        self.members = 0
        for nodes in members:
            self.add(nodes)

    def add(self, nodes: MemberNodes, count: int = 1) -> None:
        self.members += count
        for id in {id for node in nodes for id in self.domains.ids_of(node)}:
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

    def members(self, group: ServerGroup) -> dict[str, MemberNodes]:
        """Returns each member's nodes by its UUID, from the ledger, the reports and the request."""
        by_instance = defaultdict(list)
        for record in self._cache.members.of_group(group.id):
            by_instance[record.instance_uuid].append(self.node_of(record))
        for instance_uuid, node in self._fleet.listed_in(group.id):
            by_instance[instance_uuid].append(node)
        for instance_uuid in group.members:
            if nodes := self._fleet.locate(instance_uuid):
                by_instance[instance_uuid].extend(nodes)
        return by_instance

    def scope(self, group_id: str) -> str | None:
        """Returns the metadata key that a group goes by: "" for hosts, None if it is empty."""
        cache = self._cache
        has_members = cache.members.has_group(group_id) or cache.slots.free_count(group_id)
        if has_members and (group := cache.groups.get(group_id)):
            return group.scope
        # A member that joined with no scope of its own has that of the others.
        groups = (node.listed[uuid].group for uuid, node in self._fleet.listed_in(group_id))
        scopes = {group.scope or "" for group in groups if group}
        # A key that hosts really have wins, so that one report's misspelling does not decide for
        # the group.
        known = set(filter(self._fleet.has_scope, scopes))
        return max(known or scopes, default=None)

    def named(self, group: ServerGroup, known: Iterable[MemberNodes]) -> Iterator[MemberNodes]:
        """Yields a member for each node or host that `group` names and no `known` member is on."""
        if not (group.hosts or group.nodes):
            return
        occupied = [node for nodes in known for node in nodes]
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
