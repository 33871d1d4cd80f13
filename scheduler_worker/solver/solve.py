"""Solves a whole problem with either solver."""

import dataclasses
from collections.abc import Callable

import numpy as np

from scheduler_worker.solver.problem import DECIMALS, Floats, Ints, Problem
from scheduler_worker.solver.pruning import prune

# Answers a problem that has no teams.
Fill = Callable[[Problem], Ints]


def solve(problem: Problem, fill: Fill) -> Ints:
    """How many instances each row gets. They add up to less than `count` if it cannot be met."""
    problem = problem.scaled()
    if problem.teams is None:
        return _fill_pruned(problem, fill)
    return _in_best_team(dataclasses.replace(problem, teams=None), problem.teams, fill)


def _fill_pruned(problem: Problem, fill: Fill) -> Ints:
    rows, pruned = prune(problem)
    counts = np.zeros(len(problem), np.intp)
    counts[rows] = fill(pruned)
    return counts


def _in_best_team(problem: Problem, teams: Ints, fill: Fill) -> Ints:
    """Try the teams that have the room, most promising first, while one might still be cheaper."""
    usable = np.flatnonzero(problem.caps)
    by_team = usable[np.argsort(teams[usable], kind="stable")]
    starts = np.flatnonzero(np.diff(teams[by_team], prepend=-1))
    sizes = np.diff(starts, append=len(by_team))
    bounds = _lowest_prices(problem, np.minimum.reduceat(problem.base[by_team], starts), sizes)
    roomy = np.flatnonzero(np.add.reduceat(problem.caps[by_team], starts) >= problem.count)

    best, best_price = np.zeros(len(problem), np.intp), np.inf
    for team in roomy[np.lexsort((by_team[starts[roomy]], bounds[roomy]))].tolist():
        if bounds[team] >= best_price:
            break
        rows = by_team[starts[team] : starts[team] + sizes[team]]
        own = problem.only(rows)
        counts = _fill_pruned(own, fill)
        price = round(own.price(counts) / problem.count, DECIMALS)
        if counts.sum() == problem.count and price < best_price:
            best[:], best_price = 0, price
            best[rows] = counts
    return best


def _lowest_prices(problem: Problem, cheapest: Floats, sizes: Ints) -> Floats:
    """The mean price of an instance, if all of a team's rows were its cheapest and had no caps."""
    per_row = problem.count if problem.slope < 0 else np.maximum(problem.count / sizes, 1)
    return np.round(cheapest + problem.slope * (per_row + 1) / 2, DECIMALS)
