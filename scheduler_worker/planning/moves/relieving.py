"""The goal that cools hot hosts, going by their measured load."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oslo_utils.strutils import bool_from_string

from scheduler_worker.model import progress
from scheduler_worker.model.load import DIGITS, OPT_OUT_KEY, in_percent
from scheduler_worker.model.text import duration
from scheduler_worker.planning.moves import facts
from scheduler_worker.planning.moves.base import Distance, Goal
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest
from scheduler_worker.planning.moves.plan import Plan, Stuck, in_waves
from scheduler_worker.planning.moves.pursuit import general_problems, pursue
from scheduler_worker.planning.moves.relocation import move_directly
from scheduler_worker.planning.moves.shedding import Burden, to_shed
from scheduler_worker.plugin import Column, HostState, Search
from scheduler_worker.state.fleet.load import shared_cpus

# A move that does not help to end the heat must take at least this share of a host off it.
_MIN_GAIN = 0.02
# The weighers choose among all targets whose load would be within this much of the lowest.
_LOAD_TOLERANCE = 0.01
# For a host that stays hot, the plan says what keeps so many of its busiest instances there.
_GUESTS_EXPLAINED = 3


def relieve(mover: Mover, nodes: Sequence[HostState], are_named: bool = False) -> Plan:
    """Plans to cool those of the nodes that are hot, onto nodes of the scope that stay cool.

    A node that is disabled or down may well be switched off, so it needs no load unless the
    operator has named it.
    """
    expected = (x for x in nodes if are_named or x.report.enabled or x.report.outage == "stale")
    problems, goal = facts.unknown_load(mover, expected), _Relief(mover, nodes)
    mover.spares_reserve = True
    targets = mover.usable & mover.scope & mover.has_known_load
    with mover.with_limits(usable=targets, max_load=goal.settings.target_limit):
        pursue(goal)
        stuck = [Stuck("", goal.why_hot(node), host=node.host) for node in goal.still_hot()]
    mover.moves[:] = map(goal.with_figures, mover.moves)
    return Plan(in_waves(mover), stuck + general_problems(problems))


class _Heat(NamedTuple):
    """A hot node's load before the plan's first move."""

    load: float
    # This is None if the node has been hot for as long as is known.
    seconds: float | None


class _Relief(Goal):
    def __init__(self, mover: Mover, nodes: Sequence[HostState]) -> None:
        super().__init__(mover)
        self.settings, self.now = mover.fleet.settings.load, mover.draft.now
        is_hot = mover.fleet.loads.are_hot(self.settings, self.now)
        hot = (node for node in nodes if is_hot[node.row] and node not in mover.outages)
        self._heat = {node: _Heat(self._load(node), _seconds_hot(node)) for node in hot}

    def still_hot(self) -> list[HostState]:
        """Returns the nodes that the draft has not cooled, the hottest first."""
        hot = (node for node in self._heat if self._load(node) > self.settings.hot)
        return sorted(hot, key=lambda node: (-self._load(node), node.key))

    def distance(self) -> Distance:
        """Returns the sum of the loads above the line. No move takes a target over it."""
        return (round(sum(self._load(x) - self.settings.hot for x in self.still_hot()), DIGITS),)

    def advance(self) -> None:
        # A node that has been cooled may have room for the guest of one that was tried before it.
        before = -1
        while before < len(self.mover.moves):
            before = len(self.mover.moves)
            for node in progress.over(self.still_hot(), "Cooling each hot host"):
                if self.mover.moves_left >= 1 and not self._why_wait(node):
                    self._cool(node)

    def _cool(self, node: HostState) -> None:
        """Moves the best set of guests off the node. One with no target is left out of the next."""
        mover, vcpus, settings = self.mover, node.vcpus_total, self.settings
        # Only the load of a guest is looked at until it is chosen, as reading its request is slow.
        room, burdens = self._most_room(), _burdens(node)
        # Whatever the host's own figure says, it cannot get cooler than the guests that stay.
        busy = max(node.busy.present, sum(each.cpus for each in burdens))
        excess, margin = busy - settings.hot * vcpus, settings.source_margin * vcpus
        burdens = [x for x in burdens if x.cpus <= room and not self._why_left(node, x.uuid)]
        while chosen := to_shed(burdens, excess, margin, _MIN_GAIN * vcpus, mover.moves_left):
            with mover.trial() as trial:
                if not (stuck := next((x for x in chosen if not self._move(node, x)), None)):
                    trial.keep()
                    return
            burdens.remove(stuck)

    def _most_room(self) -> float:
        """Returns the most busy CPUs that any one target could take."""
        loads, usable = self.mover.fleet.loads, self.mover.usable
        rooms = (self.settings.target_limit - loads.expected[usable]) / loads.per_cpu[usable]
        return float(rooms.max(initial=0) + 10**-DIGITS)

    def _move(self, node: HostState, burden: Burden) -> bool:
        mover = self.mover
        guest = mover.guests.get(burden.uuid, node)
        loads = mover.loads_with(guest)

        def coolest(search: Search) -> Column:
            after: Column = loads[search.candidates]
            return -after.clip(min=after.min() + _LOAD_TOLERANCE)

        move_request = MoveRequest(guest, f"uses {burden.cpus:.1f} CPUs")
        return not _has_opted_out(guest) and move_directly(mover, move_request, coolest)

    def with_figures(self, move: Move) -> Move:
        """Completes a move's reason. The loads are known only once the whole plan is."""
        source, target = move.source, move.target
        assert source
        load, seconds = self._heat[source]
        lasted = f", hot for {duration(seconds)}" if seconds else ""
        reason = (
            f"{move.request.reason} of {source.host} (at {_percent(load)}{lasted}); the plan "
            f"leaves that at {_percent(self._load(source))}, and {target.host} at "
            f"{_percent(self.mover.fleet.loads.expected[target.row])}"
        )
        return move._replace(request=move.request._replace(reason=reason))

    def _load(self, node: HostState) -> float:
        return float(self.mover.fleet.loads.present[node.row])

    # Saying why something is left as it is

    def _why_wait(self, node: HostState) -> str:
        """Returns why nothing is to be moved off the hot node yet, or ""."""
        seconds, needed = self._heat[node].seconds, self.settings.hot_for
        if seconds is not None and seconds < needed:
            return (
                f"Its instances stay until it has been hot for {duration(needed)} ([load] hot_for)."
            )
        fleet = self.mover.fleet
        on_two_hosts = (uuid for uuid in node.listed if len(fleet.locate(uuid)) > 1)
        if any(self.mover.guests.get(uuid, node).is_busy for uuid in on_two_hosts):
            return "An instance is moving to or from it. Plan again once that move has ended."
        return ""

    def _why_left(self, node: HostState, uuid: str) -> str:
        """Returns why the guest is not to be moved for the sake of load, or ""."""
        instance = node.listed[uuid]
        if not instance.may_relieve:
            return f"it has {OPT_OUT_KEY}=false"
        noticed_at = node.load.moved_at.get(uuid) if node.load else None
        if moved_at := max(instance.moved_at or 0, noticed_at or 0):
            seconds, cool_down = max(self.now - moved_at, 0), self.settings.cool_down
            if seconds < cool_down:
                return f"it moved {duration(seconds)} ago, and cool_down is {duration(cool_down)}"
        return ""

    def why_hot(self, node: HostState) -> str:
        reasons = [reason] if (reason := self._why_wait(node)) else self._why_none_moves(node)
        load = _percent(self._load(node))
        just_over = "just over " if load == _percent(self.settings.hot) else ""
        return " ".join([f"{node.host} stays hot, at {just_over}{load} CPU.", *reasons])

    def _why_none_moves(self, node: HostState) -> Iterator[str]:
        if not (burdens := _burdens(node)):
            yield "No measurement shows any of its running instances using its shared CPUs."
            return
        if (own := node.busy.present - sum(x.cpus for x in burdens)) > node.busy.present / 2:
            yield f"{own:.1f} of its busy CPUs are not those of any measured instance."
        explained = 0
        for burden in burdens[:_GUESTS_EXPLAINED]:
            guest = self.mover.guests.get(burden.uuid, node)
            if reason := self._why_stays(node, guest):
                subject = f"{guest.name or guest.uuid} ({burden.cpus:.1f} busy CPUs)"
                yield f"{subject} stays: {reason.removesuffix('.')}."
                explained += 1
        if self.mover.moves_left < 1:
            yield "The plan has as many moves as --max-moves allows."
        elif explained < len(burdens):
            others = "Its other instances" if explained else "Its instances"
            yield f"{others} cannot move, or use too little to help."

    def _why_stays(self, node: HostState, guest: Guest) -> str:
        """Returns what keeps the guest on the node, or "" if it could move."""
        if _has_opted_out(guest):
            return f"its flavor has {OPT_OUT_KEY}=false"
        if reason := self._why_left(node, guest.uuid):
            return reason
        mover, move_request = self.mover, MoveRequest(guest, "")
        with mover.with_limits(max_moves=math.inf):
            if _can_move(mover, move_request):
                return ""
            reason = mover.why_stuck(move_request)
            with mover.with_limits(crosses_zones=True):
                is_zone = mover.has_zones and _can_move(mover, move_request)
        return f"{reason.removesuffix('.')}. --cross-zones would help." if is_zone else reason


def _can_move(mover: Mover, move_request: MoveRequest) -> bool:
    with mover.trial():
        return move_directly(mover, move_request, None)


def _burdens(node: HostState) -> list[Burden]:
    """Returns the running instances that keep shared CPUs of the node busy, the busiest first."""
    found = []
    for uuid, instance in node.listed.items():
        cpus = node.load and shared_cpus(node.load, uuid, instance, node.has_pcpu)
        if cpus and instance.mobility.state == "active":
            spec = instance.shape and instance.shape.spec
            found.append(Burden(uuid, cpus, spec.flavor.memory_mb if spec else math.inf))
    return sorted(found, key=lambda each: (-each.cpus, each.ram, each.uuid))


def _seconds_hot(node: HostState) -> float | None:
    """Counts up to the last reading, since silence is no evidence of heat."""
    load = node.load
    return max((load.measured_at or 0) - load.hot_since, 0) if load and load.hot_since else None


def _has_opted_out(guest: Guest) -> bool:
    return not bool_from_string(guest.request.flavor.extra_specs.get(OPT_OUT_KEY), default=True)


def _percent(share: float) -> str:
    return f"{in_percent(share):g}%"
