"""The goal that builds the instances of dead hosts again on other hosts."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from scheduler_worker.planning.moves import facts
from scheduler_worker.planning.moves.goals import MoveAll, guests_to_move, node_uuids_of
from scheduler_worker.planning.moves.moving import Mover, MoveRequest
from scheduler_worker.planning.moves.plan import Plan, Stuck
from scheduler_worker.planning.moves.pursuit import make_plan
from scheduler_worker.planning.moves.relocation import relocate
from scheduler_worker.plugin import HostState


def evacuate(
    mover: Mover, nodes: Sequence[HostState], first: Sequence[str] = (), is_fenced: bool = False
) -> Plan:
    """Plans to evacuate the nodes. The instances of the projects in `first` go first, in order.

    With `is_fenced` the operator knows that the hosts are off, so one that is silent is dead too.
    """
    dead_states = ("down", "stale") if is_fenced else ("down",)
    dead = [node for node in nodes if mover.outages.get(node) in dead_states]
    move_requests = [
        MoveRequest(mover.guests.to_evacuate_now(guest), f"{node.host} is down")
        for guest, node in guests_to_move(mover, dead).items()
    ]
    problems = facts.unlisted_instances(dead)
    # As Nova would, an evacuation may leave the zone. It still prefers to stay.
    with mover.with_limits(crosses_zones=True):
        plan = make_plan(_Evacuate(mover, move_requests, first), problems)
    return replace(
        plan,
        stuck=[*_not_dead(mover, set(nodes).difference(dead)), *plan.stuck],
        evacuate=sorted({node.host for node in nodes}),
        node_uuids=node_uuids_of(nodes),
    )


def _not_dead(mover: Mover, nodes: set[HostState]) -> Iterator[Stuck]:
    for host, state in sorted({node.host: mover.outages.get(node) for node in nodes}.items()):
        if state == "stale":
            advice = "it is not known to be down. If you are sure that it is off, give --fenced"
        else:
            advice = (
                "it is not down. If it has only just died, wait a minute or force its service "
                "down. To empty a host that works, use `plan drain`"
            )
        yield Stuck("", f"{host} cannot be evacuated, as {advice}.", host=host)


class _Evacuate(MoveAll):
    """No bystander moves, since that would keep dead servers waiting for a migration."""

    def __init__(
        self, mover: Mover, move_requests: Sequence[MoveRequest], first: Sequence[str]
    ) -> None:
        super().__init__(mover, move_requests)
        self._first = list(dict.fromkeys(first))

    def advance(self) -> None:
        mover = self.mover
        with mover.trial() as in_order:
            for project in self._first:
                relocate(mover, [x for x in self.pending() if x.guest.project == project], None, 0)
            if not relocate(mover, self.pending(), bystanders=0) or not self._first:
                in_order.keep()
                return
        # The first projects may have split up room that would have been enough for everybody.
        with mover.trial() as together:
            if not relocate(mover, self.pending(), bystanders=0):
                together.keep()
                return
        mover.replay(in_order.moves)
