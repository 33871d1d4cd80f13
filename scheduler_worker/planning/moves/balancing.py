"""Finds moves that take load from a full host to an emptier one."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from scheduler_worker.model import progress
from scheduler_worker.model.report import MEMORY_MB, PCPU, VCPU
from scheduler_worker.planning.failover.check import FEW_VETOES
from scheduler_worker.planning.moves.choosing import best_targets
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Mover, MoveRequest
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import Column, HostState, Mask, Search
from scheduler_worker.state.fleet.fleet import Change, Fleet

# A move must leave its target less loaded than its source was, by at least this share of a host.
_MIN_GAIN = 0.05
# The weighers choose among all targets whose load would be within this much of the lowest.
_LOAD_TOLERANCE = 0.01
_RESOURCES = VCPU, PCPU, MEMORY_MB

# For each kind of guest, these are the targets that the reserve for failures has refused.
_Vetoes = Mapping[Hashable, tuple[HostState, ...]]
_NO_VETOES: _Vetoes = {}


class _Size(NamedTuple):
    """What a guest takes of each of `_RESOURCES`, on a node with a PCPU inventory and without."""

    with_pcpu: tuple[int, ...]
    without_pcpu: tuple[int, ...]

    @classmethod
    def of(cls, guest: Guest) -> Self:
        on_nodes = map(guest.request.demand.on_node, (True, False))
        return cls(*(tuple([amounts.get(x, 0) for x in _RESOURCES]) for amounts in on_nodes))


class _Fullness:
    """How full the nodes are. Call `update` after each move."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._facts_seen = -1
        self.update()

    def update(self) -> None:
        fleet = self._fleet
        usages = [fleet.resource_usage(resource) for resource in _RESOURCES]
        # A move alters a limit only if it gives a spare host a type, which changes its facts.
        if self._facts_seen != fleet.changes.latest[Change.FACTS]:
            self._facts_seen = fleet.changes.latest[Change.FACTS]
            self._limits = [np.where(each.limit > 0, each.limit, np.inf) for each in usages]
            self._has_pcpu = fleet.resource_usage(PCPU).limit > 0
        self._used = [each.used for each in usages]
        self.loads: Column = functools.reduce(np.maximum, map(np.divide, self._used, self._limits))

    def loads_with(self, size: _Size) -> Column:
        """Returns the load that each node would have with one more guest of this size."""
        loads = self.loads
        for used, limit, *amounts in zip(self._used, self._limits, *size, strict=True):
            if any(amounts):
                taken = amounts[0] if len({*amounts}) == 1 else np.where(self._has_pcpu, *amounts)
                loads = np.maximum(loads, (used + taken) / limit)
        return loads

    def load_without(self, size: _Size, row: int) -> float:
        """Returns the load that one node would have with one guest of this size fewer."""
        amounts = size.with_pcpu if self._has_pcpu[row] else size.without_pcpu
        resources = zip(self._used, self._limits, amounts, strict=True)
        return max(0.0, *((used.item(row) - x) / limit.item(row) for used, limit, x in resources))


def loads(fleet: Fleet) -> Column:
    """Returns the used share of each node's fullest resource."""
    return _Fullness(fleet).loads


def level_all(mover: Mover, allows_penalty: bool) -> bool:
    """Moves a guest off the fullest node, again and again, and tells whether any moved.

    A node for which no move is found is not looked at again.
    """
    before, unsettled = len(mover.moves), mover.usable.copy()
    fullness = _Fullness(mover.fleet)
    with progress.task("Finding moves that even out the load") as task:
        while unsettled.any() and mover.moves_left >= 1:
            row = np.where(unsettled, fullness.loads, -1).argmax()
            if _level(mover, fullness, mover.fleet.nodes[row], allows_penalty):
                fullness.update()
            else:
                unsettled[row] = False
            task.done = len(mover.moves)
    return len(mover.moves) > before


def level_any(mover: Mover) -> bool:
    """Makes one move, off the fullest node that has one, and tells whether it did."""
    fullness = _Fullness(mover.fleet)
    nodes = (mover.fleet.nodes[row] for row in np.argsort(-fullness.loads) if mover.usable[row])
    return any(_level(mover, fullness, node, True) for node in nodes)


class _Option(NamedTuple):
    """The guests of one size, the leaving of any of which would lower their host's load."""

    guests: list[Guest]
    # This is the load that each node would have if it took one of them.
    after: Column
    # These nodes could take one and still be far enough below the source's present load.
    targets: Mask
    # This is how much nearer to the mean load the source and each such target would come.
    gain: Column
    # This is the highest gain at any of the targets.
    best_gain: float
    # No target would be less loaded than this.
    lowest_load: float


def _level(
    mover: Mover,
    fullness: _Fullness,
    node: HostState,
    allows_penalty: bool,
    vetoes: _Vetoes = _NO_VETOES,
) -> bool:
    """Makes the move that brings both hosts nearest to the mean, if there is one.

    A move that adds a soft penalty is the last choice, and is made only with `allows_penalty`.
    """
    load, peers = fullness.loads, mover.usable & mover.reachable_from(node)
    if not (peers & (load <= load[node.row] - _MIN_GAIN)).any():
        return False
    mean = float(load[peers].mean())
    options = sorted(_options(mover, fullness, node, peers, mean), key=lambda x: -x.best_gain)
    best, best_rank = None, (math.inf if allows_penalty else 0, math.inf, 0)
    for guests, after, targets, gain, best_gain, lowest_load in options:
        for guest in guests:
            # Searching takes most of the time, so it is skipped for a guest that cannot win.
            if (0, -best_gain, guest.ram) >= best_rank:
                continue
            vetoed = mover.fleet.mask_of(vetoes.get(guest.placement_key, ()))
            search = mover.search(MoveRequest(guest, "", targets & ~vetoed))
            if not search.candidates.any():
                continue
            penalty = _narrow_to_least_penalty(mover, guest, node, search)
            rows = search.candidates.nonzero()[0]
            row = rows[after[rows].argmin()]
            search.candidates = search.candidates & (after <= after[row] + _LOAD_TOLERANCE)
            if (rank := (penalty, -gain[row], guest.ram)) < best_rank:
                best, best_rank = (guest, search), rank
            # The other guests of this size cannot find an emptier target.
            if not penalty and after[row] == lowest_load:
                break
    if not best:
        return False
    reason = f"{node.host} is {load[node.row]:.0%} full, and the mean is {mean:.0%}"
    (target,) = best_targets(mover, *best)
    if mover.move(MoveRequest(best[0], reason), target):
        return True
    # The target's room is kept for a failure. Another node, or a smaller guest, may do.
    vetoes = {**vetoes, best[0].placement_key: (*vetoes.get(best[0].placement_key, ()), target)}
    return sum(map(len, vetoes.values())) < FEW_VETOES and _level(
        mover, fullness, node, allows_penalty, vetoes
    )


def _options(
    mover: Mover, fullness: _Fullness, node: HostState, peers: Mask, mean: float
) -> Iterator[_Option]:
    """Yields an option for each size of guest on the node, by load alone, without any filter."""
    load, ours = fullness.loads, fullness.loads.item(node.row)
    distance = abs(load - mean)
    movable = (each for each in mover.guests.on([node]) if not mover.why_immovable(each))
    by_size = defaultdict(list)
    for guest in {each.placement_key: each for each in movable}.values():
        by_size[_Size.of(guest)].append(guest)
    for size, guests in by_size.items():
        left, after = fullness.load_without(size, node.row), fullness.loads_with(size)
        targets = peers & (after <= ours - _MIN_GAIN)
        if left < ours and (rows := targets.nonzero()[0]).size:
            gain = (abs(ours - mean) - abs(left - mean) + distance - abs(after - mean)).round(6)
            yield _Option(guests, after, targets, gain, gain[rows].max(), after[rows].min())


def _narrow_to_least_penalty(
    mover: Mover, guest: Guest, source: HostState, search: Search
) -> float:
    """Keeps the candidates that add least to the guest's soft penalty, and returns that amount."""
    if not has_soft_rule(guest.request):
        return 0
    penalties = mover.soft_penalties(guest)
    added = np.maximum(penalties - penalties[source.row], 0)
    least = float(added[search.candidates].min())
    search.candidates = search.candidates & (added == least)
    return least
