"""Orders the candidates as Nova does, by the sum of the weighers' scaled values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from scheduler_worker.engine.blame import blame, raise_for
from scheduler_worker.engine.scale import Scale
from scheduler_worker.hosts.derived import Change
from scheduler_worker.hosts.table import Rows
from scheduler_worker.plugin import Column, HostState, Mask, Search, Weigher

# One score in this many gives a quick lower bound on the top few.
_STRIDE = 32


class Ranking:
    """The candidates, with their scores.

    Between two decisions only a few nodes change, and the ends of the weighers' scales seldom
    move. So a ranking is kept, and scores only those nodes again, with a new ranking's result.
    """

    def __init__(self, weighers: Sequence[Weigher]) -> None:
        self._weighers = weighers
        self._scales: list[Scale] = []
        # The fleet's clock of changes as of the scores. None while they are not to be built on.
        self._seen: int | None = None

    @classmethod
    def of(cls, weighers: Sequence[Weigher], search: Search) -> "Ranking":
        """The fleet's one ranking by these weighers. It holds until this is called again."""
        return search.fleet.memo((cls, *weighers), lambda: cls(weighers)).update(search)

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
        if np.count_nonzero(candidates) <= 1:  # as in Nova, a sole candidate is not weighed
            self._scores: Column = np.zeros(len(candidates))
        else:
            is_recent = seen is not None and seen >= changes.latest[Change.FACTS]
            changed = changes.few_rows_since(seen or 0) if is_recent else None
            if changed is None or not self._follow(search, changed):
                self._weigh_all(search)
            self._seen = changes.latest[Change.USAGE]
        self._search, self._candidates = search, candidates
        return self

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

    def _weigh_all(self, search: Search) -> None:
        self._scales = []
        for weigher, multipliers in self._in_play(search):
            with blame(weigher):
                self._scales.append(Scale(weigher, search, multipliers))
        # Those in a plug-in's own array may change with each pick, or with the candidates.
        self._are_multipliers_steady = not any(_is_own(each.multipliers) for each in self._scales)
        self._add_up(len(search.fleet))

    def _follow(self, search: Search, changed: Sequence[int]) -> bool:
        """Returns False, having done nothing, if the multipliers are not those of the scores."""
        are_known = search is self._search and self._are_multipliers_steady
        if not (are_known or self._has_same_multipliers(search)):
            return False
        has_new_candidates = bool(np.count_nonzero(search.candidates > self._candidates))
        has_moved = False
        try:
            for scale in self._scales:
                has_moved |= scale.follow(search, changed, has_new_candidates)
        except Exception as error:
            raise_for(scale.weigher, error)
        if has_moved:
            self._add_up(len(search.fleet))
            return True
        sloped = [scale for scale in self._scales if scale.span]
        for row in changed:
            score = 0.0
            for scale in sloped:  # not sum(), which rounds in another way than numpy
                score += scale.share_of(row)
            self._scores[row] = score
        return True

    def _in_play(self, search: Search) -> list[tuple[Weigher, Column | float]]:
        """The weighers that count, with their multipliers."""
        found = []
        try:
            for weigher in self._weighers:
                multipliers = weigher.multipliers(search)
                if isinstance(multipliers, np.ndarray) or multipliers:
                    found.append((weigher, multipliers))
        except Exception as error:
            raise_for(weigher, error)
        return found

    def _has_same_multipliers(self, search: Search) -> bool:
        in_play = self._in_play(search)
        return len(in_play) == len(self._scales) and all(
            weigher is scale.weigher and _are_same(multipliers, scale.multipliers)
            for (weigher, multipliers), scale in zip(in_play, self._scales, strict=True)
        )

    def _add_up(self, size: int) -> None:
        """Scores every node. Those of nodes that are not candidates mean nothing yet."""
        self._scores, scratch = np.zeros(size), np.empty(size)
        for scale in self._scales:
            if scale.span:
                self._scores += scale.shares(scratch)


def _is_own(multipliers: Column | float) -> bool:
    """A plug-in may rewrite an array of its own, but not one of the fleet's."""
    return isinstance(multipliers, np.ndarray) and multipliers.flags.writeable


def _are_same(new: Column | float, old: Column | float) -> bool:
    if isinstance(new, np.ndarray):
        return not _is_own(new) if new is old else np.array_equal(new, old)
    return not isinstance(old, np.ndarray) and new == old


def share(weigher: Weigher, search: Search, rows: Rows) -> Column:
    """What the weigher adds to the scores, if these rows are the candidates."""
    among = search.fleet.mask_of(())
    among[rows] = True
    return Ranking([weigher]).update(dataclasses.replace(search, candidates=among))._scores[rows]
