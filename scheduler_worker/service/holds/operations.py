"""Making, changing, showing and ending holds."""

import contextlib
import dataclasses
import functools
import heapq
import logging
from collections.abc import Sequence

from msgspec.structs import replace

from scheduler_worker.bus.rpc import arrival
from scheduler_worker.engine.engine import Engine
from scheduler_worker.model.errors import (
    InvalidRequest,
    NoValidHost,
    SchedulerError,
    SchedulerUnavailable,
)
from scheduler_worker.model.holds import Hold, Slot, kept_by
from scheduler_worker.model.limits import MAX_HOLDS
from scheduler_worker.planning.holds.adoption import pass_over_strays
from scheduler_worker.planning.holds.booking import book_plain, new_id, resize, with_groups_of
from scheduler_worker.planning.holds.search import (
    EFFORT,
    SECONDS,
    SearchResult,
    StackSearch,
    brief_effort,
)
from scheduler_worker.service.holds.describing import Json, describe, summary
from scheduler_worker.service.holds.upkeep import HoldUpkeep
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft

LOG = logging.getLogger(__name__)

# How many long searches to try, if others keep taking the room before it can be checked.
_LONG_SEARCHES = 3


class _NeedsLongSearch(Exception):
    """The stack takes a longer search than calls should wait for."""


@dataclasses.dataclass
class _Change:
    """One `hold set`, and what it takes to undo it if its commit fails."""

    name: str
    until: float | None
    count: int | None
    id: str = dataclasses.field(default_factory=new_id)
    hold_before: Hold | None = None
    slots_before: Sequence[Slot] = ()

    def undo(self, cache: HostCache) -> None:
        current = cache.holds.get(self.hold_before.id) if self.hold_before else None
        if current and current.change_id == self.id:
            cache.holds.write({current.id: self.hold_before})
            cache.slots.write({x.id: x for x in self.slots_before if not cache.slots.get(x.id)})


class Holds:
    def __init__(self, scheduler: Scheduler, inspector: Inspector, upkeep: HoldUpkeep) -> None:
        self._scheduler = scheduler
        self._inspector = inspector
        self._upkeep = upkeep

    def create(self, hold: Hold, dry_run: bool = False) -> Json:
        """All of its slots or, with NoValidHost, none."""
        hold = self._as_stored(hold)
        if self._scheduler.bridges.are_expected:  # behind Nova, only a fresh cache may refuse
            with contextlib.suppress(NoValidHost):
                return self._create(hold, dry_run)
            self._scheduler.bridges.refresh(arrival.of_this_call())
        try:
            return self._create(hold, dry_run)
        except NoValidHost as error:
            remark = f"{error.refusal.remark} {self._others_in_the_way(hold)}".strip()
            raise NoValidHost(replace(error.refusal, remark=remark)) from None

    def change(self, name: str, until: float | None, count: int | None) -> Json:
        """Set its end, its number of slots, or both: wholly or not at all."""
        change = _Change(name, until, count)
        self._judge(name)  # so that a hold that shrinks gives up its short slots first
        if self._scheduler.bridges.are_expected:
            with contextlib.suppress(NoValidHost):
                return self._scheduler.committer.run(self._change, change, undo=change.undo)
            self._scheduler.bridges.refresh(arrival.of_this_call())
        return self._scheduler.committer.run(self._change, change, undo=change.undo)

    def delete(self, name: str) -> None:
        ended: list[Hold] = []  # if the transaction is tried again, the hold has gone already

        def end(draft: Draft) -> None:
            ended[:] = ended or [_named(name, draft.cache)]
            draft.remove(ended)

        self._scheduler.committer.run(end)

    def show(self, name: str) -> Json:
        self._judge(name)
        shown, has_unsaved_slots = self._scheduler.owner.run(_show, name)
        # A report may have just freed a slot, and the boot for it may go to any worker.
        if has_unsaved_slots:
            self._scheduler.committer.store_pending_writes()
        return shown

    def page(self, after: str, size: int) -> list[Hold]:
        """The first holds whose names sort after `after`."""
        return self._inspector.look(_page, after, size)

    def summaries(self, holds: Sequence[Hold]) -> list[Json]:
        self._upkeep.judge(hold.id for hold in holds)
        return self._scheduler.owner.run(_summaries, holds)

    def redacted(self, holds: Sequence[Hold]) -> list[Hold]:
        """An earlier release stored each member's whole request, secrets and all."""
        return list(map(self._scheduler.redactor().hold, holds))

    def _judge(self, name: str) -> None:
        """So that a slot which shows as free can be taken."""
        self._upkeep.judge([self._inspector.look(lambda cache, now: _named(name, cache)).id])

    def _as_stored(self, given: Hold) -> Hold:
        """Slots are placed by what is stored, now just as when they have to move later."""
        hold = self._scheduler.redactor().hold(given)
        if dropped := _hint_names(given) - _hint_names(hold):
            LOG.warning(
                "Hold %r goes without the scheduler hints %s. If a plug-in reads them, "
                "list them in [scheduler] stored_keys.",
                hold.name,
                sorted(dropped),
            )
        return hold

    def _create(self, hold: Hold, dry_run: bool) -> Json:
        """Tries a brief search under the lock, and then long ones on a snapshot.

        Most stacks go straight in, which takes no longer than checking a long search would.
        """
        found: list[Slot] = []
        for searches_left in reversed(range(1 + _LONG_SEARCHES)):
            with contextlib.suppress(_NeedsLongSearch):
                undo = functools.partial(_undo_creation, hold)
                return self._scheduler.committer.run(self._begin, hold, found, dry_run, undo=undo)
            if searches_left:
                found = self._inspector.on_snapshot(_search_at_length, hold)
        raise SchedulerUnavailable("Other requests keep taking the room that the stack needs.")

    def _change(self, draft: Draft, change: _Change) -> Json:
        hold = _named(change.name, draft.cache)
        change.hold_before, change.slots_before = hold, draft.cache.slots.of_hold(hold.id)
        if change.until is not None:
            hold = replace(hold, until=_checked_end(change.until, draft))
        if change.count is not None:
            if hold.is_stack:
                raise InvalidRequest(
                    f"count: hold {hold.name!r} is a stack, whose size cannot change"
                )
            hold = resize(self._scheduler.engine, draft, hold, change.count)
        draft.add([replace(hold, change_id=change.id)])
        return describe(hold, draft.cache)

    def _begin(self, draft: Draft, hold: Hold, found: list[Slot], dry_run: bool) -> Json:
        """`found` has the slots of a stack as a long search has placed them, if one has."""
        if draft.cache.holds.named(hold.name):
            raise InvalidRequest(f"There is a hold named {hold.name!r} already.")
        if len(draft.cache.holds) >= MAX_HOLDS:
            raise InvalidRequest(f"There are {MAX_HOLDS} holds already, which is the limit.")
        _checked_end(hold.until, draft)
        hold = _book(self._scheduler.engine, draft, hold, found)
        shown = describe(hold, draft.cache)
        if dry_run:
            draft.roll_back(0)
        else:
            draft.add([hold])
            pass_over_strays(draft, hold)
        return shown

    def _others_in_the_way(self, hold: Hold) -> str:
        has_free_slots = self._scheduler.summary.slots.free
        with contextlib.suppress(SchedulerError, _NeedsLongSearch):
            if has_free_slots and (names := self._inspector.on_snapshot(_holds_on_its_room, hold)):
                return kept_by(names)
        return ""


def _book(engine: Engine, draft: Draft, hold: Hold, found: Sequence[Slot] = ()) -> Hold:
    """Put the hold's slots into the draft, and return the hold as it is to be stored."""
    if not hold.is_stack:
        return book_plain(engine, draft, hold)
    search = StackSearch(engine, draft, hold, hold.new_slots())
    return with_groups_of(
        hold, _slots_of(search.check(found) if found else search.run(brief_effort(hold.size)))
    )


def _search_at_length(engine: Engine, draft: Draft, hold: Hold) -> list[Slot]:
    result = StackSearch(engine, draft, hold, hold.new_slots()).run(EFFORT)
    if not (result.slots or result.is_proven):
        limit = f"{EFFORT:,} steps or {SECONDS} s"
        raise NoValidHost(
            f"{result.reason} An arrangement may still exist, but the search stops after {limit}."
        )
    return _slots_of(result)


def _slots_of(result: SearchResult) -> list[Slot]:
    if result.is_proven:
        raise NoValidHost(f"{result.reason} No other arrangement fits either.")
    if not result.slots:
        raise _NeedsLongSearch
    return result.slots


def _holds_on_its_room(engine: Engine, draft: Draft, hold: Hold) -> tuple[str, ...]:
    """The holds whose slots are where this one would go, if there were no others."""
    cache = draft.cache
    others = [slot for slot in cache.slots if slot.is_free]
    draft.remove(others)
    _book(engine, draft, hold)
    picked = {slot.node_key for slot in cache.slots.of_hold(hold.id)}
    return cache.holds.names_of(slot for slot in others if slot.node_key in picked)


def _undo_creation(hold: Hold, cache: HostCache) -> None:
    cache.holds.write({hold.id: None})


def _show(cache: HostCache, now: float, name: str) -> tuple[Json, bool]:
    """Also says whether the ledger has yet to hear of a change to one of the hold's slots."""
    hold = _named(name, cache)
    slots = cache.slots.of_hold(hold.id)
    return describe(hold, cache), any(cache.slots.is_unsaved(slot.id) for slot in slots)


def _page(cache: HostCache, now: float, after: str, size: int) -> list[Hold]:
    later = (hold for hold in cache.holds if hold.name > after)
    return heapq.nsmallest(size, later, key=lambda hold: hold.name)


def _summaries(cache: HostCache, now: float, holds: Sequence[Hold]) -> list[Json]:
    """Of those that have not ended since the page was read."""
    return [summary(current, cache) for hold in holds if (current := cache.holds.get(hold.id))]


def _checked_end(until: float, draft: Draft) -> float:
    if until <= draft.now:
        raise InvalidRequest("until: is in the past")
    return until


def _hint_names(hold: Hold) -> set[str]:
    return {name for member in hold.members for name in member.spec.hints}


def _named(name: str, cache: HostCache) -> Hold:
    if hold := cache.holds.named(name):
        return hold
    raise InvalidRequest(f"No hold is named {name!r}.")
