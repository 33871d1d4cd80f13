"""Puts into words what hardware a guest needs, and why a host cannot provide it."""

import math
from collections.abc import Sequence

from scheduler_worker.model.amounts import exact_size, size_rounded_down
from scheduler_worker.model.hardware import (
    KIB_PER_MIB,
    FitRules,
    GuestCell,
    GuestTopology,
    HostHardware,
    PciRequest,
)
from scheduler_worker.model.text import counted
from scheduler_worker.state.hardware.cell_resources import Requirement, resources_of
from scheduler_worker.state.hardware.fit import choose_cells, has_threads, unmet_requirement
from scheduler_worker.state.hardware.pci import serves

OVERBOOKED = "holds a claim that no longer fits its NUMA cells or PCI devices"


def describe_page_size(size_kb: int) -> str:
    return f"{size_kb} KiB" if size_kb % KIB_PER_MIB else exact_size(size_kb // KIB_PER_MIB)


def describe_topology(topology: GuestTopology, pci: Sequence[PciRequest]) -> str:
    """Describe the demand. Devices come first, as few hosts have them and long texts are cut."""
    cells = list(map(_describe_cell, topology.cells))
    if len(cells) == 1:
        text = f"a NUMA cell with {cells[0]}"
    elif len(set(cells)) == 1:
        text = f"{len(cells)} NUMA cells, each with {cells[0]}"
    else:
        text = f"{len(cells)} NUMA cells, with {'; '.join(cells)}"
    if networks := topology.networks:
        names = [*sorted(networks.physnets), *["tunnels"] * networks.tunneled]
        text += f", next to {' and '.join(names)}" if names else ""
    return f"{describe_devices(pci)} and {text}" if pci else text


def describe_devices(requests: Sequence[PciRequest]) -> str:
    return " and ".join(
        f"{counted(request.count, 'free PCI device')} ({_describe_specs(request)})"
        for request in requests
    )


def why_no_cells(
    host: HostHardware, topology: GuestTopology, pci: tuple[PciRequest, ...], rules: FitRules
) -> str:
    """Say why the guest does not fit. Call this only if `choose_cells` returned None."""
    if missing := _missing_devices(host, pci):
        return missing
    if len(host.cells) < len(topology.cells):
        cells = counted(len(host.cells), "NUMA cell")
        return f"has {cells}, but the instance needs {len(topology.cells)}"
    if topology.needs_threads and not has_threads(host):
        return "has one thread per core, and the thread policy is 'require'"
    if choose_cells(host, GuestTopology(topology.cells), (), rules) is None:
        return _why_too_small(host, topology, rules)
    if choose_cells(host, topology, (), rules) is None:
        return "the NUMA cells with room are not next to all of the instance's networks"
    policies = " and ".join(sorted({repr(request.numa_policy) for request in pci}))
    return f"the NUMA cells with room cannot reach {describe_devices(pci)} under policy {policies}"


def why_no_devices(host: HostHardware, requests: Sequence[PciRequest]) -> str:
    """Say why the devices run short. Call this only if `take_devices` returned None."""
    competing = f"cannot provide {describe_devices(requests)}, which compete for the same devices"
    return _missing_devices(host, requests) or competing


def _missing_devices(host: HostHardware, requests: Sequence[PciRequest]) -> str | None:
    for request in requests:
        free = sum(pool.count for pool in host.pools if serves(pool.properties, request.specs))
        if free < request.count:
            devices = f"{counted(free, 'free PCI device')} ({_describe_specs(request)})"
            return f"has {devices}, but the instance needs {request.count}"
    return None


def _why_too_small(host: HostHardware, topology: GuestTopology, rules: FitRules) -> str:
    """Say what each host cell lacks for the guest cell that fits the fewest host cells."""

    def lacks(guest: GuestCell) -> list[str]:
        return [
            f"NUMA cell {cell.id} {_describe_lack(unmet)}"
            for cell in host.cells
            if (unmet := unmet_requirement(resources_of(cell), guest, rules))
        ]

    reasons = max(map(lacks, topology.cells), key=len)
    return "; ".join(reasons)


def _describe_lack(unmet: Requirement) -> str:
    available = max(0, *unmet.available)
    if unmet.objection:
        return unmet.objection
    if units := unmet.units_per_mib:
        free, needed = size_rounded_down(available / units), exact_size(unmet.amount / units)
        return f"has {free} {unmet.what}, but the instance needs {needed}"
    return f"has too few {unmet.what} ({math.floor(available)} of the {unmet.amount} needed)"


def _describe_cell(cell: GuestCell) -> str:
    parts = []
    if cell.shared_cpus:
        parts.append(counted(cell.shared_cpus, "shared CPU"))
    if pins := cell.pinned_cpus:
        policy = "" if cell.thread_policy == "prefer" else f" (threads: {cell.thread_policy})"
        parts.append(counted(pins, "dedicated CPU") + policy)
    size = describe_page_size(cell.page_size) if isinstance(cell.page_size, int) else cell.page_size
    pages = "pages of any size" if size == "any" else f"{size} pages"
    parts.append(f"{exact_size(cell.memory)} of RAM" + (f" in {pages}" if size else ""))
    return " and ".join(parts)


def _describe_specs(request: PciRequest) -> str:
    specs = (", ".join(f"{name}={value}" for name, value in spec) for spec in request.specs)
    return " or ".join(spec or "any" for spec in specs)
