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
from scheduler_worker.state.hardware.affinity import device_quotas, network_quotas
from scheduler_worker.state.hardware.cores import choose_pins, threads_per_core
from scheduler_worker.state.hardware.pci import devices_by_cell, take_devices
from scheduler_worker.state.hardware.room import Figures, Need, Room, needs, occupied, room_of
from scheduler_worker.state.hardware.search import first_assignment


def consume(host: HostHardware, demand: HardwareDemand, rules: FitRules) -> HostHardware | None:
    """The host after one more guest, or None if the guest does not fit."""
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
    """How many such guests fit one after the other, up to `limit`."""
    for count in range(limit):
        after = consume(host, demand, rules)
        if after is None:
            return count
        host = after
    return limit


def choose_cells(
    host: HostHardware, topology: GuestTopology, pci: tuple[PciRequest, ...], rules: FitRules
) -> tuple[int, ...] | None:
    """The id of the host cell for each guest cell, or None if they do not all fit."""
    if len(host.cells) < len(topology.cells) or (topology.needs_threads and not has_threads(host)):
        return None
    rooms = {cell.id: room_of(cell) for cell in host.cells}
    order = list(rooms)
    if len(host.cells) > len(topology.cells):
        devices = devices_by_cell(host.pools)
        order.sort(
            key=lambda id: preference(rooms[id], devices[id], topology, bool(pci), rules.pack_cells)
        )
    fitting = {
        guest: [id for id in order if shortage(rooms[id], guest, rules) is None]
        for guest in set(topology.cells)
    }
    return assign_cells(host, [fitting[guest] for guest in topology.cells], topology.networks, pci)


def preference(
    room: Room, devices: Figures, topology: GuestTopology, wants_pci: bool, pack: bool
) -> tuple[Figures, ...]:
    """A sort key. Cells with devices are kept for guests that want some; then CPUs, then memory."""
    sign = 1 if pack else -1
    return (
        -devices if wants_pci else devices,
        sign * (-room.cpu_usage if topology.cells[0].cpu_policy == "shared" else room.free_cpus),
        sign * (room.memory - room.memory_usage),
    )


def assign_cells(
    host: HostHardware,
    options: list[list[int]],
    networks: Networks | None,
    pci: tuple[PciRequest, ...],
) -> tuple[int, ...] | None:
    """The first choice among each guest cell's options that reaches the networks and devices."""
    quotas = network_quotas(host, networks)
    if not pci:
        return first_assignment(options, quotas)
    quotas += device_quotas(host, pci)
    return first_assignment(options, quotas, lambda ids: take_devices(host, pci, ids) is not None)


def shortage(room: Room, guest: GuestCell, rules: FitRules) -> Need | None:
    """The first need of the guest cell that the host cell does not meet."""
    for need in needs(room, guest, rules.cpu_allocation_ratio, rules.ram_allocation_ratio):
        if not need.is_met():
            return need
    return None


def has_threads(host: HostHardware) -> bool:
    return any(threads_per_core(cell) > 1 for cell in host.cells)


def _occupy(cell: NumaCell, guest: GuestCell) -> NumaCell:
    after = occupied(room_of(cell), guest)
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
