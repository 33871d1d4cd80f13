"""Chooses the CPUs of a host cell that a guest is pinned to.

A CPU is one hardware thread of a core. Whether a later guest fits depends only on how many threads
each core has left, so most functions here work on those counts and not on CPU ids.
"""

from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from scheduler_worker.model.hardware import GuestCell, NumaCell

Core = frozenset[int]


class Threads(NamedTuple):
    """How many threads are free on each of a cell's cores that can be pinned."""

    free_by_core: tuple[int, ...]
    per_core: int
    # Whether the `isolate` policy can be used. A host with SMT allows it only if it does not keep
    # separate sets of shared and dedicated CPUs.
    can_isolate: bool


class PinnableCpus(NamedTuple):
    """What a cell can still offer under each `hw:cpu_thread_policy`."""

    free_cpus: int
    # For `require`: the most CPUs that can be had by taking the same number of threads, two or
    # more, from each core that is used.
    sibling_cpus: int
    # For `isolate`: each vCPU needs a wholly free core,
    # and the emulator any core with a free thread.
    whole_cores: int
    cores_with_free_thread: int


def threads_per_core(cell: NumaCell) -> int:
    return max(map(len, cell.siblings), default=1)


def threads_of(cell: NumaCell) -> Threads:
    per_core = threads_per_core(cell)
    can_isolate = per_core == 1 or cell.cpuset == cell.pcpuset
    return Threads(tuple(map(len, _free_cores(cell))), per_core, can_isolate)


def pinnable_cpus(threads: Threads) -> PinnableCpus:
    free = sorted(threads.free_by_core, reverse=True)
    # The list is sorted, so the cores with at least `each` free threads end at the last one that
    # has exactly `each`.
    siblings = [each * (free.index(each) + free.count(each)) for each in set(free) if each > 1]
    whole = free.count(threads.per_core) if threads.can_isolate else 0
    return PinnableCpus(sum(free), max(siblings, default=0), whole, len(free) - free.count(0))


def take_threads(threads: Threads, guest: GuestCell) -> Threads:
    """Return the threads that are left once the guest cell is pinned. It must fit."""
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
    """Return the ids of the CPUs that the guest cell takes. It must fit.

    Under the `isolate` policy these include the idle siblings of the CPUs that it runs on.
    """
    after = take_threads(threads_of(cell), guest).free_by_core
    cores = zip(_free_cores(cell), after, strict=True)
    return [cpu for core, left in cores if len(core) > left for cpu in sorted(core)[left:]]


def _take_from_fewest_cores(free: list[int], count: int) -> None:
    """Take `count` threads out of `free`, the same number from each core that is used.

    That number is as large as possible. If no number works, any free threads are taken.
    """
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
