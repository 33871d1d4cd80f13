"""Finds nodes for a hold's slots together: a depth-first search on a draft, best weight first.

Each pick goes through the member's own filter chain. The search prunes only two kinds of branch:
those that a count of the room shows cannot work, and those that are symmetric to one that failed.
"""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.filters.load import IoOpsFilter
from scheduler_worker.engine.filters.rules import Apart, Together
from scheduler_worker.engine.filters.steering import with_groups
from scheduler_worker.engine.holds.checks import stack_rule
from scheduler_worker.model.groups import Group
from scheduler_worker.model.holds import Hold, Slot
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import SlotMove
from scheduler_worker.model.text import counted
from scheduler_worker.model.value import NodeKey
from scheduler_worker.planning.moves.relocation import tightest
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search
from scheduler_worker.state.draft import Draft

# A full search makes at most this many picks, and no search takes more than this many seconds.
EFFORT, SECONDS = 20_000, 20
# The search restarts after so many dead ends. After so many restarts, it makes one last try that
# has no limit on dead ends.
_MAX_DEAD_ENDS, _MAX_RESTARTS = 10, 20
_NO_FALLBACKS: Mapping[str, NodeKey] = {}


def brief_effort(slots: int) -> int:
    """Returns the number of picks to allow a search that keeps scheduling calls waiting."""
    return slots + 50


def chain_for_slots(engine: Engine, request: Request) -> FilterChain:
    """Returns the request's chain without the limit on builds, as a slot is not being built."""
    return engine.driver.chain(request).only(lambda step: not isinstance(step, IoOpsFilter))


def as_claimed(slot: Slot, claim: Claim) -> Slot:
    """Returns the slot with the node, usage and groups that the engine gave to the claim."""
    return replace(
        slot,
        node_key=claim.node_key,
        usage=claim.usage,
        fitting_turn=claim.fitting_turn,
        group_ids=claim.group_ids,
        labels=claim.labels,
        report_timestamp=claim.report_timestamp,
        placed_at=claim.created_at,
    )


class SearchResult(NamedTuple):
    """The slots that a search has added to the draft. If there are none, `reason` says why."""

    slots: list[Slot]
    reason: str = ""
    # This is true if no placement exists, and false if the search only failed to find one.
    is_proven: bool = False


class _Member(NamedTuple):
    """A member of the hold, with its pre-filtered request and the steps that judge its nodes."""

    name: str
    request: Request
    chain: FilterChain
    groups: tuple[Group, ...]

    @property
    def group_ids(self) -> list[str]:
        return [group.id for group in self.groups]


class _GaveUp(Exception):
    """A try has run out of picks, dead ends or time."""


class StackSearch:
    """One search for some slots of a hold. An invalid request raises what a decision would."""

    def __init__(
        self,
        engine: Engine,
        draft: Draft,
        hold: Hold,
        slots: Sequence[Slot],
        fallbacks: Mapping[str, NodeKey] = _NO_FALLBACKS,
    ) -> None:
        """`fallbacks` has, for slots that must move, the nodes that the reserve kept for them."""
        self._engine, self._draft, self._hold = engine, draft, hold
        self._fleet = draft.cache.fleet
        # The reserve for failures reads in the hold what its slots are for.
        if not draft.cache.holds.get(hold.id):
            draft.add([hold])
        self._usable = self._fleet.is_up(draft.now)
        self._members: dict[str, _Member] = {}
        names = {slot.member for slot in slots}
        for member in (each for each in hold.members if each.name in names):
            request = engine.prefilter(Request.of(member.spec, ""), draft.cache)
            engine.driver.check_policy(request)
            chain, groups = chain_for_slots(engine, request), hold.groups_of(member.name)
            self._members[member.name] = _Member(member.name, request, chain, groups)
        self._slots = list(slots)
        self._moves = {x.id: SlotMove(x.node_key, fallbacks.get(x.id)) for x in slots if x.node_key}
        self._order = {name: position for position, name in enumerate(self._members)}
        self._rule_names = {rule.group.id: str(rule) for rule in hold.rules}
        any_search = engine.search(draft, request)
        by_id = {group.id: group for member in self._members.values() for group in member.groups}
        self._rules = {id: stack_rule(any_search, group) for id, group in by_id.items()}
        self._placed: list[Slot] = []
        self._deepest, self._reason = -1, ""

    def check(self, slots: Sequence[Slot]) -> SearchResult:
        """Puts each slot on the node that it names, in order. If one is refused, none stays."""
        start, placed_before = self._draft.savepoint(), len(self._placed)
        for depth, slot in enumerate(slots):
            node = self._fleet.get(slot.node_key) if slot.node_key else None
            search = self._search_for(slot, depth, self._fleet.mask_of(filter(None, [node])))
            if not (node and search.candidates.any()) or self._pick(slot, node, search) is not None:
                while len(self._placed) > placed_before:
                    self._unpick()
                self._draft.roll_back(start)
                return SearchResult([], self._reason)
        return SearchResult(self._placed[placed_before:])

    def run(self, effort: int, among: Mask | None = None) -> SearchResult:
        """Searches with at most `effort` picks, among the given nodes or else all that are up."""
        self._effort, self._usable = effort, self._usable if among is None else among
        self._deadline = time.monotonic() + SECONDS
        self._room = {name: self._room_for(name) for name in self._members}
        if self._reason or (reason := self._why_impossible(self._slots)):
            return SearchResult([], self._reason or reason, is_proven=True)
        self._slots.sort(key=self._difficulty)
        # The weighers spread slots out, which may fail where packing would fit, so both are tried.
        # An affinity's first pick ties its other slots to one domain. Proving that domain too small
        # can take long, so each restart avoids the domains that earlier ones began in.
        avoided = nowhere = self._fleet.mask_of(())
        for _ in range(_MAX_RESTARTS):
            for packs in False, True:
                if self._try_once(avoided, packs, _MAX_DEAD_ENDS):
                    return SearchResult(self._placed)
                if self._is_exhausted and not avoided.any():
                    return SearchResult([], self._reason, is_proven=True)
                if not packs:
                    tried = self._first_domain
            if tried is None or self._is_exhausted:
                break
            avoided = avoided | tried
        if self._try_once(nowhere, False, math.inf):
            return SearchResult(self._placed)
        return SearchResult([], self._reason, is_proven=self._is_exhausted)

    # The search

    def _try_once(self, avoided: Mask, packs: bool, max_dead_ends: float) -> bool:
        """Searches from the first slot. No affinity may have its first pick among `avoided`."""
        self._avoided, self._packs, self._dead_ends_left = avoided, packs, max_dead_ends
        self._first_domain: Mask | None = None
        try:
            self._is_exhausted = not self._place_from(0, self._usable, has_chosen_domain=False)
        except _GaveUp:
            self._is_exhausted = False
            return False
        return not self._is_exhausted

    def _place_from(self, depth: int, allowed: Mask, has_chosen_domain: bool) -> bool:
        """Places the slots from index `depth` on, and tells whether it could.

        `allowed` limits the nodes for further slots of the same member as the previous slot.
        `has_chosen_domain` says that the previous pick fixed the domain of an affinity.
        """
        if depth == len(self._slots):
            return True
        slot, rest = self._slots[depth], self._slots[depth:]
        if is_next_member := depth and slot.member != self._slots[depth - 1].member:
            allowed = self._usable
        if (has_chosen_domain or is_next_member) and (reason := self._why_impossible(rest)):
            self._record_failure(depth, reason)
            return False
        search = self._search_for(slot, depth, self._usable)
        left = search.candidates & allowed
        if undecided := self._undecided_affinities(slot.member):
            left &= ~self._avoided & np.logical_and.reduce(
                [self._viable_first_nodes(x, rest) for x in undecided]
            )
        while left.any():
            if self._effort <= 0 or self._dead_ends_left <= 0 or time.monotonic() > self._deadline:
                raise _GaveUp
            self._effort -= 1
            node = self._best(slot, search, left)
            if undecided and self._first_domain is None:
                kinds = self._rules[undecided[0]].domains.kind_of_node
                self._first_domain = kinds == kinds[node.row]
            savepoint, is_placed = self._draft.savepoint(), False
            if (vetoed := self._pick(slot, node, search)) is not None:
                left = left & ~vetoed
                continue
            try:
                if is_placed := self._place_from(depth + 1, allowed, bool(undecided)):
                    return True
            finally:
                if not is_placed:
                    self._unpick()
                    self._draft.roll_back(savepoint)
            self._dead_ends_left -= 1
            # A member's slots are alike, so what failed for this one would for the later ones.
            others = ~(self._interchangeable_with(node) & left)
            allowed, left = allowed & others, left & others
        return False

    def _search_for(self, slot: Slot, depth: int, among: Mask) -> Search:
        """Returns a search whose candidates pass the slot's filters and its stack's rules."""
        member, move = self._members[slot.member], self._moves.get(slot.id)
        request = replace(member.request, instance_uuids=(slot.id,), slot_move=move)
        search = self._engine.search(self._draft, request)
        search.candidates = among & self._usable
        counts = member.chain.narrow(search)
        if not search.candidates.any():
            refusal = member.chain.refusal(counts, search)
            why = refusal.in_words(with_preamble=False) if counts else "No host is up."
            self._record_failure(depth, f"There is no room for member {member.name!r}: {why}")
        for id in member.group_ids:
            search.candidates = search.candidates & (self._rules[id].capacity() >= 1)
            if not search.candidates.any():
                rule = self._rule_names[id]
                self._record_failure(
                    depth, f"Every host that suits member {member.name!r} would break {rule}."
                )
        return search

    def _best(self, slot: Slot, search: Search, among: Mask) -> HostState:
        search.candidates = among
        self._members[slot.member].chain.shortlist(search)
        if self._packs:
            rows = np.flatnonzero(search.candidates)
            return self._fleet.nodes[int(rows[tightest(search).argmax()])]
        return self._engine.rank(search).best(1)[0]

    def _pick(self, slot: Slot, node: HostState, search: Search) -> Mask | None:
        """Puts the slot on the node. If the last step vetoes that, returns the refused nodes."""
        chain, savepoint = self._members[slot.member].chain, self._draft.savepoint()
        vetoed = chain.try_pick(node, search, lambda: self._add(slot, node, search))
        if vetoed is None:
            search.memo.clear()
        elif step := chain.vetoer:
            self._unpick()
            self._draft.roll_back(savepoint)
            why = f"{step.name} refuses it (needs {step.requirement(search.request)})."
            self._record_failure(
                len(self._placed), f"There is no room for member {slot.member!r}: {why}"
            )
        return vetoed

    def _add(self, slot: Slot, node: HostState, search: Search) -> None:
        member, booking = self._members[slot.member], Booking(self._draft, search.request)
        claim = member.chain.amend(booking.claim_for(search.instance_uuid, node), node, search)
        self._placed.append(as_claimed(slot, with_groups(claim, node, member.groups)))
        self._count(slot, node, 1)
        groups = self._draft.cache.groups.news_in([*member.chain.groups(search), *member.groups])
        self._draft.add([self._placed[-1], *groups])

    def _unpick(self) -> None:
        """Forgets the last pick. The caller must then roll the draft back."""
        slot = self._placed.pop()
        if slot.node_key and (node := self._fleet.get(slot.node_key)):
            self._count(slot, node, -1)

    def _count(self, slot: Slot, node: HostState, change: int) -> None:
        """Adds to or takes from the count of members that the slot's rules have on the node.

        Call this before changing the draft. A rule may count its members afresh from the draft, and
        would otherwise count the change twice.
        """
        for id in self._members[slot.member].group_ids:
            self._rules[id].occupancy.add([node], change)

    def _record_failure(self, depth: int, reason: str) -> None:
        """Keeps the reason of the failure that got furthest, which is the one to report."""
        if depth > self._deepest:
            self._deepest, self._reason = depth, reason

    # Pruning

    def _room_for(self, name: str) -> Column:
        """Returns an upper bound on how many of the member's slots each node can take."""
        slot = next(slot for slot in self._slots if slot.member == name)
        search = self._search_for(slot, 0, self._usable)
        # Steps that count by fitting guests stop at the size of the request.
        count = self._hold.member(name).count
        for_all = replace(search.request, instance_uuids=(slot.id,) * count)
        search = dataclasses.replace(search, request=for_all)
        return np.minimum(self._members[name].chain.room(search), count)

    def _difficulty(self, slot: Slot) -> tuple[float, ...]:
        """Returns a sort key that puts members with little room first, and then large ones."""
        member, room = self._members[slot.member], self._room[slot.member]
        flavor = member.request.flavor
        return (
            room.sum() >= 2 * len(self._slots),
            -flavor.memory_mb,
            -flavor.vcpus,
            self._order[slot.member],
            slot.number,
        )

    def _needs(self, slots: Sequence[Slot], id: str = "") -> list[tuple[str, int, Column]]:
        """Returns each member's name, its number of these slots, and its room under its rules.

        With `id`, only the members of that group are returned.
        """
        needs = []
        for name, count in collections.Counter(slot.member for slot in slots).items():
            if not id or id in self._members[name].group_ids:
                limits = (self._rules[each].capacity() for each in self._members[name].group_ids)
                needs.append((name, count, functools.reduce(np.minimum, limits, self._room[name])))
        return needs

    def _why_impossible(self, slots: Sequence[Slot]) -> str:
        """Returns a reason if counting shows that the slots cannot all be placed, or else ""."""
        needs = self._needs(slots)
        for id, rule in self._rules.items():
            own = [need for need in needs if id in self._members[need[0]].group_ids]
            if isinstance(rule, Apart) and own:
                each = [(count, room) for _, count, room in own]
                each.append((sum(count for count, _ in each), np.sum([x for _, x in each], 0)))
                is_met = all((rule.total(room) or 0) >= count for count, room in each)
                is_met |= rule.domains.overlap
            else:
                is_met = not (own and rule.couples_nodes()) or bool(
                    self._viable_first_nodes(id, slots).any()
                )
            if not is_met:
                return f"Too few hosts have room to satisfy {self._rule_names[id]}."
        for name, count, room in needs:
            if room.sum() < count:
                rules = map(self._rule_names.get, self._members[name].group_ids)
                under = "".join(f", under {rule_name}" for rule_name in rules)
                fitting = counted(int(room.sum()), "slot")
                return f"There is room for only {fitting} of member {name!r}{under}."
        return ""

    def _undecided_affinities(self, name: str) -> list[str]:
        """Returns the ids of the member's affinities whose domain the next pick decides."""
        rules = ((id, self._rules[id]) for id in self._members[name].group_ids)
        return [id for id, rule in rules if isinstance(rule, Together) and rule.couples_nodes()]

    def _viable_first_nodes(self, id: str, slots: Sequence[Slot]) -> Mask:
        """Returns the nodes whose domain has room for each member of the affinity, and for all."""
        reach, viable = self._rules[id].domains.within_reach, self._usable.copy()
        total: collections.Counter[str] = collections.Counter()
        for name, count, room in self._needs(slots, id):
            viable &= reach(room) >= count
            request = self._members[name].request
            for resource, amount in request.demand.resources.items():
                total[resource] += count * min(
                    amount, request.demand.on_node(False).get(resource, 0)
                )
        if not any(getattr(step, "ratio_key", None) for step in self._steps):
            for name, amount in total.items():
                viable &= reach(np.clip(self._fleet.resource_usage(name).free, 0, amount)) >= amount
        return viable

    @functools.cached_property
    def _steps(self) -> list[Filter]:
        return [step for member in self._members.values() for step in member.chain.steps]

    def _interchangeable_with(self, node: HostState) -> Mask:
        """Returns the nodes that could swap with this one in any placement, itself included."""
        fleet, used = self._fleet, [self._fleet.get(x.node_key) for x in self._placed if x.node_key]
        is_plain = all(not member.request.hardware for member in self._members.values())
        if node in used or not is_plain or any(s.looks_across_nodes for s in self._steps):
            return fleet.mask_of([node])
        resources = {
            name
            for member in self._members.values()
            for name in node.resources_for(member.request.demand)
        }
        columns = [*self._room.values(), fleet.figures.num_instances]
        columns += (fleet.resource_usage(name).free for name in resources)
        columns.append(fleet.categories("aggregates", _aggregate_ids).codes.astype(np.float64))
        for rule in self._rules.values():
            domains = rule.domains
            is_alone = domains.gather(domains.totals(np.ones(len(fleet)))) == 1
            columns.append(np.where(is_alone & rule.unoccupied(), -1, domains.kind_of_node))
        alike: Mask = np.logical_and.reduce([column == column[node.row] for column in columns])
        return alike & ~fleet.mask_of(filter(None, used))


def _aggregate_ids(node: HostState) -> tuple[str, ...]:
    return tuple(aggregate.id for aggregate in node.aggregates)
