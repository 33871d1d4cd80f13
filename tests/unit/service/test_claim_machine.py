"""The promise, under any interleaving of several workers that share one ledger.

The machine keeps the truth: what runs where, and what callers have been promised. Workers learn
of it only from reports, which arrive late, twice, out of order or never, from clocks that step.
Calls run late and twice too, and Placement answers slowly or not at all.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections import Counter
from datetime import UTC, datetime
from unittest import mock

import hypothesis
import pytest
import sqlalchemy
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace

from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.model.bridge import Heartbeat
from scheduler_worker.model.clock import Clock as WorkerClock
from scheduler_worker.model.errors import (
    AllocationUpdateFailed,
    NoValidHost,
    SchedulerError,
    SchedulerUnavailable,
)
from scheduler_worker.model.records import Update
from scheduler_worker.openstack.placement import retry
from scheduler_worker.service import configuration
from scheduler_worker.service.nova import claims, cleanup
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.claims.tracked import TrackedClaim
from scheduler_worker.storage.ledger import Ledger, LedgerUnavailable
from tests.support.builders import (
    Clock,
    Service,
    group,
    load_conf,
    new_uuids,
    report,
    seeded_configuration,
    spec,
)
from tests.support.failing_fleet import FILTERS, described
from tests.support.hardware import cell, devices, pool
from tests.support.holds import Desk, hint, member
from tests.support.holds import rule as stack_rule
from tests.support.placement import Consumers

STALE_AFTER, CLAIM_TTL, DAY = 180, 300, 86_400
RACKS = {"a": "r1", "b": "r1", "c": "r2"}
CLOCK_SKEWS = {"a": 0, "b": -1000, "c": 1000}
CAPACITY = Counter(gigabytes=4, pins=4, pages=2, devices=1)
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
# The kinds of each hold's members. Its name tells its rule.
HOLDS = {
    "plain": ["small", "small"],
    "mixed": ["large", "small"],
    "hardware": ["pinned", "device", "paged"],
    "anti-affinity": ["small", "device"],
    "affinity": ["small", "paged"],
}

WRITE_FATES = ["is lost", "lands late", "lands, unanswered", "is only slow"]

workers = st.integers(0, 2)
hosts = st.sampled_from(sorted(RACKS))
kinds = st.sampled_from(sorted(KINDS))
hold_names = st.sampled_from(sorted(HOLDS))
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
    # The fields that its latest call added to those of its kind.
    asked: dict = dataclasses.field(default_factory=dict)
    # The name of the hold that it has a slot of, and which of the holds of that name it was.
    stack: tuple | None = None

    @property
    def hosts(self):
        return {self.runs_on, self.promised} - {None}


def fields_of(kind):
    takes, fields = KINDS[kind]
    return {"vcpus": takes["pins"] or 1, "memory_mb": 1024 * takes["gigabytes"], **fields}


def pick(things, choice):
    return things[choice % len(things)]


@functools.cache
def options(**failover):
    return load_conf({"filter_scheduler": {"enabled_filters": FILTERS}, "failover": failover})


class Cloud(RuleBasedStateMachine):
    options = staticmethod(options)

    def __init__(self, url):
        super().__init__()
        self.url = url
        self.clock = Clock()
        self.reader = configuration.request_reader(options())
        self.instances = []
        self.in_flight = []
        self.skews = dict(CLOCK_SKEWS)
        self.placement = Consumers()
        self.disabled = set()
        # A worker may yet hear, or still believe, that these are disabled.
        self.heard_as_disabled = set()
        # The holds in force, each with a number of its own.
        self.holds = {}
        self.holds_made = 0
        self.late_writes = []
        self.uses_placement = False
        # Instances that hold an allocation for as long as the test runs: a conductor's, unused.
        self.abandoned = []
        self.workers = [self.new_worker() for _ in range(3)]
        self.workers[0].ledger.migrate()
        self.tell_everyone()

    @initialize(uses_placement=st.booleans())
    def deploy(self, uses_placement):
        self.uses_placement = uses_placement

    def teardown(self):
        for worker in self.workers:
            worker.ledger.close()

    def new_worker(self):
        clock = WorkerClock(self.clock, self.clock)
        worker = Scheduler(
            seeded_configuration(self.options()), Ledger(self.url), self.ask_bridges, clock=clock
        )
        worker.claiming = claiming = claims.PlacementClaims(options(), self.placement, worker)
        claiming.cleanup.start = claiming.audit.start = lambda: None  # rules do that
        return worker

    def ask_bridges(self, asker, asked_at):
        self.bridge(asker, asked_at)

    def claimer(self, worker):
        """What selects and releases for the worker."""
        return self.workers[worker].claiming if self.uses_placement else self.workers[worker]

    def selector(self, worker):
        scheduler = self.workers[worker]
        return Service.of(scheduler).selector(scheduler.claiming if self.uses_placement else None)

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
            timestamp=datetime.fromtimestamp(self.clock() + self.skews[host], UTC).isoformat(),
            uuid=host,
            enabled=host not in self.disabled,
            memory_mb=1024 * CAPACITY["gigabytes"],
            memory_mb_used=1024 * used["gigabytes"],
            instances=list(map(self.entry, here)),
            labels={"rack": RACKS[host]},
            numa_cells=[numa],
            pci_device_pools=[pool(CAPACITY["devices"] - used["devices"])],
        )
        return read_report(measured, None)

    def entry(self, instance):
        return instance.uuid

    def tell(self, worker, measured):
        self.workers[worker].owner.run(lambda cache, now: cache.apply_report(measured, now))

    def tell_everyone(self):
        for measured in map(self.measure, RACKS):
            for worker in range(len(self.workers)):
                self.tell(worker, measured)

    def request(self, kind, uuids, is_from_client=False, **more):
        self.clock.now += 0.001
        request = self.reader.read(spec(**fields_of(kind), **more), uuids, False)
        return replace(request, is_from_client=is_from_client)

    def ask(self, worker, kind, uuids, **more):
        """The host of each instance, or None if the request is refused or fails."""
        request, select = self.request(kind, uuids, **more), self.claimer(worker).select
        with contextlib.suppress(NoValidHost, SchedulerUnavailable, AllocationUpdateFailed):
            return [first.host for first, *_ in select(request).selections]

    def promise(self, instance, host):
        instance.promised, instance.report_by = host, self.clock() + CLAIM_TTL

    # Callers

    @rule(worker=workers, kind=kinds, count=st.integers(1, 2), is_from_client=st.booleans())
    def select(self, worker, kind, count, is_from_client=False):
        uuids = new_uuids(count)
        chosen = self.ask(worker, kind, uuids, is_from_client=is_from_client)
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
        assert len(self.claimer(worker).release(each.uuid for each in taken)) == len(taken)

    @precondition(promised)
    @rule(worker=workers, choice=choices)
    def select_again(self, worker, choice):
        instance = pick(self.promised(), choice)
        ignored = [instance.runs_on] if instance.runs_on else []
        asked = instance.asked | {"ignore_hosts": ignored}
        if chosen := self.ask(worker, instance.kind, [instance.uuid], **asked):
            self.promise(instance, chosen[0])

    @precondition(lambda self: self.instances)
    @rule(worker=workers, choice=choices, first_hears=st.none() | hosts)
    def run_a_call_whose_caller_has_gone(self, worker, choice, first_hears):
        """Its retry was answered long ago. The worker may know of only one host."""
        instance = pick(self.instances, choice)
        if first_hears:
            self.kill_and_restart(worker)
            self.tell(worker, self.measure(first_hears))
        self.ask(worker, instance.kind, [instance.uuid], **instance.asked)
        self.take_all_and_give_it_back((worker + 1) % len(self.workers), instance.kind)

    @precondition(lambda self: self.uses_placement)
    @rule(slow=workers, other=workers, kind=kinds, fate=st.sampled_from(WRITE_FATES))
    def retry_while_placement_is_slow(self, slow, other, kind, fate):
        instance = Instance(new_uuids(1)[0], kind)

        def intercept(write):
            if fate == "lands, unanswered":
                write()
            if chosen := self.ask(other, kind, [instance.uuid]):
                self.instances.append(instance)
                self.promise(instance, chosen[0])
            if fate == "is only slow":
                return write()
            if fate == "lands late":
                self.late_writes.append(write)
            raise SchedulerUnavailable("Placement is unavailable.")

        self.placement.next_write = intercept
        self.ask(slow, kind, [instance.uuid])
        self.placement.next_write = None
        self.clean_up_placement(slow)

    @precondition(lambda self: self.uses_placement)
    @rule(worker=workers, kind=kinds, lands=st.booleans())
    def select_through_a_brief_outage(self, worker, kind, lands):
        def fail(write):
            if lands:
                write()
            raise SchedulerUnavailable("Placement is unavailable.")

        self.placement.next_write = fail
        with mock.patch.object(retry, "OUTAGE_SECONDS", 60):
            self.select(worker, kind, 1)
        self.placement.next_write = None

    @precondition(lambda self: self.uses_placement)
    @rule(calls=st.lists(st.tuples(workers, st.booleans()), min_size=1, max_size=3), last=workers)
    def select_and_release(self, calls, last):
        """All is given back if only our client has asked, and never what a conductor took."""
        [uuid], answered = new_uuids(1), set()
        for worker, is_from_client in calls:
            if self.ask(worker, "small", [uuid], is_from_client=is_from_client):
                answered.add(is_from_client)
        self.claimer(last).release([uuid])
        if False in answered:
            self.abandoned.append(uuid)
        else:
            assert not self.placement.consumer(uuid).allocations

    @precondition(lambda self: self.uses_placement and self.promised())
    @rule(choice=choices, auditor=workers, retrier=st.none() | workers)
    def abort_a_build(self, choice, auditor, retrier):
        """Nova deletes the allocation. A new call may come between the audit's look and its end."""
        instance = pick(self.promised(), choice)
        if instance.runs_on:
            return
        self.instances.remove(instance)
        del self.placement.by_instance[instance.uuid]

        def select_again(uuid):
            if retrier is not None and (
                chosen := self.ask(retrier, instance.kind, [uuid], **instance.asked)
            ):
                self.instances.append(instance)
                self.promise(instance, chosen[0])

        self.placement.after_read[instance.uuid] = select_again
        self.audit(auditor)
        self.placement.after_read.clear()
        self.take_all_and_give_it_back(auditor, instance.kind)

    @precondition(lambda self: self.uses_placement)
    @rule(worker=workers)
    def audit(self, worker):
        self.workers[worker].claiming.audit.run()

    @precondition(lambda self: self.uses_placement)
    @rule(worker=workers, kind=kinds)
    def select_behind_a_bridge(self, worker, kind):
        """Whatever the worker has yet to hear, a refusal is true of the cloud as it is now."""
        scheduler, [uuid], refreshes = self.workers[worker], new_uuids(1), []

        def refresh(asker, asked_at):
            refreshes.append(asked_at)
            for host in RACKS:
                self.tell(worker, self.measure(host))
            scheduler.bridges.hear(Heartbeat(1, answers={asker: asked_at}))

        self.bridge = refresh
        scheduler.bridges.hear(Heartbeat(1))
        select = self.selector(worker).select
        try:
            [(first, *_)] = select(self.request(kind, [uuid])).selections
        except NoValidHost:
            assert refreshes
            for claim in scheduler.owner.run(lambda cache, now: cache.claims.open()):
                assert not claim.is_allocated or claim.instance_uuid in self.placement.by_instance
        except SchedulerUnavailable:
            pass
        else:
            self.instances.append(Instance(uuid, kind))
            self.promise(self.instances[-1], first.host)

    @precondition(lambda self: self.uses_placement)
    @rule(worker=workers, kind=kinds, host=hosts)
    def select_as_a_host_is_disabled(self, worker, kind, host):
        before, self.placement.disabled_providers = len(self.instances), {host}
        self.select(worker, kind, 1)
        self.placement.disabled_providers = set()
        assert all(each.promised != host for each in self.instances[before:])

    @rule(worker=workers)
    def clean_up_placement(self, worker):
        self.workers[worker].claiming.cleanup.look()

    @precondition(lambda self: self.late_writes)
    @rule()
    def land_a_late_write(self):
        with contextlib.suppress(AllocationUpdateFailed):
            self.late_writes.pop()()

    @precondition(running)
    @rule(worker=workers, choice=choices)
    def start_a_move(self, worker, choice):
        instance = pick(self.running(), choice)
        if instance.has_moved or instance.kind == "together":
            return
        self.report_in_time(instance, worker)
        asked = instance.asked | {"ignore_hosts": [instance.runs_on]}
        if chosen := self.ask(worker, instance.kind, [instance.uuid], **asked):
            self.promise(instance, chosen[0])
            instance.has_moved, instance.asked = True, asked

    @precondition(promised)
    @rule(worker=workers, choice=choices)
    def release(self, worker, choice):
        instance = pick(self.promised(), choice)
        self.claimer(worker).release([instance.uuid])
        instance.promised = instance.report_by = None

    @rule(worker=workers, kind=kinds, is_stored=st.booleans())
    def select_as_the_commit_fails(self, worker, kind, is_stored):
        commit = sqlalchemy.Connection.commit

        def fail(connection):
            if is_stored:
                commit(connection)
            raise sqlalchemy.exc.OperationalError("COMMIT", None, OSError("connection lost"))

        self.sync(worker)
        with (
            mock.patch.object(sqlalchemy.Connection, "commit", fail),
            contextlib.suppress(LedgerUnavailable),
        ):
            assert self.ask(worker, kind, new_uuids(1)) is None

    # Holds

    def desk(self, worker):
        self.clock.now += 0.001
        return Desk(self.workers[worker], self.reader)

    @rule(worker=workers, name=hold_names)
    def create_a_hold(self, worker, name):
        members = [member(f"m{n}", **fields_of(kind)) for n, kind in enumerate(HOLDS[name])]
        rules = [stack_rule(name, "m0", "m1", scope="rack")] if "affinity" in name else []
        if name == "plain":
            members = [member("m0", 2, **fields_of("small"))]
        if name not in self.holds:
            with contextlib.suppress(NoValidHost, SchedulerUnavailable):
                self.desk(worker).create(name, *members, rules=rules)
                self.holds[name] = self.holds_made = self.holds_made + 1

    @precondition(lambda self: self.holds)
    @rule(worker=workers, choice=choices)
    def delete_a_hold(self, worker, choice):
        self.desk(worker).delete(name := pick(sorted(self.holds), choice))
        del self.holds[name]

    @precondition(lambda self: self.holds)
    @rule(worker=workers, rival=workers, kind=kinds, choice=choices, most=st.integers(1, 3))
    def take_the_slots_that_a_hold_shows(self, worker, rival, kind, choice, most):
        name = pick(sorted(self.holds), choice)
        slots = [x for x in self.desk(worker).show(name)["slots"] if x["state"] == "free"]
        for _ in range(4):
            self.select(rival, kind, 1)
        for slot in slots[:most]:
            own_kind, asked = HOLDS[name][int(slot["member"][1:])], hint(name, slot["member"])
            instance = Instance(new_uuids(1)[0], own_kind, asked=asked)
            instance.stack = name, self.holds[name]
            select = self.selector(worker).select
            try:
                [(first, *_)] = select(self.request(own_kind, [instance.uuid], **asked)).selections
            except NoValidHost as refusal:
                if slot["host"] not in self.heard_as_disabled:
                    raise BrokenPromise(f"{slot} was refused: {refusal}") from None
            except SchedulerUnavailable:
                pass
            else:
                self.instances.append(instance)
                self.promise(instance, first.host)

    @precondition(lambda self: self.holds)
    @rule(host=hosts, first_to_hear=workers)
    def disable_or_enable_a_host(self, host, first_to_hear):
        self.disabled ^= {host}
        self.heard_as_disabled.add(host)
        self.send_report(host, first_to_hear)
        self.sync(first_to_hear)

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

    @rule(host=hosts, seconds=st.sampled_from([-600, 600]))
    def step_a_clock(self, host, seconds):
        self.skews[host] += seconds

    @precondition(promised)
    @rule(choice=choices, worker=workers)
    def build_slowly_as_the_clock_is_set_back(self, choice, worker):
        instance = pick(self.promised(), choice)
        host = instance.promised
        self.wait(170, worker)
        self.tell_everyone()
        self.step_a_clock(host, -600)
        if instance.promised:
            self.build(self.promised().index(instance), worker)
            self.wait(135, worker)
            self.take_all_and_give_it_back(worker, instance.kind)

    @rule(host=hosts, worker=workers, kind=kinds, restarts=st.booleans())
    def switch_a_host_off_for_days(self, host, worker, kind, restarts):
        """It is forgotten, and comes back with the same instances."""
        self.heard_as_disabled.add(host)
        for _ in range(2):
            self.wait(2 * DAY, worker)
            if restarts:
                self.kill_and_restart(worker)
            for other in RACKS.keys() - {host}:
                self.tell(worker, self.measure(other))
            self.sync(worker)
        assert not self.workers[worker].owner.run(lambda cache, now: cache.fleet.named(host))
        self.take_all_and_give_it_back(worker, kind)
        self.tell_everyone()
        for each in ("apart", "racks", "together"):
            self.take_all_and_give_it_back(worker, each)

    # Workers and time

    @rule(worker=workers)
    def sync(self, worker):
        Service.of(self.workers[worker]).keep_up()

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
            self.sync(worker)
        instance.promised = instance.report_by = None

    @rule()
    def settle(self):
        """Left in peace, every worker counts each instance once and keeps no needless claim."""
        self.wait(2 * STALE_AFTER + 1, worker=0)
        self.disabled, self.heard_as_disabled = set(), set()
        for _ in range(2):
            self.tell_everyone()
            for worker in self.workers:
                worker.sync()
            self.clock.now += 2 * STALE_AFTER + 1
        self.tell_everyone()
        for name in self.holds:
            shown, stack = self.desk(0).show(name), (name, self.holds[name])
            assert shown["taken"] == sum(each.stack == stack for each in self.running())
            self.desk(1).delete(name)
        self.holds = {}
        self.assert_settled()

    def assert_settled(self):
        for worker in self.workers:
            worker.sync()
            cache = worker.owner.run(lambda cache, now: cache)
            assert not any(node.claimed or node.claimed_instances for node in cache.fleet.nodes)
            assert not cache.claims
            assert {(each.instance_uuid, each.host) for each in cache.memberships} == {
                (each.uuid, each.runs_on)
                for each in self.running()
                if "instance_group" in KINDS[each.kind][1] or each.stack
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

    @invariant()
    def a_stack_keeps_its_rule(self):
        for stack in {each.stack for each in self.instances if each.stack}:
            members = [each for each in self.instances if each.stack == stack]
            racks = Counter(rack for each in members for rack in set(map(RACKS.get, each.hosts)))
            if stack[0] == "anti-affinity" and max(racks.values(), default=0) > 1:
                raise BrokenPromise(f"two members of the stack {stack} share a rack")
            if stack[0] == "affinity" and len(racks) > 1:
                raise BrokenPromise(f"the stack {stack} is in two racks")

    @invariant()
    def an_answer_keeps_its_allocation(self):
        for instance in self.instances if self.uses_placement else ():
            held = self.placement.consumer(instance.uuid).allocations
            if instance.promised and instance.promised not in held:
                raise BrokenPromise(f"the allocation on {instance.promised} is gone")
        if lost := [uuid for uuid in self.abandoned if uuid not in self.placement.by_instance]:
            raise BrokenPromise(f"a conductor's allocation of {lost} was given back")

    def occupied(self, kind, domain_of):
        members = [each for each in self.instances if each.kind == kind]
        return Counter(domain for each in members for domain in set(map(domain_of, each.hosts)))


class CloudWithReserve(Cloud):
    """No call may be what takes the room for one host to fail."""

    options = staticmethod(functools.partial(options, scope="host"))

    def entry(self, instance):
        return described(instance.uuid, fields_of(instance.kind))

    @rule(worker=workers, kind=kinds, count=st.integers(1, 2), is_from_client=st.booleans())
    def select(self, worker, kind, count, is_from_client=False):
        could_survive = self.could_survive()
        super().select(worker, kind, count, is_from_client)
        # A real worker takes no calls until it has heard of the hosts.
        is_warm = self.workers[worker].status()["hosts"] == len(RACKS)
        if could_survive and is_warm and not self.could_survive():
            raise BrokenPromise(f"a {kind} instance has taken the room for a host to fail")

    def could_survive(self):
        return all(map(self.could_survive_without, RACKS))

    def could_survive_without(self, lost):
        """Tries every way. An instance that is moving counts as where it is going."""
        places = {each.uuid: each.promised or each.runs_on for each in self.instances}
        stay = [
            (x.kind, places[x.uuid]) for x in self.instances if places[x.uuid] not in (lost, None)
        ]
        kinds = [x.kind for x in self.instances if places[x.uuid] == lost and x.kind != "together"]
        ways = itertools.product(RACKS.keys() - {lost}, repeat=len(kinds))
        return any(is_allowed([*stay, *zip(kinds, way, strict=True)]) for way in ways)


def is_allowed(placed):
    """`placed` has the kind and the host of each instance."""
    for host in RACKS:
        if sum((KINDS[kind][0] for kind, x in placed if x == host), Counter()) - CAPACITY:
            return False
    apart = [host for kind, host in placed if kind == "apart"]
    racks = [RACKS[host] for kind, host in placed if kind == "racks"]
    return len(set(apart)) == len(apart) and len(set(racks)) == len(racks)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Nothing else happens while a call waits."""
    monkeypatch.setattr(retry, "OUTAGE_SECONDS", 0)
    monkeypatch.setattr(claims, "CONTENTION_SECONDS", 0)
    monkeypatch.setattr(cleanup, "HEAD_START_SECONDS", 0)
    monkeypatch.setattr(cleanup, "PAUSES", [0] * len(cleanup.PAUSES))


def sqlite_files(directory):
    numbers = itertools.count()
    return lambda: f"sqlite:///{directory}/{next(numbers)}"


def run(new_ledger, machine=Cloud, seed=None, **more):
    settings = hypothesis.settings(
        stateful_step_count=50, suppress_health_check=list(hypothesis.HealthCheck), **more
    )

    def new_machine():
        return machine(new_ledger())

    seeded = new_machine if seed is None else hypothesis.seed(seed)(new_machine)
    run_state_machine_as_test(seeded, settings=settings)


@pytest.mark.parametrize(
    "database", [pytest.param("sqlite", marks=pytest.mark.long), "postgresql", "mariadb"]
)
def test_the_promise_holds_under_any_interleaving(database, request, tmp_path):
    if database == "sqlite":
        new_ledger, examples = sqlite_files(tmp_path), 45
    else:
        new_ledger, examples = request.getfixturevalue(database).create_database, 12
    run(new_ledger, max_examples=int(os.environ.get("MACHINE_EXAMPLES", examples)))


def test_the_reserve_holds_under_any_interleaving(tmp_path):
    examples = int(os.environ.get("MACHINE_EXAMPLES", 15))
    run(sqlite_files(tmp_path), CloudWithReserve, max_examples=examples)


def test_the_machine_catches_a_reserve_that_is_not_kept(monkeypatch, tmp_path):
    lax = functools.partial(options, scope="host", enforce=False)
    monkeypatch.setattr(CloudWithReserve, "options", staticmethod(lax))
    with pytest.raises(BrokenPromise, match="has taken the room"):
        run(
            sqlite_files(tmp_path),
            CloudWithReserve,
            max_examples=300,
            phases=[hypothesis.Phase.generate],
            report_multiple_bugs=False,
        )


def skip_the_catch_up_read(monkeypatch):
    monkeypatch.setattr(Ledger, "_unread", lambda *arguments, **more: (Update(), ()))


def trust_the_confirmation_of_another_worker(monkeypatch):
    confirm = TrackedClaim.confirm

    def hasty(tracked, *arguments):
        confirm(tracked, *arguments)
        if tracked.claim.is_confirmed:
            tracked.counts_instance = tracked.counts_resources = False

    monkeypatch.setattr(TrackedClaim, "confirm", hasty)


@pytest.mark.parametrize(
    "sabotage", [skip_the_catch_up_read, trust_the_confirmation_of_another_worker]
)
def test_the_machine_catches_a_broken_scheduler(sabotage, monkeypatch, tmp_path):
    sabotage(monkeypatch)
    monkeypatch.setattr(Cloud, "assert_settled", lambda self: None)
    ledgers, failures = sqlite_files(tmp_path), []
    quickly = {"phases": [hypothesis.Phase.generate], "report_multiple_bugs": False}
    # The promise itself is to object, but in some runs something else goes wrong first.
    for seed in range(8):
        with pytest.raises((AssertionError, SchedulerError)) as failure:
            run(ledgers, seed=seed, max_examples=300, **quickly)
        failures.append(failure.type)
        if failure.type is BrokenPromise:
            break
    assert BrokenPromise in failures
