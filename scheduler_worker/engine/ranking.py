"""Orders the candidates as Nova does, by the sum of the weighers' scaled values."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from scheduler_worker.engine.blame import blame
from scheduler_worker.engine.scale import Scale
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
        self._rows: Rows | None = None
        self._weigh_all()

    @property
    def rows(self) -> Rows:
        return self._candidate_rows()

    @property
    def scores(self) -> Column:
        """The score of each of `rows`."""
        return self._scores[self.rows]

    def update(self) -> None:
        """Catch up with one more pick, at far less cost than a new ranking and with its result."""
        search = self._search
        is_sole = np.count_nonzero(search.candidates) <= 1
        if is_sole or search.fleet.changes.latest[Change.FACTS] != self._facts_seen:
            self._weigh_all()
            return
        self._candidates, self._rows = search.candidates, None
        has_moved = False
        for scale in self._scales:
            with blame(scale.weigher):
                has_moved |= scale.follow(search, self._candidate_rows)
        if has_moved:
            self._add_up()
        else:
            row, score = search.picks[-1].row, 0.0
            for scale in self._scales:  # not sum(), which rounds in another way than numpy
                score += scale.share_of(row)
            self._scores[row] = score

    def best(self, count: int, among: Mask | None = None) -> list[HostState]:
        """The top nodes, best first. Ties go by name."""
        fleet = self._search.fleet
        wanted = self._candidates if among is None else self._candidates & among
        rows = ((self._scores >= self._lower_bound(count, wanted)) & wanted).nonzero()[0]
        scores = self._scores[rows]
        top: list[HostState] = []
        while len(rows) > 1 and len(top) < count:
            is_tied = scores == scores.item(scores.argmax())
            tied, missing = rows[is_tied], count - len(top)
            if len(tied) > missing:
                tied = tied[fleet.name_rank[tied].argpartition(missing - 1)[:missing]]
            top += sorted((fleet.nodes[row] for row in tied.tolist()), key=lambda node: node.key)
            if len(top) < count:
                rows, scores = rows[~is_tied], scores[~is_tied]
        return (top + [fleet.nodes[row] for row in rows[:1].tolist()])[:count]

    def tied_for_first(self) -> Rows:
        scores = self.scores
        tied: Rows = self.rows[scores == scores.max()]
        return tied

    def _lower_bound(self, count: int, wanted: Mask) -> float:
        """A score that at least `count` of the wanted nodes reach."""
        if count == 1 and len(wanted) and wanted[top := self._scores.argmax()]:
            return float(self._scores[top])
        sample = self._scores[::_STRIDE][wanted[::_STRIDE]]
        if len(sample) < count:
            return -math.inf
        sample.partition(-count)
        return float(sample[-count])

    def _candidate_rows(self) -> Rows:
        if self._rows is None:
            self._rows = self._candidates.nonzero()[0]
        return self._rows

    def _weigh_all(self) -> None:
        search = self._search
        self._facts_seen = search.fleet.changes.latest[Change.FACTS]
        self._candidates, self._rows = search.candidates, None
        self._scales: list[Scale] = []
        for weigher in self._weighers if np.count_nonzero(search.candidates) > 1 else ():
            with blame(weigher):
                multipliers = weigher.multipliers(search)
                if isinstance(multipliers, np.ndarray) or multipliers:
                    self._scales.append(Scale(weigher, search, multipliers, self._candidate_rows))
        self._add_up()

    def _add_up(self) -> None:
        """Scores every node. Those of nodes that are not candidates mean nothing."""
        self._scores: Column = np.zeros(len(self._candidates))
        scratch = np.empty(len(self._candidates))
        for scale in self._scales:
            if scale.span:
                self._scores += scale.shares(scratch)


def share(weigher: Weigher, search: Search, rows: Rows) -> Column:
    """What the weigher adds to the scores, if these rows are the candidates."""
    among = search.fleet.mask_of(())
    among[rows] = True
    return Ranking([weigher], dataclasses.replace(search, candidates=among))._scores[rows]
