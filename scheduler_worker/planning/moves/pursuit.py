"""The steps that all goals share: move until nothing more can be done, then say what is left."""

import math
from collections.abc import Iterable

from scheduler_worker.planning.moves.base import Goal
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan, Stuck, in_waves
from scheduler_worker.planning.moves.relocation import FEW_GUESTS
from scheduler_worker.planning.moves.softening import soften


def make_plan(goal: Goal, problems: Iterable[str] = ()) -> Plan:
    """Pursues the goal, and returns its moves in waves, with whatever is stuck.

    `problems` are sentences about the goal as a whole, such as those from `facts.py`. The plan
    lists them as stuck too.
    """
    pursue(goal)
    stuck = stuck_guests(goal) + general_problems(problems)
    return Plan(in_waves(goal.mover), stuck)


def pursue(goal: Goal) -> None:
    """Makes the goal's moves, and alters them wherever that suits soft group policies better."""
    mover = goal.mover
    goal.advance()
    # Altering the plan frees room on other nodes, which may let the goal advance further.
    while soften(goal):
        count = len(mover.moves)
        goal.advance()
        if len(mover.moves) == count:
            break


def stuck_guests(goal: Goal) -> list[Stuck]:
    """Explains each move that is still pending, and names any flag that would let it be made."""
    mover = goal.mover
    pending = {each.guest.uuid: each for each in goal.pending()}
    reasons = {uuid: goal.why_stuck(each) for uuid, each in pending.items()}
    # Each flag that might help is mapped to whether guests may change zone while it is tried.
    flags = {"A higher --max-moves": mover.crosses_zones} if mover.max_moves < math.inf else {}
    if mover.has_zones and not mover.crosses_zones:
        flags["--cross-zones"] = True
    left = set(reasons)
    # The plan's own moves may be in the way of a better plan, so a short plan is undone while the
    # flags are tried.
    starts_afresh = left and flags and 0 < len(mover.moves) <= FEW_GUESTS
    undone = mover.undo_from(0) if starts_afresh else []
    for flag, crosses_zones in flags.items():
        if not left:
            break
        with mover.trial(), mover.with_limits(max_moves=math.inf, crosses_zones=crosses_zones):
            goal.advance()
            left_with_flag = {each.guest.uuid for each in goal.pending()}
        if len(left_with_flag) < len(left):
            for uuid in left - left_with_flag:
                reasons[uuid] = f"{reasons[uuid].removesuffix('.')}. {flag} would help."
            left &= left_with_flag
    mover.replay(undone)
    return [stuck_entry(mover, pending[uuid].guest, reason) for uuid, reason in reasons.items()]


def stuck_entry(mover: Mover, guest: Guest, reason: str) -> Stuck:
    return Stuck(guest.uuid, reason, guest.name, is_temporary=mover.is_worth_waiting_for(guest))


def general_problems(sentences: Iterable[str]) -> list[Stuck]:
    """Returns entries for `Plan.stuck` that concern no single instance."""
    return [Stuck("", sentence) for sentence in sentences]
