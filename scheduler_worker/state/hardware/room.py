"""Whether one guest cell fits one host cell, and what it takes from it.

A host cell is boiled down to a few figures, and the rules are plain arithmetic on those. So the
same rules judge one cell, given numbers, and every cell of the fleet, given columns.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from scheduler_worker.model.hardware import KIB_PER_MIB, GuestCell, NumaCell
from scheduler_worker.state.hardware.cores import pinnable_cpus, threads_of

# One number, or an array with a number for each cell.
Figures = Any


class Room(NamedTuple):
    """What a host cell has to offer."""

    memory: Figures
    memory_usage: Figures
    shared_cpus: Figures
    cpu_usage: Figures
    # As in PinnableCpus.
    free_cpus: Figures
    sibling_cpus: Figures
    whole_cores: Figures
    open_cores: Figures
    # The smallest pages, or all memory if the cell reports none.
    small_page_kb: Figures
    small_total_kb: Figures
    small_free_kb: Figures
    free_kb_by_page_size: Mapping[int, Figures]

    def figures(self) -> list[Figures]:
        return [*self[:-1], *self.free_kb_by_page_size.values()]

    def take(self, cells: Figures) -> "Room":
        """A copy of some entries of each column."""
        pages = {size: free[cells] for size, free in self.free_kb_by_page_size.items()}
        return Room._make([*(column[cells] for column in self[:-1]), pages])


class Need(NamedTuple):
    """An amount that has to come out of a single one of `stocks`."""

    what: str
    amount: int
    stocks: tuple[Figures, ...]
    # If not, the stock only limits a guest's size, and is there for the next one too.
    uses_up: bool = True

    def is_met(self) -> Figures:
        met: Figures = False
        for stock in self.stocks:
            met = met | (stock >= self.amount)
        return met


@lru_cache(maxsize=1024)
def room_of(cell: NumaCell) -> Room:
    if cell.mempages:
        small = min(cell.mempages, key=lambda pages: pages.size_kb)
        small_pages = small.size_kb, small.total * small.size_kb, small.free_kb
    else:
        small_pages = 1, cell.memory * KIB_PER_MIB, (cell.memory - cell.memory_usage) * KIB_PER_MIB
    return Room(
        cell.memory,
        cell.memory_usage,
        len(cell.cpuset),
        cell.cpu_usage,
        *pinnable_cpus(threads_of(cell)),
        *small_pages,
        {pages.size_kb: pages.free_kb for pages in cell.mempages},
    )


def needs(room: Room, guest: GuestCell, cpu_ratio: Figures, ram_ratio: Figures) -> Iterator[Need]:
    """All that the guest cell asks of the host cell."""
    yield from _memory_needs(room, guest)
    if guest.cpu_policy != "shared":
        yield from _pinning_needs(room, guest)
    if guest.cpu_policy != "dedicated":
        free_vcpus = room.shared_cpus * cpu_ratio - room.cpu_usage
        free_memory = room.memory * ram_ratio - room.memory_usage
        yield Need("shared CPUs", guest.shared_cpus, (room.shared_cpus,), uses_up=False)
        yield Need("vCPUs within the allocation ratio", guest.shared_cpus, (free_vcpus,))
        yield Need("MiB within the allocation ratio", guest.memory, (free_memory,))


def occupied(room: Room, guest: GuestCell) -> Room:
    """What is left once the guest cell, which must fit, is in. `cores` says which threads go."""
    kib, page_kb = guest.memory_kb, room.small_page_kb
    if guest.page_size is not None:
        for size, free in sorted(_usable_pages(room, guest).items()):  # the largest that suffice
            page_kb = page_kb + (free >= kib) * (size - page_kb)
    return room._replace(
        memory_usage=room.memory_usage + guest.memory,
        cpu_usage=room.cpu_usage + guest.shared_cpus,
        free_cpus=room.free_cpus - guest.pinned_cpus,
        small_free_kb=room.small_free_kb - kib * (page_kb == room.small_page_kb),
        free_kb_by_page_size={
            size: free - kib * (page_kb == size) for size, free in room.free_kb_by_page_size.items()
        },
    )


def _usable_pages(room: Room, guest: GuestCell) -> dict[int, Figures]:
    """Free KiB by page size, or 0 where the guest cannot use that size."""
    usable = {}
    for size, free in room.free_kb_by_page_size.items():
        if guest.memory_kb % size:
            continue
        if guest.page_size in (size, "any"):
            usable[size] = free
        elif guest.page_size == "small":
            usable[size] = free * (size == room.small_page_kb)
        elif guest.page_size == "large":
            usable[size] = free * (size > room.small_page_kb)
    return usable


def _memory_needs(room: Room, guest: GuestCell) -> Iterator[Need]:
    kib = max(guest.memory_kb, 1)
    if guest.page_size is not None:
        yield Need(
            "KiB of free pages that it can use", kib, (0, *_usable_pages(room, guest).values())
        )
        return
    is_whole_pages = guest.memory_kb % room.small_page_kb == 0
    if guest.cpu_policy == "shared":
        yield Need(
            "KiB of small pages", kib, (room.small_total_kb * is_whole_pages,), uses_up=False
        )
    else:
        yield Need("KiB of free small pages", kib, (room.small_free_kb * is_whole_pages,))


def _pinning_needs(room: Room, guest: GuestCell) -> Iterator[Need]:
    pins = guest.dedicated_cpus
    yield Need("free dedicated CPUs", guest.pinned_cpus, (room.free_cpus,))
    if guest.thread_policy == "require":
        yield Need("free sibling threads", max(pins, 1), (room.sibling_cpus,))
    elif guest.thread_policy == "isolate":
        yield Need("whole free cores", pins, (room.whole_cores,))
        yield Need("cores with a free thread", guest.pinned_cpus, (room.open_cores,))
    if guest.emulator_cpus or guest.thread_policy == "isolate":
        # The compute host refuses to isolate anything in a cell that pins no vCPU.
        yield Need("pinned vCPUs in a guest cell that isolates threads", 1, (pins,), uses_up=False)
