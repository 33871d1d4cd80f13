"""The filter for guests that ask for PCI devices."""

from scheduler_worker.model.hardware import PciRequest
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search
from scheduler_worker.state.hardware import reasons
from scheduler_worker.state.hardware.pci_fit import guests_by_devices


class PciPassthroughFilter(Filter):
    """Passes hosts that have the PCI devices free. NUMATopologyFilter checks their affinity."""

    def applies(self, request: Request) -> bool:
        return bool(_requests(request))

    def mask(self, search: Search) -> Mask:
        return guests_by_devices(search.fleet, _requests(search.request), limit=1) > 0

    def capacity(self, search: Search) -> Column:
        return guests_by_devices(search.fleet, _requests(search.request), MAX_INSTANCES_PER_REQUEST)

    def requirement(self, request: Request) -> str:
        return reasons.describe_devices(_requests(request))

    def why_not(self, host: HostState, search: Search) -> str:
        if host.hardware_overbooked:
            return reasons.OVERBOOKED
        return reasons.why_no_devices(host.hardware, _requests(search.request))


def _requests(request: Request) -> tuple[PciRequest, ...]:
    return request.hardware.pci if request.hardware else ()
