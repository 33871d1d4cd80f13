"""Finds nodes for a hold's slots together: a depth-first search on a draft, best weight first.

Each pick goes through the member's own chain, so every filter has its say. The search leaves
out only what cannot work, by counting room, and what is a mirror image of something that failed.
"""

import collections
import functools
import math
import time
from collections.abc import Sequence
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
from scheduler_worker.planning.moves.relocation import tightest
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search
from scheduler_worker.state.draft import Draft

# The most picks of a search, and its longest time.
EFFORT, SECONDS = 20_000, 20
# A start is given up after so many dead ends, until so many starts have been.
_PATIENCE, _STARTS = 10, 20


def brief_effort(slots: int) -> int:
    """For a search that calls wait for."""
    return slots + 50


def chain_for_slots(engine: Engine, request: Request) -> FilterChain:
    """A slot is not being built, so the limit on builds does not hold for it."""
    return engine.driver.chain(request).only(lambda step: not isinstance(step, IoOpsFilter))


def as_claimed(slot: Slot, claim: Claim) -> Slot:
    """The slot, put where the engine would put an instance, and taking what that would take."""
    return replace(
        slot,
        node_key=claim.node_key,
        usage=claim.usage,
        group_ids=claim.group_ids,
        labels=claim.labels,
        report_timestamp=claim.report_timestamp,
        placed_at=claim.created_at,
    )


class SearchResult(NamedTuple):
    """The slots are in the draft, each on its node. If there are none, `reason` says why."""

    slots: list[Slot]
    reason: str = ""
    # No placement exists.
    is_proven: bool = False


class _Part(NamedTuple):
    """A member, ready to be placed."""

    name: str
    request: Request
    chain: FilterChain
    groups: tuple[Group, ...]

    @property
    def group_ids(self) -> list[str]:
        return [group.id for group in self.groups]


class _GaveUp(Exception):
    pass


class StackSearch:
    """One search. It raises what a decision would for a request that is itself at fault."""

    def __init__(self, engine: Engine, draft: Draft, hold: Hold, slots: Sequence[Slot]) -> None:
        self._engine, self._draft, self._hold = engine, draft, hold
        self._fleet = draft.cache.fleet
        self._is_up = self._fleet.is_up(draft.now)
        self._parts: dict[str, _Part] = {}
        wanted = {slot.member for slot in slots}
        for member in (each for each in hold.members if each.name in wanted):
            request = engine.prefilter(Request.of(member.spec, ""), draft.cache)
            engine.driver.check_policy(request)
            chain, groups = chain_for_slots(engine, request), hold.groups_of(member.name)
            self._parts[member.name] = _Part(member.name, request, chain, groups)
        self._slots = list(slots)
        self._order = {name: position for position, name in enumerate(self._parts)}
        self._titles = {rule.group.id: str(rule) for rule in hold.rules}
        nobody = engine.search(draft, request)
        by_id = {group.id: group for part in self._parts.values() for group in part.groups}
        self._rules = {id: stack_rule(nobody, group) for id, group in by_id.items()}
        self._placed: list[Slot] = []
        self._deepest, self._reason = -1, ""

    def check(self, slots: Sequence[Slot]) -> SearchResult:
        """Put each slot on the node that it names, in this order, if that can be done."""
        start, placed_before = self._draft.savepoint(), len(self._placed)
        for depth, slot in enumerate(slots):
            node = self._fleet.get(slot.node_key) if slot.node_key else None
            booking, search = self._narrowed(slot, depth, self._fleet.mask_of(filter(None, [node])))
            if not (node and search.candidates.any()):
                while len(self._placed) > placed_before:
                    self._unpick()
                self._draft.roll_back(start)
                return SearchResult([], self._reason)
            self._pick(slot, node, booking, search)
        return SearchResult(self._placed[placed_before:])

    def run(self, effort: int, among: Mask | None = None) -> SearchResult:
        self._effort, self._is_up = effort, self._is_up if among is None else among
        self._deadline = time.monotonic() + SECONDS
        self._room = {name: self._room_for(name) for name in self._parts}
        if self._reason or (reason := self._why_hopeless(self._slots)):
            return SearchResult([], self._reason or reason, is_proven=True)
        self._slots.sort(key=self._difficulty)
        # Spreading, as weighers do, may not fit where packing would. And a domain that a first
        # pick binds the others to may be a bad one, which would take long to prove.
        avoided = nowhere = self._fleet.mask_of(())
        for _ in range(_STARTS):
            for packs in False, True:
                if self._start(avoided, packs, _PATIENCE):
                    return SearchResult(self._placed)
                if self._is_exhausted and not avoided.any():
                    return SearchResult([], self._reason, is_proven=True)
                if not packs:
                    tried = self._first_domain
            if tried is None or self._is_exhausted:
                break
            avoided = avoided | tried
        if self._start(nowhere, False, math.inf):
            return SearchResult(self._placed)
        return SearchResult([], self._reason, is_proven=self._is_exhausted)

    # The search

    def _start(self, avoided: Mask, packs: bool, patience: float) -> bool:
        """`avoided` are the nodes that may not be the first of an affinity."""
        self._avoided, self._packs, self._patience = avoided, packs, patience
        self._first_domain: Mask | None = None
        try:
            self._is_exhausted = not self._descend(0, self._is_up, has_bound=False)
        except _GaveUp:
            self._is_exhausted = False
            return False
        return not self._is_exhausted

    def _descend(self, depth: int, allowed: Mask, has_bound: bool) -> bool:
        """Place the slots from `depth` on. `allowed` is for those of the last one's member."""
        if depth == len(self._slots):
            return True
        slot, rest = self._slots[depth], self._slots[depth:]
        if is_next_member := depth and slot.member != self._slots[depth - 1].member:
            allowed = self._is_up
        if (has_bound or is_next_member) and (reason := self._why_hopeless(rest)):
            self._note(depth, reason)
            return False
        booking, search = self._narrowed(slot, depth, self._is_up)
        left = search.candidates & allowed
        if unbound := self._unbound(slot.member):
            left &= ~self._avoided & np.logical_and.reduce([self._starts(x, rest) for x in unbound])
        while left.any():
            if self._effort <= 0 or self._patience <= 0 or time.monotonic() > self._deadline:
                raise _GaveUp
            self._effort -= 1
            node = self._best(slot, search, left)
            if unbound and self._first_domain is None:
                kinds = self._rules[unbound[0]].domains.kind_of_node
                self._first_domain = kinds == kinds[node.row]
            savepoint, is_placed = self._draft.savepoint(), False
            self._pick(slot, node, booking, search)
            try:
                if is_placed := self._descend(depth + 1, allowed, bool(unbound)):
                    return True
            finally:
                if not is_placed:
                    self._unpick()
                    self._draft.roll_back(savepoint)
            self._patience -= 1
            # A member's slots are alike, so what failed for this one would for the later ones.
            others = ~(self._like(node) & left)
            allowed, left = allowed & others, left & others
        return False

    def _narrowed(self, slot: Slot, depth: int, among: Mask) -> tuple[Booking, Search]:
        part = self._parts[slot.member]
        booking = Booking(self._draft, replace(part.request, instance_uuids=(slot.id,)))
        search = booking.search()
        search.candidates = among & self._is_up
        counts = part.chain.narrow(search)
        if not search.candidates.any():
            refusal = part.chain.refusal(counts, search)
            why = refusal.in_words(with_preamble=False) if counts else "No host is up."
            self._note(depth, f"There is no room for member {part.name!r}: {why}")
        for id in part.group_ids:
            search.candidates = search.candidates & (self._rules[id].capacity() >= 1)
            if not search.candidates.any():
                self._note(depth, f"No host for member {part.name!r} keeps {self._titles[id]}.")
        return booking, search

    def _best(self, slot: Slot, search: Search, among: Mask) -> HostState:
        search.candidates = among
        self._parts[slot.member].chain.shortlist(search)
        if self._packs:
            rows = np.flatnonzero(search.candidates)
            return self._fleet.nodes[int(rows[tightest(search).argmax()])]
        return self._engine.rank(search).best(1)[0]

    def _pick(self, slot: Slot, node: HostState, booking: Booking, search: Search) -> None:
        part = self._parts[slot.member]
        claim = part.chain.amend(booking.claim_for(search.instance_uuid, node), node, search)
        # Every worker fits NUMA guests in the order of their age, so no two may be as old.
        claim = replace(claim, created_at=claim.created_at + 1e-6 * len(self._placed))
        self._placed.append(as_claimed(slot, with_groups(claim, node, part.groups)))
        self._count(slot, node, 1)
        groups = self._draft.cache.groups.news_in([*part.chain.groups(search), *part.groups])
        self._draft.add([self._placed[-1], *groups])
        search.memo.clear()

    def _unpick(self) -> None:
        """The caller rolls the draft back."""
        slot = self._placed.pop()
        if slot.node_key and (node := self._fleet.get(slot.node_key)):
            self._count(slot, node, -1)

    def _count(self, slot: Slot, node: HostState, change: int) -> None:
        """Before the draft changes: that may have a rule count its members afresh."""
        for id in self._parts[slot.member].group_ids:
            self._rules[id].occupancy.add([node], change)

    def _note(self, depth: int, reason: str) -> None:
        if depth > self._deepest:
            self._deepest, self._reason = depth, reason

    # What it need not try

    def _room_for(self, name: str) -> Column:
        """The most that each node could take of the member. Later picks only lessen it."""
        slot = next(slot for slot in self._slots if slot.member == name)
        _, search = self._narrowed(slot, 0, self._is_up)
        # Steps that count by fitting guests stop at the size of the request.
        count = self._hold.member(name).count
        search.request = replace(search.request, instance_uuids=(slot.id,) * count)
        return np.minimum(self._parts[name].chain.room(search), count)

    def _difficulty(self, slot: Slot) -> tuple[float, ...]:
        part, room = self._parts[slot.member], self._room[slot.member]
        flavor = part.request.flavor
        return (
            room.sum() >= 2 * len(self._slots),
            -flavor.memory_mb,
            -flavor.vcpus,
            self._order[slot.member],
            slot.number,
        )

    def _needs(self, slots: Sequence[Slot], id: str = "") -> list[tuple[str, int, Column]]:
        """For each member, or each of one rule: how many are left, and its room under its rules."""
        needs = []
        for name, count in collections.Counter(slot.member for slot in slots).items():
            if not id or id in self._parts[name].group_ids:
                limits = (self._rules[each].capacity() for each in self._parts[name].group_ids)
                needs.append((name, count, functools.reduce(np.minimum, limits, self._room[name])))
        return needs

    def _why_hopeless(self, slots: Sequence[Slot]) -> str:
        needs = self._needs(slots)
        for id, rule in self._rules.items():
            own = [need for need in needs if id in self._parts[need[0]].group_ids]
            if isinstance(rule, Apart) and own:
                each = [(count, room) for _, count, room in own]
                each.append((sum(count for count, _ in each), np.sum([x for _, x in each], 0)))
                is_met = all((rule.total(room) or 0) >= count for count, room in each)
                is_met |= rule.domains.overlap
            else:
                is_met = not (own and rule.couples_nodes()) or bool(self._starts(id, slots).any())
            if not is_met:
                return f"Too few hosts have room to keep {self._titles[id]}."
        for name, count, room in needs:
            if room.sum() < count:
                rules = map(self._titles.get, self._parts[name].group_ids)
                under = "".join(f", under {title}" for title in rules)
                return f"There is room for only {room.sum():.0f} of member {name!r}{under}."
        return ""

    def _unbound(self, name: str) -> list[str]:
        """The member's affinities whose domain the next pick decides."""
        rules = ((id, self._rules[id]) for id in self._parts[name].group_ids)
        return [id for id, rule in rules if isinstance(rule, Together) and rule.couples_nodes()]

    def _starts(self, id: str, slots: Sequence[Slot]) -> Mask:
        """The nodes whose domain has room for each member of the affinity, and for their sum."""
        reach, starts = self._rules[id].domains.within_reach, self._is_up.copy()
        total: collections.Counter[str] = collections.Counter()
        for name, count, room in self._needs(slots, id):
            starts &= reach(room) >= count
            request = self._parts[name].request
            for resource, amount in request.demand.resources.items():
                total[resource] += count * min(
                    amount, request.demand.on_node(False).get(resource, 0)
                )
        if not any(getattr(step, "ratio_key", None) for step in self._steps):
            for name, amount in total.items():
                starts &= reach(np.clip(self._fleet.resource_usage(name).free, 0, amount)) >= amount
        return starts

    @functools.cached_property
    def _steps(self) -> list[Filter]:
        return [step for part in self._parts.values() for step in part.chain.steps]

    def _like(self, node: HostState) -> Mask:
        """The node, and those that could swap with it in any placement."""
        fleet, used = self._fleet, [self._fleet.get(x.node_key) for x in self._placed if x.node_key]
        is_plain = all(not part.request.hardware for part in self._parts.values())
        if node in used or not is_plain or any(s.looks_across_nodes for s in self._steps):
            return fleet.mask_of([node])
        resources = {
            name
            for part in self._parts.values()
            for name in node.resources_for(part.request.demand)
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
