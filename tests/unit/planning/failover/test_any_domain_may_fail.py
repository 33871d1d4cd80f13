"""Random fleets are filled until they refuse. Then a domain fails, and all of it comes back."""

import contextlib
import os
import random

import pytest

from scheduler_worker.model.errors import NoValidHost
from tests.support.builders import group
from tests.support.failing_fleet import FailingFleet, Host
from tests.support.hardware import devices
from tests.support.holds import GB, hint, member, rule

SEEDS = range(int(os.environ.get("FAILOVER_SEEDS", 16)))
SIZES = [(1, 1), (1, 2), (3, 3), (4, 2), (2, 5), (6, 8)]
PINNED = {"hw:cpu_policy": "dedicated"}


def random_fleet(rng, folder, **failover):
    """Every rack has both zones, cells and devices, so that any instance could be rebuilt."""
    racks = rng.randint(3, 5)
    hosts = [
        Host(
            f"h{rng.randrange(1000):03d}-{number}",
            rack=f"r{number % racks}",
            gigabytes=rng.choice([16, 24, 32]),
            vcpus=rng.choice([16, 24, 40]),
            pins=rng.choice([4, 6, 8]) if number < racks or rng.random() < 0.3 else 0,
            devices=rng.randint(1, 3) if number // racks == 1 else 0,
            zone="west" if number // racks == 1 else "east",
        )
        for number in range(rng.randint(2 * racks, 3 * racks))
    ]
    return FailingFleet(hosts, rng.choice(["host", "rack"]), folder, workers=2, **failover)


def random_request(rng):
    vcpus, gigabytes = rng.choice(SIZES)
    asked = {"vcpus": vcpus, "memory_mb": gigabytes * GB}
    match rng.randrange(12):
        case 0 | 1:
            cells = {"hw:numa_nodes": "2"} if vcpus % 2 == 0 and rng.random() < 0.5 else {}
            return asked | {"vcpus": min(vcpus, 4), "extra_specs": PINNED | cells}
        case 2:
            return asked | {"pci_requests": [devices()]}
        case 3:
            return asked | {"availability_zone": rng.choice(["east", "west"])}
        case 4 | 5:
            return asked | {"instance_group": group("anti-affinity", f"hosts-{rng.randrange(3)}")}
        case 6:
            by_rack = {"scheduler_hints": {"group_scope": ["rack"]}}
            return (
                asked
                | by_rack
                | {"instance_group": group("anti-affinity", f"racks-{rng.randrange(3)}")}
            )
    return asked


def fill(fleet, rng):
    """Returns the requests that the free slots of the holds are for."""
    held, plain, refusals = [], [], 0
    while refusals < 25:
        if rng.random() < 0.05:
            held += create_hold(fleet, rng, f"hold-{len(held)}")
        if plain and rng.random() < 0.1:
            fleet.publish()
            fleet.delete(plain.pop(rng.randrange(len(plain))))
            fleet.publish()
        # Between these, the other worker knows an instance only by its claim.
        if rng.random() < 0.2:
            fleet.publish()
        uuid = fleet.boot(**(asked := random_request(rng)))
        refusals += not uuid
        plain += [uuid] if uuid and not asked.keys() & {"extra_specs", "pci_requests"} else []
    fleet.publish()
    while fleet.boot():
        pass
    return held


def create_hold(fleet, rng, name):
    size = {"vcpus": 2, "memory_mb": rng.choice([1, 3]) * GB}
    rules = [rule("anti-affinity", "vm", scope="host")] * rng.randrange(2)
    with contextlib.suppress(NoValidHost):
        fleet.worker.holds.create(name, member("vm", 2, **size), rules=rules)
        return [size | hint(name)] * 2
    return []


def fail_and_evacuate(fleet, rng, held):
    """Raises NoValidHost if an instance, or the owner of a slot, is refused."""
    fleet.publish()
    if rng.random() < 0.5:
        fleet.restart()
    domains = fleet.domains()
    fullest = max(domains.values(), key=lambda hosts: sum(x.used("memory_mb") for x in hosts))
    failed = rng.choice([fullest, rng.choice(list(domains.values()))])
    fleet.take_out(failed, **rng.choice([{}, {"outage": "down"}]))
    evacuees = [(uuid, host) for host in failed for uuid in host.instances]
    rng.shuffle(evacuees)
    for uuid, host in evacuees:
        assert fleet.hosts[fleet.evacuate(uuid, host)] not in failed
        if rng.random() < 0.3:
            fleet.publish()
    fleet.publish()
    for asked in held:
        fleet.worker.select(**asked)
    return len(evacuees)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fleet_that_was_filled_to_refusal_survives_any_one_domain(seed, tmp_path):
    rng = random.Random(seed)
    with contextlib.closing(random_fleet(rng, tmp_path)) as fleet:
        held = fill(fleet, rng)

        assert [(x.short_domains, x.unrebuildable, x.unknown) for x in fleet.status()] == [
            (0, 0, 0)
        ] * 2
        assert fail_and_evacuate(fleet, rng, held) > 0


@pytest.mark.parametrize("seed", range(3))
def test_without_the_reserve_such_a_fleet_does_not_survive(seed, tmp_path):
    rng = random.Random(seed)
    with contextlib.closing(random_fleet(rng, tmp_path, enforce=False)) as fleet:
        held = fill(fleet, rng)

        assert all(each.short_instances > 0 for each in fleet.status())
        with pytest.raises(NoValidHost):
            fail_and_evacuate(fleet, rng, held)
