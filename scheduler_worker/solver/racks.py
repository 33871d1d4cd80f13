"""The constraints and the cost that know of racks: the values of metadata or label `rack`."""

import copy
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from oslo_config import cfg

from scheduler_worker.filters.base import SteeringFilter
from scheduler_worker.hosts.domains import Domains
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.hosts.tally import Tally
from scheduler_worker.model.report import Instance
from scheduler_worker.plugin import Column, HostState, Mask, Request, Search
from scheduler_worker.solver.costs import ConfiguredCost, Line, beside, considered
from scheduler_worker.solver.problem import DECIMALS


class _Racks:
    def __init__(self, fleet: Fleet) -> None:
        self._categories = Domains.racks(fleet).categories

    def of(self, nodes: Mask) -> set[str]:
        codes = np.unique(self._categories.codes[nodes]).tolist()
        return {rack for code in codes for rack in self._categories.values[code]}

    def touching(self, racks: set[str]) -> Mask:
        """The nodes that are in one of these racks."""
        return self._categories.among(own for own in self._categories.values if racks & set(own))

    def within(self, racks: set[str]) -> Mask:
        """The nodes that are in no other rack, which includes those in none."""
        return self._categories.among(own for own in self._categories.values if racks >= set(own))

    def sums(self, figures: Column) -> dict[str, float]:
        by_code = np.bincount(self._categories.codes, figures).tolist()
        sums: dict[str, float] = {}
        for racks, figure in zip(self._categories.values, by_code, strict=False):
            for rack in racks:
                sums[rack] = sums.get(rack, 0) + figure
        return sums


class _RackConstraint(SteeringFilter):
    once_per_request = True
    looks_across_nodes = True

    def allows_alternates(self, search: Search) -> bool:
        return False


class _RackHintConstraint(_RackConstraint):
    """Its hint names instances, which count even on hosts that the request cannot use."""

    def applies(self, request: Request) -> bool:
        return any(request.hints.get(self.hints[0], ()))

    def _places(self, search: Search, racks: _Racks) -> Mask:
        """Their nodes, and those nodes of the same hosts that no rack tells apart."""
        fleet, named = search.fleet, search.request.hints[self.hints[0]]
        own = fleet.mask_of(node for uuid in named for node in fleet.holding(uuid))
        return own | (beside(fleet, named) & racks.within(set()))


class SameRackConstraint(_RackHintConstraint):
    hints = ("same_rack",)

    def mask(self, search: Search) -> Mask:
        racks = _Racks(search.fleet)
        places = self._places(search, racks)
        wanted = racks.of(places)
        return places | (racks.touching(wanted) & racks.within(wanted))

    def requirement(self, request: Request) -> str:
        return "the rack of an instance in the same_rack hint"


class DifferentRackConstraint(_RackHintConstraint):
    hints = ("different_rack",)

    def mask(self, search: Search) -> Mask:
        racks = _Racks(search.fleet)
        places = self._places(search, racks)
        return ~(places | racks.touching(racks.of(places)))

    def requirement(self, request: Request) -> str:
        return "a rack with no instance in the different_rack hint"


class Offers(NamedTuple):
    """What the other constraints and the costs say of each node."""

    room: Column
    # Of the next instance.
    price: Column
    # The nodes that an earlier call gave to these same instances.
    earlier: Mask


class TenantRackConstraint(_RackConstraint):
    """Keeps a project within a few racks. It has the last word, so the driver runs it last."""

    _offers: Callable[[Search], Offers]

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._most: int = conf.max_racks_per_tenant

    def informed_by(self, offers: Callable[[Search], Offers]) -> Self:
        informed = copy.copy(self)
        informed._offers = offers
        return informed

    def applies(self, request: Request) -> bool:
        return request.project_id is not None

    def mask(self, search: Search) -> Mask:
        racks, homes = _Racks(search.fleet), _project_nodes(search)
        allowed = racks.of(homes)
        if len(allowed) < self._most:
            new = [rack for rack in self._best_first(racks, search) if rack not in allowed]
            allowed.update(new[: self._most - len(allowed)])
        return homes | racks.within(allowed)

    def couples_nodes(self, search: Search) -> bool:
        return len(_Racks(search.fleet).of(_project_nodes(search))) < self._most

    def requirement(self, request: Request) -> str:
        return f"a rack within the project's limit of {self._most}"

    def why_not(self, host: HostState, search: Search) -> str:
        return f"is outside the project's racks, and max_racks_per_tenant is {self._most}"

    def _best_first(self, racks: _Racks, search: Search) -> list[str]:
        offers, counted = self._offers(search), considered(search)
        room = np.minimum(offers.room, len(search.request.instance_uuids))
        rooms, prices = racks.sums(room), racks.sums(offers.price * counted)
        earlier = racks.of(offers.earlier & (room > 0))
        ranks = [
            (rack not in earlier, -rooms[rack], round(prices[rack] / size, DECIMALS), rack)
            for rack, size in racks.sums(counted.astype(np.float64)).items()
            if size
        ]
        return [rack for *_, rack in sorted(ranks)]


class TenantRackAffinityCost(ConfiguredCost):
    option = "tenant_rack_affinity_cost_multiplier"

    def line(self, search: Search) -> Line:
        racks, homes = _Racks(search.fleet), _project_nodes(search)
        is_near = homes | racks.touching(racks.of(homes))
        return Line(np.where(is_near, 0.0, self.multiplier))


def _project_nodes(search: Search) -> Mask:
    """The nodes that run the project's instances or hold claims for them."""
    return Tally.of(search.fleet, _project).count(search.request.project_id) > 0


def _project(instance: Instance) -> tuple[str, ...]:
    return () if instance.project_id is None else (instance.project_id,)
