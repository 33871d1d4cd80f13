"""Orders the candidates as Nova does, by the sum of the weighers' scaled values."""

import bisect
import math
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np

from scheduler_worker.engine.guard import blame
from scheduler_worker.engine.scale import Scale
from scheduler_worker.model.decision import Ranked
from scheduler_worker.plugin import Column, HostState, Mask, Search, Weigher
from scheduler_worker.state.columns.table import Rows
from scheduler_worker.state.fleet.fleet import Change

# One score in this many gives a quick lower bound on the top few.
_STRIDE = 32
# So many more nodes than were asked for are put in order, for the next picks.
_SPARE = 16
_LONGEST_FRONT = 64

# Sorts the best first, and ties by name.
_Entry = tuple[float, str, str, HostState]


class Ranking:
    """The candidates, with their scores.

    Between two decisions only a few nodes change, and the ends of the weighers' scales seldom
    move. So a ranking is kept, and scores only those nodes again, with a new ranking's result.
    """

    def __init__(self, weighers: Sequence[Weigher]) -> None:
        self._scales = list(map(Scale, weighers))
        # The fleet's clock of changes as of the scores. None while they are not to be built on.
        self._seen: int | None = None
        self._candidates: Mask = np.zeros(0, np.bool_)
        # The first few of the nodes of `_front_among`, in order.
        self._front: list[_Entry] = []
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
        changes, seen, self._seen = search.fleet.changes, self._seen, None
        self._fleet, before = search.fleet, self._candidates
        # A copy, which stays the same object for as long as it has the same contents.
        if (marks := search.candidates.tobytes()) != before.base:
            self._candidates = np.frombuffer(marks, np.bool_)
        # The top candidates, as far as anybody has asked. A pick's alternates are often there.
        self._top: list[HostState] = []
        if marks.find(1) == marks.rfind(1):  # as in Nova, a sole candidate is not weighed
            self._scores: Column = np.zeros(len(marks))
            self._shares, self._front = {}, []
            return self
        seen = -1 if seen is None else seen
        changed = changes.few_rows_since(seen) if seen >= changes.latest[Change.FACTS] else None
        is_settled = seen >= changes.latest[Change.HARDWARE]
        if self._rescale(search, changed, before, is_settled) or changed is None:
            self._score_all()
        else:
            self._score(changed)
        self._seen = changes.latest[Change.USAGE]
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
        if len(self._front) >= count:
            if wanted is self._front_among:
                return [entry[-1] for entry in self._front[:count]]
            found = [node for *_, node in self._front if wanted[node.row]]
            if len(found) >= count and not np.count_nonzero(wanted > self._front_among):
                return found[:count]
        size = count + _SPARE
        rows = ((self._scores >= self._lower_bound(size, wanted)) & wanted).nonzero()[0]
        rows = self._cut(rows, size) if len(rows) > size else rows
        self._front = sorted(map(self._entry, rows.tolist()))
        self._front_among: Mask = wanted
        return [entry[-1] for entry in self._front[:count]]

    def _entry(self, row: int) -> _Entry:
        node = self._fleet.nodes[row]
        return -self._scores.item(row), node.host, node.nodename, node

    def _cut(self, rows: Rows, count: int) -> Rows:
        """The best of them, in any order."""
        scores = self._scores[rows]
        cutoff = np.partition(scores, -count).item(-count)
        above, tied = rows[scores > cutoff], rows[scores == cutoff]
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

    def _rescale(
        self, search: Search, changed: Sequence[int] | None, before: Mask, is_settled: bool
    ) -> bool:
        """Says whether the scores of other nodes than those that changed may have moved."""
        others = None if self._candidates is before or changed is None else self._candidates
        may_widen = others is not None and bool(np.count_nonzero(others > before))
        has_moved = False
        for scale in self._scales:
            try:
                if not ((is_settled and scale.is_steady) or scale.read(search)) or changed is None:
                    has_moved |= scale.find_ends(search.candidates) or bool(scale.span)
                elif not scale.ends_hold(changed, others, may_widen):
                    has_moved |= scale.find_ends(search.candidates)
            except BaseException as error:
                blame(scale.weigher, error)
        return has_moved

    def _score_all(self) -> None:
        # The scores of nodes that are not candidates mean nothing yet.
        self._scores, self._shares, self._front = np.zeros(len(self._fleet)), {}, []
        self._sloped = [scale for scale in self._scales if scale.span]
        for scale in self._sloped:
            self._scores += scale.shares()

    def _score(self, changed: Collection[int]) -> None:
        front = self._front
        for row in changed:
            at = bisect.bisect_left(front, entry := self._entry(row))
            if front[at : at + 1] == [entry]:
                del front[at]
            score = 0.0
            for scale in self._sloped:  # not sum(), which rounds in another way than numpy
                score += scale.share(row)
            self._scores[row] = score
            self._shares.pop(row, None)
            if front and (entry := self._entry(row)) < front[-1] and self._front_among[row]:
                bisect.insort(front, entry)
                del front[_LONGEST_FRONT:]
