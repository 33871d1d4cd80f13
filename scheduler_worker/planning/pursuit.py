"""What all goals share: move until nothing more can be done, and then say what is left."""

import math
from collections.abc import Callable, Iterable

from scheduler_worker.planning.moving import Errand, Mover
from scheduler_worker.planning.plan import Stuck
from scheduler_worker.planning.softening import Advance, Distance, soften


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
    undone: Callable[[], Iterable[Errand]],
    why: Callable[[Errand], str] | None = None,
) -> list[Stuck]:
    """The errands that are undone. A reason names a flag if the plan would get further with it."""
    reasons = {errand.guest.uuid: (why or mover.why_stuck)(errand) for errand in undone()}
    left = set(reasons)

    def advise(flag: str) -> None:
        advance()
        for uuid in left - {errand.guest.uuid for errand in undone()}:
            reasons[uuid] = f"{reasons[uuid].removesuffix('.')}. {flag} would help."
            left.remove(uuid)

    with mover.trial():
        if left and mover.max_moves < math.inf:
            mover.max_moves = math.inf
            advise("A higher --max-moves")
        if left and mover.has_zones and not mover.crosses_zones:
            mover.crosses_zones = True
            advise("--cross-zones")
    return [Stuck(uuid, reason) for uuid, reason in reasons.items()]


def of_the_goal(reasons: Iterable[str]) -> list[Stuck]:
    """For what keeps the goal from being true, and is no one instance."""
    return [Stuck("", reason) for reason in reasons]
