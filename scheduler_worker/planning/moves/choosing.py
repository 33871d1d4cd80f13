"""Puts the possible targets of a move in order, in the same way for every goal."""

import math
from collections.abc import Callable

import numpy as np

from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import Column, HostState, Search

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
    soft = [_by(-mover.soft_penalties(guest))] if has_soft_rule(guest.request) else []
    goals = ([] if mover.ranks is None else [_by(mover.ranks)]) + ([prefer] if prefer else [])
    tie_breaks = []
    if mover.crosses_zones and (source := mover.node_of(guest)):
        tie_breaks.append(_by(mover.own_zone(guest.request, source).astype(np.float64)))
    # A goal that sets `max_load` has no hot candidates to avoid.
    if mover.knows_load and mover.max_load == math.inf:
        soft.append(_by(-mover.loads_with(guest).clip(min=mover.fleet.settings.load.hot)))
        tie_breaks.append(_by(mover.has_known_load.astype(np.float64)))
    preferences = (soft + goals if soft_first else goals + soft) + tie_breaks

    found: list[HostState] = []
    candidates = left = search.candidates
    while len(found) < count and left.any():
        search.candidates, rows = left, left.nonzero()[0]
        for preference in preferences:
            if len(rows) > 1:
                scores = preference(search)
                rows = rows[scores == scores.max()]
                search.candidates = np.zeros_like(left)
                search.candidates[rows] = True
        mover.narrow_for_reserve(guest, search)
        found += _best_by_weight(mover, search, count - len(found))
        left = left & ~search.candidates
    search.candidates = candidates
    return found


def _by(scores: Column) -> Preference:
    return lambda search: scores[search.candidates]


def _best_by_weight(mover: Mover, search: Search, count: int) -> list[HostState]:
    rows = np.flatnonzero(search.candidates)
    if len(rows) == 1:
        return [search.fleet.nodes[rows[0]]]
    ranking = mover.engine.rank(search)
    # The memo refers back to the search, and that cycle would keep large arrays in memory.
    search.memo.clear()
    return ranking.best(count)
