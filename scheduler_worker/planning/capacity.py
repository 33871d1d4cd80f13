"""Counts how many more instances of a kind fit: the largest request for them that would succeed.

Usually `by_arithmetic` can add up the room of each node. Where that would not be exact, as when
several rules tie nodes to each other, `by_placing` gives the engine trial requests instead. With a
reserve for failures that is slow, so a large count is estimated.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters import near_names
from scheduler_worker.engine.filters.base import Check
from scheduler_worker.engine.filters.pools import PoolCheck, pool_rooms
from scheduler_worker.engine.holds.checks import HeldHardwareCheck
from scheduler_worker.engine.holds.members import free_slots_for
from scheduler_worker.model import progress
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import InvalidRequest, NoValidHost
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST
from scheduler_worker.model.refusal import Refusal
from scheduler_worker.model.text import sentence
from scheduler_worker.model.value import Value
from scheduler_worker.planning.explain.cause import why_none_passes
from scheduler_worker.planning.explain.doubts import why_maybe_fewer, why_maybe_more
from scheduler_worker.planning.explain.when_empty import why_never
from scheduler_worker.planning.failover.check import current_reserve, without_failover
from scheduler_worker.planning.failover.estimate import RoomBesideReserve
from scheduler_worker.planning.failover.status import ReserveStatus, status_of
from scheduler_worker.plugin import Column, Mask, Request, Search
from scheduler_worker.state.draft import Draft

T = TypeVar("T")

# Counting stops here, both for the room of one node and for the size of a trial request.
_MAX_COUNT = MAX_INSTANCES_PER_REQUEST
# With a reserve for failures it also stops after this long. It places so many at a time.
_SECONDS_WITH_RESERVE, _PART = 20, 50
# About so many can be placed in a second beside a reserve.
_PLACED_PER_SECOND = 250


class Capacity(Value, frozen=True):
    instances: int
    # For each zone, this many would fit if they all asked for it.
    zones: dict[str, int] = {}
    # If this is false, counting stopped early. The figures are then lower bounds, or estimates.
    is_exact: bool = True
    # This many free slots, of all holds, are large enough for such an instance.
    held: int = 0
    # This is given only if no instance fits, and says why.
    reason: str | UnsetType = UNSET
    # With `[failover] scope` set, these are the room that is kept for a failure, and the number of
    # instances that would fit if none were kept.
    reserve: ReserveStatus | UnsetType = UNSET
    without_reserve: int | UnsetType = UNSET
    # This is given, and true, if the figures come from `failover/estimate.py`.
    is_estimate: bool | UnsetType = UNSET
    # This is given only if facts are lacking that could change the figures, and says which.
    doubts: list[str] | UnsetType = UNSET


class Ask(Protocol):
    """Puts a question to an engine and a draft. A worker asks slow ones of a copy."""

    def __call__(self, question: Callable[[Engine, Draft], T], /) -> T: ...


def count(request: Request, quickly: Ask, slowly: Ask, seconds: float | None = None) -> Capacity:
    """The whole answer to `capacity`. `seconds` is how long it may place beside a reserve."""

    def counted(altered: Callable[[Engine], Engine]) -> Capacity:
        try:
            return quickly(
                lambda engine, draft: by_arithmetic(altered(engine), draft, request)
            ) or slowly(lambda engine, draft: by_placing(altered(engine), draft, request, seconds))
        except NoValidHost as refusal:
            return Capacity(0, reason=refusal.reason)

    def reserve_and_slots(engine: Engine, draft: Draft) -> tuple[ReserveStatus | None, int]:
        reserve = current_reserve(engine, draft)
        return status_of(reserve) if reserve else None, free_slots_for(request, draft.cache)

    answer = counted(lambda engine: engine)
    status, held = quickly(reserve_and_slots)
    if status:
        unreserved = counted(without_failover).instances
        answer = replace(answer, reserve=status, without_reserve=unreserved)
    return quickly(functools.partial(_with_doubts, replace(answer, held=held), request))


def _with_doubts(answer: Capacity, request: Request, engine: Engine, draft: Draft) -> Capacity:
    try:
        search = engine.search(draft, _resized(request, _MAX_COUNT))
        fewer = list(why_maybe_fewer(engine, search)) if answer.instances else []
        more = list(why_maybe_more(engine, search))
    except NoValidHost:  # The request itself is at fault, whatever the hosts have.
        return answer
    return replace(answer, is_exact=answer.is_exact and not more, doubts=fewer + more or UNSET)


def by_arithmetic(engine: Engine, draft: Draft, request: Request) -> Capacity | None:
    """Adds up the nodes' room, in about the time of one decision. Raises NoValidHost.

    Returns None if a sum would not be exact, and the caller must use `by_placing`.
    """
    if request.is_rebuild:
        raise InvalidRequest("a rebuild takes no capacity")
    with engine.as_offered(draft, request, every_slot=True) as offered:
        return _sum_of_room(engine, draft, offered)


def _sum_of_room(engine: Engine, draft: Draft, request: Request) -> Capacity | None:
    one = _resized(request, 1)
    decision, search = engine.decide(draft, one), engine.search(draft, one)
    zones = _zones(search)
    if decision.refusal is not None:
        return Capacity(0, dict.fromkeys(zones, 0), reason=_why_none(engine, draft, one, decision))

    room, search = _room_of_nodes(engine, search)
    couplings = list(engine.chain(search).couplings(search))
    if room is None or len(couplings) > 1:
        return None
    add_up = couplings[0].total if couplings else np.sum
    if (total := add_up(room)) is None:
        return None
    by_zone = {name: int(add_up(room * mask) or 0) for name, mask in zones.items()}
    return Capacity(int(total), by_zone, is_exact=bool(couplings or room.max() < _MAX_COUNT))


def _why_none(engine: Engine, draft: Draft, one: Request, decision: Decision) -> str:
    search, refusal = engine.search(draft, one), decision.refusal
    if not (refusal and refusal.step) or refusal.remark or near_names.suggestions(decision, search):
        return near_names.for_operator(decision, search) or ""
    chain = engine.chain(search)
    culprit = chain.step_named(refusal.step.name)
    return why_never(engine, draft, one) or sentence(why_none_passes(culprit, chain, search))


def _room_of_nodes(engine: Engine, search: Search) -> tuple[Column | None, Search]:
    """Returns how many each node can take, if the steps can tell, and the narrowed search."""
    chain = engine.chain(search)
    chain.narrow(search)
    # This check cannot count, but it has nothing to say about a node where no hardware is held.
    guard = next((step for step in chain.steps if isinstance(step, HeldHardwareCheck)), None)
    if guard and not _holding_hardware(search).any():
        chain = chain.without(guard)
    # Steps that count by fitting guests stop at the size of the request.
    search = dataclasses.replace(search, request=_resized(search.request, _MAX_COUNT))
    if not chain.has_exact_capacity(search.request):
        return None, search
    return np.minimum(chain.room(search), _MAX_COUNT), search


def by_placing(
    engine: Engine, draft: Draft, request: Request, seconds: float | None = None
) -> Capacity:
    """Counts by deciding trial requests. Raises NoValidHost.

    This may take seconds, so give it a copy of the cache, which no call is waiting for.
    """
    # The zones together hold about as many as the whole fleet, so they get the other half.
    half = (_SECONDS_WITH_RESERVE if seconds is None else seconds) / 2
    with engine.as_offered(draft, request, every_slot=True) as offered:
        if counted := _beside_held_hardware(engine, draft, offered):
            return counted
        zones, estimate = _zones(engine.search(draft, offered)), _estimate(engine, draft, offered)
        guess = estimate(draft.cache.fleet.everywhere()) if estimate else 0
        placed = None
        if guess <= half * _PLACED_PER_SECOND:
            placed = _in_each_zone(engine, draft, offered, zones, half)
    # A count that was cut short depends on the machine's speed, so an estimate is better.
    if placed and (placed.is_exact or not (estimate and guess)):
        return placed
    assert estimate
    by_zone = {name: estimate(nodes) for name, nodes in zones.items()}
    return Capacity(guess, by_zone, is_exact=False, is_estimate=True)


def _beside_held_hardware(engine: Engine, draft: Draft, request: Request) -> Capacity | None:
    """Places instances only on the nodes where hardware is held, and adds up the others' room.

    Returns None if no hardware is guarded, or if the two parts cannot be counted separately.
    """
    if not (terms := request.hold_terms) or not terms.guards_hardware or terms.offers:
        return None
    search = engine.search(draft, _resized(request, 2))
    chain, holding = engine.chain(search), _holding_hardware(search)
    if chain.vetoer or chain.couplings(search):
        return None
    if not (added := _sum_of_room(engine.with_last_check(_Among(~holding)), draft, request)):
        return None

    def placed_on(nodes: Mask) -> int:
        # Nothing ties the picks to each other, so those before the refusal are all that fit.
        there = engine.with_last_check(_Among(holding & nodes))
        refusal = there.decide(draft, _resized(request, _MAX_COUNT)).refusal
        return refusal.placed if refusal else _MAX_COUNT

    placed = placed_on(holding)
    by_zone = {name: added.zones[name] + placed_on(nodes) for name, nodes in _zones(search).items()}
    return Capacity(added.instances + placed, by_zone, added.is_exact and placed < _MAX_COUNT)


def _holding_hardware(search: Search) -> Mask:
    """Returns the candidates on which free slots have NUMA cells or PCI devices."""
    fleet = search.fleet
    return search.candidates & fleet.mask_of(x for x in fleet.nodes if x.reserved_hardware)


class _Among(Check):
    name = "nodes being counted"
    objection = "is counted separately"

    def __init__(self, nodes: Mask) -> None:
        self._nodes = nodes

    def mask(self, search: Search) -> Mask:
        return self._nodes


def _in_each_zone(
    engine: Engine, draft: Draft, request: Request, zones: dict[str, Mask], seconds: float
) -> Capacity:
    """Places instances anywhere for so many seconds, and then in the zones for as many again."""
    whole = _count(engine, draft, request, time.monotonic() + seconds)
    deadline, counts = time.monotonic() + seconds, {}
    for name, nodes in zones.items():
        there = replace(request, availability_zone=name)
        counts[name] = whole if nodes.all() else _count(engine, draft, there, deadline)
    return Capacity(
        whole.instances,
        {name: each.instances for name, each in counts.items()},
        all(each.is_exact for each in (whole, *counts.values())),
    )


def _estimate(engine: Engine, draft: Draft, request: Request) -> Callable[[Mask], int] | None:
    """Returns a function that estimates the room on some nodes.

    Returns None unless it is only the reserve that keeps the nodes' room from being added up.
    """
    if not _can_place_in_parts(engine, draft, request):
        return None
    one, unreserved = _resized(request, 1), without_failover(engine)
    room, _ = _room_of_nodes(unreserved, unreserved.search(draft, one))
    reserve = current_reserve(engine, draft)
    if not reserve or room is None:
        return None
    beside, pools = RoomBesideReserve(reserve, one, room), pool_rooms(draft.cache.fleet, one)
    for pool, kept in reserve.kept_in_pools(one.demand.resources).items():
        if pool.resource in pools:
            pools[pool.resource].free[pool.uuid] -= kept
    return lambda nodes: int(
        min([beside.on(nodes), *(x.total(room * nodes) for x in pools.values())])
    )


def _can_place_in_parts(engine: Engine, draft: Draft, request: Request) -> bool:
    takes_slots = request.hold_terms and request.hold_terms.offers
    return not takes_slots and _is_plain_with_reserve(engine, draft, _resized(request, 2))


def _count(engine: Engine, draft: Draft, request: Request, deadline: float) -> Capacity:
    if not _can_place_in_parts(engine, draft, request):
        total = most_that_fit(engine, draft, _resized(request, _MAX_COUNT))
        return Capacity(total, is_exact=total < _MAX_COUNT)
    # Near the limit, each pick may have to move the reserve, so this is done in parts and timed.
    with draft.trial(), progress.task("Placing instances beside the reserve") as task:
        for placed in range(0, _MAX_COUNT, _PART):
            task.done = placed
            part = replace(
                _resized(request, 0), instance_uuids=_placeholder_uuids()[placed : placed + _PART]
            )
            if (refusal := engine.place(draft, part).refusal) is not None:
                return Capacity(placed + refusal.placed)
            if time.monotonic() > deadline:
                break
    return Capacity(placed + _PART, is_exact=False)


def _is_plain_with_reserve(engine: Engine, draft: Draft, request: Request) -> bool:
    """Whether room is kept for failures, and no rule ties the request's picks to each other.

    A request for fewer instances then makes the same first picks.
    """
    search = engine.search(draft, request)
    chain = engine.chain(search)
    return chain.vetoer is not None and all(
        isinstance(step, PoolCheck) for step in chain.couplings(search).values()
    )


def most_that_fit(engine: Engine, draft: Draft, request: Request) -> int:
    """Returns the largest number of the request's instances that could be placed together."""

    @functools.cache
    def refusal_of(count: int) -> Refusal | None:
        return engine.decide(draft, first_instances(request, count)).refusal

    wanted = len(request.instance_uuids)
    if (refusal := refusal_of(wanted)) is None:
        return wanted
    if refusal.step and _is_plain_with_reserve(engine, draft, request):
        return refusal.placed
    # The number that were placed before the refusal is usually the answer, so it is tried first.
    guesses = [refusal.placed, refusal.placed + 1]
    return _bisect(lambda count: refusal_of(count) is None, wanted, guesses)


def first_instances(request: Request, count: int) -> Request:
    return replace(request, instance_uuids=request.instance_uuids[:count], wants_alternates=False)


def _bisect(fits: Callable[[int], bool], too_many: int, guesses: list[int]) -> int:
    """Returns the largest count below `too_many` that fits. The guesses are tried first."""
    enough = 0
    while too_many - enough > 1:
        open_guesses = (count for count in guesses if enough < count < too_many)
        count = next(open_guesses, (enough + too_many) // 2)
        if fits(count):
            enough = count
        else:
            too_many = count
    return enough


def _zones(search: Search) -> dict[str, Mask]:
    """Returns the nodes of each zone that the request may use."""
    found = search.fleet.by_zones
    in_use = [found.values[code] for code in np.unique(found.codes).tolist()]
    wanted = search.request.availability_zone
    return {
        name: found.among(zones for zones in in_use if name in zones)
        for name in ([wanted] if wanted else sorted(frozenset().union(*in_use)))
    }


def _resized(request: Request, count: int) -> Request:
    """Returns the request for `count` new instances, as those that it names may have claims."""
    return replace(request, instance_uuids=_placeholder_uuids()[:count], wants_alternates=False)


@functools.cache
def _placeholder_uuids() -> tuple[str, ...]:
    return tuple(f"ca9ac177-0000-4000-8000-{number:012x}" for number in range(_MAX_COUNT))
