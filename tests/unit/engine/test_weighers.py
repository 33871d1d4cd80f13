"""Each weigher's scores for hosts a, b and c."""

from typing import NamedTuple

import pytest

from scheduler_worker.model.errors import ConfigError
from tests.support.builders import Cloud, load_conf, report


class Case(NamedTuple):
    weigher: str
    hosts: list
    scores: list
    options: dict = {}
    request: dict = {}


def each(key, *values):
    return [{key: value} for value in values]


def stats(key, *values):
    return each("stats", *({key: value} for value in values))


def metrics(**options):
    return {"config": {"metrics": {"weight_setting": "speed=2, load=-1", **options}}}


def running(*images):
    return {"instances": [{"uuid": f"{id(each)}", "image_properties": each} for each in images]}


def moving(allowed):
    return {"requested_destination": {"cell": {"uuid": "one"}, "allow_cross_cell_move": allowed}}


MEASURED = each("metrics", {"speed": 10, "load": 0}, {"speed": 10, "load": 10}, {"speed": 50})
IMAGE = {"image": {"os_distro": "rhel", "hw_vif_multiqueue_enabled": True}}
NEIGHBOURS = [
    running({"os_distro": "rhel"}, {"os_distro": "rhel"}, {"os_distro": "rhel", "os_type": "x"}),
    running({"os_distro": "suse", "hw_vif_multiqueue_enabled": "True"}),
    running(),
]

CASES = {
    "free RAM, from zero": Case("RAMWeigher", each("memory_mb", 2048, 4096, 8192), [0.25, 0.5, 1]),
    "overcommitted RAM counts as none": Case(
        "RAMWeigher", [{"memory_mb_used": 20000, "ram_allocation_ratio": 2}, {}], [0, 1]
    ),
    "a negative multiplier packs": Case(
        "RAMWeigher", each("memory_mb", 2048, 4096), [-1, -2], {"ram_weight_multiplier": -2}
    ),
    "a lone host is not weighed": Case("RAMWeigher", [{}], [0]),
    "free vCPUs, with overcommit": Case(
        "CPUWeigher", [{"cpu_allocation_ratio": 1}, {"vcpus_used": 32}, {}], [0.25, 0.5, 1]
    ),
    "free disk, or the least available": Case(
        "DiskWeigher", [{"disk_available_least": 250}, {"local_gb_used": 500}, {}], [0.25, 0.5, 1]
    ),
    "the share of vCPUs that is free": Case(
        "CPUWeigher",
        [{"vcpus": 2}, {"vcpus_used": 32}, {"vcpus": None}],
        [1, 0.5, 0],
        {"weigh_by_fraction_free": True},
    ),
    "the share of disk that is free": Case(
        "DiskWeigher",
        [{"local_gb": 100}, {"local_gb_used": 750}],
        [1, 0.25],
        {"weigh_by_fraction_free": True},
    ),
    "I/O operations": Case("IoOpsWeigher", stats("io_workload", 1, 2, 4), [-0.25, -0.5, -1]),
    "instances, off by default": Case("NumInstancesWeigher", stats("num_instances", 1, 2), [0, 0]),
    "instances": Case(
        "NumInstancesWeigher",
        stats("num_instances", 1, 2, 5),
        [0, 0.25, 1],
        {"num_instances_weight_multiplier": 1},
    ),
    "versions": Case(
        "HypervisorVersionWeigher", each("hypervisor_version", None, 4000, 8000), [0, 0.5, 1]
    ),
    "failed builds": Case("BuildFailureWeigher", stats("failed_builds", 0, 1, 2), [0, -5e5, -1e6]),
    "a move stays in its cell": Case(
        "CrossCellWeigher", each("cell_uuid", "one", "two"), [1e6, 0], request=moving(True)
    ),
    "no move": Case("CrossCellWeigher", each("cell_uuid", "one", "two"), [0, 0]),
    "a sum of metrics": Case("MetricsWeigher", MEASURED[:2], [3, 0], metrics(weight_multiplier=3)),
    **{
        f"metrics up to {speeds[-1]:g}": Case(
            "MetricsWeigher",
            each("metrics", *({"speed": speed, "load": 0} for speed in speeds)),
            [0, 0.5, 1],
            metrics(),
        )
        for speeds in ((10**16, 2 * 10**16, 3 * 10**16), (-1.7e308, 0, 1.7e308), (0, 1e-99, 2e-99))
    },
    "metrics too close to tell apart": Case(
        "MetricsWeigher",
        each("metrics", {"speed": 0, "load": 0}, {"speed": 1e-300, "load": 5e-324}),
        [0, 0],
        metrics(),
    ),
    "a metric that is missing": Case(
        "MetricsWeigher", MEASURED, [1, 0.5, 0], metrics(required=False, weight_of_unavailable=0)
    ),
    "a metric that is missing on a host that is out": Case(
        "MetricsWeigher", [*MEASURED[:2], {"enabled": False}], [1, 0], metrics()
    ),
    "image properties in common": Case(
        "ImagePropertiesWeigher", NEIGHBOURS, [3, 1, 0], {"image_props_weight_multiplier": 3}, IMAGE
    ),
    "only the listed image properties": Case(
        "ImagePropertiesWeigher",
        NEIGHBOURS,
        [0, 1, 1],
        {"image_props_weight_multiplier": 1, "image_props_weight_setting": "os_distro=-2"},
        IMAGE,
    ),
}


def cloud_of(hosts, **options):
    return Cloud(
        *(report(name, **host) for name, host in zip("abc", hosts, strict=False)), **options
    )


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_scores(case):
    cloud = cloud_of(case.hosts, weight_classes=case.weigher, **case.options)
    assert list(cloud.weights(**case.request).values()) == pytest.approx(case.scores)


@pytest.mark.parametrize(
    ("values", "multiplier"), [(["3"], 3), (["3", "-2"], -2), (["3", "high"], 1), (["nan"], 1)]
)
def test_a_host_takes_the_smallest_multiplier_of_its_aggregates(values, multiplier):
    cloud = cloud_of([{}, {}], weight_classes="RAMWeigher")
    for value in values:
        cloud.aggregate(value, ["a"], ram_weight_multiplier=value)
    assert cloud.weights() == {"a": multiplier, "b": 1}


@pytest.mark.parametrize("multiplier", [1, 5, -3])
def test_the_end_of_a_scale_weighs_exactly_the_multiplier(multiplier):
    for size in range(2049, 2150):
        hosts = each("memory_mb", size, 2048)
        cloud = cloud_of(hosts, weight_classes="RAMWeigher", ram_weight_multiplier=multiplier)
        assert cloud.weights() == {"a": multiplier, "b": multiplier * (2048 / size)}


def test_hosts_that_each_lead_one_weigher_tie():
    # In floating point, 49 * (1 / 49) is less than 1.
    hosts = [
        {"memory_mb": 49 * 1024, "stats": {"io_workload": 0}},
        {"memory_mb_used": 20000, "ram_allocation_ratio": 2, "stats": {"io_workload": 2}},
    ]
    cloud = cloud_of(hosts, weight_classes="RAMWeigher, IoOpsWeigher", io_ops_weight_multiplier=1)
    assert cloud.weights() == {"a": 1, "b": 1}
    assert cloud.select() == ["a"]


def test_a_required_metric_that_is_missing_fails_the_request():
    refusal = cloud_of(MEASURED, **metrics()).refusal()
    assert refusal == "A host does not report load, which MetricsWeigher requires."


@pytest.mark.parametrize("setting", ["load", "load=", "=1", "load=high", "load=inf", "a=1; b=2"])
def test_a_bad_weight_setting_is_named_at_start(setting):
    with pytest.raises(ConfigError, match=r"\[metrics\] weight_setting: "):
        load_conf({"metrics": {"weight_setting": setting}})
