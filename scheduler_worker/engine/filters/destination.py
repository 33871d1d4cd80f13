"""Checks that always run, on the hosts, cells, zones and aggregates that a request names."""

from collections.abc import Iterable

from scheduler_worker.engine.filters.base import Check
from scheduler_worker.plugin import HostState, Mask, NoValidHost, Request, Search
from scheduler_worker.state.fleet.fleet import Change, Fleet


class RequestedHostCheck(Check):
    name = "requested host"
    objection = "is not the requested host"
    run_on_rebuild = True

    def applies(self, request: Request) -> bool:
        return bool(request.destination.host or request.destination.node)

    def mask(self, search: Search) -> Mask:
        host, nodename = search.request.destination.host, search.request.destination.node
        nodes = [
            node
            for node in search.fleet.named(host or nodename or "")
            if host in (None, node.host) and nodename in (None, node.nodename)
        ]
        if not nodes:
            raise NoValidHost(f"No such host - host: {host} node: {nodename} ")
        return search.fleet.mask_of(nodes)


class IgnoredHostsCheck(Check):
    name = "ignored hosts"
    objection = "is among the hosts that the request ignores"
    run_on_rebuild = True

    def applies(self, request: Request) -> bool:
        return bool(request.ignore_hosts)

    def mask(self, search: Search) -> Mask:
        return ~_on_hosts(search.fleet, search.request.ignore_hosts)


class ForcedHostsCheck(Check):
    name = "forced hosts"
    objection = "is not among the hosts that the request forces"
    run_on_rebuild = True

    def applies(self, request: Request) -> bool:
        return bool(request.force_hosts or request.force_nodes)

    def mask(self, search: Search) -> Mask:
        fleet, hosts, nodes = search.fleet, search.request.force_hosts, search.request.force_nodes
        mask = _on_hosts(fleet, hosts) if hosts else search.candidates
        if nodes:
            named = (node for name in nodes for node in fleet.named(name) if node.nodename == name)
            mask = mask & fleet.mask_of(named)
        return mask & _may_have_instance(search) if search.request.is_rebuild else mask

    def requirement(self, request: Request) -> str:
        return "the instance's own host, for a rebuild" if request.is_rebuild else ""

    def why_not(self, host: HostState, search: Search) -> str:
        if search.request.is_rebuild and not _may_have_instance(search)[host.row]:
            return "does not have the instance that is to be rebuilt"
        return self.objection


def _may_have_instance(search: Search) -> Mask:
    """Return the nodes that may be running the instance that is to be rebuilt.

    A rebuild claims no resources and skips most checks, so it must not go anywhere else.
    """
    fleet, request = search.fleet, search.request
    if nodes := fleet.locate(request.instance_uuids[0]):
        return fleet.mask_of(nodes)
    # No report lists the instance. Nova names a cell only for an instance that it has built, so
    # then, or if the request gives no UUID to look for, any node may have it.
    if request.destination.cell_uuid or request.is_anonymous:
        return fleet.everywhere()
    return fleet.categories("omits instances", _omits_instances, Change.USAGE).among([True])


def _omits_instances(node: HostState) -> bool:
    return node.report.instances is None


def _on_hosts(fleet: Fleet, hosts: Iterable[str]) -> Mask:
    """Return the nodes of these hosts, comparing the names without regard to case."""
    return fleet.mask_of(
        node for name in hosts for node in fleet.named(name) if node.host.lower() == name.lower()
    )


class NovaCellCheck(Check):
    """Keeps a move within its Nova cell, and keeps all other requests out of disabled cells."""

    name = "cell"
    run_on_rebuild = True

    def mask(self, search: Search) -> Mask:
        destination = search.request.destination
        wanted = None if destination.allow_cross_cell_move else destination.cell_uuid

        def admits(cell: tuple[str | None, bool]) -> bool:
            cell_uuid, is_disabled = cell
            return cell_uuid in (None, wanted) if wanted else not is_disabled

        cells = search.fleet.categories(
            "cell", lambda node: (node.report.facts.cell_uuid, node.report.facts.cell_disabled)
        )
        return cells.judge(wanted, admits)

    def why_not(self, host: HostState, search: Search) -> str:
        return "is in a disabled cell" if host.report.facts.cell_disabled else "is in another cell"


class ZoneCheck(Check):
    name = "zone"

    def applies(self, request: Request) -> bool:
        return bool(request.availability_zone)

    def mask(self, search: Search) -> Mask:
        if search.request.is_forced and not search.fleet.settings.zones_from_placement:
            # Without Placement, Nova checks the zone in a filter, and forced hosts skip filters.
            return search.candidates
        zone = search.request.availability_zone
        return search.fleet.by_zones.judge(zone, lambda names: zone in names)

    def requirement(self, request: Request) -> str:
        return f"availability zone {request.availability_zone}"

    def why_not(self, host: HostState, search: Search) -> str:
        zones = ", ".join(sorted(host.zones))
        return f"is in zone {zones}, not {search.request.availability_zone}"


class AggregateCheck(Check):
    """Enforces the aggregates that a request must and must not be in, as `member_of` does."""

    name = "aggregates"
    objection = "is outside the aggregates that the request may use"

    def applies(self, request: Request) -> bool:
        return bool(request.demand.member_of or request.demand.not_member_of)

    def mask(self, search: Search) -> Mask:
        wanted, unwanted = search.request.demand.member_of, search.request.demand.not_member_of
        return search.fleet.categories("memberships", _memberships).judge(
            (wanted, unwanted),
            lambda uuids: uuids.isdisjoint(unwanted) and all(uuids & some for some in wanted),
        )


def _memberships(node: HostState) -> frozenset[str]:
    """Return the ids of the node's aggregates, which are Placement's if the report gives those.

    Otherwise each label also counts as an aggregate named `key=value`, unless a real aggregate of
    the node sets the same key.
    """
    if (in_placement := node.report.facts.placement_aggregates) is not None:
        return in_placement
    overridden = {key for aggregate in node.aggregates for key in aggregate.metadata}
    labels = node.report.facts.labels
    return frozenset(
        [
            *(aggregate.uuid or aggregate.id for aggregate in node.aggregates),
            *(f"{key}={labels[key]}" for key in labels.keys() - overridden),
        ]
    )


class PlacementCheck(Check):
    """Passes only the nodes that Placement offered, if it was asked, and has not refused."""

    name = "Placement"
    objection = "is disabled in Placement, or has no room for the request there"

    def applies(self, request: Request) -> bool:
        return request.offered_nodes is not None or bool(request.refused_nodes)

    def mask(self, search: Search) -> Mask:
        fleet, offered = search.fleet, search.request.offered_nodes
        mask = ~fleet.mask_of(filter(None, map(fleet.get, search.request.refused_nodes)))
        if offered is not None:
            mask &= fleet.categories("uuid", lambda node: node.report.facts.uuid).among(offered)
        return mask
