"""The one mechanism for "together" and "apart": a group, a way to divide the fleet, and a rule.

A rule lasts for one search, and counts each new pick without looking at the others again.
"""

import abc
import functools
from collections.abc import Callable, Iterator

import numpy as np

from scheduler_worker.engine.filters.steering import Coupling
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.records import Claim
from scheduler_worker.model.spec import ServerGroup
from scheduler_worker.model.text import counted
from scheduler_worker.plugin import Column, HostState, Mask, Search
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.topology.domains import Domains
from scheduler_worker.state.topology.occupancy import Locator, MemberNodes, Occupancy

# Packing instances into domains that overlap is a hard problem, so the search for it is cut off.
MAX_PACKING_STEPS = 50_000

# A division is a way to divide the fleet into domains, such as by host or by rack.
Division = Callable[[Fleet], Domains]


@functools.lru_cache(maxsize=256)
def division(key: str, or_host: bool = False) -> Division:
    """Divides the fleet by the values of a metadata key, or by host if the key is empty."""
    return (lambda fleet: Domains.by_metadata(fleet, key, or_host)) if key else Domains.hosts


class Members:
    """Counts a group's members by domain.

    The instance being placed is left out, so that it does not stand in the way of its own move.
    """

    # A free slot counts as a member, so that the rule still has room for the
    # instance that takes it.
    counts_free_slots = True

    def __init__(
        self, search: Search, group: ServerGroup, divide: Division, zone: str | None = None
    ) -> None:
        self.search = search
        self.group = group
        self.divide = divide
        # If set, members in other zones do not count.
        self._zone = zone
        self._counted_for: tuple[int, str | None] | None = None

    @property
    def occupancy(self) -> Occupancy:
        """The counts as of the search's latest pick."""
        search = self.search
        situation = search.fleet.changes.latest[Change.FACTS], self._mover()
        if situation != self._counted_for:
            self._counted_for = situation
            self._occupancy = Occupancy(
                self.divide(search.fleet), self._counted_members(situation[1])
            )
            if self.counts_free_slots and search.counts_free_slots:
                self._add_free_slots(self._occupancy)
        else:
            for node in search.picks[self._picks_counted :]:
                self._occupancy.add([node])
        self._picks_counted: int = len(search.picks)
        return self._occupancy

    def _mover(self) -> str | None:
        """Returns the UUID of the instance being placed, if it runs or is claimed somewhere."""
        search, uuid = self.search, self.search.instance_uuid
        if len(search.picks) == len(search.request.instance_uuids):
            return None
        return uuid if search.fleet.locate(uuid) or search.cache.records_of(uuid) else None

    def _counted_members(self, mover: str | None) -> Iterator[MemberNodes]:
        members = self._locate(Locator(self.search.cache), mover)
        return filter(self._is_in_zone, members)

    def _is_in_zone(self, nodes: MemberNodes) -> bool:
        return not self._zone or any(self._zone in node.zones for node in nodes)

    def _add_free_slots(self, occupancy: Occupancy) -> None:
        slots, id = self.search.cache.slots, self.group.id
        if not (total := slots.free_count(id)):
            return
        by_node = slots.free_by_node(id)
        if not self._zone and by_node.sum() == total:
            return occupancy.add_by_node(by_node)
        # Some slots may be in other zones, or on nodes that have not reported,
        # so each is looked at.
        locator = Locator(self.search.cache)
        for nodes in filter(self._is_in_zone, ([locator.node_of(slot)] for slot in slots.free(id))):
            occupancy.add(nodes)

    def _locate(self, locator: Locator, mover: str | None) -> list[MemberNodes]:
        members = locator.members(self.group)
        own = members.pop(mover or "", [])
        own += self.search.fleet.locate(mover or "")
        return [*members.values(), *locator.named(self.group, [*members.values(), own])]


class MembersWithMover(Members):
    """Counts the instance being placed as well, as Nova's weighers do."""

    def _mover(self) -> None:
        return None


class MembersAsNamed(Members):
    """Counts every host that the caller names, as Nova's affinity does, even the mover's own."""

    def _locate(self, locator: Locator, mover: str | None) -> list[MemberNodes]:
        members = locator.members(self.group)
        members.pop(mover or "", None)
        return [*members.values(), *locator.named(self.group, members.values())]


class Rule(Coupling, abc.ABC):
    """A hard rule for one group."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._search = members.search
        self._wanted = len(members.search.request.instance_uuids)

    @property
    def occupancy(self) -> Occupancy:
        return self._members.occupancy

    @property
    def domains(self) -> Domains:
        return self.occupancy.domains

    @property
    def group_id(self) -> str:
        return self._members.group.id

    @property
    def division(self) -> Division:
        """Unlike `domains`, this stays valid when nodes change."""
        return self._members.divide

    @abc.abstractmethod
    def capacity(self) -> Column:
        """Returns how many more members each node may take."""

    @abc.abstractmethod
    def mask(self) -> Mask:
        """Returns the nodes whose `capacity` is at least 1."""

    @abc.abstractmethod
    def couples_nodes(self) -> bool:
        """Whether placing one of the request's instances changes what other nodes may take."""

    @abc.abstractmethod
    def _objection(self, counts: dict[str, int]) -> str:
        """Says why a node fails, given how many members each of its domains holds."""

    def unoccupied(self) -> Mask:
        """The nodes whose domains hold no member."""
        mask: Mask = self.domains.gather(self._members.occupancy.by_domain) == 0
        return mask

    def why_not(self, host: HostState) -> str:
        occupancy = self._members.occupancy
        domains = occupancy.domains
        names = domains.of(host)
        if not names:
            return f"is in no {domains.noun}"
        counts = occupancy.by_domain[domains.ids(names)].astype(int).tolist()
        titles = {each.id: each.name for each in host.aggregates if domains.noun == "aggregate"}
        described = (f"{domains.noun} {titles.get(name) or name}" for name in names)
        return self._objection(dict(zip(described, counts, strict=True)))


class Together(Rule):
    """Affinity: a node passes if it is in a domain, and in none but those that the group is in."""

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        search, domains = self._search, self.domains
        locator = Locator(search.cache)
        for claim in search.cache.members.of_group(members.group.id):
            is_open = isinstance(claim, Claim) and not claim.is_confirmed
            if not is_open or claim.instance_uuid == search.instance_uuid:
                continue
            # A member that is moving between domains may end up in either, so no choice is safe for
            # the next member until it has arrived.
            claimed = map(locator.node_of, search.cache.records_of(claim.instance_uuid))
            if len(set(map(domains.of, (*claimed, *search.fleet.locate(claim.instance_uuid))))) > 1:
                raise SchedulerUnavailable(
                    "A member of the affinity group is being moved. Try again once it has arrived."
                )

    def capacity(self) -> Column:
        return np.where(self.mask(), np.inf, 0.0)

    def mask(self) -> Mask:
        occupancy = self._members.occupancy
        return occupancy.domains.within((occupancy.by_domain > 0) | (not occupancy.members))

    def couples_nodes(self) -> bool:
        """In an empty group, the first member chooses the domain for all the others."""
        return not self._members.occupancy.members

    def total(self, room: Column) -> float:
        return float(self.domains.within_reach(room).max(initial=0))

    def route(self, room: Column) -> list[Mask]:
        return [self.has_room_for_all(room)]

    def has_room_for_all(self, room: Column) -> Mask:
        """Returns the nodes whose domains have room for all of the request's instances."""
        return self.domains.within_reach(room) >= self._wanted

    def _objection(self, counts: dict[str, int]) -> str:
        return f"the group is not in {min(counts, key=counts.__getitem__)}"


class Apart(Rule):
    """Anti-affinity: no domain takes more than `limit` members.

    A node that is in no domain is refused, unless `needs_domain` is false.
    """

    def __init__(self, members: Members, limit: int = 1, needs_domain: bool = True) -> None:
        super().__init__(members)
        self.limit = limit
        self._needs_domain = needs_domain

    def capacity(self) -> Column:
        capacity = self.domains.gather(self.free(), np.minimum)
        # An instance that stays on its node, as in a resize, makes nothing worse.
        for node in self._search.fleet.locate(self._search.instance_uuid):
            capacity[node.row] = max(capacity[node.row], 1)
        return capacity

    def mask(self) -> Mask:
        mask = self.domains.within(self.free() >= 1, or_in_none=not self._needs_domain)
        for node in self._search.fleet.locate(self._search.instance_uuid):
            mask[node.row] = True
        return mask

    def couples_nodes(self) -> bool:
        return bool(self.domains.totals(np.ones(len(self._search.fleet))).max() > 1)

    def total(self, room: Column) -> float | None:
        domains = self.domains
        if domains.overlap:
            return None
        inside = np.minimum(domains.totals(room), self.free())
        return float(inside.sum() + room[~domains.has_any].sum())

    def route(self, room: Column) -> list[Mask] | None:
        """Finds nodes for all the instances, where domains overlap.

        A node in several domains uses up each of them, so a greedy pick can leave too few for the
        rest.
        """
        domains = self.domains
        if not domains.overlap:
            return None
        kinds = _pack(domains, domains.totals_by_kind(room), self.free(), self._wanted)
        masks = {kind: domains.kind_of_node == kind for kind in set(kinds)}
        return [masks[kind] for kind in kinds] or None

    def free(self) -> Column:
        """Returns how many more members each domain may take."""
        free = np.maximum(self.limit - self._members.occupancy.by_domain, 0)
        free[0] = 0 if self._needs_domain else np.inf
        return free

    def _objection(self, counts: dict[str, int]) -> str:
        fullest = max(counts, key=counts.__getitem__)
        members = counted(counts[fullest], "member")
        return f"{fullest} already has {members} of the group, and the limit is {self.limit}"


class Quorum(Apart):
    """No domain takes so many members that its loss would cost the majority."""

    def __init__(self, members: Members) -> None:
        search = members.search
        to_come = len(search.request.instance_uuids) - len(search.picks)
        super().__init__(members, max((members.occupancy.members + to_come - 1) // 2, 1))

    def couples_nodes(self) -> bool:
        return True

    def total(self, room: Column) -> None:
        """No total can be computed, because the limit rises with the size of the request."""


def closeness(members: Members) -> Column:
    """What the soft policies weigh: the mean number of members in a node's domains."""
    occupancy = members.occupancy
    domains = occupancy.domains
    counts = domains.gather(occupancy.by_domain)
    return counts / np.maximum(domains.per_node, 1) if domains.overlap else counts


def _pack(domains: Domains, room: Column, free: Column, wanted: int) -> list[int]:
    """Searches for a kind of node for each instance, by backtracking.

    It stays within `room`, which is by kind, and `free`, which is by domain. It returns an empty
    list if it finds no way in `MAX_PACKING_STEPS`.
    """
    ids = {kind: domains.ids_of_kind(kind) for kind in np.flatnonzero(room >= 1).tolist()}
    kinds = sorted(ids, key=lambda kind: len(ids[kind]))
    left_of_kind, left_in_domain = room.tolist(), free.tolist()

    def take(kind: int, amount: int) -> None:
        left_of_kind[kind] -= amount
        for id in ids[kind]:
            left_in_domain[id] -= amount

    chosen: list[int] = []
    position = 0
    for _ in range(MAX_PACKING_STEPS):
        if len(chosen) == wanted:
            return [kinds[each] for each in chosen]
        if position == len(kinds):
            if not chosen:
                break
            position = chosen.pop()
            take(kinds[position], -1)
        elif left_of_kind[kind := kinds[position]] >= 1 and all(
            left_in_domain[id] >= 1 for id in ids[kind]
        ):
            take(kind, 1)
            chosen.append(position)
            continue
        position += 1
    return []
