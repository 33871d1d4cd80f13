"""How many guests with a NUMA topology each node can take.

The columns settle most shapes of guest. What they leave open is fitted host by host, but once
for all hosts that are alike in what matters. Answers are kept until a node's hardware changes.
"""

from collections import Counter
from collections.abc import Hashable
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from scheduler_worker.hardware.fit import choose_cells, count_guests
from scheduler_worker.hardware.pci import relevant_pools
from scheduler_worker.hardware.room import needs
from scheduler_worker.hosts.cells import CellColumns, Cells
from scheduler_worker.hosts.derived import Change, Memo
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.hosts.state import HostState
from scheduler_worker.hosts.table import Column, Mask, Rows
from scheduler_worker.model.hardware import (
    GuestCell,
    GuestTopology,
    HardwareDemand,
    PciPool,
    PciRequest,
)
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST

KEPT_SHAPES = 128
# Fitting this many nodes one by one is quicker than setting up the columns.
FEW_NODES = 3


class NumaFit:
    """The answers for one shape of guest."""

    def __init__(
        self,
        fleet: Fleet,
        columns: CellColumns,
        topology: GuestTopology,
        pci: tuple[PciRequest, ...],
    ) -> None:
        self._fleet = fleet
        self._columns = columns
        self._topology = topology
        self._pci = pci
        self._seen = -1
        # At least this many guests fit each node, and where `_is_final`, no more.
        self._guests: NDArray[np.int16] = np.zeros(0, np.int16)
        self._is_final: Mask = np.zeros(0, np.bool_)

    @classmethod
    def of(cls, fleet: Fleet, topology: GuestTopology, pci: tuple[PciRequest, ...]) -> "NumaFit":
        columns, shapes = fleet.memo(__name__, lambda: (CellColumns(fleet), Memo(KEPT_SHAPES)))
        return shapes.get((topology, pci), lambda: cls(fleet, columns, topology, pci))

    def mask(self) -> Mask:
        self._catch_up()
        return self._guests > 0

    def capacity(self, candidates: Mask, limit: int) -> Column:
        """For the candidates, the exact number of guests if it is below `limit`."""
        self._catch_up()
        limit = min(limit, MAX_INSTANCES_PER_REQUEST)
        count = cache(partial(count_guests, demand=HardwareDemand(self._topology, self._pci)))
        for row in np.flatnonzero(candidates & ~self._is_final & (self._guests < limit)).tolist():
            node = self._fleet.nodes[row]
            self._guests[row] = guests = count(node.hardware, rules=node.fit_rules, limit=limit)
            self._is_final[row] = guests < limit
        return self._guests.astype(np.float64)

    def _catch_up(self) -> None:
        fleet = self._fleet
        if self._seen == fleet.changes.latest[Change.HARDWARE]:
            return
        if len(self._guests) != len(fleet):
            self._guests = np.resize(self._guests, len(fleet))
            self._is_final = np.resize(self._is_final, len(fleet))
        rows = fleet.changes.rows_since(self._seen, Change.HARDWARE, len(fleet))
        if len(rows) > FEW_NODES:
            self._judge_on_columns(rows)
        else:
            for row in rows.tolist():
                self._guests[row] = fits = self._fits(fleet.nodes[row])
                self._is_final[row] = not fits
        self._seen = fleet.changes.latest[Change.HARDWARE]

    def _fits(self, node: HostState) -> bool:
        if node.hardware_overbooked:
            return False
        return choose_cells(node.hardware, self._topology, self._pci, node.fit_rules) is not None

    def _judge_on_columns(self, rows: Rows) -> None:
        topology, cells = self._topology, self._columns.select(rows)
        kinds = Counter(topology.cells)
        copies = np.array([_copies(cells, kind) for kind in kinds])
        pairs = copies > 0

        # Hall's condition for a matching. With up to two kinds of guest cell, this is all of it.
        fits = cells.sum_by_node(pairs.any(axis=0)) >= len(topology.cells)
        for fitting, number in zip(pairs, kinds.values(), strict=True):
            fits &= cells.sum_by_node(fitting) >= number
        if topology.needs_threads:
            fits &= cells.has_threads
        is_open = (cells.has_networks & bool(topology.networks)) | bool(self._pci or len(kinds) > 2)
        if (doubtful := np.flatnonzero(fits & is_open)).size:
            fits[doubtful] = self._settle(rows, cells, pairs, doubtful)

        guests, is_exact = _count_on_columns(topology, cells, copies[0])
        is_exact &= fits & ~is_open
        self._guests[rows] = np.where(is_exact, guests.clip(0, MAX_INSTANCES_PER_REQUEST), fits)
        self._is_final[rows] = is_exact | ~fits

    def _settle(self, rows: Rows, cells: Cells, pairs: Mask, which: Rows) -> list[bool]:
        """Searches one node of each sort: the same cells fit, and they are wired alike."""
        wirings = self._fleet.categories("wiring", _wiring, Change.HARDWARE)
        sorts: dict[Hashable, int] = {}

        @cache
        def sort_of(code: int) -> int:
            layout, pools = wirings.values[code]
            return sorts.setdefault((layout, relevant_pools(pools, self._pci)), len(sorts))

        pattern = pairs.T.tobytes()
        starts = cells.first[which] * len(pairs)
        ends = starts + cells.counts[which] * len(pairs)
        table = np.column_stack([rows[which], wirings.codes[rows[which]], starts, ends])
        known: dict[tuple[int, bytes], bool] = {}
        verdicts = []
        for row, code, start, end in table.tolist():
            key = sort_of(code), pattern[start:end]
            if key not in known:
                known[key] = self._fits(self._fleet.nodes[row])
            verdicts.append(known[key])
        return verdicts


def _wiring(node: HostState) -> tuple[Hashable, tuple[PciPool, ...]]:
    layout = tuple((cell.id, cell.socket, cell.network_metadata) for cell in node.hardware.cells)
    return layout, node.hardware.pools


def _copies(cells: Cells, guest: GuestCell) -> Column:
    """How many times each host cell has what the guest cell needs."""
    copies = np.full(len(cells.owner), np.inf)
    for need in needs(cells.room, guest, cells.cpu_ratio, cells.ram_ratio):
        if need.uses_up and need.amount:
            times = sum(np.floor(np.maximum(stock, 0) / need.amount) for stock in need.stocks)
            np.minimum(copies, times, out=copies)
        else:
            copies[np.broadcast_to(np.logical_not(need.is_met()), copies.shape)] = 0
    return copies


def _count_on_columns(topology: GuestTopology, cells: Cells, copies: Column) -> tuple[Column, Mask]:
    """Guests per node, and where that holds whichever cells and threads each guest is given."""
    first, size = topology.cells[0], len(topology.cells)
    # These guests leave threads behind that the next one cannot use.
    splits_cores = first.thread_policy == "require" or (
        first.thread_policy == "isolate" and first.emulator_cpus > 0
    )
    is_even = not splits_cores and len(set(topology.cells)) == 1
    if size == 1:
        return cells.sum_by_node(copies), np.full(len(cells.counts), is_even)
    fewest = np.full(len(cells.counts), np.inf)
    np.minimum.at(fewest, cells.owner, copies)
    return fewest, (cells.counts == size) & is_even
