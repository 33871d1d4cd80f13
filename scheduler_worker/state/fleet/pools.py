"""The room in the pools that several nodes share, such as one Ceph cluster's disk.

A node's inventory includes the whole size of its pools, as if they were empty and its own. That
keeps one claim from changing every node. What a pool really has left is worked out here, on demand.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from scheduler_worker.model.report import SharedPool
from scheduler_worker.state.columns.table import Column, Mask
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import HostState


def pooled_classes(fleet: Fleet) -> set[str]:
    """Returns the resource classes that some node can take from a pool."""
    found = fleet.categories(_classes_of, _classes_of, Change.USAGE)
    return set[str]().union(*(found.values[code] for code in np.unique(found.codes).tolist()))


class PoolId(NamedTuple):
    resource: str
    uuid: str


def pool_ids(node: HostState) -> tuple[PoolId, ...]:
    return tuple(PoolId(pool.resource, pool.uuid) for pool in node.report.shared_pools)


def sole_pools(node: HostState) -> tuple[PoolId, ...]:
    """Returns the pools that the node's instances are sure to be in, as it has no other supply."""
    return tuple(
        PoolId(pool.resource, pool.uuid)
        for pool in node.report.shared_pools
        if node.resource_usage()[pool.resource].limit - pool.size < 1
    )


def nodes_sharing(fleet: Fleet, pools: Iterable[PoolId]) -> Mask:
    """Returns the nodes that have any of these pools."""
    wanted, groups = frozenset(pools), fleet.categories(pool_ids, pool_ids, Change.USAGE)
    return groups.among(each for each in groups.values if not wanted.isdisjoint(each))


class Totals(NamedTuple):
    """The figures of one resource class on some nodes together."""

    limit: float
    used: float
    # This much is free, but only nodes that are full could use it.
    stranded: float


def totals_of(fleet: Fleet, resource: str, nodes: Mask, is_full: Mask) -> Totals:
    """Adds up what the nodes have to themselves, and each of their pools once."""
    usage = fleet.resource_usage(resource)
    limit, used, shared = usage.limit, usage.used, Totals(0, 0, 0)
    if fleet.may_have_pools:
        room = PoolRoom(fleet, resource, 1)
        limit, used = limit - room.size, used - room.claimed
        pools = room.pools_among(nodes)
        size = sum(room.readings[uuid].size for uuid in pools)
        cut_off = pools - room.pools_among(nodes & ~is_full)
        shared = Totals(
            size,
            size - sum(room.free[uuid] for uuid in pools),
            sum(max(room.free[uuid], 0) for uuid in cut_off),
        )
    return Totals(
        shared.limit + float(limit[nodes].sum()),
        shared.used + float(used[nodes].sum()),
        shared.stranded + float(np.maximum(limit - used, 0)[nodes & is_full].sum()),
    )


class PoolRoom:
    """How many instances, each taking `amount` of one class, the pools have room for just now.

    A node that also has some of the class to itself is taken to use that first.
    """

    def __init__(self, fleet: Fleet, resource: str, amount: int) -> None:
        self._fleet, self._resource, self._amount = fleet, resource, amount
        groups = fleet.categories(
            ("pools", resource), functools.partial(_uuids_of, resource), Change.USAGE
        )
        read_at, size, freed, claimed = fleet.derive(
            ("pools", resource), functools.partial(_figures, resource), Change.USAGE, width=4
        )
        # Nodes that have the same pools have the same code, and form one group.
        self._codes, self._groups = groups.codes, list(groups.values)
        self._members: Mask = ~groups.among([()])

        own = np.where(self._members, fleet.resource_usage(resource).free + claimed - size, 0)
        own = np.maximum(own, 0)
        claimed_own = np.where(claimed <= own, claimed, own // amount * amount)
        self._own_room = np.where(self._members, (own - claimed_own) // amount, np.inf)
        # These have the size of each node's pools, and what the node's claims take from them.
        self.size, self.claimed = size, np.where(self._members, claimed - claimed_own, 0)

        # These have the newest report of each pool and what it has left now, by its UUID.
        self.readings = self._latest_readings(read_at)
        self.free: dict[str, float] = {uuid: pool.free for uuid, pool in self.readings.items()}
        for pools, taken in self._by_group(self.claimed - freed):
            # What fits in no pool has been promised all the same, so the last one goes below zero.
            excess = self._draw(self.free, pools, taken)
            self.free[pools[-1]] -= excess

    def pools_of(self, node: HostState) -> tuple[str, ...]:
        return self._groups[int(self._codes[node.row])]

    @property
    def offers_a_choice(self) -> bool:
        """Whether some node has several pools."""
        return any(len(pools) > 1 for pools, _ in self._by_group(self._own_room))

    @property
    def overlaps(self) -> bool:
        """Whether two nodes have some of their pools in common, but not all."""
        return sum(len(pools) for pools, _ in self._by_group(self._own_room)) > len(self.free)

    def of_each_node(self) -> Column:
        """Returns how many each node could take if no other node took any."""
        counts = [
            sum(max(self.free.get(pool, 0), 0) // self._amount for pool in pools)
            for pools in self._groups
        ]
        room: Column = self._own_room + np.array(counts, np.float64)[self._codes]
        return room

    def total(self, room: Column) -> float:
        """Returns how many the nodes can take together, if each alone could take its `room`."""
        free, count = dict(self.free), float(room.sum())
        for pools, wanted in self._by_group(np.maximum(room - self._own_room, 0)):
            count -= self._draw(free, pools, wanted * self._amount) / self._amount
        return count

    def pools_among(self, nodes: Mask) -> set[str]:
        return {x for code in np.unique(self._codes[nodes]).tolist() for x in self._groups[code]}

    def _latest_readings(self, read_at: Column) -> dict[str, SharedPool]:
        """A pool's nodes report at different times, so the newest figure among them counts."""
        newest = np.full(len(self._groups), -np.inf)
        np.maximum.at(newest, self._codes, read_at)
        rows = np.flatnonzero(self._members & (read_at == newest[self._codes]))
        _, firsts = np.unique(self._codes[rows], return_index=True)
        nodes = (self._fleet.nodes[row] for row in rows[firsts].tolist())
        pools = (pool for node in nodes for pool in node.pools_of(self._resource))
        return {pool.uuid: pool for pool in sorted(pools, key=lambda pool: pool.read_at)}

    def _by_group(self, column: Column) -> list[tuple[tuple[str, ...], float]]:
        """Adds the column up for each group that has pools. Those with the fewest come first."""
        codes = self._codes[self._members]
        sums = np.bincount(codes, column[self._members])
        found = ((self._groups[code], sums.item(code)) for code in np.unique(codes).tolist())
        return sorted(found, key=lambda each: (len(each[0]), each[0]))

    def _draw(self, free: dict[str, float], pools: tuple[str, ...], wanted: float) -> float:
        """Takes an amount from the pools in turn, and returns the part that none had room for."""
        for pool in pools:
            left = max(free[pool], 0)
            taken = wanted if wanted <= left else left // self._amount * self._amount
            free[pool] -= taken
            wanted -= taken
        return wanted


def _classes_of(node: HostState) -> frozenset[str]:
    return frozenset(pool.resource for pool in node.report.shared_pools)


def _uuids_of(resource: str, node: HostState) -> tuple[str, ...]:
    return tuple(sorted(pool.uuid for pool in node.pools_of(resource)))


def _figures(resource: str, node: HostState) -> tuple[float, float, float, float]:
    pools = node.pools_of(resource)
    return (
        max((pool.read_at for pool in pools), default=0),
        sum(pool.size for pool in pools),
        sum(pool.freed for pool in pools),
        node.claimed.get(resource, 0),
    )
