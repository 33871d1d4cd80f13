"""Moves the free slots whose nodes have failed them.

Judging and searching run on the owner's thread, in pieces between which calls get their turn, and
without the ledger's lock. Only what a search has found is checked and stored under the lock.
"""

import math
import time
from collections.abc import Iterable

from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.holds.members import named_hold
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.holds import Slot
from scheduler_worker.model.limits import MAX_STACK_INSTANCES
from scheduler_worker.model.request import Request
from scheduler_worker.planning.holds.adoption import adopt_strays
from scheduler_worker.planning.holds.reconciler import Findings, SlotReconciler
from scheduler_worker.planning.holds.relocation import find_nodes, move_slots
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft

# A round ends after so many moves, or after searching in vain for so long. The next one goes on.
_MOVES_A_ROUND, _VAIN_SECONDS_A_ROUND = 1_000, 0.05
# After a long search has found nothing, the next one waits for this many times as long as it took.
_REST_AFTER_LONG_SEARCH = 50


class HoldUpkeep:
    """Make one for each scheduler. Any thread but the owner may call it."""

    def __init__(self, scheduler: Scheduler, inspector: Inspector) -> None:
        self._scheduler = scheduler
        self._owner = scheduler.owner
        self._inspector = inspector
        # Only the owner's thread touches the reconciler.
        self._reconciler = SlotReconciler()
        # The ids of the holds that wait for a long search, in order, and when one may next begin.
        self._for_long_search: dict[str, None] = {}
        self._next_long_search_at = -math.inf

    def do_round(self) -> None:
        """The worker calls this about once a second. Raises SchedulerUnavailable."""
        for hold_id in self._owner.run(self._holds_with_strays):
            self._scheduler.committer.run(_adopt_strays, hold_id)
        self.judge()
        moves_left, seconds_left = _MOVES_A_ROUND, _VAIN_SECONDS_A_ROUND
        for hold_id in self._owner.run(self._reconciler.holds_to_search):
            started = time.monotonic()
            moves = self._move_short_slots(hold_id, moves_left)
            moves_left -= moves
            seconds_left -= 0 if moves else time.monotonic() - started
            if moves_left <= 0 or seconds_left <= 0:
                break
        if self._for_long_search and time.monotonic() >= self._next_long_search_at:
            self._search_at_length(next(iter(self._for_long_search)))

    def judge(self, hold_ids: Iterable[str] | None = None) -> None:
        """Bring up to date which slots are short, in these holds or else in all."""
        due = self._owner.run(self._holds_to_judge)
        for hold_id in sorted(due if hold_ids is None else due.intersection(hold_ids)):
            while self._owner.run(self._judge_some, hold_id):
                pass

    def prepare_for(self, request: Request) -> None:
        """Gives short slots their room back, if there is any, before a request for their hold.

        A host may report an instance before this worker has read that the instance took a slot. Its
        room then counts twice, and another slot is judged short. A request for that slot would not
        be refused: it would take a larger member's, and leave that member with none.
        """
        if self._scheduler.summary.slots.short and self._owner.run(_is_for_short_hold, request):
            self._scheduler.committer.catch_up()
            self._mend(request)

    def mend_for(self, request: Request) -> bool:
        """For a request that names a hold and was refused: do now what the next round would do.

        Says whether the request is worth trying again. Raises SchedulerUnavailable if that cannot
        be told until a host reports. If nothing has changed for the hold, this is quick.
        """
        self._mend(request)
        return self._owner.run(self._is_worth_retrying, request)

    def _mend(self, request: Request) -> None:
        if hold_id := self._owner.run(self._hold_with_news, request):
            self.judge([hold_id])
            self._move_short_slots(hold_id, len(request.instance_uuids))

    def _move_short_slots(self, hold_id: str, most: int) -> int:
        """Returns how many it has moved."""
        moves = 0
        while moves < most:
            found = self._owner.run(self._search, hold_id)
            if found.needs_long_search:
                self._for_long_search[hold_id] = None
            if not self._store(hold_id, found.moved):
                break
            moves += len(found.moved)
        return moves

    def _search_at_length(self, hold_id: str) -> None:
        """Many slots of a stack may have to move together, so this works on a snapshot."""
        del self._for_long_search[hold_id]
        started = time.monotonic()
        if not (short_ids := self._owner.run(_short_ids, hold_id)):
            return
        moved = self._inspector.on_snapshot(_find_nodes, hold_id, short_ids)
        if not self._store(hold_id, moved):
            self._next_long_search_at = started + _REST_AFTER_LONG_SEARCH * (
                time.monotonic() - started
            )

    def _store(self, hold_id: str, moved: list[Slot]) -> bool:
        """Says whether there were moves, and all of them could still be made."""
        return bool(moved) and self._scheduler.committer.run(self._move, hold_id, moved)

    # On the owner's thread

    def _holds_with_strays(self, cache: HostCache, now: float) -> list[str]:
        self._reconciler.notice(cache, now)
        return self._reconciler.holds_with_strays(cache, now)

    def _holds_to_judge(self, cache: HostCache, now: float) -> set[str]:
        self._reconciler.notice(cache, now)
        return self._reconciler.holds_to_judge()

    def _hold_with_news(self, cache: HostCache, now: float, request: Request) -> str | None:
        if not (hold := named_hold(request, cache)):
            return None
        self._reconciler.notice(cache, now)
        return hold.id if self._reconciler.has_work_for(hold.id, cache, now) else None

    def _is_worth_retrying(self, cache: HostCache, now: float, request: Request) -> bool:
        """Reports have come in since the refusal, so it is final only if all of this agrees now."""
        if not (hold := named_hold(request, cache)):
            return False
        if self._scheduler.engine.decide(Draft(cache, now), request).refusal is None:
            return True
        if self._reconciler.is_in_doubt(hold.id):
            raise SchedulerUnavailable(
                "The scheduler is waiting for a report from a host that has a slot of the hold. "
                "Try again shortly."
            )
        return self._hold_with_news(cache, now, request) is not None

    def _judge_some(self, cache: HostCache, now: float, hold_id: str) -> bool:
        return self._reconciler.judge_some(self._scheduler.engine, Draft(cache, now), hold_id)

    def _search(self, cache: HostCache, now: float, hold_id: str) -> Findings:
        return self._reconciler.search(self._scheduler.engine, Draft(cache, now), hold_id)

    def _move(self, draft: Draft, hold_id: str, moved: list[Slot]) -> bool:
        hold = draft.cache.holds.get(hold_id)
        return hold is not None and move_slots(self._scheduler.engine, draft, hold, moved)


def _is_for_short_hold(cache: HostCache, now: float, request: Request) -> bool:
    hold = named_hold(request, cache)
    return hold is not None and cache.slots.short_count(hold.id) > 0


def _adopt_strays(draft: Draft, hold_id: str) -> None:
    if hold := draft.cache.holds.get(hold_id):
        adopt_strays(draft, hold)


def _short_ids(cache: HostCache, now: float, hold_id: str) -> list[str]:
    return [slot.id for slot in cache.slots.short_of(hold_id)][:MAX_STACK_INSTANCES]


def _find_nodes(engine: Engine, draft: Draft, hold_id: str, slot_ids: list[str]) -> list[Slot]:
    cache = draft.cache
    slots = [slot for slot in map(cache.slots.get, slot_ids) if slot and slot.is_free]
    if not (slots and (hold := cache.holds.get(hold_id))):
        return []
    return find_nodes(engine, draft, hold, slots, cache.fleet.is_up(draft.now))
