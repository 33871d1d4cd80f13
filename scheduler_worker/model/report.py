"""What a compute node says about itself."""

from typing import Any

from scheduler_worker.model.hardware import HostHardware
from scheduler_worker.model.value import Amount, Count, Figure, NodeKey, Value

VCPU = "VCPU"
PCPU = "PCPU"
MEMORY_MB = "MEMORY_MB"
DISK_GB = "DISK_GB"
# The resource classes that a report may also give as flat figures, and the names of those.
FLAT_FIGURES = {VCPU: "vcpus", MEMORY_MB: "memory_mb", DISK_GB: "local_gb"}


class Inventory(Value, frozen=True):
    """One resource class of a node. `used` excludes `reserved`."""

    total: Figure
    used: Figure = 0
    reserved: Figure = 0
    allocation_ratio: Amount | None = None
    max_unit: Figure | None = None


class Instance(Value, frozen=True):
    """What is known of an instance besides its UUID. Equal ones are shared."""

    project_id: str | None = None
    flavor_id: str | None = None
    image_properties: frozenset[tuple[str, str]] = frozenset()


class HostFacts(Value, frozen=True):
    """The part of a report that does not change with usage."""

    uuid: str | None = None
    cell_uuid: str | None = None
    # A disabled cell takes only instances that move within it.
    cell_disabled: bool = False
    host_ip: str | None = None
    hypervisor_type: str | None = None
    hypervisor_version: Count | None = None
    supported_instances: tuple[tuple[str, str, str], ...] = ()
    cpu_info: dict[str, Any] | str | None = None
    traits: frozenset[str] = frozenset()
    labels: dict[str, str] = {}
    candidate_host_types: dict[str, Any] = {}


class Usage(Value, frozen=True):
    """The flat figures of a report. None is a figure that the node did not give."""

    vcpus: Figure | None = None
    vcpus_used: Figure = 0
    cpu_allocation_ratio: Amount | None = None
    memory_mb: Figure | None = None
    memory_mb_used: Figure = 0
    ram_allocation_ratio: Amount | None = None
    local_gb: Figure | None = None
    local_gb_used: Figure = 0
    disk_allocation_ratio: Amount | None = None
    disk_available_least: Figure | None = None


class Workload(Value, frozen=True):
    """The entries of `stats` that the scheduler itself reads."""

    num_instances: Count | None = None
    io_workload: Count = 0
    failed_builds: Count = 0


class HostReport(Value, frozen=True):
    host: str
    node: str
    # When the host measured, by its own clock, in seconds since the epoch.
    timestamp: float | None = None
    enabled: bool = True
    disabled_reason: str | None = None
    facts: HostFacts = HostFacts()
    usage: Usage = Usage()
    workload: Workload = Workload()
    inventories: dict[str, Inventory] = {}
    hardware: HostHardware = HostHardware()
    # None, unlike empty, means that the node does not say.
    instances: dict[str, Instance] | None = None
    consumers: frozenset[str] | None = None
    stats: dict[str, Any] = {}
    metrics: dict[str, float] = {}
    # Keys that the scheduler does not know, kept for filters.
    extra: dict[str, Any] = {}

    @property
    def key(self) -> NodeKey:
        return self.host, self.node
