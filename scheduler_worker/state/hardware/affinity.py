"""Turns a guest's network and PCI affinity into constraints on its choice of host cells."""

from collections import Counter
from collections.abc import Iterator, Sequence

from scheduler_worker.model.hardware import HostHardware, Networks, PciRequest
from scheduler_worker.state.hardware.pci import devices_by_cell, on_same_sockets, serves
from scheduler_worker.state.hardware.search import Minimum


def network_minimums(host: HostHardware, wanted: Networks | None) -> list[Minimum]:
    """Require a cell next to each wanted network, unless the host ties that network to no cell."""
    if wanted is None:
        return []
    networks_by_cell = {
        cell.id: cell.network_metadata for cell in host.cells if cell.network_metadata
    }
    cells_by_network = [
        [id for id, has in networks_by_cell.items() if name in has.physnets]
        for name in wanted.physnets
    ]
    if wanted.tunneled:
        cells_by_network.append([id for id, has in networks_by_cell.items() if has.tunneled])
    return [Minimum(1, dict.fromkeys(cells, 1)) for cells in cells_by_network if cells]


def device_minimums(host: HostHardware, requests: Sequence[PciRequest]) -> Iterator[Minimum]:
    """Require enough free devices near the chosen cells, by each request's NUMA policy.

    These constraints only prune the search. Different requests may compete for the same devices, so
    `take_devices` must still confirm a choice.
    """
    totals: Counter[PciRequest] = Counter()
    for request in requests:
        totals[PciRequest(1, request.specs, request.numa_policy)] += request.count
    for kind, count in totals.items():
        free = devices_by_cell([pool for pool in host.pools if serves(pool.properties, kind.specs)])
        near = {cell.id: free[cell.id] for cell in host.cells}
        if kind.numa_policy == "preferred" or free.total() < count:
            # The choice of cells makes no difference: this is met always, or never.
            yield Minimum(count - free.total(), {})
        elif kind.numa_policy == "socket":
            reach = {id: on_same_sockets(host, [id]) | {id} for id in near}
            yield Minimum(count, {id: sum(near[other] for other in reach[id]) for id in near})
        else:
            yield Minimum(count - free[None] if kind.numa_policy == "legacy" else count, near)
