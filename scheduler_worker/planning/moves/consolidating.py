"""Finds moves that empty some hosts onto the others."""

import operator
from typing import NamedTuple

import numpy as np

from scheduler_worker.model import progress
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, VCPU
from scheduler_worker.planning.moves.clearing import clear_way, exceeds_free_room
from scheduler_worker.planning.moves.guests import unlisted
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, cost
from scheduler_worker.planning.moves.relocation import (
    FEW_GUESTS,
    hardest_first,
    move_directly,
    tightest,
)
from scheduler_worker.planning.moves.restoring import shortfall
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import Column, HostState, Mask
from scheduler_worker.state.columns.table import Rows

# `_repack` chooses the nodes to keep at most `_TRIES` times. After each of the first `_EXCHANGES`
# failures it exchanges some of them for others, and after later ones it only adds nodes.
_EXCHANGES, _TRIES = 3, 8
# This is the effort of the search for each node that direct moves could not empty.
_EMPTYING_EFFORT = 100


class _Packing(NamedTuple):
    """Some moves, and how many nodes are in use after them."""

    nodes_in_use: float
    moves: list[Move]


def pack(mover: Mover) -> None:
    """Empties nodes until it finds no more that can be emptied."""
    before = -1
    while before < len(mover.moves):
        before = len(mover.moves)
        _repack_zones(mover)
        for node in progress.over(_emptiest_first(mover), "Trying to empty each host"):
            _empty(mover, node)


def empty_any(mover: Mover) -> bool:
    """Empties at least one node if it can, and tells whether it did."""
    return any(_empty(mover, node) for node in _emptiest_first(mover)) or _repack_zones(mover)


def nodes_in_use(mover: Mover) -> Mask:
    return mover.usable & (mover.fleet.figures.num_instances > 0)


def _repack_zones(mover: Mover) -> bool:
    """Repacks each zone by itself, unless guests may change zone. Tells whether any guest moved."""
    before, usable, zones = len(mover.moves), mover.usable, mover.fleet.by_zones.codes
    for part in [usable] if mover.crosses_zones else (zones == x for x in np.unique(zones)):
        with mover.with_limits(usable=usable & part):
            _replay_if_safe(mover, _best_packing(mover).moves)
    return len(mover.moves) > before


def _best_packing(mover: Mover) -> _Packing:
    """Returns the best of three choices: no moves, keeping the largest nodes, or the fullest."""
    count = mover.fleet.figures.num_instances
    size, soft = _capacity_shares(mover), _soft_member_counts(mover)
    fullest, largest = np.lexsort((-soft, -size, -count)), np.lexsort((-soft, -count, -size))
    in_use = nodes_in_use(mover).sum()
    onto_largest = _repack(mover, largest, in_use - 1)
    packings = [_Packing(in_use, []), onto_largest]
    if (fullest != largest).any():
        # Keeping the fullest nodes may take fewer moves, but it must not take more nodes.
        packings.append(_repack(mover, fullest, min(onto_largest.nodes_in_use, in_use - 1)))
    return min(packings, key=lambda each: (each.nodes_in_use, cost(each.moves)))


def _soft_member_counts(mover: Mover) -> Column:
    """Counts each node's guests that have a soft policy.

    Of two nodes that are otherwise equal, the one with more such guests is kept.
    """
    counts = np.zeros(len(mover.fleet))
    for node in _nodes(mover, mover.usable):
        counts[node.row] = sum(has_soft_rule(each.request) for each in mover.guests.on([node]))
    return counts


def _capacity_shares(mover: Mover) -> Column:
    """Returns the share of the whole load that each node could hold, by its scarcest resource."""
    usages = [mover.fleet.resource_usage(resource) for resource in (VCPU, MEMORY_MB, DISK_GB)]
    shares = [each.limit / max(each.used[mover.usable].sum(), 1e-9) for each in usages]
    return np.array(shares).min(axis=0)  # type: ignore[no-any-return]


def _nodes(mover: Mover, mask: Mask) -> list[HostState]:
    return [mover.fleet.nodes[row] for row in np.flatnonzero(mask)]


def _cannot_be_emptied(mover: Mover, node: HostState) -> bool:
    return bool(unlisted(node)) or any(map(mover.why_immovable, mover.guests.on([node])))


def _move_requests(mover: Mover, nodes: Mask) -> dict[MoveRequest, HostState]:
    """Returns a request for each guest of the nodes, mapped to the node that the guest is on."""
    return {
        MoveRequest(guest, f"empties {node.host}"): node
        for node in _nodes(mover, nodes)
        for guest in mover.guests.on([node])
    }


def _emptiest_first(mover: Mover) -> list[HostState]:
    rows = np.lexsort((_soft_member_counts(mover), mover.fleet.figures.num_instances))
    return [mover.fleet.nodes[row] for row in rows]


def _empty(mover: Mover, node: HostState) -> bool:
    """Moves all of the node's guests or none of them, and tells whether any moved."""
    if not nodes_in_use(mover)[node.row] or _cannot_be_emptied(mover, node):
        return False
    return _replay_if_safe(mover, _way_to_empty(mover, node))


def _replay_if_safe(mover: Mover, moves: list[Move]) -> bool:
    """Makes the moves, unless the reserve for failures needs a node that they empty."""
    if not moves:
        return False
    before = shortfall(mover)
    with mover.trial() as trial:
        mover.replay(moves)
        if is_safe := all(map(operator.le, shortfall(mover), before)):
            trial.keep()
    mover.has_met_reserve |= not is_safe
    return is_safe


def _way_to_empty(mover: Mover, node: HostState) -> list[Move]:
    """Returns moves that take all the node's guests to other nodes in use, or no moves."""
    itself = mover.fleet.mask_of([node])
    pending = list(_move_requests(mover, itself))
    with mover.with_limits(usable=nodes_in_use(mover) & mover.reachable_from(node) & ~itself):
        if len(pending) > mover.moves_left or not mover.search(pending[0]).candidates.any():
            return []
        if exceeds_free_room(mover, pending):
            return []
        pending = hardest_first(mover, pending)
        with mover.trial() as trial:
            is_empty = all(move_directly(mover, each, tightest) for each in pending)
        if is_empty or len(pending) > FEW_GUESTS:
            return trial.moves if is_empty else []
        return clear_way(mover, pending, 0, _EMPTYING_EFFORT) or []


def _repack(mover: Mover, order: Rows, max_nodes: float) -> _Packing:
    """Keeps the first nodes in `order` that can hold everything, and empties all the others.

    It gives up, with an infinite count of nodes, if it would start by keeping more than
    `max_nodes`. The draft is left as it was.
    """
    in_use = nodes_in_use(mover)
    needed = mover.fleet.mask_of(n for n in _nodes(mover, in_use) if _cannot_be_emptied(mover, n))
    for turn in range(_TRIES):
        kept = _nodes_to_keep(mover, needed, order)
        leaving = mover.fleet.figures.num_instances[in_use & ~kept].sum()
        if kept.sum() > max_nodes or leaving > mover.moves_left:
            break
        with mover.trial() as trial:
            added = _move_onto(mover, kept, order) & ~kept
            count = nodes_in_use(mover).sum()
        # If guests left a node that was then kept after all, their moves were wasted.
        if not any(added[move.source.row] for move in trial.moves if move.source):
            return _Packing(count, trial.moves)
        needed = needed | added if turn < _EXCHANGES else kept | added
    return _Packing(np.inf, [])


def _move_onto(mover: Mover, kept: Mask, order: Rows) -> Mask:
    """Moves the guests of all other nodes onto the kept ones, and returns the nodes then kept.

    If a guest fits on none, the first node in `order` that would take it is kept too. That may be
    the node that the guest is on.
    """
    fleet, sources = mover.fleet, _move_requests(mover, nodes_in_use(mover) & ~kept)
    with mover.with_limits(usable=kept):
        pending = hardest_first(mover, list(sources))
    for move_request in pending:
        source = sources[move_request]
        with mover.with_limits(usable=kept):
            if kept[source.row] or move_directly(mover, move_request, tightest):
                continue
        helpful = mover.search(move_request).candidates | fleet.mask_of([source])
        node = fleet.nodes[order[helpful[order].argmax()]]
        kept = kept | fleet.mask_of([node])
        if node is not source and not mover.move(move_request, node):
            kept = kept | fleet.mask_of([source])
    return kept


def _nodes_to_keep(mover: Mover, needed: Mask, order: Rows) -> Mask:
    """Returns the needed nodes, and as many of the first in `order` as the whole load requires."""
    others, size = order[(mover.usable & ~needed)[order]], _capacity_shares(mover)
    lack = 1 - 1e-9 - size[needed].sum()
    count = int(np.searchsorted(size[others].cumsum(), lack)) + 1 if lack > 0 else 0
    return needed | np.isin(np.arange(len(needed)), others[:count])
