"""Asking Placement how a request could be spread over nested and sharing providers."""

from collections import defaultdict
from collections.abc import Iterator

import os_traits
from msgspec.structs import replace

from scheduler_worker import hardware
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.hosts.state import HostState
from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.report import PCPU, VCPU
from scheduler_worker.model.request import GranularDemand, Request, ResourceGroup
from scheduler_worker.openstack import marks
from scheduler_worker.openstack.placement import Candidate, Placement, Refused, allocations_of
from scheduler_worker.wire.objects import fields


def needs_candidates(request: Request, fleet: Fleet) -> bool:
    """Whether anything that the request takes may come from another provider than its node."""
    return len(request.granular.groups) > 1 or any(
        marks.nodes_with(fleet, marks.indirect(resource)).any()
        for resource in request.demand.resources
    )


class Candidates:
    """Placement's answer to one request, by the UUID of each provider that is involved."""

    def __init__(self, placement: Placement, request: Request, limit: int | None) -> None:
        self._by_provider: dict[str, list[Candidate]] = defaultdict(list)
        self.is_complete = True
        for demand in _variants(request):
            query = list(_query(demand)) + ([("limit", str(limit))] if limit else [])
            try:
                found = placement.candidates(query, request.request_id)
            except Refused as error:
                raise NoValidHost(f"Placement refuses the request: {error}") from None
            self.is_complete &= len(found) != limit
            for candidate in found:
                for provider in candidate["allocations"]:
                    self._by_provider[provider].append(candidate)

    def steer(self, request: Request) -> Request:
        """Keep the engine to the nodes on offer. Traits of other providers are not theirs."""
        granular, demand = request.granular, request.demand
        required = frozenset().union(*(group.required_traits for group in granular.groups))
        forbidden = frozenset().union(*(group.forbidden_traits for group in granular.groups))
        demand = replace(
            demand,
            required_traits=demand.required_traits - (required - granular.root_required),
            forbidden_traits=demand.forbidden_traits - (forbidden - granular.root_forbidden),
        )
        return replace(request, demand=demand, offered_nodes=frozenset(self._by_provider))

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


def _variants(request: Request) -> Iterator[GranularDemand]:
    """The demand and, for a pinned guest, its form for hosts that have no PCPU inventory."""
    demand = _with_owned_devices(request)
    yield demand
    if request.demand.resources_without_pcpu is not None:
        first, *others = demand.groups
        resources = dict(first.resources)
        resources[VCPU] = request.demand.resources_without_pcpu[VCPU]
        resources.pop(PCPU, None)
        yield replace(demand, groups=(replace(first, resources=resources), *others))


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
