"""Translates the reports of Nova's libvirt, XenAPI and bare-metal drivers of 2011 to 2013."""

from typing import Any

from scheduler_worker.model.parsing import parse
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.value import Figure, Value

_MB, _GB = 1 << 20, 1 << 30


class _OldReport(Value, frozen=True):
    """Memory is in MB and disk in GB, except that XenAPI sends both in bytes."""

    host_hostname: str | None = None
    host_memory_total: Figure | None = None
    host_memory_free: Figure | None = None
    # Only XenAPI sends this field, so it tells which units the report uses.
    host_memory_free_computed: Figure | None = None
    disk_total: Figure | None = None
    disk_used: Figure = 0
    disk_available: Figure | None = None
    baremetal_driver: str | None = None


_OLD_KEYS = frozenset(_OldReport.__struct_fields__)


def modernise(report: dict[str, Any]) -> dict[str, Any]:
    """Adds today's keys to an old report, from which the caller must have removed nulls.

    The old keys stay, because filters may read them.
    """
    if _OLD_KEYS.isdisjoint(report) and report.get("hypervisor_type") != "baremetal":
        return report
    old = parse(report, _OldReport, "")
    added = _figures(old)
    if old.host_hostname:
        added["hypervisor_hostname"] = old.host_hostname
    if old.baremetal_driver:
        added["hypervisor_type"] = "baremetal"
    return _with_bare_metal_occupant(added | report)


def missing_figures(report: HostReport) -> str | None:
    """Returns a warning for the operator if the report is too incomplete to schedule on."""
    usage = report.usage
    if usage.memory_mb is not None or report.facts.candidate_host_types:
        return None
    figures = {
        "RAM (memory_mb or host_memory_total)": usage.memory_mb,
        "vCPUs (vcpus)": usage.vcpus,
        "disk (local_gb or disk_total)": usage.local_gb,
    }
    missing = ", ".join(name for name, figure in figures.items() if figure is None)
    return f"it has no figure for {missing}, and takes no instances until it reports its RAM"


def _figures(old: _OldReport) -> dict[str, Any]:
    is_xenapi = old.host_memory_free_computed is not None
    figures: dict[str, float] = {}
    if (memory := old.host_memory_total) is not None:
        free = old.host_memory_free_computed if is_xenapi else old.host_memory_free
        figures |= _in_units("memory_mb", memory, _used(memory, free), _MB if is_xenapi else 1)
    if (disk := old.disk_total) is not None:
        used = max(old.disk_used, _used(disk, old.disk_available))
        figures |= _in_units("local_gb", disk, used, _GB if is_xenapi else 1)
    return figures


def _used(total: float, free: float | None) -> float:
    return 0 if free is None else max(total - free, 0)


def _in_units(name: str, total: float, used: float, unit: int) -> dict[str, float]:
    """Converts a total and its use, rounding so that the node never seems to have extra room."""
    return {name: total // unit, f"{name}_used": total // unit - (total - used) // unit}


def _with_bare_metal_occupant(report: dict[str, Any]) -> dict[str, Any]:
    """Counts one instance on a bare-metal node that has any RAM in use.

    The old driver lists no instances, so nothing else shows that the node is taken.
    """
    stats = report.get("stats", {})
    if report.get("hypervisor_type") != "baremetal" or not isinstance(stats, dict):
        return report
    if "instances" in report or not parse(report.get("memory_mb_used", 0), float, "memory_mb_used"):
        return report
    return report | {"stats": {"num_instances": 1} | stats}
