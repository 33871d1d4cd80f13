"""What all the ways of choosing hosts have in common."""

import abc
import random
from collections.abc import Iterable, Sequence

import numpy as np
from oslo_config import cfg

from scheduler_worker.engine.catalogue import Catalogue, Resolver, entry_points, last_part, unknown
from scheduler_worker.engine.funnel import Funnel, applicable
from scheduler_worker.engine.ranking import Ranking, share
from scheduler_worker.hosts.derived import Memo
from scheduler_worker.hosts.table import Rows
from scheduler_worker.hosts.trial import Trial, resources_on
from scheduler_worker.model.decision import Decision, Selection
from scheduler_worker.model.errors import (
    ConfigError,
    NoValidHost,
    SchedulerHostFilterNotFound,
    UnsupportedPolicyException,
)
from scheduler_worker.plugin import Column, Filter, HostState, Plugin, Request, Search, Weigher

DRIVERS = "scheduler_worker.drivers"
KEPT_FILTER_LISTS = 32

ENFORCERS = {
    "affinity": "ServerGroupAffinityFilter",
    "anti-affinity": "ServerGroupAntiAffinityFilter",
    "soft-affinity": "ServerGroupSoftAffinityWeigher",
    "soft-anti-affinity": "ServerGroupSoftAntiAffinityWeigher",
    "aggregate-affinity": "ServerGroupAggregateAffinityFilter",
    "aggregate-anti-affinity": "ServerGroupAggregateAntiAffinityFilter",
    "aggregate-soft-affinity": "ServerGroupAggregateSoftAffinityWeigher",
    "aggregate-soft-anti-affinity": "ServerGroupAggregateSoftAntiAffinityWeigher",
}


def load_driver(
    conf: cfg.ConfigOpts, rng: random.Random | None = None, resolve: Resolver | None = None
) -> "Driver":
    """Build the configured driver and its plug-ins, or raise ConfigError naming every fault."""
    catalogue = Catalogue(conf, resolve)
    drivers, name = entry_points(DRIVERS), last_part(conf.scheduler.driver)
    if name not in drivers:
        catalogue.faults.append(unknown("[scheduler] driver", name, drivers))
        name = "filter_scheduler"  # to find the faults of the plug-ins too
    driver: Driver = drivers[name].load()(catalogue, rng or random.Random())
    catalogue.raise_faults()
    return driver


class Driver(abc.ABC):
    """A constructor adds its faults to `catalogue.faults` and does not raise."""

    filters: Sequence[Filter] = ()
    weighers: Sequence[Weigher] = ()

    def __init__(self, catalogue: Catalogue, rng: random.Random) -> None:
        self._catalogue = catalogue
        self._rng = rng
        self._max_attempts: int = catalogue.conf.scheduler.max_attempts
        self._requested_filters = Memo(KEPT_FILTER_LISTS)

    @property
    def plugins(self) -> list[Plugin]:
        return [*self.filters, *self.weighers]

    def decide(self, trial: Trial, funnel: Funnel | None = None) -> Decision:
        """Place the trial's request. The picks stay in the trial, for the caller to keep."""
        request = trial.request
        self._check_policy(request)
        search = self.search(trial)
        try:
            self._check_attempts(request)
            return self._place(trial, funnel or self.funnel(request), search)
        except NoValidHost as refusal:
            return Decision(refusal=refusal.reason)
        finally:
            search.memo.clear()  # a cycle, whose columns would wait for the garbage collector

    @abc.abstractmethod
    def _place(self, trial: Trial, funnel: Funnel, search: Search) -> Decision: ...

    def funnel(self, request: Request) -> Funnel:
        return Funnel(request, self._filters_for(request))

    @staticmethod
    def search(trial: Trial) -> Search:
        cache = trial.cache
        everything = np.ones(len(cache.fleet), np.bool_)
        return Search(trial.request, cache.fleet, cache.claims, trial.now, everything)

    def shares(self, search: Search, rows: Rows) -> dict[str, Column]:
        """What each weigher adds to the scores of these candidates. Higher is better."""
        weighers = applicable(self.weighers, search.request)
        return {weigher.name: share(weigher, search, rows) for weigher in weighers}

    def _filters_for(self, request: Request) -> Sequence[Filter]:
        names = request.filter_names
        if not names:
            return self.filters
        return self._requested_filters.get(names, lambda: self._build_requested(names))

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

    def _check_policy(self, request: Request) -> None:
        if request.group is None or request.group.policy == "legacy":
            return
        policy = request.group.policy
        plugins = [*self._filters_for(request), *self.plugins[len(self.filters) :]]
        if not any(policy in plugin.policies for plugin in plugins):
            raise UnsupportedPolicyException(
                f"ServerGroup policy is not supported: {self.enforcer(policy)} not configured"
            )

    def enforcer(self, policy: str) -> str:
        return ENFORCERS.get(policy, f"A plug-in for policy {policy!r}")

    def _check_attempts(self, request: Request) -> None:
        is_pinned = request.force_hosts or request.force_nodes
        if request.attempt > self._max_attempts > 1 and not is_pinned:
            raise NoValidHost(f"Exceeded max scheduling attempts {self._max_attempts}.")

    # Pieces for `_place`

    def _pick(self, node: HostState, trial: Trial, funnel: Funnel, search: Search) -> Selection:
        """Give the next instance to the node."""
        selection = self._selection(node, funnel, search)
        self._charge([node], trial, funnel, search)
        return selection

    @staticmethod
    def _charge(nodes: Iterable[HostState], trial: Trial, funnel: Funnel, search: Search) -> None:
        """Claim these nodes for the next instances, one each."""
        claims = []
        for node in nodes:
            if not trial.request.is_rebuild:
                claims.append(funnel.amend(trial.draft(search.instance_uuid, node), node, search))
            search.picks.append(node)
        trial.place(*claims)

    def _wants_alternates(self, funnel: Funnel, search: Search) -> bool:
        wanted = search.request.wants_alternates and self._max_attempts > 1
        return wanted and funnel.allows_alternates(search)

    def _with_alternates(
        self, chosen: Sequence[Selection], ranking: Ranking | None, funnel: Funnel, search: Search
    ) -> tuple[tuple[Selection, ...], ...]:
        """Follow each choice with the best nodes of its cell that no instance was given."""
        if ranking is None:
            return tuple((selection,) for selection in chosen)
        fleet = search.fleet
        cells = fleet.by_cell
        unpicked = ~fleet.mask_of(search.picks)
        alternates = {
            cell: [
                self._selection(node, funnel, search)
                for node in ranking.best(self._max_attempts - 1, unpicked & cells.among([cell]))
            ]
            for cell in {node.report.facts.cell_uuid for node in search.picks}
        }
        return tuple(
            (selection, *alternates[node.report.facts.cell_uuid])
            for selection, node in zip(chosen, search.picks, strict=True)
        )

    def _selection(self, node: HostState, funnel: Funnel, search: Search) -> Selection:
        request, facts, zones = search.request, node.report.facts, node.zones
        zone = request.availability_zone
        return Selection(
            host=node.host,
            node=node.nodename,
            availability_zone=zone if zone is not None and zone in zones else min(zones),
            node_uuid=facts.uuid,
            cell_uuid=facts.cell_uuid or request.destination.cell_uuid,
            limits=funnel.limits(node, search),
            resources=None if request.is_rebuild else resources_on(node, request),
        )
