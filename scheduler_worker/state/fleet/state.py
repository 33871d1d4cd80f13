"""One node as the scheduler sees it: its last report, plus the claims on it."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from scheduler_worker.model.hardware import FitRules, HardwareDemand, HostHardware
from scheduler_worker.model.load import DIGITS, Load
from scheduler_worker.model.records import Aggregate
from scheduler_worker.model.report import (
    DISK_GB,
    HOST_STATES,
    MEMORY_MB,
    PCPU,
    VCPU,
    HostReport,
    Instance,
    SharedPool,
)
from scheduler_worker.model.spec import Demand
from scheduler_worker.model.usage import Usage
from scheduler_worker.model.value import NodeKey, Value
from scheduler_worker.state.columns.table import Column
from scheduler_worker.state.fleet.charge import Charge
from scheduler_worker.state.fleet.load import Busy, busy_cpus
from scheduler_worker.state.fleet.settings import CacheSettings

N = TypeVar("N", float, Column)

ZONE_KEY = "availability_zone"
BARE_METAL_HYPERVISORS = frozenset({"ironic", "baremetal"})

_NONE: Mapping[str, Any] = {}
_NOT_MEASURED = Busy()


class ResourceUsage(Value, Generic[N], frozen=True):
    """The capacity and use of one resource class, claims included, as numbers or as columns."""

    # The most that one instance may take.
    max_unit: N
    # The total, less what is reserved.
    usable: N
    ratio: N
    used: N

    @property
    def limit(self) -> N:
        return self.usable * self.ratio

    @property
    def free(self) -> N:
        return self.limit - self.used


NO_INVENTORY = ResourceUsage(0.0, 0.0, 1.0, 0.0)


class Sighting(NamedTuple):
    """An instance that was listed by a report which we dropped as old, and when that arrived."""

    instance: Instance
    at: float


class SpareNode(Protocol):
    """What a node needs to know of `state/spares/spare.py`, whose figures depend on its type."""

    # This is the report as the node sent it.
    report: HostReport
    type: str | None

    @property
    def why_closed(self) -> str:
        """Says why the spare can take no instance, or is empty if it can."""

    def settle(self, node: "HostState", charged: Iterable[Usage]) -> bool:
        """Give the node the report of the type that it has now. Says whether its facts changed."""


def _reported(path: str) -> Any:
    """An attribute of a node that is read from its report."""
    return property(operator.attrgetter(f"report.{path}"))


def split_values(values: Iterable[str]) -> frozenset[str]:
    """Metadata values may themselves be comma-separated lists."""
    return frozenset(part.strip() for value in values for part in value.split(","))


@functools.lru_cache(maxsize=1024)
def _zones_named(values: frozenset[str], default: str) -> frozenset[str]:
    return split_values(values) - {""} or frozenset({default})


def _plus(amounts: Mapping[str, int], usage: Usage, times: int = 1) -> dict[str, int]:
    total = dict(amounts)
    for resource, amount in usage.resources.items():
        if left := total.pop(resource, 0) + times * amount:
            total[resource] = left
    return total


class HostState:
    """One node, with Nova's names for the attributes that Nova has. Only the cache changes it."""

    __slots__ = (
        "_aggregates",
        "_instances",
        "announced",
        "arriving",
        "busy",
        "claimed",
        "claimed_builds",
        "claimed_busy_cpus",
        "claimed_disk_gb",
        "claimed_instances",
        "claimed_memory_mb",
        "claimed_vcpus",
        "failed_at",
        "hardware",
        "hardware_overbooked",
        "host",
        "instance_count",
        "listed",
        "load",
        "nodename",
        "report",
        "reported_at",
        "reserved",
        "reserved_count",
        "reserved_hardware",
        "row",
        "settings",
        "sightings",
        "spare",
    )

    uuid: str | None = _reported("facts.uuid")
    cell_uuid: str | None = _reported("facts.cell_uuid")
    host_ip: str | None = _reported("facts.host_ip")
    hypervisor_hostname: str = _reported("node")
    hypervisor_type: str | None = _reported("facts.hypervisor_type")
    hypervisor_version: int | None = _reported("facts.hypervisor_version")
    cpu_info: dict[str, Any] | str | None = _reported("facts.cpu_info")
    supported_instances: tuple[tuple[str, str, str], ...] = _reported("facts.supported_instances")
    traits: frozenset[str] = _reported("facts.traits")
    failed_builds: int = _reported("workload.failed_builds")
    stats: Mapping[str, Any] = _reported("stats")
    metrics: Mapping[str, float] = _reported("metrics")
    # The keys of the report that the scheduler does not know.
    capabilities: Mapping[str, Any] = _reported("extra")

    def __init__(self, report: HostReport, row: int, settings: CacheSettings) -> None:
        self.host = report.host
        self.nodename = report.node
        self.report = report
        self.row = row
        self.settings = settings
        # These are by our own clock: when the report arrived, and when `failed_builds` last rose.
        self.reported_at = 0.0
        self.failed_at = 0.0
        self._aggregates: tuple[Aggregate, ...] | Callable[..., tuple[Aggregate, ...]] = ()
        self.sightings: Mapping[str, Sighting] = _NONE
        # This is set if the node is in the spare pool. `report` then has the figures of its type.
        self.spare: SpareNode | None = None
        # These are the instances that Nova's fanouts name.
        # They are used only if the report has no list.
        self.announced: Mapping[str, Instance] = _NONE
        # This is the last reading, however old. `Fleet.loads` says whether it still counts.
        self.load: Load | None = None
        self.drop_charges()

    def drop_charges(self) -> None:
        """Resets the node to its report, with no claims or reserved room added."""
        listed = self.report.instances
        self.listed: Mapping[str, Instance] = self.announced if listed is None else listed
        # These are the instances that the node's charges stand for, or None if it has had none.
        self.arriving: dict[str, Instance] | None = None
        self._instances: Mapping[str, Instance] | None = self.listed
        self.instance_count = len(self.listed)
        self.hardware = self.report.hardware
        # This is true if a charge no longer fits the NUMA cells or devices that the node reports.
        self.hardware_overbooked = False
        self.claimed: Mapping[str, int] = _NONE
        self.claimed_instances = self.claimed_builds = 0
        # How many charges are reserved room, such as free slots, and their part of `claimed`.
        self.reserved_count = 0
        self.reserved: Mapping[str, int] = _NONE
        # If any reserved room takes NUMA cells or devices, this has the hardware before that room
        # is taken, and the demands of that room.
        self.reserved_hardware: tuple[HostHardware, tuple[HardwareDemand, ...]] | None = None
        self.claimed_vcpus = self.claimed_memory_mb = self.claimed_disk_gb = 0
        self.claimed_busy_cpus = 0.0
        self.count_load()

    def count_load(self) -> None:
        self.busy = busy_cpus(self.load, self.report) if self.load else _NOT_MEASURED

    def share_of_vcpus(self, cpus: float) -> float:
        return round(cpus / total, DIGITS) if (total := self.report.usage.vcpus) else 0.0

    def note_report(self, now: float, has_failed: bool) -> None:
        """`has_failed` says whether the report counts more failed builds than the last one did."""
        self.reported_at = now
        if has_failed:
            self.failed_at = now

    def charge_resources(self, charge: Charge) -> None:
        self.claimed = _plus(self.claimed, charge.usage)
        if charge.is_reserved:
            self.reserved_count += 1
            self.reserved = _plus(self.reserved, charge.usage)

    def charge_instance(self, charge: Charge) -> None:
        uuid, usage, arriving = charge.occupant, charge.usage, self.arriving or {}
        self.instance_count += uuid not in self.listed and uuid not in arriving
        arriving[uuid] = Instance(usage.project_id, usage.flavor_id)
        self.arriving, self._instances = arriving, None
        self.claimed_builds += charge.is_build
        if charge.measured_cpus is not None:
            self.claimed_busy_cpus += charge.measured_cpus
        elif not charge.is_reserved:
            self.claimed_busy_cpus += self.settings.load.estimate(usage.resources)
        self._add_flat_figures(usage, 1)

    def charge_hardware(
        self, demand: HardwareDemand, fitted: HostHardware | None, is_reserved: bool
    ) -> None:
        """`fitted` is the node's hardware with the demand on it, or None if that does not fit."""
        if is_reserved:
            unreserved, demands = self.reserved_hardware or (self.hardware, ())
            self.reserved_hardware = unreserved, (*demands, demand)
        self.hardware = fitted or self.hardware
        self.hardware_overbooked |= fitted is None

    def release_reserved(self, charge: Charge) -> None:
        """Undoes `charge_resources` and `charge_instance`, for reserved room with no hardware."""
        assert self.arriving
        del self.arriving[charge.occupant]
        self._instances = None
        self.instance_count -= 1
        self.reserved_count -= 1
        self.claimed = _plus(self.claimed, charge.usage, -1)
        self.reserved = _plus(self.reserved, charge.usage, -1)
        self._add_flat_figures(charge.usage, -1)

    def _add_flat_figures(self, usage: Usage, times: int) -> None:
        self.claimed_instances += times
        self.claimed_vcpus += times * usage.vcpus
        self.claimed_memory_mb += times * usage.memory_mb
        self.claimed_disk_gb += times * usage.disk_gb

    def look_up_aggregates(self, listing: Callable[..., tuple[Aggregate, ...]]) -> None:
        """Has the node ask `listing` for its aggregates when they are next needed.

        Many aggregates may change before then, and the node is looked up only once.
        """
        self._aggregates = listing

    def resources_for(self, demand: Demand) -> dict[str, int]:
        """What one instance takes from this node."""
        return demand.on_node(self.has_pcpu)

    def pools_of(self, resource: str) -> list[SharedPool]:
        return [pool for pool in self.report.shared_pools if pool.resource == resource]

    def resource_usage(self) -> dict[str, ResourceUsage[float]]:
        """Returns the usage of each of the node's resource classes.

        A node that reports no figure for vCPUs or disk has no limit on them.
        """
        usage, claimed = self.report.usage, self.claimed
        by_class = {}
        for resource, total, ratio, used in (
            (VCPU, usage.vcpus, self.cpu_allocation_ratio, usage.vcpus_used),
            (MEMORY_MB, usage.memory_mb or 0, self.ram_allocation_ratio, usage.memory_mb_used),
            (DISK_GB, usage.local_gb, self.disk_allocation_ratio, usage.local_gb_used),
        ):
            total = math.inf if total is None else total
            by_class[resource] = ResourceUsage(total, total, ratio, used + claimed.get(resource, 0))
        for resource, inventory in self.report.inventories.items():
            by_class[resource] = ResourceUsage(
                min(inventory.total, inventory.max_unit or math.inf),
                inventory.total - inventory.reserved,
                inventory.allocation_ratio or by_class.get(resource, NO_INVENTORY).ratio,
                inventory.used + claimed.get(resource, 0),
            )
        return by_class

    @property
    def key(self) -> NodeKey:
        return self.host, self.nodename

    @property
    def instances(self) -> Mapping[str, Instance]:
        """The node's instances by UUID, claims included.

        A change makes a new mapping, so a caller can tell by identity that nothing has changed.
        """
        if self._instances is None:
            self._instances = {**self.listed, **(self.arriving or {})}
        return self._instances

    @property
    def aggregates(self) -> tuple[Aggregate, ...]:
        if callable(self._aggregates):
            self._aggregates = self._aggregates(*self.key)
        return self._aggregates

    @property
    def has_pcpu(self) -> bool:
        return PCPU in self.report.inventories

    @property
    def is_bare_metal(self) -> bool:
        return self.report.facts.hypervisor_type in BARE_METAL_HYPERVISORS

    @property
    def own_report(self) -> HostReport:
        """The report as the node sent it."""
        return self.spare.report if self.spare else self.report

    @property
    def host_type(self) -> str | None:
        """The type that a spare has been given."""
        return self.spare.type if self.spare else None

    @property
    def why_closed(self) -> str:
        """Says why the node can take no instance, however small, or is empty if it can."""
        if self.spare and self.spare.why_closed:
            return self.spare.why_closed
        if self.report.usage.memory_mb is None:
            return "reports no RAM"
        is_in_use = self.is_bare_metal and self.num_instances >= 1
        return "is a bare-metal node that is in use" if is_in_use else ""

    @property
    def instances_left(self) -> float:
        return 0 if self.why_closed else 1 if self.is_bare_metal else math.inf

    @property
    def alive_at(self) -> float:
        """When the node last reported, or minus infinity if it is disabled."""
        return self.reported_at if self.report.enabled else -math.inf

    @property
    def condition(self) -> int:
        """The index in `HOST_STATES` of the state that the node has while its report is fresh."""
        report = self.report
        return HOST_STATES.index(report.outage or ("up" if report.enabled else "disabled"))

    @property
    def cpu_allocation_ratio(self) -> float:
        return self.report.usage.cpu_allocation_ratio or self.settings.cpu_allocation_ratio

    @property
    def ram_allocation_ratio(self) -> float:
        return self.report.usage.ram_allocation_ratio or self.settings.ram_allocation_ratio

    @property
    def disk_allocation_ratio(self) -> float:
        return self.report.usage.disk_allocation_ratio or self.settings.disk_allocation_ratio

    @property
    def fit_rules(self) -> FitRules:
        return FitRules(
            self.cpu_allocation_ratio, self.ram_allocation_ratio, self.settings.pack_numa_cells
        )

    @property
    def total_usable_ram_mb(self) -> float:
        return self.report.usage.memory_mb or 0

    @property
    def free_ram_mb(self) -> float:
        usage = self.report.usage
        return (usage.memory_mb or 0) - usage.memory_mb_used - self.claimed_memory_mb

    @property
    def total_usable_disk_gb(self) -> float:
        return self.report.usage.local_gb or 0

    @property
    def free_disk_mb(self) -> float:
        usage = self.report.usage
        free_gb = (usage.local_gb or 0) - usage.local_gb_used
        if usage.disk_available_least is not None:
            free_gb = min(free_gb, usage.disk_available_least)
        return 1024 * (free_gb - self.claimed_disk_gb)

    @property
    def disk_mb_used(self) -> float:
        return 1024 * (self.report.usage.local_gb_used + self.claimed_disk_gb)

    @property
    def vcpus_total(self) -> float:
        return self.report.usage.vcpus or 0

    @property
    def vcpus_used(self) -> float:
        return self.report.usage.vcpus_used + self.claimed_vcpus

    @property
    def free_vcpus(self) -> float:
        """The vCPUs that are left, under the node's allocation ratio."""
        total = self.vcpus_total
        return ResourceUsage(total, total, self.cpu_allocation_ratio, self.vcpus_used).free

    @property
    def num_instances(self) -> int:
        stated = self.report.workload.num_instances
        return self.instance_count if stated is None else stated + self.claimed_instances

    @property
    def num_io_ops(self) -> int:
        builds = self.claimed_builds if self.settings.claims_are_builds else 0
        return self.report.workload.io_workload + builds

    @property
    def zones(self) -> frozenset[str]:
        names = self.report.facts.placement_zones
        if names is None or not self.settings.zones_from_placement:
            names = self.metadata_values(ZONE_KEY)
        return _zones_named(names, self.settings.default_zone)

    @property
    def metadata(self) -> dict[str, frozenset[str]]:
        """Aggregate metadata and labels, with comma-separated values split."""
        return {key: split_values(self.metadata_values(key)) for key in self.metadata_keys()}

    def metadata_keys(self) -> set[str]:
        return set(self.report.facts.labels).union(*(each.metadata for each in self.aggregates))

    def metadata_values(self, key: str) -> frozenset[str]:
        """The key's value in each of the node's aggregates or, if none has it, its label."""
        values = [each.metadata[key] for each in self.aggregates if key in each.metadata]
        labels = self.report.facts.labels
        return frozenset([labels[key]] if not values and key in labels else values)

    def __repr__(self) -> str:
        return f"<HostState {self.host!r} {self.nodename!r}>"
