"""The NUMA cells of the whole fleet, as columns with one entry per cell."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scheduler_worker.model.hardware import GuestCell
from scheduler_worker.state.columns.changes import View
from scheduler_worker.state.columns.table import Column, Mask, Rows, Table
from scheduler_worker.state.fleet.fleet import Change
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.hardware.cell_resources import (
    CellResources,
    Figures,
    occupied,
    requirements,
    resources_of,
)
from scheduler_worker.state.hardware.fit import has_threads
from scheduler_worker.state.hardware.pci import devices_by_cell

# A cell's columns are the fields of CellResources without the pages by size, followed by three
# more: the node's CPU and RAM allocation ratios, and the cell's free PCI devices.
_CELL_WIDTH = len(CellResources._fields) - 1 + 3


class NumaCells(NamedTuple):
    """A working copy of the cells of some nodes, in which each node's cells are adjacent.

    Nodes are numbered by their place in the selection, not by their row in the fleet.
    """

    # These have an entry for each cell. `node_of` is the number of the cell's node.
    resources: CellResources
    cpu_ratio: Column
    ram_ratio: Column
    devices: Column
    node_of: Rows
    # These have an entry for each node. Its `counts` cells start at the position `first`.
    first: Rows
    counts: Rows
    has_threads: Mask
    has_networks: Mask

    def fit(self, guest: GuestCell) -> Mask:
        """Return which host cells the guest cell fits."""
        fits = np.ones(len(self.node_of), np.bool_)
        for requirement in requirements(self.resources, guest, self.cpu_ratio, self.ram_ratio):
            fits &= requirement.is_met()
        return fits

    def copies(self, guest: GuestCell) -> Column:
        """Return how many copies of the guest cell each host cell has the resources for."""
        copies = np.where(self.fit(guest), np.inf, 0.0)
        for requirement in requirements(self.resources, guest, self.cpu_ratio, self.ram_ratio):
            if requirement.is_consumed and requirement.amount:
                times = sum(
                    np.floor(np.maximum(free, 0) / requirement.amount)
                    for free in requirement.available
                )
                np.minimum(copies, times, out=copies)
        return copies

    def occupy(self, positions: Rows, guest: GuestCell) -> None:
        """Charge one copy of the guest cell to the host cell at each of these positions."""
        after = occupied(self.resources.take(positions), guest)
        for column, values in zip(self.resources.figures(), after.figures(), strict=True):
            column[positions] = values

    def sum_by_node(self, figures: Figures) -> Column:
        return np.bincount(self.node_of, figures, len(self.counts)).astype(np.float64, copy=False)


class NumaColumns(View[HostState]):
    """A view of the fleet that holds the resources of every NUMA cell.

    Each node has a span of consecutive positions in the table of cells. A matrix of nodes by cells
    would be simpler, but one node with many cells would widen it for all the others.
    """

    on = Change.HARDWARE

    def __init__(self) -> None:
        self._spans: dict[int, range] = {}
        self._positions_in_use = 0
        # A node's columns are the start of its span, its number of cells, whether it has SMT, and
        # whether it ties any network to a cell.
        self._by_node = Table(4, np.intp)
        self._by_cell = Table(_CELL_WIDTH)
        self._free_pages: dict[int, Table] = {}

    def select(self, rows: Rows) -> NumaCells:
        """Return a copy of these nodes' cells, which the caller may change."""
        starts, counts, threads, networks = self._by_node.data[:, rows]
        node_of = np.repeat(np.arange(len(rows)), counts)
        first = np.cumsum(counts) - counts
        positions = np.arange(len(node_of)) + (starts - first)[node_of]
        *figures, cpu_ratio, ram_ratio, devices = self._by_cell.data.take(positions, axis=1)
        pages = {size: table.data[0].take(positions) for size, table in self._free_pages.items()}
        resources = CellResources._make([*figures, pages])
        return NumaCells(
            resources,
            cpu_ratio,
            ram_ratio,
            devices,
            node_of,
            first,
            counts,
            threads > 0,
            networks > 0,
        )

    def cell_counts(self, rows: Rows) -> Rows:
        counts: Rows = self._by_node.data[1, rows]
        return counts

    def _update(self, items: Sequence[HostState], rows: Rows) -> None:
        self._by_node.reserve(len(items))
        for row in rows.tolist():
            self._write(items[row])

    def _write(self, node: HostState) -> None:
        # A node whose claims no longer fit its hardware is given no cells, so no guest fits it.
        cells = () if node.hardware_overbooked else node.hardware.cells
        span = self._span(node.row, len(cells))
        has_networks = any(cell.network_metadata for cell in cells)
        self._by_node.write(
            node.row, (span.start, len(cells), has_threads(node.hardware), has_networks)
        )
        ratios = node.cpu_allocation_ratio, node.ram_allocation_ratio
        devices = devices_by_cell(node.hardware.pools)
        for position, cell in zip(span, cells, strict=False):
            *figures, free_pages = resources_of(cell)
            self._by_cell.write(position, (*figures, *ratios, devices[cell.id]))
            for size in free_pages.keys() - self._free_pages.keys():
                self._free_pages[size] = Table(1)
                self._free_pages[size].reserve(self._positions_in_use)
            for size, table in self._free_pages.items():
                table.data[0, position] = free_pages.get(size, 0)

    def _span(self, row: int, count: int) -> range:
        """Return the node's positions. A node that outgrows its span gets a new one at the end."""
        span = self._spans.get(row, range(0))
        if len(span) < count:
            span = self._spans[row] = range(self._positions_in_use, self._positions_in_use + count)
            self._positions_in_use = span.stop
            for table in (self._by_cell, *self._free_pages.values()):
                table.reserve(span.stop)
        return span
