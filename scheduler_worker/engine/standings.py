"""Ranks every candidate. This is slower than a `Ranking`, which finds only the best few."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from scheduler_worker.model.decision import Ranked
from scheduler_worker.plugin import Column, HostState, Search
from scheduler_worker.state.fleet.fleet import Fleet


class Standings:
    """The candidates in order, with each weigher's share of their weight."""

    def __init__(self, search: Search, shares: Callable[[Search], dict[str, Column]]) -> None:
        self._fleet, self._now = search.fleet, search.now
        self._rows = rows = np.flatnonzero(search.candidates)
        self._shares = shares(search) if rows.size else {}
        self._weights = sum(self._shares.values(), np.zeros(len(rows)))
        self._order = np.lexsort((search.fleet.name_rank[rows], -self._weights))

    def top(self, count: int) -> list[Ranked]:
        return [self._at(position) for position in range(min(count, len(self._order)))]

    def of(self, node: HostState) -> Ranked:
        return self._at(int(np.argmax(self._rows[self._order] == node.row)))

    def count_above(self, weight: float) -> int:
        return int(np.count_nonzero(self._weights > weight))

    def _at(self, position: int) -> Ranked:
        index = self._order[position]
        node = self._fleet.nodes[self._rows[index]]
        # Adding zero turns a negative zero into a plain one.
        weights = {name: float(column[index]) + 0 for name, column in self._shares.items()}
        weight = float(self._weights[index])
        ranked = Ranked(node.host, node.nodename, position + 1, weight, weights)
        return with_load(ranked, node, self._fleet, self._now)


def with_load(ranked: Ranked, node: HostState, fleet: Fleet, now: float) -> Ranked:
    load, expected_load = fleet.load_in_percent(node, now)
    return replace(ranked, load=load, expected_load=expected_load)
