"""The solver's constraints and costs, one at a time."""

from collections import Counter

import numpy as np
import pytest

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.catalogue import CONSTRAINTS, entry_points
from scheduler_worker.engine.drivers.solver_plugins import COSTS
from scheduler_worker.model.decision import Limits
from scheduler_worker.model.hardware import NumaLimits
from scheduler_worker.state.draft import Draft
from tests.support.builders import new_uuids, report
from tests.support.hardware import cell, devices, pool
from tests.support.solver import abc, solver_cloud

PINNED = {"vcpus": 2, "extra_specs": {"hw:cpu_policy": "dedicated"}}


def test_all_the_constraints_and_costs_work_together():
    inexact = [name for name in entry_points(CONSTRAINTS) if not name.startswith("Exact")]
    cloud = solver_cloud(*abc(), constraints=inexact, costs=list(entry_points(COSTS)))
    assert cloud.select(3) == list("ABC")


@pytest.mark.parametrize(
    "name, host, asked, cap, limits",
    [
        ("Ram", {"ram_allocation_ratio": 1.5}, {"memory_mb": 8192}, 3, Limits(memory_mb=24576)),
        ("Ram", {"ram_allocation_ratio": 9}, {"memory_mb": 16385}, 0, None),
        ("Vcpu", {"vcpus_used": 8}, {"vcpus": 16}, 3, Limits(vcpu=64)),
        ("Disk", {}, {"root_gb": 250, "flavor": {"swap": 1024}}, 3, Limits(disk_gb=1000)),
        (
            "AggregateRam",
            {"labels": {"ram_allocation_ratio": 2}},
            {"memory_mb": 8192},
            4,
            Limits(memory_mb=32768),
        ),
        (
            "AggregateVcpu",
            {"labels": {"cpu_allocation_ratio": "many"}},
            {"vcpus": 16},
            4,
            Limits(vcpu=64),
        ),
        (
            "AggregateDisk",
            {"labels": {"disk_allocation_ratio": 0.5}},
            {"root_gb": 200},
            2,
            Limits(disk_gb=500),
        ),
        ("ExactRam", {"ram_allocation_ratio": 2}, {"memory_mb": 16384}, 1, Limits(memory_mb=16384)),
        ("ExactVcpu", {}, {"vcpus": 8}, 0, None),
        ("ExactDisk", {}, {"root_gb": 0}, 16, Limits(disk_gb=1000)),
        ("NumInstances", {"stats": {"num_instances": 47}}, {}, 3, Limits()),
        ("AggregateNumInstances", {"labels": {"max_instances_per_host": 2}}, {}, 2, Limits()),
        ("IoOps", {"stats": {"io_workload": 3}}, {}, 5, Limits()),
        ("IoOps", {"stats": {"io_workload": 9}}, {}, 0, None),
        (
            "NUMATopology",
            {"numa_cells": [cell(0, dedicated=5), cell(1, dedicated=3)]},
            PINNED,
            3,
            Limits(numa_topology=NumaLimits(4.0, 1.0)),
        ),
        (
            "PciPassthrough",
            {"pci_device_pools": [pool(5)]},
            {"pci_requests": [devices(2)]},
            2,
            Limits(),
        ),
        ("No", {"enabled": False}, {}, 16, Limits()),
    ],
)
def test_caps_and_limits(name, host, asked, cap, limits):
    cloud = solver_cloud(report("a", **host), constraints=[f"{name}Constraint"])
    assert cloud.refusal(cap + 1, **asked)
    if cap:
        assert [first.limits for (first,) in cloud.decide(cap, **asked).selections] == cap * [
            limits
        ]


def test_neither_limits_nor_a_trial_topology_linger():
    small, large = [cell(1, dedicated=2)], [cell(0, dedicated=4)]
    cloud = solver_cloud(
        report("a", numa_cells=small),
        report("b", numa_cells=large),
        constraints=["NUMATopologyConstraint"],
    )
    assert cloud.select(3, **PINNED) == list("abb")
    assert {first.limits for (first,) in cloud.decide(2).selections} == {Limits()}


def racked_cloud(constraint, instances, config=None):
    """Racks x = a, b and y = c; d is in both and e in none."""
    hosts = [report(host, instances=instances.get(host, [])) for host in "abcde"]
    cloud = solver_cloud(*hosts, constraints=[constraint], config=config)
    cloud.aggregate("x", "abd", rack="x")
    cloud.aggregate("y", "cd", rack="y")
    return cloud


@pytest.mark.parametrize(
    "named, same, different",
    [
        (["on-a"], "ab", "ce"),
        (["on-a", "on-c"], "abcd", "e"),
        (["on-d"], "abcd", "e"),
        (["on-e"], "e", "abcd"),
        (["nowhere"], "", "abcde"),
        ([""], "abcde", "abcde"),
    ],
)
def test_rack_hints(named, same, different):
    instances = {host: [f"on-{host}"] for host in "abcde"}
    for constraint, hint, expected in [
        ("SameRackConstraint", "same_rack", same),
        ("DifferentRackConstraint", "different_rack", different),
    ]:
        cloud = racked_cloud(constraint, instances)
        assert cloud.passing(scheduler_hints={hint: named}) == list(expected)


def test_an_instance_on_an_ignored_host_still_has_a_rack():
    cloud = racked_cloud("DifferentRackConstraint", {"a": ["peer"]})
    asked = {"scheduler_hints": {"different_rack": "peer"}, "ignore_hosts": ["a", "e"]}
    decision = cloud.decide(2, alternates=True, **asked)
    assert [[each.host for each in selections] for selections in decision.selections] == 2 * [["c"]]


OURS = [{"uuid": "old", "project_id": "project"}]


@pytest.mark.parametrize(
    "instances, most, expected",
    [
        ({}, 1, "abe"),
        ({"c": OURS}, 1, "ce"),
        ({"c": OURS}, 2, "abcde"),
        ({"d": OURS}, 1, "abcde"),
        ({"c": [{"uuid": "old", "project_id": "another"}]}, 1, "abe"),
    ],
)
def test_the_racks_of_a_project(instances, most, expected):
    config = {"DEFAULT": {"max_racks_per_tenant": most}}
    assert racked_cloud("TenantRackConstraint", instances, config).passing() == list(expected)


def test_a_project_is_tied_to_a_rack_by_claims_and_free_once_it_has_left():
    cloud = racked_cloud("TenantRackConstraint", {"c": OURS})
    cloud.report(report("c"))
    assert cloud.passing() == list("abe")
    assert cloud.select(force_hosts=["c"]) == ["c"]
    assert cloud.passing() == list("ce")
    assert cloud.why_not("a").endswith("max_racks_per_tenant is 1")


def test_full_hosts_give_a_rack_no_room_whatever_the_order_of_the_constraints():
    full = [report(host, labels={"rack": "x"}, stats={"io_workload": 8}) for host in "abc"]
    hosts = [*full, report("d", memory_mb=2048, labels={"rack": "y"})]
    cloud = solver_cloud(*hosts, constraints=["TenantRackConstraint", "IoOpsConstraint"])
    assert cloud.select(2) == ["d", "d"]


def test_a_repeated_call_keeps_its_rack():
    cloud = solver_cloud(report("a", labels={"rack": "x"}), constraints=["TenantRackConstraint"])
    uuids = new_uuids(2)
    cloud.select(uuids=uuids)
    cloud.report(report("b", memory_mb=65536, labels={"rack": "y"}))
    assert cloud.select(uuids=uuids) == ["a", "a"]


def prices(cloud, name, **fields):
    """What the first and the second instance cost on each host."""
    driver = cloud.scheduler.engine.driver
    (cost,) = (plugin for plugin in driver.plugins if plugin.name == name)
    with Booking(Draft(cloud.cache, cloud.clock()), cloud.request(**fields)) as attempt:
        base, slope = cost.line(attempt.search())
    return np.array([base + slope, base + 2 * slope])


def hint(name, value):
    return {"scheduler_hints": {name: value}}


@pytest.mark.parametrize(
    "name, options, asked, first, slope",
    [
        ("RamCost", {}, {"memory_mb": 2048}, [-0.75, -0.25, 0], 0.25),
        ("RamCost", {"ram_cost_multiplier": -2}, {"memory_mb": 2048}, [1.5, 0.5, 0], -0.5),
        ("RamCost", {}, {"memory_mb": 0}, [-1, -0.5, -0.25], 0),
        ("RamCost", {}, {"memory_mb": 9000}, [1, 1, 1], 1),
        ("RamCost", {}, {"memory_mb": 2048, "ignore_hosts": ["A"]}, [-1.5, -0.5, 0], 0.5),
        ("VcpuCost", {}, {"vcpus": 4}, [-0.75, 0, -0.75], 0.25),
        ("IoOpsCost", {}, {}, [0.5, 1.5, 0.5], 0.5),
        (
            "AffinityCost",
            {"affinity_cost_multiplier": 3},
            hint("soft_same_host", "x"),
            [2, -1, 2],
            -1,
        ),
        ("AffinityCost", {}, hint("soft_same_host", ""), [-1, -1, -1], -1),
        ("AntiAffinityCost", {}, hint("soft_different_host", ["x", "y"]), [1, 2, 1], 1),
        ("AntiAffinityCost", {}, hint("soft_different_host", ""), [1, 1, 1], 1),
        ("TenantRackAffinityCost", {}, {}, [1, 0, 0], 0),
    ],
)
def test_costs(name, options, asked, first, slope):
    busy = {
        "vcpus_used": 12,
        "stats": {"io_workload": 2},
        "instances": [{"uuid": "x", "project_id": "project"}],
    }
    cloud = solver_cloud(*abc(B=busy), costs=[name], **options)
    cloud.aggregate("rack", "BC", rack="r")
    assert prices(cloud, name, **asked) == pytest.approx(np.array([first, np.add(first, slope)]))


@pytest.mark.parametrize(
    "options, hints", [({}, {}), ({"affinity_cost_multiplier": 0}, hint("soft_same_host", ""))]
)
def test_a_hint_cost_needs_its_hint_and_a_multiplier(options, hints):
    cloud = solver_cloud(*map(report, "ab"), costs=["RamCost", "AffinityCost"], **options)
    assert Counter(cloud.select(4, **hints)) == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    "loads, expected",
    [
        ([0, 4, None], [0, -1, 1]),
        ([2, 4, None], [-0.5, -1, 0]),
        ([None] * 3, [0, 0, 0]),
        ([0, 1.7e308, None], [0, -1, 1]),
    ],
    ids=["a sum of zero counts", "below the lowest", "none complete", "the largest number"],
)
def test_metrics_cost(loads, expected):
    hosts = [
        report(host, metrics={} if load is None else {"idle": load})
        for host, load in zip("abc", loads, strict=True)
    ]
    config = {"metrics": {"weight_setting": "idle=2"}}
    cloud = solver_cloud(*hosts, costs=["MetricsCost"], config=config)
    assert prices(cloud, "MetricsCost")[0] == pytest.approx(expected)
