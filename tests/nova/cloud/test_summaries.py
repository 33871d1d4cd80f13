"""What a bridge that starts learns from a real Placement's summaries, against what is so."""

import pytest

from scheduler_worker.openstack.bridge.provider_cache import ProviderCache
from scheduler_worker.openstack.placement.api import Placement
from tests.nova.cloud.cloud import Cloud
from tests.nova.cloud.seeding import BASIC
from tests.nova.cloud.settings import endpoint, placement_conf, uuid_of
from tests.support import builders
from tests.support.processes import write_config
from tests.support.waiting import wait_until

RACK, STORAGE = uuid_of("rack"), uuid_of("storage")
MOST_CANDIDATES = 6
OVERCOMMITTED = {
    "VCPU": {"total": 16, "max_unit": 16, "allocation_ratio": 4.0},
    "MEMORY_MB": {"total": 16384, "max_unit": 16384, "reserved": 513, "allocation_ratio": 1.5},
}


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("cloud"), "fake://") as cloud:
        limit = {"placement": {"max_allocation_candidates": MOST_CANDIDATES}}
        write_config(
            cloud.directory / "placement.conf", placement_conf(cloud.databases["placement"]), limit
        )
        cloud.start_placement()
        yield cloud


def loaded(proxy, hosts):
    cache = ProviderCache(
        Placement(builders.load_conf({"placement": endpoint(proxy.url)})), 0, 3600
    )
    cache.watch([RACK, STORAGE])
    for host in hosts:
        cache.follow(uuid_of(host), set(), BASIC)
    wait_until(cache.load)
    return cache


def described(cache, hosts):
    return {host: cache.describe(uuid_of(host))[0] for host in hosts}


def read_detail(cache):
    cache.refresh()
    wait_until(lambda: cache.update() is not None and cache.is_refreshed)


def as_a_worker_sees(host, fields):
    node = builders.Cloud(builders.report(host, **fields)).node(host)
    facts, usage = node.report.facts, node.resource_usage()
    room = {
        name: (int(each.free), min(each.max_unit, int(each.free))) for name, each in usage.items()
    }
    others = [
        (each.traits, [x.free for x in each.supplies]) for each in facts.placement_providers or ()
    ]
    return room, facts.traits, facts.placement_aggregates, sorted(others, key=repr)


def test_summaries_give_the_room_traits_and_aggregates_that_the_detail_does(providers, proxy):
    hosts = "plain", "gpu", "diskless", "metal"
    providers.add("plain", BASIC | OVERCOMMITTED, ["HW_CPU_X86_AVX"])
    providers.add("gpu")
    providers.add("card", {"VGPU": 4}, ["CUSTOM_FAST"], parent="gpu")
    providers.add("diskless", OVERCOMMITTED)
    providers.add("ceph", {"DISK_GB": 100}, ["MISC_SHARES_VIA_AGGREGATE"])
    providers.add("metal", {"CUSTOM_GOLD": 1})
    for name, aggregate in ("plain", RACK), ("diskless", STORAGE), ("ceph", STORAGE):
        providers.set(name, "aggregates", [aggregate])
    providers.allocate(plain={"VCPU": 3, "MEMORY_MB": 100})
    providers.allocate(gpu={"VCPU": 1}, card={"VGPU": 1})

    cache = loaded(proxy, hosts)
    summaries = described(cache, hosts)
    assert not [call for call in proxy.calls for host in hosts if uuid_of(host) in call]
    read_detail(cache)

    for host, detail in described(cache, hosts).items():
        assert summaries[host]["is_summary"] and "is_summary" not in detail
        assert as_a_worker_sees(host, summaries[host]) == as_a_worker_sees(host, detail)


def test_a_host_with_no_room_is_published_as_full_and_holds_up_nothing(providers, proxy):
    providers.add("full")
    providers.allocate(full={"MEMORY_MB": 16384})
    providers.set("full", "aggregates", [RACK])

    fields = described(loaded(proxy, ["full"]), ["full"])["full"]

    assert fields["is_summary"] and fields["placement_aggregates"] == [RACK]
    assert fields["inventories"]["MEMORY_MB"]["total"] == 0


@pytest.mark.parametrize("fault", ["cut short", "too slow"])
def test_hosts_that_the_summaries_leave_out_are_read_before_any_is_published(
    providers, proxy, fault
):
    hosts = [f"host{number}" for number in range(MOST_CANDIDATES + 2)]
    for host in hosts:
        providers.add(host)
    if fault == "too slow":
        proxy.intercept = lambda call, forward: (504, b"") if "candidates" in call else forward()

    fields = described(loaded(proxy, hosts), hosts).values()

    assert [each["inventories"]["MEMORY_MB"]["total"] for each in fields] == [16384] * len(hosts)
    assert (
        sum("is_summary" in each for each in fields)
        == {"cut short": MOST_CANDIDATES, "too slow": 0}[fault]
    )
