"""Writes reports and aggregates back as the plain JSON in which they arrive."""

from datetime import UTC, datetime
from itertools import starmap
from typing import Any

import msgspec

from scheduler_worker.bus.wire.instances import InstanceWriter
from scheduler_worker.model.hardware import PciPool
from scheduler_worker.model.records import Aggregate
from scheduler_worker.model.report import HostReport


def plain(value: Any) -> Any:
    """Converts a value to JSON's types. Sets come out sorted, so that output can be compared."""
    return msgspec.json.decode(as_json(value))


def as_json(value: Any) -> bytes:
    return msgspec.json.encode(value, order="deterministic")


def write_report(report: HostReport, writer: InstanceWriter) -> dict[str, Any]:
    """Returns the fields that, once they are `plain`, `read_report` turns into an equal report."""
    measured_at = report.timestamp
    instances = report.instances
    fields = {
        "host": report.host,
        "hypervisor_hostname": report.node,
        "timestamp": None if measured_at is None else datetime.fromtimestamp(measured_at, UTC),
        "enabled": report.enabled,
        "disabled_reason": report.disabled_reason,
        "outage": report.outage,
        **msgspec.structs.asdict(report.facts),
        **msgspec.structs.asdict(report.usage),
        "inventories": report.inventories,
        "shared_pools": report.shared_pools or None,
        "numa_cells": report.hardware.cells or None,
        "pci_device_pools": [_pool(pool) for pool in report.hardware.pools] or None,
        "instances": None if instances is None else [*starmap(writer.write, instances.items())],
        "consumers": report.consumers,
        "is_summary": report.is_summary or None,
        "stats": report.stats,
        "metrics": report.metrics,
        "load": report.load,
    }
    return report.extra | _without_nulls(fields)


def write_aggregate(aggregate: Aggregate) -> dict[str, Any]:
    names = ("id", "uuid", "name", "hosts", "metadata")
    return {name: plain(getattr(aggregate, name)) for name in names}


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _pool(pool: PciPool) -> dict[str, Any]:
    return {"count": pool.count, "numa_node": pool.numa_node, "tags": dict(pool.properties)}
