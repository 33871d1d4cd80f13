"""One node as the scheduler sees it: its last report, plus the claims on it."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from scheduler_worker import hardware
from scheduler_worker.hosts.settings import CacheSettings
from scheduler_worker.hosts.spare import Spare
from scheduler_worker.model.hardware import FitRules
from scheduler_worker.model.records import Aggregate, Claim
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, VCPU, HostReport, Instance
from scheduler_worker.model.value import NodeKey

ZONE_KEY = "availability_zone"
BARE_METAL_HYPERVISORS = frozenset({"ironic", "baremetal"})

_NONE: Mapping[str, Any] = {}


class Stock(NamedTuple):
    """One resource class of a node, claims included."""

    # The most that one instance may take.
    max_unit: float
    # The total, less what is reserved.
    usable: float
    ratio: float
    used: float


NO_STOCK = Stock(0, 0, 1, 0)


def split_values(values: Iterable[str]) -> frozenset[str]:
    """Metadata values may themselves be comma-separated lists."""
    return frozenset(part.strip() for value in values for part in value.split(","))


@functools.lru_cache(maxsize=1024)
def _zones_named(values: frozenset[str], default: str) -> frozenset[str]:
    return split_values(values) - {""} or frozenset({default})


class HostState:
    """Attributes have the names that Nova gives them. Only the fleet changes them."""

    __slots__ = (
        "aggregates",
        "announced",
        "claimed",
        "claimed_disk_gb",
        "claimed_instances",
        "claimed_memory_mb",
        "claimed_vcpus",
        "failed_at",
        "hardware",
        "hardware_overbooked",
        "host",
        "instances",
        "nodename",
        "report",
        "reported_at",
        "row",
        "settings",
        "spare",
    )

    def __init__(self, report: HostReport, row: int, settings: CacheSettings) -> None:
        self.host = report.host
        self.nodename = report.node
        self.report = report
        self.row = row
        self.settings = settings
        # By our clock: when the report arrived, and when `failed_builds` last rose.
        self.reported_at = 0.0
        self.failed_at = 0.0
        self.aggregates: tuple[Aggregate, ...] = ()
        # Set if the node is of the spare pool. `report` then has the figures of its type.
        self.spare: Spare | None = None
        # The instances that Nova's fanouts name, read only if the report has no list.
        self.announced: Mapping[str, Instance] = _NONE
        self.drop_claims()

    def settle_type(self, claims: Iterable[Claim]) -> bool:
        """Give a spare the figures of the type that it has now. Says whether its facts changed."""
        assert self.spare
        before = self.report.facts, self.spare.is_untyped
        self.report = self.spare.settle(claims, self.announced)
        return before != (self.report.facts, self.spare.is_untyped)

    def drop_claims(self) -> None:
        """Go back to what the node itself says."""
        listed = self.report.instances
        self.instances: Mapping[str, Instance] = self.announced if listed is None else listed
        self.hardware = self.report.hardware
        # A claim no longer fits the NUMA cells or devices that the node reports.
        self.hardware_overbooked = False
        self.claimed: Mapping[str, int] = _NONE
        self.claimed_instances = 0
        self.claimed_vcpus = self.claimed_memory_mb = self.claimed_disk_gb = 0

    def charge_resources(self, claim: Claim) -> None:
        claimed = dict(self.claimed)
        for resource, amount in claim.resources.items():
            claimed[resource] = claimed.get(resource, 0) + amount
        self.claimed = claimed

    def charge_instance(self, claim: Claim) -> None:
        instance = Instance(claim.project_id, claim.flavor_id)
        self.instances = {**self.instances, claim.instance_uuid: instance}
        self.claimed_instances += 1
        self.claimed_vcpus += claim.vcpus
        self.claimed_memory_mb += claim.memory_mb
        self.claimed_disk_gb += claim.disk_gb
        if claim.hardware:
            fitted = hardware.consume(self.hardware, claim.hardware, self.fit_rules)
            self.hardware = fitted or self.hardware
            self.hardware_overbooked |= fitted is None

    def stocks(self) -> dict[str, Stock]:
        """Every resource class that the node has. A missing vCPU or disk figure is no limit."""
        usage, claimed = self.report.usage, self.claimed
        vcpus = math.inf if usage.vcpus is None else usage.vcpus
        memory = usage.memory_mb or 0
        disk = math.inf if usage.local_gb is None else usage.local_gb
        stocks = {
            VCPU: Stock(
                vcpus, vcpus, self.cpu_allocation_ratio, usage.vcpus_used + claimed.get(VCPU, 0)
            ),
            MEMORY_MB: Stock(
                memory,
                memory,
                self.ram_allocation_ratio,
                usage.memory_mb_used + claimed.get(MEMORY_MB, 0),
            ),
            DISK_GB: Stock(
                disk,
                disk,
                self.disk_allocation_ratio,
                usage.local_gb_used + claimed.get(DISK_GB, 0),
            ),
        }
        for resource, inventory in self.report.inventories.items():
            stocks[resource] = Stock(
                min(inventory.total, inventory.max_unit or math.inf),
                inventory.total - inventory.reserved,
                inventory.allocation_ratio or stocks.get(resource, NO_STOCK).ratio,
                inventory.used + claimed.get(resource, 0),
            )
        return stocks

    @property
    def key(self) -> NodeKey:
        return self.host, self.nodename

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
    def vacancies(self) -> float:
        """How many more instances the node could take, whatever their size."""
        if self.report.usage.memory_mb is None or (self.spare and not self.spare.has_profile):
            return 0
        return max(1 - self.num_instances, 0) if self.is_bare_metal else math.inf

    @property
    def why_no_vacancy(self) -> str:
        if self.spare and not self.spare.has_profile:
            return self.spare.why_closed
        if self.report.usage.memory_mb is None:
            return "reports no RAM"
        return "is a bare-metal node that is in use"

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
    def num_instances(self) -> int:
        stated = self.report.workload.num_instances
        return len(self.instances) if stated is None else stated + self.claimed_instances

    @property
    def num_io_ops(self) -> int:
        builds = self.claimed_instances if self.settings.claims_are_builds else 0
        return self.report.workload.io_workload + builds

    @property
    def failed_builds(self) -> int:
        return self.report.workload.failed_builds

    @property
    def uuid(self) -> str | None:
        return self.report.facts.uuid

    @property
    def cell_uuid(self) -> str | None:
        return self.report.facts.cell_uuid

    @property
    def host_ip(self) -> str | None:
        return self.report.facts.host_ip

    @property
    def hypervisor_hostname(self) -> str:
        return self.report.node

    @property
    def hypervisor_type(self) -> str | None:
        return self.report.facts.hypervisor_type

    @property
    def hypervisor_version(self) -> int | None:
        return self.report.facts.hypervisor_version

    @property
    def cpu_info(self) -> dict[str, Any] | str | None:
        return self.report.facts.cpu_info

    @property
    def supported_instances(self) -> tuple[tuple[str, str, str], ...]:
        return self.report.facts.supported_instances

    @property
    def stats(self) -> Mapping[str, Any]:
        return self.report.stats

    @property
    def metrics(self) -> Mapping[str, float]:
        return self.report.metrics

    @property
    def capabilities(self) -> Mapping[str, Any]:
        """The keys of the report that the scheduler does not know."""
        return self.report.extra

    @property
    def traits(self) -> frozenset[str]:
        return self.report.facts.traits

    @property
    def zones(self) -> frozenset[str]:
        return _zones_named(self.metadata_values(ZONE_KEY), self.settings.default_zone)

    @property
    def metadata(self) -> dict[str, frozenset[str]]:
        """Aggregate metadata and labels, with comma-separated values split."""
        keys = set(self.report.facts.labels).union(*(each.metadata for each in self.aggregates))
        return {key: split_values(self.metadata_values(key)) for key in keys}

    def metadata_values(self, key: str) -> frozenset[str]:
        """The key's value in each of the node's aggregates or, if none has it, its label."""
        values = [each.metadata[key] for each in self.aggregates if key in each.metadata]
        labels = self.report.facts.labels
        return frozenset([labels[key]] if not values and key in labels else values)

    def __repr__(self) -> str:
        return f"<HostState {self.host!r} {self.nodename!r}>"
