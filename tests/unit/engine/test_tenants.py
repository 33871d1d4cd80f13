"""No hint widens what a tenant may do, and no refusal tells one what only operators may know."""

import pytest

from scheduler_worker.service.inspector import Inspector
from tests.support import wire
from tests.support.builders import Cloud, group, instance, report, running
from tests.support.holds import Desk, hint, member, rule

REBUILD = {"scheduler_hints": {"_nova_check_type": ["rebuild"]}}
IN_ITS_CELL = {"cell": {"uuid": "cell"}}


@pytest.mark.parametrize("closed", [{"enabled": False}, {"memory_mb_used": 16384}])
@pytest.mark.parametrize(
    "fields",
    [
        pytest.param({}, id="a boot"),
        pytest.param({"requested_destination": {"host": "a"}}, id="a boot on a host"),
        pytest.param({"requested_destination": IN_ITS_CELL}, id="a later move"),
        pytest.param({"requested_destination": IN_ITS_CELL | {"host": "a"}}, id="a move to a host"),
    ],
)
def test_a_tenants_rebuild_hint_opens_no_disabled_or_full_host(closed, fields):
    assert Cloud(report("a", **closed)).passing(**REBUILD, **fields) == []


def test_a_boot_with_the_rebuild_hint_claims_its_room():
    cloud = Cloud(report("a"))
    assert cloud.select(memory_mb=16384, **REBUILD) == ["a"]
    assert "MEMORY_MB removed" in cloud.refusal(**REBUILD)


def test_plugins_written_for_nova_do_not_see_a_tenants_rebuild_hint():
    spec = wire.load("rebuild")["request"]["args"]["spec_obj"]
    spec["nova_object.data"] |= {"force_hosts": None, "force_nodes": None}
    request = Cloud().reader.read(spec)
    assert request.hints == request.nova_spec["nova_object.data"]["scheduler_hints"] == {}


@pytest.mark.parametrize("fields", [{}, {"requested_destination": IN_ITS_CELL}])
def test_a_rebuild_is_only_on_the_instances_own_host(fields):
    cloud = Cloud(running("own", instance("vm"), enabled=False), report("other"))
    request = {"uuids": ["vm"], **REBUILD, **fields}
    assert cloud.select(force_hosts=["own"], **request) == ["own"]
    assert "the instance's own host" in cloud.refusal(force_hosts=["other"], **request)


def test_a_forced_first_boot_is_no_rebuild():
    cloud = Cloud(report("a", memory_mb_used=16384))
    assert "the instance's own host" in cloud.refusal(force_hosts=["a"], **REBUILD)
    assert "MEMORY_MB removed" in cloud.refusal(2, force_hosts=["a"], **REBUILD)


@pytest.mark.parametrize(
    ("host", "fields"), [({"instances": None}, {}), ({}, {"requested_destination": IN_ITS_CELL})]
)
def test_a_rebuild_does_not_wait_for_a_report_to_list_the_instance(host, fields):
    cloud = Cloud(report("a", memory_mb_used=16384, **host))
    assert cloud.select(force_hosts=["a"], **REBUILD, **fields) == ["a"]


@pytest.mark.parametrize(
    ("fields", "private"),
    [
        (
            {"instance_group": group("affinity"), "scheduler_hints": {"group_scope": "id"}},
            "filter_tenant_id",
        ),
        ({"image": {"trait:LICENSED": "required"}}, "CUSTOM_LICENSED"),
        ({"extra_specs": {"resources:CUSTOM_FGPA": "1"}}, "CUSTOM_FPGA"),
    ],
)
def test_only_operators_are_told_the_name_that_a_request_nearly_has(fields, private):
    cloud = Cloud(
        report("a", traits=["CUSTOM_LICENSED"], inventories={"CUSTOM_FPGA": {"total": 1}})
    )
    cloud.aggregate("kept", ["a"], filter_tenant_id="project")
    inspector, request = Inspector(cloud.scheduler), cloud.request(**fields)

    assert private not in cloud.refusal(**fields)
    assert private in inspector.explain(request).refusal
    assert private in inspector.capacity(request).reason


def test_a_refusal_does_not_name_the_metadata_key_of_a_stacks_rule():
    cloud = Cloud(*(report(name, labels={"power_feed": name}) for name in "ab"))
    apart = rule("anti-affinity", "vm", scope="power_feed")
    Desk(cloud.scheduler, cloud.reader).create("shop", member(count=2), rules=[apart])
    own, _ = cloud.select(uuids=["first", "second"], **hint("shop"))

    refusal = cloud.refusal(uuids=["first"], ignore_hosts=[own], requested_destination=IN_ITS_CELL)
    assert "its hold's anti-affinity" in refusal
    assert "power_feed" not in refusal
