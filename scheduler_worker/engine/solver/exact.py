"""ExactSolver, which finds the lowest total cost by dynamic programming."""

from collections.abc import Callable, Sequence

import numpy as np

from scheduler_worker.engine.solver.fast import fill_cheapest
from scheduler_worker.engine.solver.problem import DECIMALS, Floats, Ints, Problem

# This bounds the table of choices, which takes two bytes for each entry.
MAX_ENTRIES = 50_000_000
# Totals this close count as equal. They are sums of many prices, so their rounding errors are
# larger than those of one price.
_TIE = 10.0 ** (2 - DECIMALS)


class _OutOfTime(Exception):
    pass


def fill_optimally(problem: Problem, is_late: Callable[[], bool]) -> Ints:
    """Return how many instances each row gets in the cheapest answer.

    If that would take too much memory or time, return the answer of `fill_cheapest`.
    """
    greedy = fill_cheapest(problem)
    if problem.slope >= 0 or greedy.sum() < problem.count:
        # The greedy answer is optimal if prices do not fall. If it is short, so is any other.
        return greedy
    if len(problem) * problem.count > MAX_ENTRIES:
        return greedy
    try:
        return _by_quota(problem, is_late)
    except _OutOfTime:
        return greedy


def _by_quota(problem: Problem, is_late: Callable[[], bool]) -> Ints:
    """Divide the instances among the quotas, and then each quota's among its rows."""
    count, limits = problem.count, np.minimum(problem.quotas.limits, problem.count)
    members: dict[int, list[int]] = {}
    for row, quota in enumerate(problem.quotas.of_row.tolist()):
        members.setdefault(quota, []).append(row)

    parts = [
        _Knapsack([_totals(problem, row) for row in rows], int(limits[quota]), is_late)
        for quota, rows in members.items()
    ]
    whole = _Knapsack([part.totals for part in parts], count, is_late)
    counts = np.zeros(len(problem), np.intp)
    for rows, part, number in zip(members.values(), parts, whole.shares(count), strict=True):
        counts[rows] = part.shares(number)
    return counts


def _totals(problem: Problem, row: int) -> Floats:
    """Return the total cost of 0, 1, 2 and so on instances on the row, up to its cap."""
    numbers = np.arange(problem.caps[row] + 1.0)
    totals: Floats = problem.base[row] * numbers + problem.slope * numbers * (numbers + 1) / 2
    return totals


class _Knapsack:
    """Finds the cheapest way to divide any number of instances, up to `most`, among some parts.

    A part is a row or a quota, and is given as its total cost for 0, 1, 2 and so on instances.
    `totals` has the same form, so the result can be a part of a larger knapsack.
    """

    def __init__(self, parts: Sequence[Floats], most: int, is_late: Callable[[], bool]) -> None:
        most = min(most, sum(len(totals) - 1 for totals in parts))
        # `_choices[i, n]` is what part i gets when n instances are left for it and the later parts.
        self._choices = np.zeros((len(parts), most + 1), np.int16)
        self.totals: Floats = np.append(0.0, np.full(most, np.inf))
        for choices, totals in zip(self._choices[::-1], parts[::-1], strict=True):
            if is_late():
                raise _OutOfTime
            later = self.totals.copy()
            for number, total in enumerate(totals[1 : most + 1].tolist(), 1):
                candidate, best = later[:-number] + total, self.totals[number:]
                # In a tie, the earlier part gets more.
                choices[number:][candidate <= best + _TIE] = number
                np.minimum(best, candidate, out=best)

    def shares(self, number: int) -> list[int]:
        """Return how many of `number` instances each part gets."""
        shares = []
        for choices in self._choices:
            shares.append(int(choices[number]))
            number -= shares[-1]
        return shares
