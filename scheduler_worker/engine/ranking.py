"""Scores the candidates as Nova does: each weigher scaled to 0..1, times its multiplier."""

import math
from collections.abc import Sequence

import numpy as np

from scheduler_worker.engine.blame import blame
from scheduler_worker.hosts.table import Rows
from scheduler_worker.plugin import Column, HostState, Mask, Search, Weigher


class Ranking:
    """The candidates of one round, with their scores."""

    def __init__(self, weighers: Sequence[Weigher], search: Search) -> None:
        self._fleet = search.fleet
        self.rows: Rows = np.flatnonzero(search.candidates)
        self.scores: Column = np.zeros(len(self.rows))
        if len(self.rows) > 1:
            for weigher in weighers:
                if (part := share(weigher, search, self.rows)) is not None:
                    self.scores += part

    def best(self, count: int, among: Mask | None = None) -> list[HostState]:
        """The top nodes, best first. Ties go by name."""
        rows, scores = self.rows, self.scores
        if among is not None:
            kept = among[rows]
            rows, scores = rows[kept], scores[kept]
        if len(rows) > count:
            cut = scores.max() if count == 1 else np.partition(scores, -count)[-count]
            above, level = np.flatnonzero(scores > cut), np.flatnonzero(scores == cut)
            wanted = count - len(above)
            if len(level) > wanted:
                by_name = np.argpartition(self._fleet.name_rank[rows[level]], wanted - 1)
                level = level[by_name[:wanted]]
            top = np.concatenate([above, level])
            rows, scores = rows[top], scores[top]
        nodes = self._fleet.nodes
        ranked = sorted(
            zip(scores.tolist(), rows.tolist(), strict=True),
            key=lambda pair: (-pair[0], nodes[pair[1]].key),
        )
        return [nodes[row] for _, row in ranked]

    def tied_for_first(self) -> Rows:
        tied: Rows = self.rows[self.scores == self.scores.max()]
        return tied


def share(weigher: Weigher, search: Search, rows: Rows) -> Column | None:
    """What the weigher adds to the scores of these rows. None if it adds nothing."""
    with blame(weigher):
        multipliers = weigher.multipliers(search)
        if isinstance(multipliers, np.ndarray):
            multipliers = multipliers.take(rows)
        elif not multipliers:
            return None

        values: Column = np.asarray(weigher.weigh(search), np.float64).take(rows)
        lowest, highest = float(values.min()), float(values.max())
        if not math.isfinite(highest - lowest):
            raise ValueError("a weight is not a finite number")
        low = lowest if weigher.minval is None else weigher.minval
        high = max(highest, low) if weigher.maxval is None else weigher.maxval
        if high <= low:
            return None
        if lowest < low or highest > high:
            np.clip(values, low, high, out=values)
        if low:
            values -= low
        values *= multipliers / (high - low)
        return values
