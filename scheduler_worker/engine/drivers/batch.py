"""Turns a request into the solver's arrays, and the solver's answer into nodes or a refusal."""

import numpy as np

from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.filters.rules import Apart, Rule, Together
from scheduler_worker.engine.guard import ask, capacity_under
from scheduler_worker.engine.solver.costs import Line
from scheduler_worker.engine.solver.problem import Ints, Problem, Quotas
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.refusal import Refusal, Step
from scheduler_worker.plugin import Filter, HostState, Search


def fits_the_model(chain: FilterChain, search: Search) -> bool:
    """Whether the solver can express all that the steps ask.

    It knows a cap for each node, and at most one rule, whose domains must not overlap.
    """
    if not chain.has_exact_capacity(search.request):
        return False
    match [each for each, step in chain.couplings(search).items() if not step.once_per_request]:
        case []:
            return True
        case [Rule() as rule]:  # A quorum does not fit, since it also prefers empty domains.
            return type(rule) in (Together, Apart) and not rule.domains.overlap
    return False


class Batch:
    """One request for the solver. Its rows are the search's candidates, sorted by name."""

    def __init__(self, chain: FilterChain, search: Search) -> None:
        self._chain = chain
        self._search = search
        self._count = len(search.request.instance_uuids)
        rows = np.flatnonzero(search.candidates)
        self._rows = rows[np.argsort(search.fleet.name_rank[rows])]
        couplings = chain.couplings(search).items()
        self._rules = {each: step for each, step in couplings if isinstance(each, Rule)}

    def problem(self, prices: Line) -> Problem:
        rows, count = self._rows, self._count
        caps = np.clip(self._chain.room(self._search)[rows], 0, count).astype(np.intp)
        quotas, affinity_domains = Quotas.unlimited(len(rows), count), None
        for rule in self._rules:
            numbers = np.arange(rule.domains.size, dtype=np.float64)
            domain_of_rows = rule.domains.gather(numbers)[rows].astype(np.intp)
            if isinstance(rule, Apart):
                quotas = Quotas(domain_of_rows, np.minimum(rule.free(), count).astype(np.intp))
            else:
                affinity_domains = domain_of_rows
        return Problem(count, caps, prices.base[rows], prices.slope, quotas, affinity_domains)

    def nodes(self, counts: Ints) -> list[HostState]:
        """Returns a node for each instance, given how many the solver put on each row."""
        nodes = self._search.fleet.nodes
        return [nodes[row] for row in np.repeat(self._rows, counts).tolist()]

    def refusal(self, steps: list[Step]) -> Decision:
        culprit, room = self._bottleneck()
        last = Step(culprit.name, steps[-1].after, 0)
        refusal = Refusal(
            step=last,
            need=ask(culprit, culprit.requirement, self._search.request),
            counts=tuple(steps),
            wanted=self._count,
            placed=room,
            is_for_the_batch=True,
        )
        return Decision(steps=(*steps, last), refusal=refusal)

    def _bottleneck(self) -> tuple[Filter, int]:
        """For a batch that does not fit, the step that makes it so and how many it allows."""
        room = np.where(self._search.candidates, np.inf, 0.0)
        for step in self._chain.steps:
            if not step.once_per_request:
                room = np.minimum(room, np.floor(capacity_under(step, self._search)).clip(min=0))
                if room.sum() < self._count:
                    return step, int(room.sum())
        ((rule, step),) = self._rules.items()
        return step, int(rule.total(room) or 0)
