"""A running guest keeps its page size, even if its flavor only says `large` or `any`."""

from scheduler_worker.model.hardware import FitRules, HardwareDemand, HostHardware, NumaCell
from scheduler_worker.model.report import Instance
from scheduler_worker.model.request import Request
from scheduler_worker.state.hardware.cell_resources import occupied, resources_of
from scheduler_worker.state.hardware.fit import choose_cells


def current_page_sizes(instance: Instance, request: Request, host: HostHardware) -> tuple[int, ...]:
    """The sizes in KiB that the guest's first cell may have, if its request leaves a choice.

    There is one, unless the host does not say and its figures fit several.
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
    """Nova fits the guest afresh, to the largest pages with room, and refuses if they differ."""
    assert demand.topology
    cell_ids = choose_cells(host, demand.topology, demand.pci, rules)
    if cell_ids is None:
        # The host is full, which the NUMA filter will say. Others may yet make way.
        return any(
            pool.size_kb == size_kb and pool.total for cell in host.cells for pool in cell.mempages
        )
    before = resources_of(next(cell for cell in host.cells if cell.id == cell_ids[0]))
    after = occupied(before, demand.topology.cells[0])
    return after.free_kb_by_page_size.get(size_kb) != before.free_kb_by_page_size.get(size_kb)


def _smallest(cell: NumaCell) -> int:
    return min(pool.size_kb for pool in cell.mempages)
