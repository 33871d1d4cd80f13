"""Finds nodes for many guests: directly if that can be done, and else by moving bystanders."""

from collections.abc import Sequence

import numpy as np

from scheduler_worker.model.report import MEMORY_MB, VCPU
from scheduler_worker.planning.choosing import Preference, best_targets
from scheduler_worker.planning.clearing import clear_way
from scheduler_worker.planning.moving import Errand, Move, Mover, cost
from scheduler_worker.planning.soft_rules import has_soft_rule
from scheduler_worker.plugin import Column, Search

# How many the search for the fewest moves goes up to, for one guest or for a few together.
BYSTANDERS = 3
FEW_GUESTS = 12
# In decisions. A large job shares it out.
EFFORT = 10_000


def roomiest(search: Search) -> Column:
    """How many such guests the scarcest resource of each candidate has room for."""
    room = np.full(len(search.fleet), 1e9)
    for resource in VCPU, MEMORY_MB:
        if amount := search.request.demand.resources.get(resource):
            np.minimum(room, search.fleet.stocks(resource).free / amount, out=room)
    return room[search.candidates]


def tightest(search: Search) -> Column:
    return -roomiest(search)


def hardest_first(mover: Mover, errands: Sequence[Errand]) -> list[Errand]:
    def difficulty(errand: Errand) -> tuple[int, ...]:
        request = errand.guest.request
        is_kept_close = bool(request.group and "anti" not in request.group.policy)
        choices = mover.search(errand, ever=True).candidates.sum()
        return (
            is_kept_close,
            -choices,
            bool(request.group or request.hardware),
            errand.guest.ram,
            request.flavor.vcpus,
        )

    return sorted(errands, key=difficulty, reverse=True)


def move_directly(
    mover: Mover, errand: Errand, prefer: Preference | None, soft_first: bool = True
) -> bool:
    if mover.why_fixed(errand.guest) or mover.moves_left < 1:
        return False
    for target in best_targets(mover, errand.guest, mover.search(errand), 1, prefer, soft_first):
        mover.move(errand, target)
        return True
    return False


def rehouse(
    mover: Mover,
    errands: Sequence[Errand],
    prefer: Preference | None = None,
    bystanders: int = BYSTANDERS,
    effort: int = EFFORT,
) -> list[Errand]:
    """Runs as many of the errands as it can, and returns the others.

    `prefer` is for a caller that asks only whether they fit. It takes the weighers' place.
    """
    able = hardest_first(mover, [each for each in errands if not mover.why_fixed(each.guest)])
    plans = []
    for tactic in _tactics(able, prefer):
        with mover.trial() as trial:
            left = [each for each in able if not move_directly(mover, each, *tactic)]
            trial.is_kept = not left
        if trial.is_kept:  # one move each cannot be bettered
            return _undone(errands, trial.moves)
        plans.append(trial.moves)
    able = [each for each in able if mover.search(each, ever=True).candidates.any()]
    furthest = max(plans, key=len)
    with mover.trial() as trial:
        mover.repeat(furthest)
        _one_by_one(mover, _undone(able, mover.moves[trial.start :]), bystanders, effort)
    plans = [trial.moves]
    if 1 < len(able) <= FEW_GUESTS:
        most = bystanders if _undone(able, trial.moves) else len(trial.moves) - len(able)
        plans.append(clear_way(mover, able, min(most, bystanders), effort) or [])
    moves = min(plans, key=lambda moves: (len(_undone(able, moves)), cost(moves)))
    mover.repeat(moves)
    return _undone(errands, moves)


def _tactics(
    errands: Sequence[Errand], prefer: Preference | None
) -> list[tuple[Preference | None, bool]]:
    """Each packs more tightly than the last. The soft rules give way only if they must."""
    if prefer:
        return [(_then_by_name(prefer), False), (_then_by_name(tightest), False)]
    tactics: list[tuple[Preference | None, bool]] = [(None, True), (tightest, True)]
    if any(has_soft_rule(errand.guest.request) for errand in errands):
        tactics.append((tightest, False))
    return tactics


def _then_by_name(prefer: Preference) -> Preference:
    """It leaves no tie, and so spares the time that the weighers would take."""

    def only_the_best(search: Search) -> Column:
        scores = prefer(search)
        return np.where(scores == scores.max(), -search.fleet.name_rank[search.candidates], -np.inf)

    return only_the_best


def _one_by_one(mover: Mover, errands: list[Errand], bystanders: int, effort: int) -> None:
    """Until nothing more can be done, as one guest's move may let an earlier one go."""
    share = max(effort // max(len(errands), 1), effort // 50)
    while errands:
        start, hopeless = len(mover.moves), set()
        for errand in errands:
            if _undone([errand], mover.moves[start:]) and errand.guest.kind not in hopeless:
                if moves := clear_way(mover, [errand], bystanders, share):
                    mover.repeat(moves)
                elif not errand.guest.request.group:
                    hopeless.add(errand.guest.kind)
        errands = _undone(errands, mover.moves[start:]) if len(mover.moves) > start else []


def _undone(errands: Sequence[Errand], moves: Sequence[Move]) -> list[Errand]:
    rows = {move.errand.guest: move.target.row for move in moves}
    return [
        each
        for each in errands
        if each.guest not in rows or not (each.within is None or each.within[rows[each.guest]])
    ]
