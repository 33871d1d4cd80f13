"""Which of a cell's CPUs a guest is pinned to."""

from functools import lru_cache
from itertools import chain

from scheduler_worker.model.hardware import GuestCell, NumaCell

Core = frozenset[int]


@lru_cache(maxsize=4096)
def _pinnable_cores(pcpuset: frozenset[int], siblings: tuple[Core, ...]) -> tuple[Core, ...]:
    alone = (frozenset([cpu]) for cpu in sorted(pcpuset.difference(*siblings)))
    return tuple(core & pcpuset for core in chain(siblings, alone) if core & pcpuset)


def free_cores(cell: NumaCell) -> list[Core]:
    """The threads that can still be pinned, for each core that has any."""
    pinned = frozenset(cell.pinned_cpus)
    cores = _pinnable_cores(cell.pcpuset, cell.siblings)
    return [free for core in cores if (free := core - pinned)]


def threads_per_core(cell: NumaCell) -> int:
    return max(map(len, cell.siblings), default=1)


def choose_pins(cell: NumaCell, guest: GuestCell) -> list[int]:
    """The CPUs that nobody else can have once the guest, which must fit, is in the cell."""
    cores = free_cores(cell)
    if guest.thread_policy == "isolate":
        threads = threads_per_core(cell)
        taken = [core for core in cores if len(core) == threads][: guest.dedicated_cpus]
        taken += [core for core in cores if core not in taken][: guest.emulator_cpus]
        return list(chain(*taken))
    pins = _on_fewest_cores(cores, guest.dedicated_cpus)
    if guest.emulator_cpus:
        pins += [cpu for core in cores for cpu in sorted(core.difference(pins))][:1]
    return pins


def _on_fewest_cores(cores: list[Core], count: int) -> list[int]:
    """Takes equally many threads of each core, as many as can be, or else whatever is free."""
    for threads in range(max(map(len, cores), default=0), 0, -1):
        roomy = [core for core in cores if len(core) >= threads]
        if threads * len(roomy) >= count:
            return [cpu for core in roomy[:count] for cpu in sorted(core)[:threads]][:count]
    return [cpu for core in cores for cpu in sorted(core)][:count]
