"""A mixed, partly full fleet, and varied requests in the form that Nova sends."""

import datetime
import math
import random
import uuid

import os_traits

from tests.support import wire

HOSTS_PER_RACK = 20
MINUTES_PER_CHANGE = 10
GROUP_SIZE = 3
CELL = "11613325-93b1-4ff5-b2ac-b007f55d4eb3"
EPOCH = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
TRAITS = sorted(os_traits.get_traits("COMPUTE_STORAGE_BUS") + os_traits.get_traits("HW_CPU_X86_AV"))

# Threads and GiB of each of two NUMA cells, and GB of disk.
MACHINES = [(16, 64, 1000), (24, 128, 2000), (32, 192, 4000), (32, 256, 8000)]
# vCPUs, MB of RAM and GB of disk.
FLAVORS = [(1, 1024, 10), (2, 2048, 20), (2, 4096, 40), (4, 8192, 40), (8, 16384, 80)]
PINNED = {"hw:cpu_policy": "dedicated", "hw:mem_page_size": "2MB"}


def some_uuid(rng):
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def host_name(index):
    return f"cn-{index:06d}"


def report(index, minute=0):
    """Host `index` as it reports in that minute. Each minute a tenth of the hosts change."""
    rng = random.Random(index)
    threads, gib, disk = rng.choice(MACHINES)
    identity = {
        "uuid": some_uuid(rng),
        "hypervisor_version": rng.choice([8002000, 9000000]),
        "traits": TRAITS[rng.randrange(4) :],
    }
    rng = random.Random(f"{index} {(minute + index % MINUTES_PER_CHANGE) // MINUTES_PER_CHANGE}")
    guests = [rng.choice(FLAVORS) for _ in range(rng.randrange(16))]
    vcpus, memory, root = (sum(guest[size] for guest in guests) for size in range(3))
    cells = [_cell(rng, id, threads, gib) for id in range(2)]
    return {
        **identity,
        "host": host_name(index),
        "cell_uuid": CELL,
        "timestamp": (EPOCH + datetime.timedelta(minutes=minute)).isoformat(),
        "host_ip": f"10.{index >> 16}.{index >> 8 & 255}.{index & 255}",
        "vcpus": threads,
        "vcpus_used": vcpus,
        "cpu_allocation_ratio": 4.0,
        "memory_mb": 2048 * gib,
        "memory_mb_used": min(512 + memory, 2048 * gib),
        "ram_allocation_ratio": 1.0,
        "local_gb": disk,
        "local_gb_used": min(root, disk),
        "disk_allocation_ratio": 1.0,
        "hypervisor_type": "QEMU",
        "supported_instances": [["x86_64", "kvm", "hvm"], ["i686", "kvm", "hvm"]],
        "cpu_info": {"arch": "x86_64", "vendor": "Intel", "topology": {"cores": threads // 2}},
        "stats": {"num_instances": len(guests), "io_workload": rng.choice([0, 0, 0, 1, 2])},
        "inventories": {
            "PCPU": {"total": threads, "used": sum(len(cell["pinned_cpus"]) for cell in cells)}
        },
        "instances": [some_uuid(rng) for _ in guests],
        "numa_cells": cells,
        "pci_device_pools": [],
    }


def inhabited(index, minute=0, instances=15, full=0.8):
    """A host with about that many instances, which fill that share of its RAM, and 3/4 as much CPU.

    A fifth of them are in groups: of three racks, or one in four times within one.
    """
    rng, fields = random.Random(index), report(index, minute)
    changed = random.Random(f"{index} {minute // MINUTES_PER_CHANGE}")
    rack, place = divmod(index, HOSTS_PER_RACK)
    entries = []
    for number in range(instances - 3 + rng.randrange(7)):
        vcpus, memory_mb, root_gb = flavor = rng.choice(FLAVORS)
        request = {"vcpus": vcpus, "memory_mb": memory_mb, "root_gb": root_gb, "extra_specs": {}}
        if number % 5 == 2:
            is_together = (number // 5 + place // GROUP_SIZE) % 4 == 0
            across = (rack, place // GROUP_SIZE) if is_together else (rack // GROUP_SIZE, place)
            policy = "affinity" if is_together else "anti-affinity"
            name = some_uuid(random.Random(f"{policy} {across} {number}"))
            request["group"] = {"id": name, "policy": policy, "scope": "rack"}
        entries.append(
            {
                "uuid": some_uuid(rng if number else changed),
                "project_id": f"{rng.randrange(500):032x}",
                "flavor_id": FLAVORS.index(flavor),
                "request": request,
            }
        )
    used = {
        name: sum(entry["request"][size] for entry in entries)
        for name, size in (("vcpus", "vcpus"), ("memory_mb", "memory_mb"), ("local_gb", "root_gb"))
    }
    return fields | {
        **{f"{name}_used": amount for name, amount in used.items()},
        "vcpus": math.ceil(used["vcpus"] / full / 3),
        "local_gb": 4000,
        "memory_mb": 1024 * math.ceil(used["memory_mb"] / full / 1024),
        "stats": {"num_instances": len(entries)},
        "labels": {"rack": f"r{rack}"},
        "instances": entries,
    }


def working(index, minute=0):
    """A host of a cloud at work: 30 instances, and a change every minute."""
    return inhabited(index, minute * MINUTES_PER_CHANGE, instances=30, full=0.6)


def _cell(rng, id, threads, gib):
    cpus = list(range(id * threads, (id + 1) * threads))
    shared, dedicated = cpus[: threads // 2], cpus[threads // 2 :]
    huge_total = gib * 256
    huge_used = rng.randrange(huge_total)
    return {
        "id": id,
        "socket": id,
        "cpuset": shared,
        "pcpuset": dedicated,
        "pinned_cpus": sorted(rng.sample(dedicated, rng.randrange(len(dedicated)))),
        "siblings": [[cpu, cpu + 1] for cpu in cpus[::2]],
        "cpu_usage": rng.randrange(threads),
        "memory": gib * 1024,
        "memory_usage": 2 * huge_used,
        "mempages": [
            {"size_kb": 4, "total": gib * 131072, "used": 0, "reserved": 0},
            {"size_kb": 2048, "total": huge_total, "used": huge_used, "reserved": 0},
        ],
        "network_metadata": {"physnets": [], "tunneled": False},
    }


def racks(hosts, count=None):
    """Aggregates that share the hosts out evenly."""
    count = count or hosts // HOSTS_PER_RACK
    return [
        {
            "id": rack,
            "name": f"rack-{rack}",
            "hosts": [host_name(index) for index in range(rack, hosts, count)],
            "metadata": {"rack": f"r{rack}", "availability_zone": f"zone-{rack % 3}"},
        }
        for rack in range(count)
    ]


def call(rng, count=1, flavor=None, extra_specs=None, image=None, **spec_fields):
    """The arguments of a recorded `select_destinations`, for new instances of some flavor."""
    arguments = wire.arguments("boot")
    arguments["instance_uuids"] = [some_uuid(rng) for _ in range(count)]
    spec = wire.fields(arguments["spec_obj"])
    spec.update(instance_uuid=arguments["instance_uuids"][0], num_instances=count, **spec_fields)
    vcpus, memory_mb, root_gb = flavor or rng.choice(FLAVORS)
    wire.fields(spec["flavor"]).update(
        vcpus=vcpus, memory_mb=memory_mb, root_gb=root_gb, extra_specs=extra_specs or {}
    )
    wire.fields(wire.fields(spec["image"])["properties"]).update(image or {})
    return arguments


def pinned_call(rng, flavor=None):
    """Dedicated CPUs and huge pages, on one guest cell or two."""
    vcpus, memory_mb, _ = flavor = flavor or rng.choice(FLAVORS[1:])
    cells = rng.choice([1, 2])
    topology = wire.fields(wire.arguments("numa")["spec_obj"])["numa_topology"]
    guest = wire.fields(topology)
    guest.update(cells=guest["cells"][:cells], emulator_threads_policy=None)
    for id, cell in enumerate(guest["cells"]):
        cpus = list(range(id * vcpus // cells, (id + 1) * vcpus // cells))
        wire.fields(cell).update(pcpuset=cpus, memory=memory_mb // cells)
    extra_specs = PINNED | {"hw:numa_nodes": str(cells)}
    return call(rng, flavor=flavor, extra_specs=extra_specs, numa_topology=topology)


def unseen_call(rng):
    """A request for which no verdict can have been kept: new sizes, trait, spec and image."""
    serial = rng.getrandbits(32)
    return call(
        rng,
        flavor=(rng.randint(1, 8), rng.randint(512, 16384), rng.randint(1, 80)),
        extra_specs={
            f"trait:CUSTOM_{serial}": "forbidden",
            "capabilities:cpu_info:vendor": f"<or> Intel <or> vendor-{serial}",
        },
        image={"hw_architecture": "x86_64", "img_hv_requested_version": f">=1.{serial}"},
    )


def unseen_pinned_call(rng):
    return pinned_call(rng, (2 * rng.randint(1, 4), 4 * rng.randint(256, 4096), 10))
