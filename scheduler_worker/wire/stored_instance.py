"""What Nova's databases hold of an instance, to the `request` of a report's entry."""

import functools
from typing import Any

import msgspec
from oslo_utils.strutils import bool_from_string

from scheduler_worker.model.value import Count, Value
from scheduler_worker.wire.guest_numa import unpack
from scheduler_worker.wire.instances import ListedInstance, read_instance
from scheduler_worker.wire.objects import parse, parse_list, parse_object

_SIZES = ("vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap", "extra_specs")
_OF_A_CELL = ("memory", "cpuset", "pcpuset", "pagesize", "cpu_policy", "cpu_thread_policy")
_OF_A_DEVICE = ("count", "spec", "numa_policy", "alias_name")
_NOT_HINTS = ("group", "group_scope", "_nova_check_type")
_FIRST_QEMU_TO_MOVE_A_VGPU = 8001000


class _Cell(Value, frozen=True):
    """Once an instance is on a host, its cells have the ids of the host's."""

    id: Count
    cpu_pinning_raw: dict[str, Count] = {}
    cpuset_reserved: list[Count] = []


def read_stored(spec: str, numa_topology: str | None, group: Any) -> dict[str, Any]:
    """From the JSON of its RequestSpec and of its own NUMA cells. Raises InvalidRequest."""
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
    # A worker would drop the whole report for it.
    read_instance(parse(entry | {"uuid": ""}, ListedInstance, ""))
    return entry


def why_unmovable(request: dict[str, Any], vm_state: str, hypervisor_version: int) -> str:
    """What Nova would refuse: a live migration or, for a stopped server, a cold one."""
    specs = request.get("extra_specs", {})

    def setting(name: str) -> Any:
        return specs.get(f"hw:{name}") or request["image_properties"].get(f"hw_{name}")

    if vm_state not in ("active", "paused", "stopped"):
        return f"Nova does not move a server whose state is {vm_state}"
    if specs.get("accel:device_profile"):
        return "Nova does not move a server with an accelerator"
    devices = (each for each in request["spec"]["pci_requests"] if each.get("alias_name"))
    obstacles = {
        "a PCI device that is not live_migratable": any(
            spec.get("live_migratable") != "true" for each in devices for spec in each["spec"]
        ),
        "encrypted memory": bool_from_string(setting("mem_encryption")),
        "persistent memory": specs.get("hw:pmem"),
        "a vTPM": setting("tpm_version") and specs.get("hw:tpm_secret_security") != "host",
        "a vGPU on this QEMU": any(name.endswith(":VGPU") for name in specs)
        and hypervisor_version < _FIRST_QEMU_TO_MOVE_A_VGPU,
    }
    found = [name for name, is_there in obstacles.items() if is_there and vm_state != "stopped"]
    return f"Nova moves a server with {found[0]} only once it is stopped" if found else ""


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
