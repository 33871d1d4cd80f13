"""What the child must be told, for its copy of a fleet and of the request to be current."""

import itertools
import json
from typing import Any

import msgspec
import numpy as np

from scheduler_worker.bus.wire.objects import DATA, as_text
from scheduler_worker.model.records import Aggregate
from scheduler_worker.plugin import HostState, Request, Search

# The attributes that Nova's HostState and ours have in common.
_SHARED = (
    *("host", "nodename", "uuid", "cell_uuid", "host_ip"),
    *("hypervisor_hostname", "hypervisor_type", "hypervisor_version", "cpu_info"),
    *("total_usable_ram_mb", "free_ram_mb", "total_usable_disk_gb", "free_disk_mb"),
    *("disk_mb_used", "vcpus_total", "vcpus_used", "num_instances", "num_io_ops", "failed_builds"),
    *("cpu_allocation_ratio", "ram_allocation_ratio", "disk_allocation_ratio"),
)

_serial_numbers = itertools.count(1)


class Mirror:
    """Remembers what was sent of one fleet."""

    def __init__(self) -> None:
        self.number = next(_serial_numbers)
        # What plug-ins have used of the current request's time.
        self.seconds_spent = 0.0
        self._versions = np.zeros(0)
        self._aggregates: dict[str, Aggregate] = {}
        # A search's own list stands for it: the search itself would keep its fleet alive.
        self._picks: list[HostState] | None = None

    def has_seen(self, search: Search) -> bool:
        return search.picks is self._picks

    def news(self, search: Search) -> dict[str, Any]:
        """The arguments of a question to the child. They count as sent, so they must be."""
        versions, request = search.column(_new_version), search.request
        self._versions = np.resize(self._versions, len(versions))
        rows = np.flatnonzero((versions != self._versions) & search.candidates)
        nodes = [search.fleet.nodes[row] for row in rows.tolist()]
        aggregates = {
            each.id: each
            for node in nodes
            for each in node.aggregates
            if self._aggregates.get(each.id) is not each
        }
        changes = {
            "hosts": list(map(_host, nodes)),
            "aggregates": {key: _aggregate(each) for key, each in aggregates.items()},
            "request": None if self.has_seen(search) else _request(request),
        }
        self._versions[rows] = versions[rows]
        self._aggregates |= aggregates
        self._picks = search.picks
        picked = {node.host for node in search.picks}
        return {
            "mirror": self.number,
            "changes": changes,
            "rows": np.flatnonzero(search.candidates).tolist(),
            "turn": {
                "index": len(search.picks),
                "instance_uuid": search.instance_uuid,
                "group_hosts": request.group and sorted(request.group.hosts | picked),
            },
        }


def _new_version(node: HostState) -> float:
    """A column asks again only for a node that has changed."""
    return next(_serial_numbers)


def _host(node: HostState) -> dict[str, Any]:
    report, attributes = node.report, {name: getattr(node, name) for name in _SHARED}
    if isinstance(node.cpu_info, dict):
        attributes["cpu_info"] = json.dumps(node.cpu_info)
    return {
        "row": node.row,
        "attributes": attributes,
        "reported_at": node.reported_at,
        "supported_instances": node.supported_instances,
        "stats": as_text(report.stats),
        "metrics": report.metrics,
        "service": {"disabled": not report.enabled, "disabled_reason": report.disabled_reason},
        "aggregates": [each.id for each in node.aggregates],
        "instances": [
            (uuid, each.project_id, _number(each.flavor_id))
            for uuid, each in node.instances.items()
        ],
        "hardware": node.hardware,
    }


def _aggregate(aggregate: Aggregate) -> dict[str, Any]:
    return {
        "id": _number(aggregate.id) or 0,
        "name": aggregate.name,
        "hosts": sorted(aggregate.hosts),
        "metadata": aggregate.metadata,
    } | ({"uuid": aggregate.uuid} if aggregate.uuid else {})


def _request(request: Request) -> dict[str, Any]:
    """Callers other than Nova send little or no RequestSpec, so the usual fields are filled in."""
    owner = {"project_id": request.project_id, "user_id": request.user_id}
    sent = request.context.reveal() if request.context else {}
    common = {
        # Left unsaid, `is_admin` would be looked up in Nova's policy files.
        "context": owner | {"is_admin": False} | {k: v for k, v in sent.items() if v is not None},
        "resources": request.demand.resources,
    }
    if "limits" in (request.nova_spec or {}).get(DATA, ()):
        return common | {"primitive": request.nova_spec}
    flavor = msgspec.structs.asdict(request.flavor)
    return common | {
        "flavor": flavor | {"id": _number(flavor["id"]) or 0, "name": flavor["name"] or ""},
        "image_properties": request.image.properties,
        "fields": {
            **owner,
            "availability_zone": request.availability_zone,
            "num_instances": len(request.instance_uuids),
            "scheduler_hints": request.hints,
            "is_bfv": request.is_bfv,
        },
    }


def _number(identifier: str | None) -> int | None:
    return int(identifier) if identifier and identifier.isdecimal() else None
