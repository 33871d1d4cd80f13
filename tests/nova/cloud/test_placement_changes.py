"""The bridge notices changes in a real Placement, also those that raise no generation."""

import json
import time

import pytest

from scheduler_worker.openstack.bridge import storm
from scheduler_worker.openstack.bridge.provider_cache import ProviderCache
from scheduler_worker.openstack.placement.api import Placement
from tests.nova.cloud.settings import endpoint, uuid_of
from tests.support.builders import load_conf
from tests.support.waiting import wait_until

ISOLATED = uuid_of("isolated")


@pytest.fixture(scope="module")
def cloud(new_cloud):
    cloud = new_cloud()
    cloud.start_placement()
    return cloud


@pytest.fixture
def providers(providers):
    providers.add("host", {"VCPU": 4, "MEMORY_MB": 64})
    return providers


def follow(cloud, audit_interval=3600):
    """Returns a provider cache, and a function that updates it and gives the host's fields."""
    placement = Placement(load_conf({"placement": endpoint(cloud.placement.url)}))
    cache = ProviderCache(placement, 0, audit_interval)
    cache.follow(uuid_of("host"), set(), {})

    def fields():
        cache.update()
        return cache.describe(uuid_of("host"))[0]

    fields()
    return cache, fields


def set_aggregates(cloud, name, *aggregates):
    """Sets them as the `openstack` client does at microversion 1.2, keeping the generation."""
    path = f"/resource_providers/{uuid_of(name)}"
    before = cloud.placement("GET", path)["generation"]
    body = json.dumps(aggregates)
    assert cloud.placement.send("PUT", f"{path}/aggregates", body, "placement 1.2")[0] == 200
    assert cloud.placement("GET", path)["generation"] == before


def test_a_node_that_joins_an_empty_aggregate_of_nova_is_noticed(cloud, providers):
    cache, fields = follow(cloud)
    cache.watch([ISOLATED, "no UUID, which Placement would refuse"])
    set_aggregates(cloud, "host", ISOLATED)
    wait_until(lambda: fields()["placement_aggregates"] == [ISOLATED])


def test_a_node_that_leaves_an_aggregate_is_noticed(cloud, providers):
    providers.set("host", "aggregates", [ISOLATED])
    _, fields = follow(cloud)
    assert fields()["placement_aggregates"] == [ISOLATED]
    set_aggregates(cloud, "host")
    wait_until(lambda: fields()["placement_aggregates"] == [])


def test_an_aggregate_that_nova_does_not_know_is_found_by_the_audit(cloud, providers):
    _, fields = follow(cloud, audit_interval=0)
    set_aggregates(cloud, "host", ISOLATED)
    wait_until(lambda: fields()["placement_aggregates"] == [ISOLATED])


def test_a_sharing_provider_that_joins_a_nodes_aggregate_is_noticed(cloud, providers):
    providers.add("ceph", {"DISK_GB": 100}, ["MISC_SHARES_VIA_AGGREGATE"])
    _, fields = follow(cloud)
    for name in "host", "ceph":
        set_aggregates(cloud, name, uuid_of("storage"))
    wait_until(lambda: fields()["inventories"]["DISK_GB"]["total"] == 100)


def test_the_use_of_a_sharing_provider_is_sent_with_one_of_its_nodes(cloud, providers):
    providers.add("other", {"VCPU": 4, "MEMORY_MB": 64})
    providers.add("ceph", {"DISK_GB": 100}, ["MISC_SHARES_VIA_AGGREGATE"])
    for name in "host", "other", "ceph":
        set_aggregates(cloud, name, uuid_of("storage"))
    cache, _ = follow(cloud)
    cache.follow(uuid_of("other"), set(), {})
    cache.update()

    def news():
        pools = (x for node in cache.update() for x in cache.describe(node)[0]["shared_pools"])
        return [(pool["size"], pool["free"]) for pool in pools]

    consumer = providers.allocate(ceph={"DISK_GB": 70})
    cache.refresh()
    assert (news(), news()) == ([(100, 30)], [])
    cloud.placement("DELETE", f"/allocations/{consumer}")
    cache.refresh()
    assert news() == [(100, 100)]


@pytest.fixture
def in_a_storm(cloud, providers, monkeypatch):
    """The host has taken an instance, and the cache has put off reading it."""
    cache, fields = follow(cloud)
    monkeypatch.setattr(storm, "FEW_CHANGES", 0)
    monkeypatch.setattr(storm, "LONGEST_DELAY", 3600)
    consumer = providers.allocate(host={"VCPU": 1})
    changed_at = time.time()
    wait_until(lambda: fields() and uuid_of("host") in cache._put_off)
    assert fields()["consumers"] == [] and cache.describe(uuid_of("host"))[1] < changed_at

    def after_the_delay():
        cache._put_off._due = 0
        return fields()

    return cache, fields, after_the_delay, consumer


@pytest.mark.parametrize("reason", ["a refresh", "its cell"])
def test_a_node_that_was_put_off_is_read_at_once_if_there_is_a_reason(in_a_storm, reason):
    cache, fields, _, consumer = in_a_storm
    if reason == "a refresh":
        cache.refresh()
    else:
        cache.follow(uuid_of("host"), {consumer}, {})
    assert fields()["consumers"] == [consumer]


@pytest.mark.parametrize("change", ["none", "a trait", "its capacity", "a deletion"])
def test_a_node_is_put_off_only_while_it_does_nothing_but_fill(in_a_storm, providers, change):
    _, _, after_the_delay, consumer = in_a_storm
    assert after_the_delay()["consumers"] == []
    providers.allocate(host={"VCPU": 1})
    assert after_the_delay()["consumers"] == []

    if change != "none":
        providers.allocate(host={"MEMORY_MB": 1})
    if change == "a trait":
        providers.set("host", "traits", ["HW_CPU_X86_AVX"])
    elif change == "its capacity":
        providers.set("host", "inventories", {"VCPU": {"total": 8}, "MEMORY_MB": {"total": 64}})
    elif change == "a deletion":
        providers.api("DELETE", f"/allocations/{consumer}")
    assert after_the_delay()["consumers"]


def test_a_provider_that_gets_another_parent_is_noticed(cloud, providers):
    for child in "card", "port":
        providers.add(child, {"VGPU": 1}, parent="host")
    _, fields = follow(cloud)
    before = fields()["placement_providers"]
    moved = {"name": "port", "parent_provider_uuid": uuid_of("card")}
    cloud.placement("PUT", f"/resource_providers/{uuid_of('port')}", moved)
    wait_until(lambda: fields()["placement_providers"] != before)
