"""A fleet as it might be: with more hosts, with fewer, or under other allocation ratios."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from scheduler_worker.model import limits
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.groups import Membership
from scheduler_worker.model.holds import Slot
from scheduler_worker.model.records import Aggregate, Claim, HostType, Record
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, VCPU, HostReport
from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.fleet.state import ZONE_KEY, HostState
from scheduler_worker.state.snapshot import NodeSnapshot, Snapshot

# Each of these names is both a config option and a field of a report.
RATIO_NAMES = {
    VCPU: "cpu_allocation_ratio",
    MEMORY_MB: "ram_allocation_ratio",
    DISK_GB: "disk_allocation_ratio",
}
_ON_A_NODE = Claim, Membership, HostType


def with_copies(
    fleet: Snapshot, model: HostState, empty: HostReport, count: int, place: Mapping[str, str]
) -> Snapshot:
    """Adds hosts that report as `empty` does, and are in the model's aggregates.

    `place` has the labels or metadata in which they differ from the model, such as their rack.
    """
    if len(fleet.nodes) + count > limits.MAX_NODES:
        raise InvalidRequest(f"--add-hosts: a fleet has at most {limits.MAX_NODES:,} nodes.")
    taken = {name for node in fleet.nodes for name in node.report.key}
    unused = (name for n in itertools.count(1) if (name := f"{model.host}-new-{n}") not in taken)
    names = list(itertools.islice(unused, count))
    facts = replace(empty.facts, labels={**empty.facts.labels, **place})
    empty = replace(
        empty, facts=replace(facts, placement_zones=None) if ZONE_KEY in place else facts
    )
    copies = [NodeSnapshot(replace(empty, host=x, node=x), fleet.taken_at) for x in names]
    joined = {each.id for each in model.aggregates if place.keys().isdisjoint(each.metadata)}
    records = [
        replace(each, hosts=each.hosts.union(names))
        if isinstance(each, Aggregate) and each.id in joined
        else each
        for each in fleet.records
    ]
    # An aggregate that names the model's place may say more, and the rest holds for the copies too.
    records += [
        replace(
            each,
            id=f"{each.id} for {names[0]}",
            hosts=frozenset(names),
            metadata={key: place.get(key, value) for key, value in each.metadata.items()},
        )
        for each in model.aggregates
        if each.id not in joined
    ]
    return replace(fleet, nodes=[*fleet.nodes, *copies], records=records)


def without_nodes(fleet: Snapshot, gone: Collection[NodeKey]) -> Snapshot:
    """Takes nodes out together with all that is on them. A hold's slots there lose their node."""

    def remaining() -> Iterator[Record]:
        for each in fleet.records:
            if isinstance(each, Slot) and each.node_key in gone:
                yield replace(each, node_key=None)
            elif not (isinstance(each, _ON_A_NODE) and (each.host, each.node) in gone):
                yield each

    nodes = [node for node in fleet.nodes if node.report.key not in gone]
    return replace(fleet, nodes=nodes, records=list(remaining()))


def with_ratios(fleet: Snapshot, ratios: Mapping[str, float]) -> Snapshot:
    """Sets the allocation ratio of each of these resource classes on every node."""
    for resource in ratios:
        _check_can_override(resource, [node.report for node in fleet.nodes])
    nodes = [replace(node, report=_with_ratios(node.report, ratios)) for node in fleet.nodes]
    return replace(fleet, nodes=nodes)


def _check_can_override(resource: str, reports: Sequence[HostReport]) -> None:
    classes = set(RATIO_NAMES).union(*(report.inventories for report in reports))
    if resource not in classes:
        known = ", ".join(sorted(classes))
        raise InvalidRequest(f"--ratio: no host has {resource}. They have {known}.")
    for report in reports:
        providers = report.facts.placement_providers or ()
        supplies = (supply for provider in providers for supply in provider.supplies)
        if any(each.resource == resource and each.free is not None for each in supplies):
            raise InvalidRequest(
                f"--ratio: {report.host!r} has {resource} from other resource providers, "
                "and its report gives only what is free of them."
            )


def _with_ratios(report: HostReport, ratios: Mapping[str, float]) -> HostReport:
    flat = {RATIO_NAMES[name]: ratios[name] for name in ratios.keys() & RATIO_NAMES.keys()}
    inventories = {
        name: replace(each, allocation_ratio=ratios.get(name, each.allocation_ratio))
        for name, each in report.inventories.items()
    }
    return replace(report, usage=replace(report.usage, **flat), inventories=inventories)
