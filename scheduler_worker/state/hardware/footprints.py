"""How many instances of several kinds each node has room for, and what one more would cost.

The counts are for weighing. They take a guest's NUMA cells to be alike and its devices to be in
reach, which the filters do not.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from scheduler_worker.model.hardware import GuestTopology, HardwareDemand, PciRequest
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST
from scheduler_worker.model.spec import Spec
from scheduler_worker.state.columns.changes import View
from scheduler_worker.state.columns.table import Column, Mask, Rows, Table
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.hardware.fit import preference
from scheduler_worker.state.hardware.numa_columns import NumaCells, NumaColumns
from scheduler_worker.state.hardware.pci_fit import guests_by_devices

_PLENTY = MAX_INSTANCES_PER_REQUEST
_Devices = tuple[PciRequest, ...]


class Footprint(NamedTuple):
    """What an instance takes from a node, and the traits that the node must have."""

    resources: tuple[tuple[str, int], ...]
    topology: GuestTopology | None
    pci: _Devices
    traits: frozenset[str] = frozenset()

    @classmethod
    def of(cls, resources: Mapping[str, int], hardware: HardwareDemand | None) -> Self:
        topology, pci = (hardware.topology, hardware.pci) if hardware else (None, ())
        return cls(tuple(sorted(resources.items())), topology, pci)

    @classmethod
    def of_request(cls, request: Spec) -> Self:
        footprint = cls.of(request.demand.resources, request.hardware)
        return footprint._replace(traits=request.demand.required_traits)


class RoomTable:
    """A line for each footprint. Refreshing any of its `Losses` brings it up to date."""

    def __init__(self, footprints: Sequence[Footprint]) -> None:
        self.footprints = footprints
        self.counts = Table(len(footprints), np.float32)
        self.resources = sorted({name for each in footprints for name, _ in each.resources})
        amounts = [dict(each.resources) for each in footprints]
        self.amounts = np.array([[x.get(name, 0) for x in amounts] for name in self.resources])

    def totals(self, nodes: Mask) -> NDArray[np.float32]:
        return np.asarray(self.counts.head(len(nodes)) @ nodes.astype(np.float32))


class Losses(View[HostState]):
    """For each footprint and node, the room that goes if the node takes one `guest`."""

    on = Change.USAGE

    def __init__(self, fleet: Fleet, room: RoomTable, guest: Footprint) -> None:
        self._fleet, self._room, self._guest = fleet, room, guest
        self._losses = Table(len(room.footprints), np.uint8)

    @property
    def by_footprint(self) -> NDArray[np.uint8]:
        return self._losses.head(len(self._fleet))

    def _update(self, items: Sequence[HostState], rows: Rows) -> None:
        # Each node twice: as it is, and with the guest.
        both, has_guest = np.tile(rows, 2), np.arange(2 * len(rows)) >= len(rows)
        counts, cells = self._by_resources(both, has_guest), None
        for line, footprint in zip(counts, self._room.footprints, strict=True):
            if footprint.topology:
                cells = cells or self._cells(both, has_guest)
                np.minimum(line, _by_cells(cells, footprint.topology), out=line)
            if footprint.pci:
                np.minimum(line, self._by_devices(footprint.pci, rows), out=line)
            if traits := footprint.traits:
                line *= self._fleet.by_traits.judge((Footprint, traits), traits.issubset)[both]
        before, after = counts[:, : len(rows)], counts[:, len(rows) :]
        for table in self._room.counts, self._losses:
            table.reserve(len(items))
        self._room.counts.data[:, rows] = before
        self._losses.data[:, rows] = (before - after).clip(0, 255)

    def _by_resources(self, rows: Rows, has_guest: Mask) -> Column:
        counts = np.full((len(self._room.footprints), len(rows)), float(_PLENTY))
        taken = dict(self._guest.resources)
        for name, amounts in zip(self._room.resources, self._room.amounts[..., None], strict=True):
            stocks = self._fleet.resource_usage(name).take(rows)
            free = np.maximum(stocks.free - has_guest * taken.get(name, 0), 0)
            fitting = np.where(amounts > stocks.max_unit, 0, free / np.maximum(amounts, 1))
            np.minimum(counts, np.floor(fitting), out=counts, where=amounts > 0)
        return counts

    def _cells(self, rows: Rows, has_guest: Mask) -> NumaCells:
        cells = self._fleet.view(NumaColumns, NumaColumns).select(rows)
        if topology := self._guest.topology:
            pack = self._fleet.settings.pack_numa_cells
            keys = preference(cells.room, cells.devices, topology, bool(self._guest.pci), pack)
            best_first = np.lexsort((*keys[::-1], ~cells.fit(topology.cells[0]), cells.owner))
            for rank, guest in enumerate(topology.cells):
                cells.occupy(
                    best_first[cells.first[has_guest & (cells.counts > rank)] + rank], guest
                )
        return cells

    def _by_devices(self, wanted: _Devices, rows: Rows) -> Column:
        counts = (guests_by_devices(self._fleet, wanted, _PLENTY, x) for x in ((), self._guest.pci))
        return np.concatenate([each[rows] for each in counts])


def _by_cells(cells: NumaCells, topology: GuestTopology) -> Column:
    copies, size = cells.copies(topology.cells[0]).clip(max=_PLENTY), len(topology.cells)
    total = cells.sum_by_node(copies)
    if size == 1:
        return total
    # No guest has two cells in one of the host's, so the roomiest may be of no use.
    roomiest = np.zeros(len(total))
    np.maximum.at(roomiest, cells.owner, copies)
    return np.minimum(total // size, (total - roomiest) // (size - 1)) * (cells.counts >= size)
