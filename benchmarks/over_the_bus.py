"""Whole calls to a worker process over RabbitMQ, against a server that does nothing."""

import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import workload
from benchmarks.bus import rig
from benchmarks.growth import tenfold
from benchmarks.measure import Result, Times, in_turns, ratio
from scheduler_worker.client.publisher import BATCH_ENTRIES
from scheduler_worker.conf.filter_scheduler import DEFAULT_FILTERS
from tests.support.old_release import FIRST_RELEASE, OldRelease

WITH_NUMA = {"filter_scheduler": {"enabled_filters": [*DEFAULT_FILTERS, "NUMATopologyFilter"]}}


def against_no_op(caller, make_call, rounds=60):
    caller.size_no_op_reply(caller.select(make_call()))
    return in_turns(
        rounds,
        (lambda: caller.time_select(make_call()), 25),
        (lambda: caller.time_no_op(make_call()), 25),
    )


def first_call(cloud, make_call, where):
    first, *later = (cloud.caller.time_select(make_call()) for _ in range(50))
    return ratio(f"The first call against later ones, {where}", first, Times(later).median, 10)


def large_fleet(broker):
    rng = random.Random(2)
    with rig(broker, 100_000) as cloud:
        yield first_call(cloud, lambda: workload.call(rng), "100,000 hosts")
        for _ in range(2):
            cloud.change_every_host()
        cloud.caller.select(workload.call(rng))
        megabytes = cloud.process.memory_info().rss / 1e6
        detail = "resident, once every host has changed twice"
        yield Result("Memory, 100,000 hosts", megabytes, 700, " MB", detail)
        # A bridge fills its casts, and an agent has only one report to send.
        with cloud.reports_arriving(seconds=30, per_cast=BATCH_ENTRIES):
            yield _ingest(cloud, "from bridges")
            ours, no_op = against_no_op(cloud.caller, lambda: workload.call(rng), rounds=40)
        yield ratio("One instance, 100,000 hosts, median", ours.median, no_op.median, 2.5)
        with cloud.reports_arriving(seconds=20, per_cast=1):
            yield _ingest(cloud, "from an agent each")


def _ingest(cloud, senders, seconds=15):
    before = cloud.cpu_seconds()
    time.sleep(seconds)
    used = cloud.cpu_seconds() - before
    each = f"{used / (cloud.hosts * seconds / 60) * 1e6:.0f} µs a report"
    return Result(f"Reports of 100,000 hosts, {senders}", used / seconds, 0.15, " of a core", each)


def pinned(broker):
    rng = random.Random(3)
    with (
        rig(broker, 10_000, WITH_NUMA, workload.working) as cloud,
        cloud.reports_arriving(seconds=60),
    ):
        ours, no_op = against_no_op(cloud.caller, lambda: workload.pinned_call(rng))
    yield ratio("Pinned CPUs and huge pages, 10,000 hosts", ours.median, no_op.median, 2.25)


def nova_filter(broker):
    """In a child process, against the first release, which ran it in the worker itself."""
    rng = random.Random(10)
    config = {
        "filter_scheduler": {
            "available_filters": "site_filter.TrivialFilter",
            "enabled_filters": [*DEFAULT_FILTERS, "TrivialFilter"],
        },
        "nova_plugins": {"python": sys.executable},
    }
    env = {"PYTHONPATH": Path(__file__).with_name("site")}
    with (
        tempfile.TemporaryDirectory() as folder,
        rig(broker, 1000, config, env=env, release=OldRelease(FIRST_RELEASE, Path(folder))) as old,
        rig(broker, 1000, config, env=env) as new,
        old.reports_arriving(seconds=60),
        new.reports_arriving(seconds=60),
    ):
        outside, inside = in_turns(
            20,
            (lambda: new.caller.time_select(workload.call(rng)), 20),
            (lambda: old.caller.time_select(workload.call(rng)), 20),
        )
    yield ratio("A filter written for Nova, 1,000 hosts", outside.median, inside.median, 2)


def time_batch(caller, rng):
    """Places 1,000 instances in one call, and releases them afterwards."""
    arguments = workload.call(rng, count=1000)
    seconds = caller.time_select(arguments)
    caller.operate("release_claims", instance_uuids=arguments["instance_uuids"])
    return seconds


def batch(broker):
    rng = random.Random(4)
    with rig(broker, 10_000) as cloud, cloud.reports_arriving(seconds=60):
        caller = cloud.caller
        caller.size_no_op_reply(caller.select(workload.call(rng)))
        ours, no_op = in_turns(
            10,
            (lambda: time_batch(caller, rng), 1),
            (lambda: caller.time_no_op(workload.call(rng)), 50),
        )
    yield ratio("1,000 instances, against a no-op call for one", ours.median, no_op.median, 125)


def growth(broker):
    yield from _calls_among_more_state(broker)
    yield from tenfold()


def _calls_among_more_state(broker):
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
        small.reports_arriving(seconds=120),
        large.reports_arriving(seconds=120),
    ):
        large.caller.set_aggregates(workload.racks(10_000, 5000))
        yield compare("5,000 aggregates against 500")
        large.caller.set_aggregates(workload.racks(10_000, 500))
        for cloud, thousands in ((small, 1), (large, 10)):
            for _ in range(thousands):
                cloud.caller.select(workload.call(rng, count=1000, flavor=workload.FLAVORS[0]))
        yield compare("10,000 open claims against 1,000")
