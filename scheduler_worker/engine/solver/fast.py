"""FastSolver, a greedy solver that keeps taking the cheapest entry that still fits.

The entry (row, k) has the price of the k-th instance on the row. Taking it brings the row up to k
instances.
"""

import heapq

import numpy as np

from scheduler_worker.engine.solver.problem import DECIMALS, Ints, Problem


def fill_cheapest(problem: Problem) -> Ints:
    """Return how many instances each row gets. The sum is below `count` if they do not all fit."""
    base, slope, caps = problem.base.tolist(), problem.slope, problem.caps.tolist()
    quota_of, quota_left = problem.quotas.of_row.tolist(), problem.quotas.limits.tolist()
    counts, left = [0] * len(problem), problem.count

    def headroom(row: int) -> int:
        return min(left, int(caps[row] - counts[row]), int(quota_left[quota_of[row]]))

    def cheapest_entry(row: int) -> tuple[float, int, int]:
        # Where the price falls with k, the cheapest entry of a row is the last one that fits.
        more = headroom(row) if slope < 0 else 1
        return round(base[row] + slope * (counts[row] + more), DECIMALS), row, more

    entries = [cheapest_entry(row) for row in range(len(problem)) if headroom(row)]
    heapq.heapify(entries)
    while entries and left:
        _, row, more = heapq.heappop(entries)
        if more <= headroom(row):
            counts[row] += more
            quota_left[quota_of[row]] -= more
            left -= more
        if headroom(row):
            heapq.heappush(entries, cheapest_entry(row))
    return np.array(counts, np.intp)
