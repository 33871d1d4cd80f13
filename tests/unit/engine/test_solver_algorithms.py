"""The two solvers on plain arrays, against brute force and against a walk over the whole table."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_worker.engine.solver import exact
from scheduler_worker.engine.solver.fast import fill_cheapest
from scheduler_worker.engine.solver.problem import Problem, Quotas
from scheduler_worker.engine.solver.pruning import prune
from scheduler_worker.engine.solver.solve import solve


def fill_optimally(problem):
    return exact.fill_optimally(problem, is_late=lambda: False)


BOTH = pytest.mark.parametrize("fill", [fill_cheapest, fill_optimally])
STACKING = Problem(4, np.array([4, 2, 1]), np.array([1, 0.5, 0.25]), -0.25, Quotas.unlimited(3, 4))


@st.composite
def problems(draw, quotas=True, domains=True, most_rows=6, most=7):
    """Prices are tenths, so that there are many ties and they are not exact in floating point."""
    rows, count = draw(st.integers(0, most_rows)), draw(st.integers(1, most))

    def column(low, high, size=rows):
        return np.array(draw(st.lists(st.integers(low, high), min_size=size, max_size=size)), int)

    is_shared = quotas and draw(st.booleans())
    return Problem(
        count=count,
        caps=column(0, 4),
        base=column(-6, 6) / 10,
        slope=draw(st.integers(-4, 2)) / 10,
        quotas=Quotas(column(0, 2), column(0, 6, 3))
        if is_shared
        else Quotas.unlimited(rows, count),
        domains=column(0, 2) if domains and draw(st.booleans()) else None,
    )


def is_allowed(problem, counts):
    used = [row for row, number in enumerate(counts) if number]
    if any(not 0 <= number <= cap for number, cap in zip(counts, problem.caps, strict=True)):
        return False
    if problem.domains is not None and len({problem.domains[row] for row in used}) > 1:
        return False
    of_row, limits = problem.quotas
    return all(
        sum(counts[row] for row in used if of_row[row] == quota) <= left
        for quota, left in enumerate(limits)
    )


def price(problem, row, k):
    """Return the price of the k-th instance on the row, in whole tenths."""
    return round(10 * (problem.base[row] + problem.slope * k))


def total(problem, counts):
    return sum(price(problem, row, k + 1) for row, n in enumerate(counts) for k in range(n))


def answers(problem):
    every = itertools.product(*(range(cap + 1) for cap in problem.caps))
    return [each for each in every if sum(each) == problem.count and is_allowed(problem, each)]


@settings(max_examples=800)
@given(problems())
def test_the_exact_solver_costs_what_brute_force_does(problem):
    counts, possible = solve(problem, fill_optimally), answers(problem)
    assert (counts.sum() == problem.count) == bool(possible)
    if possible:
        assert total(problem, counts) == min(total(problem, each) for each in possible)


@settings(max_examples=300)
@given(problems(quotas=False, domains=False))
def test_the_exact_solver_gives_more_to_earlier_rows_in_a_tie(problem):
    if possible := answers(problem):
        best = max(possible, key=lambda counts: (-total(problem, counts), counts))
        assert tuple(solve(problem, fill_optimally)) == best


@settings(max_examples=400)
@given(problems(domains=False, most_rows=20, most=15))
def test_the_fast_solver_equals_a_walk_over_the_whole_table(problem):
    entries = [(row, k) for row, cap in enumerate(problem.caps) for k in range(1, cap + 1)]
    counts = [0] * len(problem)
    for row, k in sorted(entries, key=lambda each: (price(problem, *each), each)):
        raised = [*counts[:row], k, *counts[row + 1 :]]
        if k > counts[row] and sum(raised) <= problem.count and is_allowed(problem, raised):
            counts = raised
    assert solve(problem, fill_cheapest).tolist() == counts


@BOTH
@settings(max_examples=200)
@given(problem=problems(most_rows=20, most=15))
def test_both_solvers_stay_within_every_cap(fill, problem):
    counts = solve(problem, fill)
    assert counts.sum() <= problem.count
    assert is_allowed(problem, counts)


@pytest.mark.parametrize("slope", [-0.01, 0.01])
def test_few_of_many_rows_are_worth_considering(slope):
    rng = np.random.default_rng(0)
    caps, base = rng.integers(0, 101, 10_000), rng.random(10_000)
    problem = Problem(100, caps, base, slope, Quotas.unlimited(10_000, 100))
    rows, _ = prune(problem)
    assert 100 <= len(rows) <= 100 * (1 + math.log(100))


def test_the_fast_solver_answers_at_the_time_limit():
    assert fill_optimally(STACKING).tolist() == [1, 2, 1]
    assert exact.fill_optimally(STACKING, is_late=lambda: True).tolist() == [4, 0, 0]


def test_the_fast_solver_answers_if_the_table_would_be_too_large(monkeypatch):
    monkeypatch.setattr(exact, "MAX_ENTRIES", 11)
    assert fill_optimally(STACKING).tolist() == [4, 0, 0]


@BOTH
def test_the_size_of_the_prices_does_not_matter(fill):
    for factor in (1e-15, 1e15):
        scaled = dataclasses.replace(
            STACKING, base=STACKING.base * factor, slope=STACKING.slope * factor
        )
        assert solve(scaled, fill).tolist() == solve(STACKING, fill).tolist()
