"""Always-on checks: the traits and resources that a request needs."""

import numpy as np
import os_traits

from scheduler_worker.filters.base import Check, SteeringFilter
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.hosts.trial import resources_on
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, PCPU, VCPU
from scheduler_worker.plugin import Column, HostState, Mask, Request, Search

_UNITS = {VCPU: "vCPUs", PCPU: "dedicated CPUs", MEMORY_MB: "MB", DISK_GB: "GB"}
_ALWAYS_FORBIDDEN = frozenset({os_traits.COMPUTE_STATUS_DISABLED})


class TraitCheck(Check):
    name = "traits"

    def mask(self, search: Search) -> Mask:
        demand = search.request.demand
        required, forbidden = demand.required_traits, demand.forbidden_traits | _ALWAYS_FORBIDDEN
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


class VacancyCheck(Check):
    """A bare-metal node takes one instance, and a node that reports no RAM takes none."""

    name = "vacancy"
    once_per_request = False

    def capacity(self, search: Search) -> Column:
        return search.fleet.figures.vacancies

    def mask(self, search: Search) -> Mask:
        return search.fleet.figures.vacancies > 0

    def why_not(self, host: HostState, search: Search) -> str:
        return host.why_no_vacancy


class ResourceCheck(Check):
    """`used + claims + demand <= (total - reserved) * ratio`, and `demand <= total`."""

    once_per_request = False

    def __init__(self, resource: str, ratio_source: SteeringFilter | None = None) -> None:
        self.resource = resource
        self._ratio_source = ratio_source

    @property
    def name(self) -> str:
        return self.resource

    def mask(self, search: Search) -> Mask:
        return self._largest(search.fleet) >= self._amounts(search)

    def capacity(self, search: Search) -> Column:
        amounts = self._amounts(search)
        with np.errstate(divide="ignore", invalid="ignore"):
            count = np.where(amounts > 0, np.floor(self._free(search.fleet) / amounts), np.inf)
        return np.where(self.mask(search), count, 0.0)

    def requirement(self, request: Request) -> str:
        amount = request.demand.resources.get(self.resource)
        fallback = request.demand.resources_without_pcpu or {}
        return self._quantity(amount or fallback[self.resource])

    def why_not(self, host: HostState, search: Search) -> str:
        needed = self._quantity(resources_on(host, search.request).get(self.resource, 0))
        return f"needs {needed}, has {self._largest(search.fleet)[host.row]:.0f}"

    def _quantity(self, amount: int) -> str:
        return f"{amount} {_UNITS.get(self.resource, self.resource)}"

    def _amounts(self, search: Search) -> Column | float:
        demand = search.request.demand
        amount = demand.resources.get(self.resource, 0)
        if demand.resources_without_pcpu is None:
            return amount
        fallback = demand.resources_without_pcpu.get(self.resource, 0)
        if fallback == amount:
            return amount
        has_pcpu = search.fleet.categories("has PCPU", lambda node: PCPU in node.report.inventories)
        return has_pcpu.judge(
            (amount, fallback), lambda has: amount if has else fallback, np.float64
        )

    def _free(self, fleet: Fleet) -> Column:
        stocks = fleet.stocks(self.resource)
        ratio = self._ratio_source.ratio(fleet) if self._ratio_source else stocks.ratio
        # No figure is no limit, whatever the ratio.
        with np.errstate(invalid="ignore"):
            return np.where(np.isinf(stocks.usable), np.inf, stocks.usable * ratio - stocks.used)

    def _largest(self, fleet: Fleet) -> Column:
        stocks = fleet.stocks(self.resource)
        if self._ratio_source is None:
            return stocks.largest
        return np.clip(self._free(fleet), 0, stocks.max_unit)
