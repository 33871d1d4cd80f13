"""Orders the candidates as Nova does, by the sum of the weighers' scaled values."""

import math
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np

from scheduler_worker.columns.table import Rows
from scheduler_worker.engine.guard import blame
from scheduler_worker.engine.scale import Scale
from scheduler_worker.fleet.fleet import Change
from scheduler_worker.model.decision import Ranked
from scheduler_worker.plugin import Column, HostState, Mask, Search, Weigher

# One score in this many gives a quick lower bound on the top few.
_STRIDE = 32
# With so many more nodes above it than were asked for, a cut-off serves the next picks too.
_SPARE = 12


class Ranking:
    """The candidates, with their scores.

    Between two decisions only a few nodes change, and the ends of the weighers' scales seldom
    move. So a ranking is kept, and scores only those nodes again, with a new ranking's result.
    """

    def __init__(self, weighers: Sequence[Weigher]) -> None:
        self._scales = list(map(Scale, weighers))
        # The fleet's clock of changes as of the scores. None while they are not to be built on.
        self._seen: int | None = None
        # A score that few nodes reached at the last look.
        self._cutoff = math.inf
        # By row, the shares of nodes that have been among the leaders.
        self._shares: dict[int, dict[str, float]] = {}

    @classmethod
    def of(cls, weighers: Sequence[Weigher], search: Search) -> "Ranking":
        """The fleet's one ranking by these weighers. It holds until this is called again."""
        return search.fleet.memo.fetch((cls, *weighers), lambda: cls(weighers)).update(search)

    @property
    def rows(self) -> Rows:
        return self._candidates.nonzero()[0]

    @property
    def scores(self) -> Column:
        """The score of each of `rows`."""
        return self._scores[self._candidates]

    def update(self, search: Search) -> Self:
        changes, candidates = search.fleet.changes, search.candidates
        seen, self._seen = self._seen, None
        # The top nodes, as far as anybody has asked. The pick and its alternates are often there.
        self._top: list[HostState] = []
        if np.count_nonzero(candidates) <= 1:  # as in Nova, a sole candidate is not weighed
            self._scores: Column = np.zeros(len(candidates))
            self._shares = {}
        else:
            is_recent = seen is not None and seen >= changes.latest[Change.FACTS]
            changed = changes.few_rows_since(seen or 0) if is_recent else None
            self._follow(search, changed)
            self._seen = changes.latest[Change.USAGE]
        self._fleet, self._candidates = search.fleet, candidates
        return self

    def best(self, count: int) -> list[HostState]:
        """The top nodes, best first. Ties go by name."""
        if len(self._top) < count:
            self._top = self._find_best(count, self._candidates)
        return self._top[:count]

    def alternates(
        self, count: int, cell_uuid: str | None, picks: Collection[HostState]
    ) -> list[HostState]:
        """The same, of one Nova cell and without the picks."""
        found = [node for node in self._top if node not in picks and node.cell_uuid == cell_uuid]
        if len(found) < count:
            among = self._fleet.by_nova_cell.among([cell_uuid]) & ~self._fleet.mask_of(picks)
            found = self._find_best(count, self._candidates & among)
        return found[:count]

    def _find_best(self, count: int, wanted: Mask) -> list[HostState]:
        """At least so many, if there are."""
        rows = ((self._scores >= self._cutoff) & wanted).nonzero()[0]
        if len(rows) < count:
            self._cutoff = self._lower_bound(count + _SPARE, wanted)
            rows = ((self._scores >= self._cutoff) & wanted).nonzero()[0]
        if len(rows) > count + _SPARE:
            rows = self._cut(rows, count + _SPARE)
        nodes, score_of = self._fleet.nodes, self._scores.item
        top = [nodes[row] for row in rows.tolist()]
        top.sort(key=lambda node: (-score_of(node.row), node.host, node.nodename))
        return top

    def _cut(self, rows: Rows, count: int) -> Rows:
        """The best of them, in any order."""
        scores = self._scores[rows]
        self._cutoff = np.partition(scores, -count).item(-count)
        above, tied = rows[scores > self._cutoff], rows[scores == self._cutoff]
        if len(tied) > (missing := count - len(above)):
            tied = tied[self._fleet.name_rank[tied].argpartition(missing - 1)[:missing]]
        return np.concatenate([above, tied])

    def leaders(self, count: int) -> tuple[Ranked, ...]:
        """The top nodes with each weigher's share. Call it before the fleet changes."""
        leaders = []
        for rank, node in enumerate(self.best(count), 1):
            shares = self._shares.get(row := node.row) or self._shares_of(row)
            leaders.append(Ranked(node.host, node.nodename, rank, self._scores.item(row), shares))
        return tuple(leaders)

    def _shares_of(self, row: int) -> dict[str, float]:
        is_weighed = self._seen is not None
        shares = self._shares[row] = {
            # Adding zero turns a negative zero into a plain one.
            scale.weigher.name: scale.share(row) + 0 if is_weighed and scale.span else 0.0
            for scale in self._scales
        }
        return shares

    def tied_for_first(self) -> Rows:
        scores = self.scores
        tied: Rows = self.rows[scores == scores.max()]
        return tied

    def _lower_bound(self, count: int, wanted: Mask) -> float:
        """A score that at least `count` of the wanted nodes reach."""
        sample = self._scores[::_STRIDE][wanted[::_STRIDE]]
        if len(sample) < count:
            return -math.inf
        sample.partition(-count)
        return float(sample[-count])

    def _follow(self, search: Search, changed: Sequence[int] | None) -> None:
        """Score the rows that changed or, given None or if a scale has moved, all of them."""
        may_widen = changed is None or bool(np.count_nonzero(search.candidates > self._candidates))
        sloped, has_moved = [], False
        for scale in self._scales:
            try:
                has_moved |= scale.follow(search, changed, may_widen)
            except BaseException as error:
                blame(scale.weigher, error)
            if scale.span:
                sloped.append(scale)
        if changed is None or has_moved:
            # The scores of nodes that are not candidates mean nothing yet.
            self._scores, self._shares = np.zeros(len(search.fleet)), {}
            for scale in sloped:
                self._scores += scale.shares()
            return
        for row in changed:
            score = 0.0
            for scale in sloped:  # not sum(), which rounds in another way than numpy
                score += scale.share(row)
            self._scores[row] = score
            self._shares.pop(row, None)
