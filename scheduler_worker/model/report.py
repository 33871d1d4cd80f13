"""What a compute node says about itself."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from scheduler_worker.model.hardware import HostHardware
from scheduler_worker.model.providers import Provider
from scheduler_worker.model.spec import ServerGroup, Spec
from scheduler_worker.model.value import Amount, Count, Figure, Identifier, NodeKey, Text, Value

VCPU = "VCPU"
PCPU = "PCPU"
MEMORY_MB = "MEMORY_MB"
DISK_GB = "DISK_GB"
# The resource classes that a report may also give as flat figures, and the names of those.
FLAT_FIGURES = {VCPU: "vcpus", MEMORY_MB: "memory_mb", DISK_GB: "local_gb"}

HOST_STATES = ("up", "disabled", "down", "stale")
# Why a node is out of use when nobody decided that it should be. It is "down" if Nova says that
# its service is, and "stale" if whoever reports for it has no recent news of it.
Outage = Literal["down", "stale"]
MoveKind = Literal["live", "cold", "evacuate"]


class Inventory(Value, frozen=True):
    """One resource class of a node. `used` excludes `reserved`."""

    total: Figure
    used: Figure = 0
    reserved: Figure = 0
    allocation_ratio: Amount | None = None
    max_unit: Figure | None = None


class Shape(Value, frozen=True, eq=False, gc=True, weakref=True):
    """A request that reported instances have, less its group. Equal ones are the same object."""

    # The client's keywords, as JSON.
    keywords: bytes
    # None if they give no size, or cannot be read without a worker's options, such as PCI aliases.
    spec: Spec | None


class Mobility(Value, frozen=True):
    """What decides how an instance can move, and cannot be told from its request."""

    # Nova's `vm_state` and `task_state`.
    state: str = "active"
    task: str | None = None
    # Names from the table in `planning/obstacles.py`, such as "encrypted_volume".
    features: tuple[str, ...] = ()
    # One of libvirt's named models, or else its CPU mode, such as "host-passthrough".
    cpu_model: str | None = None
    # The CPU flags that it requires on top of that model.
    cpu_flags: tuple[str, ...] = ()
    # The size of the memory pages that it has now.
    page_size_kb: int | None = None
    # It has something that its request cannot ask for, so no other host could build it again.
    tied_to_host: bool = False


class Instance(Value, frozen=True):
    """What is known of an instance besides its UUID. Equal ones may be shared."""

    project_id: str | None = None
    flavor_id: str | None = None
    image_properties: frozenset[tuple[str, str]] = frozenset()
    shape: Shape | None = None
    group: ServerGroup | None = None
    # Text says why it is not.
    movable: bool | str = True
    mobility: Mobility = Mobility()
    # The host cell of each of its NUMA cells, and the host CPUs that are pinned for it.
    numa_cells: tuple[int, ...] = ()
    pinned_cpus: tuple[int, ...] = ()


class Listing(dict[str, Instance]):
    """A report's instances, with a hash of the text that each was read from."""

    __slots__ = ("__weakref__", "hashes")

    def __init__(self, entries: Iterable[tuple[str, Instance]], hashes: Sequence[int]) -> None:
        super().__init__(entries)
        # If a UUID was listed twice, the hashes no longer line up with the entries.
        self.hashes = hashes if len(self) == len(hashes) else ()


class HostFacts(Value, frozen=True):
    """The part of a report that does not change with usage."""

    uuid: Identifier | None = None
    cell_uuid: Identifier | None = None
    # A disabled cell takes only instances that move within it.
    cell_disabled: bool = False
    host_ip: Identifier | None = None
    hypervisor_type: Identifier | None = None
    hypervisor_version: Count | None = None
    supported_instances: tuple[tuple[Identifier, Identifier, Identifier], ...] = ()
    cpu_info: dict[str, Any] | str | None = None
    traits: frozenset[Identifier] = frozenset()
    labels: dict[Identifier, Text] = {}
    candidate_host_types: dict[Identifier, Any] = {}
    # The version of its nova-compute's service record, which tells the release.
    nova_service_version: Count | None = None
    # From the Nova bridge: the node's aggregates in Placement, and the zones of those.
    placement_aggregates: frozenset[Text] | None = None
    placement_zones: frozenset[Text] | None = None
    # Only where the node has more than its own.
    placement_providers: tuple[Provider, ...] | None = None


class FlatUsage(Value, frozen=True):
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
    # If this is set, `enabled` is false.
    outage: Outage | None = None
    facts: HostFacts = HostFacts()
    usage: FlatUsage = FlatUsage()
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
