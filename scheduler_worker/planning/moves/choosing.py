"""Puts the possible targets of a move in order, in the same way for every goal."""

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

    Six things count, each only among the nodes that tie under those before it: the guest's soft
    group policy, the mover's ranks, `prefer`, staying in its zone, the reserve for failures, and
    the weighers. Without `soft_first`, the soft policy comes after `prefer`.
    """
    preferences = [prefer] if prefer else []
    if (ranks := mover.ranks) is not None:
        preferences.insert(0, lambda search: ranks[search.candidates])
    if has_soft_rule(guest.request):
        soft_scores = -mover.soft_penalties(guest)
        place = 0 if soft_first else len(preferences)
        preferences.insert(place, lambda search: soft_scores[search.candidates])
    if mover.crosses_zones and (source := mover.node_of(guest)):
        is_in_zone = mover.own_zone(guest.request, source).astype(np.float64)
        preferences.append(lambda search: is_in_zone[search.candidates])

    found: list[HostState] = []
    candidates = left = search.candidates
    while len(found) < count and left.any():
        search.candidates = left.copy()
        for preference in preferences:
            scores = preference(search)
            search.candidates[search.candidates] = scores == scores.max()
        mover.narrow_for_reserve(guest, search)
        found += _best_by_weight(mover, search, count - len(found))
        left = left & ~search.candidates
    search.candidates = candidates
    return found


def _best_by_weight(mover: Mover, search: Search, count: int) -> list[HostState]:
    rows = np.flatnonzero(search.candidates)
    if len(rows) == 1:
        return [search.fleet.nodes[rows[0]]]
    ranking = mover.engine.rank(search)
    # The memo refers back to the search, and that cycle would keep large arrays in memory.
    search.memo.clear()
    return ranking.best(count)
