"""Whole calls, against the same calls to a worker of the last release that runs beside this one."""

import contextlib
import functools
import random
import tempfile
from pathlib import Path

from benchmarks import holds, working_cloud, workload
from benchmarks.bus import rig
from benchmarks.measure import in_turns, ratio, timed
from benchmarks.over_the_bus import WITH_NUMA, time_batch
from scheduler_worker.client import Client
from tests.support.old_release import SECOND_RELEASE, OldRelease

TARGET = 1.1


def last_release(broker):
    with contextlib.ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        clouds = [
            running.enter_context(rig(broker, 10_000, WITH_NUMA, workload.working, **release))
            for release in ({}, {"release": OldRelease(SECOND_RELEASE, folder)})
        ]
        clients = [running.enter_context(Client(cloud.url)) for cloud in clouds]
        for cloud in clouds:
            running.enter_context(cloud.reports_arriving(seconds=480))

        def compare(work, rounds, repeats, run):
            """Both workers are given the same requests."""
            contenders = [
                (functools.partial(run, cloud.caller, client, random.Random(work)), repeats)
                for cloud, client in zip(clouds, clients, strict=True)
            ]
            ours, theirs = in_turns(rounds, *contenders)
            return ratio(f"{work}, against the last release", ours.median, theirs.median, TARGET)

        # With 20 rounds, two workers of one release can differ by most of the tenth allowed.
        yield compare("One instance", 60, 25, _one_instance)
        yield compare("Pinned CPUs and huge pages", 60, 25, _pinned)
        yield compare("A stack of 100", 60, 1, _stack)
        yield compare("select_many of 100", 100, 1, _select_many)
        yield compare("1,000 instances", 80, 1, _batch)


def _one_instance(caller, client, rng):
    return caller.time_select(working_cloud.call(rng))


def _pinned(caller, client, rng):
    return caller.time_select(workload.pinned_call(rng))


def _stack(caller, client, rng):
    seconds = timed(lambda: client.create_hold("stack", stack=holds.STACK))
    client.delete_hold("stack")
    return seconds


def _select_many(caller, client, rng):
    return working_cloud.time_select_many(client, rng)


def _batch(caller, client, rng):
    return time_batch(caller, rng)
