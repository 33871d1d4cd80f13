"""ExactSolver: the lowest total cost, by dynamic programming."""

from collections.abc import Callable, Sequence

import numpy as np

from scheduler_worker.engine.solver.fast import fill_cheapest
from scheduler_worker.engine.solver.problem import DECIMALS, Floats, Ints, Problem

# The table of choices takes two bytes an entry.
MAX_ENTRIES = 50_000_000
# Totals are sums of many prices, so their rounding errors are larger.
_TIE = 10.0 ** (2 - DECIMALS)


class _OutOfTime(Exception):
    pass


def fill_optimally(problem: Problem, is_late: Callable[[], bool]) -> Ints:
    """Like `fill_cheapest`, whose answer stands where the exact one is out of reach."""
    greedy = fill_cheapest(problem)
    if problem.slope >= 0 or greedy.sum() < problem.count:
        return greedy  # with prices that do not fall, the cheapest entries are the best answer
    if len(problem) * problem.count > MAX_ENTRIES:
        return greedy
    try:
        return _by_quota(problem, is_late)
    except _OutOfTime:
        return greedy


def _by_quota(problem: Problem, is_late: Callable[[], bool]) -> Ints:
    """Divide the instances among the quotas, and then each quota's among its rows."""
    count, rooms = problem.count, np.minimum(problem.quotas.room, problem.count)
    members: dict[int, list[int]] = {}
    for row, quota in enumerate(problem.quotas.of_row.tolist()):
        members.setdefault(quota, []).append(row)

    parts = [
        _Division([_totals(problem, row) for row in rows], int(rooms[quota]), is_late)
        for quota, rows in members.items()
    ]
    whole = _Division([part.totals for part in parts], count, is_late)
    counts = np.zeros(len(problem), np.intp)
    for rows, part, number in zip(members.values(), parts, whole.shares(count), strict=True):
        counts[rows] = part.shares(number)
    return counts


def _totals(problem: Problem, row: int) -> Floats:
    """What 0, 1, 2 and so on instances cost on the row."""
    numbers = np.arange(problem.caps[row] + 1.0)
    totals: Floats = problem.base[row] * numbers + problem.slope * numbers * (numbers + 1) / 2
    return totals


class _Division:
    """The cheapest way to divide each number up to `most` among takers, given their totals."""

    def __init__(self, takers: Sequence[Floats], most: int, is_late: Callable[[], bool]) -> None:
        most = min(most, sum(len(totals) - 1 for totals in takers))
        # What a taker gets when this many are left for it and the later ones.
        self._choices = np.zeros((len(takers), most + 1), np.int16)
        self.totals: Floats = np.append(0.0, np.full(most, np.inf))
        for choices, totals in zip(self._choices[::-1], takers[::-1], strict=True):
            if is_late():
                raise _OutOfTime
            later = self.totals.copy()
            for number, total in enumerate(totals[1 : most + 1].tolist(), 1):
                offer, best = later[:-number] + total, self.totals[number:]
                choices[number:][offer <= best + _TIE] = number  # a tie favours the earlier taker
                np.minimum(best, offer, out=best)

    def shares(self, number: int) -> list[int]:
        shares = []
        for choices in self._choices:
            shares.append(int(choices[number]))
            number -= shares[-1]
        return shares
