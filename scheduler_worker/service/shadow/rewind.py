"""The cache as it was before Nova answered some calls, whose instances it may count already."""

from collections.abc import Iterable

from msgspec.structs import replace

from scheduler_worker.model.report import HostReport
from scheduler_worker.model.request import Request
from scheduler_worker.service.shadow.call import Call
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.state import HostState


def is_given(node: HostState, instance_uuid: str, request: Request) -> bool:
    """Whether the node has the instance by this request, and is not where it moves from."""
    listed = (node.report.instances or {}).get(instance_uuid)
    is_old_size = listed and listed.flavor_id not in (None, request.flavor.id)
    return not (is_old_size or node.host in request.ignore_hosts or request.is_rebuild)


def rewind(draft: Draft, calls: Iterable[Call]) -> None:
    """Take the calls' instances out of the nodes' reports.

    A report does not say which pinned CPUs and devices each instance has, so those stay taken.
    """
    requests: dict[str, Request] = {}
    for call in calls:
        for uuid in call.request.instance_uuids:
            requests.setdefault(uuid, call.request)
    uuids, fleet = frozenset(requests), draft.cache.fleet
    listing = {node for uuid in uuids for node in fleet.locate(uuid) if uuid in node.listed}
    allocated = {
        node
        for node in fleet.nodes
        if node.report.consumers and not uuids.isdisjoint(node.report.consumers)
    }
    for node in listing | allocated:
        for uuid in uuids & {*node.listed, *(node.report.consumers or ())}:
            if is_given(node, uuid, requests[uuid]):
                draft.suppose(node, _without(uuid, requests[uuid], node))


def _without(uuid: str, request: Request, node: HostState) -> HostReport:
    """The node's report without an instance, which Placement may know before the host lists it."""
    report, flavor = node.own_report, request.flavor
    is_listed = uuid in (report.instances or ())
    if is_listed if report.consumers is None else uuid in report.consumers:
        taken = node.resources_for(request.demand)
        inventories = {
            name: replace(each, used=max(each.used - taken.get(name, 0), 0))
            for name, each in report.inventories.items()
        }
        consumers = report.consumers and report.consumers - {uuid}
        report = replace(report, inventories=inventories, consumers=consumers)
    if not (is_listed and report.instances):
        return report
    usage, count, builds = report.usage, report.workload.num_instances, report.workload.io_workload
    disk_gb, least = flavor.local_gb(request.is_bfv), usage.disk_available_least
    usage = replace(
        usage,
        vcpus_used=max(usage.vcpus_used - flavor.vcpus, 0),
        memory_mb_used=max(usage.memory_mb_used - flavor.memory_mb, 0),
        local_gb_used=max(usage.local_gb_used - disk_gb, 0),
        disk_available_least=None if least is None else least + disk_gb,
    )
    # A host counts a build among its I/O, but not an instance that is moving in.
    builds = max(builds - (request.destination.cell_uuid is None), 0)
    workload = replace(report.workload, num_instances=count and count - 1, io_workload=builds)
    others = {other: each for other, each in report.instances.items() if other != uuid}
    return replace(report, usage=usage, workload=workload, instances=others)
