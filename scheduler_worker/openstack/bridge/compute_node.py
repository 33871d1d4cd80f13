"""Nova's ComputeNode object as the fields of a host report."""

from typing import Any

from nova import objects

from scheduler_worker.openstack import marks

_FIGURES = (
    "vcpus",
    "vcpus_used",
    "cpu_allocation_ratio",
    "memory_mb",
    "memory_mb_used",
    "ram_allocation_ratio",
    "local_gb",
    "local_gb_used",
    "disk_allocation_ratio",
    "disk_available_least",
    "hypervisor_version",
)
_COUNTERS = ("num_instances", "io_workload", "failed_builds")


def describe(node: Any) -> dict[str, Any]:
    stats = dict(_field(node, "stats") or {})
    metrics = objects.MonitorMetricList.from_json(node.metrics)
    pools = list(node.pci_device_pools or ())
    cell_of = {pool.tags["rp_uuid"]: pool.numa_node for pool in pools if "rp_uuid" in pool.tags}
    return {
        "host": node.host,
        "hypervisor_hostname": node.hypervisor_hostname,
        "uuid": node.uuid,
        "host_ip": node.host_ip and str(node.host_ip),
        "hypervisor_type": node.hypervisor_type,
        "supported_instances": [
            spec.to_list() for spec in _field(node, "supported_hv_specs") or ()
        ],
        "cpu_info": node.cpu_info,
        **_figures(node, *_FIGURES),
        "stats": stats | {name: max(int(stats[name]), 0) for name in _COUNTERS if name in stats},
        "metrics": {metric.name: metric.value for metric in metrics if "value" in metric},
        "numa_cells": _numa_cells(node.numa_topology),
        "pci_device_pools": [_pci_pool(pool) for pool in pools],
        **({marks.PCI_PROVIDER_CELLS: cell_of} if cell_of else {}),
    }


def _field(nova_object: Any, name: str) -> Any:
    return getattr(nova_object, name) if name in nova_object else None


def _figures(nova_object: Any, *names: str) -> dict[str, float]:
    """Nova's figures go below zero, on an overcommitted disk for one. A report's may not."""
    values = {name: _field(nova_object, name) for name in names}
    return {name: max(value, 0) for name, value in values.items() if value is not None}


def _numa_cells(topology: str | None) -> list[dict[str, Any]]:
    cells = objects.NUMATopology.obj_from_db_obj(topology).cells if topology else ()
    return [_numa_cell(cell) for cell in cells]


def _numa_cell(cell: Any) -> dict[str, Any]:
    described: dict[str, Any] = {
        **_figures(cell, "id", "socket", "memory", "memory_usage", "cpu_usage"),
        **{name: sorted(_field(cell, name) or ()) for name in ("cpuset", "pcpuset", "pinned_cpus")},
        "siblings": [sorted(core) for core in cell.siblings],
        "mempages": [
            _figures(pages, "size_kb", "total", "used", "reserved") for pages in cell.mempages
        ],
    }
    if networks := _field(cell, "network_metadata"):
        described["network_metadata"] = {
            "physnets": sorted(_field(networks, "physnets") or ()),
            "tunneled": bool(_field(networks, "tunneled")),
        }
    return described


def _pci_pool(pool: Any) -> dict[str, Any]:
    return {
        **_figures(pool, "count"),
        **{name: _field(pool, name) for name in ("vendor_id", "product_id", "numa_node")},
        "tags": dict(pool.tags),
    }
