"""Checks that a pool which several nodes share has room left, whichever of them has used it."""

import functools
from collections.abc import Iterator

import numpy as np

from scheduler_worker.engine.filters.base import Check, CountingFilter
from scheduler_worker.engine.filters.steering import CouplesNodes, Coupling
from scheduler_worker.model.amounts import all_needed, available, needed
from scheduler_worker.plugin import Column, HostState, Request, Search
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.pools import PoolRoom


class PoolCheck(Check, CountingFilter, CouplesNodes):
    name = "shared pool"
    once_per_request = False
    looks_across_nodes = True

    def applies(self, request: Request) -> bool:
        return bool(request.pooled_classes)

    def capacity(self, search: Search) -> Column:
        rooms = pool_rooms(search.fleet, search.request).values()
        return functools.reduce(np.minimum, (each.of_each_node() for each in rooms))

    def couplings(self, search: Search) -> list[Coupling]:
        return [_Sharing(search.fleet, *each) for each in _amounts(search.request).items()]

    def requirement(self, request: Request) -> str:
        return f"{all_needed(_amounts(request))} from a shared pool"

    def why_not(self, host: HostState, search: Search) -> str:
        return "; ".join(self._shortages(host, search))

    def _shortages(self, host: HostState, search: Search) -> Iterator[str]:
        for resource, room in pool_rooms(search.fleet, search.request).items():
            if room.of_each_node()[host.row] < 1:
                free = available(resource, max(0, *(room.free[x] for x in room.pools_of(host))))
                need = needed(resource, search.request.demand.resources[resource])
                yield f"shares a pool that has {free} free, but the instance needs {need}"


class _Sharing(Coupling):
    def __init__(self, fleet: Fleet, resource: str, amount: int) -> None:
        self._pools = functools.partial(PoolRoom, fleet, resource, amount)

    def total(self, room: Column) -> float:
        return self._pools().total(room)


def pool_rooms(fleet: Fleet, request: Request) -> dict[str, PoolRoom]:
    """Returns the room for the request's instances, for each class that pools supply."""
    return {name: PoolRoom(fleet, name, amount) for name, amount in _amounts(request).items()}


def _amounts(request: Request) -> dict[str, int]:
    return {name: request.demand.resources[name] for name in request.pooled_classes}
