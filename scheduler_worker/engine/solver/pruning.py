"""Drops the rows that an optimal answer does not need, before the solvers loop over rows."""

import dataclasses

import numpy as np

from scheduler_worker.engine.solver.problem import DECIMALS, Ints, Problem, Quotas


def prune(problem: Problem) -> tuple[Ints, Problem]:
    """Return the rows that are worth considering, and the problem restricted to them."""
    caps = _useful_caps(problem)
    rows = np.flatnonzero(caps)
    problem = dataclasses.replace(problem, caps=caps).only(rows)
    of_row, limits = problem.quotas
    wanted = np.minimum(np.bincount(of_row, problem.caps, len(limits)), problem.count)
    if len(limits) == 1 or (wanted > limits).any():
        return rows, problem

    # The remaining rows cannot exceed any quota. So the quotas can be dropped, and a second pass
    # can compare rows that were in different quotas.
    unlimited = Quotas.unlimited(len(rows), problem.count)
    fewer, problem = prune(dataclasses.replace(problem, quotas=unlimited))
    return rows[fewer], problem


def _useful_caps(problem: Problem) -> Ints:
    """Return the most instances that an optimal answer could give each row.

    If a row gets n instances, then every cheaper row of the same quota that could take n gets at
    least n, or swapping the two would lower the cost. So the r-th cheapest of those rows gets at
    most 1/r of the instances. However many rows there are, that leaves about `count * ln(count)` of
    them for each quota.
    """
    quota, limits = problem.quotas
    to_give = np.minimum(limits, problem.count)[quota]
    caps = np.minimum(problem.caps, to_give)
    by_price = np.lexsort((problem.base.round(DECIMALS), quota))
    caps_by_price = caps[by_price]

    useful = np.zeros(len(problem), np.intp)
    if problem.slope >= 0:
        # When prices do not fall, a row is used only after every cheaper row, whatever their caps.
        rows = by_price[caps_by_price > 0]
        useful[rows] = caps[rows] * (_ranks_in_runs(quota[rows]) <= to_give[rows])
        return useful

    previous = 0
    for level in (np.flatnonzero(np.bincount(caps)[1:]) + 1).tolist():
        places = np.flatnonzero(caps_by_price >= level)
        if len(limits) == 1:
            rows = by_price[places[: problem.count // (previous + 1)]]
            ranks = np.arange(1, len(rows) + 1)
        else:
            rows = by_price[places]
            ranks = _ranks_in_runs(quota[rows])
        most = np.minimum(level, to_give[rows] // ranks)
        useful[rows[most > previous]] = most[most > previous]
        previous = level
    return useful


def _ranks_in_runs(codes: Ints) -> Ints:
    """Number the entries 1, 2, 3 and so on, starting again wherever the code changes."""
    places = np.arange(len(codes))
    starts = np.where(np.diff(codes, prepend=-1), places, 0)
    return places - np.maximum.accumulate(starts) + 1
