"""What a node would report once one of its instances had left."""

from collections.abc import Mapping

from msgspec.structs import replace

from scheduler_worker.model.report import DISK_GB, FLAT_FIGURES, MEMORY_MB, VCPU, HostReport
from scheduler_worker.model.spec import Spec
from scheduler_worker.state.hardware.release import release


def without(report: HostReport, uuid: str, spec: Spec, resources: Mapping[str, int]) -> HostReport:
    """Returns the report with one instance, and all that it uses, taken out.

    `spec` is the instance's own, and `resources` is what that takes from this node.
    """
    instances, usage = dict(report.instances or {}), report.usage
    instance = instances.pop(uuid)
    flat: dict[str, float] = {
        name: max(getattr(usage, name) - freed, 0)
        for name, freed in flat_usage(report, spec, resources).items()
    }
    if usage.disk_available_least is not None:
        disk_gb = spec.flavor.local_gb(spec.is_bfv)
        flat["disk_available_least"] = usage.disk_available_least + disk_gb
    held = resources if report.consumers is None or uuid in report.consumers else {}
    count, hardware = report.workload.num_instances, report.hardware
    if spec.hardware:
        hardware = release(hardware, spec.hardware, instance.numa_cells, instance.pinned_cpus)
    return replace(
        report,
        instances=instances,
        consumers=report.consumers and report.consumers - {uuid},
        usage=replace(usage, **flat),
        inventories={
            name: replace(each, used=max(each.used - held.get(name, 0), 0))
            for name, each in report.inventories.items()
        },
        workload=replace(report.workload, num_instances=count and count - 1),
        hardware=hardware,
    )


def with_pools_freed(report: HostReport, resources: Mapping[str, int]) -> HostReport:
    """Returns the report once an instance that it lists has given its room in shared pools back.

    A report does not say whether that room is in a pool or is the node's own. So the pool gets the
    part that the node's own use, which `without` lowers, cannot account for.
    """
    left, pools = dict(resources), []
    for pool in report.shared_pools:
        freed = left.pop(pool.resource, 0) - int(report.inventories[pool.resource].used)
        pools.append(replace(pool, freed=pool.freed + max(freed, 0)))
    return replace(report, shared_pools=tuple(pools))


def flat_usage(report: HostReport, spec: Spec, resources: Mapping[str, int]) -> dict[str, int]:
    """Returns one instance's share of the report's flat figures, such as `vcpus_used`."""
    flavor = spec.flavor
    sizes = {
        VCPU: flavor.vcpus,
        MEMORY_MB: flavor.memory_mb,
        DISK_GB: flavor.local_gb(spec.is_bfv),
    }
    # If a resource has no inventory, capacity goes by its flat figure, so that must change by the
    # amount claimed.
    return {
        f"{name}_used": (sizes if resource in report.inventories else resources).get(resource, 0)
        for resource, name in FLAT_FIGURES.items()
    }
