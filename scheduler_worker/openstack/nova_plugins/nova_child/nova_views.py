"""The worker's hosts and request, in the shapes that Nova's plug-ins expect."""

from __future__ import annotations

from datetime import datetime, timezone
from functools import cached_property
from typing import Any, Dict

from nova import context, objects
from nova.pci.stats import PciDeviceStats

Record = Dict[str, Any]


class Mirror:
    """The records of a fleet, by row. Objects are built from them anew for each request."""

    def __init__(self) -> None:
        self._hosts: dict[int, Record] = {}
        self._aggregates: dict[str, Record] = {}

    def update(
        self, hosts: list[Record], aggregates: dict[str, Record], request: Record | None
    ) -> None:
        if request:
            self.request = request
            self._spec: Any = None
            self._states: dict[int, HostState] = {}
            self._built_aggregates: dict[str, Any] = {}
        self._aggregates.update(aggregates)
        for record in hosts:
            self._hosts[record["row"]] = record
            self._states.pop(record["row"], None)

    def host_states(self, rows: list[int]) -> list[HostState]:
        for row in rows:
            if row not in self._states:
                self._states[row] = HostState(self._hosts[row], self)
        return [self._states[row] for row in rows]

    def aggregate(self, key: str) -> Any:
        if key not in self._built_aggregates:
            self._built_aggregates[key] = objects.Aggregate(**self._aggregates[key])
        return self._built_aggregates[key]

    def request_spec(self, turn: Record) -> Any:
        """The RequestSpec, as Nova would have it for the instance that is being placed."""
        if self._spec is None:
            self._spec = _request_spec(self.request)
        spec = self._spec
        spec.instance_uuid = turn["instance_uuid"]
        if "instance_group" in spec and spec.instance_group and turn["group_hosts"] is not None:
            spec.instance_group.hosts = turn["group_hosts"]
        return spec


class HostState:
    """Nova's HostState. Its objects are costly, so each is built only if a plug-in reads it."""

    host: str
    nodename: str
    uuid: str | None

    def __init__(self, record: Record, mirror: Mirror) -> None:
        vars(self).update(record["attributes"])
        self.row: int = record["row"]
        self.limits: Record = {}
        self._record = record
        self._mirror = mirror

    def __repr__(self) -> str:
        return f"({self.host}, {self.nodename})"

    @property
    def updated(self) -> datetime:
        return datetime.fromtimestamp(self._record["reported_at"], timezone.utc)

    @cached_property
    def supported_instances(self) -> list[list[str]]:
        return [list(each) for each in self._record["supported_instances"]]

    @cached_property
    def stats(self) -> dict[str, str]:
        return dict(self._record["stats"])

    @cached_property
    def service(self) -> Record:
        return {
            "host": self.host,
            "binary": "nova-compute",
            "topic": "compute",
            "forced_down": False,
            **self._record["service"],
            **dict.fromkeys(("created_at", "updated_at", "last_seen_up"), self.updated),
        }

    @cached_property
    def aggregates(self) -> list[Any]:
        return [self._mirror.aggregate(key) for key in self._record["aggregates"]]

    @cached_property
    def instances(self) -> Record:
        return {
            uuid: objects.Instance(
                uuid=uuid,
                host=self.host,
                node=self.nodename,
                project_id=project_id,
                instance_type_id=flavor_id,
            )
            for uuid, project_id, flavor_id in self._record["instances"]
        }

    @cached_property
    def metrics(self) -> Any:
        metrics = [
            objects.MonitorMetric(name=name, value=value, timestamp=self.updated, source="report")
            for name, value in self._record["metrics"].items()
            if name in objects.fields.MonitorMetricType.ALL
        ]
        return objects.MonitorMetricList(objects=metrics)

    @cached_property
    def numa_topology(self) -> Any:
        cells = [_numa_cell(cell) for cell in self._record["hardware"]["cells"]]
        return objects.NUMATopology(cells=cells) if cells else None

    @cached_property
    def pci_stats(self) -> Any:
        pools = [_pci_pool(pool) for pool in self._record["hardware"]["pools"]]
        return PciDeviceStats(self.numa_topology, stats=pools)

    @cached_property
    def allocation_candidates(self) -> list[Record]:
        resources = dict(self._mirror.request["resources"])
        return [
            {"allocations": {self.uuid: {"resources": resources}}, "mappings": {"": [self.uuid]}}
        ]


def _request_spec(request: Record) -> Any:
    caller = context.RequestContext.from_dict(request["context"])
    if "primitive" in request:
        return objects.RequestSpec.obj_from_primitive(request["primitive"], caller)
    return objects.RequestSpec(
        caller,
        flavor=objects.Flavor(**request["flavor"]),
        image=objects.ImageMeta.from_dict({"properties": request["image_properties"]}),
        **request["fields"],
        **dict.fromkeys(("instance_group", "numa_topology", "pci_requests", "retry")),
    )


def _numa_cell(cell: Record) -> Any:
    networks = cell["network_metadata"] or {}
    return objects.NUMACell(
        **{name: cell[name] for name in ("id", "socket", "memory", "memory_usage", "cpu_usage")},
        **{name: set(cell[name]) for name in ("cpuset", "pcpuset", "pinned_cpus")},
        siblings=[set(core) for core in cell["siblings"]],
        mempages=[objects.NUMAPagesTopology(**pages) for pages in cell["mempages"]],
        network_metadata=objects.NetworkMetadata(
            physnets=set(networks.get("physnets", ())), tunneled=networks.get("tunneled", False)
        ),
    )


def _pci_pool(pool: Record) -> Any:
    tags = dict(pool["properties"])
    if kind := tags.get("dev_type"):  # We keep this in lower case, and Nova matches the case.
        tags["dev_type"] = next(
            (k for k in objects.fields.PciDeviceType.ALL if k.lower() == kind), kind
        )
    return objects.PciDevicePool(
        vendor_id=tags.pop("vendor_id", None) or "",
        product_id=tags.pop("product_id", None) or "",
        numa_node=pool["numa_node"],
        count=pool["count"],
        tags=tags,
    )
