"""How many more instances of a kind fit: the largest request for them that would succeed.

Where each node's room is its own affair, that is a sum of columns. Where a rule couples nodes,
only placing tells, so `by_placing` puts trial requests to the driver.
"""

import functools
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
from scheduler_worker.plugin import Mask, Request, Search
from scheduler_worker.state.draft import Draft

# No count is pursued past this, be it of one node or of trial requests.
_MOST = MAX_INSTANCES_PER_REQUEST


class Capacity(Value, frozen=True):
    instances: int
    # How many would fit if they all asked for that zone.
    zones: dict[str, int] = {}
    # If not, at least that many fit.
    is_exact: bool = True
    # The free slots of all holds that are large enough for one.
    held: int = 0
    # Why none fits. Left out otherwise.
    reason: str | UnsetType = UNSET


def by_arithmetic(engine: Engine, draft: Draft, request: Request) -> Capacity | None:
    """Costs about one decision. None if only placing can tell. Raises NoValidHost."""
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
    search.request = _resized(request, _MOST)
    couplings = list(chain.couplings(search))
    if len(couplings) > 1 or not chain.has_exact_capacity(search.request):
        return None
    add_up = couplings[0].total if couplings else np.sum
    room = np.minimum(chain.room(search), _MOST)
    if (total := add_up(room)) is None:
        return None
    by_zone = {name: int(add_up(room * mask) or 0) for name, mask in zones.items()}
    return Capacity(int(total), by_zone, is_exact=bool(couplings or room.max() < _MOST))


def by_placing(engine: Engine, draft: Draft, request: Request) -> Capacity:
    """May take seconds, so give it a cache that nobody waits for. Raises NoValidHost."""

    def most(wanted: Request) -> int:
        return most_that_fit(engine, draft, _resized(wanted, _MOST))

    with engine.as_offered(draft, request, every_slot=True) as offered:
        total = most(offered)
        by_zone = {
            name: total if mask.all() else most(replace(offered, availability_zone=name))
            for name, mask in _zones(engine.search(draft, offered)).items()
        }
    return Capacity(total, by_zone, is_exact=total < _MOST)


def most_that_fit(engine: Engine, draft: Draft, request: Request) -> int:
    """How many of the request's instances could be placed, if it asked for only those."""

    @functools.cache
    def refusal_of(count: int) -> Refusal | None:
        return engine.decide(draft, first(request, count)).refusal

    wanted = len(request.instance_uuids)
    if (refusal := refusal_of(wanted)) is None:
        return wanted
    # How far the failure got is usually the answer.
    guesses = [refusal.placed, refusal.placed + 1]
    return _bisect(lambda count: refusal_of(count) is None, wanted, guesses)


def first(request: Request, count: int) -> Request:
    return replace(request, instance_uuids=request.instance_uuids[:count], wants_alternates=False)


def _bisect(fits: Callable[[int], bool], too_many: int, guesses: list[int]) -> int:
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
    """The nodes of each zone that the request may use."""
    found = search.fleet.by_zones
    in_use = [found.values[code] for code in np.unique(found.codes).tolist()]
    wanted = search.request.availability_zone
    return {
        name: found.among(zones for zones in in_use if name in zones)
        for name in ([wanted] if wanted else sorted(frozenset().union(*in_use)))
    }


def _resized(request: Request, count: int) -> Request:
    """The request for new instances: those that it names may hold claims already."""
    return replace(request, instance_uuids=_stand_ins()[:count], wants_alternates=False)


@functools.cache
def _stand_ins() -> tuple[str, ...]:
    return tuple(f"ca9ac177-0000-4000-8000-{number:012x}" for number in range(_MOST))
