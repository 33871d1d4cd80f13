"""The host's shared and dedicated CPUs, and what the guests take of each."""

from collections.abc import Iterable, Sequence

from scheduler_worker.cmd.agent.domain import Guest
from scheduler_worker.cmd.agent.machine import Machine
from scheduler_worker.cmd.agent.settings import AgentSettings


class CpuUsage:
    """Sorts the guests' threads into those pinned to dedicated CPUs and those that float.

    A thread is given as its affinity: the set of host CPUs on which it may run, empty for any.
    """

    def __init__(self, settings: AgentSettings, machine: Machine, guests: Sequence[Guest]) -> None:
        shared = machine.cpus if settings.shared_cpus is None else settings.shared_cpus
        self.shared = shared & machine.cpus
        self.dedicated = settings.dedicated_cpus & machine.cpus
        self._cells = machine.cells
        vcpus = [vcpu.host_cpus for guest in guests for vcpu in guest.vcpus]
        helpers = [thread for guest in guests for thread in guest.helper_threads]
        self.pinned = self.dedicated_cpus_of([*vcpus, *helpers])
        # This has the affinity of each vCPU that is not pinned.
        self.floating = [allowed for allowed in vcpus if not self.is_pinned(allowed)]

    def is_pinned(self, allowed: frozenset[int]) -> bool:
        """A thread counts as pinned if it may run only on dedicated CPUs."""
        return bool(allowed) and allowed <= self.dedicated

    def dedicated_cpus_of(self, threads: Iterable[frozenset[int]]) -> frozenset[int]:
        """Returns the dedicated CPUs to which any of these threads is pinned."""
        return frozenset().union(*filter(self.is_pinned, threads))

    def pinned_host_cells(self, guest: Guest, guest_cell: int) -> frozenset[int]:
        """Returns the host cells to which the vCPUs of one of the guest's cells are pinned."""
        pins = self.dedicated_cpus_of(
            each.host_cpus for each in guest.vcpus if each.guest_cell == guest_cell
        )
        return frozenset(cell.id for cell in self._cells if cell.cpus & pins)
