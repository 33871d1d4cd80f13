"""Alters a finished plan where one that is just as good keeps a soft group policy better.

Each move has been given the best target that there was at the time. But an earlier move may have
taken a better one, or another instance could have gone instead.
"""

import functools
from collections.abc import Callable, Iterator

from scheduler_worker.planning.moves.choosing import best_targets
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, groups_of, harm
from scheduler_worker.planning.moves.relocation import roomiest
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import HostState, Mask

# To try a change, all the moves after it are made again. This is the most that are, in all.
EFFORT = 500
# How many nodes, or other moves, are tried for one move.
_WIDTH = 8
# How often a plan is made anew, and the most moves that it may have for that.
_FRESH_STARTS, _SHORT_PLAN = 6, 50

# Makes moves until it finds no more. Each of its steps lowers the goal's distance, so it ends.
Advance = Callable[[], object]
# How far a goal is from being true.
Distance = tuple[float, ...]
# New targets for some moves, by their place in the plan.
_Change = dict[int, HostState]


def soften(mover: Mover, advance: Advance, distance: Callable[[], Distance]) -> bool:
    """Adds neither to the moves nor to the distance. Says whether it altered the plan."""
    return _retarget(mover, distance) | _move_others(mover, advance, distance)


def _move_others(mover: Mover, advance: Advance, distance: Callable[[], Distance]) -> bool:
    """Plans anew a few times, each time with other guests left where they are."""
    if harm(mover.moves) <= 0 or len(mover.moves) > _SHORT_PLAN:
        return False
    to_spare, old_distance, has_altered = [{each} for each in _optional(mover)], distance(), False

    def plan_anew(_: list[Move]) -> None:
        advance()
        _retarget(mover, distance)
        # The goal can do without these. Perhaps it can do without the one that took their place.
        if distance() <= old_distance:
            to_spare[:0] = [mover.spared | {each} for each in _optional(mover)[:1]]

    for _ in range(_FRESH_STARTS):
        if to_spare and harm(mover.moves) > 0:
            mover.spared = to_spare.pop(0)
            has_altered |= _adopt_if_better(mover, 0, distance, plan_anew)
    mover.spared = set()
    return has_altered


def _optional(mover: Mover) -> list[Guest]:
    """Those that move although they might stay, the one that harms its group most first.

    A guest has to leave a node that is being drained, or a zone that it did not ask for.
    """
    found = (
        wanted.guest
        for wanted, source, *_ in sorted(mover.moves, key=lambda move: -move.harm)
        if source and mover.open[source.row] and not wanted.crosses_zones
    )
    return list(dict.fromkeys(found))


def _retarget(mover: Mover, distance: Callable[[], Distance]) -> bool:
    """Gives some moves other targets, beginning with the last, which are the cheapest to alter."""
    effort, has_altered = EFFORT, False
    place = len(mover.moves) - 1
    while place >= 0 and len(mover.moves) - place <= effort:
        for change in _changes(mover, place):
            if (moves_again := len(mover.moves) - min(change)) > effort:
                continue
            effort -= moves_again
            redo = functools.partial(_redo, mover, change)
            if _adopt_if_better(mover, min(change), distance, redo):
                has_altered, place = True, len(mover.moves)
                break
        place -= 1
    return has_altered


def _adopt_if_better(
    mover: Mover, start: int, distance: Callable[[], Distance], redo: Callable[[list[Move]], object]
) -> bool:
    """`redo` is given the moves from `start` on, once they are undone, and makes others."""
    old_distance = distance()
    old = mover.take_back(start)
    with mover.trial() as trial:
        redo(old)
        new = mover.moves[start:]
        is_gentler = len(new) <= len(old) and harm(new) < harm(old)
        trial.is_kept = is_gentler and distance() <= old_distance
    if not trial.is_kept:
        mover.repeat(old)
    return trial.is_kept


def _redo(mover: Mover, change: _Change, moves: list[Move]) -> None:
    """All of them or, if the change makes one impossible, none."""
    with mover.trial() as trial:
        for place, move in enumerate(moves, trial.start):
            target = change.get(place, move.target)
            if not mover.search(move.wanted).candidates[target.row]:
                return
            mover.move(move.wanted, target)
        trial.is_kept = True


def _changes(mover: Mover, place: int) -> Iterator[_Change]:
    """Those that may ease the strain which this move leaves on its guest's group."""
    move = mover.moves[place]
    guest = move.wanted.guest
    if not has_soft_rule(guest.request):
        return
    strain = mover.strain(guest)
    if not strain[move.target.row]:
        return
    is_better = strain < strain[move.target.row]
    search = mover.search(move.wanted)
    # The members that move may all go to one node, where none would gain by going alone.
    members = _affine_moves(mover, guest)
    roomy = best_targets(mover, guest, search, _WIDTH, roomiest, False) if members[1:] else []

    search.candidates = search.candidates & is_better
    yield from ({place: node} for node in best_targets(mover, guest, search, _WIDTH))
    yield from _displacing(mover, place, is_better)
    yield from (dict.fromkeys(members, node) for node in roomy)


def _displacing(mover: Mover, place: int, is_better: Mask) -> Iterator[_Change]:
    """It takes the target of another move, whose guest takes its own, or a third."""
    ours = mover.moves[place]
    rivals = [(at, move) for at, move in enumerate(mover.moves) if is_better[move.target.row]]
    for at, theirs in rivals[-_WIDTH:]:
        others = best_targets(mover, theirs.wanted.guest, mover.search(theirs.wanted), 2)
        for node in dict.fromkeys([ours.target, *others]):
            yield {place: theirs.target, at: node}


def _affine_moves(mover: Mover, guest: Guest) -> list[int]:
    """The places in the plan of the moves of its group, if that wants to be together."""
    group = guest.request.group
    if group is None or group.policy.keeps_apart:
        return []
    return [at for at, move in enumerate(mover.moves) if group.id in groups_of(move.wanted.guest)]
