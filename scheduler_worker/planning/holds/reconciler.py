"""Finds other nodes for the free slots that their own can no longer honour."""

import collections
import contextlib
from collections.abc import Callable

import numpy as np

from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters.rules import division
from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.model.holds import Hold, Slot, StackRule
from scheduler_worker.model.limits import MAX_STACK_INSTANCES
from scheduler_worker.model.records import Claim
from scheduler_worker.planning.holds.search import (
    SearchResult,
    StackSearch,
    brief_effort,
)
from scheduler_worker.plugin import HostState, Mask
from scheduler_worker.state.claims.attempts import report_predates_claim
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.fleet import Change

# Calls wait meanwhile. The others count as short until the next round.
_MOVES_AT_A_TIME = 1_000


class SlotReconciler:
    """A slot with nowhere to go stays, so that it has the first call on its node's room.

    Thus a worker that has missed some reports may move a slot needlessly, but never loses one.
    """

    def __init__(self, engine: Engine, draft: Draft) -> None:
        self._engine, self._draft = engine, draft
        self._cache, self._fleet = draft.cache, draft.cache.fleet
        self._is_up = self._fleet.is_up(draft.now)
        self._is_overbooked = self._fleet.derive("overbooked", _is_overbooked, Change.USAGE) > 0
        self._moves_left = _MOVES_AT_A_TIME

    def mend(self, closed: Mask | None = None) -> None:
        """Leaves the moves in the draft, and notes what is short. `closed` nodes are as if down."""
        book, draft = self._cache.holds, self._draft
        if closed is not None:
            self._is_up = self._is_up & ~closed
        holds = self._suspects()
        book.in_doubt, start, new = set(), draft.savepoint(), list[Claim]()
        homeless = {hold.id: self._evict(hold) for hold in holds}
        for hold in holds:
            new += self._relocate(hold, homeless[hold.id]) if homeless[hold.id] else ()
        draft.roll_back(start)
        draft.remove([old for claim in new for old in self._cache.claims.of_group(claim.slot)])
        draft.add(new)
        book.short = {slot for slots in homeless.values() for slot in slots}
        book.short -= {Slot.parse(claim.slot) for claim in new}
        book.mended_at = self._fleet.changes.latest[Change.USAGE]
        book.changed.clear()

    def _suspects(self) -> list[Hold]:
        book, fleet = self._cache.holds, self._fleet
        is_odd, changed = (
            ~self._is_up,
            fleet.changes.rows_since(book.mended_at, Change.USAGE, len(fleet)),
        )
        is_odd[changed] |= self._is_overbooked[changed]
        is_odd[fleet.changes.rows_since(book.mended_at, Change.FACTS, len(fleet))] = True
        nodes = (fleet.nodes[row] for row in np.flatnonzero(is_odd).tolist())
        claims = (c for n in nodes if n.free_slots for c in self._cache.claims.on_node(n.key))
        ids = {Slot.parse(claim.slot).hold_id for claim in claims if claim.slot}
        ids |= book.changed | book.in_doubt | {slot.hold_id for slot in book.short}
        return [hold for hold in map(book.get, sorted(ids)) if hold]

    def _evict(self, hold: Hold) -> list[Slot]:
        """Take the slots that cannot stay out of the draft."""
        claims, fleet = self._cache.claims, self._fleet
        rules = hold.rules_by_group().items()
        torn = {name for id, rule in rules if self._is_broken(id, rule) for name in rule.members}
        suitable = [self._suitable(hold, at) for at in range(len(hold.members))]
        homeless, doubtful = [], {}
        for slot in hold.slots():
            if not (held := claims.of_group(slot.id)):
                homeless.append(slot)
            elif not held[0].slot:
                continue
            elif not (node := fleet.get(held[0].node_key)):
                if len(fleet) < self._cache.fleet_size.hosts_up:  # it may be about to report
                    self._cache.holds.in_doubt.add(hold.id)
                else:
                    homeless.append(slot)
            elif not suitable[slot.member][node.row]:
                homeless.append(slot)
            elif hold.members[slot.member].name in torn or self._is_overbooked[node.row]:
                if any(report_predates_claim(claim, node) for claim in claims.on_node(node.key)):
                    self._cache.holds.in_doubt.add(hold.id)
                else:
                    doubtful[slot] = node.key
        # On a node that is out of the running, only a slot's places in groups matter.
        self._lift(
            [*doubtful, *(x for x in homeless if hold.rules or hold.members[x.member].groups)]
        )
        for slot, key in doubtful.items():
            if not self._search(hold, [slot], lambda search: search.check({slot: key})):  # noqa: B023
                homeless.append(slot)
        return homeless

    def _relocate(self, hold: Hold, homeless: list[Slot]) -> list[Claim]:
        """Together if there are rules, with the hold's other free slots if need be, or singly."""
        if hold.rules:
            is_free = lambda slot: any(c.slot for c in self._cache.claims.of_group(slot.id))  # noqa: E731
            others = list(filter(is_free, hold.slots()))
            for slots in (homeless, homeless + others)[: 1 + bool(others)]:
                savepoint = self._draft.savepoint()
                self._lift(slots)
                if found := self._place(hold, slots):
                    return found
                self._draft.roll_back(savepoint)
        found, hopeless = [], set()
        for slot in homeless:
            if slot.member not in hopeless:
                found += (placed := self._place(hold, [slot]))
                hopeless |= set() if placed else {slot.member}
        return found

    def _place(self, hold: Hold, slots: list[Slot]) -> list[Claim]:
        if len(slots) > min(self._moves_left, MAX_STACK_INSTANCES):
            return []
        effort, among = brief_effort(len(slots)), self._is_up
        found = self._search(hold, slots, lambda search: search.run(effort, among))
        self._moves_left -= len(found)
        return found

    def _search(
        self, hold: Hold, slots: list[Slot], how: Callable[[StackSearch], SearchResult]
    ) -> list[Claim]:
        savepoint = self._draft.savepoint()
        with contextlib.suppress(SchedulerError):  # such as a plug-in's: the hold then is short
            return how(StackSearch(self._engine, self._draft, hold, slots)).claims
        self._draft.roll_back(savepoint)
        return []

    def _lift(self, slots: list[Slot]) -> None:
        self._draft.remove([c for slot in slots for c in self._cache.claims.of_group(slot.id)])

    def _suitable(self, hold: Hold, at: int) -> Mask:
        with contextlib.suppress(SchedulerError):
            search = self._engine.search(self._draft, hold.members[at].request)
            return self._is_up & self._engine.chain(search).eligible(search)
        return self._is_up

    def _is_broken(self, id: str, rule: StackRule) -> bool:
        domains = division(rule.key)(self._fleet)
        claims = self._cache.claims.of_group(id)
        nodes = ((claim.instance_uuid, self._fleet.get(claim.node_key)) for claim in claims)
        places = {(uuid, name) for uuid, node in nodes if node for name in domains.of(node) or [""]}
        counts = collections.Counter(name for _, name in places)
        if rule.policy == "affinity":
            return len(counts) > 1 or "" in counts
        return max(counts.values(), default=0) > rule.max_server_per_host or "" in counts


def _is_overbooked(node: HostState) -> bool:
    if not node.free_slots:
        return False
    resource_usage = node.resource_usage()
    return (
        node.hardware_overbooked
        or (node.is_bare_metal and node.num_instances > 1)
        or any(name not in resource_usage or resource_usage[name].free < 0 for name in node.held)
    )
