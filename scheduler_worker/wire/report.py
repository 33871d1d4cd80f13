"""A host's capabilities, to a HostReport."""

import contextlib
import functools
import sys
from datetime import datetime
from typing import Annotated, Any

import msgspec

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_REPORT_BYTES
from scheduler_worker.model.report import (
    FLAT_FIGURES,
    HostFacts,
    HostReport,
    Instance,
    Inventory,
    Usage,
    Workload,
)
from scheduler_worker.model.value import LARGEST_FIGURE, Name, Value
from scheduler_worker.wire.dialects import modernise
from scheduler_worker.wire.hardware import parse_host_hardware
from scheduler_worker.wire.objects import as_text, parse, parse_object, seconds, size_as_json

_Metric = Annotated[float, msgspec.Meta(ge=-LARGEST_FIGURE, le=LARGEST_FIGURE)]

_SHARED_FACTS = ("traits", "supported_instances", "cpu_info")


class _ListedInstance(Value, frozen=True):
    uuid: str
    project_id: str | None = None
    flavor_id: int | str | None = None
    image_properties: dict[str, Any] | None = None


class _Report(Value, frozen=True):
    host: Name
    hypervisor_hostname: Name | None = None
    timestamp: datetime | None = None
    enabled: bool = True
    disabled_reason: str | None = None
    inventories: dict[str, Any] = {}
    instances: list[str | _ListedInstance] | None = None
    consumers: frozenset[str] | None = None
    stats: dict[str, Any] = {}
    metrics: dict[str, _Metric] = {}
    labels: dict[str, str | int | float | bool | None] = {}
    numa_cells: Any = None
    pci_device_pools: Any = None


_KNOWN_KEYS = frozenset(
    (*_Report.__struct_fields__, *HostFacts.__struct_fields__, *Usage.__struct_fields__)
)
_FEW_STATS = 8
_UNDESCRIBED = Instance()
# A hundred thousand nodes need not each have empty dicts of their own. Reports are never changed.
_EMPTY: dict[str, Any] = {}


def read_report(capabilities: Any, host: Any) -> HostReport:
    """Raises InvalidRequest naming the field. The report's own `host` wins over the cast's."""
    given = parse_object(capabilities, dict[str, Any], "capabilities")
    given.setdefault("host", host)
    if given.get("hypervisor_hostname") == "":
        del given["hypervisor_hostname"]
    if (size := size_as_json(given, "capabilities")) > MAX_REPORT_BYTES:
        raise InvalidRequest(f"capabilities: {size} bytes is over the limit of {MAX_REPORT_BYTES}")
    given = modernise(given)
    report = parse(given, _Report, "")
    inventories = {
        resource: parse_object(inventory, Inventory, f"inventories.{resource}")
        for resource, inventory in report.inventories.items()
    }
    # Where a report gives only an inventory, weighers and filters read that.
    for resource, flat in FLAT_FIGURES.items():
        if flat not in given and (inventory := inventories.get(resource)):
            given[flat], given[f"{flat}_used"] = inventory.total, inventory.used
    try:
        hardware = parse_host_hardware(report.numa_cells, report.pci_device_pools)
    except (msgspec.ValidationError, ValueError) as error:
        raise InvalidRequest(str(error)) from None
    stats, workload = _stats(report.stats)
    return HostReport(
        host=report.host,
        node=report.hypervisor_hostname or report.host,
        timestamp=seconds(report.timestamp) if report.timestamp else None,
        enabled=report.enabled,
        disabled_reason=report.disabled_reason,
        facts=_facts(given | {"labels": as_text(report.labels)}),
        usage=parse(given, Usage, ""),
        workload=workload,
        inventories=inventories or _EMPTY,
        hardware=hardware,
        instances=None if report.instances is None else dict(map(_listed, report.instances)),
        consumers=report.consumers,
        stats=stats,
        metrics=report.metrics or _EMPTY,
        extra={key: given[key] for key in given.keys() - _KNOWN_KEYS} or _EMPTY,
    )


def _facts(given: dict[str, Any]) -> HostFacts:
    model = msgspec.json.encode({key: given.pop(key) for key in _SHARED_FACTS if key in given})
    shared, own = _facts_of_model(model), parse(given, HostFacts, "")
    return msgspec.structs.replace(
        own,
        cell_uuid=own.cell_uuid and sys.intern(own.cell_uuid),
        hypervisor_type=own.hypervisor_type and sys.intern(own.hypervisor_type),
        labels=own.labels or _EMPTY,
        candidate_host_types=own.candidate_host_types or _EMPTY,
        traits=shared.traits,
        supported_instances=shared.supported_instances,
        cpu_info=shared.cpu_info,
    )


@functools.lru_cache(maxsize=1024)
def _facts_of_model(model: bytes) -> HostFacts:
    """The bulky facts, read once and shared by all the machines of one model."""
    given = msgspec.json.decode(model)
    if isinstance(given.get("cpu_info"), str):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):  # then it is a description
            given["cpu_info"] = msgspec.json.decode(given["cpu_info"], type=dict[str, Any])
    return parse(given, HostFacts, "")


def _stats(given: dict[str, Any]) -> tuple[dict[str, Any], Workload]:
    """Short ones are a few small counts, which many nodes have alike and can share."""
    if len(given) <= _FEW_STATS and all(type(value) is int for value in given.values()):
        return _shared_stats(tuple(given.items()))
    return given, parse_object(given, Workload, "stats")


@functools.lru_cache(maxsize=1024)
def _shared_stats(counts: tuple[tuple[str, int], ...]) -> tuple[dict[str, Any], Workload]:
    return dict(counts), parse(dict(counts), Workload, "stats")


def _listed(entry: str | _ListedInstance) -> tuple[str, Instance]:
    if isinstance(entry, str):
        return entry, _UNDESCRIBED
    properties = entry.image_properties
    return entry.uuid, describe_instance(
        entry.project_id,
        entry.flavor_id,
        frozenset((key, str(value)) for key, value in properties.items()) if properties else None,
    )


@functools.lru_cache(maxsize=65536)
def describe_instance(
    project_id: str | None,
    flavor_id: int | str | None,
    image_properties: frozenset[tuple[str, str]] | None,
) -> Instance:
    flavor = None if flavor_id is None else str(flavor_id)
    return Instance(project_id, flavor, image_properties or _UNDESCRIBED.image_properties)
