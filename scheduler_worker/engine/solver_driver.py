"""The batch solver's way to choose: all the instances of a request at once."""

import random
from collections.abc import Sequence

from scheduler_worker.engine.batch import Batch, fits_the_model
from scheduler_worker.engine.blame import blame
from scheduler_worker.engine.catalogue import Catalogue
from scheduler_worker.engine.filter_driver import FilterDriver
from scheduler_worker.engine.funnel import Funnel, applicable
from scheduler_worker.engine.ranking import Ranking
from scheduler_worker.engine.solver_plugins import Algorithm, TotalCost, load_constraints
from scheduler_worker.hosts.table import Rows
from scheduler_worker.hosts.trial import Trial
from scheduler_worker.model.decision import Decision, Step
from scheduler_worker.plugin import Column, Plugin, Request, Search
from scheduler_worker.solver.racks import Offers, TenantRackConstraint

_EARLIER_NODES = object()


class SolverDriver(FilterDriver):
    """What the solver's model cannot express is placed in turn, each on the cheapest node."""

    def __init__(self, catalogue: Catalogue, rng: random.Random) -> None:
        super().__init__(catalogue, rng)
        self._algorithm = Algorithm(catalogue)
        self._total_cost = TotalCost(catalogue)
        self.filters = load_constraints(catalogue, self.filters)
        self.weighers = [self._total_cost]
        self._subset_size, self._shuffle_ties = 1, False

    @property
    def plugins(self) -> list[Plugin]:
        return [*super().plugins, *self._total_cost.costs]

    def funnel(self, request: Request) -> Funnel:
        def offers(search: Search) -> Offers:
            earlier = search.fleet.mask_of(search.memo[_EARLIER_NODES])
            return Offers(
                _room_for_batch(funnel, search), self._total_cost.line(search).first, earlier
            )

        constraints = [
            each.informed_by(offers) if isinstance(each, TenantRackConstraint) else each
            for each in self._filters_for(request)
        ]
        funnel = Funnel(request, constraints, forcing_skips=False)
        return funnel

    @staticmethod
    def search(trial: Trial) -> Search:
        search = FilterDriver.search(trial)
        earlier = map(trial.earlier_node, trial.request.instance_uuids)
        search.memo[_EARLIER_NODES] = [node for node in earlier if node]
        return search

    def shares(self, search: Search, rows: Rows) -> dict[str, Column]:
        return {name: -line.first[rows] for name, line in self._total_cost.lines(search).items()}

    def enforcer(self, policy: str) -> str:
        return super().enforcer(policy).replace("Filter", "Constraint")

    def _place(self, trial: Trial, funnel: Funnel, search: Search) -> Decision:
        if not self._is_for_the_solver(funnel, search):
            return super()._place(trial, funnel, search)
        steps = funnel.narrow(search)
        if not search.candidates.any():
            return Decision(steps=tuple(steps), refusal=funnel.refusal(steps, search))
        batch = Batch(funnel, search)
        nodes = batch.nodes(self._algorithm.solve(batch.problem(self._total_cost.line(search))))
        if len(nodes) < len(trial.request.instance_uuids):
            return _shortfall(batch, steps, trial.request)

        selection_of = {node: self._selection(node, funnel, search) for node in set(nodes)}
        self._charge(nodes, trial, funnel, search)
        chosen = [selection_of[node] for node in nodes]
        runners_up = None
        if self._wants_alternates(funnel, search):
            funnel.narrow(search)
            runners_up = Ranking.of(self.weighers, search)
        return Decision(self._with_alternates(chosen, runners_up, funnel, search), tuple(steps))

    def _is_for_the_solver(self, funnel: Funnel, search: Search) -> bool:
        request = search.request
        return (
            len(request.instance_uuids) > 1
            # Instances that have a place already are not interchangeable.
            and not search.memo[_EARLIER_NODES]
            and not any(map(search.fleet.holding, request.instance_uuids))
            and all(cost.judges_batches for cost in applicable(self._total_cost.costs, request))
            and fits_the_model(funnel, search)
        )


def _room_for_batch(funnel: Funnel, search: Search) -> Column:
    """Instances that must stay together have no use for a domain that cannot hold them all."""
    room, wanted = funnel.room(search), len(search.request.instance_uuids)
    for _, bond in funnel.bonds(search):
        if bond.free is None:
            room[bond.domains.within_reach(room) < wanted] = 0
    return room


def _shortfall(batch: Batch, steps: Sequence[Step], request: Request) -> Decision:
    culprit, room = batch.bottleneck()
    with blame(culprit):
        requirement = culprit.requirement(request)
    left = steps[-1].after
    return Decision(
        steps=(*steps, Step(culprit.name, left, 0)),
        refusal=(
            f"There are not enough hosts available. {culprit.name} leaves room for {room} of the "
            f"{len(request.instance_uuids)} instances"
            + (f" (needs {requirement})" if requirement else "")
            + f". Hosts left: {steps[0].before} at first, {left} with room for one or more."
        ),
    )
