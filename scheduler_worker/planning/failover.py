"""What the loss of a host, or of a whole domain, would leave homeless."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from scheduler_worker.planning.moves.goals import close
from scheduler_worker.planning.moves.guests import Guest, unlisted
from scheduler_worker.planning.moves.moving import Mover, MoveRequest
from scheduler_worker.planning.moves.relocation import relocate, roomiest
from scheduler_worker.plugin import HostState
from scheduler_worker.state.topology.domains import Domains

# For each domain that fails, so it is less than a plan gets.
_SURVIVAL_EFFORT = 300


class Loss(NamedTuple):
    domain: str
    # The instances that would not be built again, each with the reason.
    homeless: dict[str, str]
    # At least how many more it runs, of which nothing is known.
    unlisted: int


def survive(mover: Mover, domains: Domains) -> Iterator[Loss]:
    """What the failure of each domain would do to its instances.

    They are evacuated, so what only keeps one from migrating does not count. Nobody makes way.
    """
    by_domain: dict[str, list[HostState]] = {}
    for node in mover.fleet.nodes:
        for name in domains.of(node):
            by_domain.setdefault(name, []).append(node)
    choices: dict[Hashable, int] = {}
    for name, nodes in sorted(by_domain.items()):
        guests = [each for each in mover.guests.on(nodes) if not mover.guests.is_slot(each)]
        guests = list(map(mover.guests.to_evacuate, guests))
        for guest in guests:
            if guest.kind not in choices:
                choices[guest.kind] = _choices(mover, guest)
        # One with more nodes to choose from than can be lost or taken need not be tried.
        most = len(nodes) + len(guests) + sum(node.reserved_count for node in nodes)
        guests = [each for each in guests if each.why_stuck or choices[each.kind] < most]
        with mover.trial():
            close(mover, nodes)
            pending = [MoveRequest(_lost(mover, guest, nodes), "") for guest in guests]
            left = relocate(mover, pending, roomiest, bystanders=0, effort=_SURVIVAL_EFFORT)
            homeless = _reasons(mover, left)
        yield Loss(name, homeless, sum(map(unlisted, nodes)))


def _reasons(mover: Mover, pending: list[MoveRequest]) -> dict[str, str]:
    """Guests of one kind find no host for the same reason, which is looked for only once."""
    one_of_each = {each.guest.kind: each for each in pending if not each.guest.why_stuck}
    by_kind = {kind: mover.why_stuck(wanted) for kind, wanted in one_of_each.items()}
    return {each.guest.uuid: each.guest.why_stuck or by_kind[each.guest.kind] for each in pending}


def _choices(mover: Mover, guest: Guest) -> int:
    """How many nodes would take it, whatever happens on other nodes."""
    if not guest.is_known or guest.request.group:
        return 0
    count = int(mover.search(MoveRequest(guest, "")).candidates.sum())
    return count and count * all(not step.looks_across_nodes for step in mover.chain(guest).steps)


def _lost(mover: Mover, guest: Guest, nodes: list[HostState]) -> Guest:
    if not guest.is_known:
        return guest
    # Only an instance with a group, a hint or a hold affects where others may go, so only those
    # are removed from the failed nodes.
    if guest.request.group or guest.request.hints or guest.request.hold_terms:
        for node in mover.fleet.locate(guest.uuid):
            if node in nodes:
                mover.draft.lift(guest.uuid, node, guest.request)
    return guest
