"""The solver's constraints and cost for racks. A rack is a value of the metadata key `rack`."""

from collections.abc import Callable
from typing import Self

import numpy as np
from oslo_config import cfg

from scheduler_worker.engine.filters.neighbours import NamedInstancesFilter
from scheduler_worker.engine.filters.steering import CouplesNodes, Coupling, VetoesAlternates
from scheduler_worker.engine.solver.costs import ConfiguredCost, Line, permitted_nodes
from scheduler_worker.engine.solver.problem import DECIMALS
from scheduler_worker.model.report import Instance
from scheduler_worker.plugin import Column, HostState, Mask, Request, Search
from scheduler_worker.state.columns.table import Rows
from scheduler_worker.state.topology.domains import Domains


class _RackConstraint(VetoesAlternates):
    once_per_request = True
    looks_across_nodes = True

    def allows_alternates(self, search: Search) -> bool:
        return False


class _RackHintConstraint(_RackConstraint, NamedInstancesFilter):
    def _nodes_of_named(self, search: Search, racks: Domains) -> Mask:
        """Returns the nodes of the hint's instances, and their hosts' nodes that have no rack."""
        fleet, named = search.fleet, self._named(search.request)
        own = fleet.mask_of(node for uuid in named for node in fleet.locate(uuid))
        return own | (fleet.beside(named) & ~racks.has_any)


class SameRackConstraint(_RackHintConstraint):
    hints = ("same_rack",)

    def mask(self, search: Search) -> Mask:
        racks = Domains.racks(search.fleet)
        nodes = self._nodes_of_named(search, racks)
        return nodes | racks.within(racks.containing(nodes))

    def requirement(self, request: Request) -> str:
        return "the rack of an instance in the same_rack hint"


class DifferentRackConstraint(_RackHintConstraint):
    hints = ("different_rack",)

    def mask(self, search: Search) -> Mask:
        racks = Domains.racks(search.fleet)
        nodes = self._nodes_of_named(search, racks)
        return ~(nodes | racks.touching(racks.containing(nodes)))

    def requirement(self, request: Request) -> str:
        return "a rack with no instance in the different_rack hint"


# This gives each node's room under the other constraints, and the cost of the next instance there.
RoomAndPrice = Callable[[Search], tuple[Column, Column]]


class TenantRackConstraint(_RackConstraint, CouplesNodes):
    """Keeps a project within `max_racks_per_tenant` racks.

    It chooses new racks by the room that the other constraints leave, so the driver runs it last.
    """

    def __init__(self, conf: cfg.ConfigOpts, room_and_price: RoomAndPrice | None = None) -> None:
        self._conf = conf
        self._max_racks: int = conf.max_racks_per_tenant
        self._room_and_price = room_and_price

    def informed_by(self, room_and_price: RoomAndPrice) -> Self:
        """Returns the constraint for the driver to run, which can compare racks with each other."""
        return type(self)(self._conf, room_and_price)

    def applies(self, request: Request) -> bool:
        return request.project_id is not None

    def mask(self, search: Search) -> Mask:
        racks, project_nodes = Domains.racks(search.fleet), _project_nodes(search)
        allowed = racks.containing(project_nodes)
        if (to_add := self._max_racks - np.count_nonzero(allowed)) > 0:
            best = self._best_first(racks, search)
            allowed[best[~allowed[best]][:to_add]] = True
        return project_nodes | racks.within(allowed) | ~racks.has_any

    def couplings(self, search: Search) -> list[Coupling]:
        in_use = Domains.racks(search.fleet).containing(_project_nodes(search))
        return [Coupling()] if np.count_nonzero(in_use) < self._max_racks else []

    def requirement(self, request: Request) -> str:
        return f"a rack within the project's limit of {self._max_racks}"

    def why_not(self, host: HostState, search: Search) -> str:
        return f"is outside the project's racks, and max_racks_per_tenant is {self._max_racks}"

    def _best_first(self, racks: Domains, search: Search) -> Rows:
        """Returns the racks that have a node which the request may use, best first.

        A rack that an earlier call chose comes first, then those with the most room, then the
        cheapest.
        """
        assert self._room_and_price, "only the solver can run this constraint"
        (room, price), counted = self._room_and_price(search), permitted_nodes(search)
        room = np.minimum(room, len(search.request.instance_uuids))
        sizes = racks.totals(counted.astype(np.float64))
        prices = (racks.totals(price * counted) / np.maximum(sizes, 1)).round(DECIMALS)
        is_new = ~racks.containing(search.fleet.mask_of(search.earlier.values()) & (room > 0))
        order = np.lexsort((racks.name_rank, prices, -racks.totals(room), is_new))
        return order[sizes[order] > 0]


class TenantRackAffinityCost(ConfiguredCost):
    option = "tenant_rack_affinity_cost_multiplier"

    def line(self, search: Search) -> Line:
        racks, project_nodes = Domains.racks(search.fleet), _project_nodes(search)
        is_near = project_nodes | racks.touching(racks.containing(project_nodes))
        return Line(np.where(is_near, 0.0, self.multiplier))


def _project_nodes(search: Search) -> Mask:
    """The nodes that run the project's instances or hold claims for them."""
    return search.fleet.tally(_project).count(search.request.project_id) > 0


def _project(instance: Instance) -> tuple[str, ...]:
    return () if instance.project_id is None else (instance.project_id,)
