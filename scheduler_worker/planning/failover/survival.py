"""Finds the instances that could not be evacuated if a host, or a whole domain, failed."""

from collections import Counter
from collections.abc import Collection, Container, Hashable, Iterator
from typing import NamedTuple

from scheduler_worker.model import progress
from scheduler_worker.model.text import sentence
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.planning.failover.steering import fallbacks_in
from scheduler_worker.planning.moves.goals import out_of_service
from scheduler_worker.planning.moves.guests import Guest, unlisted
from scheduler_worker.planning.moves.moving import Mover, MoveRequest
from scheduler_worker.planning.moves.relocation import (
    move_directly,
    relocate,
    roomiest,
    then_by_name,
)
from scheduler_worker.plugin import HostState
from scheduler_worker.state.topology.domains import Domains

# A search is made for every domain, so each gets less effort than a plan does.
_SURVIVAL_EFFORT = 300
_REASONS_GIVEN = 2


class Loss(NamedTuple):
    domain: str
    # These instances could not be evacuated. Each UUID is mapped to the reason.
    homeless: dict[str, str]
    # No amount of room would help these of them.
    unrebuildable: set[str]
    # Of these it is not known what they need.
    undescribed: set[str]
    # The domain runs at least this many more instances, of which nothing is known.
    unlisted: int
    # The domain runs so many instances in all.
    running: int
    # The instances that find `no_room` need this much of each resource class together.
    lacking: dict[str, int]

    @property
    def total(self) -> int:
        return len(self.homeless) + self.unlisted

    @property
    def no_room(self) -> set[str]:
        return self.homeless.keys() - self.unrebuildable - self.undescribed

    @property
    def is_certain(self) -> bool:
        """Whether some instance is known to find no place, and not merely too little is known."""
        return bool(self.homeless.keys() - self.undescribed)

    def why(self) -> str:
        """Gives the commonest reasons, each with the number of instances that have it."""
        reasons = Counter(reason.removesuffix(".") for reason in self.homeless.values())
        reasons += Counter({"its host does not list it, so its size is not known": self.unlisted})
        commonest = reasons.most_common(_REASONS_GIVEN)
        sentences = []
        for reason, count in commonest:
            how_many = f"all {count:,}" if count == self.total else f"{count:,} of them"
            sentences += [sentence(reason), *[f"That goes for {how_many}."] * (self.total > 1)]
        if others := self.total - sum(count for _, count in commonest):
            sentences.append(f"`survive -f json` has the reasons of the other {others:,}.")
        return " ".join(sentences)


def survive(
    mover: Mover, domains: Domains, reserve: Reserve, names: Container[str] | None = None
) -> Iterator[Loss]:
    """Yields, for each domain or for those with these `names`, what its failure would do.

    Its instances are evacuated, so an obstacle only to migration does not count. No bystander is
    moved. The `reserve`, which must be for the same domains, only suggests targets. The filters
    judge them.
    """
    by_domain: dict[str, list[HostState]] = {}
    for node in mover.fleet.nodes:
        for name in domains.of(node):
            if names is None or name in names:
                by_domain.setdefault(name, []).append(node)
    target_counts: dict[Hashable, int] = {}
    title = f"Trying the loss of each {domains.noun}"
    for name, nodes in progress.over(sorted(by_domain.items()), title):
        # Slots and claims are on the nodes too, but Nova evacuates only what has been built.
        listed = {uuid for node in nodes for uuid in to_rebuild(mover, node)}
        running = [each for each in mover.guests.on(nodes) if each.uuid in listed]
        guests = list(map(mover.guests.to_evacuate, running))
        # A guest is sure to find a target if it has more than can fail or be filled by other
        # guests and slots, so it need not be tried.
        enough = len(nodes) + len(guests) + sum(node.reserved_count for node in nodes)
        guests = [x for x in guests if _count_targets(mover, x, target_counts) < enough]
        with mover.trial(), out_of_service(mover, nodes):
            homeless, hopeless = _evacuate(mover, guests, nodes, {}), set[str]()
            if homeless:
                reserve.update(mover.draft.now, only=nodes[0])
                domain = reserve.domains.by_name[name]
                needs = reserve.domains.needs_in(domain).items()
                hopeless = {uuid for uuid, x in needs if x in domain.fallbacks.unrebuildable}
                if homeless.keys() - hopeless:
                    fallbacks = fallbacks_in(reserve, domain)
                    homeless = min(homeless, _evacuate(mover, guests, nodes, fallbacks), key=len)
        hopeless.update(each.uuid for each in guests if each.why_stuck)
        undescribed = {each.uuid for each in guests if not each.is_known}
        unrebuildable = (hopeless & homeless.keys()) - undescribed
        not_listed = sum(map(unlisted, nodes))
        loss = Loss(
            name, homeless, unrebuildable, undescribed, not_listed, len(running) + not_listed, {}
        )
        yield loss._replace(lacking=_total_demand(guests, loss.no_room))


def to_rebuild(mover: Mover, node: HostState) -> Collection[str]:
    """Returns the instances that the node lists, except those evacuated since it fell silent."""
    if node not in mover.outages:
        return node.listed
    return [
        uuid
        for uuid in node.listed
        if not any(uuid in x.listed and x not in mover.outages for x in mover.fleet.locate(uuid))
    ]


def _total_demand(guests: list[Guest], uuids: set[str]) -> dict[str, int]:
    total = Counter[str]()
    for guest in guests:
        if guest.uuid in uuids:
            total.update(guest.request.demand.resources)
    return dict(total)


def _evacuate(
    mover: Mover, guests: list[Guest], nodes: list[HostState], fallbacks: dict[str, HostState]
) -> dict[str, str]:
    """Tries to evacuate the guests, to their `fallbacks` first. Returns why some could not be."""
    with mover.trial():
        for guest in guests:
            _remove_from(mover, guest, nodes)
        pending = []
        for guest in guests:
            target = fallbacks.get(guest.uuid)
            there = target and MoveRequest(guest, "", mover.fleet.mask_of([target]))
            if not (there and move_directly(mover, there, None)):
                pending.append(MoveRequest(guest, ""))
        return _reasons(mover, _left_over(mover, pending))


def _left_over(mover: Mover, pending: list[MoveRequest]) -> list[MoveRequest]:
    """Evacuates as many of the guests as it can, and returns the others."""
    # Most domains have room to spare, and then it is not worth working out the best order.
    prefer = then_by_name(roomiest)
    with mover.trial():
        if all(move_directly(mover, each, prefer, soft_first=False) for each in pending):
            return []
    return relocate(mover, pending, roomiest, bystanders=0, effort=_SURVIVAL_EFFORT)


def _reasons(mover: Mover, pending: list[MoveRequest]) -> dict[str, str]:
    """Returns why each guest has no target. Identical guests share a reason, found only once."""
    one_of_each = {each.guest.placement_key: each for each in pending if not each.guest.why_stuck}
    by_key = {key: mover.why_stuck(each) for key, each in one_of_each.items()}
    return {
        each.guest.uuid: each.guest.why_stuck or by_key[each.guest.placement_key]
        for each in pending
    }


def _count_targets(mover: Mover, guest: Guest, known: dict[Hashable, int]) -> int:
    """Counts the nodes that would take the guest, or returns 0 if that depends on other nodes."""
    if guest.why_stuck or guest.request.group:
        return 0
    if (count := known.get(guest.placement_key)) is None:
        count = int(mover.search(MoveRequest(guest, "")).candidates.sum())
        if count and any(step.looks_across_nodes for step in mover.chain(guest).steps):
            count = 0
        known[guest.placement_key] = count
    return count


def _remove_from(mover: Mover, guest: Guest, nodes: list[HostState]) -> None:
    if not guest.is_known:
        return
    # Only an instance with a group, a hint or a hold affects where others may go, so only those
    # are removed from the failed nodes.
    if guest.has_ties:
        for node in mover.fleet.locate(guest.uuid):
            if node in nodes:
                mover.draft.lift(guest.uuid, node, guest.request)
