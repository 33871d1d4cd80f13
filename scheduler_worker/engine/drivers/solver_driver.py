"""The batch solver's way to choose: all the instances of a request at once."""

import random

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.catalogue import Catalogue
from scheduler_worker.engine.drivers.batch import Batch, fits_the_model
from scheduler_worker.engine.drivers.driver import ENFORCERS
from scheduler_worker.engine.drivers.filter_driver import (
    SequentialDriver,
    load_filters_and_weighers,
)
from scheduler_worker.engine.drivers.solver_plugins import Algorithm, TotalCost, load_constraints
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.filters.rules import Together
from scheduler_worker.engine.guard import applicable
from scheduler_worker.engine.ranking import Ranking
from scheduler_worker.engine.solver.racks import TenantRackConstraint
from scheduler_worker.engine.standings import Standings
from scheduler_worker.model.decision import SHOWN, Decision, Ranked
from scheduler_worker.model.policies import Policy
from scheduler_worker.plugin import Column, Plugin, Request, Search


class SolverDriver(SequentialDriver):
    """Solves for a whole batch at once, if the solver's model can express the request.

    The instances of any other request are placed one at a time, each on the cheapest node.
    """

    enforcers = ENFORCERS | {
        Policy.AFFINITY: "ServerGroupAffinityConstraint",
        Policy.ANTI_AFFINITY: "ServerGroupAntiAffinityConstraint",
        Policy.AGGREGATE_AFFINITY: "ServerGroupAggregateAffinityConstraint",
        Policy.AGGREGATE_ANTI_AFFINITY: "ServerGroupAggregateAntiAffinityConstraint",
    }

    def __init__(self, catalogue: Catalogue, rng: random.Random) -> None:
        filters, _ = load_filters_and_weighers(catalogue)
        self._algorithm = Algorithm(catalogue)
        self._total_cost = TotalCost(catalogue)
        super().__init__(catalogue, load_constraints(catalogue, filters), [self._total_cost])

    @property
    def plugins(self) -> list[Plugin]:
        return [*super().plugins, *self._total_cost.costs]

    def chain(self, request: Request) -> FilterChain:
        constraints = [
            each.informed_by(self._room_and_price)
            if isinstance(each, TenantRackConstraint)
            else each
            for each in self._filters_for(request)
        ]
        return FilterChain.of(
            request, constraints, forcing_skips=False, last_checks=self.last_checks
        )

    def _room_and_price(self, search: Search) -> tuple[Column, Column]:
        """Returns how many instances each node can take, and what the next one would cost there."""
        chain = self.chain(search.request)
        room = chain.room(search)
        for each in chain.couplings(search):
            if isinstance(each, Together):
                # Under affinity, a domain that cannot hold the whole request is of no use.
                room[~each.has_room_for_all(room)] = 0
        return room, self._total_cost.line(search).first

    def shares(self, search: Search) -> dict[str, Column]:
        lines = self._total_cost.lines(search)
        return {name: -line.first[search.candidates] for name, line in lines.items()}

    def _place(self, booking: Booking, chain: FilterChain, search: Search) -> Decision:
        if not self._is_for_the_solver(chain, search):
            return super()._place(booking, chain, search)
        steps = chain.narrow(search)
        if not search.candidates.any():
            return Decision.refused(chain.refusal(steps, search))
        batch = Batch(chain, search)
        nodes = batch.nodes(self._algorithm.solve(batch.problem(self._total_cost.line(search))))
        if len(nodes) < len(booking.request.instance_uuids):
            return batch.refusal(steps)

        leaders = self._leaders(None, search)
        self._claim(nodes, booking, chain, search)
        runners_up = None
        if self._wants_alternates(chain, search):
            chain.narrow(search)
            runners_up = Ranking.of(self.weighers, search)
        return self._placed(steps, leaders, runners_up, chain, search)

    def _leaders(self, ranking: Ranking | None, search: Search) -> tuple[Ranked, ...]:
        """Lists the best nodes with each cost's share. A `Ranking` knows only the costs' sum."""
        is_wanted = search.request.wants_ranking
        return tuple(Standings(search, self.shares).top(SHOWN)) if is_wanted else ()

    def _is_for_the_solver(self, chain: FilterChain, search: Search) -> bool:
        request = search.request
        return (
            len(request.instance_uuids) > 1
            # Instances that already have a node or a claim are not interchangeable.
            and not search.earlier
            and not any(map(search.fleet.locate, request.instance_uuids))
            and all(cost.judges_batches for cost in applicable(self._total_cost.costs, request))
            and fits_the_model(chain, search)
        )
