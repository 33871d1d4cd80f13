"""Finds the solver's constraints, costs and algorithm by the names in the config file."""

import time
from collections.abc import Sequence

import numpy as np

from scheduler_worker.engine.catalogue import (
    CONSTRAINTS,
    Catalogue,
    entry_points,
    last_part,
    unknown,
)
from scheduler_worker.engine.guard import applicable, ask, checked_column
from scheduler_worker.engine.solver.constraints import BUILT_IN
from scheduler_worker.engine.solver.costs import Cost, Line, SoftPolicyCost
from scheduler_worker.engine.solver.exact import fill_optimally
from scheduler_worker.engine.solver.fast import fill_cheapest
from scheduler_worker.engine.solver.problem import DECIMALS, Ints, Problem
from scheduler_worker.engine.solver.racks import TenantRackConstraint
from scheduler_worker.engine.solver.solve import solve
from scheduler_worker.engine.weighers import server_groups
from scheduler_worker.model.options import is_set
from scheduler_worker.plugin import Column, Filter, Search, Weigher

COSTS = "scheduler_worker.costs"

_SOFT_POLICY_WEIGHERS = (
    server_groups.ServerGroupSoftAffinityWeigher,
    server_groups.ServerGroupSoftAntiAffinityWeigher,
    server_groups.ServerGroupAggregateSoftAffinityWeigher,
    server_groups.ServerGroupAggregateSoftAntiAffinityWeigher,
)
_IS_EXACT = {"FastSolver": False, "ExactSolver": True, "PulpSolver": True}


class Algorithm:
    """The solver that `scheduler_host_solver` names: the fast one or the exact one."""

    def __init__(self, catalogue: Catalogue) -> None:
        conf = catalogue.conf
        name = last_part(conf.solver_scheduler.scheduler_host_solver)
        if name not in _IS_EXACT:
            catalogue.faults.append(unknown("solver", name, _IS_EXACT))
        self._is_exact = _IS_EXACT.get(name)
        # The solver runs with the ledger locked,
        # so it must end well before other calls give up waiting.
        self._time_limit: float = min(
            conf.solver_scheduler.pulp_solver_timeout_seconds, conf.ledger.timeout / 2
        )

    def solve(self, problem: Problem) -> Ints:
        if not self._is_exact:
            return solve(problem, fill_cheapest)
        deadline = time.monotonic() + self._time_limit
        return solve(
            problem, lambda part: fill_optimally(part, lambda: time.monotonic() >= deadline)
        )


class TotalCost(Weigher):
    """The sum of the costs.

    As a weigher, it prefers the node where the next instance is cheapest.
    """

    policies = tuple(policy for weigher in _SOFT_POLICY_WEIGHERS for policy in weigher.policies)

    def __init__(self, catalogue: Catalogue) -> None:
        names = catalogue.conf.solver_scheduler.scheduler_solver_costs
        self.costs: list[Cost] = catalogue.build(names, COSTS, Cost, "cost")
        self.costs += (SoftPolicyCost(weigher(catalogue.conf)) for weigher in _SOFT_POLICY_WEIGHERS)

    def lines(self, search: Search) -> dict[str, Line]:
        def checked_line(cost: Cost) -> Line:
            base, slope = cost.line(search)
            return Line(checked_column(base, search), slope)

        costs = applicable(self.costs, search.request)
        return {cost.name: ask(cost, checked_line, cost) for cost in costs}

    def line(self, search: Search) -> Line:
        lines = self.lines(search).values()
        base = sum((line.base for line in lines), np.zeros(len(search.fleet)))
        return Line(base, sum(line.slope for line in lines))

    def weigh(self, search: Search) -> Column:
        prices = self.line(search).first
        largest = float(np.abs(prices).max(initial=0))
        return (prices / -(largest or 1)).round(DECIMALS)


def load_constraints(catalogue: Catalogue, enabled_filters: Sequence[Filter]) -> list[Filter]:
    """Builds the listed constraints. If a config file lists only filters, those stay in force."""
    conf, constraints = catalogue.conf, []
    for name in conf.solver_scheduler.scheduler_solver_constraints:
        if last_part(name) not in entry_points(CONSTRAINTS) and catalogue.has_filter(name):
            constraints += catalogue.filters([name])
        else:
            constraints += catalogue.build([name], CONSTRAINTS, Filter, "constraint")
    constraints = list({type(each): each for each in constraints}.values())

    if is_set(conf, "filter_scheduler", "enabled_filters"):
        left_out = [
            each
            for each in enabled_filters
            if not any(isinstance(constraint, type(each)) for constraint in constraints)
        ]
        if is_set(conf, "solver_scheduler", "scheduler_solver_constraints"):
            _report_left_out(left_out, catalogue)
        else:
            constraints += left_out
    return sorted(constraints, key=lambda each: isinstance(each, TenantRackConstraint))


def _report_left_out(left_out: Sequence[Filter], catalogue: Catalogue) -> None:
    """Complains of enabled filters that the solver will not run.

    If the filter exists as a constraint too, the operator may have left it out on purpose, so that
    is only a warning. Any other filter would stop being enforced unnoticed, which is a fault.
    """
    offered = {each.__base__ for each in BUILT_IN.values()}
    for each in left_out:
        complaint = (
            f"{each.name} is in [filter_scheduler] enabled_filters, but the solver runs only "
            "[solver_scheduler] scheduler_solver_constraints: add it there, or remove it"
        )
        if type(each) in offered:
            catalogue.warnings.append(complaint)
        else:
            catalogue.faults.append(complaint)
