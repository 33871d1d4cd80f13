"""Patching a whole fleet: `plan roll`, beside `plan drain` for one rack after another."""

import random
import time

from benchmarks import workload
from benchmarks.measure import Result
from scheduler_worker.cmd import garbage
from scheduler_worker.cmd.manage.inputs.fleets import read_export
from scheduler_worker.cmd.manage.snapshots import mover_for
from scheduler_worker.planning.moves import goals, rolling
from tests.support.builders import load_conf
from tests.support.plan_checker import World

RACKS, ZONES, FULL, GROUPED = 30, 3, 0.75, 0.2


def fleet(seed, racks=RACKS):
    """Hosts of three sizes, with that share of their RAM in use in all.

    The groups are anti-affine by rack. Each has three to five members, all in one zone.
    """
    rng, reports = random.Random(seed), []
    for index in range(racks * workload.HOSTS_PER_RACK):
        rack, gib = index // workload.HOSTS_PER_RACK, rng.choice([96, 128, 192])
        report = {
            "host": workload.host_name(index),
            "vcpus": gib * 2 // 3,
            "cpu_allocation_ratio": 1,
            "memory_mb": gib * 1024,
            "hypervisor_version": 9000000,
            "traits": [],
            "labels": {"rack": f"r{rack}", "availability_zone": f"zone-{rack % ZONES}"},
            "instances": [],
        }
        reports.append(report)
    _fill(rng, reports)
    for zone in range(ZONES):
        _form_groups(rng, [x for x in reports if x["labels"]["availability_zone"][-1] == str(zone)])
    return reports


def _fill(rng, reports):
    free = {each["host"]: [each["vcpus"], each["memory_mb"]] for each in reports}
    weights = [each["memory_mb"] for each in reports]
    to_place = FULL * sum(weights)
    while to_place > 0:
        (report,), (vcpus, ram, _) = rng.choices(reports, weights), rng.choice(workload.FLAVORS)
        left = free[report["host"]]
        if vcpus <= left[0] and ram <= left[1]:
            left[:], to_place = (left[0] - vcpus, left[1] - ram), to_place - ram
            request = {"vcpus": vcpus, "memory_mb": ram}
            report["instances"].append({"uuid": workload.some_uuid(rng), "request": request})


def _form_groups(rng, reports):
    by_rack = {}
    for report in reports:
        by_rack.setdefault(report["labels"]["rack"], []).extend(report["instances"])
    wanted = GROUPED * sum(map(len, by_rack.values()))
    for instances in by_rack.values():
        rng.shuffle(instances)
    while wanted > 0:
        group = {"id": workload.some_uuid(rng), "policy": "anti-affinity", "scope": "rack"}
        for rack in rng.sample(sorted(by_rack), rng.randint(3, 5)):
            by_rack[rack].pop()["request"]["group"] = group | {"max_server_per_host": 1}
            wanted -= 1


def _timed(reports, work):
    conf, snapshot = load_conf(), read_export([{"hosts": reports}])
    start = time.perf_counter()
    with garbage.collect_after(garbage.IN_A_COMMAND):  # scheduler-manage does this too.
        result = work(mover_for(conf, snapshot))
    return result, time.perf_counter() - start


def _roll(mover, by):
    plan = rolling.Roll(mover, {node.host for node in mover.fleet.nodes}, by).plan()
    if plan.stuck:
        raise RuntimeError(f"stuck: {plan.stuck}")
    return plan.rounds


def _drain_each_rack(mover):
    size, rounds = workload.HOSTS_PER_RACK, []
    nodes = sorted(mover.fleet.nodes, key=lambda node: node.host)
    for start in range(0, len(nodes), size):
        plan = goals.drain(mover, nodes[start : start + size])
        if plan.stuck:
            raise RuntimeError(f"stuck: {plan.stuck}")
        rounds.append(rolling.Round(plan.drain, plan.moves))
        mover.settle()
    return rounds


def _counts(rounds):
    """All the moves, and those to hosts whose round is yet to come."""
    finished, moves, early = set(), 0, 0
    for each in rounds:
        moves += len(each.moves)
        early += sum(move.target not in finished for move in each.moves)
        finished.update(each.hosts)
    return moves, early


def roll(broker, seed=1):
    reports = World(fleet(seed)).reports()
    instances = sum(len(each["instances"]) for each in reports)

    def described(rounds, seconds):
        moves, early = _counts(rounds)
        return f"{moves:,} moves of {instances:,}, {early:,} to unpatched hosts, in {seconds:.1f} s"

    by_rack = _timed(reports, lambda mover: _roll(mover, "rack"))
    by_host = _timed(reports, lambda mover: _roll(mover, None))
    by_drain = _timed(reports, _drain_each_rack)
    ours, theirs = _counts(by_rack[0])[0] / instances, _counts(by_drain[0])[0] / instances
    yield Result("Roll 600 hosts by rack, rounds", len(by_rack[0]), RACKS, "", "one for each rack")
    beside = f"`plan drain` rack after rack: {theirs:.2f}x, {described(*by_drain)}"
    yield Result("The same, moves per instance", ours, 1.2, "x", f"{described(*by_rack)}; {beside}")
    singly = _counts(by_host[0])[0] / instances
    yield Result("One host at a time, moves per instance", singly, 1.2, "x", described(*by_host))
