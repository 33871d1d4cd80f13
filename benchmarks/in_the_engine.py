"""The engine alone: against Nova's filters and weighers, and in its other modes."""

import random
import tracemalloc

from benchmarks import workload
from benchmarks.bus import no_op_server
from benchmarks.measure import Result, in_turns, ratio, timed
from benchmarks.over_the_bus import WITH_NUMA
from scheduler_worker.bus.wire.fanouts import read_aggregate
from scheduler_worker.state.draft import Draft
from tests.support import wire
from tests.support.builders import Cloud, group

HOSTS = 10_000
CANDIDATES = 1000  # Nova's default for max_placement_results


class Engine:
    """Decides and charges claims as the worker does, with no ledger and no bus."""

    def __init__(self, config=None):
        self._cloud = Cloud(*map(workload.working, range(HOSTS)), config=config)
        for rack in workload.racks(HOSTS):
            self._cloud.cache.aggregates.update(read_aggregate(rack), self._cloud.clock())
        self._reports = 0

    def time(self, arguments, keep=True):
        """One report arrives before each decision, as at the rates of the other rows."""
        cloud = self._cloud
        self._reports += 1
        cloud.report(workload.working(self._reports % HOSTS, 1 + self._reports // HOSTS))
        request = cloud.reader.read(arguments["spec_obj"], arguments["instance_uuids"], True)
        with Draft(cloud.cache, cloud.clock()) as draft:
            seconds = timed(self._decide, draft, request)
            if keep:
                draft.keep()
        return seconds

    def _decide(self, draft, request):
        if refusal := self._cloud.scheduler.engine.place(draft, request, "timed").refusal:
            raise RuntimeError(refusal)


def against_nova(broker):
    # Imported here, so that the other rows and their child processes run without Nova.
    from benchmarks.nova_baseline import NovaBaseline

    rng = random.Random(7)

    def compare(work, ours, nova, make_call, target):
        we, they = in_turns(
            10, (lambda: ours.time(make_call(rng)), 200), (lambda: nova.time(make_call(rng)), 1)
        )
        return ratio(work, they.median, we.median, target, higher_is_better=True)

    ours, nova = Engine(), NovaBaseline(map(workload.working, range(HOSTS)), CANDIDATES)
    yield compare("Nova against the engine", ours, nova, workload.call, 200)
    yield compare("The same, for a shape never seen", ours, nova, workload.unseen_call, 20)
    ours = Engine(WITH_NUMA)
    nova.config = WITH_NUMA
    yield compare("The same, with NUMA", ours, nova, workload.unseen_pinned_call, 5)


def racks(broker):
    rng, engine = random.Random(8), Engine()

    def member_of(policy):
        """Groups grow to a few members each, one request at a time."""
        servers = group(policy, f"{policy}-{rng.randrange(200)}")
        return workload.call(rng, instance_group=servers, scheduler_hints={"group_scope": ["rack"]})

    apart, together, plain = in_turns(
        20,
        (lambda: engine.time(member_of("anti-affinity")), 50),
        (lambda: engine.time(member_of("affinity")), 50),
        (lambda: engine.time(workload.call(rng)), 50),
    )
    yield ratio("Anti-affinity over 500 racks, against plain", apart.median, plain.median, 2)
    yield ratio("Affinity over 500 racks, against plain", together.median, plain.median, 2)


def solvers(broker):
    with broker.virtual_host() as url, no_op_server(url) as caller:
        caller.size_no_op_reply(wire.result("boot"))
        yield from _solver(caller, "FastSolver", 1000, 25)
        yield from _solver(caller, "ExactSolver", 100, 125, megabytes=500)


def _solver(caller, name, count, target, megabytes=None):
    rng = random.Random(9)
    engine = Engine(
        {
            "scheduler": {"driver": "solver_scheduler"},
            "solver_scheduler": {"scheduler_host_solver": name},
        }
    )

    def solve():
        return engine.time(workload.call(rng, count), keep=False)

    ours, no_op = in_turns(10, (solve, 1), (lambda: caller.time_no_op(workload.call(rng)), 50))
    work = f"{name}, {count:,} instances"
    yield ratio(f"{work}, against a no-op call", ours.median, no_op.median, target)
    if megabytes:
        tracemalloc.start()
        solve()
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        yield Result(f"{work}, memory", peak, megabytes, " MB", "peak, on top of the cache")
