"""A fleet that no code was tuned to: mixed, nearly full, and with a real cloud's troubles.

It has about 30 instances a host. Its racks and zones are the aggregates of `workload.racks`.
"""

import datetime
import random
from typing import NamedTuple

from benchmarks import workload
from benchmarks.workload import host_name, some_uuid

GB = 1024
# These are at the same index in a fleet of any size, so that a case can name them.
ORDINARY, DOWN, DISABLED, HOT, CROWDED = 1, 13, 27, 41, 55
GROUP = "web-0"


class Machine(NamedTuple):
    threads: int
    gib: int
    disk_gb: int
    vendor: str
    gpus: int = 0
    is_for_pinning: bool = False


class Flavor(NamedTuple):
    name: str
    vcpus: int
    gib: int
    root_gb: int
    extra_specs: dict = {}

    def request(self):
        sizes = {"vcpus": self.vcpus, "memory_mb": self.gib * GB, "root_gb": self.root_gb}
        return sizes | {"flavor_name": self.name, "extra_specs": self.extra_specs}


# Each kind of machine and of instance has its weight in the mix.
MACHINES = {
    Machine(32, 192, 2000, "Intel"): 25,
    Machine(48, 256, 4000, "Intel"): 30,
    Machine(64, 384, 4000, "AMD"): 20,
    Machine(96, 512, 8000, "AMD"): 5,
    Machine(48, 384, 4000, "Intel", gpus=4): 5,
    Machine(96, 256, 4000, "Intel", is_for_pinning=True): 15,
}
SHARED = [
    (Flavor("m1.tiny", 1, 1, 10), 8),
    (Flavor("m1.small", 1, 2, 20), 14),
    (Flavor("m1.medium", 2, 4, 40), 26),
    (Flavor("m1.large", 4, 8, 80), 24),
    (Flavor("m1.xlarge", 8, 16, 160), 10),
    (Flavor("c1.large", 8, 8, 40), 6),
    (Flavor("r1.large", 4, 32, 80), 5),
    (Flavor("r1.xlarge", 8, 64, 160), 1),
]
PINNED = [Flavor(f"p1.{cpus}", cpus, 2 * cpus, 40, workload.PINNED) for cpus in (2, 4, 8)]
GPU = Flavor("g1.large", 8, 32, 100, {"resources:VGPU": "1"})
FLAVORS = [*(flavor for flavor, _ in SHARED), *PINNED, GPU]
_ROLES = ("web", "api", "db", "cache", "ci", "queue", "batch")
_CPU_RATIO = 4.0
_RESERVED_GIB = 4


def report(index, minute=0):
    """Host `index` as it reports in that minute. Each minute one of its instances is replaced."""
    rng = random.Random(f"untuned {index}")
    (machine,) = rng.choices(list(MACHINES), MACHINES.values())
    # One host in twenty has lately come back from repair, and is still half empty.
    fill = rng.uniform(0.3, 0.6) if index % 20 == 19 else rng.uniform(0.8, 0.98)
    guests = (_pinned_guests if machine.is_for_pinning else _shared_guests)(rng, machine, fill)
    guests[-1]["uuid"] = some_uuid(random.Random(f"{index} {minute}"))
    _join_groups(index, guests)
    fields = {
        "host": host_name(index),
        "uuid": some_uuid(rng),
        "cell_uuid": workload.CELL,
        "timestamp": (workload.EPOCH + datetime.timedelta(minutes=minute)).isoformat(),
        "hypervisor_type": "QEMU",
        "hypervisor_version": rng.choice([8002000, 9000000]),
        "supported_instances": [["x86_64", "kvm", "hvm"]],
        "cpu_info": {"arch": "x86_64", "vendor": machine.vendor},
        "traits": workload.TRAITS[rng.randrange(4) :],
        "stats": {"num_instances": len(guests), "io_workload": rng.choice([0, 0, 0, 1, 2])},
        "instances": guests,
        "load": _load(rng, machine, guests, is_hot=index % 100 == HOT),
    }
    return fields | _resources(machine, guests) | _trouble(index)


def _shared_guests(rng, machine, fill):
    flavors = [GPU] * rng.randint(0, machine.gpus)
    vcpus = fill * machine.threads * _CPU_RATIO - GPU.vcpus * len(flavors)
    gib = fill * (machine.gib - _RESERVED_GIB) - GPU.gib * len(flavors)
    for flavor in rng.choices(*zip(*SHARED, strict=True), k=machine.threads):
        if flavor.vcpus <= vcpus and flavor.gib <= gib:
            flavors.append(flavor)
            vcpus, gib = vcpus - flavor.vcpus, gib - flavor.gib
    return [_guest(rng, flavor) for flavor in flavors]


def _pinned_guests(rng, machine, fill):
    guests = []
    for cell in range(2):
        cpus = _cpus_of_cell(machine, cell)
        free = cpus[: round(fill * len(cpus))]
        for flavor in rng.choices(PINNED, [4, 3, 1], k=len(cpus)):
            if flavor.vcpus <= len(free):
                pins, free = free[: flavor.vcpus], free[flavor.vcpus :]
                guests.append(_guest(rng, flavor) | {"numa_cells": [cell], "pinned_cpus": pins})
    return guests


def _guest(rng, flavor):
    guest = {
        "uuid": some_uuid(rng),
        "name": f"{rng.choice(_ROLES)}-{rng.randrange(100_000)}",
        # A few projects have most of the instances.
        "project_id": f"{int(2000 * rng.random() ** 3):032x}",
        "flavor_id": flavor.name,
        "request": flavor.request(),
    }
    return guest | ({"state": "stopped"} if rng.random() < 0.03 else {})


def _join_groups(index, guests):
    """Neighbouring hosts are in different racks, so these policies hold on all but a few."""
    groups = [
        {"id": f"web-{index // 5}", "policy": "anti-affinity"},
        {"id": f"db-{index // 3}", "policy": "anti-affinity", "scope": "rack"},
        {"id": f"ci-{index // 10}", "policy": "soft-anti-affinity"},
    ]
    if index % 4 == 0:
        groups += [{"id": f"pair-{index}", "policy": "affinity"}] * 2
    if index % 100 == CROWDED:
        groups.append(groups[0])
    for guest, group in zip(guests, groups, strict=False):
        guest["request"]["group"] = group


def _resources(machine, guests):
    vcpus, memory_mb, root_gb = (
        sum(guest["request"][size] for guest in guests)
        for size in ("vcpus", "memory_mb", "root_gb")
    )
    fields = {
        "vcpus": machine.threads,
        "vcpus_used": vcpus,
        "cpu_allocation_ratio": _CPU_RATIO,
        "memory_mb": machine.gib * GB,
        "memory_mb_used": _RESERVED_GIB * GB + memory_mb,
        "ram_allocation_ratio": 1.0,
        "local_gb": max(machine.disk_gb, root_gb),
        "local_gb_used": root_gb,
        "disk_allocation_ratio": 1.0,
        "numa_cells": [_cell(machine, id, guests) for id in range(2)],
    }
    if machine.is_for_pinning:
        dedicated = {"PCPU": {"total": machine.threads, "used": vcpus}}
        return fields | {"vcpus": 0, "vcpus_used": 0, "inventories": dedicated}
    if machine.gpus:
        used = sum(guest["flavor_id"] == GPU.name for guest in guests)
        return fields | {"inventories": {"VGPU": {"total": machine.gpus, "used": used}}}
    return fields


def _cpus_of_cell(machine, id):
    return list(range(id * machine.threads // 2, (id + 1) * machine.threads // 2))


def _cell(machine, id, guests):
    cpus, memory_mb = _cpus_of_cell(machine, id), machine.gib * GB // 2
    pinned = [guest for guest in guests if guest.get("numa_cells") == [id]]
    used_mb = sum(guest["request"]["memory_mb"] for guest in pinned)
    huge_mb = memory_mb - _RESERVED_GIB * GB if machine.is_for_pinning else 0
    return {
        "id": id,
        "socket": id,
        "cpuset": [] if machine.is_for_pinning else cpus,
        "pcpuset": cpus if machine.is_for_pinning else [],
        "pinned_cpus": [cpu for guest in pinned for cpu in guest["pinned_cpus"]],
        "siblings": [[cpu, cpu + 1] for cpu in cpus[::2]],
        "cpu_usage": 0,
        "memory": memory_mb,
        "memory_usage": used_mb,
        "mempages": [
            {"size_kb": 4, "total": (memory_mb - huge_mb) * 256, "used": 0, "reserved": 0},
            {"size_kb": 2048, "total": huge_mb // 2, "used": used_mb // 2, "reserved": 0},
        ],
    }


def _load(rng, machine, guests, is_hot):
    busy = machine.threads * (0.92 if is_hot else rng.uniform(0.15, 0.7))
    weights = {guest["uuid"]: guest["request"]["vcpus"] * rng.random() for guest in guests}
    scale = busy / sum(weights.values())
    shares = {uuid: round(weight * scale, 2) for uuid, weight in weights.items()}
    return {"cpu": round(busy, 2), "instances": shares}


def _trouble(index):
    return {
        DOWN: {"enabled": False, "outage": "down"},
        DISABLED: {"enabled": False, "disabled_reason": "replacing a fan"},
    }.get(index % 100, {})
