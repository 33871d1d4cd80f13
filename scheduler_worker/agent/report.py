"""From readings of the machine and the hypervisor to a host report. No I/O."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import msgspec
from oslo_utils.units import Gi, Ki, Mi

from scheduler_worker.agent.hypervisor import Guest, Hypervisor
from scheduler_worker.agent.machine import SMALL_PAGE_KB, Cell, Machine
from scheduler_worker.agent.settings import AgentSettings
from scheduler_worker.agent.traits import cpu_traits
from scheduler_worker.model.report import DISK_GB, FLAT_FIGURES, MEMORY_MB, PCPU, VCPU

# Measured memory moves all the time. In steps of this size, drift is not a change.
_MEMORY_STEP_MB = 256


def build_report(
    settings: AgentSettings, machine: Machine, hypervisor: Hypervisor | None
) -> dict[str, Any]:
    """With a hypervisor, use is the sum of its guests, and they are listed.

    Without one, use is what the kernel measures. Nobody knows which instances that includes,
    so the report has no `instances`, and confirms no claim.
    """
    guests = hypervisor.guests if hypervisor else ()
    cpus = _Cpus(settings, machine, guests)
    report = {
        "host": settings.host,
        "host_ip": settings.host_ip,
        "enabled": settings.disabled_reason is None,
        "disabled_reason": settings.disabled_reason,
        "cpu_info": msgspec.to_builtins(machine.processor),
        "traits": sorted(settings.traits | cpu_traits(machine)),
        "labels": settings.labels,
        **settings.ratios,
        **_figures(_inventories(settings, machine, cpus, hypervisor)),
        "numa_cells": [_cell(cell, settings, machine, cpus, guests) for cell in machine.cells],
        "pci_device_pools": _pci_pools(machine, guests),
    }
    if hypervisor:
        unwritten = sum(guest.unwritten_disk_bytes for guest in guests)
        report |= {
            "hypervisor_type": hypervisor.type,
            "hypervisor_version": hypervisor.version,
            "supported_instances": hypervisor.supported_instances,
            "instances": [_instance(each, cpus) for each in sorted(guests, key=lambda g: g.uuid)],
            "disk_available_least": max(machine.disk.free - unwritten, 0) // Gi,
        }
    return report


class _Cpus:
    """The host's shared and dedicated CPUs, and what the guests take of each."""

    def __init__(self, settings: AgentSettings, machine: Machine, guests: Sequence[Guest]) -> None:
        shared = machine.cpus if settings.shared_cpus is None else settings.shared_cpus
        self.shared = shared & machine.cpus
        self.dedicated = settings.dedicated_cpus & machine.cpus
        self.pinned: set[int] = set()
        # For each vCPU that is not pinned, where it may run.
        self.floating: list[frozenset[int]] = []
        for guest in guests:
            for allowed in guest.vcpus:
                if self.is_pin(allowed):
                    self.pinned |= allowed
                else:
                    self.floating.append(allowed)
            if self.is_pin(guest.emulator_cpus):
                self.pinned |= guest.emulator_cpus

    def is_pin(self, allowed: frozenset[int]) -> bool:
        return bool(allowed) and allowed <= self.dedicated


def _instance(guest: Guest, cpus: _Cpus) -> dict[str, Any]:
    """With the flavor that would give the guest what it has now."""
    pins = {vcpu: allowed for vcpu, allowed in enumerate(guest.vcpus) if cpus.is_pin(allowed)}
    pinned = frozenset().union(*pins.values())
    parts, specs = guest.bound_memory, {}
    if pins:
        specs["hw:cpu_policy"] = "dedicated"
        if len(pins) < len(guest.vcpus):
            specs = {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": ",".join(map(str, pins))}
        if cpus.is_pin(guest.emulator_cpus) and not guest.emulator_cpus <= pinned:
            specs["hw:emulator_threads_policy"] = "isolate"
            pinned |= guest.emulator_cpus
    if parts:
        specs["hw:numa_nodes"] = str(len(parts))
        if parts[0].page_size_kb != SMALL_PAGE_KB:
            specs["hw:mem_page_size"] = str(parts[0].page_size_kb)
    movable: bool | str = True
    if guest.device_addresses:
        movable = "it has a PCI device of its host"
    elif len({(part.size_kb, part.page_size_kb) for part in parts}) > 1:
        movable = "its NUMA cells are not alike"
    entry = {
        "uuid": guest.uuid,
        "movable": movable,
        "request": {
            "vcpus": len(guest.vcpus),
            "memory_mb": math.ceil(guest.memory_kb / Ki),
            "root_gb": math.ceil(guest.disk_bytes / Gi),
            "extra_specs": specs,
        },
    }
    where = {"numa_cells": [part.host_cell for part in parts], "pinned_cpus": sorted(pinned)}
    return entry | where if specs else entry


def _inventories(
    settings: AgentSettings, machine: Machine, cpus: _Cpus, hypervisor: Hypervisor | None
) -> dict[str, dict[str, int]]:
    reserved_disk_gb = math.ceil(settings.reserved_disk_mb / Ki)
    if hypervisor:
        memory_mb = sum(math.ceil(guest.memory_kb / Ki) for guest in hypervisor.guests)
        disk_gb = sum(math.ceil(guest.disk_bytes / Gi) for guest in hypervisor.guests)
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


def _figures(inventories: dict[str, dict[str, int]]) -> dict[str, Any]:
    """Inventories decide what fits. Weighers read the flat figures, where a reserve is use."""
    figures: dict[str, Any] = {"inventories": inventories}
    for resource, name in FLAT_FIGURES.items():
        inventory = inventories[resource]
        figures[name] = inventory["total"]
        figures[f"{name}_used"] = inventory["used"] + inventory["reserved"]
    return figures


def _cell(
    cell: Cell, settings: AgentSettings, machine: Machine, cpus: _Cpus, guests: Sequence[Guest]
) -> dict[str, Any]:
    bound = [part for guest in guests for part in guest.bound_memory if part.host_cell == cell.id]
    offered = cell.cpus & (cpus.shared | cpus.dedicated)
    mempages = []
    for size_kb, pages in sorted(cell.pages.items()):
        reserved = settings.reserved_pages.get((cell.id, size_kb), 0)
        promised = sum(part.size_kb for part in bound if part.page_size_kb == size_kb) // size_kb
        # A stopped guest holds no pages, and some that are held belong to no guest.
        used = max(promised, pages.in_use - reserved)
        mempages.append(
            {"size_kb": size_kb, "total": pages.total, "used": used, "reserved": reserved}
        )
    return {
        "id": cell.id,
        "socket": cell.socket,
        "memory": cell.memory_kb // Ki,
        "memory_usage": sum(part.size_kb for part in bound) // Ki,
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
