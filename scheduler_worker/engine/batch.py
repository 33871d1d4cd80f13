"""A request as the solver's arrays: what the constraints allow, and why that may be too little."""

import numpy as np

from scheduler_worker.engine.blame import blame
from scheduler_worker.engine.funnel import Funnel
from scheduler_worker.filters.base import Bond, SteeringFilter
from scheduler_worker.plugin import Filter, HostState, Search
from scheduler_worker.solver.costs import Line
from scheduler_worker.solver.problem import Ints, Problem, Quotas


def fits_the_model(funnel: Funnel, search: Search) -> bool:
    """Whether a cap for each node, and one bond over disjoint domains, say all that steps ask."""
    bonds: list[Bond] = []
    for step in funnel.steps:
        if step.once_per_request:
            continue
        with blame(step):
            if not step.has_exact_capacity(search.request):
                return False
            if isinstance(step, SteeringFilter):
                own = step.bonds(search)
                if not own and step.couples_nodes(search):
                    return False
                bonds += own
    return len(bonds) <= 1 and not any(bond.domains.overlap for bond in bonds)


class Batch:
    """Its rows are the search's candidates, in the order of their names."""

    def __init__(self, funnel: Funnel, search: Search) -> None:
        self._funnel = funnel
        self._search = search
        self._count = len(search.request.instance_uuids)
        rows = np.flatnonzero(search.candidates)
        self._rows = rows[np.argsort(search.fleet.name_rank[rows])]
        self._bonds = funnel.bonds(search)

    def problem(self, prices: Line) -> Problem:
        rows, count = self._rows, self._count
        caps = np.clip(self._funnel.room(self._search)[rows], 0, count).astype(np.intp)
        quotas, teams = Quotas.unlimited(len(rows), count), None
        for _, bond in self._bonds:
            if bond.free is None:
                teams = self._domain_of_rows(bond)
            else:
                room = np.minimum(bond.free, count).astype(np.intp)
                quotas = Quotas(self._domain_of_rows(bond), room)
        return Problem(count, caps, prices.base[rows], prices.slope, quotas, teams)

    def nodes(self, counts: Ints) -> list[HostState]:
        """A node for each instance."""
        nodes = self._search.fleet.nodes
        return [nodes[row] for row in np.repeat(self._rows, counts).tolist()]

    def bottleneck(self) -> tuple[Filter, int]:
        """For a batch that does not fit, the step that makes it so and how many it allows."""
        room = np.where(self._search.candidates, np.inf, 0.0)
        for step in self._funnel.steps:
            if not step.once_per_request:
                room = np.minimum(room, np.maximum(np.floor(step.capacity(self._search)), 0))
                if room.sum() < self._count:
                    return step, int(room.sum())
        ((binding, _),) = self._bonds
        return binding, int(binding.total(self._search, room) or 0)

    def _domain_of_rows(self, bond: Bond) -> Ints:
        numbers = np.arange(bond.domains.size, dtype=np.float64)
        return bond.domains.gather(numbers)[self._rows].astype(np.intp)
