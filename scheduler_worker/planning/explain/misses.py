"""Finds which steps refuse which nodes, and which nodes come closest to passing."""

import contextlib
import dataclasses

import numpy as np

from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.guard import ask, passing
from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.model.value import Value
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Search


class Reason(Value, frozen=True):
    step: str
    reason: str


class Miss(Value, frozen=True):
    """A refused node, with the reason of each step that refuses it."""

    host: str
    nodename: str
    reasons: list[Reason]


class Verdicts:
    """Narrows the search as the chain does, and remembers which nodes each step refused.

    With `thorough`, a step also judges the nodes that earlier steps removed. Without it, only the
    nodes that were the last to be removed are remembered. The chain's `vetoer` also refuses the
    nodes that are `vetoed`.
    """

    def __init__(
        self, chain: FilterChain, search: Search, thorough: bool = True, vetoed: Mask | None = None
    ) -> None:
        self._fleet = search.fleet
        self.refused: dict[Filter, Mask] = {}
        # A step's reasons may depend on the search as the step saw it, so a copy is kept for each.
        self._seen_by: dict[Filter, Search] = {}
        for step in chain.steps:
            self._seen_by[step] = dataclasses.replace(search)
            refused = _refused_by(step, search)
            if vetoed is not None and step is chain.vetoer:
                refused |= vetoed
            if thorough:
                others = dataclasses.replace(search, candidates=~search.candidates)
                # A plug-in may rely on the steps before it, and fail on a node that they removed.
                with contextlib.suppress(SchedulerError):
                    refused |= _refused_by(step, others)
            elif refused.any():
                # The nodes that got this far came closer than those that earlier steps refused.
                self.refused.clear()
            self.refused[step] = refused
            search.candidates = search.candidates & ~refused

    def miss(self, node: HostState) -> Miss:
        reasons = [
            Reason(step.name, ask(step, step.why_not, node, self._seen_by[step]))
            for step, refused in self.refused.items()
            if refused[node.row]
        ]
        return Miss(node.host, node.nodename, reasons)

    def nearest(self, count: int, among: Mask | None = None) -> list[Miss]:
        """Returns the refused nodes that fail the fewest steps, the smallest shortfall first."""
        failures = self._failures()
        shortfall = np.zeros(len(failures))
        for step, refused in self.refused.items():
            shortfall += refused * self._shortfall(step)
        rows = np.flatnonzero((failures > 0) & (True if among is None else among))
        order = np.lexsort((self._fleet.name_rank[rows], shortfall[rows], failures[rows]))
        return [self.miss(self._fleet.nodes[row]) for row in rows[order[:count]].tolist()]

    def refused_only_by(self, step: Filter) -> Mask:
        only: Mask = self.refused[step] & (self._failures() == 1)
        return only

    def _failures(self) -> Column:
        failures = np.zeros(len(self._fleet))
        for refused in self.refused.values():
            failures += refused
        return failures

    def _shortfall(self, step: Filter) -> Column | float:
        """Returns the share of the step's resource that each node lacks, or 1 for other steps."""
        # The check of a resource has the name of its resource class.
        if needed := self._seen_by[step].request.demand.resources.get(step.name):
            return 1 - np.minimum(self._fleet.resource_usage(step.name).largest / needed, 1)
        return 1.0


def _refused_by(step: Filter, search: Search) -> Mask:
    if not search.candidates.any():
        return search.candidates.copy()
    return search.candidates & ~passing(step, search)
