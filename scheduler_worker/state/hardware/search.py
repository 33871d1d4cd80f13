"""Gives each guest cell a host cell of its own, without trying every permutation.

Host cells are numbers here. A branch is entered only if the remaining guest cells can still be
matched and every quota can still be reached, so the search seldom has to turn back.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

# A host with up to ten cells has no more sets of cells than this, so its search is complete.
MAX_DEAD_ENDS = 1024


class Quota(NamedTuple):
    """The chosen cells together must bring at least `amount` of something."""

    amount: int
    by_cell: Mapping[int, int]


def first_assignment(
    options: Sequence[Sequence[int]],
    quotas: Sequence[Quota] = (),
    accepts: Callable[[Collection[int]], bool] = lambda cells: True,
) -> tuple[int, ...] | None:
    """One of its options for each guest cell, none twice, the earliest options first.

    `accepts` has the last word on a full set of cells, and must not depend on their order.
    """
    dead_ends: set[frozenset[int]] = set()

    def extend(chosen: tuple[int, ...]) -> tuple[int, ...] | None:
        taken = frozenset(chosen)
        if taken in dead_ends or len(dead_ends) >= MAX_DEAD_ENDS:
            return None
        rest = [[cell for cell in cells if cell not in taken] for cells in options[len(chosen) :]]
        if _can_match(rest) and _can_reach(quotas, taken, rest):
            if not rest and accepts(taken):
                return chosen
            for cell in rest[0] if rest else ():
                if found := extend((*chosen, cell)):
                    return found
        dead_ends.add(taken)
        return None

    return extend(())


def _can_match(options: Sequence[Sequence[int]]) -> bool:
    """Bipartite matching by augmenting paths."""
    if all(len(cells) >= len(options) for cells in options):
        return True
    holders: dict[int, int] = {}

    def seat(guest: int, asked: set[int]) -> bool:
        for cell in options[guest]:
            if cell not in asked:
                asked.add(cell)
                if cell not in holders or seat(holders[cell], asked):
                    holders[cell] = guest
                    return True
        return False

    return all(seat(guest, set()) for guest in range(len(options)))


def _can_reach(
    quotas: Sequence[Quota], taken: Collection[int], rest: Sequence[Sequence[int]]
) -> bool:
    """Whether the best of the open cells would fill each quota, and all of them at once."""
    if not quotas:
        return True
    # How much of the open quotas each cell would fill, a whole quota counting as one.
    shares = {cell: 0.0 for cells in rest for cell in cells}
    open_quotas = 0
    for amount, by_cell in quotas:
        missing = amount - sum(by_cell.get(cell, 0) for cell in taken)
        if missing <= 0:
            continue
        open_quotas += 1
        gains = {cell: min(by_cell.get(cell, 0), missing) for cell in shares}
        if _sum_of_largest(gains.values(), len(rest)) < missing:
            return False
        for cell, gain in gains.items():
            shares[cell] += gain / missing
    return _sum_of_largest(shares.values(), len(rest)) >= open_quotas - 1e-9


def _sum_of_largest(values: Collection[float], count: int) -> float:
    return sum(sorted(values, reverse=True)[:count])
