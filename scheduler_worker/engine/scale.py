"""One weigher's part in the scores: its values scaled to 0..1, times its multiplier."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from scheduler_worker.engine.guard import checked_column
from scheduler_worker.plugin import Column, Mask, Search, Weigher

# If no more than one node in this many is a candidate, the whole fleet's extreme is unlikely to be
# a candidate's, and is not looked for.
_FEW_CANDIDATES_IN = 16
# This read-only column stands in for that of a weigher whose multiplier is 0.
_NO_COLUMN: Column = np.broadcast_to(0.0, 0)


class _End(NamedTuple):
    """The lowest or highest value among the candidates."""

    value: float
    # This is the row of a candidate that has the value.
    row: int
    # If no node of the whole fleet lies beyond the value, new candidates cannot move this end.
    is_fleet_wide: bool


class Scale:
    """Scales one weigher's values, and notices when the ends of the scale move.

    It works on whole columns, which is cheaper than picking the candidates out of them. Only the
    ends of the scale depend on who the candidates are. A read-only column belongs to the fleet and
    changes only where a node does, whereas a plug-in may rewrite any other.
    """

    def __init__(self, weigher: Weigher) -> None:
        self.weigher = weigher
        # The span is the distance between the ends of the scale. It is 0 if the weigher tells no
        # candidate from another.
        self.span = self._low = 0.0
        # If this is true, `read` need not be called again until a node's facts or hardware change.
        self.is_steady = False
        self._column = _NO_COLUMN
        self._multipliers: Column | float = 0.0
        self._bounds = weigher.minval, weigher.maxval

    def shares(self) -> Column:
        """Returns what the weigher adds to each candidate's score. `span` must not be 0."""
        values, (minval, maxval) = self._column, self._bounds
        if minval is not None:
            values = np.maximum(values, minval)
        if maxval is not None:
            values = np.minimum(values, maxval)
        # This is Nova's order of steps. Any other rounds differently, and so breaks its ties.
        shares = (values - self._low if self._low else values) / self.span
        shares *= self._multipliers
        return shares

    def share(self, row: int) -> float:
        """Returns one entry of `shares`.

        Plain floats give exactly the same result, and are faster.
        """
        value, multipliers = self._column.item(row), self._multipliers
        if not self._floor <= value <= self._ceiling:
            value = min(max(value, self._floor), self._ceiling)
        multiplier = multipliers.item(row) if isinstance(multipliers, np.ndarray) else multipliers
        return float((value - self._low) / self.span * multiplier)

    def read(self, search: Search) -> bool:
        """Asks the weigher for its values.

        Returns True if they are known to be the same as last time, except on the nodes that
        changed.
        """
        weigher, old = self.weigher, self._column
        multipliers = weigher.multipliers(search)
        is_on = isinstance(multipliers, np.ndarray) or multipliers
        column = weigher.weigh(search) if is_on else _NO_COLUMN
        bounds = weigher.minval, weigher.maxval
        is_same = column is old and _are_same(multipliers, self._multipliers)
        is_same = is_same and bounds == self._bounds and not old.flags.writeable
        if not is_same:
            self._column = checked_column(column, search) if is_on else column
            self._multipliers, self._bounds = multipliers, bounds
        self.is_steady = weigher.ignores_request and not self._column.flags.writeable
        return is_same

    def ends_hold(self, changed: Sequence[int], others: Mask | None, may_widen: bool) -> bool:
        """Whether the ends of the scale are still right, now that the `changed` rows have changed.

        `others` is the new mask of candidates, or None if they are the same as before. `may_widen`
        says that some of them were not candidates before.
        """
        if self._column is _NO_COLUMN:
            return True
        for row in changed:
            value = self._column.item(row)
            if not self._lowest <= value <= self._highest or self._end_at.get(row, value) != value:
                return False
        if others is not None:
            for _, row, is_fleet_wide in self._ends:
                if not others[row] or (may_widen and not is_fleet_wide):
                    return False
        return True

    def find_ends(self, candidates: Mask) -> bool:
        """Finds the ends of the scale among the candidates. Returns whether the scale has moved."""
        before, (minval, maxval) = (self._low, self.span), self._bounds
        if self._column is _NO_COLUMN:
            self.span = 0.0
            return bool(before[1])
        self._ends = [_find_end(self._column, candidates, np.maximum.reduce)]
        if minval is None:
            self._ends.append(_find_end(self._column, candidates, np.minimum.reduce))
        self._end_at = {end.row: end.value for end in self._ends}
        self._highest = self._ends[0].value
        self._lowest = self._ends[-1].value if minval is None else -math.inf
        self._floor = -math.inf if minval is None else minval
        self._ceiling = math.inf if maxval is None else maxval
        self._low = self._lowest if minval is None else minval
        self.span = max((self._highest if maxval is None else maxval) - self._low, 0)
        return before != (self._low, self.span) and bool(before[1] or self.span)


def _are_same(new: Column | float, old: Column | float) -> bool:
    if not isinstance(new, np.ndarray):
        return not isinstance(old, np.ndarray) and new == old
    return not new.flags.writeable if new is old else np.array_equal(new, old)


def _find_end(column: Column, candidates: Mask, extreme_of: Callable[[Column], float]) -> _End:
    row = -1
    if np.count_nonzero(candidates) * _FEW_CANDIDATES_IN > len(column):
        # argmax would copy a read-only array, and the row that it finds may not be a candidate's.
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
    """Returns the last row that is set, or -1.

    Ties are won by the first names, so of equal nodes the last is likely to stay unchanged for
    longest.
    """
    return mask.tobytes().rfind(1)
