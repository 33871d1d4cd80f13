"""Placing and relieving by measured load: how well against Watcher, and at what cost."""

import functools
import math
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks import workload
from benchmarks.bus import processes, rig
from benchmarks.load_day import CORES, HOST_MB, HOT, MB_PER_VCPU, SAMPLE_SECONDS, Day, Outcome
from benchmarks.measure import Result, ratio
from benchmarks.over_the_bus import against_no_op
from benchmarks.plans import against_nova
from scheduler_worker.client import Publisher
from scheduler_worker.cmd.manage.snapshots import mover_for
from scheduler_worker.model.load import Load
from scheduler_worker.planning.moves.relieving import relieve
from scheduler_worker.planning.moves.restrictions import Restrictions
from scheduler_worker.state.snapshot import Snapshot
from tests.support.builders import Cloud, instance, running
from tests.support.waiting import wait_until

# No default was chosen on the seeds from this one on.
FIRST_SEED = 2000
# This is the number of seeds, by hosts and mean load. A day with few hot hosts varies widely.
CASES = {(20, 0.6): 400, (20, 0.65): 100, (20, 0.72): 40}
CASES |= {(200, 0.6): 40, (200, 0.65): 10, (200, 0.72): 4}
SEEDS_WITH_ARRIVALS = 10
AT_ONCE = {"hot_for": 0, "cool_down": 0}
# This is the budget in etc/systemd/scheduler-relieve.service.
TIMERS_BUDGET = 10
WITH_WEIGHER = {"weight_classes": ["all_weighers", "MeasuredLoadWeigher"]}
# With arrivals and departures, a server lives for eight hours on average.
LIFETIME_SAMPLES = 96


class Ours:
    """A scheduler that hears reports and load, and `plan relieve` on its snapshots."""

    def __init__(self, day, load, max_moves=math.inf, has_groups=False, **filter_options):
        self._day, self._has_groups = day, has_groups
        self._restrictions = Restrictions(max_moves)
        self._cloud = Cloud(
            config={"load": load, "host_cache": {"stale_after": 1e6}}, **filter_options
        )
        self._reported = [None] * day.hosts
        self._report()

    def __call__(self, sample):
        cloud, day = self._cloud, self._day
        self._report()
        cloud.wait(SAMPLE_SECONDS)
        cloud.scheduler.updates.take_loads(list(self._readings(sample)))
        if day.busy(sample).max() <= HOT * CORES:
            return []
        mover = mover_for(cloud.conf, Snapshot.of(cloud.cache, cloud.clock()), self._restrictions)
        servers = {server.uuid: server for server in day.servers}
        return [
            (servers[x.instance], int(x.target)) for x in relieve(mover, mover.fleet.nodes).moves
        ]

    def replace_some(self, sample):
        """Some servers are deleted, and as many new ones come in one burst."""
        day = self._day
        leaving = [server for server in day.servers if day.rng.random() < 1 / LIFETIME_SAMPLES]
        self._report()
        for server in leaving:
            day.put(server, -1)
        self._report()
        for server in [day.new_server() for _ in leaving]:
            sizes = {"vcpus": server.vcpus, "memory_mb": MB_PER_VCPU * server.vcpus}
            (host,) = self._cloud.select(uuids=[server.uuid], **sizes)
            day.put(server, int(host))

    def _readings(self, sample):
        for number, servers in enumerate(self._day.on):
            cpus = {server.uuid: float(server.cpus[sample]) for server in servers}
            yield (str(number), str(number)), Load(sum(cpus.values()), cpus, previous_cpu=0)

    def _report(self):
        for number, servers in enumerate(self._day.on):
            if servers != self._reported[number]:
                self._reported[number] = list(servers)
                entries = map(self._entry, servers)
                self._cloud.report(running(str(number), *entries, vcpus=CORES, memory_mb=HOST_MB))

    def _entry(self, server):
        keywords = {"root_gb": 10}
        if server.group and self._has_groups:
            keywords["group"] = dict(zip(("id", "policy"), server.group, strict=True))
        return instance(server.uuid, MB_PER_VCPU * server.vcpus, server.vcpus, **keywords)


def _watcher(day):
    from benchmarks.watcher_baseline import WatcherBalancer

    return WatcherBalancer(day)


def _nothing(day):
    return lambda sample: []


def _replay(balancer, hosts, mean_load, seed):
    day = Day(hosts, mean_load, seed)
    return day.replay(balancer(day))


def _replay_with_arrivals(filter_options, seed):
    day = Day(100, 0.65, seed)
    ours = Ours(day, {}, TIMERS_BUDGET, **filter_options)
    return day.replay(ours, ours.replace_some)


def _total(pool, replay, seeds):
    outcomes = pool.map(replay, range(FIRST_SEED, FIRST_SEED + seeds))
    overload, moves, refused = np.sum(list(outcomes), axis=0)
    return Outcome(overload, int(moves), int(refused))


def _data():
    return "Google's traces" if os.environ.get("LOAD_DATA") else "made-up traces"


def _in_words(outcome):
    return f"overload {outcome.overload:,.0f} with {outcome.moves:,} moves"


def against_watcher(broker):
    with ProcessPoolExecutor(mp_context=processes) as pool:
        for hosts, mean_load in CASES:
            yield from _compare(pool, hosts, mean_load)


def _compare(pool, hosts, mean_load):
    case, seeds = f"{hosts} hosts at {mean_load:.0%}", CASES[hosts, mean_load]

    def total(balancer):
        return _total(pool, functools.partial(_replay, balancer, hosts, mean_load), seeds)

    theirs, ours = total(_watcher), total(functools.partial(Ours, load=AT_ONCE))
    timer = total(functools.partial(Ours, load={}, max_moves=TIMERS_BUDGET))
    detail = (
        f"{seeds} seeds of {_data()}; ours {_in_words(ours)}, Watcher "
        f"{_in_words(theirs)}, our timer {_in_words(timer)}, nothing {_in_words(total(_nothing))}"
    )
    most = 0.5 if hosts == 200 else 1
    yield Result(f"Overload, {case}", ours.overload / theirs.overload, most, "x", detail)
    if mean_load < 0.7:
        yield Result(f"Moves, {case}", ours.moves / theirs.moves, 1.5, "x", "against Watcher's")
    grouped = total(functools.partial(Ours, load=AT_ONCE, has_groups=True))
    detail = f"Watcher {theirs.refused} of {theirs.moves}; ours then has {_in_words(grouped)}"
    yield Result(f"Moves that break a group, {case}", grouped.refused, 0, "", detail)


def load_weigher(broker):
    with ProcessPoolExecutor(mp_context=processes) as pool:
        without, weighed = (
            _total(pool, functools.partial(_replay_with_arrivals, options), SEEDS_WITH_ARRIVALS)
            for options in ({}, WITH_WEIGHER)
        )
    detail = f"{_data()}; with it {_in_words(weighed)}, without {_in_words(without)}"
    yield Result("Moves with MeasuredLoadWeigher", weighed.moves / without.moves, 0.5, "x", detail)


def _load_of(report, rng, share):
    """Gives the host this share of busy vCPUs, divided unevenly among its instances."""
    weights = {x["uuid"]: x["request"]["vcpus"] * rng.uniform(0.2, 1) for x in report["instances"]}
    scale = share * report["vcpus"] / sum(weights.values())
    cpus = {uuid: round(weight * scale, 2) for uuid, weight in weights.items()}
    return {"cpu": round(share * report["vcpus"], 2), "instances": cpus}


def _share(index, rng):
    return rng.uniform(0.81, 0.98) if index % 10 == 0 else rng.uniform(0.2, 0.7)


def relieve_a_tenth(broker):
    rng, reports = random.Random(12), [workload.inhabited(index) for index in range(10_000)]
    reports = [x | {"load": _load_of(x, rng, _share(n, rng))} for n, x in enumerate(reports)]
    plan, ours, nova = against_nova(reports, lambda mover: relieve(mover, mover.fleet.nodes))
    yield Result(
        "Of 1,000 hot hosts, left hot", len(plan.stuck), 0, "", f"{len(plan.moves):,} moves"
    )
    yield ratio("Relieve 10,000 hosts, against a decision of Nova's", ours, nova, 10)


def load_cost(broker):
    rng, rounds = random.Random(13), 3
    with rig(broker, 10_000, report=workload.working) as cloud, Publisher(cloud.url) as publisher:
        reports, spent = [workload.working(index) for index in range(cloud.hosts)], 0
        memory_before = cloud.process.memory_info().rss
        for _ in range(rounds):
            entries = [
                {"host": each["host"], "load": _load_of(each, rng, _share(index, rng))}
                for index, each in enumerate(reports)
            ]
            spent += _cost_of(cloud, publisher, entries)
        megabytes = (cloud.process.memory_info().rss - memory_before) / 1e6
        detail = f"{spent / rounds:.2f} s of CPU a minute, and {megabytes:.0f} MB of memory"
        yield Result("Load of 10,000 hosts, of a core", 100 * spent / rounds / 60, 5, "%", detail)
        cloud.worker.reload({"filter_scheduler": WITH_WEIGHER})
        with cloud.reports_arriving(seconds=40):
            ours, no_op = against_no_op(cloud.caller, lambda: workload.call(rng), rounds=30)
        yield ratio("One instance with MeasuredLoadWeigher", ours.median, no_op.median, 2.5)


def _cost_of(cloud, publisher, entries):
    def is_applied():
        time.sleep(0.2)
        (node,) = cloud.caller.operate("show_host", host=entries[-1]["host"])
        return (node["measured"] or {}).get("instances") == entries[-1]["load"]["instances"]

    before = cloud.cpu_seconds()
    publisher.publish_load(entries)
    wait_until(is_applied)
    return cloud.cpu_seconds() - before
