"""Keeps track of which holds need looking at, and does that a small piece at a time."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from scheduler_worker.engine.engine import Engine
from scheduler_worker.model.holds import Hold, Member, Slot
from scheduler_worker.planning.holds.adoption import live_strays
from scheduler_worker.planning.holds.judging import Verdicts, judge, slots_in_breach
from scheduler_worker.planning.holds.relocation import find_nodes, free_count
from scheduler_worker.planning.holds.watch import FleetWatch
from scheduler_worker.plugin import Mask
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft

# Calls wait while a piece of work runs, so one judges and moves no more slots than this.
_JUDGED_AT_A_TIME, _MOVED_AT_A_TIME = 100, 8
# Some changes are not watched, such as those that only a site's own filter reads.
_SEARCH_AGAIN_SECONDS = 300
_RATIO_KEYS = ("cpu_allocation_ratio", "ram_allocation_ratio", "disk_allocation_ratio")


class _Search(NamedTuple):
    """When a search for a hold's short slots last found nothing."""

    round: int
    at: float


class Findings(NamedTuple):
    # New versions of some short slots, each on a node that would take it.
    moved: list[Slot]
    # Nothing was found, but a search that moves more of the hold's slots at once might succeed.
    needs_long_search: bool = False


class SlotReconciler:
    """It changes no record, and so needs no lock. `service/holds/upkeep.py` stores what it finds.

    A slot with nowhere to go stays where it is. So a worker that has missed some reports may move a
    slot needlessly, but never loses one.
    """

    def __init__(self) -> None:
        self._watch = FleetWatch()
        self._holds_seen, self._known_ids, self._resources = -1, set[str](), set[str]()
        self._hold_ids_by_group: dict[str, list[str]] = {}
        # By hold, the slots that are to be judged, and those that could not be judged yet.
        self._to_judge: dict[str, dict[str, None]] = {}
        self._in_doubt: dict[str, dict[str, None]] = {}
        self._to_check_rules: set[str] = set()
        self._to_check_strays: set[str] = set()
        self._last_search: dict[str, _Search] = {}

    def notice(self, cache: HostCache, now: float) -> None:
        """Take in what has changed since the last time. That is quick if little has."""
        self._notice_holds(cache)
        hinted = map(cache.holds.named, _emptying(cache.fleet.new_hold_hints))
        self._to_check_strays.update(hold.id for hold in hinted if hold)
        for group_id in _emptying(cache.members.joined_without_slot):
            self._to_check_rules.update(self._hold_ids_by_group.get(group_id, ()))
        self._suspect(filter(None, map(cache.slots.get, _emptying(cache.slots.to_judge))))
        if cache.holds:
            self._notice_fleet(cache, now)
        for hold_id, slot_ids in self._in_doubt.items():
            self._to_judge.setdefault(hold_id, {}).update(slot_ids)

    def holds_to_judge(self) -> set[str]:
        return self._to_judge.keys() | self._to_check_rules

    def holds_to_search(self, cache: HostCache, now: float) -> list[str]:
        """Those that are short and may have somewhere to go, the longest waiting first."""
        due = [id for id in cache.slots.holds_that_are_short() if self._has_news(id, now)]
        return sorted(due, key=lambda id: self._last_search.get(id, _Search(0, 0)))

    def holds_with_strays(self, cache: HostCache, now: float) -> list[str]:
        """A hold stays among these until its strays have been adopted."""
        holds = filter(None, map(cache.holds.get, self._to_check_strays))
        self._to_check_strays = {hold.id for hold in holds if live_strays(cache, hold, now)}
        return sorted(self._to_check_strays)

    def has_work_for(self, hold_id: str, cache: HostCache, now: float) -> bool:
        if hold_id in self._to_judge or hold_id in self._to_check_rules:
            return True
        hold = cache.holds.get(hold_id)
        is_due = cache.slots.short_count(hold_id) > 0 and self._has_news(hold_id, now)
        return hold is not None and is_due and bool(self._worth_trying(cache, hold, now))

    def is_in_doubt(self, hold_id: str) -> bool:
        """Whether it has a slot on a node of which this worker's report is missing, or behind."""
        return hold_id in self._in_doubt

    def judge_some(self, engine: Engine, draft: Draft, hold_id: str) -> bool:
        """Note which of the hold's slots are short. Says whether more are left to judge."""
        cache, hold = draft.cache, draft.cache.holds.get(hold_id)
        waiting = self._to_judge.pop(hold_id, {})
        doubtful = self._in_doubt.pop(hold_id, {})
        if hold and waiting:
            ids = list(itertools.islice(waiting, _JUDGED_AT_A_TIME))
            for id in ids:
                del waiting[id]
                doubtful.pop(id, None)
            if doubtful:
                self._in_doubt[hold_id] = doubtful
            slots = [slot for slot in map(cache.slots.get, ids) if slot and slot.is_free]
            self._note(judge(engine, draft, hold, slots), cache, hold)
            if waiting:
                self._to_judge[hold_id] = waiting
                return True
        if hold and hold_id in self._to_check_rules and (slots := slots_in_breach(draft, hold)):
            self._note(judge(engine, draft, hold, slots, are_in_breach=True), cache, hold)
        self._to_check_rules.discard(hold_id)
        return False

    def search(self, engine: Engine, draft: Draft, hold_id: str) -> Findings:
        """Look for nodes for a few of the hold's short slots, unless nothing has changed for it."""
        cache, hold = draft.cache, draft.cache.holds.get(hold_id)
        if not (hold and self._has_news(hold_id, draft.now)):
            return Findings([])
        self._notice_fleet(
            cache, draft.now
        )  # so that a later gain is one over what this search saw
        findings = Findings([])
        if slots := self._worth_trying(cache, hold, draft.now):
            among = cache.fleet.is_up(draft.now)
            moved = find_nodes(engine, draft, hold, slots, among, _MOVED_AT_A_TIME)
            unused = cache.slots.short_count(hold.id) + free_count(hold, draft)
            findings = Findings(moved, not moved and bool(hold.rules) and unused > _MOVED_AT_A_TIME)
        if not findings.moved:
            self._last_search[hold_id] = _Search(self._watch.round, draft.now)
        return findings

    def _notice_fleet(self, cache: HostCache, now: float) -> None:
        for node in self._watch.look(cache, now, self._resources):
            self._suspect(cache.slots.charged_to(node.key))

    def _suspect(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self._to_judge.setdefault(slot.hold_id, {})[slot.id] = None
            self._to_check_rules.add(slot.hold_id)

    def _notice_holds(self, cache: HostCache) -> None:
        if self._holds_seen == cache.holds.version:
            return
        self._holds_seen = cache.holds.version
        ids = {hold.id for hold in cache.holds}
        self._to_check_strays |= ids - self._known_ids
        self._known_ids, self._hold_ids_by_group = ids, {}
        for hold in cache.holds:
            for group_id in {id for member in hold.members for id in member.group_ids}:
                self._hold_ids_by_group.setdefault(group_id, []).append(hold.id)
        self._last_search = {id: last for id, last in self._last_search.items() if id in ids}
        demands = (member.spec.demand for hold in cache.holds for member in hold.members)
        self._resources = {name for x in demands for name in (*x.on_node(True), *x.on_node(False))}

    def _note(self, verdicts: Verdicts, cache: HostCache, hold: Hold) -> None:
        for slot in verdicts.short:
            if cache.slots.state_of(slot) != "short" or slot.node_key is None:
                self._last_search.pop(hold.id, None)
            cache.slots.judge(slot, is_short=True)
        for slot in verdicts.sound:
            cache.slots.judge(slot, is_short=False)
        if verdicts.in_doubt:
            self._in_doubt.setdefault(hold.id, {}).update((x.id, None) for x in verdicts.in_doubt)

    def _has_news(self, hold_id: str, now: float) -> bool:
        last = self._last_search.get(hold_id)
        return self._is_overdue(last, now) or (
            last is not None and self._watch.last_gain > last.round
        )

    @staticmethod
    def _is_overdue(last: _Search | None, now: float) -> bool:
        return last is None or abs(now - last.at) > _SEARCH_AGAIN_SECONDS

    def _worth_trying(self, cache: HostCache, hold: Hold, now: float) -> list[Slot]:
        """A few short slots, of every member that may have somewhere to go."""
        last, names = self._last_search.get(hold.id), {member.name for member in hold.members}
        # Without groups, only a node that has gained something can take a slot that it would not.
        if last and not self._is_overdue(last, now) and not any(x.group_ids for x in hold.members):
            gained = self._watch.gained_since(last.round)
            names = {x.name for x in hold.members if _any_has_room(cache, gained, x)}
        by_member: dict[str, list[Slot]] = {name: [] for name in sorted(names)}
        for slot in cache.slots.short_of(hold.id) if names else ():
            if (own := by_member.get(slot.member)) is not None and len(own) < _MOVED_AT_A_TIME:
                own.append(slot)
            if all(len(each) == _MOVED_AT_A_TIME for each in by_member.values()):
                break
        # Each member gets a turn, so that one with nowhere to go does not hide the others.
        in_turns = filter(None, itertools.chain(*itertools.zip_longest(*by_member.values())))
        return list(itertools.islice(in_turns, max(_MOVED_AT_A_TIME, len(by_member))))


def _any_has_room(cache: HostCache, nodes: Mask, member: Member) -> bool:
    """An aggregate's own ratio may allow more than the columns say, so any such ratio is a yes."""
    fleet, demand = cache.fleet, member.spec.demand
    if len(nodes) != len(fleet) or any(map(fleet.has_metadata_key, _RATIO_KEYS)):
        return True
    for name, amount in demand.resources.items():
        if amount == demand.on_node(False).get(name):
            nodes = nodes & (fleet.resource_usage(name).free >= amount)
    return bool(nodes.any())


def _emptying(names: set[str]) -> Iterable[str]:
    taken = list(names)
    names.clear()
    return taken
