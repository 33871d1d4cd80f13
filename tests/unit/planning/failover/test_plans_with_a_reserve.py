"""`survive`, `simulate` and the plans, with `[failover] scope` set."""

import json
import random

import pytest

from scheduler_worker.planning.moves import restoring
from tests.support.builders import instance
from tests.support.failing_fleet import FailingFleet, Host
from tests.support.holds import GB
from tests.support.manage import manage
from tests.support.plans import host, moves, run_on_fleet
from tests.support.processes import write_config

BY_HOST = {"failover": {"scope": "host"}}


@pytest.fixture
def run(tmp_path):
    return lambda hosts, *words, **more: run_on_fleet(
        tmp_path, hosts, *words, **{"config": BY_HOST} | more
    )


def ones(name, count, gigabytes=8, **fields):
    """A host with so many instances of 1 GB."""
    instances = (instance(f"{name}{number}") for number in range(count))
    return host(name, *instances, memory_mb=gigabytes * GB, **fields)


def after(hosts, plan):
    """The reports once the plan's moves are made."""
    entries = {each["uuid"]: each for report in hosts for each in report["instances"]}
    places = {each["uuid"]: report["host"] for report in hosts for each in report["instances"]}
    places |= {move["instance"]: move["to"] for move in plan["moves"]}
    sizes = ("vcpus", "memory_mb", "cpu_allocation_ratio", "labels")
    return [
        host(
            report["host"],
            *(entries[uuid] for uuid, name in places.items() if name == report["host"]),
            **{name: report[name] for name in sizes if name in report},
        )
        for report in hosts
    ]


def filled(seed, scope):
    """The reports of a fleet in which CPUs and RAM are both scarce, filled until it refuses."""
    rng = random.Random(seed)
    hosts = [
        Host(f"h{n}", f"r{n % 3}", rng.choice([16, 24]), rng.choice([16, 24])) for n in range(9)
    ]
    fleet = FailingFleet(hosts, scope)
    for _ in range(120):
        vcpus, gigabytes = rng.choice([(1, 1), (3, 2), (2, 3), (2, 5), (5, 3), (7, 7)])
        fleet.boot(vcpus=vcpus, memory_mb=gigabytes * GB)
    return [each.report() for each in hosts]


def test_survive_names_the_unrebuildable_apart_from_those_that_lack_room(run):
    special = {"extra_specs": {"trait:CUSTOM_X": "required"}}
    instances = [
        instance("large", 6 * GB),
        instance("special", **special),
        instance("huge", 9 * GB),
        instance("bound", 3 * GB, group={"id": "g", "policy": "affinity"}),
        instance("encrypted", entry={"features": ["encrypted_volume"]}),
    ]
    hosts = [host("a", *instances, "bare", memory_mb=32 * GB, traits=["CUSTOM_X"]), ones("b", 6)]

    status, (row, _) = run(hosts, "survive", config={})

    assert (status, row["homeless"], row["no_room"]) == (1, 6, ["large"])
    assert row["unrebuildable"] == ["bound", "encrypted", "huge", "special"]


@pytest.mark.parametrize("scope", ["host", "rack"])
@pytest.mark.parametrize("seed", range(4))
def test_survive_drain_and_evacuate_find_the_room_that_was_kept(run, seed, scope):
    hosts, config = filled(seed, scope), {"failover": {"scope": scope}}

    status, rows = run(hosts, "survive", config=config)

    assert (status, len(rows)) == (0, 9 if scope == "host" else 3)
    for row in rows:
        lost = [x["host"] for x in hosts if row["domain"] in (x["host"], x["labels"]["rack"])]
        assert run(hosts, "plan", "drain", *lost, config=config)[0] == 0
        with_dead = [x | {"outage": "down"} if x["host"] in lost else x for x in hosts]
        assert run(with_dead, "plan", "evacuate", *lost, config=config)[0] == 0


def test_a_full_fleet_can_be_rolled(run):
    status, plan = run(filled(0, "host"), "plan", "roll")
    assert (status, len(plan["rounds"])) == (0, 9)


def test_repair_gathers_room_that_is_in_small_pieces(run):
    large = host("a", instance("large", 6 * GB), memory_mb=8 * GB)
    hosts = [large, ones("b", 4), ones("c", 4), ones("d", 5)]
    assert run(hosts, "survive")[0] == 1

    status, plan = run(hosts, "plan", "repair")

    assert (status, len(plan["moves"])) == (0, 2)
    assert plan["moves"][0]["reason"] == "makes room for host a to fail"
    assert run(after(hosts, plan), "survive")[0] == 0
    assert run(after(hosts, plan), "plan", "repair") == (0, plan | {"moves": []})
    assert run(hosts, "plan", "repair", config={}) == (0, plan | {"moves": []})


def test_repair_moves_others_off_the_few_hosts_that_an_instance_can_use(run):
    special = instance("special", 4 * GB, extra_specs={"trait:CUSTOM_X": "required"})
    only = {"traits": ["CUSTOM_X"]}
    hosts = [
        host("a", special, memory_mb=8 * GB, **only),
        ones("b", 6, **only),
        ones("c", 0),
        ones("d", 0),
    ]
    status, plan = run(hosts, "plan", "repair")
    assert (status, [move["from"] for move in plan["moves"]]) == (0, ["b", "b"])


def test_repair_says_by_how_much_the_reserve_stays_short(run):
    status, plan = run([ones("a", 7), ones("b", 6), ones("c", 6)], "plan", "repair")
    (stuck,) = plan["stuck"]
    assert (status, plan["moves"]) == (1, [])
    assert "no room for 3 of its instances, with 3 GiB of RAM" in stuck["reason"]
    assert stuck["reason"].endswith(
        "Moving instances cannot fix that: add hosts, or delete instances."
    )
    assert (
        run([ones("a", 7), ones("b", 6), ones("c", 6)], "plan", "repair", "--max-moves", 1)[1]
        == plan
    )


def test_repair_says_when_its_search_was_cut_short(run, monkeypatch):
    monkeypatch.setattr(restoring, "_EFFORT", 1)
    large = host("a", instance("large", 6 * GB), memory_mb=8 * GB)
    status, plan = run([large, ones("b", 4), ones("c", 4), ones("d", 5)], "plan", "repair")
    assert status == 1 and "The search was cut short" in plan["stuck"][0]["reason"]


def test_repair_does_not_call_the_reserve_whole_if_its_scope_is_misspelt(run):
    status, plan = run(
        [ones("a", 1), ones("b", 1)], "plan", "repair", config={"failover": {"scope": "rakc"}}
    )
    assert status == 1 and "no host has the metadata key 'rakc'" in plan["stuck"][0]["reason"]


def test_consolidate_keeps_the_reserve_on_the_hosts_that_stay_in_use(run):
    hosts = [ones(name, 2) for name in "abcdef"]

    def in_use(config):
        return [
            x
            for x in after(hosts, run(hosts, "plan", "consolidate", config=config)[1])
            if x["instances"]
        ]

    assert (len(in_use({})), len(in_use(BY_HOST))) == (2, 3)
    assert run(in_use(BY_HOST), "survive")[0] == 0


def test_balance_leaves_the_only_room_for_a_large_instance_whole(run):
    large = host("a", instance("large", 8 * GB), memory_mb=8 * GB)
    hosts = [large, ones("b", 0), ones("c", 7), ones("d", 1)]
    assert run(after(hosts, run(hosts, "plan", "balance", config={})[1]), "survive")[0] == 1

    status, plan = run(hosts, "plan", "balance")

    assert (status, [to for _, to, _ in moves(plan)]) == (0, ["d"] * 3)


def test_balance_says_that_the_reserve_has_held_it_back(run):
    status, text = run([ones("a", 8), ones("b", 8), ones("c", 0)], "plan", "balance", form="table")
    assert status == 0 and "Some moves were left out, as they would take room" in text


def test_balance_moves_the_reserve_along_where_it_can(run):
    hosts = [ones("a", 0), *(ones(name, 6) for name in "bcd")]
    loads = [len(x["instances"]) for x in after(hosts, run(hosts, "plan", "balance")[1])]
    assert sorted(loads) == [4, 4, 5, 5]


def test_plan_room_does_not_count_on_the_reserve(run):
    hosts, request = [ones(name, 5) for name in "abc"], ("--vcpus", 1, "--ram", 2 * GB)
    assert run(hosts, "plan", "room", *request, config={})[0] == 0
    status, plan = run(hosts, "plan", "room", *request)
    assert status == 1 and "failover removed" in plan["stuck"][0]["reason"]


def test_simulate_honours_it(tmp_path):
    (tmp_path / "fleet").write_text(json.dumps([ones(name, 0) for name in "abc"]))
    (tmp_path / "requests").write_text(json.dumps([{"vcpus": 1, "memory_mb": GB}] * 30))
    config = "--config-file", write_config(tmp_path / "conf", BY_HOST)
    result = manage(*config, "simulate", tmp_path / "fleet", tmp_path / "requests", "-f", "json")
    (row,) = json.loads(result.out)
    assert (row["placed"], row["refused"]) == (16, 14)
    assert (row["reserved_ram_mb"], row["short_instances"], row["unprotected_instances"]) == (
        8 * GB,
        0,
        0,
    )
