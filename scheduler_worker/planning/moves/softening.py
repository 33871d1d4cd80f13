"""Alters a finished plan where an equally good one keeps a soft group policy better.

Each move was given the best target that there was at the time. But an earlier move may have taken
a better one, or another instance could have moved instead.
"""

import functools
from collections.abc import Callable, Iterator

from scheduler_worker.planning.moves.base import Goal
from scheduler_worker.planning.moves.choosing import best_targets
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, groups_of, total_penalty
from scheduler_worker.planning.moves.relocation import roomiest
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import HostState, Mask

# Trying a change means making all the later moves again. At most this many are made again in all.
_MAX_REPLAYED_MOVES = 500
# This many other targets, or other moves to swap with, are tried for one move.
_MAX_ALTERNATIVES = 8
# A plan is made again from the start at most so many times, and only if it has so few moves.
_MAX_RESTARTS, _MAX_MOVES_FOR_RESTART = 6, 50

# A change gives new targets to some moves, which it names by their index in the plan.
_Change = dict[int, HostState]


def soften(goal: Goal) -> bool:
    """Lowers the plan's soft penalty without adding moves or distance. Tells whether it could."""
    return _change_targets(goal) | _change_guests(goal)


def _change_guests(goal: Goal) -> bool:
    """Plans again a few times, each time with other guests left where they are."""
    mover = goal.mover
    if total_penalty(mover.moves) <= 0 or len(mover.moves) > _MAX_MOVES_FOR_RESTART:
        return False
    to_spare = [frozenset([guest]) for guest in _optional_guests(mover)]
    old_distance, has_altered = goal.distance(), False

    def plan_again(_: list[Move]) -> None:
        goal.advance()
        _change_targets(goal)
        # The goal can do without moving the spared guests. The next try also spares a guest that
        # moved in their place.
        if goal.distance() <= old_distance:
            to_spare[:0] = [mover.spared | {guest} for guest in _optional_guests(mover)[:1]]

    for _ in range(_MAX_RESTARTS):
        if to_spare and total_penalty(mover.moves) > 0:
            with mover.with_limits(spared=to_spare.pop(0)):
                has_altered |= _adopt_if_better(goal, 0, plan_again)
    return has_altered


def _optional_guests(mover: Mover) -> list[Guest]:
    """Returns the guests that move although they could stay, the highest penalty first.

    A guest cannot stay on a node that is being drained, or outside the zone that it asked for.
    """
    found = (
        move.guest
        for move in sorted(mover.moves, key=lambda move: -move.penalty)
        if move.source and mover.usable[move.source.row] and not move.request.crosses_zones
    )
    return list(dict.fromkeys(found))


def _change_targets(goal: Goal) -> bool:
    """Gives some moves other targets. It begins with the last, which are the cheapest to alter."""
    mover, budget, has_altered = goal.mover, _MAX_REPLAYED_MOVES, False
    index = len(mover.moves) - 1
    while index >= 0 and len(mover.moves) - index <= budget:
        for change in _changes(mover, index):
            if (replayed := len(mover.moves) - min(change)) > budget:
                continue
            budget -= replayed
            redo = functools.partial(_replay_with_change, mover, change)
            if _adopt_if_better(goal, min(change), redo):
                has_altered, index = True, len(mover.moves)
                break
        index -= 1
    return has_altered


def _adopt_if_better(goal: Goal, start: int, redo: Callable[[list[Move]], None]) -> bool:
    """Replaces the moves from index `start` on if `redo` makes better ones, and tells if it did.

    `redo` is called once the old moves have been undone, and is given them.
    """
    mover, old_distance = goal.mover, goal.distance()
    old = mover.undo_from(start)
    with mover.trial() as trial:
        redo(old)
        new = trial.moves
        is_better = len(new) <= len(old) and total_penalty(new) < total_penalty(old)
        if is_better and goal.distance() <= old_distance:
            trial.keep()
            return True
    mover.replay(old)
    return False


def _replay_with_change(mover: Mover, change: _Change, moves: list[Move]) -> None:
    """Makes all the moves again or, if the change makes one of them impossible, none."""
    with mover.trial() as trial:
        for index, move in enumerate(moves, trial.start):
            target = change.get(index, move.target)
            is_candidate = mover.search(move.request).candidates[target.row]
            if not (is_candidate and mover.move(move.request, target)):
                return
        trial.keep()


def _changes(mover: Mover, index: int) -> Iterator[_Change]:
    """Yields the changes that may lower the soft penalty of the guest that this move moves."""
    move = mover.moves[index]
    guest = move.guest
    if not has_soft_rule(guest.request):
        return
    penalties = mover.soft_penalties(guest)
    if not penalties[move.target.row]:
        return
    is_better = penalties < penalties[move.target.row]
    search = mover.search(move.request)
    # The members of a soft-affinity group may gain by all going to one node, where none of them
    # would gain by going alone.
    members, shared_targets = _soft_affinity_moves(mover, guest), []
    if len(members) > 1:
        shared_targets = best_targets(
            mover, guest, search, _MAX_ALTERNATIVES, roomiest, soft_first=False
        )

    search.candidates = search.candidates & is_better
    yield from ({index: node} for node in best_targets(mover, guest, search, _MAX_ALTERNATIVES))
    yield from _swaps(mover, index, is_better)
    yield from (dict.fromkeys(members, node) for node in shared_targets)


def _swaps(mover: Mover, index: int, is_better: Mask) -> Iterator[_Change]:
    """Yields changes that give this move the target of another.

    The other move gets this one's old target in exchange, or else a third node.
    """
    ours = mover.moves[index]
    rivals = [(at, move) for at, move in enumerate(mover.moves) if is_better[move.target.row]]
    for at, theirs in rivals[-_MAX_ALTERNATIVES:]:
        others = best_targets(mover, theirs.guest, mover.search(theirs.request), 2)
        for node in dict.fromkeys([ours.target, *others]):
            yield {index: theirs.target, at: node}


def _soft_affinity_moves(mover: Mover, guest: Guest) -> list[int]:
    """Returns the indexes of the moves of the guest's group, if that group wants to be together."""
    group = guest.request.group
    if group is None or group.policy.keeps_apart:
        return []
    return [at for at, move in enumerate(mover.moves) if group.id in groups_of(move.guest)]
