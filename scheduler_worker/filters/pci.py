"""Guests that are given PCI devices."""

from functools import partial

import numpy as np

from scheduler_worker.hardware import reasons
from scheduler_worker.hardware.pci import count_served
from scheduler_worker.hosts.derived import Change
from scheduler_worker.model.hardware import PciPool, PciRequest
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search


class PciPassthroughFilter(Filter):
    """Passes hosts that have the PCI devices free. Where they sit is the NUMA filter's concern."""

    def applies(self, request: Request) -> bool:
        return bool(_requests(request))

    def mask(self, search: Search) -> Mask:
        return _guests(search, limit=1) > 0

    def capacity(self, search: Search) -> Column:
        return _guests(search, MAX_INSTANCES_PER_REQUEST)

    def requirement(self, request: Request) -> str:
        return reasons.describe_devices(_requests(request))

    def why_not(self, host: HostState, search: Search) -> str:
        if host.hardware_overbooked:
            return reasons.OVERBOOKED
        return reasons.why_no_devices(host.hardware, _requests(search.request))


def _requests(request: Request) -> tuple[PciRequest, ...]:
    return request.hardware.pci if request.hardware else ()


def _pools(host: HostState) -> tuple[PciPool, ...]:
    return () if host.hardware_overbooked else host.hardware.pools


def _guests(search: Search, limit: int) -> Column:
    requests = _requests(search.request)
    pools = search.fleet.categories(_pools, _pools, Change.HARDWARE)
    count = partial(count_served, requests=requests, limit=limit)
    return pools.judge((requests, limit), count, np.float64)
