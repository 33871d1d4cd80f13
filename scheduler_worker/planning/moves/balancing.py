"""Moves that take load from a full host to an emptier one."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from scheduler_worker.model.report import MEMORY_MB, PCPU, VCPU
from scheduler_worker.planning.moves.choosing import best_targets
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Mover, MoveRequest
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import Column, HostState, Mask, Search
from scheduler_worker.state.fleet.fleet import Fleet

# A move must leave its target less loaded than its source was, by this share of a host.
LEAST_GAIN = 0.05
# The weighers choose among the targets that would end up this near to the least loaded.
_AS_GOOD = 0.01
_LOAD = VCPU, PCPU, MEMORY_MB


def loads(fleet: Fleet, guest: Guest | None = None, more: int = 0) -> Column:
    """The used share of each node's fullest resource, with that many more of the guest."""
    load = np.zeros(len(fleet))
    for resource in _LOAD:
        resource_usage = fleet.resource_usage(resource)
        used = resource_usage.used
        if guest:
            amounts = (guest.request.demand.on_node(has).get(resource, 0) for has in (True, False))
            used = used + more * np.where(fleet.resource_usage(PCPU).limit > 0, *amounts)
        np.maximum(
            load, used / np.where(resource_usage.limit > 0, resource_usage.limit, np.inf), out=load
        )
    return load


def sweep(mover: Mover, may_harm: bool) -> bool:
    """Relieves the fullest host, until each has been found with no move left. Says if any moved."""
    before, unsettled = len(mover.moves), mover.open.copy()
    while unsettled.any() and mover.moves_left >= 1:
        row = np.where(unsettled, loads(mover.fleet), -1).argmax()
        unsettled[row] = _relieve(mover, mover.fleet.nodes[row], may_harm)
    return len(mover.moves) > before


def relieve_any(mover: Mover) -> bool:
    fullest = np.argsort(-loads(mover.fleet))
    return any(_relieve(mover, mover.fleet.nodes[row], True) for row in fullest if mover.open[row])


class _Relief(NamedTuple):
    """A guest whose leaving would lower its host's load."""

    guest: Guest
    # For each node as its target: that node's load, and how much nearer to the mean the two come.
    after: Column
    gain: Column
    # The nodes that would stay far enough below the host, if they took it.
    targets: Mask

    @property
    def best_gain(self) -> float:
        return float(self.gain[self.targets].max())


def _relieve(mover: Mover, node: HostState, may_harm: bool) -> bool:
    """Makes the move that brings both hosts nearest to the mean, if there is one.

    A move against a soft rule comes last, and only if it `may_harm` one.
    """
    load, peers = loads(mover.fleet), mover.open & mover.reach(node)
    if load[node.row] - LEAST_GAIN < load[peers].min():
        return False
    best, best_rank = None, (math.inf if may_harm else 0, math.inf, 0)
    # Asking the scheduler takes most of the time, so it is not asked about one that cannot win.
    for relief in sorted(_reliefs(mover, node, load, peers), key=lambda each: -each.best_gain):
        guest, after = relief.guest, relief.after
        if (0, -relief.best_gain, guest.ram) >= best_rank:
            continue
        search = mover.search(MoveRequest(guest, "", relief.targets))
        if search.candidates.any():
            least_harm = _keep_least_harmful(mover, guest, node, search)
            row = np.where(search.candidates, after, np.inf).argmin()
            search.candidates = search.candidates & (after <= after[row] + _AS_GOOD)
            if (rank := (least_harm, -relief.gain[row], guest.ram)) < best_rank:
                best, best_rank = (guest, search), rank
    if best:
        reason = (
            f"{node.host} is {load[node.row]:.0%} full, and the mean is {load[peers].mean():.0%}"
        )
        mover.move(MoveRequest(best[0], reason), *best_targets(mover, *best))
    return best is not None


def _reliefs(mover: Mover, node: HostState, load: Column, peers: Mask) -> Iterator[_Relief]:
    """One for each kind of guest on the node, by the figures alone."""
    ours, mean = load[node.row], load[peers].mean()
    guests = {each.kind: each for each in mover.guests.on([node]) if not mover.why_fixed(each)}
    by_size = defaultdict(list)
    for guest in guests.values():
        demand = guest.request.demand
        sizes = (demand.on_node(has).get(each) for each in _LOAD for has in (True, False))
        by_size[tuple(sizes)].append(guest)
    for alike in by_size.values():
        left, after = loads(mover.fleet, alike[0], -1)[node.row], loads(mover.fleet, alike[0], 1)
        targets = peers & (after <= ours - LEAST_GAIN)
        if left < ours and targets.any():
            gain = abs(ours - mean) - abs(left - mean) + abs(load - mean) - abs(after - mean)
            yield from (_Relief(guest, after, gain.round(6), targets) for guest in alike)


def _keep_least_harmful(mover: Mover, guest: Guest, source: HostState, search: Search) -> float:
    """Narrows the search to where its soft rule suffers least, and says by how much it does."""
    if not has_soft_rule(guest.request):
        return 0
    strain = mover.strain(guest)
    harms = np.maximum(strain - strain[source.row], 0)
    least = float(harms[search.candidates].min())
    search.candidates = search.candidates & (harms == least)
    return least
