"""The order in which every goal takes the nodes that may be given a guest."""

from collections.abc import Callable

import numpy as np

from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.soft_rules import has_soft_rule
from scheduler_worker.plugin import Column, HostState, Search

# A score for each of a search's candidates. Higher is better.
Preference = Callable[[Search], Column]


def best_targets(
    mover: Mover,
    guest: Guest,
    search: Search,
    count: int = 1,
    prefer: Preference | None = None,
    soft_first: bool = True,
) -> list[HostState]:
    """Up to `count` of the search's candidates, the best first.

    Four things count, each only among the nodes that tie under those before it: the guest's soft
    group policy, what the goal prefers, staying in its zone, and the weighers. Without
    `soft_first`, the first two change places.
    """
    preferences = [prefer] if prefer else []
    if has_soft_rule(guest.request):
        ease = -mover.strain(guest)
        preferences.insert(0 if soft_first else 1, lambda search: ease[search.candidates])
    if mover.crosses_zones and (source := mover.node_of(guest)):
        is_at_home = mover.own_zone(guest.request, source).astype(np.float64)
        preferences.append(lambda search: is_at_home[search.candidates])

    found: list[HostState] = []
    candidates = left = search.candidates
    while len(found) < count and left.any():
        search.candidates = left.copy()
        for preference in preferences:
            scores = preference(search)
            search.candidates[search.candidates] = scores == scores.max()
        found += _weighed(mover, search, count - len(found))
        left = left & ~search.candidates
    search.candidates = candidates
    return found


def _weighed(mover: Mover, search: Search, count: int) -> list[HostState]:
    rows = np.flatnonzero(search.candidates)
    if len(rows) == 1:
        return [search.fleet.nodes[rows[0]]]
    ranking = mover.engine.rank(search)
    search.memo.clear()  # a cycle, whose columns would wait for the garbage collector
    return ranking.best(count)
