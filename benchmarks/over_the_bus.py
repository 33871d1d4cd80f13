"""Whole calls to a worker process over RabbitMQ, against a server that does nothing."""

import concurrent.futures
import random
import time

from benchmarks import workload
from benchmarks.bus import rig
from benchmarks.measure import Result, in_turns, ratio
from scheduler_worker.conf.filter_scheduler import DEFAULT_FILTERS

WITH_NUMA = {"filter_scheduler": {"enabled_filters": [*DEFAULT_FILTERS, "NUMATopologyFilter"]}}


def _against_no_op(caller, make_call, rounds=60):
    caller.size_no_op_reply(caller.select(make_call()))
    return in_turns(
        rounds,
        (lambda: caller.time_select(make_call()), 25),
        (lambda: caller.time_no_op(make_call()), 25),
    )


def one_instance(broker):
    rng = random.Random(1)
    with rig(broker, 10_000) as cloud, cloud.reports_arriving(per_cast=1, seconds=60):
        ours, no_op = _against_no_op(cloud.caller, lambda: workload.call(rng), rounds=100)
    yield ratio("One instance, 10,000 hosts, median", ours.median, no_op.median, 1.5)
    yield ratio("One instance, 10,000 hosts, p99", ours.p99, no_op.p99, 2)


def large_fleet(broker):
    rng = random.Random(2)
    with rig(broker, 100_000) as cloud:
        with cloud.reports_arriving(per_cast=100, seconds=30):
            ours, no_op = _against_no_op(cloud.caller, lambda: workload.call(rng), rounds=40)
        yield ratio("One instance, 100,000 hosts, median", ours.median, no_op.median, 2.5)
        for per_cast, target in ((100, 0.25), (1, 0.5)):
            yield _ingest(cloud, per_cast, target)
        for _ in range(2):
            cloud.change_every_host()
        cloud.caller.select(workload.call(rng))
        megabytes = cloud.process.memory_info().rss / 1e6
        detail = "resident, once every host has changed twice"
        yield Result("Memory, 100,000 hosts", megabytes, 700, " MB", detail)


def _ingest(cloud, per_cast, target, seconds=15):
    with cloud.reports_arriving(per_cast, seconds) as reporter:
        before = cloud.cpu_seconds()
        reporter.join()
        # Count the backlog too, if there is one.
        used = -1.0
        while (now := cloud.cpu_seconds() - before) > used + 0.05:
            used = now
            time.sleep(0.5)
    each = f"{used / (cloud.hosts * seconds / 60) * 1e6:.0f} µs a report"
    work = f"Reports of 100,000 hosts, {per_cast} per cast"
    return Result(work, used / seconds, target, " of a core", each)


def pinned(broker):
    rng = random.Random(3)
    with rig(broker, 10_000, WITH_NUMA) as cloud, cloud.reports_arriving(per_cast=1, seconds=60):
        ours, no_op = _against_no_op(cloud.caller, lambda: workload.pinned_call(rng))
    yield ratio("Pinned CPUs and huge pages, 10,000 hosts", ours.median, no_op.median, 2)


def batch(broker):
    rng = random.Random(4)
    with rig(broker, 10_000) as cloud, cloud.reports_arriving(per_cast=1, seconds=60):
        caller = cloud.caller
        caller.size_no_op_reply(caller.select(workload.call(rng)))

        def place_and_release():
            arguments = workload.call(rng, count=1000)
            seconds = caller.time_select(arguments)
            caller.operate("release_claims", instance_uuids=arguments["instance_uuids"])
            return seconds

        ours, no_op = in_turns(
            10, (place_and_release, 1), (lambda: caller.time_no_op(workload.call(rng)), 50)
        )
    yield ratio("1,000 instances, against a no-op call for one", ours.median, no_op.median, 125)


def throughput(broker, callers=8, calls=200):
    rng = random.Random(5)
    with (
        rig(broker, 10_000) as cloud,
        cloud.reports_arriving(per_cast=1, seconds=60),
        concurrent.futures.ThreadPoolExecutor(callers) as pool,
    ):
        cloud.caller.size_no_op_reply(cloud.caller.select(workload.call(rng)))

        def burst(send):
            requests = [workload.call(rng) for _ in range(calls)]
            start = time.perf_counter()
            list(pool.map(send, requests))
            return time.perf_counter() - start

        ours, no_op = in_turns(
            25, (lambda: burst(cloud.caller.select), 1), (lambda: burst(cloud.caller.no_op), 1)
        )
    detail = f"{calls / ours.median:.0f} calls a second against {calls / no_op.median:.0f}"
    return [
        Result("Throughput, 8 callers", 100 * no_op.median / ours.median, 60, "%", detail, True)
    ]


def growth(broker):
    """Two workers side by side, one with ten times the state."""
    rng = random.Random(6)

    def compare(work):
        def one_call(caller):
            arguments = workload.call(rng, availability_zone=f"zone-{rng.randrange(3)}")
            seconds = caller.time_select(arguments)
            caller.operate("release_claims", instance_uuids=arguments["instance_uuids"])
            return seconds

        more, less = in_turns(
            30, (lambda: one_call(large.caller), 25), (lambda: one_call(small.caller), 25)
        )
        return ratio(work, more.median, less.median, 1.2)

    with (
        rig(broker, 10_000) as small,
        rig(broker, 10_000) as large,
        small.reports_arriving(per_cast=1, seconds=120),
        large.reports_arriving(per_cast=1, seconds=120),
    ):
        large.caller.set_aggregates(workload.racks(10_000, 5000))
        yield compare("5,000 aggregates against 500")
        large.caller.set_aggregates(workload.racks(10_000, 500))
        for cloud, thousands in ((small, 1), (large, 10)):
            for _ in range(thousands):
                cloud.caller.select(workload.call(rng, count=1000, flavor=workload.FLAVORS[0]))
        yield compare("10,000 open claims against 1,000")
