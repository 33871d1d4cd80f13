"""Drops the rows that no best answer uses, before anything is done row by row."""

import dataclasses

import numpy as np

from scheduler_worker.engine.solver.problem import DECIMALS, Ints, Problem, Quotas


def prune(problem: Problem) -> tuple[Ints, Problem]:
    """The rows worth considering, and the problem on those alone."""
    caps = _useful_caps(problem)
    rows = np.flatnonzero(caps)
    problem = dataclasses.replace(problem, caps=caps).only(rows)
    of_row, room = problem.quotas
    wanted = np.minimum(np.bincount(of_row, problem.caps, len(room)), problem.count)
    if len(room) == 1 or (wanted > room).any():
        return rows, problem

    # What is left cannot exhaust a quota, so rows of different quotas compete as well.
    unlimited = Quotas.unlimited(len(rows), problem.count)
    fewer, problem = prune(dataclasses.replace(problem, quotas=unlimited))
    return rows[fewer], problem


def _useful_caps(problem: Problem) -> Ints:
    """The most that a best answer could give each row.

    If a row gets n, so does every cheaper row of the same quota that could take n: otherwise
    the two could swap to advantage. So the r-th cheapest of them gets at most 1/r of what there
    is to give. Of any number of rows, that leaves about `count * ln(count)` for each quota.
    """
    quota, room = problem.quotas
    to_give = np.minimum(room, problem.count)[quota]
    caps = np.minimum(problem.caps, to_give)
    by_price = np.lexsort((problem.base.round(DECIMALS), quota))
    caps_by_price = caps[by_price]

    useful = np.zeros(len(problem), np.intp)
    if problem.slope >= 0:
        # A row is then opened only after every cheaper one, whatever their caps.
        rows = by_price[caps_by_price > 0]
        useful[rows] = caps[rows] * (_ranks_in_runs(quota[rows]) <= to_give[rows])
        return useful

    previous = 0
    for level in (np.flatnonzero(np.bincount(caps)[1:]) + 1).tolist():
        places = np.flatnonzero(caps_by_price >= level)
        if len(room) == 1:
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
    """1, 2, 3 and so on, starting again wherever the code changes."""
    places = np.arange(len(codes))
    starts = np.where(np.diff(codes, prepend=-1), places, 0)
    return places - np.maximum.accumulate(starts) + 1
