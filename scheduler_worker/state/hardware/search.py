"""Assigns a different host cell to each guest cell, without trying every permutation.

This is a backtracking search over the ids of host cells. It enters a branch only if the remaining
guest cells can still be matched and every `Minimum` can still be reached, so it seldom has to
backtrack.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

# The search gives up after this many dead ends. Ten cells have only 1,024 subsets, so on a host
# with up to ten cells it misses nothing.
MAX_DEAD_ENDS = 1024


class Minimum(NamedTuple):
    """A constraint that the chosen cells' values in `by_cell` add up to at least `amount`."""

    amount: int
    by_cell: Mapping[int, int]


def first_assignment(
    options: Sequence[Sequence[int]],
    minimums: Sequence[Minimum] = (),
    accepts: Callable[[Collection[int]], bool] = lambda cells: True,
) -> tuple[int, ...] | None:
    """Return a different host cell for each guest cell, or None if the search finds no way.

    `options` lists the host cells that each guest cell fits, and earlier ones are preferred.
    `accepts` is a final test of a complete set of cells, and must not depend on their order.
    """
    dead_ends: set[frozenset[int]] = set()

    def extend(chosen: tuple[int, ...]) -> tuple[int, ...] | None:
        taken = frozenset(chosen)
        if taken in dead_ends or len(dead_ends) >= MAX_DEAD_ENDS:
            return None
        rest = [[cell for cell in cells if cell not in taken] for cells in options[len(chosen) :]]
        if _can_match(rest) and _can_reach(minimums, taken, rest):
            if not rest and accepts(taken):
                return chosen
            for cell in rest[0] if rest else ():
                if found := extend((*chosen, cell)):
                    return found
        dead_ends.add(taken)
        return None

    return extend(())


def _can_match(options: Sequence[Sequence[int]]) -> bool:
    """Return whether each guest cell can have a different option, by bipartite matching."""
    if all(len(cells) >= len(options) for cells in options):
        return True
    guest_in: dict[int, int] = {}

    def assign(guest: int, visited: set[int]) -> bool:
        for cell in options[guest]:
            if cell not in visited:
                visited.add(cell)
                if cell not in guest_in or assign(guest_in[cell], visited):
                    guest_in[cell] = guest
                    return True
        return False

    return all(assign(guest, set()) for guest in range(len(options)))


def _can_reach(
    minimums: Sequence[Minimum], taken: Collection[int], rest: Sequence[Sequence[int]]
) -> bool:
    """Return False if no choice for the remaining guest cells could reach every minimum.

    The test is optimistic. It takes the best remaining cells for each minimum by itself, and then
    for all the minimums together.
    """
    if not minimums:
        return True
    # A cell's share is how much of the unmet minimums it would supply, each counting as 1.
    shares = {cell: 0.0 for cells in rest for cell in cells}
    unmet = 0
    for amount, by_cell in minimums:
        missing = amount - sum(by_cell.get(cell, 0) for cell in taken)
        if missing <= 0:
            continue
        unmet += 1
        gains = {cell: min(by_cell.get(cell, 0), missing) for cell in shares}
        if _sum_of_largest(gains.values(), len(rest)) < missing:
            return False
        for cell, gain in gains.items():
            shares[cell] += gain / missing
    return _sum_of_largest(shares.values(), len(rest)) >= unmet - 1e-9


def _sum_of_largest(values: Collection[float], count: int) -> float:
    return sum(sorted(values, reverse=True)[:count])
