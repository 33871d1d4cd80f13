"""The room that each node or shared pool keeps: the most that any one domain would send it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

import numpy as np

from scheduler_worker.planning.failover.fallbacks import Domain
from scheduler_worker.planning.failover.room import Load, Room
from scheduler_worker.plugin import Column, HostState, Mask
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.pools import PoolId
from scheduler_worker.state.hardware.any_order import GuestCounts, fit_in_any_order

T = TypeVar("T")


class _Loads:
    """The loads on one node. Thousands of domains may send it one, but few of them differ."""

    def __init__(self) -> None:
        self.by_domain: dict[Domain, Load] = {}
        self.amounts: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self.guests: Counter[GuestCounts] = Counter()
        self.largest: dict[str, int] = {}

    def replace(self, domain: Domain, load: Load | None) -> None:
        old = self.by_domain.pop(domain, None)
        if load:
            self.by_domain[domain] = load
            self.guests[load.guests] += 1
            for resource, amount in load.amounts.items():
                self.amounts[resource][amount] += 1
                self.largest[resource] = max(self.largest.get(resource, 0), amount)
        if old:
            _take_one(self.guests, old.guests)
            for resource, amount in old.amounts.items():
                if _take_one(self.amounts[resource], amount) and amount == self.largest[resource]:
                    self.largest[resource] = max(self.amounts[resource], default=0)


def _take_one(counts: Counter[T], value: T) -> bool:
    """Returns whether that was the last."""
    counts[value] -= 1
    if is_last := not counts[value]:
        del counts[value]
    return is_last


class Reserved:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._loads: dict[HostState, _Loads] = {}
        # For each resource, this has what every node keeps.
        self.columns: dict[str, Column] = {}
        self._pool_loads: dict[PoolId, _Loads] = {}

    @property
    def in_pools(self) -> dict[PoolId, int]:
        return {pool: loads.largest[pool.resource] for pool, loads in self._pool_loads.items()}

    def spoiled_pools(self, room: Room) -> Iterator[tuple[PoolId, Domain]]:
        """Yields each pool with each domain for which it no longer has the room."""
        for pool, kept in self.in_pools.items():
            if (free := room.pools.get(pool, 0)) < kept:
                loads = self._pool_loads[pool].by_domain.items()
                yield from ((pool, x) for x, load in loads if free < load.amounts[pool.resource])

    def replace_in_pools(self, domain: Domain, needs: Mapping[PoolId, int]) -> None:
        for pool in {*needs, *self._pool_loads}:
            loads = self._pool_loads.get(pool) or self._pool_loads.setdefault(pool, _Loads())
            load = Load({pool.resource: needs[pool]}, frozenset()) if pool in needs else None
            loads.replace(domain, load)
            if not loads.by_domain:
                del self._pool_loads[pool]

    def on(self, node: HostState) -> Mapping[str, int]:
        return self._loads[node].largest if node in self._loads else {}

    def senders(self, node: HostState) -> Mapping[Domain, Load]:
        return self._loads[node].by_domain if node in self._loads else {}

    def nodes_keeping_hardware(self) -> Mask:
        return self._fleet.mask_of(
            node
            for node, loads in self._loads.items()
            if any(loads.guests) and self._fleet.has(node)
        )

    def spoiled_on(self, node: HostState, room: Room) -> list[Domain]:
        """Returns the domains whose load the node can no longer take."""
        if not (loads := self._loads.get(node)):
            return []
        if room.holds(node, Load(loads.largest, frozenset())) and all(
            fit_in_any_order(node, guests) for guests in loads.guests if guests
        ):
            return []
        return [domain for domain, load in loads.by_domain.items() if not room.holds(node, load)]

    def replace(
        self, domain: Domain, old: Mapping[HostState, Load], new: Mapping[HostState, Load]
    ) -> None:
        """The domain would now send the `new` loads, in place of the `old`."""
        changed = [node for node, load in new.items() if old.get(node) is not load]
        for node in (*changed, *(old.keys() - new.keys())):
            loads = self._loads.get(node) or self._loads.setdefault(node, _Loads())
            loads.replace(domain, new.get(node))
            self._write(node)
            if not loads.by_domain:
                del self._loads[node]

    def follow_rows(self) -> None:
        """Call this after nodes have come or gone."""
        self.columns.clear()
        for node in self._loads:
            self._write(node)

    def _write(self, node: HostState) -> None:
        if self._fleet.has(node):
            for resource, amount in self._loads[node].largest.items():
                if resource not in self.columns:
                    self.columns[resource] = np.zeros(len(self._fleet))
                self.columns[resource][node.row] = amount
