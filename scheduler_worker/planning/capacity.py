"""Counts how many more instances of a kind fit: the largest request for them that would succeed.

Usually `by_arithmetic` can add up the room of each node. Where that would not be exact, as when
several rules tie nodes to each other, `by_placing` gives the engine trial requests instead.
"""

import dataclasses
import functools
import time
from collections.abc import Callable

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters import near_names
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST
from scheduler_worker.model.refusal import Refusal
from scheduler_worker.model.value import Value
from scheduler_worker.planning.failover.status import ReserveStatus
from scheduler_worker.plugin import Mask, Request, Search
from scheduler_worker.state.draft import Draft

# Counting stops here, both for the room of one node and for the size of a trial request.
_MAX_COUNT = MAX_INSTANCES_PER_REQUEST
# With a reserve for failures it also stops after this long. It places so many at a time.
_SECONDS_WITH_RESERVE, _PART = 20, 50


class Capacity(Value, frozen=True):
    instances: int
    # For each zone, this many would fit if they all asked for it.
    zones: dict[str, int] = {}
    # If this is false, counting stopped early, and the figures are lower bounds.
    is_exact: bool = True
    # This many free slots, of all holds, are large enough for such an instance.
    held: int = 0
    # This is given only if no instance fits, and says why.
    reason: str | UnsetType = UNSET
    # With `[failover] scope` set, these are the room that is kept for a failure, and the number of
    # instances that would fit if none were kept.
    reserve: ReserveStatus | UnsetType = UNSET
    without_reserve: int | UnsetType = UNSET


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
    chain = engine.chain(search)
    zones = _zones(search)
    if refusal := near_names.for_operator(decision, search):
        return Capacity(0, dict.fromkeys(zones, 0), reason=refusal)

    chain.narrow(search)
    # Steps that count by fitting guests stop at the size of the request.
    search = dataclasses.replace(search, request=_resized(request, _MAX_COUNT))
    couplings = list(chain.couplings(search))
    if len(couplings) > 1 or not chain.has_exact_capacity(search.request):
        return None
    add_up = couplings[0].total if couplings else np.sum
    room = np.minimum(chain.room(search), _MAX_COUNT)
    if (total := add_up(room)) is None:
        return None
    by_zone = {name: int(add_up(room * mask) or 0) for name, mask in zones.items()}
    return Capacity(int(total), by_zone, is_exact=bool(couplings or room.max() < _MAX_COUNT))


def by_placing(engine: Engine, draft: Draft, request: Request) -> Capacity:
    """Counts by deciding trial requests. Raises NoValidHost.

    This may take seconds, so give it a copy of the cache, which no call is waiting for.
    """
    with engine.as_offered(draft, request, every_slot=True) as offered:
        zones = _zones(engine.search(draft, offered))
        in_zones = {
            name: replace(offered, availability_zone=name)
            for name, x in zones.items()
            if not x.all()
        }
        seconds = _SECONDS_WITH_RESERVE / (1 + len(in_zones))
        whole = _count(engine, draft, offered, seconds)
        counts = {
            name: _count(engine, draft, in_zones[name], seconds) if name in in_zones else whole
            for name in zones
        }
    return Capacity(
        whole.instances,
        {name: each.instances for name, each in counts.items()},
        all(each.is_exact for each in (whole, *counts.values())),
    )


def _count(engine: Engine, draft: Draft, request: Request, seconds: float) -> Capacity:
    if (request.hold_terms and request.hold_terms.offers) or not _is_plain_with_reserve(
        engine, draft, _resized(request, 2)
    ):
        total = most_that_fit(engine, draft, _resized(request, _MAX_COUNT))
        return Capacity(total, is_exact=total < _MAX_COUNT)
    # Near the limit, each pick may have to move the reserve, so this is done in parts and timed.
    deadline = time.monotonic() + seconds
    with draft.trial():
        for placed in range(0, _MAX_COUNT, _PART):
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
    return chain.vetoer is not None and not chain.couplings(search)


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
