"""`plan roll`: by example, and on random fleets against the plan checker."""

import collections
import functools
import random

import pytest

from scheduler_worker.cmd.manage.plan_text import describe_roll
from scheduler_worker.cmd.manage.snapshots import mover_for
from scheduler_worker.planning.moves.rolling import Roll
from scheduler_worker.state.snapshot import Snapshot
from tests.support.builders import instance, running
from tests.support.holds import Site, member
from tests.support.plan_checker import HARD, SOFT, random_world
from tests.support.plans import host, run_on_fleet
from tests.unit.planning.test_plan_properties import seeds

GB = 1024


@pytest.fixture
def roll(tmp_path):
    return lambda hosts, *flags, **how: run_on_fleet(tmp_path, hosts, "plan", "roll", *flags, **how)


def fleet(names, each=2, gigabytes=4):
    """Each host is in the rack that the first letter of its name says, and has 16 GiB."""
    guests = functools.partial(instance, memory_mb=gigabytes * GB)
    return [host(x, *(guests(f"{x}-{n}") for n in range(each)), rack=x[0]) for x in names]


def hosts_of(plan):
    return [each["hosts"] for each in plan["rounds"]]


@pytest.mark.long
def test_the_checker_replays_rolls_on_random_fleets(roll):
    seen = collections.Counter()
    for seed in seeds(80):
        rng = random.Random(seed)
        count = rng.randint(4, 12)
        world, _ = random_world(rng, count, count * rng.randint(1, 4), 0.1, HARD * 2 + SOFT, 0.4)
        by, at_once = rng.choice([None, "rack", "availability_zone"]), rng.choice([None, 2, 3])
        flags = ["--by", by] * bool(by) + ["--at-once", at_once] * bool(at_once)
        world.max_fill = rng.choice([1, 1, 0.9])
        flags += ["--max-fill", round(100 * world.max_fill)]
        flags += ["--cross-zones"] * world.may_cross_zones

        status, plan = roll(world.reports(), *flags)

        after = world.copy()
        done = after.carry_out_roll(plan, by, at_once or (count if by else 1))
        assert set(after.breaches()) <= set(world.breaches()), seed
        stuck = {each["host"] for each in plan["stuck"]}
        assert sorted([*done, *stuck]) == sorted(world.hosts) and status == bool(stuck), seed
        # No host is given up that moves of its own instances could empty.
        for name in stuck:
            others = after.hosts.keys() - {name}
            assert after.hosts[name].get("outage") or not after.can_empty(name, others), seed
        seen.update(
            complete=not stuck,
            stuck=bool(stuck and done),
            together=any(len(each) > 1 for each in hosts_of(plan)),
        )
    assert min(seen.values()) >= 10  # or these fleets test nothing


def test_only_the_first_rounds_instances_move_twice(roll):
    hosts = fleet(["a1", "a2", "b1", "b2", "c1", "c2"])
    hosts[4] = host("c1", rack="c")
    # These weighers would rather fill the hosts in use, which are yet to be patched.
    packing = {"filter_scheduler": {"ram_weight_multiplier": -10}}
    status, plan = roll(hosts, "--by", "rack", config=packing)
    assert (status, hosts_of(plan)[0]) == (0, ["c1", "c2"])
    assert sum(len(each["moves"]) for each in plan["rounds"]) == 10 + 2


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ([], [1] * 6),
        (["--at-once", 2], [2] * 3),
        (["--by", "rack"], [3, 3]),
        (["--by", "rack", "--at-once", 2], [2, 1, 2, 1]),
        (["--where", "rack=b", "--at-once", 9], [3]),
    ],
)
def test_the_size_of_a_round(roll, flags, sizes):
    status, plan = roll(fleet(["a1", "a2", "a3", "b1", "b2", "b3"], each=1, gigabytes=1), *flags)
    assert (status, list(map(len, hosts_of(plan)))) == (0, sizes)


def test_a_round_with_no_room_takes_fewer_hosts(roll):
    status, plan = roll(fleet(["a1", "a2", "a3", "a4", "b1"]), "--by", "rack")
    assert (status, sorted(map(len, hosts_of(plan)))) == (0, [1, 2, 2])


def test_a_group_that_is_bound_to_its_rack_splits_the_racks_round(roll):
    group = {"id": "app", "policy": "affinity", "scope": "rack"}
    hosts = [host(x, instance(f"on-{x}", group=group), rack="a") for x in ("a1", "a2", "a3")]
    status, plan = roll([*hosts, host("b1")], "--by", "rack")
    assert (status, hosts_of(plan)) == (0, [["b1"], ["a1", "a2"], ["a3"]])


def test_a_rack_that_is_a_whole_cell_takes_more_than_one_round(roll):
    hosts = [each | {"cell_uuid": each["host"][0]} for each in fleet(["a1", "a2", "b1"], each=1)]
    status, plan = roll(hosts, "--by", "rack")
    assert (status, hosts_of(plan)) == (1, [["a1"], ["a2"]])
    assert plan["stuck"][0]["reason"].endswith("Nova does not migrate between cells")


def test_a_host_that_is_stuck_holds_up_no_other_of_its_rack(roll):
    hosts = fleet(["a1", "a2", "b1", "b2"], each=1)
    hosts[0]["instances"][0] |= {"state": "suspended", "name": "web"}
    status, text = roll(hosts, "--by", "rack", form="table")
    assert status == 1 and text.startswith("Round 1: a2\n")
    assert "3 hosts in 2 rounds" in text
    assert "web (a1-0) on a1  it is suspended: `openstack server resume a1-0`" in text


@pytest.mark.parametrize(("slots", "stuck"), [(1, []), (2, ["a", "b"])])
def test_no_round_leaves_a_hold_short(slots, stuck):
    site = Site(*(running(name, memory_mb=GB) for name in "ab"))
    site.holds.create("h", member(count=slots))
    plan = Roll(mover_for(site.conf, Snapshot.of(site.cache, site.clock())), "ab", at_once=2).plan()
    assert [each.host for each in plan.stuck] == stuck
    assert all("hold h would be short" in each.reason for each in plan.stuck)
    lines = list(describe_roll(plan, may_cross_zones=False))
    assert [line.split(":")[0].strip() for line in lines if "hold h" in line] == stuck
    assert [len(each.hosts) for each in plan.rounds] == [1] * (2 - len(stuck))


@pytest.mark.parametrize(
    ("flags", "said"), [(["--by", "row"], "no host has"), (["--apply"], "maintenance run")]
)
def test_flags_that_make_no_sense_are_refused(roll, flags, said):
    status, text = roll(fleet("ab"), *flags, form="table")
    assert status == 1 and said in text


def test_guests_stay_on_older_hypervisors_so_that_the_newer_hosts_can_be_emptied_too(roll):
    old, new = {"hypervisor_version": 8000000}, {"hypervisor_version": 9000000}
    hosts = [
        host("new-1", **new),
        host("new-2", instance("n1", 5 * GB), instance("n2", 5 * GB), **new),
        host("old-1", memory_mb=12 * GB, **old),
        host("old-2", instance("o1", 8 * GB), **old),
    ]

    status, plan = roll(hosts)

    targets = {move["instance"]: move["to"] for each in plan["rounds"] for move in each["moves"]}
    assert (status, targets) == (0, {"o1": "old-1", "n1": "new-1", "n2": "new-1"})


def test_a_host_that_a_group_binds_does_not_split_the_round_of_its_rack(roll):
    group = {"id": "pair", "policy": "affinity"}
    bound = host("a0", *(instance(x, group=group) for x in "xy"), rack="a")

    status, plan = roll([bound, *fleet(["a1", "a2", "b1", "b2"], each=1)], "--by", "rack")

    assert (status, hosts_of(plan)) == (1, [["a1", "a2"], ["b1", "b2"]])
    assert {each["host"] for each in plan["stuck"]} == {"a0"}


@pytest.mark.parametrize(
    ("count", "also_listed", "moves"), [(10, [], "3 moves"), (11, ["medium"], "1 move")]
)
def test_the_reasons_are_true_even_if_too_many_hosts_are_stuck_to_search_for_each(
    roll, count, also_listed, moves
):
    # Each host has 3 GiB free. Only a search finds that a medium one fits if a small one makes way.
    sizes = {"large": 32, "medium": 4, "small": 2}
    names = [f"h{number:02}" for number in range(count)]
    hosts = [
        host(
            name,
            *(instance(f"{name}-{size}", gigabytes * GB) for size, gigabytes in sizes.items()),
            memory_mb=41 * GB,
        )
        for name in names
    ]

    status, plan = roll(hosts)

    reasons = {(each["host"], each["instance"]): each["reason"] for each in plan["stuck"]}
    assert (status, plan["rounds"]) == (1, [])
    assert reasons == {
        (name, f"{name}-{size}"): f"it needs {sizes[size]} GiB of RAM, and no host that it may use "
        "has more than 3 GiB free (step MEMORY_MB). "
        f"The room was counted after {moves} for {name} that the plan does not make."
        for name in names
        for size in ["large", *also_listed]
    }


@pytest.mark.parametrize("instances", [None, [], [instance("x"), instance("y")]])
def test_a_host_that_is_down_is_listed_once(roll, instances):
    _, plan = roll([host("a", outage="down") | {"instances": instances}, host("b")])
    (stuck,) = plan["stuck"]
    assert stuck["reason"].startswith("a is down")
    assert ("plan evacuate a" in stuck["reason"]) == bool(instances)


def test_an_instance_that_its_zone_keeps_in_place_is_told_which_zone(roll):
    _, plan = roll([host("a", instance("x"), zone="east"), host("b", zone="west")])
    assert "needs another host in zone east" in plan["stuck"][0]["reason"]
