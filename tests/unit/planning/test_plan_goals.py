"""What every plan goal keeps to: host states, facts, soft rules, an end, and zones."""

import functools
import itertools

import pytest

from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.client import Group
from scheduler_worker.client.request import to_arguments
from scheduler_worker.cmd.manage.inputs.fleets import read_export
from scheduler_worker.cmd.manage.snapshots import mover_for
from scheduler_worker.engine.filters.server_groups import by_aggregate
from scheduler_worker.planning.moves.groups import Groups
from tests.support.builders import instance, load_conf
from tests.support.manage import manage
from tests.support.plans import host, manage_fleet, moves, run_on_fleet

GB = 1024
APART = {"id": "db", "policy": "anti-affinity"}
TOGETHER = {"id": "app", "policy": "affinity"}
SPREAD = {"id": "etcd", "policy": "soft-anti-affinity"}
FIXED = {"movable": False}
LARGE = "--vcpus", 1, "--ram", 12 * GB


@pytest.fixture
def run(tmp_path):
    return functools.partial(run_on_fleet, tmp_path)


def targets(plan):
    return {move["instance"]: move["to"] for move in plan["moves"]}


def reasons(plan):
    return " ".join(each["reason"] for each in plan["stuck"])


# Hosts that are down or stale


@pytest.mark.parametrize(
    "state", [{"outage": "down"}, {"enabled": False, "disabled_reason": "nova-compute is down"}]
)
def test_a_drain_of_a_host_that_is_down_says_to_evacuate(run, state):
    status, plan = run([host("a", instance("web"), **state), host("b")], "plan", "drain", "a")
    assert (status, plan["moves"], plan["stuck"][0]["instance"]) == (1, [], "web")
    assert "a is down: evacuate" in reasons(plan)
    assert "`scheduler-manage plan evacuate a`" in reasons(plan)

    assert run([host("a", **state), host("b")], "plan", "drain", "a")[0] == 0


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"state": "paused"}, "`openstack server set --state error web`"),
        ({"features": ["vtpm"]}, "Nova does not evacuate a server with a vTPM"),
    ],
)
def test_a_drain_advises_no_evacuation_that_nova_would_refuse(run, fields, advice):
    fleet = [host("a", instance("web") | fields, outage="down"), host("b")]
    status, plan = run(fleet, "plan", "drain", "a")
    assert status == 1 and advice in reasons(plan) and "server evacuate" not in reasons(plan)


@pytest.mark.parametrize("command", ["plan drain a", "plan repair", "survive", "group list"])
def test_behind_nova_the_last_count_of_a_dead_host_that_was_evacuated_is_no_obstacle(run, command):
    dead = host("a", outage="down", stats={"num_instances": 3})
    assert run([dead, host("b")], *command.split())[0] == 1
    assert run([dead | {"placement_aggregates": []}, host("b")], *command.split())[0] == 0


@pytest.mark.parametrize("instances", [[], [instance("web")]])
def test_a_drain_of_a_stale_host_says_that_it_lacks_news(run, instances):
    status, plan = run([host("a", *instances, outage="stale"), host("b")], "plan", "drain", "a")
    assert (status, plan["moves"]) == (1, [])
    assert "no recent news of a" in reasons(plan)


def test_a_repair_moves_the_member_whose_host_answers(run):
    group = APART | {"scope": "rack"}
    hosts = [
        host("a", instance("small", group=group), rack="r", outage="down"),
        host("b", instance("large", 8 * GB, group=group), rack="r"),
        host("c"),
    ]
    status, plan = run(hosts, "plan", "repair")
    assert (status, targets(plan)) == (0, {"large": "c"})


def test_a_member_on_a_host_that_is_down_makes_way_for_nobody(run):
    group = APART | {"scope": "rack"}
    hosts = [
        host("a", instance("large", 8 * GB, group=group)),
        host("b", rack="r"),
        host("c", instance("small", group=group), rack="r", outage="down"),
        host("d", instance("fixed", 12 * GB, entry=FIXED)),
    ]
    status, plan = run(hosts, "plan", "drain", "a")
    assert (status, plan["moves"]) == (1, [])


# Facts that are lacking

COMMANDS = [
    ["plan", "drain", "a"],
    ["plan", "room", *LARGE],
    ["plan", "repair"],
    ["plan", "consolidate"],
    ["plan", "balance"],
    ["survive"],
    ["group", "list"],
    ["group", "show", "db"],
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: " ".join(words[:2]))
@pytest.mark.parametrize(
    ("fields", "lack"),
    [
        ({"instances": None}, "in use, but lists no instances"),
        ({"outage": "stale"}, "no recent news of a"),
    ],
)
def test_a_command_that_cannot_know_what_runs_says_so(tmp_path, command, fields, lack):
    hosts = [
        host("a") | {"memory_mb_used": 15 * GB} | fields,
        host("b", instance("db1", 6 * GB, entry=FIXED, group=APART)),
        host("c", instance("other", 6 * GB, entry=FIXED)),
    ]
    status, out, err = manage_fleet(tmp_path, hosts, *command)
    assert status == 1 and lack in out + err


@pytest.mark.parametrize("command", COMMANDS[:6], ids=lambda words: " ".join(words[:2]))
def test_a_command_that_needs_sizes_says_that_they_are_lacking(tmp_path, command):
    hosts = [host("a", "vm", memory_mb_used=8 * GB), host("b", memory_mb=8 * GB)]
    status, out, err = manage_fleet(tmp_path, hosts, *command)
    assert status == 1 and "size" in out + err


@pytest.mark.parametrize("command", [["survive"], ["plan", "drain", "h0"], ["plan", "balance"]])
def test_a_table_of_full_hosts_is_not_taken_for_empty(tmp_path, command):
    rows = [f"h{number},64,60,524288,500000" for number in range(7)]
    table = tmp_path / "hosts.csv"
    table.write_text("\n".join(["host,vcpus,vcpus_used,memory_mb,memory_mb_used", *rows]))
    status, out, err = manage(*command, "--fleet", table)
    assert status == 1 and "h0 has 60 vCPUs and 488.3 GiB of RAM in use" in out + err
    assert ("Of 7 hosts in all" in out + err) == ("drain" not in command)


def test_a_request_that_fits_needs_no_list_of_instances(run):
    hosts = [host("a") | {"instances": None, "vcpus_used": 1}]
    assert run(hosts, "plan", "room", *LARGE)[0] == 0


@pytest.mark.parametrize(
    ("goal", "hosts"),
    [
        ("balance", [host("a", *(instance(x, 4 * GB) for x in "wxyz")), host("b")]),
        ("consolidate", [host(name, instance(f"{name}1")) for name in "abc"]),
    ],
)
def test_a_plan_that_is_cut_short_has_not_reached_its_goal(run, goal, hosts):
    status, plan = run(hosts, "plan", goal, "--max-moves", 1)
    assert (status, len(plan["moves"])) == (1, 1) and "--max-moves" in reasons(plan)
    status, plan = run(hosts, "plan", goal, "--max-moves", 2)
    assert (status, len(plan["moves"])) == (0, 2)


def test_a_host_is_to_be_disabled_only_if_all_its_nodes_are_drained(run):
    hosts = [host("a", hypervisor_hostname=name) for name in ("one", "two")]
    plan = run(hosts, "plan", "drain", "one")[1]
    assert (plan["drain"], plan["drain_nodes"]) == ([], ["one"])
    assert run(hosts, "plan", "drain", "one", "two")[1]["drain"] == ["a"]


# Soft rules and weighers


def member(name, memory_mb=2 * GB, group=SPREAD):
    return instance(name, memory_mb, group=group)


@pytest.mark.parametrize("driver", ["filter_scheduler", "solver_scheduler"])
def test_balance_keeps_a_soft_anti_affine_trio_apart(run, driver):
    hosts = [
        host("a", member("etcd1"), *(instance(f"web{n}", 2 * GB) for n in range(3))),
        host("b", member("etcd2")),
        host("c", member("etcd3")),
    ]
    status, plan = run(hosts, "plan", "balance", config={"scheduler": {"driver": driver}})
    assert (status, sorted(targets(plan).values())) == (0, ["b", "c"])
    assert "etcd1" not in targets(plan)


def test_consolidate_keeps_soft_members_apart_on_as_few_hosts(run):
    hosts = [
        host("a", member("etcd1")),
        host("b", member("etcd2"), instance("b1", 10 * GB, entry=FIXED)),
        host("c", instance("c1", 8 * GB, entry=FIXED)),
    ]
    assert targets(run(hosts, "plan", "consolidate")[1]) == {"etcd1": "c"}
    # The goal comes first.
    assert targets(run(hosts[:2], "plan", "consolidate")[1]) == {"etcd1": "b"}


def test_a_drain_leaves_a_soft_member_the_one_host_that_suits_it(run):
    # This one has fewer hosts to choose from, so it has the first pick.
    web = instance("web", 4 * GB, extra_specs={"trait:CUSTOM_SSD": "required"})
    hosts = [
        host("a", member("etcd1", 4 * GB), web),
        host("b", member("etcd2", 10 * GB), traits=["CUSTOM_SSD"]),
        host("c", instance("c1", 9 * GB), traits=["CUSTOM_SSD"]),
        host("d", member("etcd3", 10 * GB)),
    ]
    assert targets(run(hosts, "plan", "drain", "a")[1]) == {"etcd1": "c", "web": "b"}


def test_a_drain_takes_a_soft_affine_pair_where_both_fit(run):
    pair = {"id": "pair", "policy": "soft-affinity"}
    hosts = [
        host("a", member("one", group=pair), member("two", group=pair)),
        host("b", vcpus=1, cpu_allocation_ratio=1, memory_mb=64 * GB, local_gb=9000),
        host("c", instance("c1", 8 * GB)),
    ]
    config = {"filter_scheduler": {"ram_weight_multiplier": 10}}
    assert targets(run(hosts, "plan", "drain", "a", config=config)[1]) == {"one": "c", "two": "c"}


def test_room_is_made_by_a_bystander_that_has_no_soft_rule(run):
    hosts = [
        host("a", member("etcd1", 3 * GB), instance("web", 4 * GB)),
        host("b", member("etcd2", GB), instance("b1", 10 * GB, entry=FIXED)),
    ]
    assert targets(run(hosts, "plan", "room", *LARGE)[1]) == {"web": "b"}


@pytest.mark.parametrize("goal", ["balance", "consolidate"])
def test_the_weighers_choose_among_targets_that_serve_the_goal_alike(run, goal):
    ours = [instance(name, 4 * GB) for name in ("xyz" if goal == "balance" else "x")]
    hosts = [
        host("a", *ours),
        host("b", instance("b1", 4 * GB, entry=FIXED), stats={"failed_builds": 3}),
        host("c", instance("c1", 4 * GB, entry=FIXED)),
    ]
    assert [move["to"] for move in run(hosts, "plan", goal)[1]["moves"]] == ["c"]


# Every goal ends


def test_a_group_that_no_host_can_hold_gets_no_moves(run):
    app = functools.partial(instance, memory_mb=6 * GB, group=TOGETHER)
    hosts = [host("a", app("app1"), app("app2")), host("b", app("app3"))]
    for limit in ["--max-moves", 6], []:
        status, plan = run(hosts, "plan", "repair", *limit)
        assert (status, plan["moves"], len(plan["stuck"])) == (1, [], 1)
        assert "--max-moves" not in reasons(plan)


def test_a_group_is_gathered_by_moving_a_stranger_out_rather_than_a_member(run):
    app = functools.partial(instance, memory_mb=4 * GB, group=TOGETHER)
    hosts = [
        host("a", app("app1"), app("app2"), instance("stranger", 6 * GB)),
        host("b", app("app3"), instance("b1", 6 * GB, entry=FIXED)),
    ]
    status, plan = run(hosts, "plan", "repair", "--max-moves", 20)
    assert (status, moves(plan)) == (0, [("stranger", "b", 1), ("app3", "a", 2)])


@pytest.mark.parametrize("goal", ["balance", "consolidate"])
def test_an_instance_that_the_scheduler_refuses_outright_does_not_stop_a_plan(run, goal):
    odd = instance("odd", 2 * GB, group={"id": "g", "policy": "odd"})
    hosts = [host("a", odd), host("b", instance("x", 6 * GB), instance("y", 6 * GB))]
    status, plan = run(hosts, "plan", goal)
    assert status == 0 and plan["moves"] and "odd" not in targets(plan)


# Whether a group is broken


@pytest.mark.parametrize("policy", ["anti-affinity", "affinity"])
def test_members_on_a_host_in_no_rack_break_a_rule_by_racks(run, policy):
    group = {"id": "db", "policy": policy, "scope": "rack"}
    names = ["db1", "db2"] if "anti" in policy else ["db1"]
    hosts = [host("a", *(member(x, group=group) for x in names), labels={}), host("b"), host("c")]
    assert [row["id"] for row in run(hosts, "group", "list", "--broken")[1]] == ["db"]

    status, plan = run(hosts, "plan", "repair")
    assert (status, sorted(targets(plan).values())) == (0, ["b", "c"][: len(names)])
    status, plan = run(hosts[:1], "plan", "repair")
    assert (status, [each["instance"] for each in plan["stuck"]]) == (1, names)


@pytest.mark.parametrize(
    ("policy", "limit", "enforcer"),
    [
        ("affinity", 1, "ServerGroupAffinityFilter"),
        ("anti-affinity", 1, "ServerGroupAntiAffinityFilter"),
        ("anti-affinity", 2, "ServerGroupAntiAffinityFilter"),
        ("aggregate-affinity", 1, "ServerGroupAggregateAffinityFilter"),
        ("aggregate-anti-affinity", 2, "ServerGroupAggregateAntiAffinityFilter"),
        ("legacy", 1, "GroupAffinityFilter"),
        ("legacy", 1, "GroupAntiAffinityFilter"),
    ],
)
def test_a_group_is_kept_just_if_the_filter_would_have_placed_it_so(policy, limit, enforcer):
    conf = load_conf({"filter_scheduler": {"enabled_filters": enforcer}})
    group = {"id": "g", "policy": policy, "max_server_per_host": limit}
    group |= {"scope": "rack"} if policy in ("affinity", "anti-affinity") else {}
    racks = {"none": [], "a": ["a"], "b": ["b"], "ab": ["a", "b"], "ac": ["a", "c"]}
    aggregates = [
        {"id": x, "name": x, "hosts": [h for h in racks if x in racks[h]], "metadata": {"rack": x}}
        for x in "abc"
    ]
    request = RequestReader().read(
        **to_arguments({"vcpus": 1, "memory_mb": 1, "group": Group(**group)})
    )

    def fleet_with(homes):
        def report(name):
            members = (instance(f"vm{n}", group=group) for n, x in enumerate(homes) if x == name)
            return host(name, *members, labels={})

        return mover_for(
            conf, read_export([{"hosts": [*map(report, racks)], "aggregates": aggregates}])
        )

    @functools.cache
    def can_place_in_turn(homes):
        if not homes:
            return True
        mover = fleet_with(homes[:-1])
        candidates = mover.engine.candidates(mover.draft, request)
        (node,) = mover.fleet.named(homes[-1])
        return bool(candidates[node.row]) and can_place_in_turn(homes[:-1])

    for count in 1, 2, 3:
        for homes in itertools.combinations_with_replacement(racks, count):
            (standing,) = Groups(fleet_with(homes), by_aggregate(conf))
            is_possible = any(map(can_place_in_turn, itertools.permutations(homes)))
            assert standing.is_broken != is_possible, homes


# Zones

ZONED_GOALS = {
    "drain": (["a"], [instance("vm")], []),
    "room": ([*LARGE, "--availability-zone", "east"], [instance("vm", 8 * GB)], []),
    "repair": ([], [member("vm", GB, APART), member("db2", group=APART)], []),
    "consolidate": ([], [instance("vm")], [instance("b1", entry=FIXED)]),
    "balance": ([], [instance("vm", 4 * GB), instance("a1", 4 * GB, entry=FIXED)], []),
}


@pytest.mark.parametrize("goal", ZONED_GOALS)
def test_no_instance_leaves_its_zone_without_the_flag(run, goal):
    arguments, in_east, in_west = ZONED_GOALS[goal]
    hosts = [host("a", *in_east, zone="east"), host("b", *in_west, zone="west")]
    status, plan = run(hosts, "plan", goal, *arguments)
    assert (status, plan["moves"]) == (int(goal not in ("consolidate", "balance")), [])
    assert all("--cross-zones" in each["reason"] for each in plan["stuck"])

    status, plan = run(hosts, "plan", goal, *arguments, "--cross-zones")
    assert (status, targets(plan), plan["moves"][0]["new_zone"]) == (0, {"vm": "b"}, "west")
    said = run(hosts, "plan", goal, *arguments, "--cross-zones", form="table")[1]
    assert "1 of 1 move changes zone." in said


def test_the_flag_is_not_named_where_it_would_not_help(run):
    bound = instance("bound", availability_zone="east")
    hosts = [host("a", bound, instance("large", 12 * GB), zone="east"), host("b", memory_mb=8 * GB)]
    status, plan = run(hosts, "plan", "drain", "a")
    assert (status, plan["moves"], len(plan["stuck"])) == (1, [], 2)
    assert "--cross-zones" not in reasons(plan)


def test_the_flag_is_named_even_if_the_plans_own_moves_use_up_the_room(run):
    bound = instance("bound", 4 * GB, availability_zone="east")
    hosts = [
        host("a", instance("free", 4 * GB, vcpus=2), bound, zone="east"),
        host("b", instance("b1", 12 * GB, entry=FIXED), zone="east"),
        host("c", zone="west"),
    ]
    status, plan = run(hosts, "plan", "drain", "a")
    assert (status, len(plan["moves"])) == (1, 1) and "--cross-zones" in reasons(plan)
    assert run(hosts, "plan", "drain", "a", "--cross-zones")[0] == 0


def test_with_the_flag_a_drain_crosses_only_where_it_must(run):
    hosts = [
        host("a", instance("small"), instance("large", 12 * GB), zone="east"),
        host("b", instance("b1", 10 * GB, entry=FIXED), zone="east"),
        host("c", memory_mb=64 * GB, zone="west"),
    ]
    plan = run(hosts, "plan", "drain", "a", "--cross-zones")[1]
    assert targets(plan) == {"small": "b", "large": "c"}


def test_only_a_repair_returns_an_instance_to_the_zone_that_it_asked_for(run):
    hosts = [
        host("a", instance("vm", availability_zone="west"), zone="east"),
        host("b", zone="west"),
    ]
    status, plan = run(hosts, "plan", "drain", "a")
    assert (status, plan["moves"]) == (1, []) and "--cross-zones" in reasons(plan)
    status, said = run(hosts, "plan", "repair", form="table")
    assert status == 0 and "b (zone west)" in said and "1 of 1 move changes zone." in said


def test_survive_crosses_zones_as_nova_would(run):
    hosts = [host("a", instance("vm"), zone="east"), host("b", zone="west")]
    assert run(hosts, "survive")[0] == 0
