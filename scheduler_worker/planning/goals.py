"""Drain hosts, make room for a request, and see what the loss of hosts would leave homeless."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from scheduler_worker.engine.attempt import Attempt
from scheduler_worker.engine.slots import bind
from scheduler_worker.planning.guests import Guest, unlisted
from scheduler_worker.planning.mending import Mender
from scheduler_worker.planning.moving import Errand, Mover
from scheduler_worker.planning.plan import Plan, Stuck, in_waves, stuck
from scheduler_worker.planning.rehousing import rehouse, roomiest
from scheduler_worker.plugin import HostState, Request
from scheduler_worker.topology.domains import Domains

# For each domain that fails, so it is less than a plan gets.
_SURVIVAL_EFFORT = 300


def drain(mover: Mover, nodes: Sequence[HostState]) -> Plan:
    short = _close(mover, nodes)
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


def _close(mover: Mover, nodes: Sequence[HostState]) -> tuple[str, ...]:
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


def survive(mover: Mover, domains: Domains) -> Iterator[tuple[str, list[str], int]]:
    """Each domain, those of its instances that would find no place, and how many it hides.

    They are built anew, so one that cannot migrate counts like any other, and nobody makes way.
    """
    by_domain: dict[str, list[HostState]] = {}
    for node in mover.fleet.nodes:
        for name in domains.of(node):
            by_domain.setdefault(name, []).append(node)
    choices: dict[str, int] = {}
    for name, nodes in sorted(by_domain.items()):
        guests = [each for each in mover.guests.on(nodes) if not mover.guests.is_slot(each)]
        for guest in guests:
            if guest.kind not in choices:
                choices[guest.kind] = _choices(mover, guest)
        # One with more nodes to choose from than can be lost or taken need not be tried.
        most = len(nodes) + len(guests) + sum(node.free_slots for node in nodes)
        guests = [each for each in guests if choices[each.kind] < most]
        with mover.trial():
            _close(mover, nodes)
            errands = [Errand(_lost(mover, guest, nodes), "") for guest in guests]
            left = rehouse(mover, errands, roomiest, bystanders=0, effort=_SURVIVAL_EFFORT)
        yield name, [errand.guest.uuid for errand in left], sum(map(unlisted, nodes))


def _choices(mover: Mover, guest: Guest) -> int:
    """How many nodes would take it, whatever happens on other nodes."""
    if not guest.is_known or guest.request.group:
        return 0
    new = Guest(guest.request, is_new=True)
    count = int(mover.search(Errand(new, "")).candidates.sum())
    return count and count * (not any(step.looks_across_nodes for step in mover.funnel(new).steps))


def _lost(mover: Mover, guest: Guest, nodes: list[HostState]) -> Guest:
    if not guest.is_known:
        return guest
    # No other matters to the hosts that are left.
    if guest.request.group or guest.request.hints or guest.request.held:
        for node in mover.fleet.locate(guest.uuid):
            if node in nodes:
                mover.draft.lift(guest.uuid, node, guest.request)
    return Guest(guest.request, is_new=True)
