"""Orders the candidates as Nova does, by the sum of the weighers' scaled values."""

import bisect
import math
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np

from scheduler_worker.engine.guard import blame
from scheduler_worker.engine.scale import Scale
from scheduler_worker.engine.standings import with_load
from scheduler_worker.model.decision import Ranked
from scheduler_worker.plugin import Column, HostState, Mask, Search, Weigher
from scheduler_worker.state.columns.table import Rows
from scheduler_worker.state.fleet.fleet import Change

# Sampling one score in this many gives a quick lower bound on the best few.
_STRIDE = 32
# This many more nodes than were asked for are sorted, to serve the next picks.
_EXTRA_NODES = 16
_LONGEST_FRONT = 64

# An entry is (-score, host, node name, node), which sorts the best first and ties by name.
_Entry = tuple[float, str, str, HostState]


class Ranking:
    """The candidates, with their scores.

    Between two decisions only a few nodes change, and the ends of the weighers' scales seldom move.
    So a ranking is kept, and scores only the changed nodes again. The result is the same as if
    every node had been scored.
    """

    def __init__(self, weighers: Sequence[Weigher]) -> None:
        self._scales = list(map(Scale, weighers))
        # This is the fleet's change counter as of the scores,
        # or None if they must all be computed anew.
        self._seen: int | None = None
        self._candidates: Mask = np.zeros(0, np.bool_)
        # The front is the best few of the nodes in the mask `_front_among`, in order.
        self._front: list[_Entry] = []
        # This caches, by row, each weigher's share of the score of a node that
        # `leaders` has listed.
        self._shares: dict[int, dict[str, float]] = {}

    @classmethod
    def of(cls, weighers: Sequence[Weigher], search: Search) -> "Ranking":
        """Returns the fleet's cached ranking by these weighers, updated for this search.

        The ranking is shared, so it is valid only until the next call with the same weighers.
        """
        return search.fleet.memo.fetch((cls, *weighers), lambda: cls(weighers)).update(search)

    @property
    def rows(self) -> Rows:
        """The rows of the candidates, in the fleet's order."""
        return self._candidates.nonzero()[0]

    @property
    def scores(self) -> Column:
        """The score of each of `rows`."""
        return self._scores[self._candidates]

    def update(self, search: Search) -> Self:
        """Brings the scores up to date with the search's candidates and the fleet's changes."""
        changes, seen, self._seen = search.fleet.changes, self._seen, None
        self._fleet, self._now, before = search.fleet, search.now, self._candidates
        # The mask is copied only when it differs, so later code can compare it with `is`.
        if (mask_bytes := search.candidates.tobytes()) != before.base:
            self._candidates = np.frombuffer(mask_bytes, np.bool_)
        # This caches the result of `best`, which often has a pick's alternates too.
        self._top: list[HostState] = []
        # As in Nova, a sole candidate is not weighed.
        if mask_bytes.find(1) == mask_bytes.rfind(1):
            self._scores: Column = np.zeros(len(mask_bytes))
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
        """Returns the top nodes, best first. Ties go by name."""
        if len(self._top) < count:
            self._top = self._find_best(count, self._candidates)
        return self._top[:count]

    def alternates(
        self, count: int, cell_uuid: str | None, picks: Collection[HostState]
    ) -> list[HostState]:
        """Returns the top nodes of one Nova cell, best first, leaving out the picks."""
        found = [node for node in self._top if node not in picks and node.cell_uuid == cell_uuid]
        if len(found) < count:
            among = self._fleet.by_nova_cell.among([cell_uuid]) & ~self._fleet.mask_of(picks)
            found = self._find_best(count, self._candidates & among)
        return found[:count]

    def _find_best(self, count: int, wanted: Mask) -> list[HostState]:
        """Returns the best of the wanted nodes, from the front if that is sure to have them."""
        if len(self._front) >= count:
            if wanted is self._front_among:
                return [entry[-1] for entry in self._front[:count]]
            found = [node for _, _, _, node in self._front if wanted[node.row]]
            if len(found) >= count and not np.count_nonzero(wanted > self._front_among):
                return found[:count]
        size = count + _EXTRA_NODES
        rows = ((self._scores >= self._lower_bound(size, wanted)) & wanted).nonzero()[0]
        rows = self._cut(rows, size) if len(rows) > size else rows
        self._front = sorted(map(self._entry, rows.tolist()))
        self._front_among: Mask = wanted
        return [entry[-1] for entry in self._front[:count]]

    def _entry(self, row: int) -> _Entry:
        node = self._fleet.nodes[row]
        return -self._scores.item(row), node.host, node.nodename, node

    def _cut(self, rows: Rows, count: int) -> Rows:
        """Returns the best `count` of the rows, in no particular order."""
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
            ranked = Ranked(node.host, node.nodename, rank, self._scores.item(row), shares)
            leaders.append(with_load(ranked, node, self._fleet, self._now) if node.load else ranked)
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
        """Updates each weigher's scale. Returns whether every node must be scored again."""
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
        self._active_scales = [scale for scale in self._scales if scale.span]
        for scale in self._active_scales:
            self._scores += scale.shares()

    def _score(self, changed: Collection[int]) -> None:
        """Scores the changed rows again, and keeps the front in order."""
        front = self._front
        for row in changed:
            at = bisect.bisect_left(front, entry := self._entry(row))
            if front[at : at + 1] == [entry]:
                del front[at]
            score = 0.0
            # sum() would round differently from numpy in `_score_all`.
            for scale in self._active_scales:
                score += scale.share(row)
            self._scores[row] = score
            self._shares.pop(row, None)
            if front and (entry := self._entry(row)) < front[-1] and self._front_among[row]:
                bisect.insort(front, entry)
                del front[_LONGEST_FRONT:]
