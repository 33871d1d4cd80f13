"""Solves a problem with either solver, after pruning it and choosing an affinity domain."""

import dataclasses
from collections.abc import Callable

import numpy as np

from scheduler_worker.engine.solver.problem import DECIMALS, Floats, Ints, Problem
from scheduler_worker.engine.solver.pruning import prune

# A Fill is a solver for problems that have no affinity domains.
Fill = Callable[[Problem], Ints]

# After this many bisections, the bound on the mean price is accurate to this many decimals.
_BISECTIONS, _BOUND_DECIMALS = 42, 9


def solve(problem: Problem, fill: Fill) -> Ints:
    """Return how many instances each row gets. The sum is below `count` if they do not all fit."""
    problem = problem.scaled()
    if problem.domains is None:
        return _fill_pruned(problem, fill)
    return _in_best_domain(dataclasses.replace(problem, domains=None), problem.domains, fill)


def _fill_pruned(problem: Problem, fill: Fill) -> Ints:
    rows, pruned = prune(problem)
    counts = np.zeros(len(problem), np.intp)
    counts[rows] = fill(pruned)
    return counts


def _in_best_domain(problem: Problem, domains: Ints, fill: Fill) -> Ints:
    """Place the whole batch in the one domain where it costs least, by branch and bound.

    Domains are solved in the order of their lower bounds, until none can beat the best so far.
    """
    is_large_enough = np.bincount(domains, problem.caps) >= problem.count
    usable = np.flatnonzero(is_large_enough[domains] & (problem.caps > 0))
    _, first_rows, domain_of = np.unique(domains[usable], return_index=True, return_inverse=True)
    bounds = _lower_bounds(problem.only(usable), domain_of) / problem.count

    best, best_price = np.zeros(len(problem), np.intp), np.inf
    for domain in np.lexsort((first_rows, bounds.round(_BOUND_DECIMALS))).tolist():
        if bounds[domain] >= best_price - 10.0**-_BOUND_DECIMALS:
            break
        rows = usable[domain_of == domain]
        own = problem.only(rows)
        counts = _fill_pruned(own, fill)
        price = round(own.price(counts) / problem.count, DECIMALS)
        if counts.sum() == problem.count and price < best_price:
            best[:], best_price = 0, price
            best[rows] = counts
    return best


def _lower_bounds(problem: Problem, domain_of: Ints) -> Floats:
    """Return a lower bound on the total cost in each domain, by Lagrangian relaxation.

    Drop the rule that the rows take `count` instances in all. Instead, pay a reward for each
    instance, and let each row take the number that minimises its cost less its rewards. The sum of
    those net costs, plus `count` rewards, is a lower bound for any reward. It is tightest when the
    rows take `count` in all, and bisection finds that reward for every domain at once.
    """
    base, slope, caps = problem.base, problem.slope, problem.caps.astype(np.float64)
    mean_when_full = base + slope * (caps + 1) / 2

    def taken(rewards: Floats) -> Floats:
        if slope > 0:
            return np.minimum(np.maximum(np.floor((rewards - base) / slope), 0), caps)
        return np.where(mean_when_full < rewards, caps, 0.0)

    rewards = np.zeros(domain_of.max(initial=-1) + 1)
    for step in 0.5 ** np.arange(_BISECTIONS):
        is_short = np.bincount(domain_of, taken(rewards[domain_of])) < problem.count
        rewards += step * (2 * is_short - 1)
    counts = taken(rewards[domain_of])
    net = counts * (base + slope * (counts + 1) / 2 - rewards[domain_of])
    bounds: Floats = np.bincount(domain_of, net) + rewards * problem.count
    return bounds
