"""The worker's claims and pre-filters, against a real Placement behind a proxy."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler_worker import openstack
from scheduler_worker.model.errors import AllocationUpdateFailed, NoValidHost, SchedulerUnavailable
from scheduler_worker.openstack import marks, placement
from scheduler_worker.openstack.strays import Strays
from tests.nova.cloud.cloud import Cloud
from tests.nova.cloud.seeding import BASIC, Providers
from tests.nova.cloud.settings import endpoint, uuid_of
from tests.nova.cloud.web import Proxy
from tests.support import builders
from tests.support.waiting import DEADLINE, wait_until

SMALL = {"VCPU": 1, "MEMORY_MB": 1024, "DISK_GB": 10}
WRITES = ("PUT /allocations", "POST /allocations")


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("cloud"), "fake://") as cloud:
        cloud.start_placement()
        yield cloud


@pytest.fixture
def providers(cloud):
    providers = Providers(cloud.placement)
    providers.clear()
    return providers


@pytest.fixture
def proxy(cloud):
    with Proxy(cloud.placement) as proxy:
        yield proxy


class Worker(builders.Cloud):
    """Its hosts are alike, so they rank by name."""

    def __init__(self, providers, config):
        super().__init__(config=config)
        self.providers = providers
        self._select = openstack.wrap(self.conf, self.scheduler)

    def host(self, name, in_placement=BASIC, **report):
        self.providers.add(name, in_placement)
        self.report(builders.report(name, uuid=uuid_of(name), **report))

    def decide(self, *args, **fields):
        return self._select(self.request(*args, **fields))

    @property
    def claims(self):
        return self.scheduler.status()["claims"]


@pytest.fixture
def start(cloud, providers, proxy, monkeypatch):
    watches, watch = [], Strays.watch

    def watch_and_note(strays, writes):
        watches.append((strays, [write.instance_uuid for write in writes]))
        watch(strays, writes)

    def start_worker(*hosts, timeout=DEADLINE, **scheduler_options):
        config = {
            "placement": endpoint(proxy.url) | {"timeout": timeout},
            "neutron": endpoint(cloud.stub.url),
            "scheduler": scheduler_options,
        }
        worker = Worker(providers, config)
        for host in hosts:
            worker.host(host)
        return worker

    monkeypatch.setattr(Strays, "watch", watch_and_note)
    yield start_worker
    # Or they would go on calling the proxy's port after the test.
    for strays, instances in watches:
        strays.forget(instances)


def conflict(detail):
    error = {"code": "placement.concurrent_update", "detail": detail}
    return 409, json.dumps({"errors": [error]}).encode()


def queries(proxy):
    return [call for call in proxy.calls if "allocation_candidates" in call]


# Ordinary requests


def test_an_ordinary_request_costs_one_write(start, providers, proxy):
    [instance] = builders.new_uuids(1)
    [(first, alternate)] = start("a", "b").decide(uuids=[instance], alternates=True).selections

    assert proxy.calls == [f"PUT /allocations/{instance}"]
    assert providers.held_by(instance) == {"a": SMALL}
    assert first.allocation_request["allocations"] == {uuid_of("a"): {"resources": SMALL}}
    assert alternate.allocation_request["mappings"] == {"": [uuid_of("b")]}


def test_many_instances_share_a_write(start, providers, proxy):
    instances = builders.new_uuids(4)
    hosts = start("a", "b").select(uuids=instances)

    assert proxy.calls == ["POST /allocations"]
    assert [providers.held_by(each) for each in instances] == [{host: SMALL} for host in hosts]


def test_a_rebuild_or_a_call_with_no_uuids_leaves_placement_alone(start, proxy):
    worker = start("a")
    assert worker.select(scheduler_hints={"_nova_check_type": ["rebuild"]}) == ["a"]
    assert worker._select(worker.reader.read(builders.spec(), None, False)).selections
    assert proxy.calls == []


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
    assert [providers.held_by(each) for each in instances] == [{"b": SMALL}] * 2


def test_a_consumer_that_keeps_changing_fails_the_request(start, proxy):
    worker = start("a", "b")
    proxy.intercept = lambda call, forward: (
        conflict("consumer generation conflict") if call.startswith(WRITES) else forward()
    )
    with pytest.raises(AllocationUpdateFailed):
        worker.select()
    assert worker.claims == 0


# Outages


def test_contention_for_a_provider_is_retried_until_a_deadline(start, proxy, monkeypatch):
    worker = start("a", "b")
    proxy.intercept = lambda _, forward: conflict("busy") if len(proxy.calls) < 3 else forward()
    assert worker.select() == ["a"]

    monkeypatch.setattr(placement, "CONTENTION_DEADLINE", 0.1)
    proxy.intercept = lambda *_: conflict("busy")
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


class LateWrite:
    """Holds the first write until the worker has given up on it and looked for it in vain."""

    def __init__(self, proxy):
        self.may_land, self.has_landed = threading.Event(), threading.Event()
        self._proxy = proxy
        self._is_first = True
        proxy.intercept = self._intercept

    def land(self):
        wait_until(lambda: self._proxy.calls[-1].startswith("GET /allocations"))
        self.may_land.set()
        assert self.has_landed.wait(DEADLINE)

    def _intercept(self, call, forward):
        if not (call.startswith(WRITES) and self._is_first):
            return forward()
        self._is_first = False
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


def test_the_same_claim_made_since_by_another_worker_is_no_stray(start, providers, proxy):
    worker, [instance] = start("a"), builders.new_uuids(1)
    proxy.intercept = lambda *_: (504, b"")
    with pytest.raises(SchedulerUnavailable):
        worker.select(uuids=[instance])

    worker.scheduler.select(worker.request(uuids=[instance]))
    providers.allocate(instance, a=SMALL)
    proxy.calls.clear()
    proxy.intercept = lambda _, forward: forward()

    wait_until(lambda: len(proxy.calls) >= 3)
    assert set(proxy.calls) == {f"GET /allocations/{instance}"}
    assert providers.held_by(instance) == {"a": SMALL}


def test_a_slow_claim_holds_up_no_other(start, proxy):
    worker, late = start("a", "b"), LateWrite(proxy)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(worker.select)
        wait_until(lambda: proxy.calls)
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
    assert f"required{alias['request_id']}-0=OWNER_NOVA" in proxy.calls[0]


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
