"""How many more instances of a kind fit: the largest request for them that would succeed.

Where each node's room is its own affair, that is a sum of columns. Where a rule couples nodes,
only placing tells, so `by_placing` puts trial requests to the driver.
"""

import functools
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from scheduler_worker.engine.blame import blame
from scheduler_worker.engine.driver import Driver
from scheduler_worker.filters.base import SteeringFilter
from scheduler_worker.hosts.cache import HostCache
from scheduler_worker.hosts.trial import Trial
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST
from scheduler_worker.model.records import Claim
from scheduler_worker.model.value import Value
from scheduler_worker.plugin import Column, Filter, Mask, Request, Search

# No count is pursued past this, be it of one node or of trial requests.
_MOST = MAX_INSTANCES_PER_REQUEST


class Capacity(Value, frozen=True):
    instances: int
    # How many would fit if they all asked for that zone.
    zones: dict[str, int] = {}
    # If not, at least that many fit.
    is_exact: bool = True


def by_arithmetic(
    driver: Driver, cache: HostCache, request: Request, now: float
) -> Capacity | None:
    """Costs about one decision. None if only placing can tell."""
    if request.is_rebuild:
        raise InvalidRequest("a rebuild takes no capacity")
    one = _resized(request, 1)
    with Trial(cache, one, now) as trial:
        is_refused = driver.decide(trial).refusal is not None
    funnel, search = driver.funnel(one), driver.search(trial)
    zones = _zones(search)
    if is_refused:
        return Capacity(0, dict.fromkeys(zones, 0))

    funnel.narrow(search)
    # Steps that count by fitting guests stop at the size of the request.
    search.request = _resized(request, _MOST)
    coupling = [step for step in funnel.steps if _couples_nodes(step, search)]
    room = np.minimum(funnel.room(search), _MOST)
    total = _total(coupling, search, room)
    if total is None:
        return None
    by_zone = {name: _total(coupling, search, room * mask) or 0 for name, mask in zones.items()}
    return Capacity(total, by_zone, is_exact=bool(coupling or room.max() < _MOST))


def by_placing(driver: Driver, cache: HostCache, request: Request, now: float) -> Capacity:
    """May take seconds, so give it a cache that nobody waits for."""

    def most(wanted: Request) -> int:
        return most_that_fit(driver, cache, _resized(wanted, _MOST), now)

    total = most(request)
    zones = _zones(driver.search(Trial(cache, request, now)))
    by_zone = {
        name: total if mask.all() else most(replace(request, availability_zone=name))
        for name, mask in zones.items()
    }
    return Capacity(total, by_zone, is_exact=total < _MOST)


def most_that_fit(driver: Driver, cache: HostCache, request: Request, now: float) -> int:
    """How many of the request's instances could be placed, if it asked for only those."""

    @functools.cache
    def attempt(count: int) -> tuple[bool, int]:
        with _Gauge(cache, first(request, count), now) as trial:
            return driver.decide(trial).refusal is None, trial.most_held

    wanted = len(request.instance_uuids)
    fits, reached = attempt(wanted)
    if fits:
        return wanted
    # How far the failure got is usually the answer.
    return _bisect(lambda count: attempt(count)[0], wanted, guesses=[reached, reached + 1])


def first(request: Request, count: int) -> Request:
    return replace(request, instance_uuids=request.instance_uuids[:count], wants_alternates=False)


class _Gauge(Trial):
    most_held = 0

    def place(self, *claims: Claim) -> None:
        super().place(*claims)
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


def _couples_nodes(step: Filter, search: Search) -> bool:
    """Whether its `capacity`, which takes each node by itself, may promise too much."""
    with blame(step):
        if isinstance(step, SteeringFilter) and step.couples_nodes(search):
            return True
        return not step.has_exact_capacity(search.request)


def _total(coupling: list[Filter], search: Search, room: Column) -> int | None:
    match coupling:
        case []:
            return int(room.sum())
        case [SteeringFilter() as step]:
            with blame(step):
                total = step.total(search, room)
            return None if total is None else int(total)
    return None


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
