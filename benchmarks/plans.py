"""Plans, on hosts that say what they run."""

import json
import random
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import workload
from benchmarks.bus import rig
from benchmarks.measure import Result, ratio
from scheduler_worker.cmd import garbage
from scheduler_worker.cmd.manage.inputs.fleets import read_export
from scheduler_worker.cmd.manage.snapshots import mover_for
from scheduler_worker.planning.failover import survival
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.planning.moves import goals, levelling
from scheduler_worker.service.configuration import failover_judge
from scheduler_worker.state.topology.domains import Domains
from tests.support.builders import load_conf
from tests.support.old_release import SECOND_RELEASE, OldRelease
from tests.support.processes import program


def _fleet(hosts, **how):
    return [workload.inhabited(index, **how) for index in range(hosts)]


def against_nova(reports, work):
    """The work's result and seconds, from a snapshot on, and those of one decision of Nova's."""
    from benchmarks.nova_baseline import NovaBaseline

    rng, conf, snapshot = random.Random(11), load_conf(), read_export([{"hosts": reports}])
    nova = NovaBaseline(reports)
    theirs = [nova.time(workload.call(rng)) for _ in range(3)]
    start = time.perf_counter()
    with garbage.collect_after(garbage.IN_A_COMMAND):  # scheduler-manage does this too.
        result = work(mover_for(conf, snapshot))
    ours = time.perf_counter() - start
    theirs += [nova.time(workload.call(rng)) for _ in range(3)]
    return result, ours, statistics.median(theirs)


def drain(broker):
    reports, rack = _fleet(10_000), slice(workload.HOSTS_PER_RACK)
    plan, ours, nova = against_nova(reports, lambda m: goals.drain(m, m.fleet.nodes[rack]))
    entries = [entry for each in reports[rack] for entry in each["instances"]]
    # An affinity group cannot leave its rack one member at a time.
    bound = {
        e["uuid"] for e in entries if e["request"].get("group", {}).get("policy") == "affinity"
    }
    if not {each.instance for each in plan.stuck} <= bound:
        raise RuntimeError(f"stuck: {plan.stuck}")
    able = len(entries) - len(plan.stuck)
    detail = f"{len(plan.moves)} for {able}; {len(plan.stuck)} of affinity groups are stuck"
    yield Result("Drain a rack of 10,000 hosts, moves", len(plan.moves) / able, 1.05, "x", detail)
    yield ratio("The same, against a decision of Nova's", ours, nova, 3)


def survive(broker):
    def hosts_and_racks(mover):
        judge, cache = failover_judge(load_conf(), mover.engine), mover.draft.cache
        divisions = {"host": Domains.hosts(mover.fleet), "rack": Domains.racks(mover.fleet)}
        return [
            row
            for scope, domains in divisions.items()
            for row in survival.survive(mover, domains, Reserve(scope, judge, cache))
        ]

    _, ours, nova = against_nova(_fleet(1000), hosts_and_racks)
    yield ratio("Survive each host and rack of 1,000, against Nova", ours, nova, 100)


def consolidate(broker):
    reports = _fleet(200, full=0.4)
    mover = mover_for(load_conf(), read_export([{"hosts": reports}]))
    start = time.perf_counter()
    moves = len(levelling.consolidate(mover).moves)
    seconds, in_use = (
        time.perf_counter() - start,
        np.count_nonzero(mover.fleet.figures.num_instances),
    )
    fewest = 1 + max(
        np.searchsorted(
            np.cumsum(sorted((each[name] * times for each in reports), reverse=True)),
            sum(each[f"{name}_used"] for each in reports),
        )
        for name, times in (("vcpus", 4), ("memory_mb", 1), ("local_gb", 1))
    )
    detail = f"{in_use} against {fewest}, by {moves:,} moves found in {seconds:.1f} s"
    yield Result("Consolidate 200 hosts, against the fewest", in_use / fewest, 1.05, "x", detail)


class Outcome(NamedTuple):
    """What a plan took to make, and what it leads to."""

    cpu_seconds: float
    moves: int
    hosts_in_use: int
    # This is the standard deviation of the hosts' loads.
    spread: float


def plans_of_last_release(broker, hosts=4000):
    """Whole commands, on a fleet file whose hosts are from 30% to 90% full."""
    rng = random.Random(12)
    reports = [workload.inhabited(index, full=rng.uniform(0.3, 0.9)) for index in range(hosts)]
    with tempfile.TemporaryDirectory() as folder:
        releases = None, OldRelease(SECOND_RELEASE, Path(folder))
        (fleet := Path(folder, "fleet.json")).write_text(json.dumps({"hosts": reports}))
        balanced, packed = (
            [_outcome(release, goal, fleet, reports) for release in releases]
            for goal in ("balance", "consolidate")
        )

    def compared(work, outcomes, field, target):
        ours, theirs = (getattr(each, field) for each in outcomes)
        return Result(work, ours / theirs, target, "x", f"{ours:,.5g} against {theirs:,.5g}")

    work = f"{hosts:,} hosts, CPU seconds against the last release"
    yield compared(f"Balance {work}", balanced, "cpu_seconds", 0.5)
    # Both releases stop by the same rule, so their spreads differ only by chance, and by under 1%.
    yield compared("The same, spread of the loads", balanced, "spread", 1.01)
    yield compared("The same, moves", balanced, "moves", 1.03)
    yield compared(f"Consolidate {work}", packed, "cpu_seconds", 0.33)
    yield compared("The same, hosts left in use", packed, "hosts_in_use", 1)
    # A plan that empties more hosts has to move their instances too.
    yield compared("The same, moves", packed, "moves", 1.03)


def _outcome(release, goal, fleet, reports):
    command = *program("scheduler-manage", release), "plan", goal, "--fleet", fleet, "-f", "json"
    before = _cpu_of_children()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=900).stdout
    seconds, moves = _cpu_of_children() - before, json.loads(printed)["moves"]
    running = _carry_out(moves, reports)
    loads = [_load(report, running[report["host"]].values()) for report in reports]
    if max(loads) > 1:
        raise RuntimeError(f"`plan {goal}` overfills a host")
    return Outcome(seconds, len(moves), sum(map(bool, running.values())), statistics.pstdev(loads))


def _cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _carry_out(moves, reports):
    """Each host's requests by their instances, after the moves. This uses none of the planner."""
    running = {x["host"]: {e["uuid"]: e["request"] for e in x["instances"]} for x in reports}
    for move in moves:
        running[move["to"]][move["instance"]] = running[move["from"]].pop(move["instance"])
    return running


def _load(report, requests):
    """The allocated share of the host's shared CPUs, dedicated CPUs or RAM, whichever is most."""
    vcpus, memory_mb = (sum(each[size] for each in requests) for size in ("vcpus", "memory_mb"))
    dedicated = report["inventories"]["PCPU"]
    return max(
        vcpus / (report["vcpus"] * report["cpu_allocation_ratio"]),
        dedicated["used"] / dedicated["total"],
        memory_mb / report["memory_mb"],
    )


def crowded_report(index, minute):
    report = workload.inhabited(index, minute, instances=30)
    for entry in report["instances"]:
        entry["name"] = f"server-{entry['uuid'][:8]}"  # The bridge and the agent send names.
    return report


def inventory(broker):
    with rig(broker, 10_000, report=crowded_report) as cloud:
        for _ in range(2):
            cloud.change_every_host()
        cloud.caller.select(workload.call(random.Random(10)))
        megabytes = cloud.process.memory_info().rss / 1e6
    detail = "resident, once every host has changed twice"
    yield Result("Memory, 10,000 hosts of 30 instances", megabytes, 250, " MB", detail)
