"""A guest as an entry of a report's `instances`, with the flavor that would give it what it has."""

from typing import Any

from oslo_utils.units import Ki

from scheduler_worker.cmd.agent.cpus import Cpus
from scheduler_worker.cmd.agent.domain import Guest, Memory


class _NoFlavorFits(Exception):
    """Says what the guest has that no extra spec can ask for."""


def describe(guest: Guest, cpus: Cpus) -> dict[str, Any]:
    """The guest's memory must be settled."""
    tie = guest.tie_to_host
    try:
        specs = _cpu_specs(guest, cpus) | _memory_specs(guest, cpus)
    except _NoFlavorFits as reason:
        specs, tie = {}, tie or str(reason)
    entry: dict[str, Any] = {
        "uuid": guest.uuid,
        "movable": tie or guest.hindrance or True,
        "request": {
            "vcpus": len(guest.vcpus),
            "memory_mb": guest.memory_mb,
            "root_gb": guest.disk_gb,
            "extra_specs": specs,
        },
    }
    optional = {
        "tied_to_host": bool(tie),
        "state": None if guest.is_running else "stopped",
        "cpu_model": guest.cpu_model,
        "cpu_flags": list(guest.cpu_flags),
    }
    entry |= {name: value for name, value in optional.items() if value}
    if not specs:
        return entry
    threads = [*(vcpu.host_cpus for vcpu in guest.vcpus), *guest.helper_threads]
    return entry | {"numa_cells": _host_cells(guest), "pinned_cpus": sorted(cpus.taken_by(threads))}


def _cpu_specs(guest: Guest, cpus: Cpus) -> dict[str, str]:
    pinned = [index for index, vcpu in enumerate(guest.vcpus) if cpus.is_pin(vcpu.host_cpus)]
    for_vcpus = cpus.taken_by(vcpu.host_cpus for vcpu in guest.vcpus)
    for_helpers = cpus.taken_by(guest.helper_threads) - for_vcpus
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
        specs = {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": _listed(pinned)}
    if for_helpers:
        specs["hw:emulator_threads_policy"] = "isolate"
    return specs


def _memory_specs(guest: Guest, cpus: Cpus) -> dict[str, str]:
    if len({part.page_size_kb for part in guest.memory}) > 1:
        raise _NoFlavorFits("its memory is on pages of several sizes")
    if any(len(cpus.cells_of_pins(guest, part.guest_cell)) > 1 for part in guest.memory):
        raise _NoFlavorFits("one of its NUMA cells is pinned to CPUs of several host cells")
    is_tied = [part.host_cell is not None for part in guest.memory]
    if any(is_tied) and not all(is_tied):
        raise _NoFlavorFits("only a part of its memory is tied to one host cell")
    huge = [part.page_size_kb for part in guest.memory if part.is_huge]
    if not huge and not any(is_tied):
        return {}
    return _layout_specs(guest) | ({"hw:mem_page_size": str(huge[0])} if huge else {})


def _layout_specs(guest: Guest) -> dict[str, str]:
    """A flavor's cells each need a host cell of their own, so those that share one are joined."""
    cells: dict[int, list[Memory]] = {}
    for part in guest.memory:
        key = part.guest_cell if part.host_cell is None else part.host_cell
        cells.setdefault(key, []).append(part)
    specs = {"hw:numa_nodes": str(len(cells))}
    if len(cells) == 1:
        return specs
    unplaced = dict(enumerate(guest.vcpus))
    sizes_mb = [sum(part.size_kb for part in parts) // Ki for parts in cells.values()]
    sizes_mb[0] += guest.memory_mb - sum(sizes_mb)  # what rounding left over
    for number, parts in enumerate(cells.values()):
        guest_cells = {part.guest_cell for part in parts}
        own = [index for index, vcpu in unplaced.items() if vcpu.guest_cell in guest_cells]
        if not own:
            raise _NoFlavorFits("a part of its memory is in a NUMA cell with none of its vCPUs")
        unplaced = {index: vcpu for index, vcpu in unplaced.items() if index not in own}
        specs[f"hw:numa_cpus.{number}"] = _listed(own)
        specs[f"hw:numa_mem.{number}"] = str(sizes_mb[number])
    return specs


def _host_cells(guest: Guest) -> list[int]:
    """In the order of the flavor's cells. Empty if the kernel chooses them."""
    tied = (part.host_cell for part in guest.memory if part.host_cell is not None)
    return list(dict.fromkeys(tied))


def _listed(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))
