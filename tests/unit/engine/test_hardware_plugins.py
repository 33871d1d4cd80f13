"""The NUMA and PCI plug-ins in a whole scheduler, claims included."""

import pytest

from scheduler_worker.model.hardware import Networks, NumaLimits
from tests.support.builders import Cloud, new_uuids, report
from tests.support.hardware import cell, devices, pool

FILTERS = ["NUMATopologyFilter", "PciPassthroughFilter"]
PINNED = {"vcpus": 2, "extra_specs": {"hw:cpu_policy": "dedicated"}}
HUGE_PAGES = {"memory_mb": 1024, "extra_specs": {"hw:mem_page_size": "2MB"}}
DEVICE = {"pci_requests": [devices()]}


def numa_host(name, *cells, pools=None, **fields):
    return report(name, numa_cells=cells, pci_device_pools=pools, **fields)


def cloud_of(*reports, **options):
    return Cloud(*reports, enabled_filters=FILTERS, **options)


def room_for_two(name="a", **fields):
    return numa_host(name, cell(shared=8, dedicated=4, pages={4: 8192, 2048: 2048}), **fields)


@pytest.mark.parametrize(
    ("asked", "cause", "detail"),
    [
        (
            PINNED,
            "needs a NUMA cell with 2 dedicated CPUs and 1 GiB of RAM",
            "NUMATopologyFilter: NUMA cell 0 has too few free dedicated CPUs (0 of the 2 needed)",
        ),
        (
            HUGE_PAGES,
            "needs a NUMA cell with 1 shared CPU and 1 GiB of RAM in 2 MiB pages",
            "NUMATopologyFilter: NUMA cell 0 has 0 MiB of free pages that it can use, "
            "but the instance needs 1 GiB",
        ),
        (
            DEVICE,
            "needs 1 free PCI device (product_id=1520)",
            "PciPassthroughFilter: has 0 free PCI devices (product_id=1520), "
            "but the instance needs 1",
        ),
    ],
    ids=["pins", "pages", "devices"],
)
def test_a_later_request_sees_what_earlier_ones_claimed(asked, cause, detail):
    cloud = cloud_of(room_for_two(pools=[pool(2)]))
    assert cloud.select(**asked) == cloud.select(**asked) == ["a"]
    assert cause in cloud.refusal(**asked)
    assert cloud.why_not("a", **asked) == detail
    assert cloud.select() == ["a"]


@pytest.mark.parametrize("asked", [PINNED, HUGE_PAGES, DEVICE], ids=["pins", "pages", "devices"])
def test_a_failed_batch_gives_its_hardware_back(asked):
    cloud = cloud_of(*(room_for_two(name, pools=[pool(2)]) for name in "abcde"))
    assert "instance 11 of 11" in cloud.refusal(11, **asked)
    assert sorted(cloud.select(10, **asked)) == sorted("abcde" * 2)


def test_a_confirmed_claim_is_counted_once():
    cloud, uuids = cloud_of(room_for_two()), new_uuids(1)
    cloud.select(uuids=uuids, **PINNED)
    cloud.report(numa_host("a", cell(shared=8, dedicated=4, pinned=[2, 3]), instances=uuids))
    assert "instance 2 of 2" in cloud.refusal(2, **PINNED)
    assert cloud.select(**PINNED) == ["a"]


def test_a_claim_that_no_longer_fits_closes_the_node_to_such_requests_until_it_ends():
    cloud = cloud_of(room_for_two(pools=[pool(2)]))
    cloud.select(**PINNED)
    shrunk = numa_host("a", cell(shared=8, pages={4: 8192, 2048: 2048}), pools=[pool(2)])
    cloud.report(shrunk)
    for asked in (HUGE_PAGES, DEVICE):
        assert "holds a claim that no longer fits" in cloud.why_not("a", **asked)
    assert cloud.passing() == ["a"]
    cloud.wait(301)
    cloud.report(shrunk)
    assert cloud.passing(**HUGE_PAGES) == cloud.passing(**DEVICE) == ["a"]


def test_a_new_allocation_ratio_is_noticed():
    asked = {"vcpus": 2, "extra_specs": {"hw:numa_nodes": "1"}}
    busy = cell(shared=2, cpu_usage=2)
    cloud = cloud_of(*(numa_host(name, busy, cpu_allocation_ratio=1) for name in "abcd"))
    assert cloud.passing(**asked) == []
    cloud.report(numa_host("c", busy, cpu_allocation_ratio=2))
    assert cloud.passing(**asked) == ["c"]


def test_limits_carry_the_hosts_ratios_and_the_guests_networks():
    cloud = cloud_of(room_for_two(cpu_allocation_ratio=2.5))
    ((chosen,),) = cloud.decide(network_metadata={"physnets": ["p"]}, **PINNED).selections
    assert chosen.limits.numa_topology == NumaLimits(2.5, 1.0, Networks(frozenset("p")))
    ((plain,),) = cloud.decide().selections
    assert plain.limits.numa_topology is None


def test_a_pinned_guest_on_hosts_without_its_device_is_told_of_the_device():
    cloud, device = cloud_of(room_for_two()), "needs 1 free PCI device (product_id=1520)"
    assert f"({device} and a NUMA cell with" in cloud.refusal(**DEVICE, **PINNED)
    assert cloud.why_not("a", **DEVICE, **PINNED) == (
        "NUMATopologyFilter: has 0 free PCI devices (product_id=1520), but the instance needs 1"
    )


def test_the_numa_filter_minds_where_devices_sit():
    cells = cell(0, dedicated=2), cell(1, shared=2)
    near, far = (numa_host(name, *cells, pools=[pool(1, id)]) for id, name in enumerate("ab"))
    cloud = cloud_of(near, far)
    assert cloud.passing(**DEVICE) == ["a", "b"]
    assert cloud.passing(**DEVICE, **PINNED) == ["a"]
    assert cloud.why_not("b", **DEVICE, **PINNED) == (
        "NUMATopologyFilter: the NUMA cells with room cannot reach "
        "1 free PCI device (product_id=1520) under policy 'legacy'"
    )


def test_an_alias_in_the_flavor_asks_for_devices():
    alias = '{"name": "card", "vendor_id": "8086", "product_id": "1520"}'
    hosts = report("a"), numa_host("b", pools=[pool(2)]), numa_host("c", pools=[pool(1)])
    cloud = cloud_of(*hosts, config={"pci": {"alias": alias}})
    assert cloud.passing(extra_specs={"pci_passthrough:alias": "card:2"}) == ["b"]


def test_the_pci_weigher_prefers_hosts_with_few_free_devices():
    free = {"none": 0, "some": 33, "many": 99, "more": 500}
    hosts = (numa_host(name, pools=[pool(count)]) for name, count in free.items())
    cloud = cloud_of(*hosts, weight_classes=["PCIWeigher"], pci_weight_multiplier=3)
    assert cloud.weights() == pytest.approx({"none": 3, "some": 2, "many": 0, "more": 0})
    cloud.aggregate("keen", ["some"], pci_weight_multiplier="6")
    assert cloud.weights()["some"] == pytest.approx(4)


@pytest.mark.parametrize("hosts", [0, 1, 5])
def test_a_fleet_without_cells_or_devices_refuses(hosts):
    cloud = cloud_of(*(report(f"h{index}") for index in range(hosts)))
    assert cloud.passing(**PINNED) == cloud.passing(**DEVICE) == []


def test_the_largest_figures_do_not_overflow():
    most = 2**53
    huge = cell(shared=4, memory=most, mempages=[{"size_kb": 2**40, "total": most}])
    cloud = cloud_of(*(numa_host(h, huge, pools=[pool(most, 0)], memory_mb=most) for h in "abcd"))
    asked = {"memory_mb": most, "extra_specs": {"hw:mem_page_size": "any"}}
    assert sorted(cloud.select(4, pci_requests=[devices(most)], **asked)) == list("abcd")
