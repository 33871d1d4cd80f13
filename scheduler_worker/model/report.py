"""What a compute node says about itself."""

from typing import Any, Literal

from scheduler_worker.model.hardware import HostHardware
from scheduler_worker.model.load import Load
from scheduler_worker.model.providers import Provider
from scheduler_worker.model.spec import ServerGroup, Spec
from scheduler_worker.model.value import Amount, Count, Figure, Identifier, NodeKey, Text, Value

VCPU = "VCPU"
PCPU = "PCPU"
MEMORY_MB = "MEMORY_MB"
DISK_GB = "DISK_GB"
# A report may also give these resource classes as "flat" figures: top-level keys such as `vcpus`
# and `vcpus_used`, as in Nova's `compute_nodes` table.
FLAT_FIGURES = {VCPU: "vcpus", MEMORY_MB: "memory_mb", DISK_GB: "local_gb"}

HOST_STATES = ("up", "disabled", "down", "stale")
# An outage takes a node out of use without anybody having disabled it. The node is "down" if Nova
# says that its service is, and "stale" if whoever reports for it has no recent news of it.
Outage = Literal["down", "stale"]
MoveKind = Literal["live", "cold", "evacuate"]


class Inventory(Value, frozen=True):
    """One resource class of a node. `used` excludes `reserved`."""

    total: Figure
    used: Figure = 0
    reserved: Figure = 0
    allocation_ratio: Amount | None = None
    max_unit: Figure | None = None


class SharedPool(Value, frozen=True, omit_defaults=True):
    """One resource class of a provider that several nodes share.

    The inventory of each of those nodes includes its `size`, and none of its use.
    """

    uuid: Identifier
    resource: Identifier
    size: Count
    free: Count
    # The pool was first seen to have that much free at this time, in seconds since the epoch.
    read_at: Figure = 0
    # In a draft, instances that have left this node have given back this much since.
    freed: Count = 0


class Shape(Value, frozen=True, eq=False, gc=True, weakref=True):
    """The request that a reported instance was built from, without its server group.

    Instances with equal requests share one Shape, so shapes are compared by identity.
    """

    # This is the request in the client's keywords, as JSON.
    keywords: bytes
    # This is None if the keywords give no size, are invalid, or need options such as PCI aliases.
    spec: Spec | None
    # The hold that its scheduler hints name, if they name one.
    hold_name: str | None = None


class Mobility(Value, frozen=True):
    """The facts that decide how an instance can move, and that its request does not show."""

    # These are Nova's `vm_state` and `task_state`.
    state: str = "active"
    task: str | None = None
    # These are keys of the table in `planning/moves/obstacles.py`, such as "encrypted_volume".
    features: tuple[str, ...] = ()
    # This is one of libvirt's named models, or else a CPU mode such as "host-passthrough".
    cpu_model: str | None = None
    # The instance requires these CPU flags on top of that model.
    cpu_flags: tuple[str, ...] = ()
    # This is the size of the memory pages that the instance has now.
    page_size_kb: int | None = None
    # The instance has something that its request cannot ask for, so no other host could rebuild it.
    tied_to_host: bool = False


class Instance(Value, frozen=True):
    """What is known of an instance besides its UUID. Equal ones may be shared."""

    project_id: str | None = None
    flavor_id: str | None = None
    image_properties: frozenset[tuple[str, str]] = frozenset()
    shape: Shape | None = None
    group: ServerGroup | None = None
    # A string means that the instance cannot move, and gives the reason.
    movable: bool | str = True
    mobility: Mobility = Mobility()
    # These are the host cell of each guest cell, and the host CPUs that the instance is pinned to.
    numa_cells: tuple[int, ...] = ()
    pinned_cpus: tuple[int, ...] = ()
    # Its owner calls it this. Only plans show it.
    name: str | None = None
    # It last moved between hosts at this time, in seconds since the epoch. An old move is left out.
    moved_at: float | None = None
    # This is false if its owner has asked that it is not moved for the sake of load.
    may_relieve: bool = True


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
    # The version in nova-compute's service record tells which release of Nova the host runs.
    nova_service_version: Count | None = None
    # The Nova bridge reports the service version of the newest nova-conductor in the node's cell.
    nova_conductor_version: Count | None = None
    # The Nova bridge reports the node's aggregates in Placement, and their availability zones.
    placement_aggregates: frozenset[Text] | None = None
    placement_zones: frozenset[Text] | None = None
    # This is set only if the node has providers besides its own, such as child or sharing ones.
    placement_providers: tuple[Provider, ...] | None = None


class FlatUsage(Value, frozen=True):
    """The totals and usage at a report's top level. None means that the node gave no figure."""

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
    """One node's capacity, usage and instances at one moment."""

    host: str
    node: str
    # This is when the host measured, by its own clock, in seconds since the epoch.
    timestamp: float | None = None
    enabled: bool = True
    disabled_reason: str | None = None
    # If this is set, `enabled` is false.
    outage: Outage | None = None
    facts: HostFacts = HostFacts()
    usage: FlatUsage = FlatUsage()
    workload: Workload = Workload()
    inventories: dict[str, Inventory] = {}
    shared_pools: tuple[SharedPool, ...] = ()
    hardware: HostHardware = HostHardware()
    # None means that the node does not list its instances, and an empty dict that it has none.
    instances: dict[str, Instance] | None = None
    # If this is given, `inventories` count the usage of these instances only.
    consumers: frozenset[str] | None = None
    # A bridge that has just started knows only the capacity and use of `inventories`.
    is_summary: bool = False
    stats: dict[str, Any] = {}
    metrics: dict[str, float] = {}
    # The cache keeps this apart from the report, as `HostState.load`, since it outlasts reports.
    load: Load | None = None
    # Keys that the scheduler does not know are kept here, because filters may read them.
    extra: dict[str, Any] = {}

    @property
    def key(self) -> NodeKey:
        return self.host, self.node
