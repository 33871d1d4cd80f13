"""A node and a request in the shapes that Nova's plug-ins expect. Call `load_nova` first."""

import copy
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import msgspec
from nova import objects
from nova.pci.stats import PciDeviceStats

from scheduler_worker.model.hardware import Networks, NumaCell, PciPool
from scheduler_worker.model.records import Aggregate
from scheduler_worker.model.report import Instance
from scheduler_worker.model.request import Request
from scheduler_worker.plugin import HostState, Search
from scheduler_worker.wire.objects import DATA, as_text


class NovaHostState:
    """Nova's HostState. Its objects are costly, so each is built only if a plug-in reads it."""

    def __init__(self, node: HostState, search: Search) -> None:
        self.node = node
        self.limits: dict[str, Any] = {}
        self._search = search

    def __getattr__(self, name: str) -> Any:
        """The names and figures, which ours has under the same names."""
        return getattr(self.node, name)

    def __repr__(self) -> str:
        return f"({self.node.host}, {self.node.nodename})"

    @property
    def updated(self) -> datetime:
        return datetime.fromtimestamp(self.node.reported_at, UTC)

    @property
    def cpu_info(self) -> str | None:
        info = self.node.report.facts.cpu_info
        return msgspec.json.encode(info).decode() if isinstance(info, dict) else info

    @property
    def supported_instances(self) -> list[list[str]]:
        return [list(each) for each in self.node.report.facts.supported_instances]

    @cached_property
    def stats(self) -> dict[str, str]:
        return as_text(self.node.report.stats)

    @cached_property
    def service(self) -> dict[str, Any]:
        report = self.node.report
        return {
            "host": report.host,
            "binary": "nova-compute",
            "topic": "compute",
            "disabled": not report.enabled,
            "disabled_reason": report.disabled_reason,
            "forced_down": False,
            **dict.fromkeys(("created_at", "updated_at", "last_seen_up"), self.updated),
        }

    @cached_property
    def aggregates(self) -> list[Any]:
        built = self._search.memo.setdefault(Aggregate, {})
        for aggregate in self.node.aggregates:
            if aggregate.id not in built:
                built[aggregate.id] = _aggregate(aggregate)
        return [built[aggregate.id] for aggregate in self.node.aggregates]

    @cached_property
    def instances(self) -> dict[str, Any]:
        return {uuid: self._instance(uuid, each) for uuid, each in self.node.instances.items()}

    @cached_property
    def metrics(self) -> Any:
        known = objects.fields.MonitorMetricType.ALL
        metrics = [
            objects.MonitorMetric(name=name, value=value, timestamp=self.updated, source="report")
            for name, value in self.node.report.metrics.items()
            if name in known
        ]
        return objects.MonitorMetricList(objects=metrics)

    @cached_property
    def numa_topology(self) -> Any:
        cells = [_numa_cell(cell) for cell in self.node.hardware.cells]
        return objects.NUMATopology(cells=cells) if cells else None

    @cached_property
    def pci_stats(self) -> Any:
        pools = [_pci_pool(pool) for pool in self.node.hardware.pools]
        return PciDeviceStats(self.numa_topology, stats=pools)

    @cached_property
    def allocation_candidates(self) -> list[dict[str, Any]]:
        resources = dict(self._search.request.demand.resources)
        return [
            {"allocations": {self.uuid: {"resources": resources}}, "mappings": {"": [self.uuid]}}
        ]

    def _instance(self, uuid: str, known: Instance) -> Any:
        return objects.Instance(
            uuid=uuid,
            host=self.node.host,
            node=self.node.nodename,
            project_id=known.project_id,
            instance_type_id=_number(known.flavor_id),
        )


def request_spec(search: Search) -> Any:
    """The RequestSpec, brought up to the instance that is being placed."""
    spec = search.memo.get(request_spec)
    if spec is None:
        spec = search.memo[request_spec] = _request_spec(search.request)
    spec.instance_uuid = search.instance_uuid
    if "instance_group" in spec and spec.instance_group and search.request.group:
        picked = {node.host for node in search.picks}
        spec.instance_group.hosts = sorted(search.request.group.hosts | picked)
    return spec


def _request_spec(request: Request) -> Any:
    """Callers other than Nova send little or no RequestSpec, so the usual fields are filled in."""
    sent = request.nova_spec or {}
    is_from_nova = "limits" in sent.get(DATA, ())
    if is_from_nova:
        return objects.RequestSpec.obj_from_primitive(copy.deepcopy(sent))
    flavor = msgspec.structs.asdict(request.flavor)
    return objects.RequestSpec(
        flavor=objects.Flavor(
            **flavor | {"id": _number(flavor["id"]) or 0, "name": flavor["name"] or ""}
        ),
        image=objects.ImageMeta.from_dict({"properties": request.image.properties}),
        project_id=request.project_id,
        user_id=request.user_id,
        availability_zone=request.availability_zone,
        num_instances=len(request.instance_uuids),
        scheduler_hints={name: list(values) for name, values in request.hints.items()},
        is_bfv=request.is_bfv,
        **dict.fromkeys(("instance_group", "numa_topology", "pci_requests", "retry")),
    )


def _number(identifier: str | None) -> int | None:
    return int(identifier) if identifier and identifier.isdecimal() else None


def _aggregate(aggregate: Aggregate) -> Any:
    built = objects.Aggregate(
        id=_number(aggregate.id) or 0,
        name=aggregate.name,
        hosts=sorted(aggregate.hosts),
        metadata=dict(aggregate.metadata),
    )
    if aggregate.uuid:
        built.uuid = aggregate.uuid
    return built


def _numa_cell(cell: NumaCell) -> Any:
    networks = cell.network_metadata or Networks()
    return objects.NUMACell(
        id=cell.id,
        socket=cell.socket,
        memory=cell.memory,
        memory_usage=cell.memory_usage,
        cpuset=set(cell.cpuset),
        cpu_usage=cell.cpu_usage,
        pcpuset=set(cell.pcpuset),
        pinned_cpus=set(cell.pinned_cpus),
        siblings=[set(core) for core in cell.siblings],
        mempages=[
            objects.NUMAPagesTopology(**msgspec.structs.asdict(pages)) for pages in cell.mempages
        ],
        network_metadata=objects.NetworkMetadata(
            physnets=set(networks.physnets), tunneled=networks.tunneled
        ),
    )


def _pci_pool(pool: PciPool) -> Any:
    tags = dict(pool.properties)
    if kind := tags.get("dev_type"):  # we keep values in lower case, and Nova compares this one
        tags["dev_type"] = next(
            (k for k in objects.fields.PciDeviceType.ALL if k.lower() == kind), kind
        )
    return objects.PciDevicePool(
        vendor_id=tags.pop("vendor_id", None) or "",
        product_id=tags.pop("product_id", None) or "",
        numa_node=pool.numa_node,
        count=pool.count,
        tags=tags,
    )
