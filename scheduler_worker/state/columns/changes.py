"""A log of which rows changed when, and the base class of the views that follow it."""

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
    """A clock that ticks once for each change, and the tick at which each row last changed.

    Changes have levels, so that a view can ignore those that cannot affect it. A change at one
    level also counts as a change at every higher level. In the fleet, a new trait (level 0) makes
    every view look at the node again, but a new claim (the last level) leaves the view of traits
    alone.
    """

    def __init__(self, levels: int) -> None:
        # For each level, this holds the tick of the latest change to any row.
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
        """Return those of the first `size` rows that have changed at this level since `tick`."""
        return np.flatnonzero(self._stamps.data[level, :size] > tick)

    def few_rows_since(self, tick: int) -> list[int] | None:
        """Return the row of each change since `tick`, newest first, or None if there were many.

        Unlike `rows_since`, this does not scan every row. A row that changed twice is listed twice.
        """
        count = self.latest[-1] - tick
        return list(islice(reversed(self._last_rows), count)) if count <= _FEW_CHANGES else None


class View(abc.ABC, Generic[T]):
    """A materialised view: a result that is computed from the items and updated row by row."""

    # The view is refreshed after a change at this level or a lower one.
    on: int
    _refreshed_at = -1

    def refresh(self, items: Sequence[T], log: ChangeLog) -> None:
        if self._refreshed_at != log.latest[self.on]:
            self._update(items, log.rows_since(self._refreshed_at, self.on, len(items)))
            self._refreshed_at = log.latest[self.on]

    @abc.abstractmethod
    def _update(self, items: Sequence[T], rows: Rows) -> None:
        """Recompute the given rows. The list may also have grown or shrunk since the last call."""
