"""Finds moves that take load from a full host to an emptier one."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from scheduler_worker.model import progress
from scheduler_worker.model.report import MEMORY_MB, PCPU, VCPU
from scheduler_worker.planning.failover.check import FEW_VETOES
from scheduler_worker.planning.moves.choosing import best_targets
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Mover, MoveRequest
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import Column, HostState, Mask, Search
from scheduler_worker.state.fleet.fleet import Fleet

# A move must leave its target less loaded than its source was, by at least this share of a host.
_MIN_GAIN = 0.05
# The weighers choose among all targets whose load would be within this much of the lowest.
_LOAD_TOLERANCE = 0.01
_RESOURCES = VCPU, PCPU, MEMORY_MB

# For each kind of guest, these are the targets that the reserve for failures has refused.
_Vetoes = Mapping[Hashable, tuple[HostState, ...]]
_NO_VETOES: _Vetoes = {}


def loads(fleet: Fleet, guest: Guest | None = None, more: int = 0) -> Column:
    """Returns the used share of each node's fullest resource, given `more` copies of the guest."""
    load = np.zeros(len(fleet))
    for resource in _RESOURCES:
        usage = fleet.resource_usage(resource)
        used = usage.used
        if guest:
            amounts = (guest.request.demand.on_node(has).get(resource, 0) for has in (True, False))
            used = used + more * np.where(fleet.resource_usage(PCPU).limit > 0, *amounts)
        np.maximum(load, used / np.where(usage.limit > 0, usage.limit, np.inf), out=load)
    return load


def level_all(mover: Mover, allows_penalty: bool) -> bool:
    """Moves a guest off the fullest node, again and again, and tells whether any moved.

    A node for which no move is found is not looked at again.
    """
    before, unsettled = len(mover.moves), mover.usable.copy()
    with progress.task("Finding moves that even out the load") as task:
        while unsettled.any() and mover.moves_left >= 1:
            row = np.where(unsettled, loads(mover.fleet), -1).argmax()
            unsettled[row] = _level(mover, mover.fleet.nodes[row], allows_penalty)
            task.done = len(mover.moves)
    return len(mover.moves) > before


def level_any(mover: Mover) -> bool:
    """Makes one move, off the fullest node that has one, and tells whether it did."""
    fullest = np.argsort(-loads(mover.fleet))
    return any(_level(mover, mover.fleet.nodes[row], True) for row in fullest if mover.usable[row])


class _Option(NamedTuple):
    """A guest whose leaving would lower its host's load."""

    guest: Guest
    # This is the load that each node would have if it took the guest.
    after: Column
    # This is how much nearer to the mean load the source and each such target would come.
    gain: Column
    # These nodes could take the guest and still be far enough below the source's present load.
    targets: Mask

    @property
    def best_gain(self) -> float:
        return float(self.gain[self.targets].max())


def _level(
    mover: Mover, node: HostState, allows_penalty: bool, vetoes: _Vetoes = _NO_VETOES
) -> bool:
    """Makes the move that brings both hosts nearest to the mean, if there is one.

    A move that adds a soft penalty is the last choice, and is made only with `allows_penalty`.
    """
    load, peers = loads(mover.fleet), mover.usable & mover.reachable_from(node)
    if load[node.row] - _MIN_GAIN < load[peers].min():
        return False
    best, best_rank = None, (math.inf if allows_penalty else 0, math.inf, 0)
    # Searching for targets takes most of the time, so it is skipped for a guest that cannot win.
    for option in sorted(_options(mover, node, load, peers), key=lambda each: -each.best_gain):
        guest, after = option.guest, option.after
        if (0, -option.best_gain, guest.ram) >= best_rank:
            continue
        vetoed = mover.fleet.mask_of(vetoes.get(guest.placement_key, ()))
        search = mover.search(MoveRequest(guest, "", option.targets & ~vetoed))
        if search.candidates.any():
            penalty = _narrow_to_least_penalty(mover, guest, node, search)
            row = np.where(search.candidates, after, np.inf).argmin()
            search.candidates = search.candidates & (after <= after[row] + _LOAD_TOLERANCE)
            if (rank := (penalty, -option.gain[row], guest.ram)) < best_rank:
                best, best_rank = (guest, search), rank
    if not best:
        return False
    reason = f"{node.host} is {load[node.row]:.0%} full, and the mean is {load[peers].mean():.0%}"
    (target,) = best_targets(mover, *best)
    if mover.move(MoveRequest(best[0], reason), target):
        return True
    # The target's room is kept for a failure. Another node, or a smaller guest, may do.
    vetoes = {**vetoes, best[0].placement_key: (*vetoes.get(best[0].placement_key, ()), target)}
    return sum(map(len, vetoes.values())) < FEW_VETOES and _level(
        mover, node, allows_penalty, vetoes
    )


def _options(mover: Mover, node: HostState, load: Column, peers: Mask) -> Iterator[_Option]:
    """Yields an option for each kind of guest on the node, by load alone, without any filter."""
    ours, mean = load[node.row], load[peers].mean()
    guests = {
        each.placement_key: each
        for each in mover.guests.on([node])
        if not mover.why_immovable(each)
    }
    by_size = defaultdict(list)
    for guest in guests.values():
        demand = guest.request.demand
        sizes = (demand.on_node(has).get(each) for each in _RESOURCES for has in (True, False))
        by_size[tuple(sizes)].append(guest)
    for alike in by_size.values():
        left, after = loads(mover.fleet, alike[0], -1)[node.row], loads(mover.fleet, alike[0], 1)
        targets = peers & (after <= ours - _MIN_GAIN)
        if left < ours and targets.any():
            gain = abs(ours - mean) - abs(left - mean) + abs(load - mean) - abs(after - mean)
            yield from (_Option(guest, after, gain.round(6), targets) for guest in alike)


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
