"""The reports of Nova's libvirt, XenAPI and bare-metal drivers of 2011 to 2013, in today's keys."""

from typing import Any

from scheduler_worker.model.parsing import parse
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.value import Figure, Value

_MB, _GB = 1 << 20, 1 << 30


class _OldReport(Value, frozen=True):
    """In MB and GB, except from XenAPI, which sends bytes."""

    host_hostname: str | None = None
    host_memory_total: Figure | None = None
    host_memory_free: Figure | None = None
    # Only XenAPI sends this one.
    host_memory_free_computed: Figure | None = None
    disk_total: Figure | None = None
    disk_used: Figure = 0
    disk_available: Figure | None = None
    baremetal_driver: str | None = None


_OLD_KEYS = frozenset(_OldReport.__struct_fields__)


def modernise(report: dict[str, Any]) -> dict[str, Any]:
    """Add today's keys to an old report that has no nulls. The old keys stay, for filters."""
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
    """What to tell the operator of a report that no dialect can make a usable node of."""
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
        figures |= _in_units("memory_mb", memory, _taken(memory, free), _MB if is_xenapi else 1)
    if (disk := old.disk_total) is not None:
        used = max(old.disk_used, _taken(disk, old.disk_available))
        figures |= _in_units("local_gb", disk, used, _GB if is_xenapi else 1)
    return figures


def _taken(total: float, free: float | None) -> float:
    return 0 if free is None else max(total - free, 0)


def _in_units(name: str, total: float, used: float, unit: int) -> dict[str, float]:
    """Rounds so that the node never seems to have more than it does."""
    return {name: total // unit, f"{name}_used": total // unit - (total - used) // unit}


def _with_bare_metal_occupant(report: dict[str, Any]) -> dict[str, Any]:
    """These reports list no instances, so only used RAM shows that the node is taken."""
    stats = report.get("stats", {})
    if report.get("hypervisor_type") != "baremetal" or not isinstance(stats, dict):
        return report
    if "instances" in report or not parse(report.get("memory_mb_used", 0), float, "memory_mb_used"):
        return report
    return report | {"stats": {"num_instances": 1} | stats}
