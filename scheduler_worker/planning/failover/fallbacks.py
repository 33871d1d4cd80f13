"""Finds fallbacks for the instances of one domain.

`pack` takes the kinds in a fixed order, and gives each instance the first node by name that has
room. That simple rule has three virtues:

- Every domain turns to the same nodes, so the reserve is about one domain in size.
- The result depends only on the cache, so every worker finds the same, even after a restart.
- It stays the same when room that it does not use is taken, or when an instance is evacuated to its
  fallback. So a boot concerns few domains, and an evacuation can go in any order.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from scheduler_worker.engine.filters.rules import Division
from scheduler_worker.planning.failover.kinds import INSTANCES, Kind
from scheduler_worker.planning.failover.needs import Census, Need, Ties
from scheduler_worker.planning.failover.room import NO_LOAD, Load, Room
from scheduler_worker.plugin import HostState, Mask

# `mend` packs again this many times, each time starting with the needs that were left over.
_OTHER_ORDERS = 3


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


def pack(domain: Domain, room: Room, census: Census, first: Sequence[Need] = ()) -> Fallbacks:
    """Finds all of the domain's fallbacks afresh. The needs in `first` go before the others."""
    packer = _Packer(domain, room, census, Fallbacks())
    for need in dict.fromkeys((*first, *sorted(domain.needs, key=_order))):
        packer.place(need, domain.needs[need])
    return packer.fallbacks


def patch(domain: Domain, room: Room, census: Census) -> Fallbacks:
    """Keeps those of the domain's fallbacks that are still right, and finds the others."""
    packer = _Packer(domain, room, census, domain.fallbacks.copy())
    fallbacks, doubted = packer.fallbacks, {*domain.doubted_needs, *domain.fallbacks.homeless}
    for need in doubted:
        packer.release_surplus(need)
    for node in domain.doubted_nodes & fallbacks.loads.keys():
        doubted.update(packer.clear_if_spoiled(node))
    for need in sorted(doubted, key=_order):
        if need.group_ids:
            packer.check_rules(need)
        if missing := domain.needs[need] - sum(fallbacks.placed.get(need, {}).values()):
            packer.place(need, missing)
    return fallbacks


def mend(domain: Domain, room: Room, census: Census, best: Fallbacks | None) -> Fallbacks:
    """Packs afresh, in several orders if it must. `best` is valid, and stays if it is better."""
    first: list[Need] = []
    for _ in range(1 + _OTHER_ORDERS):
        found = pack(domain, room, census, first)
        if (
            best is None
            or _rank(found) < _rank(best)
            or (not first and _rank(found) == _rank(best))
        ):
            best = found
        left_over = [x for x in (*found.homeless, *found.crowded_out) if room.open_to(x.kind).size]
        if not (best.homeless or best.crowded_out) or set(left_over) <= set(first):
            break
        first = [*sorted(left_over, key=_order), *first]
    assert best
    return best


def _rank(fallbacks: Fallbacks) -> tuple[int, ...]:
    count, ram = fallbacks.shortfall
    return count + len(fallbacks.crowded_out), ram


def _order(need: Need) -> tuple[object, ...]:
    return need.kind.order, not need.group_ids, need.group_ids, need.uuid


class _Packer:
    """Changes `fallbacks`, which may share its inner values with a domain's, and so copies them."""

    def __init__(self, domain: Domain, room: Room, census: Census, fallbacks: Fallbacks) -> None:
        self.fallbacks = fallbacks
        self._domain, self._room, self._census = domain, room, census

    def place(self, need: Need, count: int) -> None:
        """Gives so many more instances of the need a fallback, or notes that they have none."""
        fallbacks, room, kind = self.fallbacks, self._room, need.kind
        ties = self._ties(need) if need.group_ids else None
        ranks, nodes = room.open_to(kind), room.fleet.nodes
        is_first_open = True
        for rank in ranks[ranks.searchsorted(fallbacks.first_open.get(kind, 0)) :]:
            if (node := nodes[room.by_name[rank]]) in self._domain.nodes:
                continue
            if is_first_open:
                fallbacks.first_open[kind] = rank
            if ties and not ties.allowed[node.row]:
                is_first_open = False
                continue
            load = fallbacks.loads.get(node, NO_LOAD)
            has = fallbacks.placed.get(need, {}).get(node, 0) if kind.live_steps else 0
            if fitting := room.count_fitting(kind, count, node, load, has):
                self._add(need, node, fitting)
                if ties:
                    fallbacks.divisions[need] = ties.divisions
                if not (count := count - fitting):
                    return
        self._leave_out(need, count, ties)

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
