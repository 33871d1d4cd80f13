"""The worker's claims and pre-filters, against a real Placement behind a proxy."""

import json
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from scheduler_worker.engine.prefilters import marks
from scheduler_worker.model.errors import AllocationUpdateFailed, NoValidHost, SchedulerUnavailable
from scheduler_worker.openstack.bridge import providers as bridge
from scheduler_worker.openstack.placement import api as placement
from scheduler_worker.openstack.placement import retry
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.nova import batcher, candidates, claims, cleanup, shared_writes
from tests.nova.cloud.cloud import Cloud
from tests.nova.cloud.seeding import BASIC
from tests.nova.cloud.settings import endpoint, placement_conf, uuid_of
from tests.support import builders
from tests.support.processes import write_config
from tests.support.waiting import DEADLINE, wait_until

SMALL = {"VCPU": 1, "MEMORY_MB": 1024, "DISK_GB": 10}
WRITES = ("PUT /allocations", "POST /allocations")
WHO_IS_DISABLED = "GET /resource_providers?required=COMPUTE_STATUS_DISABLED"


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("cloud"), "fake://") as cloud:
        write_config(
            cloud.directory / "placement.conf",
            placement_conf(cloud.databases["placement"]),
            {"placement": {"max_allocation_candidates": 100}},
        )
        cloud.start_placement()
        yield cloud


class Worker(builders.Cloud):
    """Its hosts are alike, so they rank by name."""

    def __init__(self, providers, config, ledger_url):
        super().__init__(config=config, ledger_url=ledger_url)
        self.providers = providers
        self.placement = self.selector.placement
        self._inspector = Inspector(self.scheduler)

    def host(self, name, in_placement=BASIC, **report):
        self.providers.add(name, in_placement)
        self.report(builders.report(name, uuid=uuid_of(name), **report))

    def hear_of(self, *names, **fields):
        """With Placement's part as the bridge would tell it."""
        reader = bridge.Providers(placement.Placement(self.conf))
        reader.scan()
        for name in names:
            described = reader.describe(reader.read(uuid_of(name), None))
            self.report(builders.report(name, uuid=uuid_of(name), **described, **fields))

    def decide(self, *args, is_from_client=False, **fields):
        return self.selector.select(
            replace(self.request(*args, **fields), is_from_client=is_from_client)
        )

    def wait(self, seconds):
        self.clock.now += seconds
        self.placement.keep_up(self.scheduler.sync())

    def stop_watching(self):
        """Its own cache forgets the watches, and the ledger keeps them."""
        self.scheduler.owner.run(
            lambda cache, now: cache.watches.apply({watch.id: None for watch in cache.watches})
        )

    def capacity(self, **fields):
        found = self._inspector.capacity(self.request(**fields))
        assert found.is_exact
        return found.instances

    def explain(self, **fields):
        return self._inspector.explain(self.request(**fields))

    @property
    def claims(self):
        return self.scheduler.status()["claims"]


@pytest.fixture
def start(cloud, providers, proxy, monkeypatch):
    workers = []

    def start_worker(*hosts, timeout=DEADLINE, ledger_url="sqlite://", **scheduler_options):
        config = {
            "placement": endpoint(proxy.url) | {"timeout": timeout},
            "neutron": endpoint(cloud.stub.url),
            "scheduler": scheduler_options,
        }
        workers.append(worker := Worker(providers, config, ledger_url))
        for host in hosts:
            worker.host(host)
        return worker

    monkeypatch.setattr(retry, "OUTAGE_SECONDS", 0)
    yield start_worker
    # Or they would go on calling the proxy's port after the test.
    for worker in workers:
        worker.stop_watching()


def wait_for_cleanup():
    wait_until(lambda: not any(each.name == "cleanup" for each in threading.enumerate()))


def conflict(detail):
    error = {"code": "placement.concurrent_update", "detail": detail}
    return 409, json.dumps({"errors": [error]}).encode()


def spoil_writes(proxy, intercept):
    proxy.intercept = lambda call, forward: (
        intercept(forward) if call.startswith(WRITES) else forward()
    )


def queries(proxy):
    return [call for call in proxy.calls if "allocation_candidates" in call]


# Ordinary requests


def test_an_ordinary_request_costs_one_write(start, providers, proxy):
    [instance] = builders.new_uuids(1)
    [(first, alternate)] = start("a", "b").decide(uuids=[instance], alternates=True).selections

    assert sorted(proxy.calls) == [WHO_IS_DISABLED, f"PUT /allocations/{instance}"]
    assert providers.held_by(instance) == {"a": SMALL}
    assert first.allocation_request["allocations"] == {uuid_of("a"): {"resources": SMALL}}
    assert alternate.allocation_request["mappings"] == {"": [uuid_of("b")]}


def test_many_instances_share_a_write(start, providers, proxy):
    instances = builders.new_uuids(4)
    hosts = start("a", "b").select(uuids=instances)

    assert sorted(proxy.calls) == [WHO_IS_DISABLED, "POST /allocations"]
    assert [providers.held_by(each) for each in instances] == [{host: SMALL} for host in hosts]


def test_a_rebuild_or_a_call_with_no_uuids_writes_nothing(start, proxy):
    worker, hints = start(), {"_nova_check_type": ["rebuild"]}
    worker.host("a", instances=["vm"])
    assert worker.select(uuids=["vm"], force_hosts=["a"], scheduler_hints=hints) == ["a"]
    assert worker.selector.select(worker.reader.read(builders.spec(), None, False)).selections
    assert proxy.calls == [WHO_IS_DISABLED]


@pytest.mark.parametrize("fault", ["full", "no provider", "no uuid", "step size"])
def test_a_refusal_tries_the_next_host(start, providers, fault):
    worker, [instance] = start("b", "c"), builders.new_uuids(1)
    worker.report(builders.report("a", uuid=None if fault == "no uuid" else uuid_of("a")))
    if fault == "full":
        providers.add("a")
        providers.allocate(a={"VCPU": 16})
    elif fault == "step size":
        providers.add("a", BASIC | {"DISK_GB": {"total": 1000, "step_size": 7}})

    [selections] = worker.decide(uuids=[instance], alternates=True).selections

    assert [each.host for each in selections] == ["b", "c"]
    assert providers.held_by(instance) == {"b": SMALL}
    assert [claim.host for claim in worker.cache.claims] == ["b"]


def test_a_host_keeps_the_instances_that_it_has_room_for(start, providers):
    worker, instances = start(), builders.new_uuids(6)
    worker.host("a", BASIC | {"VCPU": 2})
    worker.host("b", BASIC | {"VCPU": 4})

    hosts = worker.select(uuids=instances)

    assert sorted(hosts) == list("aabbbb")
    assert [providers.held_by(each) for each in instances] == [{host: SMALL} for host in hosts]


def test_a_shortfall_gives_everything_back(start, providers):
    worker = start()
    worker.host("a", BASIC | {"VCPU": 2})

    assert "Placement" in worker.refusal(3)
    assert (providers.consumers(), worker.claims) == (set(), 0)


def test_after_many_refusals_placement_is_asked_where_there_is_room(start, proxy):
    worker = start("z")
    worker.report(*(builders.report(f"h{n}", uuid=str(uuid.uuid4())) for n in range(40)))

    assert worker.select() == ["z"]
    assert len(queries(proxy)) == 1
    assert len(proxy.calls) < 40


def test_a_host_that_was_just_disabled_is_neither_chosen_nor_an_alternate(start, providers):
    worker = start("a", "b", "c", "d")
    for name in "ac":
        providers.set(name, "traits", ["COMPUTE_STATUS_DISABLED"])

    [selections] = worker.decide(alternates=True).selections

    assert [each.host for each in selections] == ["b", "d"]
    assert "Placement removed" in worker.refusal(force_hosts=["a"])
    assert [providers.held_by(each) for each in providers.consumers()] == [{"b": SMALL}]
    assert [
        each.host for each in worker.decide(force_hosts=["b", "c"], alternates=True).selections[0]
    ] == ["b"]


# What a claim's end does to its allocation, and the reverse


def end_claims(worker, instances, how):
    if how == "release":
        worker.placement.release(instances)
    else:
        worker.wait(worker.conf.ledger.claim_ttl + 1)
        wait_for_cleanup()
    assert worker.claims == 0


@pytest.mark.parametrize("how", ["release", "expiry"])
def test_only_what_our_client_took_is_given_back(start, providers, how):
    worker = start("a", "b")
    ours, twice, conductors, taken_over, joined = instances = builders.new_uuids(5)
    live = providers.allocate(a={"VCPU": 3})
    worker.select(uuids=[conductors, joined], force_hosts=["a"])
    worker.select(uuids=[ours, twice, taken_over, joined], force_hosts=["a"], is_from_client=True)
    worker.select(uuids=[twice, live], ignore_hosts=["a"], is_from_client=True)
    worker.select(uuids=[taken_over], force_hosts=["a"])

    end_claims(worker, [*instances, live], how)

    assert providers.consumers() == {conductors, taken_over, joined, live}
    assert providers.held_by(live) == {"a": {"VCPU": 3}}


def test_an_allocation_that_somebody_has_rewritten_is_not_given_back(start, providers):
    worker, [instance] = start("a"), builders.new_uuids(1)
    worker.select(uuids=[instance], is_from_client=True)
    path = f"/allocations/{instance}"
    providers.api("PUT", path, providers.api("GET", path) | {"consumer_type": "INSTANCE"})

    end_claims(worker, [instance], "release")

    assert providers.held_by(instance) == {"a": SMALL}


def test_a_claim_ends_with_an_allocation_that_no_report_has_shown(start, providers):
    worker, (aborted, building) = start("a"), builders.new_uuids(2)
    worker.select(uuids=[aborted, building])
    worker.selector.select(worker.reader.read(builders.spec(), None, False))
    providers.api("DELETE", f"/allocations/{aborted}")

    worker.wait(30)

    wait_until(lambda: worker.claims == 2)
    assert not worker.cache.claims.of_instance(aborted)


@pytest.mark.parametrize(
    ("rival", "outcome"), [("fails", None), ("lands", NoValidHost), ("hangs", SchedulerUnavailable)]
)
def test_room_that_an_attempt_may_yet_give_up_is_waited_for(
    start, proxy, monkeypatch, rival, outcome
):
    worker, may_go_on = start("a"), threading.Event()
    if rival == "hangs":
        monkeypatch.setattr(claims, "CONTENTION_SECONDS", 0.2)

    def hold(forward):
        proxy.intercept = lambda _, forward: forward()
        may_go_on.wait(DEADLINE)
        return (503, b"") if rival == "fails" else forward()

    spoil_writes(proxy, hold)
    with ThreadPoolExecutor() as pool:
        pool.submit(worker.select, memory_mb=10_000)
        wait_until(lambda: worker.claims)
        assert "MEMORY_MB" in worker.refusal(memory_mb=20_000)
        waiting = pool.submit(worker.select, memory_mb=10_000)
        wait_until(lambda: waiting.done() if rival == "hangs" else len(proxy.calls) > 4)
        may_go_on.set()
        assert isinstance(waiting.exception(), outcome or type(None))


# Instances that hold something already


def test_an_evacuation_keeps_its_source(start, providers):
    worker = start("a", "b")
    instance = providers.allocate(a={"VCPU": 3})

    [[selection]] = worker.decide(uuids=[instance], ignore_hosts=["A"]).selections

    assert providers.held_by(instance) == {"a": {"VCPU": 3}, "b": SMALL}
    assert list(selection.allocation_request["allocations"]) == [uuid_of("b")]


def test_a_repeated_request_is_claimed_once(start, providers):
    worker, instances = start("a", "b"), builders.new_uuids(2)
    hosts = worker.select(uuids=instances)
    assert worker.select(uuids=instances) == hosts

    worker.aggregate("zone", ["b"], availability_zone="east")
    assert worker.select(uuids=instances, availability_zone="east") == ["b", "b"]
    # Either answer may be the one that a caller heard, until a report tells.
    assert [providers.held_by(each) for each in instances] == [
        {"a": SMALL, "b": SMALL},
        {"b": SMALL},
    ]
    worker.report(builders.report("b", uuid=uuid_of("b"), instances=instances))
    wait_until(lambda: [providers.held_by(each) for each in instances] == [{"b": SMALL}] * 2)


def test_a_consumer_that_keeps_changing_fails_the_request(start, proxy):
    worker = start("a", "b")
    spoil_writes(proxy, lambda _: conflict("consumer generation conflict"))
    with pytest.raises(AllocationUpdateFailed):
        worker.select()
    assert worker.claims == 0


# Outages


def test_contention_for_a_provider_is_retried_until_a_deadline(start, proxy, monkeypatch):
    worker = start("a", "b")
    spoil_writes(proxy, lambda forward: conflict("busy") if len(proxy.calls) < 4 else forward())
    assert worker.select() == ["a"]

    monkeypatch.setattr(placement, "CONTENTION_DEADLINE", 0.1)
    spoil_writes(proxy, lambda _: conflict("busy"))
    with pytest.raises(SchedulerUnavailable, match="too busy"):
        worker.select()


@pytest.mark.parametrize("hosts", [["a"], []], ids=["a full cache", "an empty cache"])
@pytest.mark.parametrize("answer", [(503, b"<html>"), (401, b"{}"), (409, b"<html>")])
def test_an_outage_is_not_an_empty_cloud(start, proxy, hosts, answer):
    worker = start(*hosts)
    proxy.intercept = lambda *_: answer
    with pytest.raises(SchedulerUnavailable, match=r"^Placement is unavailable\.$"):
        worker.select()
    assert worker.claims == 0


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("lands", [False, True])
def test_a_brief_outage_of_any_call_is_ridden_out(
    start, providers, proxy, monkeypatch, lands, count
):
    worker, instances, seen = start(), builders.new_uuids(count), set()
    add_gpus(worker, "a", count=count)
    monkeypatch.setattr(retry, "OUTAGE_SECONDS", DEADLINE)

    def fail_once(call, forward):
        if call in seen:
            return forward()
        seen.add(call)
        if lands:
            forward()
        return 503, b""

    proxy.intercept = fail_once
    worker.select(uuids=instances, extra_specs={"resources:VGPU": "1"}, is_from_client=True)

    assert [len(providers.held_by(each)) for each in instances] == [2] * count
    end_claims(worker, instances, "release")
    assert not providers.consumers()


class LateWrite:
    """Holds the first write until the worker has given up on it and looked for it in vain."""

    def __init__(self, proxy):
        self.may_land, self.has_landed = threading.Event(), threading.Event()
        self._proxy = proxy
        self.is_first = True
        proxy.intercept = self._intercept

    def wait_for_a_look(self):
        wait_until(lambda: self._proxy.calls[-1].startswith("GET /allocations"))

    def land(self):
        self.wait_for_a_look()
        self.may_land.set()
        assert self.has_landed.wait(DEADLINE)

    def _intercept(self, call, forward):
        if not (call.startswith(WRITES) and self.is_first):
            return forward()
        self.is_first = False
        self.may_land.wait(DEADLINE)
        assert forward()[0] == 204
        self.has_landed.set()
        return 504, b""


def test_a_write_that_lands_after_its_time_out_is_taken_back(start, providers, proxy):
    worker, late = start("a", timeout=1), LateWrite(proxy)
    with pytest.raises(SchedulerUnavailable):
        worker.select(2)

    late.land()

    wait_until(lambda: not providers.consumers())
    assert worker.claims == 0


@pytest.fixture
def restart(start, proxy, tmp_path, monkeypatch):
    """A write times out, its worker stops, and the write lands. Returns the next worker."""
    monkeypatch.setattr(cleanup, "HEAD_START_SECONDS", 0)
    url = f"sqlite:///{tmp_path / 'ledger'}"

    def restart(instance):
        first, late = start("a", timeout=1, ledger_url=url), LateWrite(proxy)
        with pytest.raises(SchedulerUnavailable):
            first.select(uuids=[instance])
        late.wait_for_a_look()
        first.stop_watching()
        wait_for_cleanup()
        late.land()
        return start(ledger_url=url)

    return restart


def test_a_late_write_is_taken_back_after_a_restart(restart, providers):
    [instance] = builders.new_uuids(1)
    worker = restart(instance)
    assert providers.held_by(instance) == {"a": SMALL}

    worker.hear_of("a")
    worker.wait(1)

    wait_for_cleanup()
    assert (providers.consumers(), len(worker.cache.watches)) == (set(), 0)


def test_a_worker_that_restarts_waits_to_hear_whether_the_instance_runs(restart, providers):
    [instance] = builders.new_uuids(1)
    worker = restart(instance)
    worker.wait(1)
    wait_for_cleanup()
    assert len(worker.cache.watches) == 1

    worker.hear_of("a", instances=[instance])
    worker.wait(1)

    wait_for_cleanup()
    assert (providers.held_by(instance), len(worker.cache.watches)) == ({"a": SMALL}, 0)


def test_an_evacuation_whose_answer_is_lost_is_left_with_its_source(start, providers, proxy):
    worker = start("a", "b")
    instance = providers.allocate(a=SMALL)

    def lose_the_success(call, forward):
        answer = forward()
        if answer[0] == 204:
            proxy.intercept = lambda _, forward: forward()
            return 504, b""
        return answer

    proxy.intercept = lose_the_success
    with pytest.raises(SchedulerUnavailable):
        worker.select(uuids=[instance], ignore_hosts=["a"])

    wait_until(lambda: providers.held_by(instance) == {"a": SMALL})


def test_the_same_claim_made_since_by_another_worker_is_left_alone(start, providers, proxy):
    worker, [instance] = start("a"), builders.new_uuids(1)
    spoil_writes(proxy, lambda _: (504, b""))
    with pytest.raises(SchedulerUnavailable):
        worker.select(uuids=[instance])

    worker.scheduler.select(worker.request(uuids=[instance]))
    providers.allocate(instance, a=SMALL)
    proxy.calls.clear()
    proxy.intercept = lambda _, forward: forward()

    wait_until(lambda: len(proxy.calls) >= 3)
    assert set(proxy.calls) == {f"GET /allocations/{instance}"}
    assert providers.held_by(instance) == {"a": SMALL}


@pytest.mark.parametrize("lands", [False, True])
def test_a_call_that_fails_slowly_leaves_its_retry_the_claim_and_the_allocation(
    start, providers, proxy, lands
):
    worker, [instance], retries = start("a", "b"), builders.new_uuids(1), []

    def retry_and_then_fail(forward):
        proxy.intercept = lambda _, forward: forward()
        if lands:
            forward()
        retries.extend(worker.select(uuids=[instance]))
        return 504, b""

    spoil_writes(proxy, retry_and_then_fail)
    with pytest.raises(SchedulerUnavailable):
        worker.select(uuids=[instance])

    wait_for_cleanup()
    assert (retries, worker.claims, providers.held_by(instance)) == (["a"], 1, {"a": SMALL})


def test_a_retry_gets_the_last_device_again(start, providers):
    worker, [instance] = start(), builders.new_uuids(1)
    add_gpus(worker, "a")
    request = {"uuids": [instance], "extra_specs": {"resources:VGPU": "1"}}
    assert worker.decide(**request).selections == worker.decide(**request).selections
    assert providers.held_by(instance) == {"a": SMALL, "a-gpu0": {"VGPU": 1}}


@pytest.fixture
def together(proxy, monkeypatch):
    """Makes calls that all wait behind an earlier write. Returns each one's hosts, or its error."""
    monkeypatch.setattr(shared_writes, "_LANES", 1)
    monkeypatch.setattr(batcher, "GATHER_SECONDS", DEADLINE)

    def make(worker, calls, on_shared_write=lambda forward: forward()):
        is_gathered, writes = threading.Event(), worker.placement._shared_writes._batcher
        submitted, submit = [], writes.submit
        monkeypatch.setattr(writes, "submit", lambda *args: (submit(*args), submitted.append(1))[0])

        def intercept(call, forward):
            is_gathered.wait(DEADLINE if call.startswith(WRITES) else 0)
            return on_shared_write(forward) if call == "POST /allocations" else forward()

        proxy.intercept = intercept
        with ThreadPoolExecutor(len(calls) + 1) as threads:
            threads.submit(worker.select, force_hosts=["first"])
            wait_until(lambda: any(call.startswith(WRITES) for call in proxy.calls))
            del proxy.calls[:]
            outcomes = [threads.submit(worker.select, **call) for call in calls]
            wait_until(lambda: len(submitted) > len(calls))
            is_gathered.set()
        return [each.exception() or each.result() for each in outcomes]

    return make


def boots_on(hosts):
    return [{"uuids": builders.new_uuids(1), "force_hosts": [host]} for host in hosts]


def writes(proxy):
    return [call.split()[0] for call in proxy.calls if call.startswith(WRITES)]


def test_calls_that_wait_together_share_one_write(start, providers, proxy, together):
    calls = boots_on("aaabbc")
    assert together(start("first", *"abc"), calls) == [[host] for host in "aaabbc"]
    assert writes(proxy) == ["POST"]
    assert [providers.held_by(*x["uuids"]) for x in calls] == [{host: SMALL} for host in "aaabbc"]


@pytest.mark.parametrize("fault", ["full", "no provider"])
def test_a_call_that_is_refused_in_a_shared_write_fails_alone(start, providers, together, fault):
    worker, calls = start("first", "a", "c"), boots_on("abc")
    worker.report(builders.report("b", uuid=uuid_of("b")))
    if fault == "full":
        providers.add("b")
        providers.allocate(b={"VCPU": 16})

    a, b, c = together(worker, calls)

    assert (a, c) == (["a"], ["c"]) and isinstance(b, NoValidHost)
    assert [providers.held_by(*x["uuids"]) for x in calls] == [{"a": SMALL}, {}, {"c": SMALL}]
    assert sorted(claim.host for claim in worker.cache.claims) == ["a", "c", "first"]


def test_an_evacuation_in_a_shared_write_keeps_its_source(start, providers, together):
    worker, calls = start("first", "a", "b"), boots_on("ab")
    providers.add("dead")
    providers.allocate(*calls[1]["uuids"], dead=SMALL)

    assert together(worker, calls) == [["a"], ["b"]]
    assert providers.held_by(*calls[1]["uuids"]) == {"dead": SMALL, "b": SMALL}


def test_two_attempts_for_one_instance_never_share_a_write(start, providers, proxy, together):
    [call] = boots_on("a")
    assert together(start("first", "a"), [call, call]) == [["a"], ["a"]]
    assert "POST" not in writes(proxy) and providers.held_by(*call["uuids"]) == {"a": SMALL}


@pytest.mark.parametrize("has_arrived", [True, False])
def test_after_a_shared_write_with_no_answer_each_call_finds_out_alone(
    start, providers, proxy, together, monkeypatch, has_arrived
):
    worker, calls = start("first", "a", "b"), boots_on("ab")
    monkeypatch.setattr(retry, "OUTAGE_SECONDS", DEADLINE)

    outcomes = together(worker, calls, lambda forward: (has_arrived and forward(), (502, b""))[1])

    assert outcomes == [["a"], ["b"]] and writes(proxy) == ["POST", "PUT", "PUT"]
    assert [providers.held_by(*x["uuids"]) for x in calls] == [{"a": SMALL}, {"b": SMALL}]


def test_a_shared_write_that_arrived_is_taken_back_if_its_calls_have_failed(
    start, providers, together
):
    worker, calls = start("first", "a", "b"), boots_on("ab")

    outcomes = together(worker, calls, lambda forward: (forward(), (502, b""))[1])

    assert list(map(type, outcomes)) == [SchedulerUnavailable] * 2
    wait_until(lambda: not any(providers.held_by(*call["uuids"]) for call in calls))
    assert [claim.host for claim in worker.cache.claims] == ["first"]


def test_a_shared_write_that_clashes_with_another_workers_is_not_repeated(start, proxy, together):
    clash = conflict("Inventory and/or allocations changed")
    assert together(start("first", "a", "b"), boots_on("ab"), lambda _: clash) == [["a"], ["b"]]
    assert writes(proxy) == ["POST", "PUT", "PUT"]


def test_a_slow_claim_holds_up_no_other(start, proxy):
    worker, late = start("a", "b"), LateWrite(proxy)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(worker.select)
        wait_until(lambda: not late.is_first)
        assert worker.select() == ["b"]
        assert not slow.done()
        late.may_land.set()


# Nested and sharing providers


def add_gpus(worker, name, count=1):
    worker.host(name, inventories={"VGPU": {"total": count}}, traits=[marks.indirect("VGPU")])
    for number in range(count):
        worker.providers.add(f"{name}-gpu{number}", {"VGPU": 1}, [f"CUSTOM_GPU{number}"], name)


def test_a_resource_of_a_child_provider_is_claimed_there(start, providers, proxy):
    worker, instances = start("a"), builders.new_uuids(2)
    add_gpus(worker, "b", count=2)
    assert worker.select() == ["a"]
    assert not queries(proxy)

    assert worker.select(uuids=instances, extra_specs={"resources:VGPU": "1"}) == ["b", "b"]

    held = sorted(map(providers.held_by, instances), key=sorted)
    assert held == [{"b": SMALL, f"b-gpu{number}": {"VGPU": 1}} for number in range(2)]
    assert len(queries(proxy)) == 1


def test_a_ports_group_is_mapped_to_its_provider_on_alternates_too(start):
    worker = start()
    add_gpus(worker, "a", count=1)
    add_gpus(worker, "b", count=2)
    add_gpus(worker, "c", count=2)
    port = {"requester_id": "port", "resources": {"VGPU": 1}, "required_traits": ["CUSTOM_GPU1"]}

    [selections] = worker.decide(requested_resources=[port], alternates=True).selections

    mapped = [each.allocation_request["mappings"]["port"] for each in selections]
    assert mapped == [[uuid_of("b-gpu1")], [uuid_of("c-gpu1")]]


def test_shared_disk_is_claimed_on_the_sharing_provider(start, providers):
    worker, [instance] = start(), builders.new_uuids(1)
    worker.host("a", {"VCPU": 4, "MEMORY_MB": 4096}, traits=[marks.indirect("DISK_GB")])
    providers.add("ceph", {"DISK_GB": 100}, ["MISC_SHARES_VIA_AGGREGATE"])
    for name in ("a", "ceph"):
        providers.set(name, "aggregates", [uuid_of("storage")])

    worker.select(uuids=[instance])

    assert providers.held_by(instance) == {
        "a": {"VCPU": 1, "MEMORY_MB": 1024},
        "ceph": {"DISK_GB": 10},
    }


def test_a_pinned_guest_falls_back_to_vcpu_among_candidates_too(start, providers):
    worker, [instance] = start(), builders.new_uuids(1)
    add_gpus(worker, "a")
    worker.select(
        uuids=[instance], extra_specs={"resources:VGPU": "1", "hw:cpu_policy": "dedicated"}
    )
    assert providers.held_by(instance)["a"] == SMALL


@pytest.mark.parametrize("host", ["a", "b", "c"])
def test_the_only_fit_host_is_found_beyond_the_limit_on_candidates(start, host):
    worker = start(max_placement_results=1)
    for name in "abc":
        add_gpus(worker, name)
    assert worker.select(extra_specs={"resources:VGPU": "1"}, force_hosts=[host]) == [host]


THREE_GPUS = {f"resources{n}:VGPU": "1" for n in (1, 2, 3)} | {"group_policy": "isolate"}


@pytest.mark.parametrize("shares_disk", [False, True])
def test_placements_own_limit_on_candidates_hides_no_host(start, providers, proxy, shares_disk):
    """Each host has 120 candidates, and Placement gives 100."""
    worker, hosts = start(), "abc"
    for host in hosts:
        providers.add(host, {"VCPU": 4, "MEMORY_MB": 4096} if shares_disk else BASIC)
        for number in range(6):
            providers.add(f"{host}-gpu{number}", {"VGPU": 1}, parent=host)
    if shares_disk:
        providers.add("ceph", {"DISK_GB": 100}, ["MISC_SHARES_VIA_AGGREGATE"])
        for name in (*hosts, "ceph"):
            providers.set(name, "aggregates", [uuid_of("storage")])
    worker.hear_of(*hosts)

    [[named]] = worker.decide(extra_specs=THREE_GPUS, force_hosts=["c"]).selections
    [query] = queries(proxy)
    assert named.host == "c" and "in_tree" in query
    assert named.allocation_request["mappings"].keys() == {"", "1", "2", "3"}

    assert sorted(worker.select(3, extra_specs=THREE_GPUS, ignore_hosts=["a"])) == list("bbc")
    [[one]] = worker.decide(extra_specs={"resources:VGPU": "1"}, force_hosts=["a"]).selections
    assert one.allocation_request["mappings"].keys() == {""}


def test_zones_and_tenants_follow_placements_membership_and_are_sent_to_it(start, providers, proxy):
    worker = start(limit_tenants_to_placement_aggregate=True)
    for name, aggregates in {"a": ["own"], "b": ["east"], "c": ["east", "own"]}.items():
        add_gpus(worker, name)
        providers.set(name, "aggregates", list(map(uuid_of, aggregates)))
        worker.hear_of(name, placement_zones=["east"] if "east" in aggregates else [])
    worker.aggregate(uuid_of("east"), ["a"], availability_zone="east")
    worker.aggregate(uuid_of("own"), ["b"], filter_tenant_id="project")

    assert [each.host for each in worker.explain().ranking] == ["a", "c"]
    assert worker.select(availability_zone="east", extra_specs={"resources:VGPU": "1"}) == ["c"]
    [query] = queries(proxy)
    assert all(f"member_of=in:{uuid_of(name)}" in query for name in ("east", "own"))


@pytest.mark.parametrize(
    ("specs", "each"),
    [
        ({"resources1:CUSTOM_WIDGET": "3", "trait1:CUSTOM_BLUE": "required"}, 1),
        ({"resources:CUSTOM_WIDGET": "5"}, 0),
        ({"resources:CUSTOM_WIDGET": "3"}, 2),
        ({"resources:CUSTOM_WIDGET": "1", "trait:CUSTOM_BLUE": "forbidden"}, 4),
    ],
)
def test_capacity_and_explain_see_each_child_provider(start, providers, specs, each):
    worker = start()
    for host in "ab":
        providers.add(host)
        for colour in ("RED", "BLUE"):
            providers.add(host + colour, {"CUSTOM_WIDGET": 4}, [f"CUSTOM_{colour}"], host)
    worker.hear_of("a", "b")

    assert worker.capacity(extra_specs=specs) == 2 * each
    assert len(worker.explain(extra_specs=specs).ranking) == (2 if each else 0)
    if each:
        worker.select(2 * each - 1, extra_specs=specs)
        assert worker.capacity(extra_specs=specs) == 1


def most_at_once(ways, free):
    """By trying every choice of Placement's own candidates."""
    if not ways:
        return 0
    left = {key: amount - ways[0].get(key, 0) for key, amount in free.items()}
    with_first = 1 + most_at_once(ways, left) if min(left.values()) >= 0 else 0
    return max(with_first, most_at_once(ways[1:], free))


@pytest.mark.parametrize("seed", range(3))
def test_capacity_agrees_with_placements_candidates(start, providers, proxy, seed):
    rng, worker, free = random.Random(seed), start(), {}
    classes, traits = ["VGPU", "SRIOV_NET_VF"], ["HW_NIC_SRIOV", "HW_GPU_API_VULKAN"]
    providers.add("0")
    for name in "123":
        resource_usage = {
            resource: {"total": rng.randint(2, 5), "max_unit": rng.randint(2, 4)}
            for resource in rng.sample(classes, rng.choice([1, 2, 2]))
        }
        parent = str(rng.randrange(int(name)))
        providers.add(name, resource_usage, rng.sample(traits, rng.randint(0, 2)), parent)
        free |= {
            (uuid_of(name), resource): amounts["total"]
            for resource, amounts in resource_usage.items()
        }
    worker.hear_of("0")

    counts = set()
    for _ in range(20):
        specs, suffixes = {"group_policy": rng.choice(["none", "isolate"])}, ["", "1", "2"]
        for suffix in (chosen := rng.sample(suffixes, rng.randint(1, 3))):
            specs[f"resources{suffix}:{rng.choice(classes)}"] = str(rng.choice([1, 1, 2, 3]))
            specs[f"trait{suffix}:{rng.choice(traits)}"] = rng.choice(
                ["required", "forbidden", *"---"]
            )
        main = next((key for key in specs if key.startswith("resources:")), "")
        if any(main.replace(":", f"{suffix}:") in specs for suffix in "12"):
            specs["group_policy"] = "none"  # or Placement 16 overstates the amounts
        subtrees = [["1", "2"]] if {"1", "2"} <= set(chosen) and rng.random() < 0.5 else []
        fields = {"extra_specs": specs, "request_level_params": {"same_subtree": subtrees}}
        query = list(candidates._query(worker.request(**fields).granular))
        found = map(
            placement.allocations_of, placement.Placement(worker.conf).candidates(query, None)
        )
        ways = [{(p, x): n for p in way for x, n in way[p].items()} for way in found]

        counts.add(count := worker.capacity(**fields))
        assert count == most_at_once(ways, free), fields
    assert len(counts) > 2


def test_a_trait_that_placement_does_not_know_is_named(start):
    worker = start()
    add_gpus(worker, "a")
    specs = {"resources1:VGPU": "1", "trait1:CUSTOM_TYPO": "required"}
    assert "CUSTOM_TYPO" in worker.refusal(extra_specs=specs)


@pytest.mark.parametrize("free_cell", [0, 1])
def test_pci_in_placement_takes_novas_device_that_is_beside_the_guest(
    start, providers, proxy, free_cell
):
    worker, [instance] = start(), builders.new_uuids(1)
    traits = ["OWNER_NOVA", marks.DECLARES_OWNER]
    providers.add("a", traits=["OWNER_NOVA"])
    providers.add("foreign", {"CUSTOM_CARD": 1}, parent="a")
    for cell in (0, 1):
        providers.add(f"card{cell}", {"CUSTOM_CARD": 1}, ["OWNER_NOVA"], "a")
    hardware = {
        "numa_cells": [
            {"id": cell, "cpuset": [cell], "memory": 8192 if cell == free_cell else 512}
            for cell in (0, 1)
        ],
        "pci_device_pools": [{"count": 1, "numa_node": cell} for cell in (0, 1)],
        marks.PCI_PROVIDER_CELLS: {uuid_of(f"card{cell}"): cell for cell in (0, 1)},
        "inventories": {"CUSTOM_CARD": {"total": 3}},
    }
    worker.report(builders.report("a", uuid=uuid_of("a"), traits=traits, **hardware))
    alias = {"count": 1, "spec": [{}], "alias_name": "card", "request_id": uuid_of("request")}

    worker.select(
        uuids=[instance],
        extra_specs={"hw:numa_nodes": "1"},
        pci_requests={"requests": [alias]},
        requested_resources=[
            {"requester_id": f"{alias['request_id']}-0", "resources": {"CUSTOM_CARD": 1}}
        ],
    )

    assert providers.held_by(instance).keys() == {"a", f"card{free_cell}"}
    assert f"required{alias['request_id']}-0=OWNER_NOVA" in queries(proxy)[0]


# Neutron


@pytest.fixture
def routed(cloud, start, providers):
    """Network `routed` has a segment on host b and one on c. Network `flat` has none."""
    worker = start("a", "b", query_placement_for_routed_network_aggregates=True)
    worker.host("c", traits=["COMPUTE_REMOTE_MANAGED_PORTS"])
    subnets = {"plain": {"network_id": "flat"}}
    subnets["lost"] = {"network_id": "broken", "segment_id": uuid_of("nowhere")}
    for host in "bc":
        providers.add(f"segment-{host}", {"IPV4_ADDRESS": 10})
        providers.set(f"segment-{host}", "aggregates", [uuid_of(f"rack-{host}")])
        worker.aggregate(uuid_of(f"rack-{host}"), [host])
        subnets[host] = {"network_id": "routed", "segment_id": uuid_of(f"segment-{host}")}
    ports = {
        "addressed": {"network_id": "routed", "fixed_ips": [{"subnet_id": "c"}]},
        "deferred": {"network_id": "routed", "fixed_ips": []},
        "smart": {"network_id": "flat", "fixed_ips": [], "binding:vnic_type": "remote-managed"},
    }
    cloud.stub.neutron = {"subnets": subnets, "ports": ports}
    return worker


@pytest.mark.parametrize(
    ("networks", "hosts"),
    [
        ([{"network_id": "none"}], "abc"),
        ([{"network_id": "flat"}], "abc"),
        ([{"network_id": "routed"}], "bc"),
        ([{"port_id": "deferred"}], "bc"),
        ([{"network_id": "routed"}, {"port_id": "addressed"}], "c"),
        ([{"port_id": "smart"}], "c"),
    ],
)
def test_networks_narrow_the_hosts(routed, networks, hosts):
    [selections] = routed.decide(requested_networks=networks, alternates=True).selections
    assert [each.host for each in selections] == list(hosts)


def test_a_network_fault_is_named(routed):
    assert "has no aggregate" in routed.refusal(requested_networks=[{"network_id": "broken"}])
    with pytest.raises(NoValidHost, match="port gone does not exist"):
        routed.select(requested_networks=[{"port_id": "gone"}])


def test_the_solvers_batch_is_claimed_round_a_refusal(start, providers):
    worker, instances = start("b", "c", driver="solver_scheduler"), builders.new_uuids(4)
    worker.report(builders.report("a", uuid=uuid_of("a")))  # Placement has no such provider
    hosts = worker.select(uuids=instances)

    assert set(hosts) == {"b", "c"}
    assert [providers.held_by(each) for each in instances] == [{host: SMALL} for host in hosts]
