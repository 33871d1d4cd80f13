"""One host of the spare pool, and the report that it would send as each of its types."""

import copy
import functools
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from scheduler_worker.model.hardware import MAX_CPUS, HostHardware, NumaCell
from scheduler_worker.model.host_types import MOCKUP, Profile, Profiles
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, VCPU, HostReport, Inventory
from scheduler_worker.model.usage import Usage
from scheduler_worker.state.fleet.state import HostState


class Spare:
    """A host of the spare pool. Its type is that of a charge on it, or else the recorded one.

    So dropping the claim that gave it a type undoes that, and nothing else has to be rolled back.
    """

    def __init__(
        self,
        report: HostReport,
        profiles: Profiles,
        metadata: Mapping[str, dict[str, str]],
        recorded_type: str | None,
    ) -> None:
        self.report = report
        self.profiles = profiles
        self.recorded_type = recorded_type
        self.type: str | None = None
        self.is_empty = True
        # This has, for each type, the metadata that a host gains by joining that type's aggregates.
        self._metadata = metadata

    @property
    def is_untyped(self) -> bool:
        """Whether the spare is free to take a type."""
        return self.type is None and self.is_empty

    @property
    def why_closed(self) -> str:
        if self.type in self.profiles:
            return ""
        if self.type:
            return f"has type {self.type}, for which it no longer has a profile"
        if not self.is_empty:
            return "is a spare that runs instances but has no recorded type"
        offered = ", ".join(sorted(self.profiles.keys() - {MOCKUP})) or "no type"
        return f"is an untyped spare, which DynamicAggregateFilter can give {offered}"

    def settle(self, node: HostState, charged: Iterable[Usage]) -> bool:
        """Gives the node the report of the type that it has now.

        Returns whether its facts changed.
        """
        report, before = self.report, (node.report.facts, self.is_untyped)
        self.type = next((each.host_type for each in charged if each.host_type), self.recorded_type)
        if report.instances is None:
            in_use = node.announced or report.workload.num_instances or report.usage.vcpus_used
            self.is_empty = not in_use
        else:
            self.is_empty = not report.instances
        if self.type in self.profiles:
            report = self.report_as(self.type)
        elif MOCKUP in self.profiles:
            report = _with_totals(report, self.profiles[MOCKUP])
        node.report = report
        return before != (report.facts, self.is_untyped)

    def converted(self, host_type: str) -> "Spare":
        """Returns a copy of the spare that has this type."""
        spare = copy.copy(self)
        spare.type = host_type
        return spare

    def report_as(self, host_type: str) -> HostReport:
        """Returns the report that the host would send if it had this type."""
        report, profile = self.report, self.profiles[host_type]
        labels = self._metadata.get(host_type, {}) | report.facts.labels | {host_type: "true"}
        return replace(
            _with_totals(report, profile),
            facts=replace(report.facts, labels=labels),
            hardware=HostHardware(_numa_cells(report, profile), report.hardware.pools),
        )


def spare_of(node: HostState | None) -> Spare | None:
    return node.spare if node and isinstance(node.spare, Spare) else None


def _with_totals(report: HostReport, profile: Profile) -> HostReport:
    totals = {VCPU: profile.vcpus, MEMORY_MB: profile.memory_mb, DISK_GB: profile.disk_gb}
    usage = replace(
        report.usage,
        vcpus=profile.vcpus,
        memory_mb=profile.memory_mb,
        local_gb=profile.disk_gb,
        cpu_allocation_ratio=1.0,
        ram_allocation_ratio=1.0,
        disk_allocation_ratio=1.0,
        disk_available_least=None,
    )
    inventories = {
        resource: Inventory(totals[resource], own.used) if resource in totals else own
        for resource, own in report.inventories.items()
    }
    return replace(report, usage=usage, inventories=inventories)


def _numa_cells(report: HostReport, profile: Profile) -> tuple[NumaCell, ...]:
    """Returns the profile's NUMA cells, with the host's usage.

    A figure that neither of them gives by cell is split evenly between two cells.
    """
    if profile.numa:
        cpus = profile.numa.cell_0.cpus, profile.numa.cell_1.cpus
        memory = profile.numa.cell_0.mem, profile.numa.cell_1.mem
    elif report.hardware.cells:
        return report.hardware.cells
    else:
        cpus, memory = _halves(min(profile.vcpus, 2 * MAX_CPUS)), _halves(profile.memory_mb)

    reported = {cell.id: cell for cell in report.hardware.cells}
    cpus_used, memory_used = _halves(report.usage.vcpus_used), _halves(report.usage.memory_mb_used)
    return tuple(
        replace(
            reported.get(id) or NumaCell(id, 0, memory_used[id], cpu_usage=cpus_used[id]),
            cpuset=_cpu_range(sum(cpus[:id]), cpus[id]),
            memory=memory[id],
        )
        # Cell 1 is listed first, since of two equally good cells the fit takes the first.
        for id in (1, 0)
    )


def _halves(total: float) -> tuple[int, int]:
    return int(total) // 2, int(total) - int(total) // 2


@functools.lru_cache(maxsize=64)
def _cpu_range(first: int, count: int) -> frozenset[int]:
    return frozenset(range(first, first + count))
