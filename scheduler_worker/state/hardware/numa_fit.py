"""Counts how many guests with a given NUMA topology each node can take.

There are three ways to count, and all give the same answer:

- Arithmetic on the columns of cells is enough for most topologies.
- `RoundFitter` simulates the rest, such as guests with PCI devices, on many nodes at once.
- If only a few nodes need an answer, each is fitted by itself with the functions of fit.py.

A node's answer is cached until its hardware changes.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from scheduler_worker.model.hardware import GuestTopology, HardwareDemand, PciRequest
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST
from scheduler_worker.state.columns.changes import View
from scheduler_worker.state.columns.memo import Memo
from scheduler_worker.state.columns.table import Column, Mask, Rows
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.hardware.fit import choose_cells, count_guests
from scheduler_worker.state.hardware.numa_columns import NumaCells, NumaColumns
from scheduler_worker.state.hardware.numa_rounds import RoundFitter

KEPT_SHAPES = 128
# Up to this many nodes, fitting them one by one is quicker than setting up the columns.
FEW_NODES = 3


class NumaFit(View[HostState]):
    """A view of the fleet that counts guests with one topology and one list of PCI requests.

    A refresh need only find out whether one guest fits. `capacity` counts further on demand.
    """

    on = Change.HARDWARE

    def __init__(self, fleet: Fleet, topology: GuestTopology, pci: tuple[PciRequest, ...]) -> None:
        self._fleet = fleet
        self._topology = topology
        self._pci = pci
        # `_guests` is a lower bound on each node's count, and is exact where `_is_final` is set.
        self._guests: NDArray[np.int16] = np.zeros(0, np.int16)
        self._is_final: Mask = np.zeros(0, np.bool_)

    @classmethod
    def of(cls, fleet: Fleet, topology: GuestTopology, pci: tuple[PciRequest, ...]) -> "NumaFit":
        """Return the fleet's cached view for such guests, brought up to date."""
        shapes = fleet.memo.fetch(cls, lambda: Memo(KEPT_SHAPES))
        fit = shapes.fetch((topology, pci), lambda: cls(fleet, topology, pci))
        fit.refresh(fleet.nodes, fleet.changes)
        return fit

    def mask(self) -> Mask:
        return self._guests > 0

    def capacity(self, candidates: Mask) -> Column:
        """Return how many guests each candidate can take, up to the most in one request."""
        limit = MAX_INSTANCES_PER_REQUEST
        rows = np.flatnonzero(candidates & ~self._is_final & (self._guests < limit))
        self._try_guests(rows, limit)
        return self._guests.astype(np.float64)

    @property
    def _columns(self) -> NumaColumns:
        return self._fleet.view(NumaColumns, NumaColumns)

    def _update(self, items: Sequence[HostState], rows: Rows) -> None:
        if len(self._guests) != len(items):
            self._guests = np.resize(self._guests, len(items))
            self._is_final = np.resize(self._is_final, len(items))
        if len(rows) > FEW_NODES:
            self._judge_on_columns(rows)
        else:
            self._try_guests(rows, limit=1)

    def _judge_on_columns(self, rows: Rows) -> None:
        """Answer by arithmetic where that is exact, and try one guest on the other nodes."""
        topology, cells = self._topology, self._columns.select(rows)
        fits = _can_match(topology, cells)
        is_simple = not self._pci and len(set(topology.cells)) <= 2
        is_decided = is_simple & ~(cells.has_networks & bool(topology.networks))
        guests, is_exact = _count_by_division(topology, cells)
        is_exact &= fits & is_decided
        self._guests[rows] = np.where(is_exact, guests.clip(0, MAX_INSTANCES_PER_REQUEST), fits)
        self._is_final[rows] = is_exact | ~fits
        self._try_guests(rows[fits & ~is_decided], limit=1)

    def _try_guests(self, rows: Rows, limit: int) -> None:
        """Add guests to a copy of each node, until one does not fit or `limit` is reached."""
        fleet = self._fleet
        if len(rows) <= FEW_NODES:
            self._guests[rows] = [self._count(fleet.nodes[row], limit) for row in rows.tolist()]
        else:
            widths = self._columns.cell_counts(rows)
            for width in np.unique(widths):
                alike = rows[widths == width]
                fitter = RoundFitter(
                    fleet, alike, self._columns.select(alike), self._topology, self._pci
                )
                self._guests[alike] = fitter.count(limit)
        self._is_final[rows] = self._guests[rows] < limit

    def _count(self, node: HostState, limit: int) -> int:
        if node.hardware_overbooked:
            return 0
        # In the usual case of one guest, there is no need to work out what it would leave.
        if limit == 1:
            cells = choose_cells(node.hardware, self._topology, self._pci, node.fit_rules)
            return int(cells is not None)
        demand = HardwareDemand(self._topology, self._pci)
        return count_guests(node.hardware, demand, node.fit_rules, limit)


def _can_match(topology: GuestTopology, cells: NumaCells) -> Mask:
    """Return the nodes on which each guest cell might get a host cell of its own.

    This tests Hall's marriage condition for each kind of guest cell, and for all the kinds
    together. With one or two kinds the test is exact. With more, it can only rule nodes out.
    """
    kinds = Counter(topology.cells)
    fitting = [cells.fit(kind) for kind in kinds]
    fits = cells.sum_by_node(np.any(fitting, axis=0)) >= len(topology.cells)
    for each, number in zip(fitting, kinds.values(), strict=True):
        fits &= cells.sum_by_node(each) >= number
    return fits & cells.has_threads if topology.needs_threads else fits


def _count_by_division(topology: GuestTopology, cells: NumaCells) -> tuple[Column, Mask]:
    """Return a count of guests for each node, and a mask of the nodes on which it is exact.

    The count is exact if the choice of cells and threads cannot matter. The guest's cells must be
    alike and have the `prefer` thread policy, and it must use one host cell or all of them.
    """
    first, size = topology.cells[0], len(topology.cells)
    is_uniform = first.thread_policy == "prefer" and len(set(topology.cells)) == 1
    copies = cells.copies(first)
    if size == 1:
        return cells.sum_by_node(copies), np.full(len(cells.counts), is_uniform)
    fewest = np.full(len(cells.counts), np.inf)
    np.minimum.at(fewest, cells.node_of, copies)
    return fewest, (cells.counts == size) & is_uniform
