"""A mover's moves, one after the other, to a plan whose moves run side by side in waves."""

import math
from collections import Counter, defaultdict
from typing import Annotated

import msgspec

from scheduler_worker.engine.filters.load import IoOpsFilter
from scheduler_worker.model.holds import HOLD_HINT, MEMBER_HINT
from scheduler_worker.model.report import MoveKind
from scheduler_worker.model.value import Name, Value
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, groups_of, zones_of
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import HostState


class PlannedMove(Value, frozen=True, rename={"source": "from", "target": "to"}):
    instance: Name
    source: Name
    target: Name
    wave: Annotated[int, msgspec.Meta(ge=0)] = 1
    reason: str = ""
    # The kind of move that was checked. A plan that was written by hand may leave it to Nova.
    kind: MoveKind | None = None
    # The availability zone that it enters, if it leaves its own.
    new_zone: str | None = None


class Stuck(Value, frozen=True):
    """Something that keeps the goal from being true once the moves are done."""

    # Empty if no one instance is to blame.
    instance: str
    reason: str


class Plan(Value, frozen=True):
    moves: list[PlannedMove]
    stuck: list[Stuck] = []
    # The hosts to disable before the first move.
    drain: list[Name] = []
    # The nodes that are emptied although others of their host are not, so that it stays enabled.
    drain_nodes: list[Name] = []
    # Nova's UUIDs of the drained hosts' nodes. Another region may have hosts of the same names.
    node_uuids: list[Name] = []


def in_waves(mover: Mover) -> list[PlannedMove]:
    """Each move is in the first wave that follows all the earlier moves which bear on it."""
    planned = []
    # By node, instance and group, the first wave in which it may be touched again.
    free_in: dict[object, int] = defaultdict(lambda: 1)
    arrivals: Counter[tuple[HostState, int]] = Counter()
    first = last = 0
    for wanted, source, target, *_ in _without_detours(mover.moves):
        if source is None:
            continue
        guest, request = wanted.guest, wanted.guest.request
        ties: list[object] = [guest, *groups_of(guest)]
        if request.group and has_soft_rule(request):
            ties.remove(request.group.id)
        if request.hardware:  # the cells that a guest gets depend on who came and went before
            ties += source, target
        wave = max(first, *(free_in[each] for each in (*ties, target)))
        # Other hints may tie it to any instance, so it has a wave to itself.
        if request.hints.keys() - {HOLD_HINT, MEMBER_HINT}:
            wave, first = last + 1, last + 2
        while arrivals[target, wave] >= _arrivals_at_once(mover, wanted, target):
            wave += 1
        arrivals[target, wave] += 1
        last = max(last, wave)
        for each in (*ties, source):
            free_in[each] = max(free_in[each], wave + 1)
        stays_in_zone = zones_of(request, source) <= target.zones
        planned.append(
            PlannedMove(
                guest.uuid,
                source.host,
                target.host,
                wave,
                wanted.reason,
                guest.move_kind,
                new_zone=None if stays_in_zone else min(zones_of(request, target)),
            )
        )
    return sorted(planned, key=lambda move: move.wave)


def _arrivals_at_once(mover: Mover, wanted: MoveRequest, node: HostState) -> float:
    ceilings = [each for each in mover.chain(wanted.guest).steps if isinstance(each, IoOpsFilter)]
    room = (each.capacity(mover.start(wanted)).item(node.row) for each in ceilings)
    return max(min(room, default=math.inf), 1)


def _without_detours(moves: list[Move]) -> list[Move]:
    """A guest that is moved twice waits at home, unless another move counts on its leaving."""
    last_arrival = {move.target: place for place, move in enumerate(moves)}
    kept: dict[int, Move] = {}
    place_of: dict[Guest, int] = {}
    for place, move in enumerate(moves):
        guest = move.wanted.guest
        request = guest.request
        has_hard_rule = request.group and not has_soft_rule(request)
        is_free = not (has_hard_rule or request.hints or request.hardware or request.hold_terms)
        if is_free and guest in place_of:
            wanted, home, *_ = kept[earlier := place_of[guest]]
            if home is None or last_arrival.get(home, -1) < earlier:
                del kept[earlier]
                move = move._replace(wanted=wanted, source=home)
        kept[place], place_of[guest] = move, place
    return list(kept.values())
