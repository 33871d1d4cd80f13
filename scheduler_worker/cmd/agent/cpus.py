"""The host's shared and dedicated CPUs, and what the guests take of each."""

from collections.abc import Iterable, Sequence

from scheduler_worker.cmd.agent.domain import Guest
from scheduler_worker.cmd.agent.machine import Machine
from scheduler_worker.cmd.agent.settings import AgentSettings


class Cpus:
    def __init__(self, settings: AgentSettings, machine: Machine, guests: Sequence[Guest]) -> None:
        shared = machine.cpus if settings.shared_cpus is None else settings.shared_cpus
        self.shared = shared & machine.cpus
        self.dedicated = settings.dedicated_cpus & machine.cpus
        self._cells = machine.cells
        vcpus = [vcpu.host_cpus for guest in guests for vcpu in guest.vcpus]
        helpers = [thread for guest in guests for thread in guest.helper_threads]
        self.pinned = self.taken_by([*vcpus, *helpers])
        # For each vCPU that is not pinned, where it may run.
        self.floating = [allowed for allowed in vcpus if not self.is_pin(allowed)]

    def is_pin(self, allowed: frozenset[int]) -> bool:
        return bool(allowed) and allowed <= self.dedicated

    def taken_by(self, threads: Iterable[frozenset[int]]) -> frozenset[int]:
        """The dedicated CPUs of some threads, each given as the CPUs on which it may run."""
        return frozenset().union(*filter(self.is_pin, threads))

    def cells_of_pins(self, guest: Guest, guest_cell: int) -> frozenset[int]:
        """The host cells in which the vCPUs of one of the guest's cells are pinned."""
        pins = self.taken_by(
            each.host_cpus for each in guest.vcpus if each.guest_cell == guest_cell
        )
        return frozenset(cell.id for cell in self._cells if cell.cpus & pins)
