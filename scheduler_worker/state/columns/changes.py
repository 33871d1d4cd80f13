"""Which rows changed when, so that whatever is computed from them looks only at those."""

import abc
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from scheduler_worker.state.columns.table import Rows, Table

T = TypeVar("T")

_FEW_CHANGES = 128


class ChangeLog:
    """A clock that ticks once per change. A change of one level is also one of each later level."""

    def __init__(self, levels: int) -> None:
        self.latest = [0] * levels
        self._stamps = Table(levels, np.int64)
        self._last_rows: deque[int] = deque(maxlen=_FEW_CHANGES)

    def record(self, row: int, level: int) -> None:
        tick = self.latest[-1] + 1
        self._last_rows.append(row)
        self._stamps.reserve(row + 1)
        for each in range(level, len(self.latest)):
            self.latest[each] = self._stamps.data[each, row] = tick

    def rows_since(self, tick: int, level: int, size: int) -> Rows:
        return np.flatnonzero(self._stamps.data[level, :size] > tick)

    def few_rows_since(self, tick: int) -> list[int] | None:
        """The row of each change since, with no look at the others. None if there were many."""
        count = self.latest[-1] - tick
        return list(islice(reversed(self._last_rows), count)) if count <= _FEW_CHANGES else None


class View(abc.ABC, Generic[T]):
    """Something computed from a list of items, and kept: a materialised view."""

    # The level of change that it depends on.
    on: int
    _seen = -1

    def refresh(self, items: Sequence[T], log: ChangeLog) -> None:
        if self._seen != log.latest[self.on]:
            self._update(items, log.rows_since(self._seen, self.on, len(items)))
            self._seen = log.latest[self.on]

    @abc.abstractmethod
    def _update(self, items: Sequence[T], rows: Rows) -> None:
        """Take in the rows that changed. The list may have grown or shrunk, too."""
