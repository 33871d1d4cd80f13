"""Works out a host's hardware after a guest has left it.

A report does not always say which cells, pages and devices a guest has. If more than one cell, page
size or pool is possible, that resource is not given back, so the host never looks emptier there
than it is.
"""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from scheduler_worker.model.hardware import GuestCell, HardwareDemand, HostHardware, NumaCell
from scheduler_worker.state.hardware.pci import serves


def release(
    host: HostHardware, demand: HardwareDemand, cell_ids: Sequence[int], pins: Collection[int]
) -> HostHardware:
    """Return the host's hardware without the guest.

    `cell_ids` and `pins` are the guest's host cells and pinned CPUs. They are empty if the report
    does not give them.
    """
    guests = demand.topology.cells if demand.topology else ()
    if guests and not cell_ids:
        cell_ids = [cell.id for cell in host.cells if any(_may_hold(cell, each) for each in guests)]
    guest_by_cell = dict(zip(cell_ids, guests, strict=True)) if len(cell_ids) == len(guests) else {}
    pools = list(host.pools)
    for request in demand.pci:
        sources = [i for i, pool in enumerate(pools) if serves(pool.properties, request.specs)]
        if len(sources) > 1 and request.numa_policy != "preferred":
            sources = (
                [i for i in sources if pools[i].numa_node in (None, *guest_by_cell)]
                if guest_by_cell
                else []
            )
        if len(sources) == 1:
            pools[sources[0]] = replace(
                pools[sources[0]], count=pools[sources[0]].count + request.count
            )
    cells = (
        _vacate(cell, guest_by_cell[cell.id], pins) if cell.id in guest_by_cell else cell
        for cell in host.cells
    )
    return HostHardware(tuple(cells), tuple(pools))


def without_guests(host: HostHardware) -> HostHardware:
    """Return the host's NUMA cells as they would be with no guest in them."""

    def emptied(cell: NumaCell) -> NumaCell:
        pages = tuple(replace(each, used=0) for each in cell.mempages)
        return replace(cell, memory_usage=0, cpu_usage=0, pinned_cpus=(), mempages=pages)

    return HostHardware(tuple(map(emptied, host.cells)))


def _may_hold(cell: NumaCell, guest: GuestCell) -> bool:
    return len(cell.pinned_cpus) >= guest.pinned_cpus and bool(
        cell.memory_usage or cell.cpu_usage or cell.pinned_cpus
    )


def _vacate(cell: NumaCell, guest: GuestCell, pins: Collection[int]) -> NumaCell:
    pins = pins or cell.pinned_cpus[: guest.pinned_cpus]
    small_kb = min((each.size_kb for each in cell.mempages), default=0)
    sizes = [
        each.size_kb
        for each in cell.mempages
        if each.used * each.size_kb >= guest.memory_kb
        and guest.page_size
        in (each.size_kb, "any", *(("small", None) if each.size_kb == small_kb else ("large",)))
    ]
    return replace(
        cell,
        memory_usage=max(cell.memory_usage - guest.memory, 0),
        cpu_usage=max(cell.cpu_usage - guest.shared_cpus, 0),
        pinned_cpus=tuple(cpu for cpu in cell.pinned_cpus if cpu not in pins),
        mempages=tuple(
            replace(each, used=each.used - guest.memory_kb // each.size_kb)
            if sizes == [each.size_kb]
            else each
            for each in cell.mempages
        ),
    )
