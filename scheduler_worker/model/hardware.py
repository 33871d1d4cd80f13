"""A host's NUMA cells and PCI devices, and what a guest asks of them."""

from typing import Annotated, Literal

import msgspec

from scheduler_worker.model.value import Count, Value

CpuPolicy = Literal["shared", "dedicated", "mixed"]
EmulatorPolicy = Literal["share", "isolate"]
ThreadPolicy = Literal["prefer", "isolate", "require"]
PciPolicy = Literal["required", "socket", "legacy", "preferred"]
# A size in KiB, or a choice among the sizes that a host cell has.
PageSize = Annotated[int, msgspec.Meta(gt=0)] | Literal["small", "large", "any"]
# What a PCI device is, or must be: names with their values in lower case, sorted by name.
# None asks for a device without that property.
PciProperties = tuple[tuple[str, str | None], ...]

KIB_PER_MIB = 1024
# Stated limits, for hosts and guests alike.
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
    """One cell of a host. Memory is in MiB."""

    id: Count
    memory: Count
    memory_usage: Count = 0
    socket: Count | None = None
    # The CPUs that guests share, and how many vCPUs run on them.
    cpuset: frozenset[Count] = frozenset()
    cpu_usage: Count = 0
    # The CPUs that can be pinned, and those that are. Hosts share their sets, but each has
    # pins of its own, and a tuple of them is an eighth the size of a set.
    pcpuset: frozenset[Count] = frozenset()
    pinned_cpus: tuple[Count, ...] = ()
    # The threads of each core. A CPU that is in none is a core by itself.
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
    # In the order in which devices are handed out.
    pools: tuple[PciPool, ...] = ()


class GuestCell(Value, frozen=True, omit_defaults=True):
    """One cell of a guest, which needs a host cell to itself. Memory is in MiB."""

    memory: Count
    shared_cpus: Count = 0
    dedicated_cpus: Count = 0
    # Pinned besides, for the emulator's threads. Only a guest's first cell has one.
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
    """What one guest needs. Stored with its claim: add fields only, and with defaults."""

    topology: GuestTopology | None = None
    pci: tuple[PciRequest, ...] = ()


class FitRules(Value, frozen=True):
    cpu_allocation_ratio: float
    ram_allocation_ratio: float
    # Prefer the fullest cell to the emptiest.
    pack_cells: bool = False


class NumaLimits(Value, frozen=True):
    """What the compute host needs to repeat the fit."""

    cpu_allocation_ratio: float
    ram_allocation_ratio: float
    networks: Networks | None = None
