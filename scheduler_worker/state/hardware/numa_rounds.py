"""Fills copies of many nodes with guests at once, one guest to a node in each round.

This counts what `hardware.consume` would accept, choice for choice. The arithmetic runs on the
columns, and the search for cells runs once for all nodes that are in the same situation.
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
from scheduler_worker.state.hardware.fit import assign_cells, preference
from scheduler_worker.state.hardware.numa_columns import NumaCells
from scheduler_worker.state.hardware.pci import devices_by_cell, relevant_pools, take_devices

Matrix = NDArray[np.int64]

_NO_FIT = -1


class Rounds:
    """For nodes with equally many cells, and enough of them. Uses up `cells`."""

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
        # A wiring is a host reduced to its sockets, networks and devices. Nodes refer to one by
        # its place in this list.
        self._wirings: list[HostHardware] = []
        self._wiring_number = cache(self._add_wiring)
        self._threads: dict[int, Threads] = {}

    def count(self, limit: int) -> Matrix:
        """How many guests each node takes, up to `limit`."""
        cells, size = self._cells, len(self._topology.cells)
        guests = np.zeros(len(self._rows), np.int64)
        wirings = self._first_wirings(limit)
        search = _once_per_distinct_row(self._search)
        nodes = np.arange(len(self._rows))
        for rounds_left in reversed(range(limit)):
            order = self._order(nodes)
            slots = cells.first[nodes, None] + order
            fitting = {kind: cells.fit(kind)[slots] for kind in set(self._topology.cells)}
            # Which cell is which matters only to devices and networks.
            is_wired = cells.has_networks[nodes, None] & bool(self._topology.networks)
            order = np.where(is_wired | bool(self._pci), order, np.arange(self._width))
            found = search(
                np.column_stack([wirings, order, *(fitting[each] for each in self._topology.cells)])
            )
            fits = found[:, 0] != _NO_FIT
            nodes, slots, found = nodes[fits], slots[fits], found[fits]
            guests[nodes] += 1
            if not (nodes.size and rounds_left):
                break
            wirings = found[:, 0]
            cells.devices[slots] -= found[:, 1 + size :]
            seats = np.take_along_axis(slots, found[:, 1 : 1 + size], axis=1)
            for guest, taken in zip(self._topology.cells, seats.T, strict=True):
                self._occupy(taken, guest)
        return guests

    def _first_wirings(self, limit: int) -> Matrix:
        known = self._fleet.categories(_wiring, _wiring, Change.HARDWARE)

        def number(code: int) -> int:
            wiring = known.values[code]
            pools = relevant_pools(wiring.pools, self._pci, limit)
            return self._wiring_number(HostHardware(wiring.cells, pools))

        return np.array(list(map(cache(number), known.codes[self._rows].tolist())), np.int64)

    def _add_wiring(self, wiring: HostHardware) -> int:
        self._wirings.append(wiring)
        return len(self._wirings) - 1

    def _order(self, nodes: Rows) -> Rows:
        """For each node, the positions of its cells, the most preferred first."""
        cells, positions = self._cells, np.arange(self._width)
        if self._width == len(self._topology.cells):
            return np.tile(positions, (len(nodes), 1))
        pack = self._fleet.settings.pack_numa_cells
        keys = preference(cells.room, cells.devices, self._topology, bool(self._pci), pack)
        slots = cells.first[nodes, None] + positions
        order: Rows = np.lexsort([key[slots] for key in reversed(keys)])
        return order

    def _search(self, situation: list[int]) -> list[int]:
        """From a wiring, an order of its cells, and which of those fit each guest cell...

        ...to the next wiring, each guest cell's place in that order, and the devices taken from
        each cell in that order.
        """
        host, width = self._wirings[situation[0]], self._width
        order, *fitting = (situation[at : at + width] for at in range(1, len(situation), width))
        ids = [host.cells[position].id for position in order]
        options = [[id for id, fits in zip(ids, row, strict=True) if fits] for row in fitting]
        chosen = assign_cells(host, options, self._topology.networks, self._pci)
        if chosen is None:
            return [_NO_FIT] * (1 + len(options) + width)
        pools = take_devices(host, self._pci, chosen) or ()
        before, after = devices_by_cell(host.pools), devices_by_cell(pools)
        return [
            self._wiring_number(HostHardware(host.cells, pools)),
            *map(ids.index, chosen),
            *(before[id] - after[id] for id in ids),
        ]

    def _occupy(self, slots: Rows, guest: GuestCell) -> None:
        room = self._cells.room
        self._cells.occupy(slots, guest)
        minds_threads = any(each.thread_policy != "prefer" for each in self._topology.cells)
        if minds_threads and guest.cpu_policy != "shared":
            left = [pinnable_cpus(self._pin(slot, guest)) for slot in slots.tolist()]
            columns = room.free_cpus, room.sibling_cpus, room.whole_cores, room.open_cores
            for column, values in zip(columns, zip(*left, strict=True), strict=True):
                column[slots] = values

    def _pin(self, slot: int, guest: GuestCell) -> Threads:
        threads = self._threads.get(slot)
        if threads is None:
            node = self._fleet.nodes[self._rows[slot // self._width]]
            threads = threads_of(node.hardware.cells[slot % self._width])
        threads = self._threads[slot] = take_threads(threads, guest)
        return threads


def _wiring(node: HostState) -> HostHardware:
    cells = (
        NumaCell(cell.id, memory=0, socket=cell.socket, network_metadata=cell.network_metadata)
        for cell in node.hardware.cells
    )
    return HostHardware(tuple(cells), node.hardware.pools)


def _once_per_distinct_row(
    function: Callable[[list[int]], list[int]],
) -> Callable[[Matrix], Matrix]:
    @cache
    def on_bytes(row: bytes) -> bytes:
        return np.array(function(np.frombuffer(row, np.int64).tolist()), np.int64).tobytes()

    def on_matrix(matrix: Matrix) -> Matrix:
        rows = np.ascontiguousarray(matrix, np.int64).view(f"V{8 * matrix.shape[1]}")
        results = b"".join(map(on_bytes, rows.ravel().tolist()))
        return np.frombuffer(results, np.int64).reshape(len(matrix), -1)

    return on_matrix
