"""What the nodes have free at one moment, and how many instances of a kind fit in that."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from scheduler_worker.engine.always_on import resource_checks
from scheduler_worker.engine.booking import start_search
from scheduler_worker.engine.filters.inventory import ResourceFilter
from scheduler_worker.engine.filters.load import NumInstancesFilter
from scheduler_worker.engine.filters.numa import NUMATopologyFilter
from scheduler_worker.engine.filters.pci import PciPassthroughFilter
from scheduler_worker.engine.filters.providers import ProviderCheck
from scheduler_worker.engine.guard import capacity_under, passing
from scheduler_worker.planning.failover.kinds import INSTANCES, Amounts, Kind
from scheduler_worker.planning.failover.pools import free_in_pools
from scheduler_worker.plugin import Column, Filter, HostState, Mask
from scheduler_worker.state.columns.table import Rows
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.pools import PoolId, nodes_sharing
from scheduler_worker.state.hardware.any_order import GuestCounts, fit_in_any_order, with_more

# These steps are asked only whether one guest fits, since counting would take them too long.
_SLOW_TO_COUNT = NUMATopologyFilter, PciPassthroughFilter, ProviderCheck


class Load(NamedTuple):
    """All that one domain would send to one node."""

    amounts: Mapping[str, int]
    guests: GuestCounts

    def plus(self, kind: Kind, count: int, node: HostState) -> "Load":
        """Returns the load with more instances of the kind, or fewer if `count` is negative."""
        amounts = dict(self.amounts)
        for resource, amount in kind.amounts[node.has_pcpu].items():
            amounts[resource] = amounts.get(resource, 0) + count * amount
        guests = with_more(self.guests, kind.hardware, count) if kind.hardware else self.guests
        return Load(amounts, guests)


NO_LOAD = Load({}, frozenset())


class Limits:
    """Works out what is free by the enabled filters, which may take ratios from aggregates."""

    def __init__(self, filters: Sequence[Filter]) -> None:
        self._filters = tuple(filters)
        self._on_instances = [x for x in filters if isinstance(x, NumInstancesFilter)]
        self._on_resource: dict[str, list[ResourceFilter]] = {}

    def free(self, fleet: Fleet, resource: str) -> Column:
        """Returns a new column, which later changes to the fleet do not alter."""
        if resource == INSTANCES:
            columns = [fleet.figures.instances_left.copy()]
            columns += (each.headroom(fleet) for each in self._on_instances)
        else:
            columns = [each.resource_usage(fleet).free for each in self._limiters(resource)]
        return columns[0] if len(columns) == 1 else np.minimum.reduce(columns)

    def _limiters(self, resource: str) -> list[ResourceFilter]:
        if resource not in self._on_resource:
            steps = (*resource_checks((resource,), self._filters), *self._filters)
            by_ratio = {
                step.ratio_key: step
                for step in steps
                if isinstance(step, ResourceFilter) and step.resource == resource
            }
            self._on_resource[resource] = list(by_ratio.values())
        return self._on_resource[resource]


class Room:
    """It holds only until the fleet changes. After that it can still be compared with the next."""

    def __init__(self, draft: Draft, limits: Limits, usable: Mask, by_name: Rows) -> None:
        """`by_name` has the rows of all the nodes, sorted by name."""
        self.draft = draft
        self.fleet = draft.cache.fleet
        self.usable = usable
        self.by_name = by_name
        # This has what each shared pool has left. In most fleets it is empty.
        self.pools = free_in_pools(draft) if self.fleet.may_have_pools else {}
        self._limits = limits
        self._free: dict[str, Column] = {}
        self._open: dict[Kind, Rows] = {}
        self._most: dict[Kind, Column] = {}

    def free(self, resource: str) -> Column:
        if resource not in self._free:
            self._free[resource] = self._limits.free(self.fleet, resource)
        return self._free[resource]

    def has_grown_from(self, earlier: "Room", rows: list[int]) -> bool:
        """Whether a pool or one of these nodes has more free. The rows must mean the same."""
        if any(free > earlier.pools.get(pool, 0) for pool, free in self.pools.items()):
            return True
        gained = self.usable[rows] > earlier.usable[rows]
        for resource, before in earlier._free.items():
            gained |= self.free(resource)[rows] > before[rows]
        return bool(gained.any())

    def nodes_with(self, amounts: Amounts, kept: Mapping[str, Column]) -> Mask:
        """Returns the nodes that have these amounts free, besides those that are `kept`."""
        nodes = self.usable.copy()
        for resource in amounts[0].keys() | amounts[1].keys():
            without_pcpu, with_pcpu = (each.get(resource, 0) for each in amounts)
            amount: Column | int = with_pcpu
            if with_pcpu != without_pcpu:
                amount = np.where(self.fleet.by_has_pcpu.among([True]), with_pcpu, without_pcpu)
            free = self.free(resource)
            nodes &= (free - kept[resource] if resource in kept else free) >= amount
        return nodes

    def with_pool_room(
        self, nodes: Mask, amounts: Mapping[str, int], kept: Mapping[PoolId, int]
    ) -> Mask:
        """Returns those of the nodes whose pools have the amounts free, besides what is `kept`."""
        full = [
            pool
            for pool, free in self.pools.items()
            if (amount := amounts.get(pool.resource)) and free - kept.get(pool, 0) < amount
        ]
        return nodes & ~nodes_sharing(self.fleet, full) if full else nodes

    def open_to(self, kind: Kind) -> Rows:
        """Returns the nodes that have room for one of the kind, as ascending ranks by name."""
        if kind not in self._open:
            search = start_search(self.draft, kind.request)
            nodes = kind.suitable & self.nodes_with(kind.amounts, {})
            search.candidates = self.with_pool_room(nodes, kind.request.demand.resources, {})
            for step in kind.live_steps:
                search.candidates = passing(step, search)
                if not isinstance(step, _SLOW_TO_COUNT):
                    most = self._most.get(kind, np.inf)
                    self._most[kind] = np.minimum(most, capacity_under(step, search))
            self._open[kind] = np.flatnonzero(search.candidates.take(self.by_name))
        return self._open[kind]

    def forget_kinds(self) -> None:
        """Call this when the nodes that suit a kind have changed."""
        self._open.clear()
        self._most.clear()

    def count_fitting(self, kind: Kind, wanted: int, node: HostState, load: Load, has: int) -> int:
        """Counts how many of the kind, up to `wanted`, fit on an open node beside the load.

        `has` is how many of the kind are in the load already.
        """
        row, taken, count = node.row, load.amounts, float(wanted)
        for resource, amount in kind.amounts[node.has_pcpu].items():
            fitting = (self._free[resource].item(row) - taken.get(resource, 0)) / amount
            if fitting < count:
                if fitting < 1:
                    return 0
                count = fitting
        if kind in self._most:
            count = max(min(count, self._most[kind].item(row) - has), 0)
        if kind.hardware:
            for more in range(int(count)):
                if not fit_in_any_order(node, with_more(load.guests, kind.hardware, more + 1)):
                    return more
        return int(count)

    def holds(self, node: HostState, load: Load) -> bool:
        """Whether the node could still take the load."""
        return (
            self.fleet.has(node)
            and bool(self.usable[node.row])
            and all(self.free(x).item(node.row) >= n for x, n in load.amounts.items() if n)
            and (not load.guests or fit_in_any_order(node, load.guests))
        )
