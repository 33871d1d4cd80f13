"""What evacuations need of the pools that nodes share, such as one Ceph cluster's disk.

Placement offers a node only if its pool has the instance's whole disk free. An instance that is in
that pool already then keeps its allocation, and takes nothing more. So a pool must have room for
all that would enter it and, as they may come first, for the largest instance that stays in it too.

Placement may choose among a node's pools and its own disk, so each pool has to be ready for it all.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from scheduler_worker.model.value import LARGEST_FIGURE
from scheduler_worker.planning.failover.kinds import Kind
from scheduler_worker.plugin import HostState
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.pools import (
    PoolId,
    PoolRoom,
    pool_ids,
    pooled_classes,
    sole_pools,
)


def free_in_pools(draft: Draft) -> dict[PoolId, float]:
    """Returns what each pool has left."""
    fleet, counted_twice = draft.cache.fleet, _being_evacuated_within(draft)
    # With so large an amount, claims that overflow a node's own disk all count against its pool.
    return {
        PoolId(resource, uuid): free + counted_twice[PoolId(resource, uuid)]
        for resource in pooled_classes(fleet)
        for uuid, free in PoolRoom(fleet, resource, LARGEST_FIGURE).free.items()
    }


def _being_evacuated_within(draft: Draft) -> Counter[PoolId]:
    """Adds up the claims of evacuations that stay in a pool, and so take nothing from it."""
    cache, fleet, amounts = draft.cache, draft.cache.fleet, Counter[PoolId]()
    for source in map(fleet.nodes.__getitem__, np.flatnonzero(~fleet.is_up(draft.now)).tolist()):
        if cache.state_of(source, draft.now) == "disabled":
            continue
        for claim in cache.claims.unconfirmed(source.listed):
            # A claim counts against the pool only until a report includes its resources.
            target = fleet.get(claim.node_key)
            if target and target is not source and claim.resources_seen_at is None:
                for pool in set(sole_pools(source)).intersection(sole_pools(target)):
                    amounts[pool] += claim.usage.resources.get(pool.resource, 0)
    return amounts


class PoolLoads:
    """What the evacuation of one domain would need of each pool."""

    def __init__(self, placed: Iterable[tuple[Kind, HostState, int]]) -> None:
        self._entering = Counter[PoolId]()
        # For each pool, this counts the instances that would stay in it, by their amount.
        self._staying = defaultdict[PoolId, Counter[int]](Counter)
        for kind, node, count in placed:
            self.add(kind, node, count)

    def add(self, kind: Kind, node: HostState, count: int) -> None:
        """Sends more instances of the kind to the node, or fewer if `count` is negative."""
        for pool, amount in _amounts(kind, node):
            if pool in kind.home_pools:
                self._staying[pool][amount] += count
            else:
                self._entering[pool] += count * amount

    @property
    def needs(self) -> dict[PoolId, int]:
        """How much each pool must have free."""
        pools = {*self._entering, *self._staying}
        return {pool: need for pool in pools if (need := self._need(pool))}

    def overdraws(self, node: HostState, free: Mapping[PoolId, float]) -> bool:
        """Whether one of the node's pools has less free than is needed."""
        return any(self._need(pool) > max(free.get(pool, 0), 0) for pool in pool_ids(node))

    def count_fitting(
        self, kind: Kind, wanted: int, node: HostState, free: Mapping[PoolId, float]
    ) -> int:
        """Counts how many more of the kind, up to `wanted`, the node's pools have room for."""
        for pool, amount in _amounts(kind, node):
            fitting = max(int(self._left_for(kind, pool, free) // amount), 0)
            if not (fitting and pool in kind.home_pools):
                wanted = min(wanted, fitting)
        return wanted

    def filled(self, kind: Kind, free: Mapping[PoolId, float]) -> list[PoolId]:
        """Returns the pools in use that have no room for one more of the kind."""
        amounts = kind.request.demand.resources
        return [
            pool
            for pool in self.needs
            if max(self._left_for(kind, pool, free), 0) < amounts.get(pool.resource, 0)
        ]

    def _left_for(self, kind: Kind, pool: PoolId, free: Mapping[PoolId, float]) -> float:
        taken = self._entering[pool] if pool in kind.home_pools else self._need(pool)
        return free.get(pool, 0) - taken

    def _need(self, pool: PoolId) -> int:
        staying = (amount for amount, count in self._staying[pool].items() if count)
        return self._entering[pool] + max(staying, default=0)


def _amounts(kind: Kind, node: HostState) -> Iterator[tuple[PoolId, int]]:
    for pool in pool_ids(node):
        if amount := kind.request.demand.resources.get(pool.resource):
            yield pool, amount
