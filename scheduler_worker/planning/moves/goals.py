"""The goals that move given guests, drain hosts, or make room for a request."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from scheduler_worker.engine.filters.compute import ComputeFilter
from scheduler_worker.model.refusal import Refusal
from scheduler_worker.model.text import sentence
from scheduler_worker.planning.explain.when_empty import why_never
from scheduler_worker.planning.holds.relocation import move_slots_off
from scheduler_worker.planning.moves import facts
from scheduler_worker.planning.moves.base import Distance, Goal
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Mover, MoveRequest
from scheduler_worker.planning.moves.plan import Plan, in_waves
from scheduler_worker.planning.moves.pursuit import (
    general_problems,
    make_plan,
    pursue,
    stuck_guests,
)
from scheduler_worker.planning.moves.relocation import EFFORT, not_yet_made, relocate
from scheduler_worker.plugin import HostState, Request


class MoveAll(Goal):
    """Each of the given moves is to be made. Bystanders move too, where that is the only way."""

    def __init__(
        self, mover: Mover, move_requests: Iterable[MoveRequest], effort: int = EFFORT
    ) -> None:
        super().__init__(mover)
        self._move_requests = list(move_requests)
        self._effort = effort

    def advance(self) -> None:
        relocate(self.mover, self.pending(), effort=self._effort)

    def distance(self) -> Distance:
        return (len(self.pending()),)

    def pending(self) -> list[MoveRequest]:
        return not_yet_made(self._move_requests, self.mover.moves)


def drain(mover: Mover, nodes: Sequence[HostState], effort: int = EFFORT) -> Plan:
    """Plans to move every instance off the nodes."""
    problems = facts.unknown_instances(mover, nodes)
    with out_of_service(mover, nodes) as short_holds:
        problems += (
            f"hold {name} would be short of a slot. Make room, or shrink it with `hold set`."
            for name in short_holds
        )
        plan = make_plan(MoveAll(mover, requests_to_empty(mover, nodes), effort=effort), problems)
    hosts = {node.host for node in nodes}
    whole = {host for host in hosts if set(mover.fleet.nodes_of(host)) <= set(nodes)}
    parts = {node.nodename for node in nodes if node.host not in whole}
    uuids = node_uuids_of(node for node in nodes if node.host in whole)
    return replace(plan, drain=sorted(whole), drain_nodes=sorted(parts), node_uuids=uuids)


def guests_to_move(mover: Mover, nodes: Iterable[HostState]) -> dict[Guest, HostState]:
    """Returns the instances on the nodes, each with its node. Free slots are left out."""
    on_nodes = ((guest, node) for node in nodes for guest in mover.guests.on([node]))
    return {guest: node for guest, node in on_nodes if not mover.guests.is_slot(guest)}


def requests_to_empty(mover: Mover, nodes: Iterable[HostState]) -> list[MoveRequest]:
    guests = guests_to_move(mover, nodes)
    return [MoveRequest(guest, f"empties {node.host}") for guest, node in guests.items()]


def node_uuids_of(nodes: Iterable[HostState]) -> list[str]:
    """Returns the UUIDs of those of the nodes that belong to Nova."""
    return sorted({node.uuid for node in nodes if node.uuid and node.cell_uuid})


@contextlib.contextmanager
def out_of_service(mover: Mover, nodes: Sequence[HostState]) -> Iterator[tuple[str, ...]]:
    """Keeps guests from being moved to the nodes until the block ends.

    The nodes' free slots are moved away first, as a worker would move them, and are not moved back.
    The block is given the names of the holds for whose slots there was no other node.
    """
    cache, out = mover.draft.cache, mover.fleet.mask_of(nodes)
    with mover.with_limits(usable=mover.usable & ~out), mover.withholding(lambda: out):
        move_slots_off(mover.engine, mover.draft, nodes, mover.usable)
        yield cache.holds.names_of(x for node in nodes for x in cache.slots.charged_to(node.key))


def room(mover: Mover, request: Request) -> Plan:
    """Plans moves after which the whole request fits. If there are none, the plan has no moves."""
    outside = {node.host for node in mover.fleet.nodes} - {x.host for x in mover.nodes_in_scope}
    request = replace(request, ignore_hosts=request.ignore_hosts | outside)
    request = mover.engine.prefilter(request, mover.draft.cache)
    if (refusal := mover.engine.decide(mover.draft, request).refusal) is None:
        return Plan([])
    problems, uuids = facts.unknown_requests(mover, mover.fleet.nodes), request.instance_uuids
    guests = [Guest(replace(request, instance_uuids=(uuid,)), is_new=True) for uuid in uuids]
    mover.guests.add(guests)
    goal = _MakeRoom(mover, request, guests, refusal)
    # The mover counts placing a new instance as a move, but the operator's limit does not.
    with mover.with_limits(max_moves=mover.max_moves + len(guests)):
        pursue(goal)
        if goal.pending():
            # The request's instances do not exist yet, so their UUIDs would tell nobody anything.
            reasons = dict.fromkeys(each.reason for each in stuck_guests(goal))
            return Plan([], general_problems([*reasons, *problems]))
    mover.draft.remove(mover.draft.cache.claims.unconfirmed(uuids))
    return Plan(in_waves(mover))


class _MakeRoom(Goal):
    """The scheduler is to accept a request that it now refuses.

    The request's instances are placed like any other guests, which makes bystanders move.
    """

    def __init__(
        self, mover: Mover, request: Request, new_guests: Iterable[Guest], refusal: Refusal
    ) -> None:
        super().__init__(mover)
        self._request = request
        self._placements = [MoveRequest(guest, "") for guest in new_guests]
        self._first_refusal = refusal
        self._reason = ""

    def advance(self) -> None:
        if self.pending():
            with self.mover.trial() as trial:
                if not (relocate(self.mover, self._placements) or self.pending()):
                    trial.keep()

    def distance(self) -> Distance:
        return (len(self.pending()),)

    def pending(self) -> list[MoveRequest]:
        is_refused = self.mover.engine.decide(self.mover.draft, self._request).refusal
        return self._placements if is_refused else []

    def why_stuck(self, move_request: MoveRequest) -> str:
        # All the instances have the same reason, and looking for the holds in the way is slow.
        if not self._reason:
            mover, request = self.mover, self._request
            if never := why_never(mover.engine, mover.draft, request):
                self._reason = f"No move would help. {never}"
            else:
                self._reason = f"No moves were found that help. {self._cause(move_request)}"
        return self._reason

    def _cause(self, move_request: MoveRequest) -> str:
        refusal = self._first_refusal
        # Only hosts that are down had the room, so what matters is what the others lack.
        if refusal.step and refusal.step.name == ComputeFilter.__name__ and not refusal.placed:
            return sentence(self.mover.why_stuck(move_request))
        cause = refusal.in_words(with_preamble=False, with_counts=False)
        return cause + self.mover.holds_in_the_way(self._request)
