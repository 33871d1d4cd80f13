"""Puts the possible targets of a move in order, in the same way for every goal."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import Column, HostState, Mask, Search

# A preference gives a score to each of a search's candidates. Higher is better.
Preference = Callable[[Search], Column]


def best_targets(
    mover: Mover,
    guest: Guest,
    search: Search,
    count: int = 1,
    prefer: Preference | None = None,
    soft_first: bool = True,
) -> list[HostState]:
    """Returns up to `count` of the search's candidates, the best first.

    These count in turn, each only among the nodes that tie under those before it: the guest's soft
    group policy, not making a host hot, the mover's ranks, `prefer`, staying in its zone, a known
    load, the reserve for failures, and the weighers. Without `soft_first`, the first two come after
    `prefer`.
    """
    soft = [-mover.soft_penalties(guest)] if has_soft_rule(guest.request) else []
    goals = [each for each in (mover.ranks, prefer) if each is not None]
    tie_breaks = []
    if mover.crosses_zones and (source := mover.node_of(guest)):
        tie_breaks.append(mover.own_zone(guest.request, source))
    # A goal that sets `max_load` has no hot candidates to avoid.
    if mover.knows_load and mover.max_load == math.inf:
        soft.append(-np.maximum(mover.loads_with(guest), mover.fleet.settings.load.hot))
        tie_breaks.append(mover.has_known_load)
    criteria = [*soft, *goals, *tie_breaks] if soft_first else [*goals, *soft, *tie_breaks]

    found: list[HostState] = []
    candidates = left = search.candidates
    while len(found) < count and left.any():
        search.candidates = left
        _narrow_to_best(search, criteria)
        mover.narrow_for_reserve(guest, search)
        found += _best_by_weight(mover, search, count - len(found))
        left = left & ~search.candidates
    search.candidates = candidates
    return found


def _narrow_to_best(search: Search, criteria: Sequence[Preference | Column | Mask]) -> None:
    """Keeps the candidates that score highest by each criterion in turn."""
    rows = search.candidates.nonzero()[0]
    for criterion in criteria:
        if len(rows) == 1:
            return
        scores = criterion(search) if callable(criterion) else criterion[rows]
        if not (is_best := scores == scores.max()).all():
            rows = rows[is_best]
            search.candidates = np.zeros_like(search.candidates)
            search.candidates[rows] = True


def _best_by_weight(mover: Mover, search: Search, count: int) -> list[HostState]:
    rows = np.flatnonzero(search.candidates)
    if len(rows) == 1:
        return [search.fleet.nodes[rows[0]]]
    ranking = mover.engine.rank(search)
    # The memo refers back to the search, and that cycle would keep large arrays in memory.
    search.memo.clear()
    return ranking.best(count)
