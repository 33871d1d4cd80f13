"""Whole calls in a cloud at work: 10,000 hosts of 30 instances, all changing every minute."""

import concurrent.futures
import contextlib
import random
import time

from benchmarks import workload
from benchmarks.bus import rig
from benchmarks.measure import Result, in_turns, ratio, timed
from benchmarks.over_the_bus import against_no_op, first_call
from scheduler_worker.client import Client, Group
from tests.support.builders import group
from tests.support.databases import MariaDB, PostgreSQL

HOSTS, CALLERS = 10_000, 8


def group_for(rng):
    """A fifth of the requests are for a member of a group that spreads over racks."""
    return f"group-{rng.randrange(2000)}" if rng.random() < 0.2 else None


def call(rng):
    if not (name := group_for(rng)):
        return workload.call(rng)
    hints = {"group_scope": ["rack"]}
    return workload.call(rng, instance_group=group("anti-affinity", name), scheduler_hints=hints)


def keywords(rng):
    sizes = dict(zip(("vcpus", "memory_mb", "root_gb"), rng.choice(workload.FLAVORS), strict=True))
    name = group_for(rng)
    return sizes | {"group": name and Group(name, "anti-affinity", scope="rack")}


def time_select_many(client, rng):
    requests, results = [keywords(rng) for _ in range(100)], []
    seconds = timed(lambda: results.extend(client.select_many(requests)))
    assert all("selections" in each for each in results)
    client.status()  # The worker logs after it replies, which the next call must not pay for.
    time.sleep(0.1)
    return seconds


def on_sqlite(broker):
    rng = random.Random(1)
    with rig(broker, HOSTS, report=workload.working) as cloud:
        yield from _calls(cloud, "SQLite", 1.75, rng)
        with cloud.reports_arriving(seconds=60, per_cast=1):
            ours, no_op = against_no_op(cloud.caller, lambda: call(rng), rounds=20)
        yield ratio("One instance, with reports one to a cast", ours.median, no_op.median, 1.75)
        cloud.worker.reload({"filter_scheduler": {"weight_classes": "FragmentationWeigher"}})
        with cloud.reports_arriving(seconds=40):
            ours, no_op = against_no_op(cloud.caller, lambda: call(rng), rounds=30)
        yield ratio("One instance with FragmentationWeigher", ours.median, no_op.median, 2.5)


def on_postgresql(broker):
    return _on_server(broker, PostgreSQL, then=_three_workers)


def on_mariadb(broker):
    return _on_server(broker, MariaDB)


def _on_server(broker, kind, then=lambda *given: ()):
    rng = random.Random(1)
    with kind() as server:
        config = {"ledger": {"connection": server.create_database(), "claim_ttl": 3600}}
        with rig(broker, HOSTS, config, workload.working) as cloud:
            yield from _calls(cloud, kind.__name__, 2.25, rng)
            yield from then(cloud, rng)


def _calls(cloud, ledger, target, rng):
    caller = cloud.caller
    yield first_call(cloud, lambda: workload.call(rng), f"10,000 hosts on {ledger}")
    with cloud.reports_arriving(seconds=150), Client(cloud.url) as client:
        ours, no_op = against_no_op(caller, lambda: call(rng), rounds=40)
        yield ratio(f"One instance on {ledger}, median", ours.median, no_op.median, target)
        yield ratio(f"One instance on {ledger}, p99", ours.p99, no_op.p99, 2 * target)
        ours, no_op = in_turns(
            15,
            (lambda: time_select_many(client, rng), 1),
            (lambda: caller.time_no_op(call(rng)), 25),
        )
        yield ratio(f"select_many of 100 on {ledger}", ours.median, no_op.median, 15)
        yield _share(f"Eight callers on {ledger}, of a no-op", rng, 60, caller.select, caller.no_op)


def _three_workers(cloud, rng):
    """Against the first alone, called by its name, while the others go on hearing reports."""
    with contextlib.ExitStack() as stack:
        cloud.add_workers(2, stack)
        with cloud.reports_arriving(seconds=120):
            work = "Three workers on one ledger, of one"
            yield _share(work, rng, None, cloud.caller.select, cloud.caller.select_at_first)


def _share(work, rng, target, ours, base, calls=200):
    with concurrent.futures.ThreadPoolExecutor(CALLERS) as pool:

        def burst(send):
            requests = [call(rng) for _ in range(calls)]
            return timed(lambda: list(pool.map(send, requests)))

        one, other = in_turns(8, (lambda: burst(ours), 1), (lambda: burst(base), 1))
    detail = f"{calls / one.median:.0f} calls a second against {calls / other.median:.0f}"
    return Result(work, 100 * other.median / one.median, target, "%", detail, True)
