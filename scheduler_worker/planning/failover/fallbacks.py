"""Finds fallbacks for the instances of one domain.

`pack` takes the kinds in a fixed order, and gives each instance the first node by name that has
room. That simple rule has three virtues:

- Every domain turns to the same nodes, so the reserve is about one domain in size.
- The result depends only on the cache, so every worker finds the same, even after a restart.
- It stays the same when room that it does not use is taken, or when an instance is evacuated to its
  fallback. So a boot concerns few domains, and an evacuation can go in any order.
"""

import dataclasses
import itertools
import random
from collections import Counter
from collections.abc import Iterator

import numpy as np

from scheduler_worker.engine.filters.rules import Division
from scheduler_worker.planning.failover.kinds import INSTANCES, Kind
from scheduler_worker.planning.failover.needs import Census, Need, Ties
from scheduler_worker.planning.failover.pools import PoolLoads
from scheduler_worker.planning.failover.room import NO_LOAD, Load, Room
from scheduler_worker.plugin import HostState, Mask
from scheduler_worker.state.fleet.pools import nodes_sharing

_FEW_NODES = 200


@dataclasses.dataclass(slots=True)
class Fallbacks:
    """Where the instances of a domain would go. Once a domain has it, it is not changed."""

    placed: dict[Need, dict[HostState, int]] = dataclasses.field(default_factory=dict)
    loads: dict[HostState, Load] = dataclasses.field(default_factory=dict)
    homeless: dict[Need, int] = dataclasses.field(default_factory=dict)
    unrebuildable: dict[Need, int] = dataclasses.field(default_factory=dict)
    # Of the unrebuildable needs, these would have a node but for the other members of their group.
    crowded_out: frozenset[Need] = frozenset()
    # For each homeless need, these nodes would take it if they had room.
    wanted: dict[Need, Mask] = dataclasses.field(default_factory=dict)
    # This has `Ties.divisions` for each need that has a fallback and is in a group.
    divisions: dict[Need, tuple[Division, ...] | None] = dataclasses.field(default_factory=dict)
    # For each kind, the nodes before this rank by name have no room left.
    first_open: dict[Kind, int] = dataclasses.field(default_factory=dict)

    @property
    def shortfall(self) -> tuple[int, int]:
        """The number of homeless instances, and their RAM in MB."""
        homeless = self.homeless
        return sum(homeless.values()), sum(need.kind.ram * n for need, n in homeless.items())

    @property
    def left_out(self) -> list[Need]:
        """The needs that other fallbacks might serve."""
        return sorted((*self.homeless, *self.crowded_out), key=_order)

    @property
    def rank(self) -> tuple[int, int]:
        """Of two sets of fallbacks for the same instances, that of lower rank is better."""
        count, ram = self.shortfall
        return count + len(self.crowded_out), ram

    def pool_loads(self) -> PoolLoads:
        """This is worked out afresh, as a node may have changed its pools since it was chosen."""
        placed = self.placed.items()
        return PoolLoads((need.kind, *each) for need, nodes in placed for each in nodes.items())

    def is_worse_than(self, other: "Fallbacks") -> bool:
        (count, ram), (their_count, their_ram) = self.shortfall, other.shortfall
        is_more_crowded = len(self.crowded_out) > len(other.crowded_out)
        return count > their_count or ram > their_ram or is_more_crowded

    def copy(self) -> "Fallbacks":
        return Fallbacks(
            self.placed.copy(),
            self.loads.copy(),
            self.homeless.copy(),
            self.unrebuildable.copy(),
            self.crowded_out,
            self.wanted.copy(),
            self.divisions.copy(),
            self.first_open.copy(),
        )


@dataclasses.dataclass(eq=False, slots=True)
class Domain:
    """Nodes that may fail together, what their instances need, and where those would go."""

    name: str
    nodes: set[HostState] = dataclasses.field(default_factory=set)
    needs: Counter[Need] = dataclasses.field(default_factory=Counter)
    # This has the needs by the id of each group that they are in.
    members: dict[str, set[Need]] = dataclasses.field(default_factory=dict)
    # The RAM of all the needs, in MB.
    ram: int = 0
    fallbacks: Fallbacks = dataclasses.field(default_factory=Fallbacks)
    # The fallbacks of these needs, and those on these nodes, may no longer be right.
    doubted_needs: set[Need] = dataclasses.field(default_factory=set)
    doubted_nodes: set[HostState] = dataclasses.field(default_factory=set)
    # This is `Reserve.growths` as of the last `pack`, or -1 if there has been a `patch` since.
    packed_at: int = -1
    # This is false if `rearrange` was skipped when the domain last fell short.
    is_searched: bool = True


def pack(domain: Domain, room: Room, census: Census) -> Fallbacks:
    """Finds all of the domain's fallbacks afresh."""
    packer = Packer(domain, room, census, Fallbacks())
    for need in sorted(domain.needs, key=_order):
        packer.place(need, domain.needs[need])
    return packer.fallbacks


def patch(domain: Domain, room: Room, census: Census) -> Fallbacks:
    """Keeps those of the domain's fallbacks that are still right, and finds the others."""
    packer = Packer(domain, room, census, domain.fallbacks.copy())
    fallbacks, doubted = packer.fallbacks, {*domain.doubted_needs, *domain.fallbacks.homeless}
    for need in doubted:
        packer.release_surplus(need)
    for node in domain.doubted_nodes & fallbacks.loads.keys():
        doubted.update(packer.clear_if_spoiled(node))
    for need in sorted(doubted, key=_order):
        if need.group_ids:
            packer.check_rules(need)
        packer.place_rest(need)
    return fallbacks


def _order(need: Need) -> tuple[object, ...]:
    return need.kind.order, not need.group_ids, need.group_ids, need.uuid


class Packer:
    """Changes `fallbacks`, which may share its inner values with a domain's, and so copies them."""

    def __init__(self, domain: Domain, room: Room, census: Census, fallbacks: Fallbacks) -> None:
        self.fallbacks = fallbacks
        self._domain, self._room, self._census = domain, room, census
        self._pools = fallbacks.pool_loads() if room.pools else None

    def place(self, need: Need, count: int) -> None:
        """Gives so many more instances of the need a fallback, or notes that they have none."""
        fallbacks, kind = self.fallbacks, need.kind
        ties = self._ties(need) if need.group_ids else None
        for node in self._open_nodes(kind, ties.allowed if ties else None):
            if fitting := self._count_fitting(need, count, node):
                self._add(need, node, fitting)
                if ties:
                    fallbacks.divisions[need] = ties.divisions
                if not (count := count - fitting):
                    return
        self._leave_out(need, count, ties)

    def place_rest(self, need: Need) -> None:
        if missing := self._domain.needs[need] - sum(self.fallbacks.placed.get(need, {}).values()):
            self.place(need, missing)

    def force_in(self, need: Need, rng: random.Random) -> None:
        """Puts one instance of a need that was left out on a random node, in place of others."""
        fallbacks, kind = self.fallbacks, need.kind
        displaced = set(fallbacks.left_out)
        for each in displaced:
            self.release_surplus(each)
        for sibling in {x for id in need.group_ids for x in self._domain.members[id]}:
            for node in fallbacks.placed.get(sibling, ()):
                self._add(sibling, node, -1)
                displaced.add(sibling)
        fallbacks.first_open.clear()
        ties = self._ties(need) if need.group_ids else None
        open_nodes = self._open_nodes(kind, ties.allowed if ties else None)
        if nodes := list(itertools.islice(open_nodes, _FEW_NODES)):
            node = rng.choice(nodes)
            while not (fits := self._count_fitting(need, 1, node)) and node in fallbacks.loads:
                here = sorted((x for x, on in fallbacks.placed.items() if node in on), key=_order)
                self._add(victim := rng.choice(here), node, -1)
                displaced.add(victim)
            if fits:
                self._add(need, node, 1)
                fallbacks.divisions |= {need: ties.divisions} if ties else {}
        fallbacks.first_open.clear()
        for each in sorted(displaced, key=_order):
            self.place_rest(each)

    def _count_fitting(self, need: Need, wanted: int, node: HostState) -> int:
        load = self.fallbacks.loads.get(node, NO_LOAD)
        has = self.fallbacks.placed.get(need, {}).get(node, 0) if need.kind.live_steps else 0
        if self._pools:
            wanted = self._pools.count_fitting(need.kind, wanted, node, self._room.pools)
        return self._room.count_fitting(need.kind, wanted, node, load, has)

    def _open_nodes(self, kind: Kind, allowed: Mask | None) -> Iterator[HostState]:
        """Yields the nodes of other domains that may have room, by name. Ask until one has."""
        room, first_open = self._room, self.fallbacks.first_open
        ranks = room.open_to(kind)
        start = expected = int(ranks.searchsorted(first_open.get(kind, 0)))
        # One of the first few nearly always has room, so the others are looked at only if needed.
        for stop in start + _FEW_NODES, len(ranks):
            rows = room.by_name[ranks[start:stop]]
            # This only saves time, as thousands of nodes may share a pool that has no room left.
            if self._pools and (filled := self._pools.filled(kind, room.pools)):
                others = ~nodes_sharing(room.fleet, filled)
                allowed = others if allowed is None else allowed & others
            for at in range(len(rows)) if allowed is None else np.flatnonzero(allowed[rows]):
                # A node that a rule has skipped may still have room for the next of the kind.
                if start + at == expected:
                    first_open[kind], expected = ranks[expected], expected + 1
                if (node := room.fleet.nodes[rows[at]]) not in self._domain.nodes:
                    yield node
            start = stop

    def _leave_out(self, need: Need, count: int, ties: Ties | None) -> None:
        fallbacks, suitable = self.fallbacks, need.kind.suitable
        wanted = suitable & ties.allowed if ties else suitable
        if self._has_other_node(wanted):
            fallbacks.homeless[need], fallbacks.wanted[need] = count, wanted
            return
        fallbacks.unrebuildable[need] = count
        if ties and not ties.keeps_together and self._has_other_node(suitable):
            fallbacks.crowded_out |= {need}

    def _has_other_node(self, nodes: Mask) -> bool:
        return int(np.count_nonzero(nodes)) > sum(nodes.item(x.row) for x in self._domain.nodes)

    def release_surplus(self, need: Need) -> None:
        """Forgets that the need was left out, and frees the room of instances that have gone."""
        fallbacks = self.fallbacks
        for left_out in fallbacks.homeless, fallbacks.wanted, fallbacks.unrebuildable:
            left_out.pop(need, None)
        fallbacks.crowded_out -= {need}
        placed = fallbacks.placed.get(need, {})
        surplus = sum(placed.values()) - self._domain.needs[need]
        if surplus <= 0:
            return
        # An instance that has been evacuated has taken the very room that was kept for it.
        for node in sorted(placed, key=self._domain.doubted_nodes.__contains__)[::-1]:
            if released := min(surplus, placed[node]):
                self._add(need, node, -released)
                surplus -= released

    def clear_if_spoiled(self, node: HostState) -> list[Need]:
        """Takes all fallbacks off a node that cannot keep them. Returns the needs to look at."""
        placed = self.fallbacks.placed
        here = [need for need, nodes in placed.items() if node in nodes]
        if (
            self._room.holds(node, self.fallbacks.loads[node])
            and not (self._pools and self._pools.overdraws(node, self._room.pools))
            and node not in self._domain.nodes
            and all(need.kind.suitable[node.row] for need in here)
        ):
            return [need for need in here if need.group_ids]
        for need in here:
            self._add(need, node, -placed[need][node])
        return here

    def check_rules(self, need: Need) -> None:
        """Takes the need's fallback away if its groups no longer allow that node."""
        for node in self.fallbacks.placed.get(need, ()):
            if not self._ties(need).allowed[node.row]:
                self._add(need, node, -1)

    def _ties(self, need: Need) -> Ties:
        def fallbacks_of(group_id: str) -> Iterator[HostState]:
            for other in self._domain.members.get(group_id, ()):
                yield from self.fallbacks.placed.get(other, ()) if other != need else ()

        return self._census.ties(need, fallbacks_of, self._room.draft.now)

    def _add(self, need: Need, node: HostState, count: int) -> None:
        """Sends more instances of the need to the node, or fewer if `count` is negative."""
        fallbacks = self.fallbacks
        placed = fallbacks.placed[need] = dict(fallbacks.placed.get(need, ()))
        placed[node] = placed.get(node, 0) + count
        load = fallbacks.loads[node] = fallbacks.loads.get(node, NO_LOAD).plus(
            need.kind, count, node
        )
        if self._pools:
            self._pools.add(need.kind, node, count)
        if count > 0:
            return
        fallbacks.first_open.clear()
        if not placed[node]:
            del placed[node]
        if not placed:
            del fallbacks.placed[need]
            fallbacks.divisions.pop(need, None)
        if not load.amounts[INSTANCES]:
            del fallbacks.loads[node]
