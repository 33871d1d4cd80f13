"""Converts what Nova's databases hold of an instance to an entry of a report's `instances`."""

import functools
from typing import Any

import msgspec

from scheduler_worker.bus.wire.guest_numa import unpack
from scheduler_worker.bus.wire.instances import ListedInstance, read_instance
from scheduler_worker.bus.wire.objects import parse_list, parse_object
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.value import Count, Value

_SIZES = ("vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap", "extra_specs")
_CELL_FIELDS = ("memory", "cpuset", "pcpuset", "pagesize", "cpu_policy", "cpu_thread_policy")
_PCI_REQUEST_FIELDS = ("count", "spec", "numa_policy", "alias_name")
_DROPPED_HINTS = ("group", "group_scope", "_nova_check_type")


class _Cell(Value, frozen=True):
    """A NUMA cell of an instance that is on a host. Its id is that of the host's cell."""

    id: Count
    cpu_pinning_raw: dict[str, Count] = {}
    cpuset_reserved: list[Count] = []
    pagesize: int | None = None


class _Cpu(Value, frozen=True):
    mode: str | None = None
    model: str | None = None
    features: list[Any] = []


class _CpuFlag(Value, frozen=True):
    name: str
    policy: str | None = None


def read_stored(
    spec: str, group: Any, numa_topology: str | None = None, vcpu_model: str | None = None
) -> dict[str, Any]:
    """Returns the entry without its UUID, or raises InvalidRequest.

    `spec` is the JSON of the instance's RequestSpec, and `group` is its server group's row, if it
    has one. `numa_topology` and `vcpu_model` are the JSON columns of `instance_extra`.
    """
    given = _object(unpack(spec, "request_specs.spec"))
    flavor, image = _object(given.get("flavor")), _object(given.get("image"))
    hints, topology = _object(given.get("scheduler_hints")), _object(given.get("numa_topology"))
    devices = parse_list(_object(given.get("pci_requests")).get("requests", ()), "pci_requests")
    keywords = {
        **_pick(flavor, *_SIZES),
        **_pick(given, "availability_zone", "is_bfv"),
        "flavor_name": flavor.get("name"),
        "image_id": image.get("id"),
        "image_properties": _object(image.get("properties")),
        "hints": {name: hints[name] for name in hints.keys() - _DROPPED_HINTS},
        "spec": {
            "image": _pick(image, "disk_format"),
            "numa_topology": _pick(topology, "emulator_threads_policy")
            | {"cells": [_pick(cell, *_CELL_FIELDS) for cell in _cells(topology)]},
            "pci_requests": [_pick(each, *_PCI_REQUEST_FIELDS) for each in devices],
        },
    }
    entry: dict[str, Any] = {"request": _interned(msgspec.json.encode(keywords, order="sorted"))}
    if group:
        rules = _pick(unpack(group.rules, "rules"), "max_server_per_host")
        scope = next(iter(parse_list(hints.get("group_scope", ()), "group_scope")), None)
        named = {"id": group.uuid, "policy": group.policy, "scope": scope, **rules}
        entry["request"] = entry["request"] | {"group": named}
    placed_cells = _cells(_object(unpack(numa_topology, "numa_topology")))
    if cells := [parse_object(cell, _Cell, "numa_topology") for cell in placed_cells]:
        pins = (cpu for c in cells for cpu in (*c.cpu_pinning_raw.values(), *c.cpuset_reserved))
        entry |= {"numa_cells": [cell.id for cell in cells], "pinned_cpus": sorted(pins)}
        # A negative size is Nova's code for a choice, such as `large`, that is yet to be made.
        if (cells[0].pagesize or 0) > 0:
            entry["page_size_kb"] = cells[0].pagesize
    entry |= _read_cpu(vcpu_model)
    # A worker would drop the whole report for one bad entry, so the entry is checked here first.
    read_instance(parse(entry | {"uuid": ""}, ListedInstance, ""))
    return entry


@functools.lru_cache(maxsize=1024)
def _read_cpu(vcpu_model: str | None) -> dict[str, Any]:
    cpu = parse_object(unpack(vcpu_model, "vcpu_model"), _Cpu, "vcpu_model")
    if not cpu.model:
        return {"cpu_model": cpu.mode} if cpu.mode else {}
    flags = (parse_object(each, _CpuFlag, "vcpu_model.features") for each in cpu.features)
    required = sorted(flag.name for flag in flags if flag.policy in (None, "require"))
    return {"cpu_model": cpu.model} | ({"cpu_flags": required} if required else {})


def _object(value: Any) -> dict[str, Any]:
    return parse_object(value, dict[str, Any], "request_specs.spec")


def _pick(value: Any, *names: str) -> dict[str, Any]:
    given = _object(value)
    return {name: given[name] for name in names if name in given}


def _cells(topology: dict[str, Any]) -> list[Any]:
    return parse_list(topology.get("cells", ()), "numa_topology.cells")


@functools.lru_cache(maxsize=16384)
def _interned(keywords: bytes) -> Any:
    """Decodes the keywords, so that instances with equal ones share one dict."""
    return msgspec.json.decode(keywords)
