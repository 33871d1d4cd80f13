"""Checks that always run, on the traits and resources that a request needs."""

import numpy as np
import os_traits

from scheduler_worker.engine.filters.base import Check, CountingFilter
from scheduler_worker.model.amounts import available, needed
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search
from scheduler_worker.state.fleet.fleet import Fleet, ResourceColumns

_ALWAYS_FORBIDDEN = frozenset({os_traits.COMPUTE_STATUS_DISABLED})


class TraitCheck(Check):
    name = "traits"

    def mask(self, search: Search) -> Mask:
        return self.nodes_with_the_traits(search, _ALWAYS_FORBIDDEN)

    def nodes_with_the_traits(self, search: Search, without: frozenset[str] = frozenset()) -> Mask:
        """Unlike `mask`, this passes a disabled node, unless `without` has that trait."""
        demand = search.request.demand
        required, forbidden = demand.required_traits, demand.forbidden_traits | without
        return search.fleet.by_traits.judge(
            (required, forbidden), lambda traits: required <= traits and not forbidden & traits
        )

    def requirement(self, request: Request) -> str:
        demand = request.demand
        forbidden = [f"no {trait}" for trait in sorted(demand.forbidden_traits)]
        return ", ".join([*sorted(demand.required_traits), *forbidden]) or "an enabled host"

    def why_not(self, host: HostState, search: Search) -> str:
        demand = search.request.demand
        missing = demand.required_traits - host.traits
        unwanted = (demand.forbidden_traits | _ALWAYS_FORBIDDEN) & host.traits
        return "; ".join(
            f"{verb} trait {', '.join(sorted(traits))}"
            for verb, traits in (("lacks", missing), ("has forbidden", unwanted))
            if traits
        )


class OpenNodeCheck(Check, CountingFilter):
    """A bare-metal node takes one instance, and a node that reports no RAM takes none."""

    name = "vacancy"
    once_per_request = False

    def mask(self, search: Search) -> Mask:
        return super().mask(search) if search.fleet.closed else search.candidates

    def capacity(self, search: Search) -> Column:
        return search.fleet.figures.instances_left

    def why_not(self, host: HostState, search: Search) -> str:
        return host.why_closed


class ResourceFilter(Filter):
    """Passes nodes that have enough of one resource class, by Placement's rule.

    The rule is `used + claims + demand <= (total - reserved) * ratio`. The demand must also be no
    larger than the total, or than `max_unit` if the inventory has one.
    """

    resource: str
    # If set, this key of aggregate metadata overrides a host's own allocation ratio.
    ratio_key: str | None = None

    def mask(self, search: Search) -> Mask:
        return self.resource_usage(search.fleet).largest >= self.amounts(search)

    def capacity(self, search: Search) -> Column:
        amounts, free = self.amounts(search), self.resource_usage(search.fleet).free
        with np.errstate(divide="ignore", invalid="ignore"):
            count = np.where(amounts > 0, np.floor(free / amounts), np.inf)
        return np.where(self.mask(search), count, 0.0)

    def requirement(self, request: Request) -> str:
        return needed(self.resource, next(filter(None, self._both_amounts(request)), 0))

    def why_not(self, host: HostState, search: Search) -> str:
        need = needed(
            self.resource, host.resources_for(search.request.demand).get(self.resource, 0)
        )
        usage = self.resource_usage(search.fleet)
        if not usage.usable[host.row]:
            return f"has none, but the instance needs {need}"
        largest = available(self.resource, usage.largest[host.row])
        if usage.max_unit[host.row] < usage.free[host.row]:
            return f"gives one instance at most {largest}, but this one needs {need}"
        return f"has {largest} free, but the instance needs {need}"

    def resource_usage(self, fleet: Fleet) -> ResourceColumns:
        """Return each node's usage of the resource, under this filter's allocation ratios."""
        own = fleet.resource_usage(self.resource)
        if self.ratio_key is None:
            return own
        override = fleet.override(self.ratio_key, np.nan)
        return own.under(np.where(np.isnan(override), own.ratio, override))

    def _both_amounts(self, request: Request) -> tuple[int, int]:
        """Return the amount needed on a node with a PCPU inventory, and on a node without one."""
        on_node = request.demand.on_node
        return on_node(True).get(self.resource, 0), on_node(False).get(self.resource, 0)

    def amounts(self, search: Search) -> Column | float:
        """Return the amount needed on each node, or one number if it is the same on all."""
        if (demand := search.request.demand).resources_without_pcpu is None:
            return demand.resources.get(self.resource, 0)
        amount, fallback = amounts = self._both_amounts(search.request)
        if amount == fallback:
            return amount
        has_pcpu = search.fleet.by_has_pcpu
        return has_pcpu.judge(amounts, lambda has: amount if has else fallback, np.float64)


class ResourceCheck(ResourceFilter):
    """The check of one resource class, which runs whichever filters are enabled."""

    def __init__(self, resource: str, ratio_key: str | None) -> None:
        self.name = self.resource = resource
        self.ratio_key = ratio_key
