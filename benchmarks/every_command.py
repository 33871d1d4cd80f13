"""Times every command and every call of the client against a live worker, as the fleet grows.

A case's CPU is that of its own process and of the worker. Its memory is the peak of its own process
and the worker's rise. What it does to other callers is measured on the largest fleet, in runs of
their own, as those callers' CPU would otherwise be counted.
"""

import argparse
import compileall
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import scheduler_worker
from benchmarks.cases import CASES, name_of
from benchmarks.measure import Result
from benchmarks.probe import Probe
from benchmarks.runners import CaseFailed, OutOfTime, runner_for, wait_for_quiet
from benchmarks.scene import staged
from tests.support.rabbitmq import RabbitMQ

SIZES = 100, 1_000, 10_000
LIMIT_SECONDS = 300
# Ten times the hosts may cost 14 times as much.
GROWTH_PER_HOST = 1.4
SLOWDOWN_OF_OTHERS = 2
# A short case is repeated for this long, and until it has met this many calls of the probe.
_LEAST_SECONDS = 0.3
_LEAST_CALLS = 600
# A long command is stopped after this time with the probe. It needs no worker after its snapshot,
# and the calls that met the rest of it would hide the slow ones.
_PROBE_SECONDS = 10


class Cost(NamedTuple):
    hosts: int
    seconds: float
    own_cpu: float
    worker_cpu: float
    own_memory: int
    worker_rise: int

    @property
    def cpu(self):
        return self.own_cpu + self.worker_cpu

    @property
    def memory(self):
        return self.own_memory + self.worker_rise

    def __str__(self):
        return (
            f"CPU {_time(self.own_cpu)} + the worker's {_time(self.worker_cpu)}, "
            f"memory {_size(self.own_memory)} + the worker's {_size(self.worker_rise)}"
        )


class Miss(NamedTuple):
    """The row of a case that has no figure, because it failed or ran out of time."""

    work: str
    reason: str
    is_met = False

    def __str__(self):
        return f"MISSED {self.work}: {self.reason}"


def every_command(broker, sizes=SIZES, cases=CASES, limit=LIMIT_SECONDS, with_probe=True):
    # An installed program has its bytecode, and a checkout may not be allowed to write any.
    compileall.compile_dir(Path(scheduler_worker.__file__).parent, quiet=1)
    costs = {}
    for hosts in sorted(sizes):
        smaller, costs = costs, {}
        with staged(broker, hosts) as (cloud, scene):
            for case in cases:
                name = name_of(case)
                work = f"{name} at {hosts:,} hosts"
                try:
                    with runner_for(case, scene, cloud.process, limit) as runner:
                        costs[name] = cost = _cost(runner, hosts)
                except (CaseFailed, OutOfTime) as error:
                    yield _miss(work, error, limit)
                    wait_for_quiet(cloud.process)
                    continue
                yield Result(work, cost.seconds, limit, " s", str(cost))
                if name in smaller:
                    yield from _growth(name, smaller[name], cost)
            if with_probe and hosts == max(sizes):
                finished = [case for case in cases if name_of(case) in costs]
                yield from _effects_on_others(finished, cloud, scene)


def _cost(runner, hosts):
    runs, enough = [runner.run()], time.monotonic() + _LEAST_SECONDS
    while runs[0].end - runs[0].start < _LEAST_SECONDS and time.monotonic() < enough:
        runs.append(runner.run())
    figures = [(run.end - run.start, run.own_cpu, run.worker_cpu) for run in runs]
    medians = map(statistics.median, zip(*figures, strict=True))
    return Cost(hosts, *medians, runner.own_memory, runner.worker_rise)


def _growth(name, small, large):
    target = round(GROWTH_PER_HOST * large.hosts / small.hosts)
    for what, before, after, text in (
        ("CPU", small.cpu, large.cpu, _time),
        ("memory", small.memory, large.memory, _size),
    ):
        work = f"{name}: {what} at {large.hosts:,} hosts against {small.hosts:,}"
        yield Result(work, after / before, target, "x", f"{text(after)} against {text(before)}")


def _effects_on_others(cases, cloud, scene):
    probe = Probe(cloud.caller)
    for case in cases:
        work, idle = f"{name_of(case)}: others' 99th percentile", probe.idle()
        try:
            runner = runner_for(case, scene, cloud.process, _PROBE_SECONDS, is_remote=True)
            with runner, probe.calling():
                spans = _keep_running(runner, probe)
        except CaseFailed as error:
            yield Miss(work, f"FAILED: {error}")
            continue
        finally:
            wait_for_quiet(cloud.process)
        calls = probe.during(spans)
        detail = (
            f"{_time(calls.p99)} against {_time(idle.p99)} when idle; "
            f"the longest of {len(calls):,} calls took {_time(max(calls))}"
        )
        yield Result(work, calls.p99 / idle.p99, SLOWDOWN_OF_OTHERS, "x", detail)


def _keep_running(runner, probe):
    """Repeats the case until it has met enough calls. Returns when each run began and ended."""
    spans = []
    while len(probe.during(spans)) < _LEAST_CALLS:
        until = time.monotonic() + _LEAST_SECONDS
        while (start := time.monotonic()) < until:
            try:
                spans.append(runner.run()[:2])
            except OutOfTime:
                return [*spans, (start, time.monotonic())]
    return spans


def _miss(work, error, limit):
    is_slow = isinstance(error, OutOfTime)
    return Miss(work, f"not done after {limit} s" if is_slow else f"FAILED: {error}")


def _time(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _size(amount):
    return f"{amount >> 20:,} MB"


def _cases_named(name):
    """A name picks each case that it begins, so `hold` is every command on holds."""
    if cases := [case for case in CASES if name_of(case).startswith(name)]:
        return cases
    raise argparse.ArgumentTypeError(f"no case's name begins with {name!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = {"metavar": "CASE", "type": _cases_named, "default": []}
    parser.add_argument("cases", nargs="*", help="how their names begin; default: all", **names)
    parser.add_argument("--without", nargs="+", help="cases to leave out", **names)
    parser.add_argument("--hosts", nargs="+", type=int, default=SIZES, help="100 or more")
    parser.add_argument("--limit", type=int, default=LIMIT_SECONDS, help="seconds for one run")
    parser.add_argument("--no-probe", action="store_true", help="measure only CPU and memory")
    args = parser.parse_args()
    cases = [
        case
        for case in CASES
        if any(case in named for named in args.cases or [CASES])
        and not any(case in named for named in args.without)
    ]
    missed = False
    with RabbitMQ() as broker:
        for row in every_command(broker, args.hosts, cases, args.limit, not args.no_probe):
            print(row, flush=True)
            missed |= not row.is_met
    return missed


if __name__ == "__main__":
    sys.exit(main())
