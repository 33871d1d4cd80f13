"""Builds a host report from readings of the machine and the hypervisor, without any I/O."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import msgspec
from oslo_utils.units import Gi, Ki, Mi

from scheduler_worker.cmd.agent.cpus import CpuUsage
from scheduler_worker.cmd.agent.domain import Guest
from scheduler_worker.cmd.agent.hypervisor import Hypervisor
from scheduler_worker.cmd.agent.instances import describe
from scheduler_worker.cmd.agent.machine import Cell, Machine, Processor
from scheduler_worker.cmd.agent.memory import PageUsage, resolve_memory
from scheduler_worker.cmd.agent.settings import AgentSettings
from scheduler_worker.cmd.agent.traits import cpu_traits
from scheduler_worker.model.report import DISK_GB, FLAT_FIGURES, MEMORY_MB, PCPU, VCPU

# Measured memory use changes all the time. It is rounded up to a multiple of this, so that small
# changes do not each cause a report.
_MEMORY_STEP_MB = 256


def build_report(
    settings: AgentSettings, machine: Machine, hypervisor: Hypervisor | None
) -> dict[str, Any]:
    """Returns the host's report, without a timestamp.

    With a hypervisor, usage is the sum over its guests, and the report lists them. Without one,
    usage is what the kernel measures. Nobody knows which instances that includes, so the report has
    no `instances` and confirms no claim.
    """
    defined = sorted(hypervisor.guests if hypervisor else (), key=lambda guest: guest.uuid)
    cpus = CpuUsage(settings, machine, defined)
    guests = [resolve_memory(guest, machine, cpus) for guest in defined]
    pages = PageUsage(settings, machine, guests)
    report = {
        "host": settings.host,
        "host_ip": settings.host_ip,
        "enabled": settings.disabled_reason is None,
        "disabled_reason": settings.disabled_reason,
        "cpu_info": _cpu_info(machine.processor, hypervisor),
        "traits": sorted(settings.traits | cpu_traits(machine)),
        "labels": settings.labels,
        **settings.ratios,
        **_resource_fields(_inventories(settings, machine, cpus, hypervisor)),
        "numa_cells": [_cell(cell, settings, machine, cpus, pages) for cell in machine.cells],
        "pci_device_pools": _pci_pools(machine, guests),
    }
    if hypervisor:
        unwritten = sum(guest.unwritten_disk_bytes for guest in guests)
        report |= {
            "hypervisor_type": hypervisor.type,
            "hypervisor_version": hypervisor.version,
            "supported_instances": hypervisor.supported_instances,
            "instances": [describe(guest, cpus) for guest in guests],
            "disk_available_least": max(machine.disk.free - unwritten, 0) // Gi,
        }
    return report


def _cpu_info(processor: Processor, hypervisor: Hypervisor | None) -> dict[str, Any]:
    """Uses libvirt's model and flag names too, since plans compare guests' CPUs with this."""
    info = msgspec.structs.asdict(processor)
    if hypervisor:
        info["model"] = hypervisor.cpu_model or processor.model
        info["features"] = sorted(hypervisor.cpu_flags.union(processor.features))
    return info


def _inventories(
    settings: AgentSettings, machine: Machine, cpus: CpuUsage, hypervisor: Hypervisor | None
) -> dict[str, dict[str, int]]:
    reserved_disk_gb = math.ceil(settings.reserved_disk_mb / Ki)
    if hypervisor:
        memory_mb = sum(guest.memory_mb for guest in hypervisor.guests)
        disk_gb = sum(guest.disk_gb for guest in hypervisor.guests)
    else:
        # What is measured includes the host's own use, which the reserve is meant to cover.
        steps = math.ceil((machine.memory.total - machine.memory.free) / Mi / _MEMORY_STEP_MB)
        memory_mb = max(steps * _MEMORY_STEP_MB - settings.reserved_memory_mb, 0)
        disk_gb = max(machine.disk.total // Gi - machine.disk.free // Gi - reserved_disk_gb, 0)
    inventories = {
        VCPU: _inventory(len(cpus.shared), settings.reserved_cpus, len(cpus.floating)),
        MEMORY_MB: _inventory(machine.memory.total // Mi, settings.reserved_memory_mb, memory_mb),
        DISK_GB: _inventory(machine.disk.total // Gi, reserved_disk_gb, disk_gb),
    }
    if cpus.dedicated:
        inventories[PCPU] = _inventory(len(cpus.dedicated), 0, len(cpus.pinned))
    return inventories


def _inventory(total: int, reserved: int, used: int) -> dict[str, int]:
    return {"total": total, "reserved": min(reserved, total), "used": used}


def _resource_fields(inventories: dict[str, dict[str, int]]) -> dict[str, Any]:
    """Returns the inventories, and Nova's flat fields such as `vcpus` and `vcpus_used`.

    The inventories decide what fits. Weighers read the flat fields, which count the reserved amount
    as used.
    """
    fields: dict[str, Any] = {"inventories": inventories}
    for resource, name in FLAT_FIGURES.items():
        inventory = inventories[resource]
        fields[name] = inventory["total"]
        fields[f"{name}_used"] = inventory["used"] + inventory["reserved"]
    return fields


def _cell(
    cell: Cell, settings: AgentSettings, machine: Machine, cpus: CpuUsage, usage: PageUsage
) -> dict[str, Any]:
    offered = cell.cpus & (cpus.shared | cpus.dedicated)
    mempages = [
        {
            "size_kb": size_kb,
            "total": pages.total,
            "used": usage.used((cell.id, size_kb)),
            "reserved": settings.reserved_pages.get((cell.id, size_kb), 0),
        }
        for size_kb, pages in sorted(cell.pages.items())
    ]
    return {
        "id": cell.id,
        "socket": cell.socket,
        "memory": cell.memory_kb // Ki,
        "memory_usage": usage.guests_kb(cell.id) // Ki,
        "cpuset": sorted(cell.cpus & cpus.shared),
        "cpu_usage": sum(1 for allowed in cpus.floating if allowed and allowed <= cell.cpus),
        "pcpuset": sorted(cell.cpus & cpus.dedicated),
        "pinned_cpus": sorted(cell.cpus & cpus.pinned),
        "siblings": sorted(sorted(core & offered) for core in machine.cores if core & offered),
        "mempages": mempages,
    }


def _pci_pools(machine: Machine, guests: Sequence[Guest]) -> list[dict[str, Any]]:
    taken = {address for guest in guests for address in guest.device_addresses}
    free = collections.Counter(
        device for address, device in machine.devices.items() if address not in taken
    )
    return [
        {
            "vendor_id": device.vendor_id,
            "product_id": device.product_id,
            "numa_node": device.numa_node,
            "count": count,
            "tags": {"dev_type": device.dev_type},
        }
        for device, count in free.items()
    ]
