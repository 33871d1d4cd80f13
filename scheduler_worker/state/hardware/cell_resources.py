"""Tests whether one guest cell fits one host cell, and works out what it takes from it.

A host cell is reduced to a few numbers, its `CellResources`, and every rule is plain arithmetic on
those. So the same code tests one cell, given numbers, and every cell of the fleet, given numpy
columns. That is why it multiplies by a condition where one would expect an `if`.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from scheduler_worker.model.hardware import KIB_PER_MIB, GuestCell, NumaCell
from scheduler_worker.state.hardware.cores import pinnable_cpus, threads_of

# A value of this type is one number, or an array with a number for each cell.
Figures = Any


class CellResources(NamedTuple):
    """The capacity and usage of one host cell, or of many. `memory` and its usage are in MiB."""

    memory: Figures
    memory_usage: Figures
    shared_cpus: Figures
    cpu_usage: Figures
    # The next four are the fields of `cores.PinnableCpus`.
    free_cpus: Figures
    sibling_cpus: Figures
    whole_cores: Figures
    cores_with_free_thread: Figures
    # The next three describe the cell's smallest pages. If it reports no pages, all its memory
    # counts as pages of 1 KiB.
    small_page_kb: Figures
    small_total_kb: Figures
    small_free_kb: Figures
    free_kb_by_page_size: Mapping[int, Figures]

    def figures(self) -> list[Figures]:
        return [*self[:-1], *self.free_kb_by_page_size.values()]

    def take(self, cells: Figures) -> "CellResources":
        """Return a copy of the given cells' entries. The fields must be columns."""
        pages = {size: free[cells] for size, free in self.free_kb_by_page_size.items()}
        return CellResources._make([*(column[cells] for column in self[:-1]), pages])


class Requirement(NamedTuple):
    """An amount that a guest cell needs, and what the host cell has available.

    `available` lists alternatives, such as the free memory in each page size. The whole amount must
    come from one of them.
    """

    what: str
    amount: int
    available: tuple[Figures, ...]
    # False if what is available only limits the size of a guest, and remains for the next guest.
    is_consumed: bool = True
    # If the amounts are of memory, so many of them make a MiB.
    units_per_mib: int | None = None
    # This takes the place of the usual words for a lack, if those would mislead.
    objection: str = ""

    def is_met(self) -> Figures:
        met: Figures = False
        for free in self.available:
            met = met | (free >= self.amount)
        return met


@lru_cache(maxsize=1024)
def resources_of(cell: NumaCell) -> CellResources:
    if cell.mempages:
        small = min(cell.mempages, key=lambda pages: pages.size_kb)
        small_pages = small.size_kb, small.total * small.size_kb, small.free_kb
    else:
        small_pages = 1, cell.memory * KIB_PER_MIB, (cell.memory - cell.memory_usage) * KIB_PER_MIB
    return CellResources(
        cell.memory,
        cell.memory_usage,
        len(cell.cpuset),
        cell.cpu_usage,
        *pinnable_cpus(threads_of(cell)),
        *small_pages,
        {pages.size_kb: pages.free_kb for pages in cell.mempages},
    )


def requirements(
    resources: CellResources, guest: GuestCell, cpu_ratio: Figures, ram_ratio: Figures
) -> Iterator[Requirement]:
    """Yield everything that the guest cell requires of the host cell."""
    yield from _memory_requirements(resources, guest)
    if guest.cpu_policy != "shared":
        yield from _pinning_requirements(resources, guest)
    if guest.cpu_policy != "dedicated":
        free_vcpus = resources.shared_cpus * cpu_ratio - resources.cpu_usage
        free_memory = resources.memory * ram_ratio - resources.memory_usage
        yield Requirement(
            "shared CPUs", guest.shared_cpus, (resources.shared_cpus,), is_consumed=False
        )
        yield Requirement("vCPUs within the allocation ratio", guest.shared_cpus, (free_vcpus,))
        yield Requirement(
            "within the allocation ratio", guest.memory, (free_memory,), units_per_mib=1
        )


def occupied(resources: CellResources, guest: GuestCell) -> CellResources:
    """Return the host cell's resources with the guest cell in it. The guest cell must fit.

    Of the counts of pinnable CPUs, only `free_cpus` is updated. The others depend on which threads
    are taken, which `cores.take_threads` decides.
    """
    kib, page_kb = guest.memory_kb, resources.small_page_kb
    if guest.page_size is not None:
        # The sizes rise, so `page_kb` ends as the largest one that has enough free memory.
        for size, free in sorted(_usable_pages(resources, guest).items()):
            page_kb = page_kb + (free >= kib) * (size - page_kb)
    return resources._replace(
        memory_usage=resources.memory_usage + guest.memory,
        cpu_usage=resources.cpu_usage + guest.shared_cpus,
        free_cpus=resources.free_cpus - guest.pinned_cpus,
        small_free_kb=resources.small_free_kb - kib * (page_kb == resources.small_page_kb),
        free_kb_by_page_size={
            size: free - kib * (page_kb == size)
            for size, free in resources.free_kb_by_page_size.items()
        },
    )


def _usable_pages(resources: CellResources, guest: GuestCell) -> dict[int, Figures]:
    """Return the free KiB by page size. A size that the guest cannot use is 0 or left out."""
    usable = {}
    for size, free in resources.free_kb_by_page_size.items():
        if guest.memory_kb % size:
            continue
        if guest.page_size in (size, "any"):
            usable[size] = free
        elif guest.page_size == "small":
            usable[size] = free * (size == resources.small_page_kb)
        elif guest.page_size == "large":
            usable[size] = free * (size > resources.small_page_kb)
    return usable


def _memory_requirements(resources: CellResources, guest: GuestCell) -> Iterator[Requirement]:
    kib = max(guest.memory_kb, 1)
    if guest.page_size is not None:
        free = 0, *_usable_pages(resources, guest).values()
        yield Requirement("of free pages that it can use", kib, free, units_per_mib=KIB_PER_MIB)
        return
    is_whole_pages = guest.memory_kb % resources.small_page_kb == 0
    if guest.cpu_policy == "shared":
        yield Requirement(
            "of small pages",
            kib,
            (resources.small_total_kb * is_whole_pages,),
            is_consumed=False,
            units_per_mib=KIB_PER_MIB,
        )
    else:
        yield Requirement(
            "of free small pages",
            kib,
            (resources.small_free_kb * is_whole_pages,),
            units_per_mib=KIB_PER_MIB,
        )


def _pinning_requirements(resources: CellResources, guest: GuestCell) -> Iterator[Requirement]:
    pins = guest.dedicated_cpus
    yield Requirement("free dedicated CPUs", guest.pinned_cpus, (resources.free_cpus,))
    if guest.thread_policy == "require":
        yield Requirement("free sibling threads", max(pins, 1), (resources.sibling_cpus,))
    elif guest.thread_policy == "isolate":
        yield Requirement("whole free cores", pins, (resources.whole_cores,))
        yield Requirement(
            "cores with a free thread", guest.pinned_cpus, (resources.cores_with_free_thread,)
        )
    if guest.emulator_cpus or guest.thread_policy == "isolate":
        # The compute host refuses to isolate anything in a cell that pins no vCPU.
        yield Requirement(
            "pinned vCPUs",
            1,
            (pins,),
            is_consumed=False,
            objection="cannot isolate threads for a guest cell that pins no vCPU",
        )
