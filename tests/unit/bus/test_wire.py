"""Tests what messages are read as, and what the sender of a malformed one is told."""

import json
import logging
import math

import msgspec
import pytest

from scheduler_worker.bus.wire.reply import within_novas_fault
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model.errors import InvalidRequest, NoValidHost
from scheduler_worker.model.refusal import Refusal, Step
from scheduler_worker.service.api.reports import ReportApi
from tests.support import wire
from tests.support.builders import Cloud, report, spec
from tests.support.damage import nested

LONG = "x" * 1025
READER = RequestReader()
BASE = {"VCPU": 1, "MEMORY_MB": 1024, "DISK_GB": 10}


@pytest.mark.parametrize(
    "name", ["boot", "bfv", "numa", "traits", "granular", "pci", "resize", "evacuate"]
)
def test_the_demand_is_what_nova_asked_of_placement(name):
    query = wire.load(name)["placement_calls"][0].split("?")[1].split(" ")[0]
    resources, traits = {}, set()
    for key, value in (pair.split("=") for pair in query.split("&")):
        if key.startswith("resources"):
            for resource, amount in (each.split(":") for each in value.split(",")):
                resources[resource] = resources.get(resource, 0) + int(amount)
        elif key.startswith("required"):
            traits.update(value.split(","))
    demand = READER.read(wire.arguments(name)["spec_obj"]).demand
    assert demand.resources == resources
    assert demand.required_traits | {f"!{trait}" for trait in demand.forbidden_traits} == traits


@pytest.mark.parametrize(
    ("extra_specs", "image", "resources", "traits"),
    [
        ({"resources:NOPE": "1", "resources:VGPU": "x", "resources:FPGA": "-1"}, {}, {}, ""),
        ({"resources1:VCPU": "2"}, {}, {"VCPU": 2}, ""),
        (
            {"hw:pmem": "a, a,b"},
            {},
            {"CUSTOM_PMEM_NAMESPACE_A": 2, "CUSTOM_PMEM_NAMESPACE_B": 1},
            "",
        ),
        ({}, {"hw_mem_encryption": True}, {"MEM_ENCRYPTION_CONTEXT": 1}, "HW_CPU_X86_AMD_SEV"),
        ({"hw:tpm_version": "2.0"}, {}, {}, "COMPUTE_SECURITY_TPM_2_0 COMPUTE_SECURITY_TPM_TIS"),
        ({}, {"os_secure_boot": "required"}, {}, "COMPUTE_SECURITY_UEFI_SECURE_BOOT"),
        ({}, {"trait:CUSTOM_A": "required"}, {}, "CUSTOM_A"),
    ],
)
def test_features_demand_resources_and_traits(extra_specs, image, resources, traits):
    demand = READER.read(spec(extra_specs=extra_specs, image=image)).demand
    assert demand.resources == BASE | resources
    assert sorted(demand.required_traits) == traits.split()


@pytest.mark.parametrize("padding", [0, 20])
def test_requests_for_one_flavor_that_differ_elsewhere_have_their_own_demands(padding):
    extra_specs = {"hw:cpu_policy": "dedicated"} | {f"x{n}": "y" * 1000 for n in range(padding)}
    variants = [
        {},
        {"is_bfv": True},
        {"image": {"trait:CUSTOM_A": "required"}},
        {"request_level_params": {"root_forbidden": ["CUSTOM_A"]}},
        {"requested_resources": [{"requester_id": "port", "resources": {"CUSTOM_A": 1}}]},
        {"requested_destination": {"aggregates": ["a,b"]}},
        {"requested_destination": {"forbidden_aggregates": ["a"]}},
    ]
    specs = [spec(extra_specs=extra_specs, **each) for each in variants]

    demands = [READER.read(each).demand for each in specs]
    demands.append(RequestReader(pcpu_fallback=False).read(specs[0]).demand)

    assert [demands.count(each) for each in demands] == [1] * 8
    assert READER.read(specs[0]).demand == demands[0]


def test_no_secret_is_kept_from_a_move():
    arguments = wire.arguments("resize")
    assert "SCRUBBED" in repr(arguments)
    request = READER.read(arguments["spec_obj"], context=wire.context("resize"))
    kept = msgspec.json.encode(request).decode()
    assert "SCRUBBED" not in kept
    assert "sqlite:" not in kept


@pytest.mark.parametrize(
    ("spec_obj", "uuids", "field"),
    [
        ({}, None, "`flavor`"),
        (spec(vcpus=-1), None, "flavor.vcpus"),
        (spec(memory_mb="lots"), None, "flavor.memory_mb"),
        (spec(num_instances=0), None, "num_instances"),
        (spec(num_instances=10**9), None, "num_instances"),
        (spec(), ["a", "a"], "instance_uuids"),
        (spec(), "a", "instance_uuids"),
        (spec(), list(map(str, range(10_001))), "instance_uuids"),
        (spec(metadata={"note": "x" * (4 << 20)}), None, "request: is over the limit"),
        (spec(project_id="p" * 2**20, num_instances=300), None, "project_id: .* <= 1024"),
        (spec(flavor={"id": LONG}), None, "flavor.id"),
        (spec(extra_specs={f"resources:CUSTOM_{LONG}": "1"}), None, "extra_specs: .* as a key"),
        (spec(instance_group={"uuid": LONG}), None, "instance_group.uuid"),
        (spec(instance_group={"name": "g"}, scheduler_hints={"group": LONG}), None, "hints.group"),
        (
            spec(pci_requests=[{"count": 1, "spec": [{"a": LONG * 999}]}], num_instances=300),
            None,
            "pci_requests",
        ),
        (spec(metadata={"note": "\ud800"}), None, "metadata.note: .* not valid Unicode"),
        (spec(requested_destination={"cell": {"nova_object.data": 1}}), None, "destination.cell"),
        (spec(force_hosts="a"), None, "force_hosts"),
        (
            spec(instance_group={"_rules": {"max_server_per_host": "x"}}),
            None,
            "max_server_per_host",
        ),
    ],
)
def test_a_malformed_request_names_the_field(spec_obj, uuids, field):
    with pytest.raises(InvalidRequest, match=field):
        READER.read(spec_obj, uuids)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"vcpus": -1}, "vcpus"),
        *(({"metrics": {"load": bad}}, "metrics") for bad in (math.inf, math.nan, "inf", 10**400)),
        ({"memory_mb": 2**53 + 1}, "memory_mb"),
        ({"local_gb": float("nan")}, "local_gb"),
        ({"ram_allocation_ratio": float("inf")}, "ram_allocation_ratio"),
        ({"timestamp": "yesterday"}, "timestamp"),
        ({"timestamp": "9999-12-31T23:59:59.999999"}, "timestamp"),
        ({"timestamp": "0001-01-01T00:00:00+14:00"}, "timestamp"),
        ({"inventories": {"\x1b[2J" + "x" * 900_000: {}}}, "inventories: Expected `str` of length"),
        ({"inventories": {"\x1b[2J\n": {}}}, r"inventories.\x1b[2J\n"),
        ({"instances": [{"uuid": "a", "project_id": LONG}]}, "instances[0].project_id"),
        ({"traits": [LONG]}, "traits"),
        ({"labels": {"rack": math.nan}}, "labels"),
        ({"labels": {"rack": LONG * 64}}, "labels"),
        ({"stats": {"a": nested(150)}}, "stats.a"),
        ({"cpu_info": json.dumps({"a": nested(150)})}, "cpu_info.a"),
        ({"traits": "CUSTOM_A"}, "traits"),
        ({"stats": {"io_workload": "busy"}}, "stats.io_workload"),
        ({"inventories": {"VGPU": {"used": 1}}}, "inventories.VGPU"),
        ({"instances": [{}]}, "instances"),
        ({"numa_cells": [{"id": 0, "memory": -1}]}, "numa_cells"),
        ({"notes": "x" * 2**20}, "over the limit"),
        ({"inventories": {f"CUSTOM_{n}": {"total": 1} for n in range(501)}}, "resource classes"),
    ],
)
def test_a_malformed_report_is_dropped_alone_with_one_warning(fields, field, caplog):
    cloud = Cloud()
    api = ReportApi(cloud.scheduler)
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            batch = [report("a"), report("bad", **fields), report("b")]
            api.update_service_capabilities({}, "compute", "bridge", batch)
    assert cloud.passing() == ["a", "b"]
    (warning,) = caplog.messages
    assert "'bad'" in warning
    assert field in warning
    assert warning.isprintable() and len(warning) < 300


def test_the_longest_names_that_nova_allows_are_within_the_limits():
    name = "n" * 255
    tenants = {"filter_tenant_id": ",".join(1000 * ["p" * 32])}
    given = report(name, labels={name: name} | tenants, traits=[name], disabled_reason=name)
    assert read_report(given, None).facts.labels == given["labels"]
    asked = spec(extra_specs={name: name}, image={name: "v" * 65535}, project_id=name)
    assert READER.read(asked, [name], context={"request_id": name}).project_id == name


def test_a_report_may_spell_figures_and_times_loosely():
    loose = {"memory_mb": "2048", "enabled": "false", "timestamp": "2026-01-01 01:00:00", "x": 1}
    strict = {"memory_mb": 2048, "enabled": False, "timestamp": "2026-01-01T02:00:00+01:00", "x": 1}
    assert read_report(loose | {"traits": None}, "a") == read_report(strict, "a")
    assert read_report(loose, "a").extra == {"x": 1}


@pytest.mark.parametrize(
    ("needs", "steps", "ending"),
    [
        ("1 GB", 1, "Hosts left: 9 at first, SomeFilter 0. Did you mean X?"),
        ("1 GB", 30, "(needs 1 GB). Did you mean X?"),
        (31 * "more ", 30, "more ). Did you mean X?"),
        (60 * "größer ", 30, "größer ..."),
    ],
)
def test_a_refusals_cause_fits_novas_fault(needs, steps, ending):
    cause, last = "SomeFilter removed the last host", Step("SomeFilter", 1, 0)
    counts = (Step("SomeFilter", 9, 0),) * steps
    refusal = Refusal(step=last, need=needs, counts=counts, remark="Did you mean X?")

    fault = str(NoValidHost(within_novas_fault(refusal)))

    assert len(fault.encode()) <= 255
    assert cause in fault
    assert fault.endswith(ending)
