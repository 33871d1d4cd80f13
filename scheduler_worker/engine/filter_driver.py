"""Nova's way to choose: filter, weigh, pick and charge, one instance at a time."""

import functools
import operator
import random
from collections.abc import Sequence

from msgspec.structs import replace

from scheduler_worker.engine.blame import blame
from scheduler_worker.engine.catalogue import Catalogue
from scheduler_worker.engine.driver import Driver
from scheduler_worker.engine.funnel import Funnel, applicable
from scheduler_worker.engine.ranking import Ranking
from scheduler_worker.engine.shortlist import Shortlist
from scheduler_worker.filters.base import SteeringFilter
from scheduler_worker.filters.rule_filter import common_route
from scheduler_worker.hosts.domains import Domains
from scheduler_worker.hosts.pool import untyped
from scheduler_worker.hosts.trial import Trial
from scheduler_worker.model.decision import Decision, Selection, Step
from scheduler_worker.plugin import HostState, Mask, Search
from scheduler_worker.weighers.least_cost import weigher_names

# Under one rule the look-ahead needs one new start. Under several it may have to try many, and
# gives up once their picks, all undone, come to this number.
MAX_WASTED_PICKS = 100


class FilterDriver(Driver):
    def __init__(self, catalogue: Catalogue, rng: random.Random) -> None:
        super().__init__(catalogue, rng)
        options = catalogue.conf.filter_scheduler
        self.filters = catalogue.filters(options.enabled_filters)
        self.weighers = catalogue.weighers(weigher_names(catalogue.conf))
        self._subset_size: int = options.host_subset_size
        self._shuffle_ties: bool = options.shuffle_best_same_weighed_hosts

    def _place(self, trial: Trial, funnel: Funnel, search: Search) -> Decision:
        everywhere = search.candidates
        if _bound_by_first_pick(funnel, search) and (spares := untyped(search.fleet)).any():
            # Or the best-weighed rack might spend a spare while another has typed hosts enough.
            search.candidates = everywhere & ~spares
            decision = self._look_ahead(trial, funnel, search)
            if not decision.refusal:
                return decision
            search = self._start_over(trial, everywhere)
        return self._look_ahead(trial, funnel, search)

    def _look_ahead(self, trial: Trial, funnel: Funnel, search: Search) -> Decision:
        """Pick as Nova would. Only if that leads to a dead end, ask the rules for a way round."""
        allowed = search.candidates
        first_try = self._place_in_turn(trial, funnel, search)
        if not (first_try.refusal and search.picks):
            return first_try

        search = self._start_over(trial, allowed)
        routes, divisions = _routes(funnel, search), _bound_by_first_pick(funnel, search)
        route = common_route(routes.values())
        wasted = 0
        while route and wasted < MAX_WASTED_PICKS:
            search = self._start_over(trial, allowed)
            decision = self._place_in_turn(trial, funnel, search, route)
            if not decision.refusal:
                return decision
            if not search.picks:
                break
            wasted += len(search.picks)
            route[0] = route[0] & ~_starts_like(search.picks[0], divisions, search)
        if not routes:
            return first_try
        # The step that removed the last host may be only the one that the rule ran into.
        needs = " and ".join(step.requirement(trial.request) for step in routes)
        return replace(first_try, refusal=f"{first_try.refusal} No other start meets {needs}.")

    def _start_over(self, trial: Trial, allowed: Mask) -> Search:
        trial.start_over()
        search = self.search(trial)
        search.candidates = allowed
        return search

    def _place_in_turn(
        self, trial: Trial, funnel: Funnel, search: Search, route: Sequence[Mask] = ()
    ) -> Decision:
        weighers = applicable(self.weighers, trial.request)
        shortlist = Shortlist(funnel)
        chosen: list[Selection] = []
        first_counts: list[Step] = []
        for turn in range(len(trial.request.instance_uuids)):
            counts = funnel.narrow(search)
            if not (counts and counts[-1].after):
                return _refused(first_counts, counts, funnel, search)
            passing = search.candidates
            if turn < len(route):
                search.candidates = passing & route[turn]
                if not search.candidates.any():
                    return Decision(refusal="The look-ahead has no start left.")
            earlier = self._earlier_node(trial, search)
            counts += shortlist.narrow(search)
            first_counts = first_counts or counts
            ranking = Ranking.of(weighers, search)
            chosen.append(
                self._give(earlier or self._choose(ranking, search), trial, funnel, search)
            )
            search.candidates = passing

        runners_up = None
        if self._wants_alternates(funnel, search):
            is_steered = bool(route or shortlist.steps)
            if len(chosen) > 1:
                funnel.narrow(search)
            if is_steered:
                search.candidates = search.candidates & ~untyped(search.fleet)
                shortlist.narrow(search)
            # As in Nova, a sole instance's alternates are ranked as they were before its pick.
            runners_up = ranking.update(search) if is_steered or len(chosen) > 1 else ranking
        return Decision(
            self._with_alternates(chosen, runners_up, funnel, search), tuple(first_counts)
        )

    def _give(self, node: HostState, trial: Trial, funnel: Funnel, search: Search) -> Selection:
        type_before = node.host_type
        selection = self._pick(node, trial, funnel, search)
        # The limits of a spare are those of the type that it has just been given.
        return selection if node.host_type == type_before else self._selection(node, funnel, search)

    @staticmethod
    def _earlier_node(trial: Trial, search: Search) -> HostState | None:
        """A call that is sent twice gets the same answer, if that is still a good one."""
        node = trial.earlier_node(search.instance_uuid)
        return node if node and search.candidates[node.row] else None

    def _choose(self, ranking: Ranking, search: Search) -> HostState:
        if self._shuffle_ties and len(tied := ranking.tied_for_first()) >= self._subset_size:
            return search.fleet.nodes[int(tied[self._rng.randrange(len(tied))])]
        best = ranking.best(self._subset_size)
        return best[0] if len(best) == 1 else self._rng.choice(best)


def _refused(first: list[Step], counts: list[Step], funnel: Funnel, search: Search) -> Decision:
    if first:
        counts = [*first, Step("earlier instances", first[-1].after, counts[0].before), *counts]
    return Decision(steps=tuple(counts), refusal=funnel.refusal(counts, search))


def _bound_by_first_pick(funnel: Funnel, search: Search) -> list[Domains]:
    """The divisions of the fleet in which later instances must follow the first."""
    if len(search.request.instance_uuids) == 1:
        return []
    return [bond.domains for _, bond in funnel.bonds(search) if bond.free is None]


def _starts_like(start: HostState, divisions: list[Domains], search: Search) -> Mask:
    alike = [domains.kind_of_node == domains.kind_of_node[start.row] for domains in divisions]
    return functools.reduce(operator.and_, alike) if alike else search.fleet.mask_of([start])


def _routes(funnel: Funnel, search: Search) -> dict[SteeringFilter, list[Mask]]:
    steering = (step for step in funnel.steps if isinstance(step, SteeringFilter))
    guides = [step for step in steering if step.couples_nodes(search)]
    if not guides:
        return {}
    funnel.narrow(search)
    room = funnel.room(search)
    routes = {}
    for step in guides:
        with blame(step):
            if route := step.route(search, room):
                routes[step] = route
    return routes
