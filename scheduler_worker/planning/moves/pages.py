"""Checks that a live migration keeps the page size, if the flavor only says `large` or `any`."""

from scheduler_worker.model.hardware import FitRules, HardwareDemand, HostHardware, NumaCell
from scheduler_worker.model.report import Instance
from scheduler_worker.model.request import Request
from scheduler_worker.state.hardware.cell_resources import occupied, resources_of
from scheduler_worker.state.hardware.fit import choose_cells


def current_page_sizes(instance: Instance, request: Request, host: HostHardware) -> tuple[int, ...]:
    """Returns the page sizes in KiB that the guest's first NUMA cell may be using now.

    There are none if the request leaves no choice. Otherwise there is one, unless the host does not
    report it and the host's figures fit several.
    """
    topology = request.hardware.topology if request.hardware else None
    if not topology or (guest := topology.cells[0]).page_size not in ("large", "any"):
        return ()
    if instance.mobility.page_size_kb:
        return (instance.mobility.page_size_kb,)
    cells = [cell for cell in host.cells if instance.numa_cells[:1] in ((), (cell.id,))]
    pools = [
        pool
        for cell in cells
        for pool in cell.mempages
        if guest.page_size == "any" or pool.size_kb > _smallest(cell)
    ]
    in_use = [pool for pool in pools if pool.used * pool.size_kb >= guest.memory_kb]
    return tuple(sorted({pool.size_kb for pool in in_use or pools}))


def keeps_page_size(
    host: HostHardware, demand: HardwareDemand, rules: FitRules, size_kb: int
) -> bool:
    """Tells whether the guest would get pages of this size on the host.

    Nova fits the guest afresh, to the largest pages with room, and refuses if their size differs.
    """
    assert demand.topology
    cell_ids = choose_cells(host, demand.topology, demand.pci, rules)
    if cell_ids is None:
        # The NUMA filter refuses a full host. It passes here, as bystanders may yet make room.
        return any(
            pool.size_kb == size_kb and pool.total for cell in host.cells for pool in cell.mempages
        )
    before = resources_of(next(cell for cell in host.cells if cell.id == cell_ids[0]))
    after = occupied(before, demand.topology.cells[0])
    return after.free_kb_by_page_size.get(size_kb) != before.free_kb_by_page_size.get(size_kb)


def _smallest(cell: NumaCell) -> int:
    return min(pool.size_kb for pool in cell.mempages)
