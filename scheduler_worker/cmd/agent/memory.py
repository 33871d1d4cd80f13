"""Which cells and pages of the host the guests' memory is charged to."""

import collections
from collections.abc import Sequence

from msgspec.structs import replace

from scheduler_worker.cmd.agent.cpus import Cpus
from scheduler_worker.cmd.agent.domain import Guest, Memory
from scheduler_worker.cmd.agent.machine import SMALL_PAGE_KB, Machine
from scheduler_worker.cmd.agent.settings import AgentSettings

# A host cell, and a size of page in KiB.
Pool = tuple[int, int]


def settle(guest: Guest, machine: Machine, cpus: Cpus) -> Guest:
    """Fills in what the guest's definition leaves to its host."""

    def settled(part: Memory) -> Memory:
        page_size_kb = part.page_size_kb or machine.default_huge_page_kb
        # The kernel takes memory from the cell of the CPU that first uses it.
        cells = part.host_cells or cpus.cells_of_pins(guest, part.guest_cell)
        if not cells and page_size_kb != SMALL_PAGE_KB:
            cells = frozenset(cell.id for cell in machine.cells)
        return replace(part, page_size_kb=page_size_kb, host_cells=cells)

    return replace(guest, memory=tuple(map(settled, guest.memory)))


class PageUse:
    """Counts the pages of settled guests. Small pages count only where their cell is known."""

    def __init__(self, settings: AgentSettings, machine: Machine, guests: Sequence[Guest]) -> None:
        self._of_guests = collections.Counter[Pool]()
        # Pages that the kernel says are in use, and that no guest has been charged for.
        self._of_others = collections.Counter[Pool]()
        self._offered = collections.Counter[Pool]()
        for cell in machine.cells:
            for size_kb, pages in cell.pages.items():
                reserved = settings.reserved_pages.get((cell.id, size_kb), 0)
                self._of_others[cell.id, size_kb] = max(pages.in_use - reserved, 0)
                self._offered[cell.id, size_kb] = pages.total - reserved
        parts = [(part, guest.is_running) for guest in guests for part in guest.memory]
        # Memory that has no choice of cell comes first.
        for part, is_running in sorted(parts, key=lambda each: len(each[0].host_cells)):
            if part.host_cell is not None or (part.host_cells and part.is_huge):
                self._charge(part, is_running)

    def used(self, pool: Pool) -> int:
        return self._of_guests[pool] + self._of_others[pool]

    def guests_kb(self, cell_id: int) -> int:
        return sum(
            count * size_kb for (cell, size_kb), count in self._of_guests.items() if cell == cell_id
        )

    def _charge(self, part: Memory, is_running: bool) -> None:
        """A running guest already holds its pages. A stopped one will need some that are free."""
        assert part.page_size_kb
        pools = [(cell, part.page_size_kb) for cell in sorted(part.host_cells)]
        owed = part.size_kb // part.page_size_kb
        if is_running:
            for pool in sorted(pools, key=self._of_others.__getitem__, reverse=True):
                held = min(owed, self._of_others[pool])
                self._of_others[pool] -= held
                self._of_guests[pool] += held
                owed -= held
        pools.sort(key=self._free, reverse=True)
        for pool in pools:
            taken = min(owed, self._free(pool))
            self._of_guests[pool] += taken
            owed -= taken
        # If the guests have been promised more than there is, the report shows it.
        self._of_guests[pools[0]] += owed

    def _free(self, pool: Pool) -> int:
        return max(self._offered[pool] - self.used(pool), 0)
