"""The reserve, where hosts take their disk from shared pools."""

import contextlib
import os
import random
from unittest import mock

import pytest

from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.service.nova.claims import PlacementClaims
from scheduler_worker.service.scheduler import RefusedDecision
from tests.support.builders import Service, instance, new_uuids
from tests.support.holds import GB, Site
from tests.support.plans import host, run_on_fleet
from tests.support.pools import guest, pooled

NFS = {"uuids": ["nfs"]}
BOTH = {"uuids": ["ceph", "nfs"]}


def site(*reports, scope="host"):
    return Site(*reports, config={"failover": {"scope": scope}})


def short(cloud):
    """Returns how many instances of the worst domain have no fallback."""
    Service.of(cloud.scheduler).keep_up()
    return cloud.scheduler.reserve.status.short_instances


def homeless(folder, hosts, scope="host"):
    _, rows = run_on_fleet(folder, hosts, "survive", "--scope", scope)
    return max(row["homeless"] for row in rows)


def three(**fields):
    return pooled("a", *map(guest, "xyz"), **fields)


@pytest.mark.parametrize(
    ("hosts", "count"),
    [
        pytest.param([three(free=39), pooled("b", free=39)], 3, id="its own pool is full"),
        pytest.param([three(free=40), pooled("b", free=40)], 0, id="one disk is enough within it"),
        pytest.param([three(free=500), pooled("b", free=0, **NFS)], 3, id="the other is full"),
        pytest.param(
            [three(free=500), *(pooled(x, free=80, **NFS) for x in "bcd")],
            1,
            id="disks add up in another pool",
        ),
        pytest.param(
            [host("a", *map(guest, "xyz")), *(pooled(x, free=119) for x in "bc")],
            1,
            id="local disks add up in a pool",
        ),
        pytest.param(
            [three(free=500), pooled("b", free=40, **NFS), host("c", local_gb=80)],
            0,
            id="the rest go elsewhere",
        ),
        pytest.param(
            [pooled("a", instance("x", root_gb=0), free=0), pooled("b", free=0)],
            0,
            id="an instance without a disk needs none",
        ),
    ],
)
def test_the_reserve_agrees_with_survive(tmp_path, hosts, count):
    assert (homeless(tmp_path, hosts), short(site(*hosts))) == (count, count)


@pytest.mark.parametrize(("free", "count"), [(79, 1), (80, 0)])
def test_an_instance_that_stays_in_its_pool_may_be_evacuated_last(free, count):
    hosts = pooled("a", guest("x"), free=free, rack="r"), host("b", guest("y"), rack="r")
    assert short(site(*hosts, pooled("c", free=free), scope="rack")) == count


@pytest.mark.parametrize(
    "hosts",
    [
        pytest.param([three(free=0), pooled("b", free=0, own=500)], id="a target's own disk"),
        pytest.param([three(free=80, own=500), pooled("b", free=80)], id="a source's own disk"),
        pytest.param(
            [host("a", *map(guest, "xyz")), pooled("b", free=80, **BOTH)], id="several pools"
        ),
    ],
)
def test_where_placement_has_a_choice_the_reserve_assumes_the_worst(tmp_path, hosts):
    assert homeless(tmp_path, hosts) == 0 < short(site(*hosts))


def test_boots_leave_a_pool_room_for_its_largest_disk():
    cloud = site(*(pooled(x, free=250) for x in "abc"))
    cloud.select(root_gb=100)
    cloud.select(5, root_gb=10)
    with pytest.raises(RefusedDecision) as refusal:
        cloud.select(root_gb=10)
    assert refusal.value.decision.steps[-1].name == "failover"
    assert cloud.select(root_gb=0)
    assert short(cloud) == 0


def test_a_call_that_claims_in_placement_leaves_the_pool_its_reserve():
    cloud = site(three(free=79), pooled("b", free=79))
    claims = PlacementClaims(cloud.conf, None, cloud.scheduler)
    claims._try_once = cloud.scheduler.select
    with pytest.raises(NoValidHost):
        claims.select(cloud.request(root_gb=40))
    assert claims.select(cloud.request(root_gb=39)).selections


@pytest.mark.parametrize(("outage", "count"), [("down", 0), ("stale", 0), (None, 2)])
def test_an_evacuation_under_way_takes_nothing_from_its_pool_but_a_migration_does(outage, count):
    source = three(free=40, enabled=False, outage=outage)
    cloud = site(source, pooled("b", free=40), pooled("c", free=40))
    cloud.select(uuids=["x"], root_gb=40, ignore_hosts=["a"])
    assert short(cloud) == count


def test_an_evacuation_that_placement_shows_already_gives_its_pool_no_room():
    cloud = site(three(free=40, enabled=False, outage="down"), pooled("b", free=40))
    cloud.select(uuids=["x"], root_gb=40, ignore_hosts=["a"])
    cloud.report(pooled("b", free=39, read_at=2, consumers=["x"]))
    assert short(cloud) == 2


def test_the_hosts_of_a_full_pool_do_not_use_up_the_tries_of_a_boot():
    large = (pooled(f"a{n}", free=50, memory_mb=64 * GB, zone="east") for n in range(60))
    small = (pooled(f"b{n}", free=500, zone="east", **NFS) for n in range(2))
    cloud = site(pooled("a", instance("x", root_gb=50), free=50, zone="west"), *large, *small)
    assert cloud.select(root_gb=40)[0].startswith("b")


def test_one_try_refuses_all_the_hosts_of_a_pool_that_is_down_to_its_reserve(monkeypatch):
    cloud = site(*(pooled(f"h{n}", guest(f"x{n}"), free=60) for n in range(20)))
    tries = mock.create_autospec(Reserve.first_to_suffer, side_effect=Reserve.first_to_suffer)
    monkeypatch.setattr(Reserve, "first_to_suffer", tries)
    with pytest.raises(NoValidHost):
        cloud.select(root_gb=40)
    assert 0 < tries.call_count < 5


def test_the_reserve_follows_a_pool_that_only_some_other_host_reports_on():
    cloud = site(three(free=40), pooled("b", free=40), pooled("c", free=40))
    assert short(cloud) == 0
    cloud.report(pooled("c", free=39, read_at=2))
    assert short(cloud) == 3
    cloud.report(pooled("c", free=40, read_at=3))
    assert short(cloud) == 0


@pytest.mark.parametrize("mover", ["a", "b"])
def test_the_reserve_follows_a_host_to_another_pool_and_back(mover):
    def hosts(**fields):
        return {"a": three(free=80, **fields), "b": pooled("b", free=80, **fields)}

    cloud = site(*hosts().values())
    assert short(cloud) == 0
    cloud.report(hosts(**NFS)[mover])
    assert short(cloud) == 1
    cloud.report(hosts()[mover])
    assert short(cloud) == 0


def test_an_evacuee_leaves_a_pool_to_the_instance_that_needs_it():
    """The weighers prefer the hosts of the pool, and only that is large enough for `big`."""
    instances = instance("big", 2 * GB, root_gb=100), guest("small")
    others = *(pooled(x, free=100, memory_mb=64 * GB) for x in "bc"), host("d", local_gb=40)
    cloud = site(host("a", *instances, enabled=False), *others)
    assert cloud.select(uuids=["small"], root_gb=40, ignore_hosts=["a"]) == ["d"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAILOVER_SEEDS", 8))))
def test_a_fleet_that_was_filled_to_refusal_passes_survive(tmp_path, seed):
    rng = random.Random(seed)
    scope, names = rng.choice(["host", "rack"]), [f"h{n}" for n in range(rng.randint(4, 9))]
    pool_of = {name: rng.choice(["ceph", "ceph", "nfs", None]) for name in names}
    free = {"ceph": rng.randint(100, 900), "nfs": rng.randint(100, 900), None: 0}
    running = {name: [] for name in names}

    def report(name, read_at):
        fields, pool = {"rack": f"r{names.index(name) % 3}"}, pool_of[name]
        if not pool:
            return host(name, *running[name], local_gb=200, **fields)
        fields |= {"free": free[pool], "uuids": [pool], "read_at": read_at}
        return pooled(name, *running[name], **fields)

    cloud = site(*(report(name, 1) for name in names), scope=scope)
    for turn, uuid in enumerate(new_uuids(80), 2):
        size = {"memory_mb": rng.choice([1, 2, 4]) * GB, "root_gb": rng.choice([10, 40, 90])}
        with contextlib.suppress(NoValidHost):
            (name,) = cloud.select(uuids=[uuid], **size)
            running[name].append(instance(uuid, **size))
            free[pool_of[name]] -= size["root_gb"]
            cloud.report(report(name, turn))

    assert 0 < sum(map(len, running.values())) < 80
    assert short(cloud) == homeless(tmp_path, [report(name, 100) for name in names], scope) == 0
