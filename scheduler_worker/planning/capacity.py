"""How many more instances of a kind fit: the largest request for them that would succeed.

Where each node's room is its own affair, that is a sum of columns. Where a rule couples nodes,
only placing tells, so `by_placing` puts trial requests to the driver.
"""

import functools
from collections.abc import Callable

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.drivers.driver import Driver
from scheduler_worker.engine.filters import near_names
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST
from scheduler_worker.model.records import Claim
from scheduler_worker.model.value import Value
from scheduler_worker.plugin import Mask, Request, Search
from scheduler_worker.state.cache import HostCache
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


def by_arithmetic(
    driver: Driver, cache: HostCache, request: Request, now: float
) -> Capacity | None:
    """Costs about one decision. None if only placing can tell."""
    if request.is_rebuild:
        raise InvalidRequest("a rebuild takes no capacity")
    one = _resized(request, 1)
    with Booking(Draft(cache, now), one) as booking:
        decision = driver.decide(booking)
    chain, search = driver.chain(one), driver.search(booking)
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


def by_placing(driver: Driver, cache: HostCache, request: Request, now: float) -> Capacity:
    """May take seconds, so give it a cache that nobody waits for."""

    def most(wanted: Request) -> int:
        return most_that_fit(driver, cache, _resized(wanted, _MOST), now)

    total = most(request)
    zones = _zones(driver.search(Booking(Draft(cache, now), request)))
    by_zone = {
        name: total if mask.all() else most(replace(request, availability_zone=name))
        for name, mask in zones.items()
    }
    return Capacity(total, by_zone, is_exact=total < _MOST)


def most_that_fit(driver: Driver, cache: HostCache, request: Request, now: float) -> int:
    """How many of the request's instances could be placed, if it asked for only those."""

    @functools.cache
    def try_first(count: int) -> tuple[bool, int]:
        with _Gauge(Draft(cache, now), first(request, count)) as booking:
            return driver.decide(booking).refusal is None, booking.most_held

    wanted = len(request.instance_uuids)
    fits, reached = try_first(wanted)
    if fits:
        return wanted
    # How far the failure got is usually the answer.
    return _bisect(lambda count: try_first(count)[0], wanted, guesses=[reached, reached + 1])


def first(request: Request, count: int) -> Request:
    return replace(request, instance_uuids=request.instance_uuids[:count], wants_alternates=False)


class _Gauge(Booking):
    most_held = 0

    def place(self, claims: list[Claim]) -> None:
        super().place(claims)
        self.most_held = max(self.most_held, len(self.claims))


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
