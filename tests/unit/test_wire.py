"""Messages to the model: what they mean, and what is said of a malformed one."""

import copy
import logging

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_worker.model.errors import InvalidRequest, SchedulerError
from scheduler_worker.rpc.endpoints.nova_api import SchedulerApi
from scheduler_worker.rpc.endpoints.reports import ReportApi
from scheduler_worker.wire.report import read_report
from scheduler_worker.wire.request import RequestReader
from tests.support import wire
from tests.support.builders import Cloud, report, spec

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
        ({"memory_mb": 2**53 + 1}, "memory_mb"),
        ({"local_gb": float("nan")}, "local_gb"),
        ({"ram_allocation_ratio": float("inf")}, "ram_allocation_ratio"),
        ({"timestamp": "yesterday"}, "timestamp"),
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


def test_a_report_may_spell_figures_and_times_loosely():
    loose = {"memory_mb": "2048", "enabled": "false", "timestamp": "2026-01-01 01:00:00", "x": 1}
    strict = {"memory_mb": 2048, "enabled": False, "timestamp": "2026-01-01T02:00:00+01:00", "x": 1}
    assert read_report(loose | {"traits": None}, "a") == read_report(strict, "a")
    assert read_report(loose, "a").extra == {"x": 1}


JUNK = st.sampled_from(
    [None, True, -1, 10**30, 1.5, "", "x", "\ud800", [], [None], [[]], {}, {"x": []}]
)


def paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if key not in ("nova_object.changes", "security_groups"):
                yield from paths(value[key], (*path, key))


def spoiled(data, message):
    message = copy.deepcopy(message)
    *parents, last = data.draw(st.sampled_from(list(paths(message))[1:]))
    holder = message
    for key in parents:
        holder = holder[key]
    holder[last] = data.draw(JUNK)
    return message


@pytest.fixture(scope="module")
def cloud():
    return Cloud(
        *(report(f"compute{number}", memory_mb=2**30, vcpus=2**20) for number in (1, 2, 3))
    )


@settings(max_examples=500)
@given(st.data(), st.sampled_from(["numa", "pci", "anti_affinity", "resize", "traits", "v4_0"]))
def test_any_spoiled_request_is_placed_or_gets_one_of_our_errors(cloud, data, name):
    api = SchedulerApi(cloud.scheduler, cloud.scheduler.select, cloud.reader, True)
    try:
        assert api.select_destinations({}, **spoiled(data, wire.arguments(name)))
    except SchedulerError as error:
        assert "raised" not in str(error)
    cloud.cache.claims.end(list(cloud.cache.claims))


FULL_REPORT = report(
    "a",
    hypervisor_hostname="a.example.org",
    timestamp="2026-01-01T00:00:00Z",
    supported_instances=[["x86_64", "kvm", "hvm"]],
    cpu_info={"vendor": "Intel"},
    stats={"failed_builds": 0},
    metrics={"cpu.percent": 12},
    traits=["CUSTOM_A"],
    labels={"rack": "r1"},
    inventories={"PCPU": {"total": 2, "allocation_ratio": 1.0}},
    instances=["x", {"uuid": "y", "flavor_id": 5, "image_properties": {"os_distro": "debian"}}],
    consumers=["x"],
    numa_cells=[{"id": 0, "memory": 1, "pcpuset": [0], "mempages": [{"size_kb": 4, "total": 1}]}],
    pci_device_pools=[{"vendor_id": "8086", "product_id": "10fb", "count": 2, "tags": {"a": "b"}}],
)


@settings(max_examples=300)
@given(st.data())
def test_no_spoiled_report_harms_the_others(cloud, data):
    api = ReportApi(cloud.scheduler)
    batch = [spoiled(data, FULL_REPORT), report("last", memory_mb=2**40)]
    api.update_service_capabilities({}, "compute", "a", batch)
    assert cloud.select(memory_mb=2**39) == ["last"]
    cloud.cache.claims.end(list(cloud.cache.claims))
    cloud.cache.remove_nodes([("a", "a"), ("a", "a.example.org"), ("last", "last")])
