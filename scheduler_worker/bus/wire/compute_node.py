"""Converts a row of Nova's `compute_nodes` table to the fields of a host report."""

import json
import math
from collections.abc import Mapping
from typing import Any

from scheduler_worker.bus.wire.objects import parse_list, parse_object
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.report import Workload
from scheduler_worker.model.value import Name, Value

_COPIED_COLUMNS = ("host", "hypervisor_hostname", "host_ip", "hypervisor_type", "cpu_info")
_NUMERIC_COLUMNS = (
    *("vcpus", "vcpus_used", "memory_mb", "memory_mb_used", "local_gb", "local_gb_used"),
    *("disk_available_least", "hypervisor_version"),
)
# The table has these as fractions of one, but Nova weighs whole percents.
_PERCENTAGES = frozenset(
    f"cpu.{kind}percent" for kind in ("", "user.", "kernel.", "idle.", "iowait.")
)


class _Metric(Value, frozen=True):
    name: str
    # A metric that is measured per NUMA cell has no single value, and is left out of the report.
    value: float = math.nan


class _Pages(Value, frozen=True):
    size_kb: int
    total: int
    used: int = 0
    reserved: int = 0


class _Networks(Value, frozen=True):
    physnets: frozenset[str] = frozenset()
    tunneled: bool = False


class _Cell(Value, frozen=True):
    id: int
    memory: int
    socket: int | None = None
    memory_usage: int = 0
    cpu_usage: int = 0
    cpuset: frozenset[int] = frozenset()
    pcpuset: frozenset[int] = frozenset()
    pinned_cpus: frozenset[int] = frozenset()
    siblings: list[frozenset[int]] = []
    mempages: list[Any] = []
    network_metadata: Any = None


class _Topology(Value, frozen=True):
    cells: list[Any]


class _Pool(Value, frozen=True):
    count: int
    vendor_id: str | None = None
    product_id: str | None = None
    numa_node: int | None = None
    tags: dict[str, Any] = {}


def read_compute_node(row: Mapping[str, Any], ratios: Mapping[str, float]) -> dict[str, Any]:
    """Returns the report's fields, or raises InvalidRequest.

    `ratios` gives, by column name, the allocation ratio to use where the row has none.
    """
    return {
        **{name: row[name] for name in _COPIED_COLUMNS},
        "uuid": parse(row["uuid"], Name, "uuid"),
        **_non_negative({name: row[name] for name in _NUMERIC_COLUMNS}),
        **_non_negative({name: row[name] or ratio for name, ratio in ratios.items()}),
        "supported_instances": parse(
            _json(row, "supported_instances") or [], list[list[str]], "supported_instances"
        ),
        "stats": _stats(_json(row, "stats")),
        "metrics": _metrics(_json(row, "metrics")),
        "numa_cells": _numa_cells(_json(row, "numa_topology")),
        "pci_device_pools": _pci_pools(_json(row, "pci_stats")),
    }


def _json(row: Mapping[str, Any], column: str) -> Any:
    try:
        # Nova may have written a NaN, which `json` accepts and msgspec does not.
        return json.loads(row[column] or "null")
    except ValueError as error:
        raise InvalidRequest(f"{column}: is not JSON: {error}") from None


def _non_negative(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drops nulls, and turns negative numbers into 0, as a report may not have them.

    Nova's figures can go below zero, for example on an overcommitted disk.
    """
    return {name: max(value, 0) for name, value in values.items() if value is not None}


def _non_negative_fields(value: Value, *names: str) -> dict[str, Any]:
    return _non_negative({name: getattr(value, name) for name in names})


def _stats(given: Any) -> dict[str, Any]:
    stats = parse_object(given, dict[str, Any], "stats")
    counters = {name: stats[name] for name in Workload.__struct_fields__ if name in stats}
    return stats | _non_negative(parse(counters, dict[str, int], "stats"))


def _metrics(given: Any) -> dict[str, float]:
    metrics = {}
    for entry in parse_list(given or [], "metrics"):
        metric = parse_object(entry, _Metric, "metrics")
        is_percentage = metric.name in _PERCENTAGES
        value = metric.value * 100 if is_percentage else metric.value
        if math.isfinite(value):
            metrics[metric.name] = int(value) if is_percentage else value
    return metrics


def _numa_cells(given: Any) -> list[dict[str, Any]]:
    cells = parse_object(given, _Topology, "numa_topology").cells if given else []
    return [_numa_cell(parse_object(cell, _Cell, "numa_topology.cells")) for cell in cells]


def _numa_cell(cell: _Cell) -> dict[str, Any]:
    pages = [parse_object(each, _Pages, "numa_topology.mempages") for each in cell.mempages]
    networks = parse_object(cell.network_metadata, _Networks, "numa_topology.network_metadata")
    return {
        **_non_negative_fields(cell, "id", "socket", "memory", "memory_usage", "cpu_usage"),
        **{name: sorted(getattr(cell, name)) for name in ("cpuset", "pcpuset", "pinned_cpus")},
        "siblings": [sorted(core) for core in cell.siblings],
        "mempages": [_non_negative_fields(each, *_Pages.__struct_fields__) for each in pages],
        "network_metadata": {"physnets": sorted(networks.physnets), "tunneled": networks.tunneled},
    }


def _pci_pools(given: Any) -> list[dict[str, Any]]:
    pools = [
        parse_object(each, _Pool, "pci_stats") for each in parse_list(given or [], "pci_stats")
    ]
    return [
        {name: getattr(pool, name) for name in _Pool.__struct_fields__}
        | _non_negative_fields(pool, "count")
        for pool in pools
    ]
