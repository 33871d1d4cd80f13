"""What a host runs: the requests and groups of the instances that it lists."""

import json

import pytest

from scheduler_worker.bus.wire.instances import request_of
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.state.draft import Draft
from tests.support.builders import Cloud, group, instance, report, running
from tests.support.hardware import cell, devices, pool
from tests.support.manage import manage
from tests.support.wire import as_sent

DB = {"id": "db", "policy": "anti-affinity", "max_server_per_host": 1, "scope": "rack"}
PINNED = {"hw:cpu_policy": "dedicated", "hw:mem_page_size": "2048"}


def test_an_export_keeps_all_of_an_entry():
    known = {"project_id": "p1", "flavor_id": "5", "movable": "licensed", "numa_cells": [1]}
    entries = [instance("vm", entry=known, hints={}, availability_zone=None, group=DB), "bare"]
    assert as_sent(read_report(running("a", *entries), None))["instances"] == entries


def test_equal_requests_are_stored_once_and_counted():
    backwards = {"uuid": "2", "request": {"group": DB, "memory_mb": 1024, "vcpus": 1}}
    cloud = Cloud(running("a", instance("1"), backwards), running("b", instance("3", 2048)))

    def counts():
        return {each.spec.flavor.memory_mb: n for each, n in cloud.cache.fleet.shapes.items()}

    assert counts() == {1024: 2, 2048: 1}
    cloud.report(running("a", instance("1", 2048)))
    assert counts() == {2048: 2}
    cloud.cache.remove_nodes([("b", "b")])
    assert counts() == {2048: 1}


def test_a_reported_group_binds_a_request_that_names_no_member():
    racks = {"a": "r1", "b": "r1", "c": "r2"}
    cloud = Cloud(*(report(host, labels={"rack": rack}) for host, rack in racks.items()))
    apart = {"instance_group": group("anti-affinity", "db")}

    def a_runs(*instances):
        cloud.report(running("a", *instances, labels={"rack": "r1"}))

    a_runs(instance("vm", group=DB))
    assert cloud.passing(**apart) == ["c"]
    a_runs(instance("vm", group=DB | {"scope": None}))
    assert cloud.passing(**apart) == ["b", "c"]
    assert "has group_scope 'host'" in cloud.refusal(
        **apart, scheduler_hints={"group_scope": "rack"}
    )
    a_runs()
    assert cloud.passing(**apart) == ["a", "b", "c"]


def test_one_hosts_misspelt_scope_does_not_become_the_groups():
    cloud = Cloud(
        running("a", instance("1", group=DB | {"scope": "rakc"}), labels={"rack": "r1"}),
        running("b", instance("2", group=DB), labels={"rack": "r2"}),
        report("c", labels={"rack": "r3"}),
        report("d", labels={"rack": "r1"}),
    )
    by_rack = {"scheduler_hints": {"group_scope": "rack"}}
    assert cloud.passing(instance_group=group("anti-affinity", "db"), **by_rack) == ["c"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"vcpus": -1}, "vcpus"), ({"hints": 3}, "hints"), ({"group": {"id": "db"}}, "group")],
)
def test_a_malformed_request_is_named(fields, named):
    with pytest.raises(InvalidRequest, match=f"instances.request.{named}"):
        read_report(report("a", instances=[instance("vm", **fields)]), None)


def test_a_flavor_that_makes_no_sense_does_not_cost_the_host():
    cloud = Cloud(running("a", instance("vm", extra_specs={"hw:cpu_policy": "odd"})))
    assert cloud.select() == ["a"]


@pytest.mark.parametrize(
    ("where", "other_pins", "left"),
    [
        ({"numa_cells": [1], "pinned_cpus": [1002, 1003]}, [0, 1], (1000,)),
        ({}, [], (1003,)),
        ({}, [0, 1], (1000, 1002, 1003)),
    ],
    ids=["the host says where", "it can be in one cell only", "it may be in either"],
)
def test_a_draft_lifts_a_listed_instance_and_puts_it_back(where, other_pins, left):
    pages = [{"size_kb": 4, "total": 1 << 20}, {"size_kb": 2048, "total": 1024, "used": 512}]
    cells = [
        cell(0, dedicated=4, pinned=other_pins),
        cell(1, dedicated=4, pinned=[0, 2, 3], memory_usage=1024, mempages=pages),
    ]
    spec = {"pci_requests": [devices()]}
    vm = instance("vm", vcpus=2, entry=where, extra_specs=PINNED, group=DB, spec=spec)
    inventories = {"PCPU": {"total": 8, "used": 3}}
    cloud = Cloud(
        running("a", vm, numa_cells=cells, inventories=inventories, pci_device_pools=[pool(0)])
    )
    node, fleet = cloud.node("a"), cloud.cache.fleet
    before = node.report

    with Draft(cloud.cache, cloud.clock()) as draft:
        draft.lift("vm", node, request_of(node.listed["vm"], cloud.reader))
        assert not (fleet.locate("vm") or fleet.listed_in("db") or fleet.shapes)
        assert [fleet.resource_usage(name).used[0] for name in ("PCPU", "MEMORY_MB")] == [1, 0]
        assert node.hardware.cells[1].pinned_cpus == left
        assert node.hardware.cells[1].mempages[1].used == (0 if len(left) == 1 else 512)
        assert node.hardware.pools[0].count == 1

    assert node.report is before
    assert fleet.listed_in("db") == (("vm", node),)
    assert fleet.resource_usage("MEMORY_MB").used[0] == 1024


def test_simulate_deletes_a_listed_instance(tmp_path):
    fleet, requests = tmp_path / "fleet", tmp_path / "requests"
    fleet.write_text(json.dumps(running("a", instance("vm", 16384), "bare")))

    def simulate(name):
        boot = {"vcpus": 1, "memory_mb": 16384}
        requests.write_text("\n".join(map(json.dumps, [boot, {"delete": name}, boot])))
        return manage("simulate", fleet, requests, "-f", "json")

    (result,) = json.loads(simulate("vm").out)
    assert (result["refused"], result["placed"]) == (1, 1)
    assert "line 2: its size is not known" in simulate("bare").err
