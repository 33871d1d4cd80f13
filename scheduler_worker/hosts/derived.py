"""Columns computed from the nodes on demand, and kept until those nodes change.

This is how what is not arithmetic stays off the request path: Python looks only at rows that
changed since the last look, and judges each distinct value once.
"""

import enum
import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from scheduler_worker.hosts.state import HostState
from scheduler_worker.hosts.table import Mask, Rows, Table

T = TypeVar("T")
V = TypeVar("V", bound=Hashable)

_FEW_CHANGES = 128


class Change(enum.IntEnum):
    """What changed about a node. Each kind implies the later ones."""

    FACTS = 0  # report.facts, unknown report keys, or aggregates
    HARDWARE = 1  # NUMA cells, PCI pools, or the rules for fitting them
    USAGE = 2  # anything


class ChangeLog:
    """When each row last changed, on a clock that ticks once per change."""

    def __init__(self) -> None:
        self.latest = [0] * len(Change)
        self._stamps = Table(len(Change), np.int64)
        self._last_rows: deque[int] = deque(maxlen=_FEW_CHANGES)

    def record(self, row: int, change: Change) -> None:
        tick = self.latest[-1] + 1
        self._last_rows.append(row)
        self._stamps.reserve(row + 1)
        for kind in range(change, len(self.latest)):
            self.latest[kind] = self._stamps.cells[kind, row] = tick

    def rows_since(self, tick: int, change: Change, size: int) -> Rows:
        return np.flatnonzero(self._stamps.cells[change, :size] > tick)

    def few_rows_since(self, tick: int) -> list[int] | None:
        """The row of each change since, with no look at the others. None if there were many."""
        count = self.latest[-1] - tick
        return list(islice(reversed(self._last_rows), count)) if count <= _FEW_CHANGES else None


class Memo:
    """A bounded cache that drops what was used least recently."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        try:
            self._entries.move_to_end(key)
            entry: T = self._entries[key]
            return entry
        except KeyError:
            pass
        entry = self._entries[key] = make()
        if len(self._entries) > self._size:
            self._entries.popitem(last=False)
        return entry


class DerivedColumn:
    """One value per node. With a `width`, that many columns."""

    def __init__(
        self, value_of: Callable[[HostState], Any], on: Change, dtype: Any, width: int | None
    ) -> None:
        self._value_of = value_of
        self._on = on
        self._is_flat = width is None
        self._table = Table(width or 1, dtype)
        self._seen = -1
        self.values: NDArray[Any] = self._view(0)

    def refresh(self, nodes: Sequence[HostState], log: ChangeLog) -> bool:
        """Catch up with the nodes. Says whether any of them had changed."""
        if self._seen == log.latest[self._on]:
            return False
        rows = log.rows_since(self._seen, self._on, len(nodes))
        self._table.reserve(len(nodes))
        if rows.size:
            fresh = [self._value_of(nodes[row]) for row in rows.tolist()]
            self._table.cells[:, rows] = np.array(fresh, self._table.cells.dtype).T
        self._seen = log.latest[self._on]
        if self.values.shape[-1] != len(nodes):  # a ranking follows only the same array
            self.values = self._view(len(nodes))
        return True

    def _view(self, size: int) -> NDArray[Any]:
        view = self._table.cells[0 if self._is_flat else slice(None), :size]
        view.flags.writeable = False
        return view


class Categories(Generic[V]):
    """The distinct values of one property of the nodes, and which of them each node has."""

    def __init__(self, value_of: Callable[[HostState], V], on: Change, verdicts: Memo) -> None:
        self._value_of = value_of
        self._on = on
        self._verdicts = verdicts
        # Rises when any node's value changes.
        self.version = 0
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.values: list[V] = []
        self.codes: Rows = np.zeros(0, np.intp)
        self._code_of: dict[V, int] = {}
        # Not a method: with no cycle to wait for, the columns are freed as soon as they are unused.
        encode = functools.partial(_encode, self._value_of, self._code_of, self.values)
        self._column = DerivedColumn(encode, self._on, np.intp, None)
        # Verdicts are kept by code, so they must not outlive this numbering.
        self._numbering = object()

    def refresh(self, nodes: Sequence[HostState], log: ChangeLog) -> None:
        if len(self.values) > 2 * len(nodes) + 64:
            self._start_afresh()  # most values are of no node any more
        if self._column.refresh(nodes, log) and not np.array_equal(self.codes, self._column.values):
            self.codes = self._column.values.copy()
            self.version += 1

    def among(self, wanted: Iterable[V]) -> Mask:
        """Which nodes have one of these values. Costs no more for having many distinct ones."""
        codes = [self._code_of[value] for value in wanted if value in self._code_of]
        if len(set(codes)) == len(self.values):
            return np.ones(len(self.codes), np.bool_)
        if len(codes) == 1:
            return np.equal(self.codes, codes[0])
        by_code = np.zeros(len(self.values), np.bool_)
        by_code[codes] = True
        return by_code[self.codes]

    def judge(
        self, question: Hashable, verdict_on: Callable[[V], Any], dtype: Any = np.bool_
    ) -> NDArray[Any]:
        """Each node's verdict, asked once per value.

        `question` must hold everything, other than the value, that the verdict depends on.
        """
        verdicts = self._verdicts.get((self._numbering, question), lambda: _Verdicts(dtype))
        if verdicts.version != self.version:
            unjudged = [verdict_on(value) for value in self.values[len(verdicts.by_code) :]]
            verdicts.by_code = np.append(verdicts.by_code, np.array(unjudged, dtype))
            verdicts.by_row = verdicts.by_code[self.codes]
            verdicts.by_row.flags.writeable = False
            verdicts.version = self.version
        return verdicts.by_row


def _encode(
    value_of: Callable[[HostState], V], code_of: dict[V, int], values: list[V], node: HostState
) -> int:
    value = value_of(node)
    code = code_of.setdefault(value, len(values))
    if code == len(values):
        values.append(value)
    return code


class _Verdicts:
    def __init__(self, dtype: Any) -> None:
        self.by_code: NDArray[Any] = np.zeros(0, dtype)
        self.by_row = self.by_code
        self.version = -1
