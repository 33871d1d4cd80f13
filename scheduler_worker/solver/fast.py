"""FastSolver: take the cheapest cell (row, k) that still fits, again and again."""

import heapq

import numpy as np

from scheduler_worker.solver.problem import DECIMALS, Ints, Problem


def fill_cheapest(problem: Problem) -> Ints:
    """How many each row gets. That is fewer than `count` in all if there is no more room."""
    base, slope, caps = problem.base.tolist(), problem.slope, problem.caps.tolist()
    quota_of, quota_room = problem.quotas.of_row.tolist(), problem.quotas.room.tolist()
    counts, left = [0] * len(problem), problem.count

    def room(row: int) -> int:
        return min(left, int(caps[row] - counts[row]), int(quota_room[quota_of[row]]))

    def cheapest_cell(row: int) -> tuple[float, int, int]:
        # Where the price falls with k, the cheapest cell of a row is the last one that fits.
        more = room(row) if slope < 0 else 1
        return round(base[row] + slope * (counts[row] + more), DECIMALS), row, more

    cells = [cheapest_cell(row) for row in range(len(problem)) if room(row)]
    heapq.heapify(cells)
    while cells and left:
        _, row, more = heapq.heappop(cells)
        if more <= room(row):
            counts[row] += more
            quota_room[quota_of[row]] -= more
            left -= more
        if room(row):
            heapq.heappush(cells, cheapest_cell(row))
    return np.array(counts, np.intp)
