"""Solves a whole problem with either solver."""

import dataclasses
from collections.abc import Callable

import numpy as np

from scheduler_worker.engine.solver.problem import DECIMALS, Floats, Ints, Problem
from scheduler_worker.engine.solver.pruning import prune

# Answers a problem that has no teams.
Fill = Callable[[Problem], Ints]

# The bisection leaves a bound on the mean price good to this many decimals.
_BISECTIONS, _BOUND_DECIMALS = 42, 9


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
    is_roomy = np.bincount(teams, problem.caps) >= problem.count
    usable = np.flatnonzero(is_roomy[teams] & (problem.caps > 0))
    _, first_rows, team_of = np.unique(teams[usable], return_index=True, return_inverse=True)
    bounds = _lower_bounds(problem.only(usable), team_of) / problem.count

    best, best_price = np.zeros(len(problem), np.intp), np.inf
    for team in np.lexsort((first_rows, bounds.round(_BOUND_DECIMALS))).tolist():
        if bounds[team] >= best_price - 10.0**-_BOUND_DECIMALS:
            break
        rows = usable[team_of == team]
        own = problem.only(rows)
        counts = _fill_pruned(own, fill)
        price = round(own.price(counts) / problem.count, DECIMALS)
        if counts.sum() == problem.count and price < best_price:
            best[:], best_price = 0, price
            best[rows] = counts
    return best


def _lower_bounds(problem: Problem, team_of: Ints) -> Floats:
    """For each team, a total that its answer cannot undercut.

    Offer a reward for each instance and let every row take as many as suits it. What they pay
    net, plus the reward for `count`, is such a total. It is highest where they take `count`
    between them, and that reward is found by bisection for all the teams at once.
    """
    base, slope, caps = problem.base, problem.slope, problem.caps.astype(np.float64)
    mean_when_full = base + slope * (caps + 1) / 2

    def taken(rewards: Floats) -> Floats:
        if slope > 0:
            return np.minimum(np.maximum(np.floor((rewards - base) / slope), 0), caps)
        return np.where(mean_when_full < rewards, caps, 0.0)

    rewards = np.zeros(team_of.max(initial=-1) + 1)
    for step in 0.5 ** np.arange(_BISECTIONS):
        is_short = np.bincount(team_of, taken(rewards[team_of])) < problem.count
        rewards += step * (2 * is_short - 1)
    counts = taken(rewards[team_of])
    net = counts * (base + slope * (counts + 1) / 2 - rewards[team_of])
    bounds: Floats = np.bincount(team_of, net) + rewards * problem.count
    return bounds
