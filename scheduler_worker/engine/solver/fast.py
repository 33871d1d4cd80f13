"""FastSolver: take the cheapest entry (row, k) that still fits, again and again."""

import heapq

import numpy as np

from scheduler_worker.engine.solver.problem import DECIMALS, Ints, Problem


def fill_cheapest(problem: Problem) -> Ints:
    """How many each row gets. That is fewer than `count` in all if there is no more room."""
    base, slope, caps = problem.base.tolist(), problem.slope, problem.caps.tolist()
    quota_of, quota_room = problem.quotas.of_row.tolist(), problem.quotas.room.tolist()
    counts, left = [0] * len(problem), problem.count

    def room(row: int) -> int:
        return min(left, int(caps[row] - counts[row]), int(quota_room[quota_of[row]]))

    def cheapest_entry(row: int) -> tuple[float, int, int]:
        # Where the price falls with k, the cheapest entry of a row is the last one that fits.
        more = room(row) if slope < 0 else 1
        return round(base[row] + slope * (counts[row] + more), DECIMALS), row, more

    entries = [cheapest_entry(row) for row in range(len(problem)) if room(row)]
    heapq.heapify(entries)
    while entries and left:
        _, row, more = heapq.heappop(entries)
        if more <= room(row):
            counts[row] += more
            quota_room[quota_of[row]] -= more
            left -= more
        if room(row):
            heapq.heappush(entries, cheapest_entry(row))
    return np.array(counts, np.intp)
