"""The checks that run whichever filters are enabled."""

import pytest

from tests.support.builders import Cloud, new_uuids, report

PINNED = {"vcpus": 4, "extra_specs": {"hw:cpu_policy": "dedicated"}}
REBUILD = {"scheduler_hints": {"_nova_check_type": ["rebuild"]}}


def inventory(resource, **figures):
    return {"inventories": {resource: figures}}


@pytest.mark.parametrize(
    ("host", "request_fields", "reason"),
    [
        ({"memory_mb_used": 15360}, {}, None),
        (
            {"memory_mb_used": 15361},
            {},
            "MEMORY_MB: has 1023 MiB free, but the instance needs 1 GiB of RAM",
        ),
        ({"memory_mb_used": 16384, "ram_allocation_ratio": 1.5}, {}, None),
        ({"vcpus_used": 63}, {}, None),
        ({"vcpus_used": 64}, {}, "VCPU: has 0 free, but the instance needs 1 vCPU"),
        ({}, {"vcpus": 17}, "VCPU: gives one instance at most 16, but this one needs 17 vCPUs"),
        ({"vcpus": None, "local_gb": None}, {"vcpus": 999, "root_gb": 99999}, None),
        ({"memory_mb": None}, {"memory_mb": 0}, "vacancy: reports no RAM"),
        (
            {"local_gb": 10},
            {"flavor": {"swap": 1}},
            "DISK_GB: has 10 GiB free, but the instance needs 11 GiB of disk",
        ),
        ({"local_gb": 1}, {"is_bfv": True}, None),
        ({"local_gb": 1}, {"extra_specs": {"resources:DISK_GB": "0"}}, None),
        (
            inventory("MEMORY_MB", total=2048, reserved=1025),
            {},
            "MEMORY_MB: has 1023 MiB free, but the instance needs 1 GiB of RAM",
        ),
        ({"memory_mb_used": 16384, **inventory("MEMORY_MB", total=1024)}, {}, None),
        ({"memory_mb": None, **inventory("MEMORY_MB", total=1024)}, {}, None),
        (
            {},
            {"extra_specs": {"resources:VGPU": "1"}},
            "VGPU: has none, but the instance needs 1 VGPU",
        ),
        (inventory("VGPU", total=2, used=1), {"extra_specs": {"resources:VGPU": "1"}}, None),
        (
            inventory("PCPU", total=3),
            PINNED,
            "PCPU: has 3 free, but the instance needs 4 dedicated CPUs",
        ),
        ({"vcpus_used": 64, **inventory("PCPU", total=4)}, PINNED, None),
        ({}, PINNED, None),
        ({"vcpus_used": 61}, PINNED, "VCPU: has 3 free, but the instance needs 4 vCPUs"),
        ({}, {"extra_specs": {"trait:CUSTOM_A": "required"}}, "traits: lacks trait CUSTOM_A"),
        ({"traits": ["CUSTOM_A"]}, {"image": {"traits_required": ["CUSTOM_A"]}}, None),
        (
            {"traits": ["COMPUTE_STATUS_DISABLED"]},
            {},
            "traits: has forbidden trait COMPUTE_STATUS_DISABLED",
        ),
        ({}, {"availability_zone": "nova"}, None),
        ({}, {"availability_zone": "east"}, "zone: is in zone nova, not east"),
        ({"labels": {"availability_zone": "east, west"}}, {"availability_zone": "west"}, None),
        (
            {"hypervisor_type": "ironic", "instances": ["other"]},
            {},
            "vacancy: is a bare-metal node that is in use",
        ),
        ({"cell_disabled": True}, {}, "cell: is in a disabled cell"),
    ],
)
@pytest.mark.parametrize("forcing", [{}, {"force_hosts": ["a"]}], ids=["free", "forced"])
def test_verdicts(host, request_fields, reason, forcing):
    cloud = Cloud(report("a", **host), enabled_filters="AllHostsFilter")
    if reason is None:
        assert cloud.select(**request_fields, **forcing) == ["a"]
    else:
        assert cloud.why_not("a", **request_fields, **forcing) == reason
        assert reason.split(":")[0] in cloud.refusal(**request_fields, **forcing)


@pytest.fixture
def cloud():
    return Cloud(
        report("a", cell_uuid="one"),
        report("B", cell_uuid="one", hypervisor_hostname="b1"),
        report("B", cell_uuid="one", hypervisor_hostname="b2"),
        report("c", cell_uuid="two"),
        report("off", cell_uuid="two", enabled=False),
    )


@pytest.mark.parametrize(
    ("request_fields", "passing"),
    [
        ({}, "a b1 b2 c"),
        ({"ignore_hosts": ["b", "unknown"]}, "a c"),
        ({"force_hosts": ["b", "OFF"]}, "b1 b2 off"),
        ({"force_hosts": ["B"], "force_nodes": ["b2"]}, "b2"),
        ({"force_nodes": ["B2"]}, ""),
        ({"force_hosts": ["a"], "ignore_hosts": ["a"]}, ""),
        ({"force_hosts": ["off"], "scheduler_hints": {"_nova_check_type": ["live_migrate"]}}, ""),
        ({"requested_destination": {"host": "B"}}, "b1 b2"),
        ({"requested_destination": {"node": "b1"}}, "b1"),
        ({"requested_destination": {"host": "off"}}, ""),
        ({"requested_destination": {"cell": {"uuid": "two"}}}, "c"),
        (
            {"requested_destination": {"cell": {"uuid": "two"}, "allow_cross_cell_move": True}},
            "a b1 b2 c",
        ),
    ],
)
def test_named_hosts_and_cells(cloud, request_fields, passing):
    assert cloud.passing(**request_fields) == passing.split()


def test_a_requested_host_must_exist_by_that_exact_name(cloud):
    assert (
        cloud.refusal(requested_destination={"host": "b"}) == "No such host - host: b node: None "
    )


def test_requested_aggregates_are_anded_and_commas_are_ored(cloud):
    cloud.aggregate("x", ["a", "c"])
    cloud.aggregate("y", ["B"])
    cloud.aggregate("z", ["B", "c"])
    assert cloud.passing(requested_destination={"aggregates": ["x,y", "z"]}) == ["b1", "b2", "c"]
    assert cloud.passing(requested_destination={"forbidden_aggregates": ["z"]}) == ["a"]


def test_a_rebuild_passes_a_full_disabled_host_and_claims_nothing():
    cloud = Cloud(report("a", enabled=False, memory_mb_used=16384, instances=["vm"]))
    ((selection,),) = cloud.decide(uuids=["vm"], force_hosts=["a"], **REBUILD).selections
    assert (selection.host, selection.resources) == ("a", None)
    assert cloud.scheduler.status()["claims"] == 0
    assert "ImagePropertiesFilter" in cloud.refusal(
        uuids=["vm"], force_hosts=["a"], image={"hw_architecture": "s390x"}, **REBUILD
    )


def test_alternates_are_the_best_unchosen_nodes_of_the_same_cell(cloud):
    def names(decision):
        return [[selection.node for selection in each] for each in decision.selections]

    assert names(cloud.decide(alternates=True)) == [["b1", "b2", "a"]]
    assert names(cloud.decide(3, alternates=True)) == [["b2", "b1"], ["a", "b1"], ["c"]]
    assert cloud.scheduler.status()["claims"] == 4


def test_a_refusal_gives_the_step_and_the_counts_but_no_host(cloud):
    assert cloud.refusal(5, memory_mb=16384) == (
        "There are not enough hosts available. MEMORY_MB removed the last host for instance 5 of 5"
        " (needs 16 GiB of RAM). Hosts left: 5 at first, ComputeFilter 4, earlier instances 0."
    )
    assert Cloud().refusal().endswith("No host has reported to the scheduler.")


@pytest.mark.parametrize(
    ("sizes", "left"),
    [([16384], "1 at first"), ([16384, 1024], "2 at first, MEMORY_MB 1")],
)
def test_hosts_that_a_request_uses_up_itself_go_to_the_step_earlier_instances(sizes, left):
    cloud = Cloud(*(report(f"h{size}", memory_mb=size) for size in sizes))
    refusal = cloud.refusal(2, memory_mb=16384)
    assert "MEMORY_MB removed the last host for instance 2 of 2" in refusal
    assert refusal.endswith(f"Hosts left: {left}, earlier instances 0.")


def test_a_bare_metal_node_is_closed_only_while_it_is_in_use():
    cloud = Cloud(report("a", hypervisor_type="ironic"))
    fleet, uuid = cloud.cache.fleet, new_uuids(1)[0]
    assert (cloud.select(uuids=[uuid]), fleet.closed) == (["a"], {cloud.node("a")})
    assert "vacancy" in cloud.refusal()
    cloud.report(report("a", hypervisor_type="ironic", instances=[uuid]))
    cloud.report(report("a", hypervisor_type="ironic", instances=[]))
    assert not fleet.closed and cloud.select() == ["a"]
    cloud.cache.remove_nodes([cloud.node("a").key])
    assert not fleet.closed
