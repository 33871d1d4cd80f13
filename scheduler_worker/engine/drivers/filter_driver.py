"""Nova's way to choose: filter, weigh, pick and charge, one instance at a time."""

import functools
import itertools
import operator
import random
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.catalogue import Catalogue
from scheduler_worker.engine.drivers.driver import Driver
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.filters.rules import Together
from scheduler_worker.engine.guard import applicable, ask
from scheduler_worker.engine.ranking import Ranking
from scheduler_worker.engine.weighers.least_cost import weigher_names
from scheduler_worker.model.decision import SHOWN, Decision, Ranked
from scheduler_worker.model.priority import give_way
from scheduler_worker.model.refusal import Refusal, Step
from scheduler_worker.plugin import Filter, HostState, Mask, Search, Weigher
from scheduler_worker.state.topology.domains import Domains

# Under one rule, the look-ahead needs only one new start. Under several it may have to try many,
# and it gives up once it has undone this many picks.
MAX_WASTED_PICKS = 100


class SequentialDriver(Driver):
    """Places a request's instances one after the other. Each sees the claims of those before it."""

    def _place(self, booking: Booking, chain: FilterChain, search: Search) -> Decision:
        everywhere = search.candidates
        if _bound_by_first_pick(chain, search) and (reserve := chain.reserve(search)).any():
            # Try without the reserve first. Otherwise the best-weighed rack might draw on its
            # reserve, such as spare hosts, while another rack has room enough.
            search.candidates = everywhere & ~reserve
            decision = self._look_ahead(booking, chain, search)
            if not decision.refusal:
                return decision
            search = self._start_over(booking, everywhere)
        return self._look_ahead(booking, chain, search)

    def _look_ahead(self, booking: Booking, chain: FilterChain, search: Search) -> Decision:
        """Pick as Nova would. Only if that leads to a dead end, ask the rules for a way round."""
        allowed = search.candidates
        first_try = self._place_in_turn(booking, chain, search)
        if not (first_try.refusal and search.picks):
            return first_try

        search = self._start_over(booking, allowed)
        routes, divisions = _routes(chain, search), _bound_by_first_pick(chain, search)
        route = _common_route(route for _, route in routes)
        wasted = 0
        while route and wasted < MAX_WASTED_PICKS:
            search = self._start_over(booking, allowed)
            decision = self._place_in_turn(booking, chain, search, route)
            if not decision.refusal:
                return decision
            if not search.picks:
                break
            wasted += len(search.picks)
            route[0] = route[0] & ~_starts_like(search.picks[0], divisions, search)
        if not routes:
            return first_try
        # The step that removed the last host may not be the real cause, so name the rules too.
        needs = " and ".join(dict.fromkeys(step.requirement(booking.request) for step, _ in routes))
        remark = f"No other start meets {needs}."
        return replace(first_try, refusal=replace(first_try.refusal, remark=remark))

    def _start_over(self, booking: Booking, allowed: Mask) -> Search:
        booking.start_over()
        search = booking.search()
        search.candidates = allowed
        return search

    def _place_in_turn(
        self, booking: Booking, chain: FilterChain, search: Search, route: Sequence[Mask] = ()
    ) -> Decision:
        """Filters, weighs and claims for each instance.

        `route` limits where the first ones may go.
        """
        weighers = applicable(self.weighers, booking.request)
        first_counts: list[Step] = []
        leaders: tuple[Ranked, ...] = ()
        before_vetoes = search.candidates
        for turn in range(len(booking.request.instance_uuids)):
            give_way()  # On a worker's snapshot, a count may place thousands.
            # A node that was vetoed for one instance is tried again for the next, as in a new call.
            search.candidates = before_vetoes
            counts = chain.narrow(search)
            passing = before_vetoes = search.candidates
            # This loop runs once, unless the last step vetoes a pick.
            while len(search.picks) == turn:
                if not (counts and counts[-1].after):
                    return Decision.refused(chain.refusal(counts, search, first_counts))
                if turn < len(route):
                    search.candidates = passing & route[turn]
                    if not search.candidates.any():
                        return Decision(refusal=Refusal(remark="The look-ahead has no start left."))
                # A call that is sent twice gets the same answer, if that is still a good one.
                earlier = search.earlier.get(search.instance_uuid)
                earlier = earlier if earlier and search.candidates[earlier.row] else None
                preferences = chain.shortlist(search)
                ranking = Ranking.of(weighers, search)
                leaders = leaders if turn else self._leaders(ranking, search)
                node = earlier or self._choose(ranking, search)
                if (vetoed := self._try_claim(node, booking, chain, search)) is not None:
                    passing = passing & ~vetoed
                    counts[-1] = replace(counts[-1], after=int(np.count_nonzero(passing)))
                search.candidates = passing
            first_counts = first_counts or counts + preferences

        if not self._wants_alternates(chain, search):
            return self._placed(first_counts, leaders, None, chain, search)
        # As in Nova, a sole instance's alternates are ranked as they were before its pick.
        if is_batch := len(search.picks) > 1:
            chain.narrow(search)
        if chain.preference_filters:
            # If only the picks are preferred, the alternates must come from the other nodes.
            taken = search.fleet.mask_of(search.picks)
            search.candidates = search.candidates & ~taken & ~chain.reserve(search)
            chain.shortlist(search)
        if is_batch or route or chain.preference_filters:
            ranking.update(search)
        return self._placed(first_counts, leaders, ranking, chain, search)

    def _try_claim(
        self, node: HostState, booking: Booking, chain: FilterChain, search: Search
    ) -> Mask | None:
        """Claims the node for the next instance. If that is vetoed, returns the refused nodes."""
        savepoint = booking.draft.savepoint()
        vetoed = chain.try_pick(node, search, lambda: self._claim([node], booking, chain, search))
        if vetoed is not None:
            booking.draft.roll_back(savepoint)
            del booking.claims[-1], search.picks[-1]
        return vetoed

    def _leaders(self, ranking: Ranking, search: Search) -> tuple[Ranked, ...]:
        return ranking.leaders(SHOWN) if search.request.wants_ranking else ()

    def _choose(self, ranking: Ranking, search: Search) -> HostState:
        return ranking.best(1)[0]


class FilterDriver(SequentialDriver):
    """Nova's filter scheduler, which may pick at random among the best-weighed nodes."""

    def __init__(self, catalogue: Catalogue, rng: random.Random) -> None:
        super().__init__(catalogue, *load_filters_and_weighers(catalogue))
        options = catalogue.conf.filter_scheduler
        self._rng = rng
        self._subset_size: int = options.host_subset_size
        self._shuffle_ties: bool = options.shuffle_best_same_weighed_hosts

    def _choose(self, ranking: Ranking, search: Search) -> HostState:
        if self._shuffle_ties and len(tied := ranking.tied_for_first()) >= self._subset_size:
            return search.fleet.nodes[int(tied[self._rng.randrange(len(tied))])]
        best = ranking.best(self._subset_size)
        return best[0] if len(best) == 1 else self._rng.choice(best)


def load_filters_and_weighers(catalogue: Catalogue) -> tuple[list[Filter], list[Weigher]]:
    """Builds the plug-ins of `[filter_scheduler]`. A bad name is a fault under every driver."""
    conf = catalogue.conf
    filters = catalogue.filters(conf.filter_scheduler.enabled_filters)
    return filters, catalogue.weighers(weigher_names(conf))


def _bound_by_first_pick(chain: FilterChain, search: Search) -> list[Domains]:
    """Returns the domains of each affinity rule under which the first pick binds the others."""
    if len(search.request.instance_uuids) == 1:
        return []
    return [each.domains for each in chain.couplings(search) if isinstance(each, Together)]


def _starts_like(start: HostState, divisions: list[Domains], search: Search) -> Mask:
    """Returns the nodes that are in the same domains as `start`, and so would fail as it did."""
    alike = [domains.kind_of_node == domains.kind_of_node[start.row] for domains in divisions]
    return functools.reduce(operator.and_, alike) if alike else search.fleet.mask_of([start])


def _routes(chain: FilterChain, search: Search) -> list[tuple[Filter, list[Mask]]]:
    """Asks each rule where the first instances must go if all of them are to fit."""
    if not (couplings := chain.couplings(search)):
        return []
    chain.narrow(search)
    room = chain.room(search)
    routes = ((step, ask(step, each.route, room)) for each, step in couplings.items())
    return [(step, route) for step, route in routes if route]


def _common_route(routes: Iterable[list[Mask]]) -> list[Mask]:
    """For each instance, the nodes that every route allows."""
    stages = itertools.zip_longest(*routes)
    return [np.logical_and.reduce([mask for mask in masks if mask is not None]) for masks in stages]
