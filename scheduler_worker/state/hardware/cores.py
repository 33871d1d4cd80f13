"""Which of a cell's CPUs a guest is pinned to.

Later guests care only how many threads each core has left, so the rules are about those counts.
"""

from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from scheduler_worker.model.hardware import GuestCell, NumaCell

Core = frozenset[int]


class Threads(NamedTuple):
    """The state of a cell's pinnable cores."""

    free_by_core: tuple[int, ...]
    per_core: int
    # With SMT, only a host that keeps no separate set of shared CPUs gives out whole cores.
    can_isolate: bool


class PinnableCpus(NamedTuple):
    free_cpus: int
    # The most CPUs that can be had by taking two or more threads, equally many, of each core.
    sibling_cpus: int
    # Cores that a guest can have to itself, and cores with any thread free.
    whole_cores: int
    open_cores: int


def threads_per_core(cell: NumaCell) -> int:
    return max(map(len, cell.siblings), default=1)


def threads_of(cell: NumaCell) -> Threads:
    per_core = threads_per_core(cell)
    can_isolate = per_core == 1 or cell.cpuset == cell.pcpuset
    return Threads(tuple(map(len, _free_cores(cell))), per_core, can_isolate)


def pinnable_cpus(threads: Threads) -> PinnableCpus:
    free = sorted(threads.free_by_core, reverse=True)
    # The cores with at least `each` threads free are those up to the last with just that many.
    siblings = [each * (free.index(each) + free.count(each)) for each in set(free) if each > 1]
    whole = free.count(threads.per_core) if threads.can_isolate else 0
    return PinnableCpus(sum(free), max(siblings, default=0), whole, len(free) - free.count(0))


def take_threads(threads: Threads, guest: GuestCell) -> Threads:
    """What is left once the guest, which must fit, is in the cell."""
    free = list(threads.free_by_core)
    if guest.thread_policy == "isolate":
        for _ in range(guest.dedicated_cpus):
            free[free.index(threads.per_core)] = 0
    else:
        _take_from_fewest_cores(free, guest.dedicated_cpus)
    if guest.emulator_cpus:
        core = next(core for core, left in enumerate(free) if left)
        free[core] = 0 if guest.thread_policy == "isolate" else free[core] - 1
    return Threads(tuple(free), threads.per_core, threads.can_isolate)


def choose_pins(cell: NumaCell, guest: GuestCell) -> list[int]:
    """The CPUs that nobody else can have once the guest, which must fit, is in the cell."""
    after = take_threads(threads_of(cell), guest).free_by_core
    cores = zip(_free_cores(cell), after, strict=True)
    return [cpu for core, left in cores if len(core) > left for cpu in sorted(core)[left:]]


def _take_from_fewest_cores(free: list[int], count: int) -> None:
    """Takes equally many threads of each core, as many as can be, or else whatever is free."""
    least, most = 1, max(free, default=0)
    for each in range(most, 0, -1):
        if each * sum(map(free.count, range(each, most + 1))) >= count:
            least = most = each
            break
    for core, left in enumerate(free):
        if not count:
            return
        if left >= least:
            taken = min(left, most, count)
            free[core] -= taken
            count -= taken


@lru_cache(maxsize=64)
def _free_cores(cell: NumaCell) -> tuple[Core, ...]:
    pinned = frozenset(cell.pinned_cpus)
    return tuple([core - pinned for core in _pinnable_cores(cell.pcpuset, cell.siblings)])


@lru_cache(maxsize=4096)
def _pinnable_cores(pcpuset: frozenset[int], siblings: tuple[Core, ...]) -> tuple[Core, ...]:
    alone = (frozenset([cpu]) for cpu in sorted(pcpuset.difference(*siblings)))
    return tuple(core & pcpuset for core in chain(siblings, alone) if core & pcpuset)
