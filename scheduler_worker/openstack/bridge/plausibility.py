"""Checks a host's figures from Prometheus against what Nova knows, as wrong ones move servers."""

import contextlib
import math
from collections.abc import Mapping, Sequence

import msgspec

from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.value import Value
from scheduler_worker.openstack.bridge.cell import Report

# Scrapes are not timed exactly, so a figure may be off by this share of the host.
_JITTER = 0.1
# Beyond its vCPUs, a guest has threads for emulation, I/O and migration.
_HELPER_CPUS = 4
_GUESTS_OVER_HOSTS = 4


class _Topology(Value, frozen=True):
    # Nova counts the sockets of one NUMA cell.
    cells: int = 1
    sockets: int = 0
    cores: int = 1
    threads: int = 1


class _CpuInfo(Value, frozen=True):
    topology: _Topology = _Topology()


def why_implausible(report: Report, values: Sequence[float], guests: Mapping[str, float]) -> str:
    """Returns words to follow the host's name, or "" if its figures may be true.

    `values` are the busy CPUs of each target that is this host, and `guests` those of its servers.
    """
    cpus, busy = _logical_cpus(report), max(values)
    if busy > cpus * (1 + _JITTER) or min(values) < -cpus * _JITTER:
        return f"is said to have {max(values, key=abs):.4g} busy CPUs, of {cpus}"
    if busy - min(values) > cpus * _JITTER:
        return "matches two targets, which differ"
    for entry in report["instances"]:
        vcpus = (entry.get("request") or {}).get("vcpus", cpus)
        if (used := guests.get(entry["uuid"], 0)) > vcpus + _HELPER_CPUS:
            return f"has a server of {vcpus} vCPUs that is said to use {used:.4g} CPUs"
    return ""


def check_totals(of_hosts: float, of_guests: float) -> None:
    """Raises SchedulerUnavailable if all the hosts together are far less busy than their servers.

    That may be so of one host for some minutes, when a server has just come to it.
    """
    if of_guests > _GUESTS_OVER_HOSTS * of_hosts + 1:
        raise SchedulerUnavailable(
            f"The servers are said to keep {of_guests:.1f} CPUs busy, but their hosts only "
            f"{of_hosts:.1f}. [load] host_query must give a number of CPUs, and no share."
        )


def _logical_cpus(report: Report) -> int:
    """Nova's `vcpus` leaves out the dedicated CPUs, and those that the host keeps for itself."""
    offered = report.get("vcpus", 0) + sum(len(x["pcpuset"]) for x in report.get("numa_cells", ()))
    with contextlib.suppress(msgspec.DecodeError):
        info = msgspec.json.decode(report.get("cpu_info") or "", type=_CpuInfo, strict=False)
        return int(max(offered, math.prod(msgspec.structs.astuple(info.topology))))
    return int(offered)
