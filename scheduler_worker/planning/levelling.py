"""Consolidate onto few hosts, or balance the load over all of them."""

import numpy as np

from scheduler_worker.columns.table import Rows
from scheduler_worker.fleet.fleet import Fleet
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, PCPU, VCPU
from scheduler_worker.planning.guests import Guest, unlisted
from scheduler_worker.planning.moving import Errand, Move, Mover, cost
from scheduler_worker.planning.plan import Plan, in_waves
from scheduler_worker.planning.rehousing import hardest_first, move_directly, tightest
from scheduler_worker.plugin import Column, HostState, Mask

# A move must leave its target less loaded than its source was, by this share of a host.
LEAST_GAIN = 0.05
_LOAD = VCPU, PCPU, MEMORY_MB
# How often a choice of hosts is put right: first by exchanging some, and then by adding.
_EXCHANGES, _TRIES = 3, 8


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


def balance(mover: Mover) -> Plan:
    """Takes from the fullest host, until no host has a move that gains enough."""
    before = -1
    while before < len(mover.moves):
        before, unsettled = len(mover.moves), mover.open.copy()
        while unsettled.any() and mover.moves_left >= 1:
            row = np.where(unsettled, loads(mover.fleet), -1).argmax()
            unsettled[row] = _relieve(mover, mover.fleet.nodes[row])
    return Plan(in_waves(mover))


def _relieve(mover: Mover, node: HostState) -> bool:
    """Makes the move that brings both hosts nearest to the mean, if there is one."""
    fleet, load = mover.fleet, loads(mover.fleet)
    ours, mean, options = load[node.row], load[mover.open].mean(), []
    if ours - LEAST_GAIN < load[mover.open].min():
        return False
    guests = {each.kind: each for each in mover.guests.on([node]) if not each.why_stuck}
    for guest in guests.values():
        left, after = loads(fleet, guest, -1)[node.row], loads(fleet, guest, 1)
        errand = Errand(guest, f"{node.host} is {ours:.0%} full", after <= ours - LEAST_GAIN)
        if left < ours and (candidates := mover.search(errand).candidates).any():
            row = np.where(candidates, after, np.inf).argmin()
            gain = (
                abs(ours - mean) - abs(left - mean) + abs(load[row] - mean) - abs(after[row] - mean)
            )
            reason = f"{errand.reason}, and {fleet.nodes[row].host} {load[row]:.0%}"
            options.append(((-round(gain, 6), guest.ram), Errand(guest, reason), fleet.nodes[row]))
    if options:
        mover.move(*min(options, key=lambda option: option[0])[1:])
    return bool(options)


def consolidate(mover: Mover) -> Plan:
    """Makes no move that does not help to empty a host."""
    fleet, before = mover.fleet, -1
    while before < len(mover.moves):
        before = len(mover.moves)
        count, size = fleet.figures.num_instances, _sizes(mover)
        fullest, largest = np.lexsort((-size, -count)), np.lexsort((-count, -size))
        orders = [fullest] if (fullest == largest).all() else [fullest, largest]
        plans = [(_in_use(mover).sum(), []), *(_repack(mover, each) for each in orders)]
        mover.repeat(min(plans, key=lambda plan: (plan[0], cost(plan[1])))[1])
        for row in np.argsort(fleet.figures.num_instances, kind="stable"):
            _empty(mover, fleet.nodes[row])
    return Plan(in_waves(mover))


def _sizes(mover: Mover) -> Column:
    """The share of the whole load that each node could hold, by its scarcest resource."""
    stocks = [mover.fleet.stocks(resource) for resource in (VCPU, MEMORY_MB, DISK_GB)]
    shares = [each.limit / max(each.used[mover.open].sum(), 1e-9) for each in stocks]
    return np.array(shares).min(axis=0)  # type: ignore[no-any-return]


def _in_use(mover: Mover) -> Mask:
    return mover.open & (mover.fleet.figures.num_instances > 0)


def _is_anchored(mover: Mover, node: HostState) -> bool:
    return bool(unlisted(node)) or any(each.why_stuck for each in mover.guests.on([node]))


def _errands(mover: Mover, nodes: Mask) -> list[tuple[Errand, HostState]]:
    homes = {
        Errand(guest, f"empties {node.host}"): node
        for node in map(mover.fleet.nodes.__getitem__, np.flatnonzero(nodes))
        for guest in mover.guests.on([node])
    }
    return [(errand, homes[errand]) for errand in hardest_first(mover, list(homes))]


def _empty(mover: Mover, node: HostState) -> None:
    """Onto the other hosts that are in use, if they take all that it runs."""
    if _in_use(mover)[node.row] and not _is_anchored(mover, node):
        with mover.trial() as trial:
            mover.open = _in_use(mover)
            errands = _errands(mover, mover.fleet.mask_of([node]))
            trial.is_kept = all(move_directly(mover, errand, tightest) for errand, _ in errands)


def _repack(mover: Mover, order: Rows) -> tuple[float, list[Move]]:
    """Keeps the first hosts that can hold everything, and empties the rest at one go.

    Returns how many are then in use, and the moves. Leaves the draft as it was.
    """
    in_use = _in_use(mover)
    needed = in_use & mover.fleet.mask_of(n for n in mover.fleet.nodes if _is_anchored(mover, n))
    for turn in range(_TRIES):
        kept = _enough(mover, needed, order)
        leaving = mover.fleet.figures.num_instances[in_use & ~kept].sum()
        if kept.sum() >= in_use.sum() or leaving > mover.moves_left:
            break
        with mover.trial() as trial:
            everywhere, mover.open = mover.open, kept
            for errand, home in _errands(mover, in_use & ~kept):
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
