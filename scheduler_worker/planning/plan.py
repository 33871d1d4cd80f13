"""A mover's moves, one after the other, to a plan whose moves run side by side in waves."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Annotated

import msgspec

from scheduler_worker.filters.load import IoOpsFilter
from scheduler_worker.model.holds import HOLD_HINT, MEMBER_HINT
from scheduler_worker.model.report import MoveKind
from scheduler_worker.model.value import Name, Value
from scheduler_worker.planning.guests import Guest
from scheduler_worker.planning.moving import Errand, Move, Mover
from scheduler_worker.plugin import HostState


class PlannedMove(Value, frozen=True, rename={"source": "from", "target": "to"}):
    instance: Name
    source: Name
    target: Name
    wave: Annotated[int, msgspec.Meta(ge=0)] = 1
    reason: str = ""
    # The kind of move that was checked. A plan that was written by hand may leave it to Nova.
    kind: MoveKind | None = None


class Stuck(Value, frozen=True):
    instance: str
    reason: str


class Plan(Value, frozen=True):
    moves: list[PlannedMove]
    stuck: list[Stuck] = []
    # The hosts to disable before the first move.
    drain: list[Name] = []


def stuck(mover: Mover, errands: Iterable[Errand]) -> list[Stuck]:
    return [Stuck(errand.guest.uuid, mover.why_stuck(errand)) for errand in errands]


def in_waves(mover: Mover) -> list[PlannedMove]:
    """Each move is in the first wave that follows all the earlier moves which bear on it."""
    planned = []
    # By node, instance and group, the first wave in which it may be touched again.
    free_in: dict[object, int] = defaultdict(lambda: 1)
    arrivals: Counter[tuple[HostState, int]] = Counter()
    first = last = 0
    for errand, source, target in _without_detours(mover.moves):
        if source is None:
            continue
        request = errand.guest.request
        ties: list[object] = [errand.guest]
        if request.group and "soft" not in request.group.policy:
            ties.append(request.group.id)
        if request.held:
            ties += (id for places in request.held.places.values() for id in places)
        if request.hardware:  # the cells that a guest gets depend on who came and went before
            ties += source, target
        wave = max(first, *(free_in[each] for each in (*ties, target)))
        # Other hints may tie it to any instance, so it has a wave to itself.
        if request.hints.keys() - {HOLD_HINT, MEMBER_HINT}:
            wave, first = last + 1, last + 2
        while arrivals[target, wave] >= _arrivals_at_once(mover, errand, target):
            wave += 1
        arrivals[target, wave] += 1
        last = max(last, wave)
        for each in (*ties, source):
            free_in[each] = max(free_in[each], wave + 1)
        guest = errand.guest
        planned.append(
            PlannedMove(guest.uuid, source.host, target.host, wave, errand.reason, guest.move_kind)
        )
    return sorted(planned, key=lambda move: move.wave)


def _arrivals_at_once(mover: Mover, errand: Errand, node: HostState) -> float:
    ceilings = [each for each in mover.funnel(errand.guest).steps if isinstance(each, IoOpsFilter)]
    room = (each.capacity(mover.start(errand)).item(node.row) for each in ceilings)
    return max(min(room, default=math.inf), 1)


def _without_detours(moves: list[Move]) -> list[Move]:
    """A guest that is moved twice waits at home, unless another move counts on its leaving."""
    last_arrival = {move.target: place for place, move in enumerate(moves)}
    kept: dict[int, Move] = {}
    place_of: dict[Guest, int] = {}
    for place, move in enumerate(moves):
        guest = move.errand.guest
        is_free = not (guest.request.group or guest.request.hints or guest.request.hardware)
        is_free &= not guest.request.held
        if is_free and guest in place_of:
            errand, home, _ = kept[earlier := place_of[guest]]
            if home is None or last_arrival.get(home, -1) < earlier:
                del kept[earlier]
                move = Move(errand, home, move.target)
        kept[place], place_of[guest] = move, place
    return list(kept.values())
