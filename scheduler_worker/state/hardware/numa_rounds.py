"""Counts the guests that fit many nodes at once, by adding one guest to each node in a round.

The result is what repeated calls of `fit.consume` would give, with the same choice of cells at
every step. It is faster because the arithmetic runs on columns, and because the search for cells
runs only once for all the nodes that give it the same inputs.

One of those inputs is the node's layout: its hardware reduced to sockets, networks and free PCI
devices. Many nodes have the same layout, however different their CPU and memory usage is.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from scheduler_worker.model.hardware import (
    GuestCell,
    GuestTopology,
    HostHardware,
    NumaCell,
    PciRequest,
)
from scheduler_worker.state.columns.table import Rows
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.hardware.cores import Threads, pinnable_cpus, take_threads, threads_of
from scheduler_worker.state.hardware.fit import assign_cells, cell_sort_key
from scheduler_worker.state.hardware.numa_columns import NumaCells
from scheduler_worker.state.hardware.pci import devices_by_cell, relevant_pools, take_devices

Matrix = NDArray[np.int64]

_NO_FIT = -1


class RoundFitter:
    """Fills a copy of some nodes with guests, and changes `cells` as it does so.

    All the nodes must have the same number of cells, and at least as many as the guest has.
    """

    def __init__(
        self,
        fleet: Fleet,
        rows: Rows,
        cells: NumaCells,
        topology: GuestTopology,
        pci: tuple[PciRequest, ...],
    ) -> None:
        self._fleet = fleet
        self._rows = rows
        self._cells = cells
        self._topology = topology
        self._pci = pci
        self._width = int(cells.counts[0])
        # A layout's number is its index in this list.
        self._layouts: list[HostHardware] = []
        self._layout_number = cache(self._add_layout)
        self._threads: dict[int, Threads] = {}

    def count(self, limit: int) -> Matrix:
        """Return how many guests each node can take, up to `limit`."""
        cells, size = self._cells, len(self._topology.cells)
        guests = np.zeros(len(self._rows), np.int64)
        layouts = self._initial_layouts(limit)
        search = _once_per_distinct_row(self._search)
        nodes = np.arange(len(self._rows))
        for rounds_left in reversed(range(limit)):
            order = self._order(nodes)
            positions = cells.first[nodes, None] + order
            fitting = {kind: cells.fit(kind)[positions] for kind in set(self._topology.cells)}
            # Only devices and networks depend on which cell is which. Without them, every node is
            # given the same order, so that more nodes share one search.
            has_network_affinity = cells.has_networks[nodes, None] & bool(self._topology.networks)
            order = np.where(has_network_affinity | bool(self._pci), order, np.arange(self._width))
            found = search(
                np.column_stack([layouts, order, *(fitting[each] for each in self._topology.cells)])
            )
            fits = found[:, 0] != _NO_FIT
            nodes, positions, found = nodes[fits], positions[fits], found[fits]
            guests[nodes] += 1
            if not (nodes.size and rounds_left):
                break
            layouts = found[:, 0]
            cells.devices[positions] -= found[:, 1 + size :]
            chosen = np.take_along_axis(positions, found[:, 1 : 1 + size], axis=1)
            for guest, taken in zip(self._topology.cells, chosen.T, strict=True):
                self._occupy(taken, guest)
        return guests

    def _initial_layouts(self, limit: int) -> Matrix:
        """Return each node's layout number, ignoring devices that `limit` guests cannot use."""
        known = self._fleet.categories(_layout, _layout, Change.HARDWARE)

        def number(code: int) -> int:
            layout = known.values[code]
            pools = relevant_pools(layout.pools, self._pci, limit)
            return self._layout_number(HostHardware(layout.cells, pools))

        return np.array(list(map(cache(number), known.codes[self._rows].tolist())), np.int64)

    def _add_layout(self, layout: HostHardware) -> int:
        self._layouts.append(layout)
        return len(self._layouts) - 1

    def _order(self, nodes: Rows) -> Rows:
        """Return, for each node, the offsets of its cells in the order in which Nova tries them."""
        cells, offsets = self._cells, np.arange(self._width)
        if self._width == len(self._topology.cells):
            return np.tile(offsets, (len(nodes), 1))
        pack = self._fleet.settings.pack_numa_cells
        keys = cell_sort_key(cells.resources, cells.devices, self._topology, bool(self._pci), pack)
        positions = cells.first[nodes, None] + offsets
        order: Rows = np.lexsort([key[positions] for key in reversed(keys)])
        return order

    def _search(self, inputs: list[int]) -> list[int]:
        """Choose the cells for one guest on one node.

        The inputs and the result are flat lists of integers, so that each is one row of a matrix.
        The inputs are the layout's number, the order of the host cells, and for each guest cell a
        flag for each host cell that says whether it fits.

        The result is the number of the layout that is left, the host cell chosen for each guest
        cell, and the devices taken from each host cell. Flags, choices and devices all go by the
        given order. If the guest does not fit, every entry is `_NO_FIT`.
        """
        host, width = self._layouts[inputs[0]], self._width
        order, *fitting = (inputs[at : at + width] for at in range(1, len(inputs), width))
        ids = [host.cells[offset].id for offset in order]
        options = [[id for id, fits in zip(ids, row, strict=True) if fits] for row in fitting]
        chosen = assign_cells(host, options, self._topology.networks, self._pci)
        if chosen is None:
            return [_NO_FIT] * (1 + len(options) + width)
        pools = take_devices(host, self._pci, chosen) or ()
        before, after = devices_by_cell(host.pools), devices_by_cell(pools)
        return [
            self._layout_number(HostHardware(host.cells, pools)),
            *map(ids.index, chosen),
            *(before[id] - after[id] for id in ids),
        ]

    def _occupy(self, positions: Rows, guest: GuestCell) -> None:
        """Charge the guest cell to these host cells, core by core if a thread policy needs it."""
        resources = self._cells.resources
        self._cells.occupy(positions, guest)
        has_thread_policy = any(each.thread_policy != "prefer" for each in self._topology.cells)
        if has_thread_policy and guest.cpu_policy != "shared":
            left = [pinnable_cpus(self._pin(position, guest)) for position in positions.tolist()]
            columns = (
                resources.free_cpus,
                resources.sibling_cpus,
                resources.whole_cores,
                resources.cores_with_free_thread,
            )
            for column, values in zip(columns, zip(*left, strict=True), strict=True):
                column[positions] = values

    def _pin(self, position: int, guest: GuestCell) -> Threads:
        threads = self._threads.get(position)
        if threads is None:
            node = self._fleet.nodes[self._rows[position // self._width]]
            threads = threads_of(node.hardware.cells[position % self._width])
        threads = self._threads[position] = take_threads(threads, guest)
        return threads


def _layout(node: HostState) -> HostHardware:
    cells = (
        NumaCell(cell.id, memory=0, socket=cell.socket, network_metadata=cell.network_metadata)
        for cell in node.hardware.cells
    )
    return HostHardware(tuple(cells), node.hardware.pools)


def _once_per_distinct_row(
    function: Callable[[list[int]], list[int]],
) -> Callable[[Matrix], Matrix]:
    """Make a function of one row into a function of a matrix, and cache its result by row."""

    @cache
    def on_bytes(row: bytes) -> bytes:
        return np.array(function(np.frombuffer(row, np.int64).tolist()), np.int64).tobytes()

    def on_matrix(matrix: Matrix) -> Matrix:
        rows = np.ascontiguousarray(matrix, np.int64).view(f"V{8 * matrix.shape[1]}")
        results = b"".join(map(on_bytes, rows.ravel().tolist()))
        return np.frombuffer(results, np.int64).reshape(len(matrix), -1)

    return on_matrix
