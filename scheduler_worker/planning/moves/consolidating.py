"""Finds moves that empty some hosts onto the others."""

import contextlib
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from scheduler_worker.model import progress
from scheduler_worker.planning.moves.clearing import clear_way, exceeds_free_room
from scheduler_worker.planning.moves.goals import requests_to_empty
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, cost
from scheduler_worker.planning.moves.relocation import (
    FEW_GUESTS,
    hardest_first,
    move_directly,
    tightest,
)
from scheduler_worker.planning.moves.repacking import (
    SHORT_PACKING,
    Repacker,
    cannot_be_emptied,
    capacity_shares,
    nodes_in_use,
)
from scheduler_worker.planning.moves.restoring import shortfall
from scheduler_worker.plugin import Column, HostState
from scheduler_worker.state.columns.table import Rows

# This is the effort of the search for each node that direct moves could not empty.
_EMPTYING_EFFORT = 100


class _Outcome(NamedTuple):
    """Some moves, and how many nodes are in use after them."""

    nodes_in_use: int
    moves: list[Move]

    @property
    def rank(self) -> tuple[int, tuple[int, float, int]]:
        return self.nodes_in_use, cost(self.moves)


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


def _repack_zones(mover: Mover) -> bool:
    """Repacks each zone by itself, unless guests may change zone. Tells whether any guest moved."""
    before, usable, zones = len(mover.moves), mover.usable, mover.fleet.by_zones.codes
    for part in [usable] if mover.crosses_zones else (zones == x for x in np.unique(zones)):
        with mover.with_limits(usable=usable & part), _unless_unsafe(mover):
            _make_best_packing(mover)
    return len(mover.moves) > before


def _make_best_packing(mover: Mover) -> None:
    """Takes the best of three choices: no moves, keeping the largest nodes, or the fullest."""
    count = mover.fleet.figures.num_instances
    size, soft = capacity_shares(mover), _soft_member_counts(mover)
    fullest, largest = np.lexsort((-soft, -size, -count)), np.lexsort((-soft, -count, -size))
    in_use, repacker = int(nodes_in_use(mover).sum()), Repacker(mover)
    largest_kept, fullest_kept = map(repacker.nodes_to_keep, (largest, fullest))

    def try_packing(order: Rows, max_nodes: int, rival: _Outcome) -> _Outcome:
        """Returns the better of this packing and the rival, and keeps the moves if it is this."""
        with mover.trial() as trial:
            repacker.repack(order, max_nodes)
            outcome = _Outcome(int(nodes_in_use(mover).sum()), trial.moves)
            if outcome.rank >= rival.rank:
                return rival
            trial.keep()
        return outcome

    start = len(mover.moves)
    first = try_packing(largest, in_use - 1, _Outcome(in_use, []))
    # Keeping the fullest nodes may take fewer moves, but it must not take more nodes.
    max_nodes = min(first.nodes_in_use, in_use - 1)
    # A long packing is not worth making again from the same nodes, only to add others in the end.
    is_same = (
        fullest_kept == largest_kept if len(first.moves) > SHORT_PACKING else fullest == largest
    )
    if is_same.all() or fullest_kept.sum() > max_nodes:
        return
    if first.moves:
        mover.undo_from(start)
    if try_packing(fullest, max_nodes, first) is first:
        mover.replay(first.moves)


def _soft_member_counts(mover: Mover) -> Column:
    """Counts each node's guests that have a soft policy.

    Of two nodes that are otherwise equal, the one with more such guests is kept.
    """
    counts = np.zeros(len(mover.fleet))
    for uuid in mover.guests.soft_members:
        for node in mover.fleet.locate(uuid):
            counts[node.row] += 1
    return counts


def _emptiest_first(mover: Mover) -> list[HostState]:
    rows = np.lexsort((_soft_member_counts(mover), mover.fleet.figures.num_instances))
    return [mover.fleet.nodes[row] for row in rows]


def _empty(mover: Mover, node: HostState) -> bool:
    """Moves all of the node's guests or none of them, and tells whether any moved."""
    if not (mover.usable[node.row] and node.num_instances and node.instances):
        return False
    before = len(mover.moves)
    if moves := _way_to_empty(mover, node):
        with _unless_unsafe(mover):
            mover.replay(moves)
    return len(mover.moves) > before


@contextlib.contextmanager
def _unless_unsafe(mover: Mover) -> Iterator[None]:
    """Undoes the block's moves if the reserve for failures needs a node that they empty."""
    before = shortfall(mover)
    with mover.trial() as trial:
        yield
        if not trial.moves or all(map(operator.le, shortfall(mover), before)):
            trial.keep()
        else:
            mover.has_met_reserve = True


def _has_no_target(mover: Mover, guest: Guest) -> bool:
    if mover.why_immovable(guest):
        return True
    return not mover.search(MoveRequest(guest, "")).candidates.any()


def _way_to_empty(mover: Mover, node: HostState) -> list[Move]:
    """Returns moves that take all the node's guests to other nodes in use, or no moves."""
    itself = mover.fleet.mask_of([node])
    with mover.with_limits(usable=nodes_in_use(mover) & mover.reachable_from(node) & ~itself):
        # Once the fleet is packed, one guest is enough to rule out most nodes.
        if _has_no_target(mover, mover.guests.get(min(node.instances), node)):
            return []
        pending = requests_to_empty(mover, [node])
        if cannot_be_emptied(mover, node) or len(pending) > mover.moves_left:
            return []
        largest = max((each.guest for each in pending), key=lambda guest: guest.ram)
        if exceeds_free_room(mover, pending) or (
            not largest.has_ties and _has_no_target(mover, largest)
        ):
            return []
        pending = hardest_first(mover, pending)
        with mover.trial() as trial:
            is_empty = all(move_directly(mover, each, tightest) for each in pending)
        if is_empty or len(pending) > FEW_GUESTS:
            return trial.moves if is_empty else []
        return clear_way(mover, pending, 0, _EMPTYING_EFFORT) or []
