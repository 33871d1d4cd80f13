"""The NUMA cells of the whole fleet, as columns with one entry per cell."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scheduler_worker.model.hardware import GuestCell
from scheduler_worker.state.columns.changes import View
from scheduler_worker.state.columns.table import Column, Mask, Rows, Table
from scheduler_worker.state.fleet.fleet import Change
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.hardware.fit import has_threads
from scheduler_worker.state.hardware.pci import devices_by_cell
from scheduler_worker.state.hardware.room import Figures, Room, needs, occupied, room_of

# Each figure of a room but its pages, then the node's CPU and RAM ratios and the cell's devices.
_CELL_WIDTH = len(Room._fields) - 1 + 3


class NumaCells(NamedTuple):
    """The cells of some nodes, one node after the other."""

    # For each cell:
    room: Room
    cpu_ratio: Column
    ram_ratio: Column
    devices: Column
    owner: Rows
    # For each node:
    first: Rows
    counts: Rows
    has_threads: Mask
    has_networks: Mask

    def fit(self, guest: GuestCell) -> Mask:
        """Which cells have room for the guest cell."""
        fits = np.ones(len(self.owner), np.bool_)
        for need in needs(self.room, guest, self.cpu_ratio, self.ram_ratio):
            fits &= need.is_met()
        return fits

    def copies(self, guest: GuestCell) -> Column:
        """How many times over each cell has what the guest cell uses up."""
        copies = np.where(self.fit(guest), np.inf, 0.0)
        for need in needs(self.room, guest, self.cpu_ratio, self.ram_ratio):
            if need.uses_up and need.amount:
                times = sum(np.floor(np.maximum(stock, 0) / need.amount) for stock in need.stocks)
                np.minimum(copies, times, out=copies)
        return copies

    def occupy(self, slots: Rows, guest: GuestCell) -> None:
        """Put one such guest cell into each of these."""
        after = occupied(self.room.take(slots), guest)
        for column, values in zip(self.room.figures(), after.figures(), strict=True):
            column[slots] = values

    def sum_by_node(self, figures: Figures) -> Column:
        return np.bincount(self.owner, figures, len(self.counts)).astype(np.float64, copy=False)


class NumaColumns(View[HostState]):
    """Each node has a span of slots for its cells, so one large node does not widen the rest."""

    on = Change.HARDWARE

    def __init__(self) -> None:
        self._spans: dict[int, range] = {}
        self._slots_in_use = 0
        self._by_node = Table(4, np.intp)
        self._by_cell = Table(_CELL_WIDTH)
        self._free_pages: dict[int, Table] = {}

    def select(self, rows: Rows) -> NumaCells:
        """A copy of these nodes' cells."""
        starts, counts, threads, networks = self._by_node.data[:, rows]
        owner = np.repeat(np.arange(len(rows)), counts)
        first = np.cumsum(counts) - counts
        slots = np.arange(len(owner)) + (starts - first)[owner]
        *figures, cpu_ratio, ram_ratio, devices = self._by_cell.data.take(slots, axis=1)
        pages = {size: table.data[0].take(slots) for size, table in self._free_pages.items()}
        room = Room._make([*figures, pages])
        return NumaCells(
            room, cpu_ratio, ram_ratio, devices, owner, first, counts, threads > 0, networks > 0
        )

    def cell_counts(self, rows: Rows) -> Rows:
        counts: Rows = self._by_node.data[1, rows]
        return counts

    def _update(self, items: Sequence[HostState], rows: Rows) -> None:
        self._by_node.reserve(len(items))
        for row in rows.tolist():
            self._write(items[row])

    def _write(self, node: HostState) -> None:
        # To the filter, a node whose claims no longer fit is one without cells.
        cells = () if node.hardware_overbooked else node.hardware.cells
        span = self._span(node.row, len(cells))
        has_networks = any(cell.network_metadata for cell in cells)
        self._by_node.write(
            node.row, (span.start, len(cells), has_threads(node.hardware), has_networks)
        )
        ratios = node.cpu_allocation_ratio, node.ram_allocation_ratio
        devices = devices_by_cell(node.hardware.pools)
        for slot, cell in zip(span, cells, strict=False):
            *figures, free_pages = room_of(cell)
            self._by_cell.write(slot, (*figures, *ratios, devices[cell.id]))
            for size in free_pages.keys() - self._free_pages.keys():
                self._free_pages[size] = Table(1)
                self._free_pages[size].reserve(self._slots_in_use)
            for size, table in self._free_pages.items():
                table.data[0, slot] = free_pages.get(size, 0)

    def _span(self, row: int, count: int) -> range:
        span = self._spans.get(row, range(0))
        if len(span) < count:
            span = self._spans[row] = range(self._slots_in_use, self._slots_in_use + count)
            self._slots_in_use = span.stop
            for table in (self._by_cell, *self._free_pages.values()):
                table.reserve(span.stop)
        return span
