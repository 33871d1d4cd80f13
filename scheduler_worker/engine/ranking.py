"""Scores the candidates as Nova does: each weigher scaled to 0..1, times its multiplier."""

import math
from collections.abc import Sequence

import numpy as np

from scheduler_worker.engine.blame import blame
from scheduler_worker.hosts.derived import Change
from scheduler_worker.hosts.table import Rows
from scheduler_worker.plugin import Column, HostState, Mask, Search, Weigher

# One score in this many gives a quick lower bound on the top few.
_STRIDE = 32


class Ranking:
    """The candidates, with their scores."""

    def __init__(self, weighers: Sequence[Weigher], search: Search) -> None:
        self._weighers = weighers
        self._search = search
        self._weigh_all()

    def update(self) -> None:
        """Catch up with one more pick, at far less cost than a new ranking and with its result."""
        search = self._search
        if (
            np.count_nonzero(search.candidates) != len(self.rows)
            or search.fleet.changes.latest[Change.FACTS] != self._facts_seen
        ):
            self._weigh_all()
            return
        row = search.picks[-1].row
        position = int(self.rows.searchsorted(row))
        moved = [scale.follow(search, row, position) for scale in self._scales]
        if any(moved):
            self._add_up()
        else:
            self.scores[position] = sum(scale.share_at(position) for scale in self._scales)

    def best(self, count: int, among: Mask | None = None) -> list[HostState]:
        """The top nodes, best first. Ties go by name."""
        rows, scores, fleet = self.rows, self.scores, self._search.fleet
        if len(rows) > _STRIDE * count:
            near_top = (scores >= self._lower_bound(count, among)).nonzero()[0]
            rows, scores = rows[near_top], scores[near_top]
        if among is not None:
            kept = among[rows]
            rows, scores = rows[kept], scores[kept]

        top: list[HostState] = []
        while len(rows) > 1 and len(top) < count:
            is_tied = scores == scores[scores.argmax()]
            tied, wanted = rows[is_tied], count - len(top)
            if len(tied) > wanted:
                tied = tied[fleet.name_rank[tied].argpartition(wanted - 1)[:wanted]]
            top += sorted((fleet.nodes[row] for row in tied.tolist()), key=lambda node: node.key)
            if len(top) < count:
                rows, scores = rows[~is_tied], scores[~is_tied]
        return (top + [fleet.nodes[row] for row in rows[:1].tolist()])[:count]

    def tied_for_first(self) -> Rows:
        tied: Rows = self.rows[self.scores == self.scores.max()]
        return tied

    def _lower_bound(self, count: int, among: Mask | None) -> float:
        """A score that at least `count` of the wanted nodes reach."""
        if count == 1 and among is None:
            return float(self.scores[self.scores.argmax()])
        sample = self.scores[::_STRIDE]
        if among is not None:
            sample = sample[among[self.rows[::_STRIDE]]]
        return float(np.partition(sample, -count)[-count]) if len(sample) >= count else -math.inf

    def _weigh_all(self) -> None:
        search = self._search
        self._facts_seen = search.fleet.changes.latest[Change.FACTS]
        self.rows: Rows = search.candidates.nonzero()[0]
        weighers = self._weighers if len(self.rows) > 1 else ()
        self._scales = [
            scale for weigher in weighers if (scale := _Scale.of(weigher, search, self.rows))
        ]
        self._add_up()

    def _add_up(self) -> None:
        self.scores: Column = np.zeros(len(self.rows))
        scratch = np.empty(len(self.rows))
        for scale in self._scales:
            if scale.span:
                self.scores += scale.shares(scratch)


def share(weigher: Weigher, search: Search, rows: Rows) -> Column | None:
    """What the weigher adds to the scores of these rows. None if it adds nothing."""
    scale = _Scale.of(weigher, search, rows)
    return scale.shares(np.empty(len(rows))) if scale and scale.span else None


class _Scale:
    """One weigher's values for the candidates, and the ends that map to 0 and 1."""

    __slots__ = (
        "_column",
        "_highest",
        "_low",
        "_lowest",
        "_multipliers",
        "_rows",
        "_values",
        "_weigher",
        "span",
    )

    def __init__(self, weigher: Weigher, search: Search, rows: Rows, multipliers: Column | float):
        self._weigher = weigher
        self._rows = rows
        self._multipliers = multipliers
        self._read(weigher.weigh(search), search)

    @classmethod
    def of(cls, weigher: Weigher, search: Search, rows: Rows) -> "_Scale | None":
        """None if the weigher is turned off."""
        with blame(weigher):
            multipliers = weigher.multipliers(search)
            if isinstance(multipliers, np.ndarray):
                return cls(weigher, search, rows, multipliers[rows])
            return cls(weigher, search, rows, multipliers) if multipliers else None

    def shares(self, out: Column) -> Column:
        values = self._values
        if self._lowest < self._low or self._weigher.maxval is not None:
            values = np.clip(values, self._low, self._weigher.maxval, out=out)
        if self._low:
            values = np.subtract(values, self._low, out=out)
        return np.multiply(values, self._multipliers / self.span, out=out)

    def share_at(self, position: int) -> float:
        """The same arithmetic as `shares`, to the last bit, for one candidate."""
        if not self.span:
            return 0.0
        value, multiplier = max(self._values.item(position), self._low), self._multipliers
        if self._weigher.maxval is not None:
            value = min(value, self._weigher.maxval)
        if isinstance(multiplier, np.ndarray):
            multiplier = multiplier.item(position)
        return float((value - self._low) * (multiplier / self.span))

    def follow(self, search: Search, row: int, position: int) -> bool:
        """Take in a pick of the node in `row`. Says whether other nodes' shares have changed."""
        with blame(self._weigher):
            column = self._weigher.weigh(search)
            # The same read-only array is one of the fleet's, where a pick changes one row.
            if column is not self._column or column.flags.writeable:
                self._read(column, search)
                return True
        old, new = self._values.item(position), column.item(row)
        if old == new:
            return False
        self._values[position] = new
        if self._lowest < old < self._highest and self._lowest <= new <= self._highest:
            return False
        ends = self._low, self.span
        self._find_ends()
        return ends != (self._low, self.span)

    def _read(self, column: Column, search: Search) -> None:
        self._column = np.asarray(column, np.float64)
        if self._column.shape != search.candidates.shape:
            raise ValueError("there must be one weight for each node")
        # The rows are known to be in range, and not checking them halves the cost.
        self._values: Column = self._column.take(self._rows, mode="clip")
        self._find_ends()

    def _find_ends(self) -> None:
        values, weigher = self._values, self._weigher
        self._lowest: float = values.item(values.argmin())
        self._highest: float = values.item(values.argmax())
        if not math.isfinite(self._highest - self._lowest):
            raise ValueError("a weight is not a finite number")
        self._low: float = self._lowest if weigher.minval is None else weigher.minval
        high = self._highest if weigher.maxval is None else weigher.maxval
        self.span: float = max(high - self._low, 0)
