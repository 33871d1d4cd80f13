"""Fits a whole guest to a host, choosing the cells and devices that Nova would."""

from msgspec.structs import replace

from scheduler_worker.model.hardware import (
    FitRules,
    GuestCell,
    GuestTopology,
    HardwareDemand,
    HostHardware,
    Networks,
    NumaCell,
    PciRequest,
)
from scheduler_worker.state.hardware.affinity import device_minimums, network_minimums
from scheduler_worker.state.hardware.cell_resources import (
    CellResources,
    Figures,
    Requirement,
    occupied,
    requirements,
    resources_of,
)
from scheduler_worker.state.hardware.cores import choose_pins, threads_per_core
from scheduler_worker.state.hardware.pci import devices_by_cell, take_devices
from scheduler_worker.state.hardware.search import first_assignment


def consume(host: HostHardware, demand: HardwareDemand, rules: FitRules) -> HostHardware | None:
    """Return the host's hardware with one more guest on it, or None if the guest does not fit."""
    guests: dict[int, GuestCell] = {}
    if demand.topology:
        cell_ids = choose_cells(host, demand.topology, demand.pci, rules)
        if cell_ids is None:
            return None
        guests = dict(zip(cell_ids, demand.topology.cells, strict=True))
    pools = take_devices(host, demand.pci, guests) if demand.pci else host.pools
    if pools is None:
        return None
    cells = (_occupy(cell, guests[cell.id]) if cell.id in guests else cell for cell in host.cells)
    return HostHardware(tuple(cells), pools)


def count_guests(host: HostHardware, demand: HardwareDemand, rules: FitRules, limit: int) -> int:
    """Return how many such guests fit the host, one after another, up to `limit`."""
    for count in range(limit):
        after = consume(host, demand, rules)
        if after is None:
            return count
        host = after
    return limit


def choose_cells(
    host: HostHardware, topology: GuestTopology, pci: tuple[PciRequest, ...], rules: FitRules
) -> tuple[int, ...] | None:
    """Return the id of a host cell for each guest cell, or None if the guest does not fit."""
    if len(host.cells) < len(topology.cells) or (topology.needs_threads and not has_threads(host)):
        return None
    resources = {cell.id: resources_of(cell) for cell in host.cells}
    order = list(resources)
    if len(host.cells) > len(topology.cells):
        devices = devices_by_cell(host.pools)
        order.sort(
            key=lambda id: cell_sort_key(
                resources[id], devices[id], topology, bool(pci), rules.pack_cells
            )
        )
    fitting = {
        guest: [id for id in order if unmet_requirement(resources[id], guest, rules) is None]
        for guest in set(topology.cells)
    }
    return assign_cells(host, [fitting[guest] for guest in topology.cells], topology.networks, pci)


def cell_sort_key(
    resources: CellResources, devices: Figures, topology: GuestTopology, wants_pci: bool, pack: bool
) -> tuple[Figures, ...]:
    """Return the key by which Nova orders a host's cells. The lowest is tried first.

    Cells with free PCI devices come first for a guest that wants devices, and last for any other.
    Ties go by CPUs and then by memory: the fullest cell first if `pack` is set, and
    otherwise the emptiest.
    """
    sign = 1 if pack else -1
    is_shared = topology.cells[0].cpu_policy == "shared"
    return (
        -devices if wants_pci else devices,
        sign * (-resources.cpu_usage if is_shared else resources.free_cpus),
        sign * (resources.memory - resources.memory_usage),
    )


def assign_cells(
    host: HostHardware,
    options: list[list[int]],
    networks: Networks | None,
    pci: tuple[PciRequest, ...],
) -> tuple[int, ...] | None:
    """Return the first assignment of host cells that satisfies network and PCI affinity.

    `options` lists, for each guest cell, the ids of the host cells that it fits, best first.
    """
    minimums = network_minimums(host, networks)
    if not pci:
        return first_assignment(options, minimums)
    minimums += device_minimums(host, pci)
    return first_assignment(options, minimums, lambda ids: take_devices(host, pci, ids) is not None)


def unmet_requirement(
    resources: CellResources, guest: GuestCell, rules: FitRules
) -> Requirement | None:
    """Return the first requirement of the guest cell that the host cell fails, if any."""
    cpu_ratio, ram_ratio = rules.cpu_allocation_ratio, rules.ram_allocation_ratio
    for requirement in requirements(resources, guest, cpu_ratio, ram_ratio):
        if not requirement.is_met():
            return requirement
    return None


def has_threads(host: HostHardware) -> bool:
    """Return whether the host has SMT, that is, any core with more than one thread."""
    return any(threads_per_core(cell) > 1 for cell in host.cells)


def _occupy(cell: NumaCell, guest: GuestCell) -> NumaCell:
    after = occupied(resources_of(cell), guest)
    left_kb = after.free_kb_by_page_size
    pins = [] if guest.cpu_policy == "shared" else choose_pins(cell, guest)
    return replace(
        cell,
        memory_usage=after.memory_usage,
        cpu_usage=after.cpu_usage,
        pinned_cpus=tuple(sorted([*cell.pinned_cpus, *pins])),
        mempages=tuple(
            replace(each, used=each.used + (each.free_kb - left_kb[each.size_kb]) // each.size_kb)
            for each in cell.mempages
        ),
    )
