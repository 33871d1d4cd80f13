"""Reads the `capabilities` that a host publishes into a HostReport."""

import contextlib
import functools
import re
import sys
from datetime import datetime
from typing import Annotated, Any

import msgspec

from scheduler_worker.bus.wire.dialects import modernise
from scheduler_worker.bus.wire.host_hardware import parse_host_hardware
from scheduler_worker.bus.wire.instances import read_instances
from scheduler_worker.bus.wire.load import read_load
from scheduler_worker.bus.wire.objects import as_text, parse_object, seconds
from scheduler_worker.bus.wire.plain_json import size_as_json
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_REPORT_BYTES, MAX_RESOURCE_CLASSES
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.report import (
    FLAT_FIGURES,
    FlatUsage,
    HostFacts,
    HostReport,
    Inventory,
    Outage,
    SharedPool,
    Workload,
)
from scheduler_worker.model.value import Identifier, Name, Text, Value

# A metric may be any finite number, as counters of nanoseconds pass `LARGEST_FIGURE` in months.
_Metric = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]

_Fields = dict[Identifier, Any]
_SHARED_FACTS = ("traits", "supported_instances", "cpu_info")


class _Report(Value, frozen=True):
    host: Name
    hypervisor_hostname: Name | None = None
    timestamp: datetime | None = None
    enabled: bool = True
    disabled_reason: Text | None = None
    outage: Outage | None = None
    inventories: dict[Identifier, Any] = {}
    shared_pools: tuple[SharedPool, ...] = ()
    instances: Any = None
    consumers: frozenset[Identifier] | None = None
    is_summary: bool = False
    stats: dict[Identifier, Any] = {}
    metrics: dict[Identifier, _Metric] = {}
    labels: dict[Identifier, Text | int | _Metric | bool | None] = {}
    numa_cells: Any = None
    pci_device_pools: Any = None
    load: Any = None


_KNOWN_KEYS = frozenset(
    (*_Report.__struct_fields__, *HostFacts.__struct_fields__, *FlatUsage.__struct_fields__)
)
_EARLIEST, _LATEST = seconds(datetime.min), seconds(datetime(9999, 1, 1))
_FEW_STATS = 8
_VERSION_TRAIT = re.compile(r"NOVA_VERSION_(\d{1,9})")
# Reports are never changed, so they can all share one empty dict. That matters in a large fleet.
_EMPTY: dict[str, Any] = {}


def read_report(capabilities: Any, host: Any) -> HostReport:
    """Returns the report, or raises InvalidRequest naming the field at fault.

    `host` is the sender that the message names. It is used only if the report names no host itself.
    """
    given = parse_object(capabilities, _Fields, "capabilities")
    given.setdefault("host", host)
    if given.get("hypervisor_hostname") == "":
        del given["hypervisor_hostname"]
    check_report_size(given)
    given = modernise(given)
    report = parse(given, _Report, "")
    if len(report.inventories) > MAX_RESOURCE_CLASSES:
        raise InvalidRequest(f"inventories: has more than {MAX_RESOURCE_CLASSES} resource classes")
    inventories = {
        resource: parse_object(inventory, Inventory, f"inventories.{resource}")
        for resource, inventory in report.inventories.items()
    }
    if strays := {pool.resource for pool in report.shared_pools} - inventories.keys():
        raise InvalidRequest(f"shared_pools: `inventories` lacks {min(strays)}")
    # Filters and weighers read flat figures such as `vcpus`,
    # so missing ones are filled in from the inventories.
    for resource, flat in FLAT_FIGURES.items():
        if flat not in given and (inventory := inventories.get(resource)):
            given[flat], given[f"{flat}_used"] = inventory.total, inventory.used
    try:
        hardware = parse_host_hardware(report.numa_cells, report.pci_device_pools)
    except (msgspec.ValidationError, ValueError) as error:
        raise InvalidRequest(str(error)) from None
    stats, workload = _stats(report.stats)
    undated = HostReport(
        report.host,
        report.hypervisor_hostname or report.host,
        enabled=report.enabled and not report.outage,
        disabled_reason=report.disabled_reason,
        outage=report.outage,
        facts=_facts(given | {"labels": as_text(report.labels)}),
        usage=parse(given, FlatUsage, ""),
        workload=workload,
        inventories=inventories or _EMPTY,
        shared_pools=report.shared_pools,
        hardware=hardware,
        instances=None if report.instances is None else read_instances(report.instances),
        consumers=report.consumers,
        is_summary=report.is_summary,
        stats=stats,
        metrics=report.metrics or _EMPTY,
        extra={name: given[name] for name in given.keys() - _KNOWN_KEYS} or _EMPTY,
    )
    return dated(undated, report.timestamp, report.load)


def dated(report: HostReport, timestamp: datetime | None, load: Any) -> HostReport:
    """Adds the two fields that are new in every report, even if nothing else is."""
    report = msgspec.structs.replace(report, timestamp=timestamp and _timestamp(timestamp))
    if load is None:
        return report
    try:
        return msgspec.structs.replace(report, load=read_load(load))
    except InvalidRequest:
        # A bad load must not cost the host its report, so it is left among the unknown keys.
        check_report_size({"load": load})
        return msgspec.structs.replace(report, extra=report.extra | {"load": load})


def check_report_size(report: dict[str, Any]) -> None:
    """Raises InvalidRequest if the report is too large, or is not plain JSON."""
    check_report_bytes(size_as_json(report, ""))


def check_report_bytes(size: int) -> None:
    """Raises InvalidRequest if a report of this many bytes is too large."""
    if size > MAX_REPORT_BYTES:
        raise InvalidRequest(f"capabilities: {size} bytes is over the limit of {MAX_REPORT_BYTES}")


def _timestamp(moment: datetime) -> float:
    """Converts to seconds, but refuses a time so extreme that it could not be a date again."""
    if not _EARLIEST <= (timestamp := seconds(moment)) < _LATEST:
        raise InvalidRequest("timestamp: must be in the years 1 to 9998")
    return timestamp


def _facts(given: dict[str, Any]) -> HostFacts:
    shared_text = msgspec.json.encode(
        {key: given.pop(key) for key in _SHARED_FACTS if key in given}
    )
    shared, own = _shared_facts(shared_text), parse(given, HostFacts, "")
    return msgspec.structs.replace(
        own,
        cell_uuid=own.cell_uuid and sys.intern(own.cell_uuid),
        hypervisor_type=own.hypervisor_type and sys.intern(own.hypervisor_type),
        labels=own.labels or _EMPTY,
        candidate_host_types=own.candidate_host_types or _EMPTY,
        nova_conductor_version=own.nova_conductor_version or shared.nova_conductor_version,
        traits=shared.traits,
        supported_instances=shared.supported_instances,
        cpu_info=shared.cpu_info,
    )


@functools.lru_cache(maxsize=1024)
def _shared_facts(shared_text: bytes) -> HostFacts:
    """Parses the bulky facts once for all the machines of one hardware model."""
    given = msgspec.json.decode(shared_text)
    if isinstance(given.get("cpu_info"), str):
        # A `cpu_info` that is not a JSON object is a free-form description, and stays text.
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            given["cpu_info"] = msgspec.json.decode(given["cpu_info"], type=dict[str, Any])
        size_as_json(given["cpu_info"], "cpu_info")
    return _without_version_traits(parse(given, HostFacts, ""))


def _without_version_traits(facts: HostFacts) -> HostFacts:
    """Reads the conductors' version from an export of an earlier release, where it is a trait."""
    found = {trait: int(x[1]) for trait in facts.traits if (x := _VERSION_TRAIT.fullmatch(trait))}
    if not found:
        return facts
    return msgspec.structs.replace(
        facts, traits=facts.traits.difference(found), nova_conductor_version=max(found.values())
    )


def _stats(given: dict[str, Any]) -> tuple[dict[str, Any], Workload]:
    """Returns the stats and the workload in them. Nodes share the result for a few equal counts."""
    if len(given) <= _FEW_STATS and all(type(value) is int for value in given.values()):
        return _shared_stats(tuple(given.items()))
    return given, parse_object(given, Workload, "stats")


@functools.lru_cache(maxsize=1024)
def _shared_stats(counts: tuple[tuple[str, int], ...]) -> tuple[dict[str, Any], Workload]:
    return dict(counts), parse(dict(counts), Workload, "stats")
