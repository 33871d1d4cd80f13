"""The flags that every goal takes, what a move says of its instance, and `plan evacuate`."""

import functools

import pytest

from tests.support.builders import instance
from tests.support.plans import host, run_on_fleet

GB = 1024
DOWN = {"outage": "down"}


@pytest.fixture
def run(tmp_path):
    return functools.partial(run_on_fleet, tmp_path)


def targets(plan):
    return {move["instance"]: move["to"] for move in plan["moves"]}


def of(project, uuid, gigabytes=1, **request):
    return instance(uuid, gigabytes * GB, entry={"project_id": project}, **request)


def test_a_move_gives_its_instances_name_project_and_size(run):
    web = instance("u", 1536, entry={"name": "web\x1b[2J", "project_id": "shop"})
    hosts = [host("a", web), host("b")]
    (move,) = run(hosts, "plan", "drain", "a")[1]["moves"]
    assert (move["name"], move["project"], move["memory_mb"]) == ("web\x1b[2J", "shop", 1536)
    text = run(hosts, "plan", "drain", "a", form="table")[1]
    assert r"1 u 1.5 GiB a b web\x1b[2J shop" in " ".join(text.split())


@pytest.mark.parametrize("goal", ["balance", "consolidate"])
def test_levelling_moves_only_among_the_hosts_of_where(run, goal):
    hosts = [
        host(name, *(instance(f"{name}-{n}", 2 * GB) for n in range(count)), rack=name[0])
        for name, count in {"a1": 4, "a2": 1, "b1": 6, "b2": 0, "b3": 1}.items()
    ]
    status, plan = run([*hosts, host("c", outage="stale")], "plan", goal, "--where", "rack=a")
    assert status == 0
    assert {move[end] for move in plan["moves"] for end in ("from", "to")} == {"a1", "a2"}


def test_room_is_made_on_the_hosts_of_where(run):
    hosts = [host("a", instance("x", 8 * GB)), host("b")]
    _, plan = run(hosts, "plan", "room", "--vcpus", 1, "--ram", 12 * GB, "--where", "rack=a")
    assert targets(plan) == {"x": "b"}


def test_repair_leaves_the_groups_of_other_hosts_alone(run):
    def crowded(name):
        group = {"id": name, "policy": "anti-affinity"}
        return host(name, *(instance(f"{name}{n}", group=group) for n in range(2)))

    status, plan = run([crowded("a"), crowded("b")], "plan", "repair", "--where", "rack=b")
    assert (status, targets(plan)) == (0, {"b0": "a"})


@pytest.mark.parametrize("size", [{"memory_mb": 4 * GB}, {"vcpus": 4}])
@pytest.mark.parametrize(("percent", "status"), [("50", 0), ("50%", 0), ("49", 1)])
def test_no_move_fills_its_target_beyond_max_fill(run, size, percent, status):
    hosts = [
        host(name, instance(f"on-{name}", entry={"movable": name == "a"}, **size))
        | {"cpu_allocation_ratio": 1}
        for name in "ab"
    ]
    found, plan = run(hosts, "plan", "drain", "a", "--max-fill", percent)
    assert found == status
    assert all("fill to at most 49%" in each["reason"] for each in plan["stuck"])


def test_a_bystander_makes_room_under_max_fill(run):
    hosts = [host(x, instance(f"on-{x}", gb * GB)) for x, gb in {"a": 8, "b": 2, "c": 3}.items()]
    _, plan = run(hosts, "plan", "drain", "a", "--max-fill", 50)
    assert targets(plan) == {"on-b": "c", "on-a": "b"}


@pytest.mark.parametrize("percent", ["0.8", "0", "101", "nan", "most"])
def test_max_fill_must_be_a_percentage(run, percent):
    with pytest.raises(SystemExit):
        run([host("a")], "plan", "balance", "--max-fill", percent)


def test_an_excluded_projects_instances_stay(run):
    hosts = [host("a", of("bank", "x"), of("shop", "y")), host("b")]
    status, plan = run(hosts, "plan", "drain", "a", "--exclude-project", "bank")
    assert (status, targets(plan)) == (1, {"y": "b"})
    assert "--exclude-project" in plan["stuck"][0]["reason"]


def test_a_project_that_matches_nothing_is_never_passed_over_in_silence(run):
    hosts, words = [host("a", of("a" * 32, "x")), host("b")], ("plan", "drain", "a")
    status, text = run(hosts, *words, "--exclude-project", "bank", form="table")
    assert status == 0 and "No host lists an instance of the project 'bank'" in text
    hosts[0]["nova_service_version"] = 70
    status, text = run(hosts, *words, "--exclude-project", "bank", form="table")
    assert status == 1 and "'bank' is not a project's id" in text


def test_a_group_that_is_bound_to_a_drained_rack_comes_with_the_next_step(run):
    group = {"id": "app", "policy": "affinity", "scope": "rack"}
    hosts = [host(x, instance(f"on-{x}", group=group), rack="a") for x in ("a1", "a2")]
    first, second = run([*hosts, host("b")], "plan", "drain", "--where", "rack=a")[1]["stuck"]
    assert "`openstack server shelve --offload on-a1 on-a2`" in first["reason"] == second["reason"]


# Evacuation


def test_an_evacuation_keeps_its_zone_if_it_can_and_crosses_if_it_must(run):
    stuck_for_migration = instance("y", 8 * GB, entry={"features": ["pci_device"]})
    hosts = [
        host("a", instance("x", 9 * GB), stuck_for_migration, zone="east", memory_mb=32 * GB)
        | DOWN,
        host("b", zone="east"),
        host("c", zone="west", memory_mb=64 * GB),
    ]
    status, plan = run(hosts, "plan", "evacuate", "a")
    assert (status, targets(plan), plan["evacuate"]) == (0, {"x": "b", "y": "c"}, ["a"])
    assert [(x["kind"], x["new_zone"]) for x in plan["moves"]] == [
        ("evacuate", None),
        ("evacuate", "west"),
    ]


@pytest.mark.parametrize(
    ("first", "saved"), [(["bank"], ["x"]), (["shop"], ["y"]), (["lab", "bank"], ["z", "x"])]
)
def test_the_first_projects_get_the_room_that_there_is(run, first, saved):
    guests = of("bank", "x", 10), of("shop", "y", 14), of("lab", "z", 5)
    hosts = [host("a", *guests, memory_mb=32 * GB) | DOWN, host("b")]
    flags = [word for project in first for word in ("--first", project)]
    status, plan = run(hosts, "plan", "evacuate", "a", *flags)
    assert status == 1 and list(targets(plan))[: len(saved)] == saved


def test_going_first_costs_nobody_their_room(run):
    hosts = [
        host("a", of("bank", "small", 4), of("shop", "large", 16), memory_mb=32 * GB) | DOWN,
        host("b"),
        host("c", memory_mb=4 * GB),
    ]
    status, plan = run(hosts, "plan", "evacuate", "a", "--first", "bank")
    assert (status, targets(plan)) == (0, {"large": "b", "small": "c"})


def test_an_evacuation_keeps_to_max_fill_and_leaves_an_excluded_project(run):
    guests = of("bank", "x"), of("shop", "y", 8), of("shop", "z", 4)
    flags = "--exclude-project", "bank", "--max-fill", 25
    _, plan = run([host("a", *guests) | DOWN, host("b")], "plan", "evacuate", "a", *flags)
    assert targets(plan) == {"z": "b"}


def test_members_on_dead_hosts_are_not_sent_to_one_host(run):
    group = {"id": "db", "policy": "anti-affinity"}
    dead = [host(x, instance(f"on-{x}", group=group), rack="dead") | DOWN for x in "ab"]
    status, plan = run([*dead, host("c")], "plan", "evacuate", "--where", "rack=dead")
    assert (status, len(plan["moves"]), len(plan["stuck"])) == (1, 1, 1)


@pytest.mark.parametrize(
    ("state", "flags", "said"),
    [
        ({}, ["--fenced"], "it is not down"),
        ({"enabled": False}, [], "it is not down"),
        ({"outage": "stale"}, [], "give --fenced"),
        ({"outage": "stale"}, ["--fenced"], None),
    ],
)
def test_only_a_dead_host_is_evacuated(run, state, flags, said):
    status, plan = run(
        [host("a", instance("x")) | state, host("b")], "plan", "evacuate", "a", *flags
    )
    assert (status, targets(plan)) == ((1, {}) if said else (0, {"x": "b"}))
    assert all(said in each["reason"] for each in plan["stuck"])


@pytest.mark.parametrize("state", ["building", "paused", "suspended"])
def test_a_server_that_nova_would_not_evacuate_comes_with_the_next_step(run, state):
    hosts = [host("a", instance("x", entry={"state": state})) | DOWN, host("b")]
    (stuck,) = run(hosts, "plan", "evacuate", "a")[1]["stuck"]
    assert "`openstack server set --state error x`" in stuck["reason"]
    assert "is_temporary" not in stuck
