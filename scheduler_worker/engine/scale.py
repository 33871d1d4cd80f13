"""One weigher's part in the scores: its values scaled to 0..1, times its multiplier."""

import math
from collections.abc import Callable

import numpy as np

from scheduler_worker.engine.shapes import checked_column
from scheduler_worker.hosts.table import Rows
from scheduler_worker.plugin import Column, Search, Weigher

# Lists the candidates' rows, which is put off as it is often not needed.
CandidateRows = Callable[[], Rows]


class Scale:
    """Works on whole columns, which is cheaper than picking the candidates out of them.

    Only the ends of the scale depend on who the candidates are.
    """

    def __init__(
        self, weigher: Weigher, search: Search, multipliers: Column | float, rows: CandidateRows
    ) -> None:
        self.weigher = weigher
        self._multipliers = multipliers
        self._column = checked_column(weigher.weigh(search), search)
        self._find_ends(search, rows)

    def shares(self, out: Column) -> Column:
        """What each candidate gains. Call it only if `span` is not 0."""
        values, maxval = self._column, self.weigher.maxval
        if maxval is not None or self._lowest < self._low:
            values = np.clip(values, self._low, maxval, out=out)
        if self._low:
            values = np.subtract(values, self._low, out=out)
        return np.multiply(values, self._multipliers / self.span, out=out)

    def share_of(self, row: int) -> float:
        """The same arithmetic as `shares`, to the last bit, for one candidate."""
        if not self.span:
            return 0.0
        value, multiplier = max(self._column.item(row), self._low), self._multipliers
        if self.weigher.maxval is not None:
            value = min(value, self.weigher.maxval)
        if isinstance(multiplier, np.ndarray):
            multiplier = multiplier.item(row)
        return float((value - self._low) * (multiplier / self.span))

    def follow(self, search: Search, rows: CandidateRows) -> bool:
        """Take in the last pick. Says whether the shares of other nodes may have changed."""
        column = self.weigher.weigh(search)
        # The same read-only array is one of the fleet's, in which a pick changes one row.
        if column is not self._column or column.flags.writeable:
            self._column = checked_column(column, search)
            self._find_ends(search, rows)
            return True

        if self._lowest <= column.item(search.picks[-1].row) <= self._highest and all(
            column.item(row) == value and search.candidates[row] for row, value in self._witnesses
        ):
            return False
        ends = self._low, self.span
        self._find_ends(search, rows)
        return ends != (self._low, self.span)

    def _find_ends(self, search: Search, rows: CandidateRows) -> None:
        column, candidates = self._column, search.candidates
        minval, maxval = self.weigher.minval, self.weigher.maxval
        # The fleet's own extremes are usually candidates, or matter only for clipping.
        bottom, top = int(column.argmin()), int(column.argmax())
        if not (candidates[top] and (minval is not None or candidates[bottom])):
            # The rows are known to be in range, and not checking them halves the cost.
            values = column.take(rows(), mode="clip")
            bottom, top = rows().item(values.argmin()), rows().item(values.argmax())
        self._lowest: float = column.item(bottom)
        self._highest: float = column.item(top)
        if not math.isfinite(self._highest if minval is not None else self._highest - self._lowest):
            raise ValueError("a weight is not a finite number")

        # While these candidates keep their values, the ends stand.
        self._witnesses = [(top, self._highest)]
        if minval is None:
            self._witnesses.append((bottom, self._lowest))
        self._low: float = self._lowest if minval is None else minval
        self.span: float = max((self._highest if maxval is None else maxval) - self._low, 0)
