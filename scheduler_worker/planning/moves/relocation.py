"""Finds nodes for many guests: directly if that can be done, and else by moving bystanders."""

from collections.abc import Sequence

import numpy as np

from scheduler_worker.model.report import MEMORY_MB, VCPU
from scheduler_worker.planning.moves.choosing import Preference, best_targets
from scheduler_worker.planning.moves.clearing import clear_way
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, cost
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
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
            np.minimum(room, search.fleet.resource_usage(resource).free / amount, out=room)
    return room[search.candidates]


def tightest(search: Search) -> Column:
    return -roomiest(search)


def hardest_first(mover: Mover, pending: Sequence[MoveRequest]) -> list[MoveRequest]:
    def difficulty(wanted: MoveRequest) -> tuple[int, ...]:
        request = wanted.guest.request
        is_kept_close = bool(request.group and not request.group.policy.keeps_apart)
        choices = mover.search(wanted, ever=True).candidates.sum()
        return (
            is_kept_close,
            -choices,
            bool(request.group or request.hardware),
            wanted.guest.ram,
            request.flavor.vcpus,
        )

    return sorted(pending, key=difficulty, reverse=True)


def move_directly(
    mover: Mover, wanted: MoveRequest, prefer: Preference | None, soft_first: bool = True
) -> bool:
    if mover.why_fixed(wanted.guest) or mover.moves_left < 1:
        return False
    for target in best_targets(mover, wanted.guest, mover.search(wanted), 1, prefer, soft_first):
        mover.move(wanted, target)
        return True
    return False


def relocate(
    mover: Mover,
    pending: Sequence[MoveRequest],
    prefer: Preference | None = None,
    bystanders: int = BYSTANDERS,
    effort: int = EFFORT,
) -> list[MoveRequest]:
    """Runs as many of the pending as it can, and returns the others.

    `prefer` is for a caller that asks only whether they fit. It takes the weighers' place.
    """
    able = hardest_first(mover, [each for each in pending if not mover.why_fixed(each.guest)])
    plans = []
    for tactic in _tactics(able, prefer):
        with mover.trial() as trial:
            left = [each for each in able if not move_directly(mover, each, *tactic)]
            trial.is_kept = not left
        if trial.is_kept:  # one move each cannot be bettered
            return _undone(pending, trial.moves)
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
    return _undone(pending, moves)


def _tactics(
    pending: Sequence[MoveRequest], prefer: Preference | None
) -> list[tuple[Preference | None, bool]]:
    """Each packs more tightly than the last. The soft rules give way only if they must."""
    if prefer:
        return [(_then_by_name(prefer), False), (_then_by_name(tightest), False)]
    tactics: list[tuple[Preference | None, bool]] = [(None, True), (tightest, True)]
    if any(has_soft_rule(wanted.guest.request) for wanted in pending):
        tactics.append((tightest, False))
    return tactics


def _then_by_name(prefer: Preference) -> Preference:
    """It leaves no tie, and so spares the time that the weighers would take."""

    def only_the_best(search: Search) -> Column:
        scores = prefer(search)
        return np.where(scores == scores.max(), -search.fleet.name_rank[search.candidates], -np.inf)

    return only_the_best


def _one_by_one(mover: Mover, pending: list[MoveRequest], bystanders: int, effort: int) -> None:
    """Until nothing more can be done, as one guest's move may let an earlier one go."""
    share = max(effort // max(len(pending), 1), effort // 50)
    while pending:
        start, hopeless = len(mover.moves), set()
        for wanted in pending:
            if _undone([wanted], mover.moves[start:]) and wanted.guest.kind not in hopeless:
                if moves := clear_way(mover, [wanted], bystanders, share):
                    mover.repeat(moves)
                elif not wanted.guest.request.group:
                    hopeless.add(wanted.guest.kind)
        pending = _undone(pending, mover.moves[start:]) if len(mover.moves) > start else []


def _undone(pending: Sequence[MoveRequest], moves: Sequence[Move]) -> list[MoveRequest]:
    rows = {move.wanted.guest: move.target.row for move in moves}
    return [
        each
        for each in pending
        if each.guest not in rows or not (each.within is None or each.within[rows[each.guest]])
    ]
