"""Works out which host cells and page sizes the guests' memory is charged to."""

import collections
from collections.abc import Sequence

from msgspec.structs import replace

from scheduler_worker.cmd.agent.cpus import CpuUsage
from scheduler_worker.cmd.agent.domain import Guest, Memory
from scheduler_worker.cmd.agent.machine import SMALL_PAGE_KB, Machine
from scheduler_worker.cmd.agent.settings import AgentSettings

# A pool of pages is identified by its host cell and its page size in KiB.
Pool = tuple[int, int]


def resolve_memory(guest: Guest, machine: Machine, cpus: CpuUsage) -> Guest:
    """Fills in the page sizes and host cells that the guest's XML leaves to the host."""

    def resolved(part: Memory) -> Memory:
        page_size_kb = part.page_size_kb or machine.default_huge_page_kb
        # The kernel takes memory from the cell of the CPU that first uses it.
        cells = part.host_cells or cpus.pinned_host_cells(guest, part.guest_cell)
        if not cells and page_size_kb != SMALL_PAGE_KB:
            cells = frozenset(cell.id for cell in machine.cells)
        return replace(part, page_size_kb=page_size_kb, host_cells=cells)

    return replace(guest, memory=tuple(map(resolved, guest.memory)))


class PageUsage:
    """Counts the pages in use in each pool, given guests that went through `resolve_memory`.

    Small pages are counted only for memory that is bound to one host cell.
    """

    def __init__(self, settings: AgentSettings, machine: Machine, guests: Sequence[Guest]) -> None:
        self._used_by_guests = collections.Counter[Pool]()
        # These are the pages that the kernel says are in use, less those charged to guests.
        self._used_by_others = collections.Counter[Pool]()
        self._offered = collections.Counter[Pool]()
        for cell in machine.cells:
            for size_kb, pages in cell.pages.items():
                reserved = settings.reserved_pages.get((cell.id, size_kb), 0)
                self._used_by_others[cell.id, size_kb] = max(pages.in_use - reserved, 0)
                self._offered[cell.id, size_kb] = pages.total - reserved
        parts = [(part, guest.is_running) for guest in guests for part in guest.memory]
        # Memory that is bound to the fewest cells is charged first, as it has the least choice.
        for part, is_running in sorted(parts, key=lambda each: len(each[0].host_cells)):
            if part.host_cell is not None or (part.host_cells and part.is_huge):
                self._charge(part, is_running)

    def used(self, pool: Pool) -> int:
        return self._used_by_guests[pool] + self._used_by_others[pool]

    def guests_kb(self, cell_id: int) -> int:
        return sum(
            count * size_kb
            for (cell, size_kb), count in self._used_by_guests.items()
            if cell == cell_id
        )

    def _charge(self, part: Memory, is_running: bool) -> None:
        """Charges a block of memory to the pools that it may come from.

        A running guest already has its pages, so they are first taken from those that the kernel
        counts as in use. A stopped guest will need free ones when it starts.
        """
        assert part.page_size_kb
        pools = [(cell, part.page_size_kb) for cell in sorted(part.host_cells)]
        remaining = part.size_kb // part.page_size_kb
        if is_running:
            for pool in sorted(pools, key=self._used_by_others.__getitem__, reverse=True):
                held = min(remaining, self._used_by_others[pool])
                self._used_by_others[pool] -= held
                self._used_by_guests[pool] += held
                remaining -= held
        pools.sort(key=self._free, reverse=True)
        for pool in pools:
            taken = min(remaining, self._free(pool))
            self._used_by_guests[pool] += taken
            remaining -= taken
        # If the guests have been promised more than there is, the report shows it.
        self._used_by_guests[pools[0]] += remaining

    def _free(self, pool: Pool) -> int:
        return max(self._offered[pool] - self.used(pool), 0)
