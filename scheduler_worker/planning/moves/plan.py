"""The format of a plan, and the grouping of a mover's moves into waves that can run at once."""

import math
from collections import Counter, defaultdict
from typing import Annotated

import msgspec

from scheduler_worker.engine.filters.load import IoOpsFilter
from scheduler_worker.engine.filters.pools import pool_rooms
from scheduler_worker.model.holds import HOLD_HINT, MEMBER_HINT
from scheduler_worker.model.report import MoveKind
from scheduler_worker.model.value import Count, Name, Value
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, groups_of, zones_of
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import HostState, Request


class PlannedMove(Value, frozen=True, rename={"source": "from", "target": "to"}):
    instance: Name
    source: Name
    target: Name
    wave: Annotated[int, msgspec.Meta(ge=0)] = 1
    reason: str = ""
    # The planner checked this kind of move. A plan that was written by hand may leave it out.
    kind: MoveKind | None = None
    # This is set only if the instance leaves its availability zone, and names the one it enters.
    new_zone: str | None = None
    # These describe the instance to the operator, as far as its host has reported them.
    name: str | None = None
    project: str | None = None
    memory_mb: Count | None = None


class Stuck(Value, frozen=True, omit_defaults=True):
    """Something that keeps the goal from being true once the moves are done."""

    # This is empty if the reason concerns no single instance.
    instance: str
    reason: str
    name: str | None = None
    # In a roll or an evacuation, this host cannot be emptied for the reason.
    host: str | None = None
    # The reason will end by itself, as a build or a snapshot does.
    is_temporary: bool = False


class Plan(Value, frozen=True):
    moves: list[PlannedMove]
    stuck: list[Stuck] = []
    # These hosts are to be disabled before the first move.
    drain: list[Name] = []
    # These nodes are emptied, but their host has other nodes and so stays enabled.
    drain_nodes: list[Name] = []
    # These hosts are dead, and their instances are to be built again elsewhere.
    evacuate: list[Name] = []
    # These are Nova's UUIDs of the nodes of `hosts_to_empty`. They show whether a plan is applied
    # to the right cloud, as another region may have hosts of the same names.
    node_uuids: list[Name] = []

    @property
    def hosts_to_empty(self) -> list[str]:
        return [*self.drain, *self.evacuate]


def in_waves(mover: Mover) -> list[PlannedMove]:
    """Puts each move in the first wave that follows all the earlier moves that it depends on."""
    planned = []
    # For each node, guest and group, this is the first wave in which a move may involve it again.
    next_wave: dict[object, int] = defaultdict(lambda: 1)
    arrivals: Counter[tuple[HostState, int]] = Counter()
    pools = _PoolsInWaves(mover)
    first = last = 0
    for move_request, source, target, *_ in _without_detours(mover.moves):
        if source is None:
            continue
        guest, request = move_request.guest, move_request.guest.request
        ties: list[object] = [guest, *groups_of(guest)]
        if request.group and has_soft_rule(request):
            ties.remove(request.group.id)
        # The NUMA cells that a guest gets depend on which guests came and went before it.
        if request.hardware:
            ties += source, target
        wave = max(first, *(next_wave[each] for each in (*ties, target)))
        # Other hints may tie the guest to any instance, so its move has a wave to itself.
        if request.hints.keys() - {HOLD_HINT, MEMBER_HINT}:
            wave, first = last + 1, last + 2
        at_once = _arrivals_at_once(mover, move_request, target)
        while arrivals[target, wave] >= at_once or not pools.take(request, target, wave):
            wave += 1
        arrivals[target, wave] += 1
        last = max(last, wave)
        for each in (*ties, source):
            next_wave[each] = max(next_wave[each], wave + 1)
        stays_in_zone = zones_of(request, source) <= target.zones
        planned.append(
            PlannedMove(
                guest.uuid,
                source.host,
                target.host,
                wave,
                move_request.reason,
                guest.move_kind,
                new_zone=None if stays_in_zone else min(zones_of(request, target)),
                name=guest.name,
                project=guest.project,
                memory_mb=guest.ram,
            )
        )
    return sorted(planned, key=lambda move: move.wave)


class _PoolsInWaves:
    """Until a migration ends, Placement counts its disk twice, even within one shared pool."""

    def __init__(self, mover: Mover) -> None:
        self._fleet = mover.fleet
        self._taken: Counter[tuple[str, tuple[str, ...], int]] = Counter()

    def take(self, request: Request, target: HostState, wave: int) -> bool:
        """Adds a move to the wave, unless the target's pools lack room for it beside the others."""
        wanted = {}
        for resource, room in pool_rooms(self._fleet, request).items():
            if pools := room.pools_of(target):
                key, amount = (resource, pools, wave), request.demand.resources[resource]
                # The planner has checked each move alone, so a wave's first always fits.
                if self._taken[key] and self._taken[key] + amount > sum(
                    map(room.free.__getitem__, pools)
                ):
                    return False
                wanted[key] = amount
        self._taken.update(wanted)
        return True


def _arrivals_at_once(mover: Mover, move_request: MoveRequest, node: HostState) -> float:
    """Returns how many guests may move to the node in one wave, by its limit on I/O operations."""
    io_limits = [
        each for each in mover.chain(move_request.guest).steps if isinstance(each, IoOpsFilter)
    ]
    room = (each.capacity(mover.new_search(move_request)).item(node.row) for each in io_limits)
    return max(min(room, default=math.inf), 1)


def _without_detours(moves: list[Move]) -> list[Move]:
    """Merges two moves of one guest into one, made at the time of the second.

    The guest then stays longer on its source. So the moves are not merged if a later move needs
    that node, or if the guest's position matters to a hard policy, a hint, a hold or NUMA cells.
    """
    last_arrival = {move.target: index for index, move in enumerate(moves)}
    kept: dict[int, Move] = {}
    index_of: dict[Guest, int] = {}
    for index, move in enumerate(moves):
        guest = move.guest
        request = guest.request
        has_hard_rule = request.group and not has_soft_rule(request)
        can_merge = not (has_hard_rule or request.hints or request.hardware or request.hold_terms)
        if can_merge and guest in index_of:
            move_request, source, *_ = kept[earlier := index_of[guest]]
            if source is None or last_arrival.get(source, -1) < earlier:
                del kept[earlier]
                move = move._replace(request=move_request, source=source)
        kept[index], index_of[guest] = move, index
    return list(kept.values())
