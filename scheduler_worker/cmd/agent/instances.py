"""Describes a guest as an entry of a report's `instances`.

The entry has the flavor that would give the guest what it has now, so that a plan can work out
which other hosts could take it.
"""

from typing import Any

from oslo_utils.units import Ki

from scheduler_worker.cmd.agent.cpus import CpuUsage
from scheduler_worker.cmd.agent.domain import Guest, Memory


class _NoFlavorFits(Exception):
    """The guest has something that no extra spec can ask for. The message says what."""


def describe(guest: Guest, cpus: CpuUsage) -> dict[str, Any]:
    """Returns the guest's entry. The guest must have been through `memory.resolve_memory`."""
    tie = guest.tie_to_host
    try:
        specs = _cpu_specs(guest, cpus) | _memory_specs(guest, cpus)
    except _NoFlavorFits as reason:
        specs, tie = {}, tie or str(reason)
    entry: dict[str, Any] = {
        "uuid": guest.uuid,
        "movable": tie or guest.live_migration_blocker or True,
        "request": {
            "vcpus": len(guest.vcpus),
            "memory_mb": guest.memory_mb,
            "root_gb": guest.disk_gb,
            "extra_specs": specs,
        },
    }
    optional = {
        "name": guest.name,
        "tied_to_host": bool(tie),
        "state": None if guest.is_running else "stopped",
        "cpu_model": guest.cpu_model,
        "cpu_flags": list(guest.cpu_flags),
    }
    entry |= {name: value for name, value in optional.items() if value}
    if not specs:
        return entry
    threads = [*(vcpu.host_cpus for vcpu in guest.vcpus), *guest.helper_threads]
    return entry | {
        "numa_cells": _host_cells(guest),
        "pinned_cpus": sorted(cpus.dedicated_cpus_of(threads)),
    }


def _cpu_specs(guest: Guest, cpus: CpuUsage) -> dict[str, str]:
    pinned = [index for index, vcpu in enumerate(guest.vcpus) if cpus.is_pinned(vcpu.host_cpus)]
    for_vcpus = cpus.dedicated_cpus_of(vcpu.host_cpus for vcpu in guest.vcpus)
    for_helpers = cpus.dedicated_cpus_of(guest.helper_threads) - for_vcpus
    if len(for_vcpus) != len(pinned):
        raise _NoFlavorFits("its pinned vCPUs do not have one dedicated CPU each")
    if len(for_helpers) > (1 if pinned else 0):
        raise _NoFlavorFits(
            "its emulator and I/O threads have more dedicated CPUs than a flavor can ask for"
        )
    if not pinned:
        return {}
    specs = {"hw:cpu_policy": "dedicated"}
    if len(pinned) < len(guest.vcpus):
        specs = {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": _comma_separated(pinned)}
    if for_helpers:
        specs["hw:emulator_threads_policy"] = "isolate"
    return specs


def _memory_specs(guest: Guest, cpus: CpuUsage) -> dict[str, str]:
    if len({part.page_size_kb for part in guest.memory}) > 1:
        raise _NoFlavorFits("its memory is on pages of several sizes")
    if any(len(cpus.pinned_host_cells(guest, part.guest_cell)) > 1 for part in guest.memory):
        raise _NoFlavorFits("one of its NUMA cells is pinned to CPUs of several host cells")
    is_tied = [part.host_cell is not None for part in guest.memory]
    if any(is_tied) and not all(is_tied):
        raise _NoFlavorFits("only a part of its memory is tied to one host cell")
    huge = [part.page_size_kb for part in guest.memory if part.is_huge]
    if not huge and not any(is_tied):
        return {}
    return _layout_specs(guest) | ({"hw:mem_page_size": str(huge[0])} if huge else {})


def _layout_specs(guest: Guest) -> dict[str, str]:
    """Returns the `hw:numa_*` extra specs.

    Each cell of a flavor needs a host cell of its own, so guest cells that share one are merged.
    """
    cells: dict[int, list[Memory]] = {}
    for part in guest.memory:
        key = part.guest_cell if part.host_cell is None else part.host_cell
        cells.setdefault(key, []).append(part)
    specs = {"hw:numa_nodes": str(len(cells))}
    if len(cells) == 1:
        return specs
    unplaced = dict(enumerate(guest.vcpus))
    sizes_mb = [sum(part.size_kb for part in parts) // Ki for parts in cells.values()]
    sizes_mb[0] += guest.memory_mb - sum(sizes_mb)  # The first cell gets the rounding error.
    for number, parts in enumerate(cells.values()):
        guest_cells = {part.guest_cell for part in parts}
        own = [index for index, vcpu in unplaced.items() if vcpu.guest_cell in guest_cells]
        if not own:
            raise _NoFlavorFits("a part of its memory is in a NUMA cell with none of its vCPUs")
        unplaced = {index: vcpu for index, vcpu in unplaced.items() if index not in own}
        specs[f"hw:numa_cpus.{number}"] = _comma_separated(own)
        specs[f"hw:numa_mem.{number}"] = str(sizes_mb[number])
    return specs


def _host_cells(guest: Guest) -> list[int]:
    """Returns the host cell of each of the flavor's cells, or [] if the kernel chooses them."""
    tied = (part.host_cell for part in guest.memory if part.host_cell is not None)
    return list(dict.fromkeys(tied))


def _comma_separated(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))
