"""The RAM, core and disk filters that Nova had before Placement."""

import abc
from typing import Any, ClassVar

import numpy as np

from scheduler_worker.engine.filters.base import CountingFilter
from scheduler_worker.engine.filters.inventory import ResourceFilter
from scheduler_worker.engine.filters.steering import SetsLimits
from scheduler_worker.model.amounts import exact_size, size_rounded_down
from scheduler_worker.model.report import DISK_GB, FLAT_FIGURES, MEMORY_MB, VCPU
from scheduler_worker.model.text import counted
from scheduler_worker.plugin import Column, HostState, Request, Search
from scheduler_worker.state.fleet.fleet import Figures

_FIELDS_OF_LIMITS = {MEMORY_MB: "memory_mb", VCPU: "vcpu", DISK_GB: "disk_gb"}


def _limit(host: HostState, resource: str, ratio: float) -> dict[str, Any]:
    """Return the entry of `limits` that tells nova-compute how far it may fill the resource."""
    total = getattr(host.report.usage, FLAT_FIGURES[resource])
    return {_FIELDS_OF_LIMITS[resource]: total * ratio} if total else {}


class _OvercommitFilter(ResourceFilter, SetsLimits):
    def limits(self, host: HostState, search: Search) -> dict[str, Any]:
        ratio = self.resource_usage(search.fleet).ratio.item(host.row)
        return _limit(host, self.resource, ratio)


class RamFilter(_OvercommitFilter):
    resource = MEMORY_MB


class CoreFilter(_OvercommitFilter):
    resource = VCPU


class DiskFilter(_OvercommitFilter):
    resource = DISK_GB


class AggregateRamFilter(RamFilter):
    ratio_key = "ram_allocation_ratio"


class AggregateCoreFilter(CoreFilter):
    ratio_key = "cpu_allocation_ratio"


class AggregateDiskFilter(DiskFilter):
    ratio_key = "disk_allocation_ratio"


class _ExactFilter(CountingFilter, SetsLimits):
    """Passes hosts on which the instance would use exactly what is free, as on bare metal."""

    resource: ClassVar[str]

    @abc.abstractmethod
    def free(self, figures: Figures) -> Column: ...

    @abc.abstractmethod
    def demand(self, request: Request) -> int: ...

    @abc.abstractmethod
    def in_words(self, amount: float) -> str: ...

    def capacity(self, search: Search) -> Column:
        demand = self.demand(search.request)
        if not demand:
            return np.full(len(search.fleet), np.inf)
        return np.where(self.free(search.fleet.figures) == demand, 1.0, 0.0)

    def limits(self, host: HostState, search: Search) -> dict[str, Any]:
        return _limit(host, self.resource, 1.0)

    def requirement(self, request: Request) -> str:
        return f"exactly {self.in_words(self.demand(request))} free"

    def why_not(self, host: HostState, search: Search) -> str:
        free = self.in_words(max(self.free(search.fleet.figures)[host.row], 0))
        needed = self.in_words(self.demand(search.request))
        return f"has {free} free, but the instance needs exactly {needed}"


class ExactRamFilter(_ExactFilter):
    resource = MEMORY_MB

    def in_words(self, amount: float) -> str:
        return f"{exact_size(amount)} of RAM"

    def free(self, figures: Figures) -> Column:
        return figures.free_ram_mb

    def demand(self, request: Request) -> int:
        return request.flavor.memory_mb


class ExactCoreFilter(_ExactFilter):
    resource = VCPU

    def in_words(self, amount: float) -> str:
        return counted(int(amount), "vCPU")

    def free(self, figures: Figures) -> Column:
        return figures.vcpus_total - figures.vcpus_used

    def demand(self, request: Request) -> int:
        return request.flavor.vcpus


class ExactDiskFilter(_ExactFilter):
    resource = DISK_GB

    def in_words(self, amount: float) -> str:
        return f"{exact_size(amount)} of disk"

    def free(self, figures: Figures) -> Column:
        return figures.free_disk_mb

    def demand(self, request: Request) -> int:
        return disk_mb(request)


def disk_mb(request: Request) -> int:
    return 1024 * request.flavor.local_gb(request.is_bfv) + request.flavor.swap


def flavor_capacity(search: Search) -> Column:
    """Return how many instances fit each node's free RAM and disk, without overcommit."""
    figures, request = search.fleet.figures, search.request
    capacity = np.full(len(search.fleet), np.inf)
    for free, demand in (
        (figures.free_ram_mb, request.flavor.memory_mb),
        (figures.free_disk_mb, disk_mb(request)),
    ):
        if demand:
            np.minimum(capacity, np.floor(free / demand), out=capacity)
    return capacity.clip(min=0)


def describe_flavor(request: Request) -> str:
    ram, disk = exact_size(request.flavor.memory_mb), exact_size(disk_mb(request))
    return f"{ram} of RAM and {disk} of disk free"


def why_flavor_does_not_fit(host: HostState, request: Request) -> str:
    lacks = []
    for what, free_mb, needed_mb in (
        ("RAM", host.free_ram_mb, request.flavor.memory_mb),
        ("disk", host.free_disk_mb, disk_mb(request)),
    ):
        if needed_mb and free_mb < needed_mb:
            free, needed = size_rounded_down(free_mb), exact_size(needed_mb)
            lacks.append(f"has {free} of {what} free, but the instance needs {needed}")
    return "; ".join(lacks) or f"does not have {describe_flavor(request)}"
