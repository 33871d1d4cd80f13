"""One weigher's part in the scores: its values scaled to 0..1, times its multiplier."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from scheduler_worker.engine.shapes import checked_column
from scheduler_worker.plugin import Column, Mask, Search, Weigher

# With one node in so many as a candidate, the fleet's own extreme is not worth looking for.
_FEW_CANDIDATES_IN = 16


class _End(NamedTuple):
    """The lowest or highest value among the candidates."""

    value: float
    # A candidate that has it.
    row: int
    # No node lies beyond it, so it holds whoever else becomes a candidate.
    is_fleet_wide: bool


class Scale:
    """Works on whole columns, which is cheaper than picking the candidates out of them.

    Only the ends of the scale depend on who the candidates are.
    """

    def __init__(self, weigher: Weigher, search: Search, multipliers: Column | float) -> None:
        self.weigher = weigher
        self.multipliers = multipliers
        self._start_from(weigher.weigh(search), search)

    def shares(self, out: Column) -> Column:
        """What each candidate gains. Call it only if `span` is not 0."""
        values, minval, maxval = self._column, self._minval, self._maxval
        if minval is not None:
            values = np.maximum(values, minval, out=out)
        if maxval is not None:
            values = np.minimum(values, maxval, out=out)
        if self._low:
            values = np.subtract(values, self._low, out=out)
        return np.multiply(values, self.multipliers / self.span, out=out)

    def share_of(self, row: int) -> float:
        """The same arithmetic as `shares`, to the last bit, for one node."""
        value, multiplier = self._column.item(row), self.multipliers
        if self._minval is not None and value < self._minval:
            value = self._minval
        if self._maxval is not None and value > self._maxval:
            value = self._maxval
        if isinstance(multiplier, np.ndarray):
            multiplier = multiplier.item(row)
        return (value - self._low) * (multiplier / self.span)

    def follow(self, search: Search, changed: Sequence[int], has_new_candidates: bool) -> bool:
        """Catch up with the changed rows. Says whether the shares of others may have moved."""
        weigher, candidates = self.weigher, search.candidates
        column = weigher.weigh(search)
        if (
            column is not self._column
            or self._is_writeable
            or weigher.minval != self._minval
            or weigher.maxval != self._maxval
        ):
            self._start_from(column, search)
            return True
        if not self._ends_hold(candidates, changed, has_new_candidates):
            before = self._low, self.span
            self._find_ends(candidates)
            return before != (self._low, self.span)
        return False

    def _start_from(self, column: Column, search: Search) -> None:
        self._column = checked_column(column, search)
        # A read-only array is one of the fleet's, which changes only with its nodes.
        self._is_writeable = self._column.flags.writeable
        self._minval, self._maxval = self.weigher.minval, self.weigher.maxval
        self._find_ends(search.candidates)

    def _ends_hold(self, candidates: Mask, changed: Sequence[int], may_widen: bool) -> bool:
        value_at = self._column.item
        for value, row, is_fleet_wide in self._ends:
            if value_at(row) != value or not candidates[row] or (may_widen and not is_fleet_wide):
                return False
        lowest, highest = self._lowest, self._highest
        return all(lowest <= value_at(row) <= highest for row in changed)

    def _find_ends(self, candidates: Mask) -> None:
        minval, maxval = self._minval, self._maxval
        self._ends = [_find_end(self._column, candidates, np.maximum.reduce)]
        if minval is None:
            self._ends.append(_find_end(self._column, candidates, np.minimum.reduce))
        self._highest = self._ends[0].value
        self._lowest = self._ends[-1].value if minval is None else -math.inf
        self._low: float = self._lowest if minval is None else minval
        self.span: float = max((self._highest if maxval is None else maxval) - self._low, 0)


def _find_end(column: Column, candidates: Mask, extreme_of: Callable[[Column], float]) -> _End:
    row = -1
    if np.count_nonzero(candidates) * _FEW_CANDIDATES_IN > len(column):
        # Not argmax, which copies a read-only array, and whose first row may be no candidate.
        value = float(extreme_of(column))
        row = _last_row((column == value) & candidates)
    is_fleet_wide = row >= 0
    if not is_fleet_wide:
        rows = candidates.nonzero()[0]
        values = column.take(rows)
        value = float(extreme_of(values))
        row = rows.item(_last_row(values == value))
    if not math.isfinite(value):
        raise ValueError("a weight is not a finite number")
    return _End(value, row, is_fleet_wide)


def _last_row(mask: Mask) -> int:
    """Or -1. Ties go to the first names, so the last of equal nodes stays as it is for longest."""
    return mask.tobytes().rfind(1)
