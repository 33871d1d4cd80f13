"""A host's NUMA cells and PCI devices, and what a guest asks of them."""

from typing import Annotated, Literal

import msgspec

from scheduler_worker.model.value import Count, Value

CpuPolicy = Literal["shared", "dedicated", "mixed"]
EmulatorPolicy = Literal["share", "isolate"]
ThreadPolicy = Literal["prefer", "isolate", "require"]
PciPolicy = Literal["required", "socket", "legacy", "preferred"]
# A page size is a number of KiB, or a choice among the sizes that a host cell has.
PageSize = Annotated[int, msgspec.Meta(gt=0)] | Literal["small", "large", "any"]
# These pairs describe a PCI device, or the device that a request wants. They are sorted by name,
# and the values are in lower case. In a request, None asks for a device without that property.
PciProperties = tuple[tuple[str, str | None], ...]

KIB_PER_MIB = 1024
# These limits apply to hosts and guests alike.
MAX_CELLS = 128
MAX_CPUS = 16_384


class Networks(Value, frozen=True, omit_defaults=True):
    """The networks whose interfaces are next to a host cell, or that a guest uses."""

    physnets: frozenset[str] = frozenset()
    tunneled: bool = False


class MemoryPages(Value, frozen=True):
    size_kb: Count
    total: Count
    used: Count = 0
    reserved: Count = 0

    @property
    def free_kb(self) -> int:
        return max(self.total - self.used - self.reserved, 0) * self.size_kb


class NumaCell(Value, frozen=True, cache_hash=True):
    """One NUMA cell of a host, with the field names of Nova's NUMACell. Memory is in MiB."""

    id: Count
    memory: Count
    memory_usage: Count = 0
    socket: Count | None = None
    # Unpinned guests share the CPUs of `cpuset`, and `cpu_usage` counts their vCPUs.
    cpuset: frozenset[Count] = frozenset()
    cpu_usage: Count = 0
    # Guests can be pinned to the CPUs of `pcpuset`, and `pinned_cpus` are taken. The latter differs
    # on every host and cannot be shared, so it is a tuple, which is an eighth the size of a set.
    pcpuset: frozenset[Count] = frozenset()
    pinned_cpus: tuple[Count, ...] = ()
    # Each set has the threads of one core. A CPU that is in no set is a core by itself.
    siblings: tuple[frozenset[Count], ...] = ()
    mempages: tuple[MemoryPages, ...] = ()
    network_metadata: Networks | None = None


class PciPool(Value, frozen=True):
    """Free devices that are all alike."""

    count: Count
    numa_node: int | None = None
    properties: PciProperties = ()


class HostHardware(Value, frozen=True, gc=True, weakref=True):
    cells: tuple[NumaCell, ...] = ()
    # Devices are handed out from the pools in this order.
    pools: tuple[PciPool, ...] = ()


class GuestCell(Value, frozen=True, omit_defaults=True):
    """One cell of a guest, which needs a host cell to itself. Memory is in MiB."""

    memory: Count
    shared_cpus: Count = 0
    dedicated_cpus: Count = 0
    # These further CPUs are pinned for the emulator's threads. Only a guest's first cell has one.
    emulator_cpus: Count = 0
    page_size: PageSize | None = None
    cpu_policy: CpuPolicy = "shared"
    thread_policy: ThreadPolicy = "prefer"

    @property
    def memory_kb(self) -> int:
        return self.memory * KIB_PER_MIB

    @property
    def pinned_cpus(self) -> int:
        return self.dedicated_cpus + self.emulator_cpus


class GuestTopology(Value, frozen=True, omit_defaults=True):
    cells: tuple[GuestCell, ...]
    networks: Networks | None = None
    # The host must have SMT, whichever thread policy the cells ended up with.
    needs_threads: bool = False


class PciRequest(Value, frozen=True, omit_defaults=True):
    """A number of devices, each of which matches any one of `specs`."""

    count: Count
    specs: tuple[PciProperties, ...] = ((),)
    numa_policy: PciPolicy = "legacy"


class HardwareDemand(Value, frozen=True, omit_defaults=True, cache_hash=True):
    """What one guest needs. Claims store this, so only add fields, and give them defaults."""

    topology: GuestTopology | None = None
    pci: tuple[PciRequest, ...] = ()


class FitRules(Value, frozen=True):
    """The settings under which a guest's cells are fitted to a host's."""

    cpu_allocation_ratio: float
    ram_allocation_ratio: float
    # If this is true, the fullest host cell is tried first, and otherwise the emptiest.
    pack_cells: bool = False


class NumaLimits(Value, frozen=True):
    """What nova-compute needs in order to repeat the scheduler's NUMA fit when it claims."""

    cpu_allocation_ratio: float
    ram_allocation_ratio: float
    networks: Networks | None = None
