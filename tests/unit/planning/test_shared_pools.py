"""Answers and plans for hosts that take their disk from a pool that they share."""

import pytest

from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.model.errors import InvalidRequest, NoValidHost
from scheduler_worker.planning import capacity
from scheduler_worker.service.nova.claims import PlacementClaims
from tests.support.builders import Cloud, instance
from tests.support.holds import Site, hint, member
from tests.support.plans import host, manage_fleet, moves, run_on_fleet
from tests.support.pools import guest, pooled

SMALL = "--vcpus", 1, "--ram", 512, "--disk", 40


@pytest.mark.parametrize(
    ("hosts", "count"),
    [
        pytest.param([pooled(x, free=130) for x in "abc"], 3, id="one pool counts once"),
        pytest.param([pooled(x, free=39) for x in "ab"], 0, id="it is full"),
        pytest.param(
            [pooled("a", free=900), pooled("b", free=80, read_at=2), pooled("c", free=0)],
            2,
            id="the newest figure counts",
        ),
        pytest.param(
            [pooled("a", free=80), pooled("b", free=80, uuids=["nfs"])], 4, id="two pools"
        ),
        pytest.param(
            [pooled(x, free=70, uuids=["ceph", "nfs"]) for x in "ab"], 2, id="a disk is not split"
        ),
        pytest.param([pooled(x, free=70, own=70) for x in "ab"], 3, id="local disks as well"),
        pytest.param([pooled("a", free=40), host("b", local_gb=80)], 3, id="a host outside it"),
        pytest.param([pooled(x, free=900, memory_mb=1024) for x in "ab"], 4, id="RAM runs out"),
    ],
)
def test_capacity_and_explain_go_by_what_the_pool_has_left(tmp_path, hosts, count):
    status, answer = run_on_fleet(tmp_path, hosts, "capacity", *SMALL)
    assert (status, answer["instances"], answer["is_exact"]) == (0, count, True)
    _, explained = run_on_fleet(tmp_path, hosts, "explain", *SMALL, "--count", count + 1)
    assert explained["refusal"] and explained["fitting"] == count


def test_explain_says_what_the_pool_lacks(tmp_path):
    out = manage_fleet(tmp_path, [pooled("a", free=39)], "explain", *SMALL).out
    assert "shares a pool that has 39 GiB free, but the instance needs 40 GiB of disk" in out


def test_each_zone_may_have_the_whole_pool_and_more_hosts_add_nothing(tmp_path):
    hosts = [pooled(x, free=80, zone=x) for x in "ab"]
    _, answer = run_on_fleet(tmp_path, hosts, "capacity", *SMALL, "--add-hosts", 2, "--like", "a")
    assert (answer["before"], answer["instances"], answer["zones"]) == (2, 2, {"a": 2, "b": 2})


def test_a_pool_and_a_group_both_limit_the_count(tmp_path):
    hosts = [pooled(x, free=80) for x in "abc"]
    flags = *SMALL, "--policy", "anti-affinity", "--scope", "rack"
    assert run_on_fleet(tmp_path, hosts, "capacity", *flags)[1]["instances"] == 2


@pytest.mark.parametrize("seconds", [20, 0])
def test_beside_a_reserve_the_pool_limits_counts_and_estimates(tmp_path, monkeypatch, seconds):
    """The pool has room for three, and keeps that of one for an evacuation."""
    monkeypatch.setattr(capacity, "_SECONDS_WITH_RESERVE", seconds)
    hosts, config = [pooled(x, free=130) for x in "abc"], {"failover": {"scope": "host"}}
    _, answer = run_on_fleet(tmp_path, hosts, "capacity", *SMALL, config=config)
    assert (answer["instances"], answer["is_exact"]) == (2, bool(seconds))


def test_a_hold_keeps_no_more_than_the_pool_has():
    site = Site(*(pooled(x, free=80) for x in "abc"))
    with pytest.raises(NoValidHost, match="shared pool"):
        site.holds.create("h", member(count=3, root_gb=40))
    with pytest.raises(NoValidHost):
        site.holds.create("h", *(member(x, root_gb=40) for x in "xyz"))
    site.holds.create("h", member(count=2, root_gb=40))
    assert len(site.holds.hosts("h")) == 2
    assert site.select(root_gb=40, **hint("h"))


@pytest.mark.parametrize("driver", ["filter_scheduler", "solver_scheduler"])
def test_a_claim_on_one_host_takes_room_from_the_others(driver):
    cloud = Cloud(*(pooled(x, free=80) for x in "abc"), config={"scheduler": {"driver": driver}})
    assert "shared pool" in cloud.refusal(3, root_gb=40)
    cloud.select(2, root_gb=40)
    assert "shared pool" in cloud.refusal(root_gb=40)
    assert cloud.select(root_gb=0)


def test_a_call_that_claims_in_placement_leaves_the_pool_to_placement():
    cloud = Cloud(pooled("a", free=0))
    claims = PlacementClaims(cloud.conf, None, cloud.scheduler)
    claims._try_once = cloud.scheduler.select
    assert claims.select(cloud.request(root_gb=40)).selections


def test_a_call_that_claims_in_placement_leaves_a_hold_its_part_of_the_pool():
    site = Site(*(pooled(x, free=80) for x in "ab"))
    site.holds.create("h", member(count=2, root_gb=40))
    claims = PlacementClaims(site.conf, None, site.scheduler)
    claims._try_once = site.scheduler.select
    with pytest.raises(NoValidHost, match="shared pool"):
        claims.select(site.request(root_gb=40))
    assert claims.select(site.request(root_gb=40, **hint("h"))).selections


@pytest.mark.parametrize(("free", "waves"), [(39, []), (40, [1, 2, 3]), (80, [1, 1, 2])])
def test_a_migration_needs_its_disk_a_second_time_until_it_ends(tmp_path, free, waves):
    hosts = [pooled("a", *map(guest, "xyz"), free=free), pooled("b", free=free)]
    status, plan = run_on_fleet(tmp_path, hosts, "plan", "drain", "a")
    assert (status, [wave for *_, wave in moves(plan)]) == (int(not waves), waves)


def test_moves_into_a_pool_add_up(tmp_path):
    hosts = [host("a", *map(guest, "xyz")), *(pooled(x, free=80) for x in "bcd")]
    status, plan = run_on_fleet(tmp_path, hosts, "plan", "drain", "a")
    assert (status, len(plan["moves"]), len(plan["stuck"])) == (1, 2, 1)


@pytest.mark.parametrize(("free", "homeless"), [(39, 3), (40, 0)])
def test_an_evacuation_within_a_pool_needs_room_but_takes_none(tmp_path, free, homeless):
    """Placement offers a host only if the pool has the disk free, and Nova then keeps the old."""
    hosts = [pooled("a", *map(guest, "xyz"), free=free), *(pooled(x, free=free) for x in "bcdefg")]
    _, rows = run_on_fleet(tmp_path, hosts, "survive")
    assert rows[0]["homeless"] == homeless


def test_an_evacuation_out_of_a_pool_gives_it_no_room_back(tmp_path):
    """Only `c` has room for a disk, and only `b` has the RAM for the smaller guest afterwards."""
    large, small = (instance(x, root_gb=40, memory_mb=ram) for x, ram in [("x", 2048), ("y", 512)])
    hosts = [
        pooled("a", large, small, free=0),
        pooled("b", free=0, memory_mb=512),
        host("c", memory_mb=2048),
    ]
    _, rows = run_on_fleet(tmp_path, hosts, "survive")
    assert rows[0]["homeless"] == 1


def test_a_host_whose_disks_are_all_in_a_pool_draws_no_warning(tmp_path):
    assert not manage_fleet(tmp_path, [pooled("a", guest("x"), free=960)], "host", "list").err


def test_a_deletion_in_a_simulation_frees_the_pool(tmp_path):
    boot = '{"vcpus": 1, "ram": 512, "disk": 40}\n'
    (tmp_path / "boots").write_text('{"delete": "x"}\n' + boot * 2)
    hosts = [pooled("a", guest("x"), free=0), pooled("b", free=0)]
    _, (run,) = run_on_fleet(tmp_path, hosts, "simulate", tmp_path / "boots")
    assert (run["placed"], run["refused"]) == (1, 1)


@pytest.mark.parametrize(
    ("hosts", "used", "stranded"),
    [
        pytest.param([pooled(x, free=240) for x in "abc"], 80, 0, id="one pool"),
        pytest.param([pooled(x, free=70) for x in "abc"], 97, 3, id="too little is left"),
        pytest.param(
            [pooled("a", free=900), pooled("b", free=240, read_at=2, enabled=False)],
            80,
            0,
            id="the newest figure counts",
        ),
        pytest.param([pooled(x, free=200, own=500) for x in "ab"], 42, 0, id="local disks as well"),
        pytest.param(
            [pooled("a", free=240, memory_mb=512), pooled("b", free=240, memory_mb=256)],
            80,
            20,
            id="all of its hosts are full",
        ),
        pytest.param(
            [pooled("a", free=240), pooled("b", free=240, memory_mb=256)],
            80,
            0,
            id="one of its hosts is full",
        ),
        pytest.param(
            [pooled("a", free=240), pooled("b", free=0, uuids=["nfs"], enabled=False)],
            80,
            0,
            id="no host of a pool is up",
        ),
    ],
)
def test_a_simulation_counts_a_pool_once_by_what_it_has_left(tmp_path, hosts, used, stranded):
    (tmp_path / "boots").write_text('{"vcpus": 1, "ram": 512, "disk": 40}\n')
    _, (run,) = run_on_fleet(tmp_path, hosts, "simulate", tmp_path / "boots")
    assert (run["disk_used_percent"], run["disk_stranded_percent"]) == (used, stranded)


def test_a_simulation_and_the_list_of_hosts_agree(tmp_path):
    (tmp_path / "boots").write_text('{"delete": "x"}\n{"vcpus": 1, "ram": 512, "disk": 40}\n')
    hosts = [pooled("a", guest("x"), free=200), pooled("b", free=200), host("c")]
    _, (run,) = run_on_fleet(tmp_path, hosts, "simulate", tmp_path / "boots")
    listed = manage_fleet(tmp_path, hosts, "host", "list").out
    assert f"{run['disk_used_percent']:.0f}% of the disk" in listed


def test_the_totals_count_a_pool_once(tmp_path):
    hosts = [*(pooled(x, free=200) for x in "abc"), host("d")]
    assert "40% of the disk" in manage_fleet(tmp_path, hosts, "host", "list").out


def test_a_pool_must_be_part_of_the_inventory():
    with pytest.raises(InvalidRequest, match="lacks DISK_GB"):
        read_report(pooled("a", free=1) | {"inventories": {}}, None)
