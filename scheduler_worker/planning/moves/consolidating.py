"""Moves that empty hosts onto others."""

import numpy as np

from scheduler_worker.model.report import DISK_GB, MEMORY_MB, VCPU
from scheduler_worker.planning.moves.clearing import clear_way, exceed_the_totals
from scheduler_worker.planning.moves.guests import unlisted
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, cost
from scheduler_worker.planning.moves.relocation import (
    FEW_GUESTS,
    hardest_first,
    move_directly,
    tightest,
)
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import Column, HostState, Mask
from scheduler_worker.state.columns.table import Rows

# How often a choice of hosts is put right: first by exchanging some, and then by adding.
_EXCHANGES, _TRIES = 3, 8
# In decisions, for each host that a first try could not empty.
_EMPTYING_EFFORT = 100


def pack(mover: Mover) -> None:
    """Until no host is found that can be emptied."""
    before = -1
    while before < len(mover.moves):
        before = len(mover.moves)
        _repack_zones(mover)
        for node in _fewest_first(mover):
            _empty(mover, node)


def empty_any(mover: Mover) -> bool:
    return any(_empty(mover, node) for node in _fewest_first(mover)) or _repack_zones(mover)


def _repack_zones(mover: Mover) -> bool:
    """Each zone needs hosts enough for its own instances. Says whether any host was emptied."""
    before, everywhere, zones = len(mover.moves), mover.open, mover.fleet.by_zones.codes
    for part in [everywhere] if mover.crosses_zones else (zones == x for x in np.unique(zones)):
        mover.open = everywhere & part
        count, size, soft = mover.fleet.figures.num_instances, _sizes(mover), _soft_members(mover)
        fullest, largest = np.lexsort((-soft, -size, -count)), np.lexsort((-soft, -count, -size))
        in_use = nodes_in_use(mover).sum()
        plans = [(in_use, []), _repack(mover, largest, in_use - 1)]
        if (fullest != largest).any():  # it may take fewer moves, but must not take more hosts
            plans.append(_repack(mover, fullest, min(plans[1][0], in_use - 1)))
        mover.repeat(min(plans, key=lambda plan: (plan[0], cost(plan[1])))[1])
    mover.open = everywhere
    return len(mover.moves) > before


def _soft_members(mover: Mover) -> Column:
    """How many of each node's instances have a soft rule. Of two equal hosts, that one is kept."""
    counts = np.zeros(len(mover.fleet))
    for node in _nodes(mover, mover.open):
        counts[node.row] = sum(has_soft_rule(each.request) for each in mover.guests.on([node]))
    return counts


def _sizes(mover: Mover) -> Column:
    """The share of the whole load that each node could hold, by its scarcest resource."""
    resource_usage = [
        mover.fleet.resource_usage(resource) for resource in (VCPU, MEMORY_MB, DISK_GB)
    ]
    shares = [each.limit / max(each.used[mover.open].sum(), 1e-9) for each in resource_usage]
    return np.array(shares).min(axis=0)  # type: ignore[no-any-return]


def _nodes(mover: Mover, mask: Mask) -> list[HostState]:
    return [mover.fleet.nodes[row] for row in np.flatnonzero(mask)]


def nodes_in_use(mover: Mover) -> Mask:
    return mover.open & (mover.fleet.figures.num_instances > 0)


def _is_anchored(mover: Mover, node: HostState) -> bool:
    return bool(unlisted(node)) or any(map(mover.why_fixed, mover.guests.on([node])))


def _move_requests(mover: Mover, nodes: Mask) -> dict[MoveRequest, HostState]:
    """For all that the nodes run, each with the node that it is on."""
    return {
        MoveRequest(guest, f"empties {node.host}"): node
        for node in _nodes(mover, nodes)
        for guest in mover.guests.on([node])
    }


def _fewest_first(mover: Mover) -> list[HostState]:
    rows = np.lexsort((_soft_members(mover), mover.fleet.figures.num_instances))
    return [mover.fleet.nodes[row] for row in rows]


def _empty(mover: Mover, node: HostState) -> bool:
    """Says whether it could."""
    is_able = nodes_in_use(mover)[node.row] and not _is_anchored(mover, node)
    moves = _way_to_empty(mover, node) if is_able else []
    mover.repeat(moves)
    return bool(moves)


def _way_to_empty(mover: Mover, node: HostState) -> list[Move]:
    """Onto the other hosts that are in use, if they take all that it runs."""
    pending = list(_move_requests(mover, itself := mover.fleet.mask_of([node])))
    with mover.trial():
        mover.open = nodes_in_use(mover) & mover.reach(node) & ~itself
        if len(pending) > mover.moves_left or not mover.search(pending[0]).candidates.any():
            return []
        if exceed_the_totals(mover, pending):
            return []
        pending = hardest_first(mover, pending)
        with mover.trial() as trial:
            is_empty = all(move_directly(mover, wanted, tightest) for wanted in pending)
        if is_empty or len(pending) > FEW_GUESTS:
            return trial.moves if is_empty else []
        return clear_way(mover, pending, 0, _EMPTYING_EFFORT) or []


def _repack(mover: Mover, order: Rows, most: float) -> tuple[float, list[Move]]:
    """Keeps the first hosts that can hold everything, and empties the rest at one go.

    Returns how many are then in use, and the moves. It gives up if it would have to keep more
    than `most`. Leaves the draft as it was.
    """
    in_use = nodes_in_use(mover)
    needed = mover.fleet.mask_of(n for n in _nodes(mover, in_use) if _is_anchored(mover, n))
    for turn in range(_TRIES):
        kept = _enough(mover, needed, order)
        leaving = mover.fleet.figures.num_instances[in_use & ~kept].sum()
        if kept.sum() > most or leaving > mover.moves_left:
            break
        with mover.trial() as trial:
            everywhere, mover.open = mover.open, kept
            homes = _move_requests(mover, in_use & ~kept)
            for wanted in hardest_first(mover, list(homes)):
                home = homes[wanted]
                if not mover.open[home.row] and not move_directly(mover, wanted, tightest):
                    # The first host that would help is kept after all, be it the guest's own.
                    so_far, mover.open = mover.open, everywhere
                    helpful = mover.search(wanted).candidates | mover.fleet.mask_of([home])
                    node = mover.fleet.nodes[order[helpful[order].argmax()]]
                    mover.open = so_far | mover.fleet.mask_of([node])
                    if node is not home:
                        mover.move(wanted, node)
            added, mover.open = mover.open & ~kept, everywhere
            count = nodes_in_use(mover).sum()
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
