"""Making, showing and ending holds."""

import contextlib
import heapq
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

from msgspec.structs import replace

from scheduler_worker.bus.rpc import arrival
from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.engine import Engine
from scheduler_worker.model.errors import (
    InvalidRequest,
    NoValidHost,
    SchedulerError,
    SchedulerUnavailable,
)
from scheduler_worker.model.holds import (
    HARD_POLICIES,
    NEVER,
    Hold,
    Slot,
    StackRule,
    held_places,
    kept_by,
)
from scheduler_worker.model.limits import MAX_HOLDS
from scheduler_worker.model.records import Claim
from scheduler_worker.model.value import NodeKey
from scheduler_worker.planning.holds.search import (
    EFFORT,
    SECONDS,
    SearchResult,
    StackSearch,
    brief_effort,
    chain_for_slots,
)
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.holds.book import as_slot, stand_in

LOG = logging.getLogger(__name__)

T = TypeVar("T")
Json = dict[str, Any]

# How often others may take the room between a search and its check.
_SEARCHES = 3


class _Unsure(Exception):
    """It takes a longer search than calls should wait for."""


class Holds:
    def __init__(self, scheduler: Scheduler, inspector: Inspector) -> None:
        self._scheduler = scheduler
        self._inspector = inspector

    def create(self, hold: Hold, dry_run: bool = False) -> Json:
        """All of its slots or, with NoValidHost, none."""
        hold = self._as_stored(hold)
        if self._scheduler.bridges.are_expected:
            with contextlib.suppress(NoValidHost):
                return self._create(hold, dry_run)
            self._scheduler.bridges.refresh(arrival.of_this_call())
        try:
            return self._create(hold, dry_run)
        except NoValidHost as refusal:
            raise NoValidHost(refusal.reason + self._others_in_the_way(hold)) from None

    def delete(self, name: str) -> None:
        ended: list[Hold] = []  # across retries, as an ended hold stays ended

        def end(draft: Draft) -> None:
            ended[:] = ended or [_named(name, draft.cache)]
            draft.cache.holds.put(ended[0].id, None)

        self._scheduler.committer.run_durably(end)

    def show(self, name: str) -> Json:
        return self.look(lambda cache: describe(_named(name, cache), cache))

    def page(self, after: str, size: int) -> list[Json]:
        """The first holds whose names sort after `after`, as the last round of upkeep left them."""
        return self._inspector.look(_describe_page, after, size)

    def stored_page(self, after: str, size: int) -> list[Hold]:
        """The same holds as records. Those that an earlier release stored may hold secrets."""
        return list(map(self._scheduler.redactor().hold, self._inspector.look(_page, after, size)))

    def look(self, work: Callable[[HostCache], T]) -> T:
        """Once the holds are mended, so that a slot which shows as free can be taken."""

        def mend_and_look(draft: Draft) -> T:
            self._scheduler.mend_holds(draft)
            return work(draft.cache)

        return self._scheduler.committer.run(mend_and_look)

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
        if hold.is_plain:
            return self._commit(
                hold, dry_run, lambda draft: _place_alike(self._scheduler.engine, draft, hold)
            )

        # Most stacks go straight in, which takes no longer than checking a search would.
        nodes: dict[Slot, NodeKey] = {}

        def place(draft: Draft) -> tuple[Hold, list[Claim]]:
            search = _search(self._scheduler.engine, draft, hold)
            return hold, _placed(
                search.check(nodes) if nodes else search.run(brief_effort(hold.size))
            )

        for searches_left in reversed(range(1 + _SEARCHES)):
            with contextlib.suppress(_Unsure):
                return self._commit(hold, dry_run, place)
            if searches_left:
                nodes = self._search_at_length(hold)
        raise SchedulerUnavailable("Other requests keep taking the room that the stack needs.")

    def _others_in_the_way(self, hold: Hold) -> str:
        def in_their_room(engine: Engine, draft: Draft) -> tuple[str, ...]:
            slots = [claim for claim in draft.cache.claims if claim.slot]
            draft.remove(slots)
            if hold.is_plain:
                _, claims = _place_alike(engine, draft, hold)
            else:
                claims = _search(engine, draft, hold).run(brief_effort(hold.size)).claims
            picked = {claim.node_key for claim in claims}
            return draft.cache.holds.names([slot for slot in slots if slot.node_key in picked])

        has_free_slots = self._scheduler.summary.slots[0]
        with contextlib.suppress(SchedulerError):
            if has_free_slots and (names := self._inspector.on_snapshot(in_their_room)):
                return f" {kept_by(names)}"
        return ""

    def _search_at_length(self, hold: Hold) -> dict[Slot, NodeKey]:
        found = self._inspector.on_snapshot(
            lambda engine, draft: _search(engine, draft, hold).run(EFFORT)
        )
        if not (found.claims or found.is_proven):
            limit = f"{EFFORT} picks or {SECONDS} s"
            raise NoValidHost(f"{found.reason} The search was not complete: it ends at {limit}.")
        return {Slot.parse(claim.slot): claim.node_key for claim in _placed(found)}

    def _commit(
        self, hold: Hold, dry_run: bool, place: Callable[[Draft], tuple[Hold, list[Claim]]]
    ) -> Json:
        def begin(draft: Draft) -> Json:
            holds = draft.cache.holds
            if holds.named(hold.name):
                raise InvalidRequest(f"There is a hold named {hold.name!r} already.")
            if len(holds) >= MAX_HOLDS:
                raise InvalidRequest(f"There are {MAX_HOLDS} holds already, which is the limit.")
            if hold.until <= draft.now:
                raise InvalidRequest("until: is in the past")
            placed, claims = place(draft)
            shown = describe(placed, draft.cache)
            if dry_run:
                draft.roll_back(0)
            else:
                holds.put(hold.id, _with_groups(placed, claims))
            return shown

        committer = self._scheduler.committer
        return committer.run_durably(begin, undo=lambda cache: cache.holds.put(hold.id, None))


def _search(engine: Engine, draft: Draft, hold: Hold) -> StackSearch:
    return StackSearch(engine, draft, hold, hold.slots())


def _place_alike(engine: Engine, draft: Draft, hold: Hold) -> tuple[Hold, list[Claim]]:
    """As one request for that many instances would be. Its hard policy becomes a rule."""
    slots, (member,) = hold.slots(), hold.members
    request = replace(member.request, instance_uuids=tuple(map(stand_in, slots)))
    request = engine.prefilter(request, draft.cache)
    with Booking(draft, request) as attempt:
        refusal = engine.driver.decide(attempt, chain_for_slots(engine, request)).refusal
        picks = attempt.claims
    if refusal is not None:
        raise NoValidHost(refusal)
    if (group := request.group) and group.policy in HARD_POLICIES:
        scope, limit = picks[0].groups[group.id] or None, group.max_server_per_host
        rule = StackRule((member.name,), group.policy, scope, limit)
        hold = replace(hold, rules=(rule,))
    claims = [as_slot(pick, hold, slot) for pick, slot in zip(picks, slots, strict=True)]
    draft.add(claims)
    return hold, claims


def _page(cache: HostCache, now: float, after: str, size: int) -> list[Hold]:
    later = (hold for hold in cache.holds if hold.name > after)
    return heapq.nsmallest(size, later, key=lambda hold: hold.name)


def _describe_page(cache: HostCache, now: float, after: str, size: int) -> list[Json]:
    return [describe(hold, cache) for hold in _page(cache, now, after, size)]


def describe(hold: Hold, cache: HostCache) -> Json:
    """A slot that is short shows no node. While its instance moves, a slot shows the later one."""
    slots = []
    for slot in hold.slots():
        claim = max(cache.claims.of_group(slot.id), key=lambda each: each.created_at, default=None)
        if claim and claim.slot and slot in cache.holds.short:
            claim = None
        slots.append(
            {
                "member": hold.members[slot.member].name,
                "host": claim and claim.host,
                "node": claim and claim.node,
                "state": "short" if not claim else "free" if claim.slot else "taken",
                "instance": claim.instance_uuid if claim and not claim.slot else None,
            }
        )
    states = [slot["state"] for slot in slots]
    return {
        "name": hold.name,
        "project_id": hold.project_id,
        "open": hold.is_open,
        "until": datetime.fromtimestamp(hold.until, UTC).isoformat()
        if hold.until < NEVER
        else None,
        **{state: states.count(state) for state in ("free", "taken", "short")},
        "sizes": {member.name: member.request.demand.resources for member in hold.members},
        "rules": list(map(str, hold.rules)),
        "slots": slots,
    }


def _hint_names(hold: Hold) -> set[str]:
    return {name for member in hold.members for name in member.request.hints}


def _placed(outcome: SearchResult) -> list[Claim]:
    if outcome.is_proven:
        raise NoValidHost(f"{outcome.reason} The search was complete.")
    if not outcome.claims:
        raise _Unsure
    return outcome.claims


def _with_groups(hold: Hold, claims: list[Claim]) -> Hold:
    """So that a slot can be freed with no plug-in at hand."""
    groups = {Slot.parse(claim.slot).member: claim.groups for claim in claims}
    members = (
        replace(member, groups=dict(groups[at].items() - held_places(groups[at]).items()))
        for at, member in enumerate(hold.members)
    )
    return replace(hold, members=tuple(members))


def _named(name: str, cache: HostCache) -> Hold:
    if hold := cache.holds.named(name):
        return hold
    raise InvalidRequest(f"No hold is named {name!r}.")
