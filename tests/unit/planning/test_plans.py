"""The plan, survive and group commands, on fleet files."""

import functools
import json

import pytest

from scheduler_worker.cmd.manage.snapshots import mover_for
from scheduler_worker.planning.moves.goals import drain
from scheduler_worker.state.snapshot import Snapshot
from tests.support.builders import group, instance
from tests.support.domains import RULES, cloud_of, racked, under
from tests.support.hardware import cell
from tests.support.plans import host, moves, run_on_fleet

GB = 1024
APART = {"id": "db", "policy": "anti-affinity", "scope": "rack"}
TOGETHER = {"id": "app", "policy": "affinity"}
PINNED = {"vcpus": 2, "extra_specs": {"hw:cpu_policy": "dedicated"}}


@pytest.fixture
def run(tmp_path):
    return functools.partial(run_on_fleet, tmp_path)


def test_a_bystander_moves_first_and_says_why(run, tmp_path):
    hosts = [
        host("a", instance("large", 12 * GB)),
        host("b", instance("five", 5 * GB), instance("six", 6 * GB)),
        host("c", instance("fixed", 4 * GB, entry={"movable": False}), instance("one", GB)),
    ]
    chart = tmp_path / "load.svg"
    status, plan = run(hosts, "plan", "drain", "--where", "rack=a", "--chart", chart)
    assert (status, moves(plan)) == (0, [("one", "b", 1), ("large", "c", 2)])
    assert (plan["moves"][0]["reason"], plan["drain"]) == ("makes way for large on c", ["a"])
    assert "After: 2 hosts in use" in chart.read_text()
    assert "2 moves in 2 waves." in run(hosts, "plan", "drain", "a", form="table")[1]

    status, plan = run(hosts, "plan", "drain", "a", "--max-moves", 1)
    assert (status, plan["moves"], plan["stuck"][0]["instance"]) == (1, [], "large")


CELL = {"cell_uuid": "one"}
X86 = {"arch": "x86_64", "features": ["aes"]}


@pytest.mark.parametrize(
    ("entry", "source", "target", "reason"),
    [
        ("vm", {}, {}, "its size is not known"),
        (instance("vm", entry={"movable": "it is licensed"}), {}, {}, "it is licensed"),
        (instance("vm", extra_specs={"hw:cpu_policy": "odd"}), {}, {}, "hw:cpu_policy"),
        (instance("vm", hints={"valet_groups": "x"}), {}, {}, "Unknown placement rule"),
        (instance("vm", group={"id": "g", "policy": "odd"}), {}, {}, "policy is not supported"),
        (instance("vm", group=TOGETHER), CELL, CELL, "as Nova insists"),
        (instance("vm", availability_zone="east"), {}, {}, "availability zone east"),
        (instance("vm"), {}, {"enabled": False}, "no other host is up"),
        (instance("vm"), CELL, {"cell_uuid": "two"}, "Nova does not migrate between cells"),
        (instance("vm"), {"hypervisor_type": "QEMU"}, {"hypervisor_type": "Xen"}, "hypervisor"),
        (instance("vm"), {"hypervisor_version": 9}, {"hypervisor_version": 8}, "no older"),
        (instance("vm"), {"cpu_info": X86}, {"cpu_info": X86 | {"features": ["sse"]}}, "a CPU"),
    ],
)
def test_what_cannot_move_is_named(run, entry, source, target, reason):
    hosts = [host("a", entry, **source), host("b", **target)]
    filters = {"filter_scheduler": {"enabled_filters": "DiversityFilter,ServerGroupAffinityFilter"}}
    status, plan = run(hosts, "plan", "drain", "a", config=filters)
    (stuck,) = plan["stuck"]
    assert (status, plan["moves"], stuck["instance"]) == (1, [], "vm")
    assert reason in stuck["reason"]


def test_novas_workarounds_lift_its_limits(run):
    hosts = [host("a", instance("vm"), hypervisor_version=9), host("b", hypervisor_version=8)]
    config = {"workarounds": {"skip_hypervisor_version_check_on_lm": True}}
    assert moves(run(hosts, "plan", "drain", "a", config=config)[1]) == [("vm", "b", 1)]


def test_a_host_that_hides_instances_is_not_called_empty(run):
    hosts = [host("a", stats={"num_instances": 2}), host("b")]
    assert run(hosts, "plan", "drain", "a")[0] == 1
    assert [row["homeless"] for row in run(hosts, "survive")[1]] == [2, 0]


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["plan", "drain"], "Name the hosts"),
        (["plan", "drain", "z"], "No host is named 'z'"),
        (["plan", "drain", "--where", "rack=z"], "No host has rack=z"),
        (["survive", "--scope", "row"], "no host has the metadata key 'row'"),
        (["group", "show", "db"], "No instance is known to be in group 'db'"),
    ],
)
def test_a_name_that_matches_nothing_is_an_error(run, arguments, fault):
    status, said = run([host("a")], *arguments)
    assert status == 1 and fault in said


def test_room_for_a_pinned_guest_is_made_within_one_numa_cell(run):
    def machine(name, pins, *instances):
        cells = [cell(id, dedicated=4, pinned=range(count)) for id, count in enumerate(pins)]
        inventories = {"PCPU": {"total": 8, "used": sum(pins)}}
        return host(name, *instances, numa_cells=cells, inventories=inventories)

    one, other = (
        instance(f"in-{id}", (2 - id) * GB, entry={"numa_cells": [id]}, **PINNED) for id in (0, 1)
    )
    hosts = [machine("a", [2, 2], one, other), machine("b", [2, 4])]
    request = "--vcpus", 4, "--ram", GB, "--property", "hw:cpu_policy=dedicated"
    config = {"filter_scheduler": {"enabled_filters": "NUMATopologyFilter"}}
    assert moves(run(hosts, "plan", "room", *request, config=config)[1]) == [("in-1", "b", 1)]
    status, plan = run(hosts, "plan", "room", *request, "--count", 2, config=config)
    assert (status, plan["moves"], len(plan["stuck"])) == (1, [], 1)


def test_room_for_a_large_flavor_may_take_many_moves(run):
    hosts = [host(name, *(instance(f"{name}{n}") for n in range(8))) for name in "abc"]
    hosts[1] = host("b", *(instance(f"b{n}") for n in range(6)), instance("double", 2 * GB))
    status, plan = run(hosts, "plan", "room", "--vcpus", 1, "--ram", 15 * GB)
    assert (status, [move["from"] for move in plan["moves"]]) == (0, ["b"] * 6)
    assert run(hosts, "plan", "room", "--vcpus", 1, "--ram", 15 * GB, "--max-moves", 5)[0] == 1
    _, plan = run(hosts, "plan", "room", "--vcpus", 1, "--ram", 15 * GB, "--count", 3)
    assert [each["instance"] for each in plan["stuck"]] == [""]


def test_room_says_what_the_hosts_that_are_up_lack_if_only_a_dead_one_has_it(run):
    hosts = [host("a", instance("x", 12 * GB)), host("dead", outage="down")]
    status, plan = run(hosts, "plan", "room", "--vcpus", 1, "--ram", 8 * GB)
    (stuck,) = plan["stuck"]
    assert status == 1
    assert "It needs 8 GiB of RAM, and no host that it may use has more than 4" in stuck["reason"]


def test_a_wave_keeps_to_the_limit_on_io(run):
    hosts = [host("a", *map(instance, "xyz")), host("b")]
    config = {"filter_scheduler": {"enabled_filters": "IoOpsFilter", "max_io_ops_per_host": 2}}
    plan = run(hosts, "plan", "drain", "a", config=config)[1]
    assert [move["wave"] for move in plan["moves"]] == [1, 1, 2]


def test_broken_groups_are_listed_and_repaired_by_the_least_ram(run):
    hosts = [
        host("a", instance("db1", 2 * GB, group=APART), instance("app1", group=TOGETHER), rack="r"),
        host("b", instance("db2", group=APART), instance("app2", 2 * GB, group=TOGETHER), rack="r"),
        host("c", instance("lone", group=APART | {"id": "fine"})),
    ]
    assert [row["is_kept"] for row in run(hosts, "group", "list")[1]] == [False, False, True]
    assert [row["id"] for row in run(hosts, "group", "list", "--broken")[1]] == ["app", "db"]
    shown = run(hosts, "group", "show", "db")[1]
    assert shown["members"][1] == {"instance": "db2", "host": "b", "domains": ["r"]}

    status, plan = run(hosts, "plan", "repair")
    assert (status, [move[:2] for move in moves(plan)]) == (0, [("app1", "b"), ("db2", "c")])
    status, plan = run(hosts[:2], "plan", "repair")
    assert (status, [each["instance"] for each in plan["stuck"]]) == (1, ["db2"])


@pytest.mark.parametrize("typo", [{"policy": "anti_affinity"}, {"scope": "rakc"}])
def test_one_hosts_typo_does_not_hide_a_broken_group(run, typo):
    hosts = [
        host("a", instance("db1", group=APART | typo), rack="r"),
        host("b", instance("db2", group=APART), rack="r"),
    ]
    (row,) = run(hosts, "group", "list")[1]
    assert (row["policy"], row["scope"], row["is_kept"]) == ("anti-affinity", "rack", False)


def test_survive_counts_the_homeless_of_each_host_or_rack(run):
    hosts = [
        host("a", instance("db1", group=APART), instance("half", 8 * GB), rack="r1"),
        host(
            "b",
            *(instance(name, group=TOGETHER, entry={"movable": False}) for name in "xy"),
            rack="r1",
        ),
        host("c", instance("db2", group=APART), instance("most", 12 * GB), rack="r2"),
    ]

    def homeless(*arguments):
        status, rows = run(hosts, "survive", *arguments)
        return status, {row["domain"]: row["homeless"] for row in rows}

    assert homeless() == (1, {"a": 0, "b": 0, "c": 1})
    assert homeless("--scope", "rack") == (1, {"r1": 2, "r2": 1})
    hosts.append(host("d"))
    assert homeless("--scope", "rack") == (0, {"d": 0, "r1": 0, "r2": 0})


def test_balance_evens_out_and_consolidate_packs(run):
    eight = [instance(f"vm{number}", 2 * GB) for number in range(8)]
    plan = run([host("a", *eight), *map(host, "bcd")], "plan", "balance")[1]
    assert sorted(move["to"] for move in plan["moves"]) == list("bbccdd")

    hosts = [host("a", *eight[:3]), host("b", *eight[3:5]), host("c", eight[5])]
    assert [move["to"] for move in run(hosts, "plan", "consolidate")[1]["moves"]] == list("aaa")
    assert run(hosts[:2], "plan", "balance") == (0, {"moves": [], "stuck": [], "drain": []})


@pytest.mark.parametrize(
    "rule",
    [
        {"instance_group": group("anti-affinity"), "scheduler_hints": {"group_scope": "rack"}},
        under("rack-diversity"),
    ],
)
def test_a_group_that_only_the_worker_knows_binds_a_move(rule, tmp_path):
    rules = tmp_path / "rules"
    rules.write_text(json.dumps(RULES))
    hosts = map(racked, "abcd", ["r1", "r2", "r2", "r3"])
    cloud = cloud_of(*hosts, rules=None, pool_options={"rules_file": rules})
    assert cloud.select(uuids=["x", "y"], **rule) == ["a", "b"]

    def plan():
        mover = mover_for(cloud.conf, Snapshot.of(cloud.cache, cloud.clock()))
        return drain(mover, mover.fleet.named("a"))

    assert plan().stuck[0].reason == "it is being built on a: wait for that to end"
    cloud.report(host("a", instance("x"), rack="r1"), host("b", instance("y"), rack="r2"))
    assert [move.target for move in plan().moves] == ["d"]


def test_an_instance_that_is_moving_is_told_from_one_that_is_being_built():
    cloud = cloud_of(host("a", instance("x")), host("b"), rules=None)

    def reason():
        mover = mover_for(cloud.conf, Snapshot.of(cloud.cache, cloud.clock()))
        return drain(mover, mover.fleet.named("a")).stuck[0].reason

    assert cloud.select(uuids=["x"], ignore_hosts=["a"]) == ["b"]
    assert reason() == "it is being moved from a to b: wait for that to end"
