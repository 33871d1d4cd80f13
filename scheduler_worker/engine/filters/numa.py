"""The filter for guests with a NUMA topology, such as those with pinned CPUs or huge pages."""

from typing import Any

from scheduler_worker.engine.filters.steering import SetsLimits
from scheduler_worker.model.hardware import GuestTopology, NumaLimits, PciRequest
from scheduler_worker.plugin import Column, HostState, Mask, Request, Search
from scheduler_worker.state.hardware import reasons
from scheduler_worker.state.hardware.numa_fit import NumaFit


class NUMATopologyFilter(SetsLimits):
    """Passes hosts that have a cell with room for each of the guest's NUMA cells."""

    def applies(self, request: Request) -> bool:
        return request.hardware is not None and request.hardware.topology is not None

    def mask(self, search: Search) -> Mask:
        return NumaFit.of(search.fleet, *_shape(search.request)).mask()

    def capacity(self, search: Search) -> Column:
        return NumaFit.of(search.fleet, *_shape(search.request)).capacity(search.candidates)

    def limits(self, host: HostState, search: Search) -> dict[str, Any]:
        topology, _ = _shape(search.request)
        ratios = host.cpu_allocation_ratio, host.ram_allocation_ratio
        return {"numa_topology": NumaLimits(*ratios, topology.networks)}

    def requirement(self, request: Request) -> str:
        return reasons.describe_topology(*_shape(request))

    def why_not(self, host: HostState, search: Search) -> str:
        if host.hardware_overbooked:
            return reasons.OVERBOOKED
        return reasons.why_no_cells(host.hardware, *_shape(search.request), host.fit_rules)


def _shape(request: Request) -> tuple[GuestTopology, tuple[PciRequest, ...]]:
    assert request.hardware and request.hardware.topology
    return request.hardware.topology, request.hardware.pci
