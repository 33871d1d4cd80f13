"""The promise, under any interleaving of several workers that share one ledger.

The machine keeps the truth: what runs where, and what callers have been promised. Workers learn
of it only from reports, which arrive late, twice, out of order or never.
"""

import contextlib
import dataclasses
import functools
import random
import shutil
import tempfile
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import hypothesis
import pytest
import sqlalchemy
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from scheduler_worker.engine.driver import load_driver
from scheduler_worker.hosts.holding import Holding
from scheduler_worker.ledger import Ledger, LedgerUnavailable
from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.records import News
from scheduler_worker.service import assembly
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.wire.report import read_report
from tests.support.builders import Clock, group, load_conf, new_uuids, report, spec
from tests.support.hardware import cell, devices, pool

STALE_AFTER, CLAIM_TTL = 180, 300
RACKS = {"a": "r1", "b": "r1", "c": "r2"}
CLOCK_SKEWS = {"a": 0, "b": -1000, "c": 1000}
CAPACITY = Counter(gigabytes=4, pins=4, pages=2, devices=1)
FILTERS = [
    "ComputeFilter",
    "NUMATopologyFilter",
    "PciPassthroughFilter",
    "ServerGroupAffinityFilter",
    "ServerGroupAntiAffinityFilter",
]
# What each kind of instance takes, and how it is asked for.
KINDS = {
    "small": (Counter(gigabytes=1), {}),
    "large": (Counter(gigabytes=3), {}),
    "pinned": (Counter(gigabytes=1, pins=3), {"extra_specs": {"hw:cpu_policy": "dedicated"}}),
    "paged": (Counter(gigabytes=1, pages=1), {"extra_specs": {"hw:mem_page_size": "1GB"}}),
    "device": (Counter(gigabytes=1, devices=1), {"pci_requests": [devices()]}),
    "together": (Counter(gigabytes=1), {"instance_group": group("affinity", "together")}),
    "apart": (Counter(gigabytes=1), {"instance_group": group("anti-affinity", "apart")}),
    "racks": (
        Counter(gigabytes=1),
        {
            "instance_group": group("anti-affinity", "racks"),
            "scheduler_hints": {"group_scope": ["rack"]},
        },
    ),
}

workers = st.integers(0, 2)
hosts = st.sampled_from(sorted(RACKS))
kinds = st.sampled_from(sorted(KINDS))
# Which of the things that a rule could act on.
choices = st.integers(0, 30)


class BrokenPromise(AssertionError):
    pass


@dataclasses.dataclass
class Instance:
    uuid: str
    kind: str
    runs_on: str | None = None
    promised: str | None = None
    # When the claim of the latest selection runs out, until a report has confirmed it.
    report_by: float | None = None
    has_moved: bool = False

    @property
    def hosts(self):
        return {self.runs_on, self.promised} - {None}


def pick(things, choice):
    return things[choice % len(things)]


@functools.cache
def options():
    return load_conf({"filter_scheduler": {"enabled_filters": FILTERS}})


class Cloud(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.url = f"sqlite:///{self.directory / 'ledger'}"
        self.clock = Clock()
        self.reader = assembly.request_reader(options())
        self.instances = []
        self.in_flight = []
        self.workers = [self.new_worker() for _ in range(3)]
        self.workers[0].ledger.migrate()
        self.tell_everyone()

    def teardown(self):
        for worker in self.workers:
            worker.ledger.close()
        shutil.rmtree(self.directory)

    def new_worker(self):
        driver = load_driver(options(), random.Random(0))
        settings = assembly.cache_settings(options())
        return Scheduler(driver, settings, Ledger(self.url), clock=self.clock)

    def running(self):
        return [each for each in self.instances if each.runs_on]

    def promised(self):
        return [each for each in self.instances if each.promised]

    def measure(self, host):
        self.clock.now += 0.001
        here = [each for each in self.instances if each.runs_on == host]
        used = sum((KINDS[each.kind][0] for each in here), Counter())
        # The compute picks its own pins: not those that the scheduler would.
        numa = cell(shared=8, dedicated=4, pinned=range(4 - used["pins"], 4), memory=16384)
        numa["mempages"] = [
            {"size_kb": 4, "total": 14 << 18},
            {"size_kb": 1 << 20, "total": CAPACITY["pages"], "used": used["pages"]},
        ]
        measured = report(
            host,
            timestamp=datetime.fromtimestamp(self.clock() + CLOCK_SKEWS[host], UTC).isoformat(),
            memory_mb=1024 * CAPACITY["gigabytes"],
            memory_mb_used=1024 * used["gigabytes"],
            instances=[each.uuid for each in here],
            labels={"rack": RACKS[host]},
            numa_cells=[numa],
            pci_device_pools=[pool(CAPACITY["devices"] - used["devices"])],
        )
        return read_report(measured, None)

    def tell(self, worker, measured):
        with self.workers[worker].reading() as cache:
            cache.apply_report(measured, self.clock())

    def tell_everyone(self):
        for measured in map(self.measure, RACKS):
            for worker in range(len(self.workers)):
                self.tell(worker, measured)

    def ask(self, worker, kind, uuids, **more):
        """The host of each instance, or None if the request is refused."""
        self.clock.now += 0.001
        takes, fields = KINDS[kind]
        sizes = {"vcpus": takes["pins"] or 1, "memory_mb": 1024 * takes["gigabytes"]}
        request = self.reader.read(spec(**sizes, **fields, **more), uuids, False)
        with contextlib.suppress(NoValidHost):
            return [first.host for first, *_ in self.workers[worker].select(request).selections]

    def promise(self, instance, host):
        instance.promised, instance.report_by = host, self.clock() + CLAIM_TTL

    # Callers

    @rule(worker=workers, kind=kinds, count=st.integers(1, 2))
    def select(self, worker, kind, count):
        uuids = new_uuids(count)
        chosen = self.ask(worker, kind, uuids)
        for uuid, host in zip(uuids, chosen or (), strict=False):
            self.instances.append(Instance(uuid, kind))
            self.promise(self.instances[-1], host)

    @rule(worker=workers, kind=kinds)
    def take_all_and_give_it_back(self, worker, kind):
        """Any room that the worker wrongly believes in shows at once."""
        before = len(self.instances)
        for _ in range(len(RACKS) * CAPACITY["gigabytes"]):
            self.select(worker, kind, 1)
        self.the_promise_holds()
        taken, self.instances = self.instances[before:], self.instances[:before]
        assert self.workers[worker].release(each.uuid for each in taken) == len(taken)

    @precondition(promised)
    @rule(worker=workers, choice=choices)
    def select_again(self, worker, choice):
        instance = pick(self.promised(), choice)
        ignored = [instance.runs_on] if instance.runs_on else []
        if chosen := self.ask(worker, instance.kind, [instance.uuid], ignore_hosts=ignored):
            self.promise(instance, chosen[0])

    @precondition(running)
    @rule(worker=workers, choice=choices)
    def start_a_move(self, worker, choice):
        instance = pick(self.running(), choice)
        if instance.has_moved or instance.kind == "together":
            return
        self.report_in_time(instance, worker)
        source = [instance.runs_on]
        if chosen := self.ask(worker, instance.kind, [instance.uuid], ignore_hosts=source):
            self.promise(instance, chosen[0])
            instance.has_moved = True

    @precondition(promised)
    @rule(worker=workers, choice=choices)
    def release(self, worker, choice):
        instance = pick(self.promised(), choice)
        self.workers[worker].release([instance.uuid])
        instance.promised = instance.report_by = None

    @rule(worker=workers, kind=kinds, is_stored=st.booleans())
    def select_as_the_commit_fails(self, worker, kind, is_stored):
        commit = sqlalchemy.Connection.commit

        def fail(connection):
            if is_stored:
                commit(connection)
            raise sqlalchemy.exc.OperationalError("COMMIT", None, OSError("connection lost"))

        self.workers[worker].sync()
        with (
            mock.patch.object(sqlalchemy.Connection, "commit", fail),
            contextlib.suppress(LedgerUnavailable),
        ):
            assert self.ask(worker, kind, new_uuids(1)) is None

    # Hosts and the bus

    @precondition(promised)
    @rule(choice=choices, first_to_hear=workers)
    def build(self, choice, first_to_hear):
        instance = pick(self.promised(), choice)
        instance.runs_on, instance.promised = instance.promised, None
        self.send_report(instance.runs_on, first_to_hear)

    @precondition(running)
    @rule(choice=choices, first_to_hear=workers)
    def delete(self, choice, first_to_hear):
        self.instances.remove(instance := pick(self.running(), choice))
        self.send_report(instance.runs_on, first_to_hear)

    @rule(host=hosts, first_to_hear=workers)
    def send_report(self, host, first_to_hear):
        measured = self.measure(host)
        self.tell(first_to_hear, measured)
        self.in_flight += [(self.clock(), worker, measured) for worker in range(len(self.workers))]

    @precondition(lambda self: self.in_flight)
    @rule(choice=choices)
    def deliver(self, choice):
        _, worker, measured = pick(self.in_flight, choice)
        self.tell(worker, measured)

    # Workers and time

    @rule(worker=workers)
    def sync(self, worker):
        self.workers[worker].sync()

    @rule(worker=workers)
    def kill_and_restart(self, worker):
        self.workers[worker].ledger.close()
        self.workers[worker] = self.new_worker()

    @rule(seconds=st.sampled_from([30, 100, 170, 400]), worker=workers)
    def wait(self, seconds, worker):
        """The promise has two conditions: reports within the TTL, and delays below staleness."""
        then = self.clock() + seconds
        for instance in self.instances:
            if instance.report_by and instance.report_by <= then + 1:
                self.report_in_time(instance, worker)
        self.clock.now += seconds
        self.in_flight = [sent for sent in self.in_flight if sent[0] > then - STALE_AFTER + 1]

    def report_in_time(self, instance, worker):
        """The ledger hears of the instance now, or else its caller gives up on it."""
        if not instance.promised:
            self.tell(worker, self.measure(instance.runs_on))
            self.workers[worker].sync()
        instance.promised = instance.report_by = None

    @rule()
    def settle(self):
        """Left in peace, every worker counts each instance once and keeps no needless claim."""
        self.wait(2 * STALE_AFTER + 1, worker=0)
        for _ in range(2):
            self.tell_everyone()
            for worker in self.workers:
                worker.sync()
            self.clock.now += 2 * STALE_AFTER + 1
        self.tell_everyone()
        self.assert_settled()

    def assert_settled(self):
        for worker in self.workers:
            worker.sync()
            with worker.reading() as cache:
                assert not any(node.claimed or node.claimed_instances for node in cache.fleet.nodes)
                assert {(claim.instance_uuid, claim.host) for claim in cache.claims} == {
                    (each.uuid, each.runs_on)
                    for each in self.running()
                    if "instance_group" in KINDS[each.kind][1]
                }

    @invariant()
    def the_promise_holds(self):
        for host in RACKS:
            here = [KINDS[each.kind][0] for each in self.instances if host in each.hosts]
            if excess := sum(here, Counter()) - CAPACITY:
                raise BrokenPromise(f"host {host} is overbooked by {dict(excess)}")
        if len(self.occupied("together", str)) > 1:
            raise BrokenPromise("an affinity group is on two hosts")
        for kind, domain_of in ("apart", str), ("racks", RACKS.get):
            if max(self.occupied(kind, domain_of).values(), default=0) > 1:
                raise BrokenPromise(f"two members of the group {kind} share a place")

    def occupied(self, kind, domain_of):
        members = [each for each in self.instances if each.kind == kind]
        return Counter(domain for each in members for domain in set(map(domain_of, each.hosts)))


def run(**more):
    settings = hypothesis.settings(
        stateful_step_count=50, suppress_health_check=list(hypothesis.HealthCheck), **more
    )
    run_state_machine_as_test(Cloud, settings=settings)


def test_the_promise_holds_under_any_interleaving():
    run(max_examples=60)


def skip_the_catch_up_read(monkeypatch):
    monkeypatch.setattr(Ledger, "_news", lambda *arguments: News())


def trust_the_confirmation_of_another_worker(monkeypatch):
    confirm = Holding.confirm

    def hasty(holding, *arguments):
        confirm(holding, *arguments)
        if holding.claim.is_confirmed:
            holding.counts_instance = holding.counts_resources = False

    monkeypatch.setattr(Holding, "confirm", hasty)


@pytest.mark.parametrize(
    "sabotage", [skip_the_catch_up_read, trust_the_confirmation_of_another_worker]
)
def test_the_machine_catches_a_broken_scheduler(sabotage, monkeypatch):
    sabotage(monkeypatch)
    # Only the promise itself is to object.
    monkeypatch.setattr(Cloud, "assert_settled", lambda self: None)
    with pytest.raises(BrokenPromise):
        run(max_examples=300, phases=[hypothesis.Phase.generate], report_multiple_bugs=False)
