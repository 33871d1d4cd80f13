"""Tests that the reports, requests and config files of Nova's early releases are still read."""

import pytest

from scheduler_worker.bus.wire.dialects import missing_figures, modernise
from scheduler_worker.bus.wire.legacy_request import count_attempt, read_legacy_request
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model.errors import ConfigError, InvalidRequest
from tests.support.builders import Cloud, group, new_uuids, report
from tests.support.classic import BARE_METAL, LIBVIRT, XENAPI

FILL_FIRST = "nova.scheduler.least_cost.compute_fill_first_cost_fn"
SIZES = {"vcpus": 2, "memory_mb": 512, "root_gb": 3}


@pytest.mark.parametrize(
    "sent, node, memory, disk",
    [
        (LIBVIRT, "kvm1.example.org", (32768, 28672), (500, 100)),
        (XENAPI, "xs1", (65536, 16384), (1024, 256)),
        (XENAPI | {"hypervisor_hostname": "xs2"}, "xs2", (65536, 16384), (1024, 256)),
        (XENAPI | {"host_memory_free_computed": (2 << 20) - 1}, "xs1", (65536, 65535), (1024, 256)),
        (LIBVIRT | {"memory_mb": 8, "memory_mb_used": 1}, "kvm1.example.org", (8, 1), (500, 100)),
        ({"host_memory_total": 8, "disk_total": 9, "disk_available": 2}, "h", (8, 0), (9, 7)),
        (
            {"host_memory_total": 8, "host_memory_free": 9, "disk_total": None},
            "h",
            (8, 0),
            (None, 0),
        ),
    ],
)
def test_dialects(sent, node, memory, disk):
    read = read_report(sent, "h")
    usage = read.usage
    assert read.node == node
    assert (usage.memory_mb, usage.memory_mb_used) == memory
    assert (usage.local_gb, usage.local_gb_used) == disk
    assert read.instances is None
    assert missing_figures(read) is None


def test_a_modern_report_is_not_even_copied():
    modern = report("a")
    assert modernise(modern) is modern


@pytest.mark.parametrize("key", ["host_memory_total", "host_memory_free", "disk_used"])
@pytest.mark.parametrize("value", [-1, "lots", [1], 2**60])
def test_a_bad_figure_is_named_as_it_was_sent(key, value):
    with pytest.raises(InvalidRequest, match=f"^{key}: "):
        read_report(LIBVIRT | {key: value}, "h")


@pytest.mark.parametrize(
    "sent",
    [
        BARE_METAL | {"host_memory_free": 0},
        BARE_METAL | {"host_memory_free": 0, "hypervisor_type": None},
        {"host": "bm1", "hypervisor_type": "baremetal", "memory_mb": 8192, "memory_mb_used": 8192},
    ],
)
def test_a_bare_metal_node_in_use_is_not_overcommitted(sent):
    cloud = Cloud(sent, config={"DEFAULT": {"ram_allocation_ratio": 1.5}})
    assert cloud.why_not("bm1") == "vacancy: is a bare-metal node that is in use"


def legacy(properties=None, **spec):
    return read_legacy_request(RequestReader(), {"instance_type": SIZES} | spec, properties)


@pytest.mark.parametrize(
    "spec, count",
    [
        ({"instance_uuids": ["x", "y"], "num_instances": 5}, 2),
        ({"instance_uuids": [], "num_instances": 5}, 5),
        ({"num_instances": None}, 1),
    ],
)
def test_the_number_of_instances(spec, count):
    assert len(legacy(**spec).instance_uuids) == count


def test_sizes_come_from_the_flavor_or_else_the_instance():
    flavor = legacy(
        instance_type={"memory_mb": 64, "local_gb": 7}, instance_properties=SIZES
    ).flavor
    assert (flavor.vcpus, flavor.memory_mb, flavor.root_gb) == (2, 64, 7)
    with pytest.raises(InvalidRequest, match="memory_mb"):
        legacy(instance_type=None)


def test_metadata_may_come_as_database_rows():
    rows = [{"id": 4, "key": "image_vm_mode", "value": "hvm"}]
    request = legacy(instance_properties={"system_metadata": rows, "metadata": []})
    assert request.system_metadata == {"image_vm_mode": "hvm"}


@pytest.mark.parametrize("retry, attempt", [(None, 1), ({}, 1), ({"num_attempts": 1}, 2)])
def test_counting_the_attempt(retry, attempt):
    properties = {"retry": retry}
    assert count_attempt(legacy(properties), properties).num_attempts == attempt


def base_cloud(*reports, spread_first=False, **options):
    config = {"DEFAULT": {"spread_first": spread_first}, "scheduler": {"driver": "base_scheduler"}}
    return Cloud(*reports, config=config, **options)


def test_the_base_scheduler_charges_hosts_and_skips_full_ones():
    cloud = base_cloud(report("a", memory_mb=3072), report("b", memory_mb=1024), report("c"))
    assert cloud.select(6) == list("abcaca")
    assert cloud.select(2) == list("cc")


def test_the_base_scheduler_finds_room_for_a_whole_affinity_group():
    cloud = base_cloud(report("a", memory_mb=1024), report("b"))
    assert cloud.select(2, instance_group=group("affinity")) == ["b", "b"]


def test_spread_first_claims_each_instance_where_the_reply_puts_it():
    cloud, uuids = base_cloud(*map(report, "abc"), spread_first=True), new_uuids(5)
    assert cloud.select(uuids=uuids) == list("aabbc")
    assert [claim.host for claim in cloud.cache.claims.unconfirmed(uuids)] == list("aabbc")
    assert cloud.select(uuids=uuids[::-1]) == list("cbbaa")


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"least_cost_functions": FILL_FIRST}, "cca"),
        ({"compute_fill_first_cost_fn_weight": 1}, "bbb"),
        ({"least_cost_functions": "nova.scheduler.least_cost.noop_cost_fn"}, "aaa"),
        ({"least_cost_scheduler_cost_functions": f"noop_cost_fn,{FILL_FIRST}"}, "bbb"),
        (
            {
                "least_cost_scheduler_cost_functions": "noop_cost_fn",
                "least_cost_functions": FILL_FIRST,
            },
            "cca",
        ),
        ({"scheduler_driver": "nova.scheduler.least_cost.LeastCostScheduler"}, "aaa"),
        ({"compute_fill_first_cost_fn_weight": 1, "scheduler_weight_classes": "RAMWeigher"}, "cca"),
    ],
)
def test_least_cost_options(options, expected):
    sizes = {"a": 4096, "b": 3072, "c": 5632}
    hosts = [report(host, memory_mb=size) for host, size in sizes.items()]
    assert Cloud(*hosts, config={"DEFAULT": options}).select(3) == list(expected)


def test_an_unknown_cost_function_stops_start_up():
    with pytest.raises(ConfigError, match="unknown weigher 'fill_last'"):
        Cloud(config={"DEFAULT": {"least_cost_functions": "nova.scheduler.least_cost.fill_last"}})


@pytest.mark.parametrize(
    "old, section, new, value",
    [
        ("default_host_filters", "filter_scheduler", "enabled_filters", ["RamFilter"]),
        ("scheduler_default_filters", "filter_scheduler", "enabled_filters", ["RamFilter"]),
        ("scheduler_available_filters", "filter_scheduler", "available_filters", ["all_filters"]),
        ("scheduler_weight_classes", "filter_scheduler", "weight_classes", ["RAMWeigher"]),
        ("scheduler_host_subset_size", "filter_scheduler", "host_subset_size", 4),
        ("ram_weight_multiplier", "filter_scheduler", "ram_weight_multiplier", -2),
        ("max_instances_per_host", "filter_scheduler", "max_instances_per_host", 4),
        ("max_io_ops_per_host", "filter_scheduler", "max_io_ops_per_host", 4),
        ("scheduler_driver", "scheduler", "driver", "BaseScheduler"),
        ("scheduler_max_attempts", "scheduler", "max_attempts", 4),
    ],
)
def test_old_option_names(old, section, new, value):
    assert Cloud(config={"DEFAULT": {old: value}}).conf[section][new] == value


def test_a_new_option_name_wins():
    config = {"DEFAULT": {"scheduler_max_attempts": 4}, "scheduler": {"max_attempts": 5}}
    assert Cloud(config=config).conf.scheduler.max_attempts == 5
