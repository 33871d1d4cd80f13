"""Counts how many more instances of a kind fit: the largest request for them that would succeed.

Usually `by_arithmetic` can add up the room of each node. Where that would not be exact, as when
several rules tie nodes to each other, `by_placing` gives the engine trial requests instead.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters import near_names
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST
from scheduler_worker.model.refusal import FAILOVER_STEP, Refusal
from scheduler_worker.model.value import Value
from scheduler_worker.planning.failover.status import ReserveStatus
from scheduler_worker.plugin import Mask, Request, Search
from scheduler_worker.state.draft import Draft

# Counting stops here, both for the room of one node and for the size of a trial request.
_MAX_COUNT = MAX_INSTANCES_PER_REQUEST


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

    def most(like: Request) -> int:
        return most_that_fit(engine, draft, _resized(like, _MAX_COUNT))

    with engine.as_offered(draft, request, every_slot=True) as offered:
        total = most(offered)
        by_zone = {
            name: total if mask.all() else most(replace(offered, availability_zone=name))
            for name, mask in _zones(engine.search(draft, offered)).items()
        }
    return Capacity(total, by_zone, is_exact=total < _MAX_COUNT)


def most_that_fit(engine: Engine, draft: Draft, request: Request) -> int:
    """Returns the largest number of the request's instances that could be placed together."""

    @functools.cache
    def refusal_of(count: int) -> Refusal | None:
        return engine.decide(draft, first_instances(request, count)).refusal

    wanted = len(request.instance_uuids)
    if (refusal := refusal_of(wanted)) is None:
        return wanted
    search = engine.search(draft, request)
    # Unless a rule ties the picks together, a smaller request would only repeat the first ones.
    if (
        refusal.step
        and refusal.step.name == FAILOVER_STEP
        and not engine.chain(search).couplings(search)
    ):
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
