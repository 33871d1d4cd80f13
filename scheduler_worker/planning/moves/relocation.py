"""Finds targets for many guests: directly where it can, and otherwise by moving bystanders."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

import numpy as np

from scheduler_worker.model import progress
from scheduler_worker.model.report import MEMORY_MB, VCPU
from scheduler_worker.planning.failover.check import FEW_VETOES
from scheduler_worker.planning.moves.choosing import Preference, best_targets
from scheduler_worker.planning.moves.clearing import clear_way
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, cost
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import Column, Search

# The exhaustive search moves at most this many bystanders.
MAX_BYSTANDERS = 3
# Up to this many guests are few enough to be searched for together.
FEW_GUESTS = 12
# This is the default limit of a search, in decisions. Many guests share it out between them.
EFFORT = 10_000


class _Strategy(NamedTuple):
    """A way to choose among targets. The fields are arguments of `move_directly`."""

    prefer: Preference | None
    soft_first: bool
    reserve_first: bool = False


def roomiest(search: Search) -> Column:
    """Scores each candidate by how many such guests its free vCPUs and RAM would hold."""
    rows = search.candidates.nonzero()[0]
    room = np.full(len(rows), 1e9)
    for resource in VCPU, MEMORY_MB:
        if amount := search.request.demand.resources.get(resource):
            free = search.fleet.resource_usage(resource).free[rows]
            np.minimum(room, free / amount, out=room)
    return room


def tightest(search: Search) -> Column:
    """Scores the candidates for a best fit: the less room one has, the better."""
    return -roomiest(search)


def has_affinity(guest: Guest) -> bool:
    group = guest.request.group
    return group is not None and not group.policy.keeps_apart


class Difficulty(NamedTuple):
    """Sorts guests by how hard they are to move. The hardest has the highest."""

    has_affinity: bool
    # This is the negated count of the nodes that might take the guest if others made room.
    scarcity: int
    has_constraints: bool
    ram: int
    vcpus: int

    @classmethod
    def of(cls, mover: Mover, move_request: MoveRequest, known: dict[Hashable, int]) -> Self:
        """`known` keeps the counts of targets, so that identical guests share one search."""
        guest, request = move_request.guest, move_request.guest.request
        source, is_member = mover.node_of(guest), has_affinity(guest)
        is_unique = is_member or move_request.within is not None or move_request.crosses_zones
        key = guest if is_unique else (guest.placement_key, source and source.zones)
        if key not in known:
            search = mover.search(move_request, if_cleared=True)
            known[key] = int(np.count_nonzero(search.candidates))
        has_constraints = bool(request.group or request.hardware)
        return cls(is_member, -known[key], has_constraints, guest.ram, request.flavor.vcpus)


def hardest_first(mover: Mover, move_requests: Sequence[MoveRequest]) -> list[MoveRequest]:
    """Sorts the moves: members of affinity groups first, then by fewest targets, then by size."""
    known: dict[Hashable, int] = {}
    return sorted(move_requests, key=lambda each: Difficulty.of(mover, each, known), reverse=True)


def move_directly(
    mover: Mover,
    move_request: MoveRequest,
    prefer: Preference | None,
    soft_first: bool = True,
    reserve_first: bool = False,
) -> bool:
    """Moves the guest to the best node that has room for it now. Tells whether it could."""
    guest = move_request.guest
    if mover.why_immovable(guest) or mover.moves_left < 1:
        return False
    search = mover.search(move_request)
    if reserve_first:
        mover.narrow_for_reserve(guest, search)
    for _ in range(FEW_VETOES):
        for target in best_targets(mover, guest, search, 1, prefer, soft_first):
            if mover.move(move_request, target):
                return True
            search.candidates = search.candidates & ~mover.fleet.mask_of([target])
    return False


def move_all_directly(mover: Mover, move_requests: Sequence[MoveRequest]) -> list[Guest]:
    """Moves every guest as `relocate` first tries to, or else none of them.

    Each try ends at the first guest that finds no target. Those guests are returned if all fail.
    """
    in_order, stumbled = hardest_first(mover, move_requests), list[Guest]()
    for strategy in _strategies(mover, in_order, None):
        with mover.trial() as trial:
            left = next((x for x in in_order if not move_directly(mover, x, *strategy)), None)
            if not left:
                trial.keep()
                return []
        stumbled.append(left.guest)
        # No other try could do better for a guest that had no target even before the first move.
        if not (left.guest.has_ties or mover.search(left).candidates.any()):
            break
    return stumbled


def relocate(
    mover: Mover,
    move_requests: Sequence[MoveRequest],
    prefer: Preference | None = None,
    bystanders: int = MAX_BYSTANDERS,
    effort: int = EFFORT,
    needs_all: bool = False,
) -> list[MoveRequest]:
    """Makes as many of the requested moves as it can, and returns the others.

    `prefer` chooses the targets in place of the weighers. That is faster, and suits a caller that
    asks only whether the guests fit. With no `effort`, only direct moves are made. A caller that
    `needs_all` has no use for some of the moves, so the search may end at a guest that is stuck.
    """
    movable = hardest_first(mover, [x for x in move_requests if not mover.why_immovable(x.guest)])
    # First try one move for each guest. If that works, no plan can be shorter.
    partial_plans = []
    for strategy in _strategies(mover, movable, prefer):
        with mover.trial() as trial:
            in_turn = progress.over(movable, "Finding a host for each instance")
            left = [each for each in in_turn if not move_directly(mover, each, *strategy)]
            if not left:
                trial.keep()
                return not_yet_made(move_requests, trial.moves)
        if not any(could_move(mover, each) for each in left):
            # No other try could do better.
            mover.replay(trial.moves)
            return not_yet_made(move_requests, trial.moves)
        partial_plans.append(trial.moves)

    furthest = max(partial_plans, key=len)
    if not effort:
        mover.replay(furthest)
        return not_yet_made(move_requests, furthest)

    # Go on from the try that got furthest, and move bystanders for each guest that it left over.
    movable = [each for each in movable if could_move(mover, each)]
    with mover.trial() as trial:
        mover.replay(furthest)
        _one_by_one(mover, not_yet_made(movable, trial.moves), bystanders, effort, needs_all)
    plans = [trial.moves]

    # For a few guests, a search for all of them together may find a better plan.
    if 1 < len(movable) <= FEW_GUESTS:
        most = bystanders if not_yet_made(movable, trial.moves) else len(trial.moves) - len(movable)
        plans.append(clear_way(mover, movable, min(most, bystanders), effort) or [])
    best = min(plans, key=lambda moves: (len(not_yet_made(movable, moves)), cost(moves)))
    mover.replay(best)
    return not_yet_made(move_requests, best)


def could_move(mover: Mover, move_request: MoveRequest) -> bool:
    """Tells whether some node might take the guest, if other guests made room."""
    return bool(mover.search(move_request, if_cleared=True).candidates.any())


def _strategies(
    mover: Mover, move_requests: Sequence[MoveRequest], prefer: Preference | None
) -> list[_Strategy]:
    """Returns the strategies to try in turn. Each packs more tightly than the one before.

    Unless the caller has a preference of its own, only the later ones put packing before soft
    policies and before keeping hosts cool.
    """
    if prefer:
        return [_Strategy(then_by_name(each), soft_first=False) for each in (prefer, tightest)]
    strategies = [_Strategy(None, soft_first=True), _Strategy(tightest, soft_first=True)]
    if mover.knows_load or any(has_soft_rule(each.guest.request) for each in move_requests):
        strategies.append(_Strategy(tightest, soft_first=False))
    # Where room is short, the fallbacks of the reserve may be the only way.
    if mover.reserve:
        strategies.append(_Strategy(None, soft_first=False, reserve_first=True))
    return strategies


def then_by_name(prefer: Preference) -> Preference:
    """Breaks the preference's ties by name, which saves the time that the weighers would take."""

    def only_the_best(search: Search) -> Column:
        scores = prefer(search)
        return np.where(scores == scores.max(), -search.fleet.name_rank[search.candidates], -np.inf)

    return only_the_best


def _one_by_one(
    mover: Mover, pending: list[MoveRequest], bystanders: int, effort: int, needs_all: bool
) -> None:
    """Clears the way for each guest in turn.

    One guest's move may make room for a guest that failed earlier, so the passes go on until one
    of them makes no move.
    """
    effort_each = max(effort // max(len(pending), 1), effort // 50)
    while pending:
        start, failed_keys = len(mover.moves), set()
        for move_request in progress.over(pending, "Making room by moving other instances"):
            guest = move_request.guest
            is_pending = not_yet_made([move_request], mover.moves[start:])
            if is_pending and guest.placement_key not in failed_keys:
                if moves := clear_way(mover, [move_request], bystanders, effort_each):
                    mover.replay(moves)
                elif needs_all and not guest.has_ties:
                    return
                elif not guest.request.group:
                    failed_keys.add(guest.placement_key)
        pending = not_yet_made(pending, mover.moves[start:]) if len(mover.moves) > start else []


def not_yet_made(move_requests: Sequence[MoveRequest], moves: Sequence[Move]) -> list[MoveRequest]:
    """Returns the requests whose guest has not moved, or has ended up outside its `within`."""
    rows = {move.guest: move.target.row for move in moves}
    return [
        each
        for each in move_requests
        if each.guest not in rows or not (each.within is None or each.within[rows[each.guest]])
    ]
