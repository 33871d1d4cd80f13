"""Drain hosts, or make room for a request."""

from collections.abc import Sequence

from msgspec.structs import replace

from scheduler_worker.model.refusal import Refusal
from scheduler_worker.planning.holds.relocation import move_slots_off
from scheduler_worker.planning.moves import facts
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Mover, MoveRequest
from scheduler_worker.planning.moves.plan import Plan, in_waves
from scheduler_worker.planning.moves.pursuit import of_the_goal, pursue, stuck
from scheduler_worker.planning.moves.relocation import relocate
from scheduler_worker.plugin import HostState, Request


def drain(mover: Mover, nodes: Sequence[HostState]) -> Plan:
    """The distance from the goal is the number of instances on the nodes."""
    unknown = facts.unknown_instances(mover, nodes)
    short = [f"hold {name} would be short of a slot" for name in close(mover, nodes)]
    pending = {
        guest: MoveRequest(guest, f"empties {node.host}")
        for node in nodes
        for guest in mover.guests.on([node])
        if not mover.guests.is_slot(guest)
    }

    def undone() -> list[MoveRequest]:
        moved = {move.wanted.guest for move in mover.moves}
        return [wanted for guest, wanted in pending.items() if guest not in moved]

    def advance() -> None:
        relocate(mover, undone())

    pursue(mover, advance, lambda: (len(undone()),))
    left = stuck(mover, advance, undone) + of_the_goal(unknown + short)
    hosts = {node.host for node in nodes}
    whole = {host for host in hosts if set(mover.fleet.nodes_of(host)) <= set(nodes)}
    parts = {node.nodename for node in nodes if node.host not in whole}
    uuids = {node.uuid for node in nodes if node.uuid and node.cell_uuid and node.host in whole}
    return Plan(in_waves(mover), left, sorted(whole), sorted(parts), sorted(uuids))


def close(mover: Mover, nodes: Sequence[HostState]) -> tuple[str, ...]:
    """Their free slots leave first, as a worker has them do. Returns the holds left short."""
    cache = mover.draft.cache
    mover.open = mover.open & ~mover.fleet.mask_of(nodes)
    move_slots_off(mover.engine, mover.draft, nodes, mover.open)
    return cache.holds.names_of(slot for node in nodes for slot in cache.slots.charged_to(node.key))


def room(mover: Mover, request: Request) -> Plan:
    """All of the request or, with no move at all, none."""
    request = mover.engine.prefilter(request, mover.draft.cache)

    def refusal() -> Refusal | None:
        return mover.engine.decide(mover.draft, request).refusal

    if (reason := refusal()) is None:
        return Plan([])
    unknown, uuids = facts.unknown_requests(mover, mover.fleet.nodes), request.instance_uuids
    guests = [Guest(replace(request, instance_uuids=(uuid,)), is_new=True) for uuid in uuids]
    pending = [MoveRequest(guest, "") for guest in guests]
    mover.guests.add(guests)
    mover.max_moves += len(guests)

    def undone() -> list[MoveRequest]:
        return pending if refusal() else []

    def advance() -> None:
        if undone():
            with mover.trial() as trial:
                trial.is_kept = not (relocate(mover, pending) or undone())

    pursue(mover, advance, lambda: (len(undone()),))
    if undone():
        why = f"No moves were found that help. {reason}{mover.holds_in_the_way(request)}"
        return Plan([], stuck(mover, advance, undone, lambda _: why) + of_the_goal(unknown))
    mover.draft.remove(mover.draft.cache.claims.unconfirmed(uuids))
    return Plan(in_waves(mover))
