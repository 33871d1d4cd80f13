"""A made-up cloud of any size, with the troubles that a real one has.

`python -m tests.support.made_up_cloud 600` prints it as a fleet file.
"""

import json
import random
import sys
import uuid

GB = 1024
ZONES = ("east", "north", "west")
# Each flavor has its vCPUs, GiB of RAM, GB of disk and extra specs.
FLAVORS = {
    "m1.small": (2, 4, 20, {}),
    "m1.medium": (4, 8, 40, {}),
    "m1.large": (8, 16, 80, {}),
    "c1.xlarge": (16, 16, 80, {}),
    "r1.huge": (16, 384, 200, {}),
    "g1.large": (8, 32, 100, {"resources:VGPU": "1"}),
}
_EVERYDAY = ["m1.small"] * 3 + ["m1.medium"] * 3 + ["m1.large"] * 2 + ["c1.xlarge"]
_ROLES = ("web", "api", "db", "cache", "ci", "queue", "batch")
# These hosts are out of service or hot, and the last runs two members of an anti-affinity group.
DOWN, DISABLED, STALE, HOT, CROWDED = "cn-0004", "cn-0007", "cn-0010", "cn-0002", "cn-0001"
# No other rack has hosts that are large enough for all that this one runs.
LARGE_RACK = "r03"


def flavor_list():
    """The flavors, as `openstack flavor list --long -f json` prints them."""
    return [
        {"Name": name, "VCPUs": vcpus, "RAM": gib * GB, "Disk": disk, "Properties": specs}
        for name, (vcpus, gib, disk, specs) in FLAVORS.items()
    ]


def made_up_cloud(size):
    per_rack = 20 if size >= 120 else 2
    return [_host(number, (number - 1) // per_rack + 1) for number in range(1, size + 1)]


def _host(number, rack_number):
    rng, name, rack = random.Random(number), f"cn-{number:04d}", f"r{rack_number:02d}"
    is_large, has_gpus = rack == LARGE_RACK, number % 12 == 0
    cpus, gib = (64, 1024) if is_large else [(32, 256), (48, 384), (32, 320)][rack_number % 3]
    flavors = ["r1.huge"] * 2 * is_large + ["g1.large"] * (rng.randrange(4) if has_gpus else 0)
    # Some racks are much fuller than others.
    fill = min(random.Random(rack).uniform(0.3, 0.85) + rng.uniform(-0.15, 0.15), 0.93)
    while _sum(flavors, 0) < fill * cpus * 4 - 8 and _sum(flavors, 1) < 0.9 * gib - 16:
        flavors.append(rng.choice(_EVERYDAY))
    instances = [_instance(rng, flavor) for flavor in flavors]
    for each in instances[-2:] if name == CROWDED else instances[-1:]:
        group = "payments-db" if name == CROWDED else f"web-{(number - 1) // 3}"
        each["request"]["group"] = {"id": group, "policy": "anti-affinity"}
    busy = cpus * (0.93 if name == HOT or number % 97 == 0 else fill * rng.uniform(0.3, 0.8))
    shares = {x["uuid"]: round(busy / len(instances), 2) for x in instances}
    return {
        "host": name,
        "vcpus": cpus,
        "vcpus_used": _sum(flavors, 0),
        "cpu_allocation_ratio": 4.0,
        "memory_mb": gib * GB,
        "memory_mb_used": _sum(flavors, 1) * GB,
        "ram_allocation_ratio": 1.0,
        "local_gb": 4000,
        "local_gb_used": _sum(flavors, 2),
        "inventories": {"VGPU": {"total": 4, "used": flavors.count("g1.large")}}
        if has_gpus
        else {},
        "labels": {"rack": rack, "availability_zone": ZONES[(rack_number - 1) % 3]},
        "instances": instances,
        "load": {"cpu": round(busy, 2), "instances": shares},
    } | {
        DOWN: {"enabled": False, "outage": "down", "disabled_reason": "nova-compute is down"},
        DISABLED: {"enabled": False, "disabled_reason": "replacing a fan"},
        STALE: {"enabled": False, "outage": "stale"},
    }.get(name, {})


def _instance(rng, flavor):
    vcpus, gib, disk, specs = FLAVORS[flavor]
    sizes = {"vcpus": vcpus, "memory_mb": gib * GB, "root_gb": disk}
    return {
        "uuid": str(uuid.UUID(int=rng.getrandbits(128), version=4)),
        "name": f"{rng.choice(_ROLES)}-{rng.randrange(100_000)}",
        "project_id": f"{rng.randrange(40):032x}",
        "request": sizes | {"flavor_name": flavor, "extra_specs": specs},
    }


def _sum(flavors, field):
    return sum(FLAVORS[each][field] for each in flavors)


if __name__ == "__main__":
    for report in made_up_cloud(int(sys.argv[1])):
        print(json.dumps(report))
