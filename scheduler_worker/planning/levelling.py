"""Consolidate onto few hosts, or balance the load over all of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from scheduler_worker.columns.table import Rows
from scheduler_worker.fleet.fleet import Fleet
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, PCPU, VCPU
from scheduler_worker.planning import facts
from scheduler_worker.planning.choosing import best_targets
from scheduler_worker.planning.clearing import clear_way, exceed_the_totals
from scheduler_worker.planning.guests import Guest, unlisted
from scheduler_worker.planning.moving import Errand, Move, Mover, cost
from scheduler_worker.planning.plan import Plan, in_waves
from scheduler_worker.planning.pursuit import of_the_goal, pursue
from scheduler_worker.planning.rehousing import FEW_GUESTS, hardest_first, move_directly, tightest
from scheduler_worker.planning.soft_rules import has_soft_rule
from scheduler_worker.plugin import Column, HostState, Mask, Search

# A move must leave its target less loaded than its source was, by this share of a host.
LEAST_GAIN = 0.05
# The weighers choose among the targets that would end up this near to the least loaded.
_AS_GOOD = 0.01
_LOAD = VCPU, PCPU, MEMORY_MB
# How often a choice of hosts is put right: first by exchanging some, and then by adding.
_EXCHANGES, _TRIES = 3, 8
# In decisions, for each host that a first try could not empty.
_EMPTYING_EFFORT = 100


def loads(fleet: Fleet, guest: Guest | None = None, more: int = 0) -> Column:
    """The used share of each node's fullest resource, with that many more of the guest."""
    load = np.zeros(len(fleet))
    for resource in _LOAD:
        stocks = fleet.stocks(resource)
        used = stocks.used
        if guest:
            amounts = (guest.request.demand.on_node(has).get(resource, 0) for has in (True, False))
            used = used + more * np.where(fleet.stocks(PCPU).limit > 0, *amounts)
        np.maximum(load, used / np.where(stocks.limit > 0, stocks.limit, np.inf), out=load)
    return load


def _unknowns(mover: Mover) -> list[str]:
    """These goals are about the nodes that are up. One that is stale may be."""
    nodes = (n for n in mover.fleet.nodes if mover.open[n.row] or mover.outages.get(n) == "stale")
    return facts.unknown_requests(mover, nodes)


def _is_cut_short(mover: Mover, step: Callable[[Mover], bool]) -> bool:
    """Whether there is a step that only the limit on moves has kept out of the plan."""
    if mover.max_moves == math.inf:
        return False
    with mover.trial():
        mover.max_moves = math.inf
        return step(mover)


def balance(mover: Mover) -> Plan:
    """Takes from the fullest host, until no host has a move that gains enough.

    The distance from the goal is the hosts' loads, the highest first. A move lowers one of them,
    and raises another to less than that was.
    """

    def distance() -> tuple[float, ...]:
        return tuple(np.sort(loads(mover.fleet)[mover.open].round(9))[::-1])

    def advance() -> None:
        _sweep(mover, may_harm=False)
        while _sweep(mover, may_harm=True):
            pass

    left = _unknowns(mover)
    pursue(mover, advance, distance)
    if _is_cut_short(mover, _relieve_any):
        left.append("The load is still uneven. A higher --max-moves would help.")
    return Plan(in_waves(mover), of_the_goal(left))


def _sweep(mover: Mover, may_harm: bool) -> bool:
    """Relieves the fullest host, until each has been found with no move left. Says if any moved."""
    before, unsettled = len(mover.moves), mover.open.copy()
    while unsettled.any() and mover.moves_left >= 1:
        row = np.where(unsettled, loads(mover.fleet), -1).argmax()
        unsettled[row] = _relieve(mover, mover.fleet.nodes[row], may_harm)
    return len(mover.moves) > before


def _relieve_any(mover: Mover) -> bool:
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
        search = mover.search(Errand(guest, "", relief.targets))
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
        mover.move(Errand(best[0], reason), *best_targets(mover, *best))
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


def consolidate(mover: Mover) -> Plan:
    """The distance from the goal is the number of hosts in use. Every move helps to lower it."""

    def advance() -> None:
        while any([_repack_zones(mover), *_empty_each(mover)]):
            pass

    left = _unknowns(mover)
    pursue(mover, advance, lambda: (_in_use(mover).sum(),))
    if _is_cut_short(mover, lambda mover: any(_empty_each(mover)) or _repack_zones(mover)):
        left.append("More hosts can be emptied. A higher --max-moves would help.")
    return Plan(in_waves(mover), of_the_goal(left))


def _repack_zones(mover: Mover) -> bool:
    """Each zone needs hosts enough for its own instances. Says whether any host was emptied."""
    before, everywhere, zones = len(mover.moves), mover.open, mover.fleet.by_zones.codes
    for part in [everywhere] if mover.crosses_zones else (zones == x for x in np.unique(zones)):
        mover.open = everywhere & part
        count, size, soft = mover.fleet.figures.num_instances, _sizes(mover), _soft_members(mover)
        fullest, largest = np.lexsort((-soft, -size, -count)), np.lexsort((-soft, -count, -size))
        in_use = _in_use(mover).sum()
        plans = [(in_use, []), _repack(mover, largest, in_use - 1)]
        if (fullest != largest).any():  # it may take fewer moves, but must not take more hosts
            plans.append(_repack(mover, fullest, min(plans[1][0], in_use - 1)))
        mover.repeat(min(plans, key=lambda plan: (plan[0], cost(plan[1])))[1])
    mover.open = everywhere
    return len(mover.moves) > before


def _soft_members(mover: Mover) -> Column:
    """How many of each node's instances have a soft rule. Of two equal hosts, that one is kept."""
    counts = np.zeros(len(mover.fleet))
    for node in map(mover.fleet.nodes.__getitem__, np.flatnonzero(mover.open)):
        counts[node.row] = sum(has_soft_rule(each.request) for each in mover.guests.on([node]))
    return counts


def _sizes(mover: Mover) -> Column:
    """The share of the whole load that each node could hold, by its scarcest resource."""
    stocks = [mover.fleet.stocks(resource) for resource in (VCPU, MEMORY_MB, DISK_GB)]
    shares = [each.limit / max(each.used[mover.open].sum(), 1e-9) for each in stocks]
    return np.array(shares).min(axis=0)  # type: ignore[no-any-return]


def _in_use(mover: Mover) -> Mask:
    return mover.open & (mover.fleet.figures.num_instances > 0)


def _is_anchored(mover: Mover, node: HostState) -> bool:
    return bool(unlisted(node)) or any(map(mover.why_fixed, mover.guests.on([node])))


def _errands(mover: Mover, nodes: Mask) -> dict[Errand, HostState]:
    """For all that the nodes run, each with the node that it is on."""
    return {
        Errand(guest, f"empties {node.host}"): node
        for node in map(mover.fleet.nodes.__getitem__, np.flatnonzero(nodes))
        for guest in mover.guests.on([node])
    }


def _empty_each(mover: Mover) -> Iterator[bool]:
    """Tries each host, from the one with the fewest instances, and says whether it was emptied."""
    for row in np.lexsort((_soft_members(mover), mover.fleet.figures.num_instances)):
        node = mover.fleet.nodes[row]
        if _in_use(mover)[row] and not _is_anchored(mover, node):
            moves = _way_to_empty(mover, node)
            mover.repeat(moves)
            yield bool(moves)


def _way_to_empty(mover: Mover, node: HostState) -> list[Move]:
    """Onto the other hosts that are in use, if they take all that it runs."""
    errands = list(_errands(mover, itself := mover.fleet.mask_of([node])))
    with mover.trial():
        mover.open = _in_use(mover) & mover.reach(node) & ~itself
        if len(errands) > mover.moves_left or exceed_the_totals(mover, errands):
            return []
        errands = hardest_first(mover, errands)
        with mover.trial() as trial:
            is_empty = all(move_directly(mover, errand, tightest) for errand in errands)
        if is_empty or len(errands) > FEW_GUESTS:
            return trial.moves if is_empty else []
        return clear_way(mover, errands, 0, _EMPTYING_EFFORT) or []


def _repack(mover: Mover, order: Rows, most: float) -> tuple[float, list[Move]]:
    """Keeps the first hosts that can hold everything, and empties the rest at one go.

    Returns how many are then in use, and the moves. It gives up if it would have to keep more
    than `most`. Leaves the draft as it was.
    """
    in_use = _in_use(mover)
    needed = in_use & mover.fleet.mask_of(n for n in mover.fleet.nodes if _is_anchored(mover, n))
    for turn in range(_TRIES):
        kept = _enough(mover, needed, order)
        leaving = mover.fleet.figures.num_instances[in_use & ~kept].sum()
        if kept.sum() > most or leaving > mover.moves_left:
            break
        with mover.trial() as trial:
            everywhere, mover.open = mover.open, kept
            homes = _errands(mover, in_use & ~kept)
            for errand in hardest_first(mover, list(homes)):
                home = homes[errand]
                if not mover.open[home.row] and not move_directly(mover, errand, tightest):
                    # The first host that would help is kept after all, be it the guest's own.
                    so_far, mover.open = mover.open, everywhere
                    helpful = mover.search(errand).candidates | mover.fleet.mask_of([home])
                    node = mover.fleet.nodes[order[helpful[order].argmax()]]
                    mover.open = so_far | mover.fleet.mask_of([node])
                    if node is not home:
                        mover.move(errand, node)
            added, mover.open = mover.open & ~kept, everywhere
            count = _in_use(mover).sum()
        if not any(added[move.source.row] for move in trial.moves if move.source):
            return count, trial.moves
        needed = needed | added if turn < _EXCHANGES else kept | added
    return np.inf, []


def _enough(mover: Mover, needed: Mask, order: Rows) -> Mask:
    """The needed nodes, and as few others as have the capacity for all that is in use."""
    others, size = order[(mover.open & ~needed)[order]], _sizes(mover)
    lack = 1 - 1e-9 - size[needed].sum()
    count = int(np.searchsorted(size[others].cumsum(), lack)) + 1 if lack > 0 else 0
    return needed | np.isin(np.arange(len(needed)), others[:count])
