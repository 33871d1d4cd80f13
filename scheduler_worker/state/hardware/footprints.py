"""Estimates how many instances of each size fit each node, and what a guest would cost.

The counts serve only to weigh hosts, so they may be approximate. They assume that all of a guest's
NUMA cells are like its first, and they ignore PCI affinity. The filters assume neither.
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
from scheduler_worker.state.hardware.fit import cell_sort_key
from scheduler_worker.state.hardware.numa_columns import NumaCells, NumaColumns
from scheduler_worker.state.hardware.pci_fit import guests_by_devices

_MAX_COUNT = MAX_INSTANCES_PER_REQUEST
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


class CapacityTable:
    """How many more instances of each footprint fit each node.

    The table does not refresh itself. Refreshing any `CapacityLosses` on it updates it too.
    """

    def __init__(self, footprints: Sequence[Footprint]) -> None:
        self.footprints = footprints
        self.counts = Table(len(footprints), np.float32)
        self.resources = sorted({name for each in footprints for name, _ in each.resources})
        amounts = [dict(each.resources) for each in footprints]
        self.amounts = np.array([[x.get(name, 0) for x in amounts] for name in self.resources])

    def totals(self, nodes: Mask) -> NDArray[np.float32]:
        """Return, for each footprint, how many instances fit on the given nodes in all."""
        return np.asarray(self.counts.head(len(nodes)) @ nodes.astype(np.float32))


class CapacityLosses(View[HostState]):
    """For each footprint and node, how many fewer instances fit once the node takes `guest`."""

    on = Change.USAGE

    def __init__(self, fleet: Fleet, table: CapacityTable, guest: Footprint) -> None:
        self._fleet, self._table, self._guest = fleet, table, guest
        self._losses = Table(len(table.footprints), np.uint8)

    @property
    def by_footprint(self) -> NDArray[np.uint8]:
        return self._losses.head(len(self._fleet))

    def _update(self, items: Sequence[HostState], rows: Rows) -> None:
        # Each node is listed twice, first as it is and then with the guest,
        # so that one pass counts both.
        both, has_guest = np.tile(rows, 2), np.arange(2 * len(rows)) >= len(rows)
        counts, cells = self._by_resources(both, has_guest), None
        for line, footprint in zip(counts, self._table.footprints, strict=True):
            if footprint.topology:
                cells = cells or self._cells(both, has_guest)
                np.minimum(line, _by_cells(cells, footprint.topology), out=line)
            if footprint.pci:
                np.minimum(line, self._by_devices(footprint.pci, rows), out=line)
            if traits := footprint.traits:
                line *= self._fleet.by_traits.judge((Footprint, traits), traits.issubset)[both]
        before, after = counts[:, : len(rows)], counts[:, len(rows) :]
        for each in self._table.counts, self._losses:
            each.reserve(len(items))
        self._table.counts.data[:, rows] = before
        self._losses.data[:, rows] = (before - after).clip(0, 255)

    def _by_resources(self, rows: Rows, has_guest: Mask) -> Column:
        table = self._table
        counts = np.full((len(table.footprints), len(rows)), float(_MAX_COUNT))
        taken = dict(self._guest.resources)
        for name, amounts in zip(table.resources, table.amounts[..., None], strict=True):
            usage = self._fleet.resource_usage(name).take(rows)
            free = np.maximum(usage.free - has_guest * taken.get(name, 0), 0)
            fitting = np.where(amounts > usage.max_unit, 0, free / np.maximum(amounts, 1))
            np.minimum(counts, np.floor(fitting), out=counts, where=amounts > 0)
        return counts

    def _cells(self, rows: Rows, has_guest: Mask) -> NumaCells:
        """Return a copy of the nodes' cells, with the guest added where `has_guest` is set."""
        cells = self._fleet.view(NumaColumns, NumaColumns).select(rows)
        if topology := self._guest.topology:
            pack = self._fleet.settings.pack_numa_cells
            keys = cell_sort_key(
                cells.resources, cells.devices, topology, bool(self._guest.pci), pack
            )
            best_first = np.lexsort((*keys[::-1], ~cells.fit(topology.cells[0]), cells.node_of))
            for rank, guest in enumerate(topology.cells):
                cells.occupy(
                    best_first[cells.first[has_guest & (cells.counts > rank)] + rank], guest
                )
        return cells

    def _by_devices(self, wanted: _Devices, rows: Rows) -> Column:
        counts = (
            guests_by_devices(self._fleet, wanted, _MAX_COUNT, x) for x in ((), self._guest.pci)
        )
        return np.concatenate([each[rows] for each in counts])


def _by_cells(cells: NumaCells, topology: GuestTopology) -> Column:
    """Return how many guests with this topology fit the cells of each node."""
    copies, size = cells.copies(topology.cells[0]).clip(max=_MAX_COUNT), len(topology.cells)
    total = cells.sum_by_node(copies)
    if size == 1:
        return total
    # A guest can put only one of its cells in the host's largest cell. The other host cells must
    # hold the remaining `size - 1`, which may be the tighter limit.
    largest = np.zeros(len(total))
    np.maximum.at(largest, cells.node_of, copies)
    return np.minimum(total // size, (total - largest) // (size - 1)) * (cells.counts >= size)
