"""What a guest's networks and devices ask of its choice of cells, as quotas for the search."""

from collections import Counter
from collections.abc import Iterator, Sequence

from scheduler_worker.model.hardware import HostHardware, Networks, PciRequest
from scheduler_worker.state.hardware.pci import devices_by_cell, on_same_sockets, serves
from scheduler_worker.state.hardware.search import Quota


def network_quotas(host: HostHardware, wanted: Networks | None) -> list[Quota]:
    """One cell next to each network, for the networks that the host ties to cells at all."""
    if wanted is None:
        return []
    wired = {cell.id: cell.network_metadata for cell in host.cells if cell.network_metadata}
    homes = [[id for id, has in wired.items() if name in has.physnets] for name in wanted.physnets]
    if wanted.tunneled:
        homes.append([id for id, has in wired.items() if has.tunneled])
    return [Quota(1, dict.fromkeys(cells, 1)) for cells in homes if cells]


def device_quotas(host: HostHardware, requests: Sequence[PciRequest]) -> Iterator[Quota]:
    """Enough devices in reach. Requests may compete for them, so this is no guarantee."""
    totals: Counter[PciRequest] = Counter()
    for request in requests:
        totals[PciRequest(1, request.specs, request.numa_policy)] += request.count
    for kind, count in totals.items():
        free = devices_by_cell([pool for pool in host.pools if serves(pool.properties, kind.specs)])
        near = {cell.id: free[cell.id] for cell in host.cells}
        if kind.numa_policy == "preferred" or free.total() < count:
            yield Quota(count - free.total(), {})
        elif kind.numa_policy == "socket":
            reach = {id: on_same_sockets(host, [id]) | {id} for id in near}
            yield Quota(count, {id: sum(near[other] for other in reach[id]) for id in near})
        else:
            yield Quota(count - free[None] if kind.numa_policy == "legacy" else count, near)
