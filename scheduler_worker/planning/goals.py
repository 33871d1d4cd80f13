"""Drain hosts, or make room for a request."""

from collections.abc import Sequence

from msgspec.structs import replace

from scheduler_worker.engine.attempt import Attempt
from scheduler_worker.engine.slots import bind
from scheduler_worker.planning.guests import Guest, unlisted
from scheduler_worker.planning.mending import Mender
from scheduler_worker.planning.moving import Errand, Mover
from scheduler_worker.planning.plan import Plan, Stuck, in_waves, stuck
from scheduler_worker.planning.rehousing import rehouse
from scheduler_worker.plugin import HostState, Request


def drain(mover: Mover, nodes: Sequence[HostState]) -> Plan:
    short = close(mover, nodes)
    errands = {
        guest: Errand(guest, f"empties {node.host}")
        for node in nodes
        for guest in mover.guests.on([node])
        if not mover.guests.is_slot(guest)
    }
    left = stuck(mover, rehouse(mover, list(errands.values())))
    left += [
        Stuck("", f"{node.host} runs instances that it does not list")
        for node in nodes
        if unlisted(node)
    ]
    left += [Stuck("", f"hold {name} would be short of a slot") for name in short]
    return Plan(in_waves(mover), left, sorted({node.host for node in nodes}))


def close(mover: Mover, nodes: Sequence[HostState]) -> tuple[str, ...]:
    """Their free slots leave first, as a worker has them do. Returns the holds left short."""
    cache = mover.draft.cache
    mover.open = mover.open & ~mover.fleet.mask_of(nodes)
    if any(node.free_slots for node in nodes):
        Mender(mover.driver, mover.draft, mover.guests.prefilter).mend(~mover.open)
    return cache.holds.names([claim for node in nodes for claim in cache.claims.on_node(node.key)])


def room(mover: Mover, request: Request) -> Plan:
    """All of the request or, with no move at all, none."""

    def refusal() -> str | None:
        asked = bind(mover.driver, mover.draft, request)
        with Attempt(mover.draft, asked) as attempt:  # it sets the request's own claims aside
            return mover.driver.decide(attempt).refusal

    if (reason := refusal()) is None:
        return Plan([])
    uuids = request.instance_uuids
    guests = [Guest(replace(request, instance_uuids=(uuid,)), is_new=True) for uuid in uuids]
    mover.guests.add(guests)
    mover.max_moves += len(guests)
    with mover.trial() as trial:
        left = rehouse(mover, [Errand(guest, "") for guest in guests])
        trial.is_kept = not left and refusal() is None
    if not trial.is_kept:
        reason += mover.holds_in_the_way(request)
        return Plan([], [Stuck(uuid, f"No moves were found that help. {reason}") for uuid in uuids])
    mover.draft.remove(mover.draft.cache.claims.unconfirmed(uuids))
    return Plan(in_waves(mover))
