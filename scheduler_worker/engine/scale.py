"""One weigher's part in the scores: its values scaled to 0..1, times its multiplier."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from scheduler_worker.engine.guard import checked_column
from scheduler_worker.plugin import Column, Mask, Search, Weigher

# With one node in so many as a candidate, the fleet's own extreme is not worth looking for.
_FEW_CANDIDATES_IN = 16
_NO_COLUMN: Column = np.zeros(0)


class _End(NamedTuple):
    """The lowest or highest value among the candidates."""

    value: float
    # A candidate that has it.
    row: int
    # No node lies beyond it, so it holds whoever else becomes a candidate.
    is_fleet_wide: bool


class Scale:
    """Works on whole columns, which is cheaper than picking the candidates out of them.

    Only the ends of the scale depend on who the candidates are. A read-only array is one of the
    fleet's, which changes only with its nodes; a plug-in may rewrite any other.
    """

    def __init__(self, weigher: Weigher) -> None:
        self.weigher = weigher
        # From the lowest value to the highest. 0 if it tells no candidate from another.
        self.span = self._low = 0.0
        self._column = _NO_COLUMN
        self._multipliers: Column | float = 0.0
        self._bounds = weigher.minval, weigher.maxval

    def shares(self) -> Column:
        """What each candidate gains. Call it only if `span` is not 0."""
        values, (minval, maxval) = self._column, self._bounds
        if minval is not None:
            values = np.maximum(values, minval)
        if maxval is not None:
            values = np.minimum(values, maxval)
        return (values - self._low if self._low else values) * (self._multipliers / self.span)

    def share(self, row: int) -> float:
        """One entry of `shares`. Plain floats give the same bits, and far sooner."""
        value, multiplier = self._column.item(row), self._multipliers
        minval, maxval = self._bounds
        if minval is not None and value < minval:
            value = minval
        if maxval is not None and value > maxval:
            value = maxval
        if isinstance(multiplier, np.ndarray):
            multiplier = multiplier.item(row)
        return float((value - self._low) * (multiplier / self.span))

    def follow(self, search: Search, changed: Sequence[int] | None, may_widen: bool) -> bool:
        """Catch up with the changed rows. Says whether the shares of others may have moved.

        `may_widen` says that there are new candidates.
        """
        weigher, before = self.weigher, (self._low, self.span)
        multipliers = weigher.multipliers(search)
        if isinstance(multipliers, np.ndarray):
            are_same = _are_same(multipliers, self._multipliers)
        elif multipliers:
            are_same = (
                not isinstance(self._multipliers, np.ndarray) and multipliers == self._multipliers
            )
        else:
            self._column, self.span = _NO_COLUMN, 0.0
            return bool(before[1])
        column, bounds = weigher.weigh(search), (weigher.minval, weigher.maxval)
        if (
            changed is not None
            and column is self._column
            and are_same
            and bounds == self._bounds
            and not column.flags.writeable
        ):
            if self._ends_hold(search.candidates, changed, may_widen):
                return False
            self._find_ends(search.candidates)
            return before != (self._low, self.span)
        self._column = checked_column(column, search)
        self._multipliers, self._bounds = multipliers, bounds
        self._find_ends(search.candidates)
        return bool(before[1] or self.span)

    def _ends_hold(self, candidates: Mask, changed: Sequence[int], may_widen: bool) -> bool:
        value_at = self._column.item
        for value, row, is_fleet_wide in self._ends:
            if value_at(row) != value or not candidates[row] or (may_widen and not is_fleet_wide):
                return False
        for row in changed:  # noqa: SIM110, as a generator would take longer than all the rest
            if not self._lowest <= value_at(row) <= self._highest:
                return False
        return True

    def _find_ends(self, candidates: Mask) -> None:
        minval, maxval = self._bounds
        self._ends = [_find_end(self._column, candidates, np.maximum.reduce)]
        if minval is None:
            self._ends.append(_find_end(self._column, candidates, np.minimum.reduce))
        self._highest = self._ends[0].value
        self._lowest = self._ends[-1].value if minval is None else -math.inf
        self._low = self._lowest if minval is None else minval
        self.span = max((self._highest if maxval is None else maxval) - self._low, 0)


def _are_same(new: Column, old: Column | float) -> bool:
    return not new.flags.writeable if new is old else np.array_equal(new, old)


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
