"""What all goals share: move until nothing more can be done, and then say what is left."""

import math
from collections.abc import Callable, Iterable

from scheduler_worker.planning.moves.moving import Mover, MoveRequest
from scheduler_worker.planning.moves.plan import Stuck
from scheduler_worker.planning.moves.relocation import FEW_GUESTS
from scheduler_worker.planning.moves.softening import Advance, Distance, soften


def pursue(mover: Mover, advance: Advance, distance: Callable[[], Distance]) -> None:
    advance()
    # A plan that was altered to suit the soft rules leaves room elsewhere, which may be of use.
    while soften(mover, advance, distance):
        count = len(mover.moves)
        advance()
        if len(mover.moves) == count:
            break


def stuck(
    mover: Mover,
    advance: Advance,
    undone: Callable[[], Iterable[MoveRequest]],
    why: Callable[[MoveRequest], str] | None = None,
) -> list[Stuck]:
    """The moves that are undone. A reason names a flag if the plan would get further with it."""
    reasons = {wanted.guest.uuid: (why or mover.why_stuck)(wanted) for wanted in undone()}
    # The flags that might help, each with whether instances may change zone while it is tried.
    flags = {"A higher --max-moves": mover.crosses_zones} if mover.max_moves < math.inf else {}
    if mover.has_zones and not mover.crosses_zones:
        flags["--cross-zones"] = True
    left = set(reasons)
    # The plan's own moves may be in the way of a better one, so a short plan is made anew.
    is_made_anew = left and flags and 0 < len(mover.moves) <= FEW_GUESTS
    made = mover.take_back(0) if is_made_anew else []
    for flag, crosses_zones in flags.items():
        if not left:
            break
        with mover.trial():
            mover.max_moves, mover.crosses_zones = math.inf, crosses_zones
            advance()
            left_even_so = {wanted.guest.uuid for wanted in undone()}
        if len(left_even_so) < len(left):
            for uuid in left - left_even_so:
                reasons[uuid] = f"{reasons[uuid].removesuffix('.')}. {flag} would help."
            left &= left_even_so
    mover.repeat(made)
    return [Stuck(uuid, reason) for uuid, reason in reasons.items()]


def of_the_goal(reasons: Iterable[str]) -> list[Stuck]:
    """For what keeps the goal from being true, and is no one instance."""
    return [Stuck("", reason) for reason in reasons]
