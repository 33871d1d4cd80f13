"""What all the ways of choosing hosts have in common."""

import abc
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.catalogue import Catalogue, entry_points, last_part, unknown
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.guard import applicable
from scheduler_worker.engine.ranking import Ranking
from scheduler_worker.model.decision import Decision, Ranked, Selection
from scheduler_worker.model.errors import (
    ConfigError,
    NoValidHost,
    SchedulerHostFilterNotFound,
    UnsupportedPolicyException,
)
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.refusal import Step
from scheduler_worker.plugin import Column, Filter, HostState, Plugin, Request, Search, Weigher
from scheduler_worker.state.columns.memo import Memo

DRIVERS = "scheduler_worker.drivers"
KEPT_FILTER_LISTS = 32

ENFORCERS = {
    Policy.AFFINITY: "ServerGroupAffinityFilter",
    Policy.ANTI_AFFINITY: "ServerGroupAntiAffinityFilter",
    Policy.SOFT_AFFINITY: "ServerGroupSoftAffinityWeigher",
    Policy.SOFT_ANTI_AFFINITY: "ServerGroupSoftAntiAffinityWeigher",
    Policy.AGGREGATE_AFFINITY: "ServerGroupAggregateAffinityFilter",
    Policy.AGGREGATE_ANTI_AFFINITY: "ServerGroupAggregateAntiAffinityFilter",
    Policy.AGGREGATE_SOFT_AFFINITY: "ServerGroupAggregateSoftAffinityWeigher",
    Policy.AGGREGATE_SOFT_ANTI_AFFINITY: "ServerGroupAggregateSoftAntiAffinityWeigher",
}


def load_driver(catalogue: Catalogue, rng: random.Random) -> "Driver":
    """Build the configured driver and its plug-ins, or raise ConfigError naming every fault."""
    drivers, name = entry_points(DRIVERS), last_part(catalogue.conf.scheduler.driver)
    if name not in drivers:
        catalogue.faults.append(unknown("[scheduler] driver", name, drivers))
        name = "filter_scheduler"  # to find the faults of the plug-ins too
    driver: Driver = drivers[name].load()(catalogue, rng)
    catalogue.raise_faults()
    return driver


class Driver(abc.ABC):
    """Chooses nodes for a request, with the filters and weighers that it is given.

    A subclass is built with a catalogue and a random generator. Its constructor must not raise, but
    add any fault to `catalogue.faults`.
    """

    # This names the plug-in that an operator must enable for each policy.
    enforcers: ClassVar[Mapping[Policy, str]] = ENFORCERS

    def __init__(
        self, catalogue: Catalogue, filters: Sequence[Filter], weighers: Sequence[Weigher]
    ) -> None:
        self.filters = filters
        self.weighers = weighers
        # These checks run after the filters. `Engine.with_last_check` sets them.
        self.last_checks: Sequence[Filter] = ()
        self._catalogue = catalogue
        self._max_attempts: int = catalogue.conf.scheduler.max_attempts
        self._requested_filters = Memo(KEPT_FILTER_LISTS)

    @property
    def plugins(self) -> list[Plugin]:
        return [*self.filters, *self.weighers]

    def decide(self, booking: Booking, chain: FilterChain | None = None) -> Decision:
        """Place the booking's request. The picks stay in the booking, for the caller to accept."""
        request = booking.request
        self.check_policy(request)
        search = booking.search()
        try:
            self._check_attempts(request)
            return self._place(booking, chain or self.chain(request), search)
        except NoValidHost as refusal:
            return Decision(refusal=refusal.refusal)
        finally:
            # The memo refers back to the search, so its columns would otherwise wait for the
            # garbage collector.
            search.memo.clear()

    @abc.abstractmethod
    def _place(self, booking: Booking, chain: FilterChain, search: Search) -> Decision:
        """Picks a node for each instance and claims it in the booking, or returns a refusal."""

    def chain(self, request: Request) -> FilterChain:
        return FilterChain.of(request, self._filters_for(request), last_checks=self.last_checks)

    def shares(self, search: Search) -> dict[str, Column]:
        """What each weigher adds to the scores of the candidates. Higher is better."""
        weighers = applicable(self.weighers, search.request)
        return {each.name: Ranking([each]).update(search).scores for each in weighers}

    def _filters_for(self, request: Request) -> Sequence[Filter]:
        """Returns the filters that the request names, or else the configured ones."""
        names = request.filter_names
        if not names:
            return self.filters
        return self._requested_filters.fetch(names, lambda: self._build_requested(names))

    def _build_requested(self, names: Sequence[str]) -> Sequence[Filter]:
        # Callers choose among known filters; they do not get to name a module to import.
        if missing := [name for name in names if not self._catalogue.has_filter(name)]:
            raise SchedulerHostFilterNotFound(
                f"Scheduler Host Filter {', '.join(missing)} could not be found."
            )
        filters = self._catalogue.filters([last_part(name) for name in names])
        try:
            self._catalogue.raise_faults()
        except ConfigError as error:
            raise SchedulerHostFilterNotFound(str(error)) from None
        return filters

    def check_policy(self, request: Request) -> None:
        """Raises UnsupportedPolicyException if no plug-in enforces the server group's policy."""
        if request.group is None or request.group.policy == Policy.LEGACY:
            return
        policy = request.group.policy
        plugins = [*self._filters_for(request), *self.plugins[len(self.filters) :]]
        if not any(policy in plugin.policies for plugin in plugins):
            raise UnsupportedPolicyException(
                f"ServerGroup policy is not supported: {self.enforcer(policy)} not configured"
            )

    def enforcer(self, policy: Policy) -> str:
        """Names the plug-in that an operator must enable for the policy."""
        return self.enforcers.get(policy, f"A plug-in for policy {policy.value!r}")

    def _check_attempts(self, request: Request) -> None:
        is_pinned = request.force_hosts or request.force_nodes
        if request.num_attempts > self._max_attempts > 1 and not is_pinned:
            raise NoValidHost(f"Exceeded max scheduling attempts {self._max_attempts}.")

    # Subclasses build their `_place` from the methods below.

    @staticmethod
    def _claim(
        nodes: Iterable[HostState], booking: Booking, chain: FilterChain, search: Search
    ) -> None:
        """Claim these nodes for the next instances, one each."""
        claims = []
        for node in nodes:
            if not booking.request.is_rebuild:
                claims.append(
                    chain.amend(booking.claim_for(search.instance_uuid, node), node, search)
                )
            search.picks.append(node)
        booking.place(claims, chain.groups(search) if claims else ())

    def _wants_alternates(self, chain: FilterChain, search: Search) -> bool:
        wanted = search.request.wants_alternates and self._max_attempts > 1
        return wanted and chain.allows_alternates(search)

    def _placed(
        self,
        steps: Sequence[Step],
        leaders: tuple[Ranked, ...],
        ranking: Ranking | None,
        chain: FilterChain,
        search: Search,
    ) -> Decision:
        """Returns the decision for the search's picks.

        Given a ranking, each pick gets alternates: the best nodes of its Nova cell that were not
        picked.
        """
        picks = dict.fromkeys(search.picks)
        alternates: dict[str | None, list[Selection]] = {}
        choices = {}
        for node in picks:
            if (cell := node.cell_uuid) not in alternates:
                best = ranking.alternates(self._max_attempts - 1, cell, picks) if ranking else ()
                alternates[cell] = [self.selection(each, chain, search) for each in best]
            choices[node] = self.selection(node, chain, search), *alternates[cell]
        return Decision(
            tuple(map(choices.__getitem__, search.picks)), tuple(steps), ranking=leaders
        )

    def selection(self, node: HostState, chain: FilterChain, search: Search) -> Selection:
        request, facts, zones = search.request, node.report.facts, node.zones
        zone = request.availability_zone
        return Selection(
            host=node.host,
            node=node.nodename,
            availability_zone=zone if zone is not None and zone in zones else min(zones),
            node_uuid=facts.uuid,
            cell_uuid=facts.cell_uuid or request.destination.cell_uuid,
            limits=chain.limits(node, search),
            resources=None if request.is_rebuild else node.resources_for(request.demand),
        )
