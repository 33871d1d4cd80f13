"""What Nova's databases hold of an instance, to an entry of a report's `instances`."""

import functools
from typing import Any

import msgspec

from scheduler_worker.bus.wire.guest_numa import unpack
from scheduler_worker.bus.wire.instances import ListedInstance, read_instance
from scheduler_worker.bus.wire.objects import parse_list, parse_object
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.value import Count, Value

_SIZES = ("vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap", "extra_specs")
_OF_A_CELL = ("memory", "cpuset", "pcpuset", "pagesize", "cpu_policy", "cpu_thread_policy")
_OF_A_DEVICE = ("count", "spec", "numa_policy", "alias_name")
_NOT_HINTS = ("group", "group_scope", "_nova_check_type")


class _Cell(Value, frozen=True):
    """Once an instance is on a host, its cells have the ids of the host's."""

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
    """From the JSON of its RequestSpec, its own NUMA cells and its CPU. Raises InvalidRequest."""
    given = _object(unpack(spec, "request_specs.spec"))
    flavor, image = _object(given.get("flavor")), _object(given.get("image"))
    hints, topology = _object(given.get("scheduler_hints")), _object(given.get("numa_topology"))
    devices = parse_list(_object(given.get("pci_requests")).get("requests", ()), "pci_requests")
    keywords = {
        **_some(flavor, *_SIZES),
        **_some(given, "availability_zone", "is_bfv"),
        "flavor_name": flavor.get("name"),
        "image_id": image.get("id"),
        "image_properties": _object(image.get("properties")),
        "hints": {name: hints[name] for name in hints.keys() - _NOT_HINTS},
        "spec": {
            "image": _some(image, "disk_format"),
            "numa_topology": _some(topology, "emulator_threads_policy")
            | {"cells": [_some(cell, *_OF_A_CELL) for cell in _cells(topology)]},
            "pci_requests": [_some(each, *_OF_A_DEVICE) for each in devices],
        },
    }
    entry: dict[str, Any] = {"request": _shared(msgspec.json.encode(keywords, order="sorted"))}
    if group:
        rules = _some(unpack(group.rules, "rules"), "max_server_per_host")
        scope = next(iter(parse_list(hints.get("group_scope", ()), "group_scope")), None)
        named = {"id": group.uuid, "policy": group.policy, "scope": scope, **rules}
        entry["request"] = entry["request"] | {"group": named}
    own = _cells(_object(unpack(numa_topology, "numa_topology")))
    if cells := [parse_object(cell, _Cell, "numa_topology") for cell in own]:
        pins = (cpu for c in cells for cpu in (*c.cpu_pinning_raw.values(), *c.cpuset_reserved))
        entry |= {"numa_cells": [cell.id for cell in cells], "pinned_cpus": sorted(pins)}
        # A negative size is Nova's code for a choice, such as `large`, that is yet to be made.
        if (cells[0].pagesize or 0) > 0:
            entry["page_size_kb"] = cells[0].pagesize
    entry |= _read_cpu(vcpu_model)
    # A worker would drop the whole report for it.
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


def _some(value: Any, *names: str) -> dict[str, Any]:
    given = _object(value)
    return {name: given[name] for name in names if name in given}


def _cells(topology: dict[str, Any]) -> list[Any]:
    return parse_list(topology.get("cells", ()), "numa_topology.cells")


@functools.lru_cache(maxsize=16384)
def _shared(keywords: bytes) -> Any:
    return msgspec.json.decode(keywords)
