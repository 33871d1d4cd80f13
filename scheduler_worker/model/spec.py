"""What an instance needs. Holds store a `Spec`, so add fields to these types only with defaults."""

from typing import Any

from msgspec.structs import replace

from scheduler_worker.model.hardware import HardwareDemand
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.value import Count, Identifier, Value

# By this hint Nova says what kind of request it is making.
CHECK_TYPE_HINT = "_nova_check_type"


class Flavor(Value, frozen=True):
    vcpus: Count
    memory_mb: Count
    root_gb: Count = 0
    ephemeral_gb: Count = 0
    swap: Count = 0
    id: str | None = None
    name: str | None = None
    extra_specs: dict[str, str] = {}

    def local_gb(self, is_bfv: bool) -> int:
        """Returns the size of the local disks, without swap or a root disk that is a volume."""
        return self.ephemeral_gb + (0 if is_bfv else self.root_gb)


class Image(Value, frozen=True):
    id: str | None = None
    disk_format: str | None = None
    properties: dict[str, Any] = {}


class ServerGroup(Value, frozen=True):
    """A server group as a request describes it, with the members and hosts that it names."""

    id: str
    policy: Policy
    members: frozenset[str] = frozenset()
    hosts: frozenset[str] = frozenset()
    nodes: frozenset[str] = frozenset()
    max_server_per_host: int = 1
    # If this is set, the policy goes by the values of this metadata key, such as "rack",
    # and not by host.
    scope: str | None = None


class Destination(Value, frozen=True):
    """Nova's `requested_destination`: the host, node or cell that the caller asks for."""

    host: str | None = None
    node: str | None = None
    cell_uuid: str | None = None
    allow_cross_cell_move: bool = False


class ResourceGroup(Value, frozen=True):
    """Resources and traits that one Placement request group asks for."""

    suffix: str = ""
    resources: dict[str, int] = {}
    required_traits: frozenset[str] = frozenset()
    forbidden_traits: frozenset[str] = frozenset()
    # The provider must be in at least one aggregate of each of these sets of UUIDs.
    member_of: tuple[frozenset[str], ...] = ()
    not_member_of: frozenset[str] = frozenset()
    in_tree: str | None = None


class Demand(Value, frozen=True):
    """What the always-on checks ask of a node, for each instance."""

    resources: dict[str, int] = {}
    # If this is set, a node that has no PCPU inventory is asked for it in place of `resources`.
    resources_without_pcpu: dict[str, int] | None = None
    required_traits: frozenset[str] = frozenset()
    forbidden_traits: frozenset[str] = frozenset()
    # The host must be in at least one aggregate of each of these sets of UUIDs.
    member_of: tuple[frozenset[str], ...] = ()
    not_member_of: frozenset[str] = frozenset()

    def on_node(self, has_pcpu: bool) -> dict[str, int]:
        """What one instance takes from a node that has a PCPU inventory, or has none."""
        fallback = self.resources_without_pcpu
        return self.resources if has_pcpu or fallback is None else fallback


class GranularDemand(Value, frozen=True):
    """A `Demand` that is kept apart by request group, as Placement wants it."""

    # The first is the unsuffixed group.
    groups: tuple[ResourceGroup, ...] = ()
    group_policy: str | None = None
    root_required: frozenset[str] = frozenset()
    root_forbidden: frozenset[str] = frozenset()
    same_subtree: tuple[tuple[str, ...], ...] = ()


class Network(Value, frozen=True):
    network_id: Identifier | None = None
    port_id: Identifier | None = None


class Spec(Value, frozen=True, kw_only=True, omit_defaults=True):
    """What one instance needs and where it may run, whichever call asks for it."""

    flavor: Flavor
    demand: Demand
    granular: GranularDemand = GranularDemand()
    hardware: HardwareDemand | None = None
    image: Image = Image()
    project_id: str | None = None
    user_id: str | None = None
    availability_zone: str | None = None
    hints: dict[str, tuple[str, ...]] = {}
    group: ServerGroup | None = None
    networks: tuple[Network, ...] = ()
    # This is true if the instance boots from a volume, so that its root disk is not on the host.
    is_bfv: bool = False
    metadata: dict[str, str] = {}
    system_metadata: dict[str, str] = {}

    destination: Destination = Destination()
    ignore_hosts: frozenset[str] = frozenset()
    force_hosts: frozenset[str] = frozenset()
    force_nodes: frozenset[str] = frozenset()
    # If this is not empty, these filters run in place of the configured ones.
    filter_names: tuple[str, ...] = ()
    # The RequestSpec as Nova sent it, without the cell's URLs. Nova's own plug-ins are given this.
    nova_spec: dict[str, Any] | None = None

    def hint(self, name: str) -> str | None:
        """The first value of a scheduler hint."""
        values = self.hints.get(name)
        return values[0] if values else None

    @property
    def granular_without_pcpu(self) -> GranularDemand:
        """`granular` for a node that has no PCPU inventory."""
        if self.demand.resources_without_pcpu is None:
            return self.granular
        first, *others = self.granular.groups
        resources = {name: amount for name, amount in first.resources.items() if name != "PCPU"}
        resources["VCPU"] = self.demand.resources_without_pcpu["VCPU"]
        return replace(self.granular, groups=(replace(first, resources=resources), *others))

    @property
    def is_forced(self) -> bool:
        """Whether the caller has chosen the host, so that filters are skipped."""
        return bool(self.force_hosts or self.force_nodes) and CHECK_TYPE_HINT not in self.hints
