"""A host's NUMA cells and PCI devices, and what a guest asks of them."""

from scheduler_worker.model.value import Count, Value


class MemoryPages(Value, frozen=True):
    size_kb: Count
    total: Count
    used: Count = 0
    reserved: Count = 0


class NumaCell(Value, frozen=True):
    id: Count
    memory: Count
    memory_usage: Count = 0
    socket: Count | None = None
    cpuset: frozenset[Count] = frozenset()
    cpu_usage: Count = 0
    pcpuset: frozenset[Count] = frozenset()
    pinned_cpus: frozenset[Count] = frozenset()
    siblings: tuple[frozenset[Count], ...] = ()
    mempages: tuple[MemoryPages, ...] = ()


class PciPool(Value, frozen=True):
    count: Count


class HostHardware(Value, frozen=True):
    cells: tuple[NumaCell, ...] = ()
    pools: tuple[PciPool, ...] = ()


class GuestCell(Value, frozen=True):
    memory: Count
    shared_cpus: Count = 0
    dedicated_cpus: Count = 0


class GuestTopology(Value, frozen=True):
    cells: tuple[GuestCell, ...]


class PciRequest(Value, frozen=True):
    count: Count


class HardwareDemand(Value, frozen=True):
    """What one guest needs. Stored with its claim."""

    topology: GuestTopology | None = None
    pci: tuple[PciRequest, ...] = ()


class FitRules(Value, frozen=True):
    cpu_allocation_ratio: float
    ram_allocation_ratio: float
    pack_cells: bool = False


class NumaLimits(Value, frozen=True):
    """What the compute host needs to repeat the fit."""

    cpu_allocation_ratio: float
    ram_allocation_ratio: float
