"""Asking Placement how a request could be spread over nested and sharing providers.

Placement may cut any answer short, at a limit of its own that it does not mention. So a node that
an answer leaves out is not ruled out until it has been asked about by name.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import os_traits
from msgspec.structs import replace
from oslo_utils.uuidutils import is_uuid_like

from scheduler_worker.bus.wire.objects import fields
from scheduler_worker.engine.prefilters import marks
from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.report import MEMORY_MB, HostReport
from scheduler_worker.model.request import Request
from scheduler_worker.model.spec import GranularDemand, ResourceGroup
from scheduler_worker.openstack.placement.api import Candidate, Placement, Refused, allocations_of
from scheduler_worker.service.owner import Owner
from scheduler_worker.state import hardware
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.state import ZONE_KEY, HostState, split_values

# After so many nodes that looked fit and had no candidate, the cache is evidently no guide.
MAX_MISSES = 10
# A request group that is split off the unsuffixed one, for the length of a query.
_ANCHOR = "_scheduler_worker_anchor"


class Candidates:
    """Placement's answers to one request, by the UUID of each provider that is involved."""

    def __init__(
        self, placement: Placement, owner: Owner, request: Request, limit: int | None
    ) -> None:
        self._placement, self._limit = placement, limit
        self._request, named = owner.run(_question_for, request)
        self._by_provider: dict[str, list[Candidate]] = defaultdict(list)
        self._is_at_our_limit = self._ask(named) >= (limit or math.inf) and not named
        self._may_look_further = bool(self._by_provider) and not named
        self._misses_left = 0

    def steer(self, request: Request) -> Request:
        """Keep the engine to the nodes on offer, unless it is looking beyond them."""
        offered = frozenset(self._by_provider)
        return request if self._misses_left else replace(request, offered_nodes=offered)

    def widen(self) -> bool:
        """Offer more nodes, after the engine has found none. Returns whether there were more."""
        if self._may_look_further:
            self._may_look_further, self._misses_left = False, MAX_MISSES
            return True
        if self._misses_left or not self._is_at_our_limit:
            return False
        self._is_at_our_limit, self._limit = False, None
        self._ask(None)
        return True

    def ask_about(self, node: HostReport) -> None:
        """Ask for the candidates on a node that the engine has chosen, and that has none left."""
        if not self._ask(node) and self._misses_left:
            self._misses_left -= 1

    def _ask(self, node: HostReport | None) -> int:
        """Fetch the candidates on one node, or on any. Returns how many there were."""
        found = []
        for demand in _variants(self._request):
            query = list(_query(_in_tree(demand, node) if node else demand))
            query += [("limit", str(self._limit))] if self._limit else []
            try:
                found += self._placement.candidates(query, self._request.request_id)
            except Refused as error:
                raise NoValidHost(f"Placement refuses the request: {error}") from None
        for candidate in found:
            if anchors := candidate["mappings"].pop(_ANCHOR, None):
                candidate["mappings"][""] = sorted({*candidate["mappings"][""], *anchors})
            for provider in candidate["allocations"]:
                self._by_provider[provider].append(candidate)
        return len(found)

    def first_on(self, node_uuid: str) -> Candidate | None:
        return next(iter(self._by_provider.get(node_uuid, ())), None)

    def drop(self, node_uuid: str, refused: Candidate, reason: str) -> None:
        """Forget a candidate, and those that ask the same of the provider that `reason` names."""
        asked = allocations_of(refused).items()
        at_fault = [item for item in asked if item[0] in reason] or list(asked)
        self._by_provider[node_uuid] = [
            candidate
            for candidate in self._by_provider[node_uuid]
            if not all(item in allocations_of(candidate).items() for item in at_fault)
        ]

    def prefer_reachable_devices(self, node: HostState, request: Request) -> None:
        """Put first the candidates whose PCI devices are where the guest's NUMA cells can go."""
        cell_of = node.report.extra.get(marks.PCI_PROVIDER_CELLS)
        demand, host = request.hardware, node.report.hardware
        if not (cell_of and demand and demand.topology and demand.pci):
            return

        def is_out_of_reach(candidate: Candidate) -> bool:
            cells = {cell_of[uuid] for uuid in candidate["allocations"] if uuid in cell_of}
            pools = tuple(pool for pool in host.pools if pool.numa_node in cells)
            return hardware.consume(replace(host, pools=pools), demand, node.fit_rules) is None

        self._by_provider[node.report.facts.uuid or ""].sort(key=is_out_of_reach)


def _question_for(
    cache: HostCache, now: float, request: Request
) -> tuple[Request, HostReport | None]:
    """The request as Placement is to be asked it, and the one node that it names, if any."""
    return _with_aggregates(request, cache), _named(request, cache.fleet)


def _named(request: Request, fleet: Fleet) -> HostReport | None:
    """The only node that the request may use, if it names one."""
    target = request.destination
    name = target.node or target.host
    names = [name] if name else request.force_nodes or request.force_hosts
    nodes = [node for name in names for node in fleet.named(name)]
    return nodes[0].report if len(nodes) == 1 and nodes[0].uuid else None


def _with_aggregates(request: Request, cache: HostCache) -> Request:
    """Tell Placement of the zone and the pre-filters, where it would judge as the cache does."""
    demand, zone, fleet = request.demand, request.availability_zone, cache.fleet
    first, *others = request.granular.groups
    if not first.resources or fleet.categories("member_of", _suits_member_of).among([False]).any():
        return request
    member_of = list(demand.member_of)
    if zone and zone != fleet.settings.default_zone and fleet.settings.zones_from_placement:
        member_of.append(
            frozenset(
                each.uuid or each.id
                for each in cache.aggregates
                if zone in split_values([each.metadata.get(ZONE_KEY, "")])
            )
        )
    first = replace(
        first,
        member_of=tuple(filter(None, (frozenset(filter(is_uuid_like, x)) for x in member_of))),
        not_member_of=frozenset(filter(is_uuid_like, demand.not_member_of)),
    )
    return replace(request, granular=replace(request.granular, groups=(first, *others)))


def _suits_member_of(node: HostState) -> bool:
    """`member_of` would wrongly rule out a node whose sharing provider is in no aggregate."""
    facts = node.report.facts
    return facts.placement_aggregates is not None and not marks.shared_classes(node.report)


def _in_tree(demand: GranularDemand, node: HostReport) -> GranularDemand:
    """The demand, kept to one node.

    `in_tree` on one request group is enough. That group then gets nothing from a sharing
    provider, so it must be one that asks for no shared resource.
    """
    shared, groups = marks.shared_classes(node), list(demand.groups)
    for at, group in enumerate(groups):
        if group.resources and shared.isdisjoint(group.resources):
            groups[at] = replace(group, in_tree=node.facts.uuid)
            return replace(demand, groups=tuple(groups))
    rest = dict(groups[0].resources)
    if MEMORY_MB not in rest.keys() - shared:
        return demand
    anchor = ResourceGroup(_ANCHOR, {MEMORY_MB: rest.pop(MEMORY_MB)}, in_tree=node.facts.uuid)
    groups = [replace(groups[0], resources=rest), *groups[1:], anchor]
    return replace(demand, groups=tuple(groups), group_policy=demand.group_policy or "none")


def _variants(request: Request) -> Iterator[GranularDemand]:
    """The demand and, for a pinned guest, its form for hosts that have no PCPU inventory."""
    request = replace(request, granular=_with_owned_devices(request))
    yield request.granular
    if request.demand.resources_without_pcpu is not None:
        yield request.granular_without_pcpu


def _with_owned_devices(request: Request) -> GranularDemand:
    """Devices that a flavor's alias names must be Nova's, not like ones of another service."""
    demand = request.granular
    if os_traits.OWNER_NOVA not in demand.root_required:
        return demand
    asked = fields((request.nova_spec or {}).get("pci_requests")) or {}
    by_alias = {
        each.get("request_id")
        for each in map(fields, asked.get("requests", ()))
        if each.get("alias_name")
    }
    groups = tuple(
        replace(group, required_traits=group.required_traits | {os_traits.OWNER_NOVA})
        if group.suffix.rpartition("-")[0] in by_alias
        else group
        for group in demand.groups
    )
    return replace(demand, groups=groups)


def _query(demand: GranularDemand) -> Iterator[tuple[str, str]]:
    for group in demand.groups:
        for name, value in _group_query(group):
            if value:
                yield name + group.suffix, value
    if demand.group_policy:
        yield "group_policy", demand.group_policy
    forbidden = demand.root_forbidden | {os_traits.COMPUTE_STATUS_DISABLED}
    yield "root_required", _traits(demand.root_required, forbidden)
    for suffixes in demand.same_subtree:
        yield "same_subtree", ",".join(suffixes)


def _group_query(group: ResourceGroup) -> Iterator[tuple[str, str | None]]:
    amounts = sorted(group.resources.items())
    yield "resources", ",".join(f"{resource}:{amount}" for resource, amount in amounts)
    yield "required", _traits(group.required_traits, group.forbidden_traits)
    yield "in_tree", group.in_tree
    for aggregates in group.member_of:
        yield "member_of", "in:" + ",".join(sorted(aggregates))
    if group.not_member_of:
        yield "member_of", "!in:" + ",".join(sorted(group.not_member_of))


def _traits(required: frozenset[str], forbidden: frozenset[str]) -> str:
    return ",".join([*sorted(required), *(f"!{trait}" for trait in sorted(forbidden))])
