"""The engine: everything that turns a request and a draft into a decision. It does no I/O."""

import contextlib
import copy
import dataclasses
import random
from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.engine import always_on, retries
from scheduler_worker.engine.booking import Booking, set_slots_aside, start_search
from scheduler_worker.engine.catalogue import Catalogue, Resolver
from scheduler_worker.engine.drivers.driver import Driver, load_driver
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.guard import applicable
from scheduler_worker.engine.holds.offers import with_terms
from scheduler_worker.engine.prefilters.request_filters import RequestFilters
from scheduler_worker.engine.ranking import Ranking
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.plugin import Filter, Mask, Plugin, Request, Search, Weigher
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft


def build_engine(
    conf: cfg.ConfigOpts, rng: random.Random | None = None, resolve: Resolver | None = None
) -> "Engine":
    """The engine that the options describe. Raises ConfigError, which names every fault."""
    catalogue = Catalogue(conf, resolve)
    driver = load_driver(catalogue, rng or random.Random())
    of_plugins = (warning for plugin in driver.plugins for warning in plugin.config_warnings)
    warnings = tuple(dict.fromkeys((*catalogue.warnings, *of_plugins)))
    return Engine(RequestFilters(conf), driver, frozenset(conf.scheduler.stored_keys), warnings)


@dataclasses.dataclass(frozen=True)
class Engine:
    """Calls, plans and simulations all decide with one of these. A reload builds a new one.

    Each method applies the pre-filters to the request that it is given, unless that has been done.
    Plug-ins need not be thread-safe, so only one thread at a time may use an engine.
    """

    request_filters: RequestFilters
    # The driver has the filters and weighers, and chooses among the nodes that pass.
    driver: Driver
    # The operator lists these keys of a request to be stored, besides those that plug-ins declare.
    stored_keys: frozenset[str]
    # These describe settings that are valid but probably not what was meant. A program logs them
    # with the other findings of `cmd/config_check.py`.
    config_warnings: tuple[str, ...]

    @property
    def filters(self) -> Sequence[Filter]:
        return self.driver.filters

    @property
    def weighers(self) -> Sequence[Weigher]:
        return self.driver.weighers

    @property
    def plugins(self) -> list[Plugin]:
        """Everything that may read a request: the checks, the filters and the weighers."""
        return [*always_on.CHECKS, *self.driver.plugins]

    def with_last_check(self, check: Filter) -> "Engine":
        """Returns an engine with the same plug-ins, which runs one more check after the filters.

        This is for a check that needs options, or asks this engine questions of its own.
        """
        driver = copy.copy(self.driver)
        driver.last_checks = (*driver.last_checks, check)
        return dataclasses.replace(self, driver=driver)

    def without_filters(self, kind: type[Filter]) -> "Engine":
        """Returns an engine with the same plug-ins, except for the filters of this class."""
        driver = copy.copy(self.driver)
        driver.filters = [each for each in driver.filters if not isinstance(each, kind)]
        return dataclasses.replace(self, driver=driver)

    # Whole decisions

    def place(
        self, draft: Draft, request: Request, attempt_id: str = "", chain: FilterChain | None = None
    ) -> Decision:
        """Claim nodes in the draft for all of the request's instances or, if it is refused, none.

        `attempt_id` names the call that the claims belong to. `chain` replaces the request's own.
        """
        try:
            request = self.prefilter(request, draft.cache)
        except NoValidHost as error:
            return Decision(refusal=error.refusal)
        answered = retries.earlier_answers(self.driver, draft, request)
        if not answered:
            return self._book(draft, request, attempt_id, chain)

        # This call has been made before, and some of its instances keep the answer that they got.
        decision = Decision()
        if others := tuple(uuid for uuid in request.instance_uuids if uuid not in answered):
            decision = self._book(draft, replace(request, instance_uuids=others), attempt_id, chain)
        if decision.refusal is not None:
            return decision
        return retries.repeat(answered, draft, request, attempt_id, decision)

    def decide(self, draft: Draft, request: Request, chain: FilterChain | None = None) -> Decision:
        """Returns what the request would get if it were new. The draft is left as it was."""
        try:
            request = self.prefilter(request, draft.cache)
        except NoValidHost as error:
            return Decision(refusal=error.refusal)
        return self._book(draft, request, "", chain, is_kept=False)

    def _book(
        self,
        draft: Draft,
        request: Request,
        attempt_id: str,
        chain: FilterChain | None,
        is_kept: bool = True,
    ) -> Decision:
        """Runs the driver, and leaves its claims in the draft if it succeeds and `is_kept`."""
        try:
            # This loop runs once, unless the request failed on the few slots that its hold offered
            # first, and the hold has more.
            for offered in with_terms(self.driver, draft, request):
                with Booking(draft, offered, attempt_id) as booking:
                    decision = self.driver.decide(booking, chain)
                    if decision.refusal is None:
                        if is_kept:
                            booking.accept()
                        break
        except NoValidHost as error:
            return Decision.refused(error.refusal)
        return decision

    # The parts of a decision, for programs that choose in a way of their own

    def prefilter(self, request: Request, cache: HostCache) -> Request:
        """Adds to the request all that it implies about its host. Raises NoValidHost."""
        return request if request.is_prefiltered else self.request_filters.apply(request, cache)

    def search(self, draft: Draft, request: Request) -> Search:
        """Starts a search in which every node is still a candidate. Raises NoValidHost."""
        return start_search(draft, self.prefilter(request, draft.cache))

    def chain(self, search: Search) -> FilterChain:
        """The checks and filters that have a say in the search, in their order."""
        return self.driver.chain(search.request)

    def candidates(self, draft: Draft, request: Request) -> Mask:
        """The nodes that would take the request's first instance. Raises NoValidHost."""
        search = self.search(draft, request)
        self.chain(search).narrow(search)
        return search.candidates

    def rank(self, search: Search) -> Ranking:
        """The search's candidates, as the weighers order them."""
        return Ranking.of(applicable(self.weighers, search.request), search)

    @contextlib.contextmanager
    def as_offered(
        self, draft: Draft, request: Request, every_slot: bool = False
    ) -> Iterator[Request]:
        """Within the block, the slots that the request may take count as free room.

        This is for questions about a request, such as `explain`. It yields the request as it would
        be decided, with its pre-filters and hold terms applied. Raises NoValidHost.
        """
        request = self.prefilter(request, draft.cache)
        for offered in with_terms(self.driver, draft, request, every_slot):
            if not offered.hold_terms or self.decide(draft, offered).refusal is None:
                break
        with draft.trial():
            set_slots_aside(draft, offered)
            yield offered
