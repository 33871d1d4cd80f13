"""What `explain` finds, and the words in which the command says it."""

import pytest

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.cmd.manage.narration import narrate
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.plugin import HostFilter
from scheduler_worker.service.inspector import Inspector
from tests.support import hardware
from tests.support.builders import Cloud, group, new_uuids, report


class NeedsLabelFilter(HostFilter):
    """Raises on a host without the label, which the trait check usually keeps from it."""

    def host_passes(self, host, request):
        return host.report.facts.labels["model"] == "new"


def explain(cloud, host=None, **fields):
    return plain(Inspector(cloud.scheduler).explain(cloud.request(**fields), host))


def misses(explanation):
    return [
        (miss["host"], *(each["reason"] for each in miss["reasons"]))
        for miss in explanation["nearest_misses"]
    ]


def relaxed(explanation):
    return [relaxation["step"] for relaxation in explanation["relaxations"]]


@pytest.fixture
def cloud():
    return Cloud(
        report("small", memory_mb=4096),
        report("medium", memory_mb=6144),
        report("off", enabled=False, disabled_reason="new disks"),
        report("tiny-off", memory_mb=1024, enabled=False),
    )


@pytest.mark.parametrize("driver", ["filter_scheduler", "solver_scheduler", "base_scheduler"])
def test_it_foretells_the_selection_and_claims_nothing(driver):
    cloud = Cloud(
        report("a"), report("b", memory_mb=32768), config={"scheduler": {"driver": driver}}
    )
    explanation = explain(cloud, count=2, memory_mb=12000)
    assert cloud.scheduler.status()["claims"] == 0
    assert explanation["selected"] == cloud.select(2, memory_mb=12000)
    assert {node["host"] for node in explanation["ranking"]} == {"a", "b"}
    assert relaxed(explain(cloud, memory_mb=40000)) == ["MEMORY_MB"]


def test_the_shares_add_up_to_the_weights_that_decide(cloud):
    ranking = explain(cloud)["ranking"]
    assert [(node["host"], node["rank"]) for node in ranking] == [("medium", 1), ("small", 2)]
    assert {node["host"]: node["weight"] for node in ranking} == pytest.approx(cloud.weights())
    assert ranking[1]["weights"]["RAMWeigher"] == pytest.approx(4096 / 6144)
    assert all(sum(n["weights"].values()) == pytest.approx(n["weight"]) for n in ranking)


def test_nearest_misses_fail_the_fewest_steps_and_by_the_least(cloud):
    explanation = explain(cloud, memory_mb=8192)
    assert misses(explanation) == [
        ("medium", "has 6 GiB free, but the instance needs 8 GiB of RAM"),
        ("small", "has 4 GiB free, but the instance needs 8 GiB of RAM"),
        ("off", "is disabled: new disks"),
        (
            "tiny-off",
            "has 1 GiB free, but the instance needs 8 GiB of RAM",
            "is disabled: no reason given",
        ),
    ]
    nearest = {each["step"]: each["nearest"]["host"] for each in explanation["relaxations"]}
    assert nearest == {"MEMORY_MB": "medium", "ComputeFilter": "off"}


def test_two_obstacles_have_no_single_remedy(cloud):
    explanation = explain(cloud, memory_mb=99999, vcpus=99)
    assert narrate(explanation)[-1] == "Dropping a single constraint would not be enough."


@pytest.mark.parametrize("count", [3, 30], ids=["under the lock", "on a copy"])
def test_a_batch_is_explained_by_the_first_instance_left_over(count):
    cloud = Cloud(report("a"), report("b"))
    explanation = explain(cloud, count=count, instance_group=group("anti-affinity"))
    assert explanation["fitting"] == 2
    assert relaxed(explanation) == ["ServerGroupAntiAffinityFilter"]
    assert misses(explanation)[0] == (
        "a",
        "host a already has 1 member of the group, and the limit is 1",
    )
    assert cloud.scheduler.status()["claims"] == 0


def test_an_instance_does_not_stand_in_its_own_way_and_keeps_its_claim():
    cloud, uuids = Cloud(report("a")), new_uuids(1)
    cloud.select(uuids=uuids, memory_mb=16384)
    assert explain(cloud, uuids=uuids, memory_mb=16384)["selected"] == ["a"]
    assert cloud.node("a").free_ram_mb == 0


@pytest.mark.parametrize(
    ("host", "last_lines"),
    [
        ("OFF", ["off is refused:", "  ComputeFilter: is disabled: new disks"]),
        ("medium", ["", "medium passes, and ranks 1 with weight 3.000."]),
        (
            "small",
            [
                "small passes, and ranks 2 with weight 2.667.",
                "  It loses to medium on RAMWeigher by 0.333.",
            ],
        ),
    ],
)
def test_the_fate_of_a_named_host(cloud, host, last_lines):
    assert narrate(explain(cloud, host))[-2:] == last_lines


def test_a_build_failure_penalty_shows_in_the_explanation():
    cloud = Cloud(report("a", stats={"failed_builds": 1}), report("b"))
    assert "on BuildFailureWeigher by 1000000" in narrate(explain(cloud, "a"))[-1]


def test_an_unknown_host_is_an_error(cloud):
    with pytest.raises(InvalidRequest, match="No host is named 'nowhere'"):
        explain(cloud, "nowhere")


def test_a_filter_that_fails_on_hosts_that_it_would_never_see_does_no_harm():
    cloud = Cloud(
        report("plain"),
        report("old", traits=["CUSTOM_X"], labels={"model": "old"}),
        enabled_filters=[f"{__name__}.NeedsLabelFilter"],
    )
    explanation = explain(cloud, extra_specs={"trait:CUSTOM_X": "required"})
    assert relaxed(explanation) == ["NeedsLabelFilter"]


def test_refusals_with_no_step_to_blame_give_their_reason():
    options = ("limit_tenants_to_placement_aggregate", "placement_aggregate_required_for_tenants")
    cloud = Cloud(report("a"), config={"scheduler": dict.fromkeys(options, True)})

    assert narrate(explain(cloud)) == [
        "The request would be refused: Scheduling failed: No hosts available for tenant"
    ]
    assert "No host has reported" in narrate(explain(Cloud()))[0]


@pytest.mark.parametrize(
    ("hints", "reason"),
    [
        ({"valet_groups": "typo"}, "Unknown placement rule 'typo'."),
        ({"group_scope": "typo"}, "Unknown group_scope 'typo'"),
        ({"query": "typo"}, "The query hint cannot be used"),
    ],
)
def test_a_request_that_is_itself_at_fault_is_explained_by_its_fault(hints, reason):
    filters = ["ServerGroupAffinityFilter", "DiversityFilter", "JsonFilter"]
    cloud = Cloud(report("a"), enabled_filters=filters)
    explanation = explain(cloud, "a", instance_group=group("affinity"), scheduler_hints=hints)
    assert explanation["refusal"].startswith(reason)


def test_a_bad_query_does_not_hide_that_no_host_has_room():
    cloud = Cloud(report("a"), enabled_filters=["JsonFilter"])
    explanation = explain(cloud, memory_mb=20000, scheduler_hints={"query": "typo"})
    assert misses(explanation) == [
        ("a", "has 16 GiB free, but the instance needs 20000 MiB of RAM")
    ]


def test_only_hints_that_nothing_reads_are_listed():
    cloud = Cloud(report("a"), enabled_filters=["DifferentHostFilter"])
    hints = {"same_host": new_uuids(1), "different_host": new_uuids(1), "group": "g"}
    assert explain(cloud, scheduler_hints=hints)["unread_hints"] == ["group", "same_host"]
    in_group = explain(cloud, scheduler_hints=hints, instance_group=group("soft-affinity", "g"))
    assert in_group["unread_hints"] == ["same_host"]


GPU = {"resources:VGPU": "1"}
OTHERWISE = "No host that suits it otherwise"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"memory_mb": 98304}, "It needs 96 GiB of RAM. No host has more than 64 GiB"),
        ({"vcpus": 17}, "It needs 17 vCPUs. No host has more than 16"),
        ({"extra_specs": {"resources:FPGA": "1"}}, "It needs 1 FPGA. No host has any"),
        ({"memory_mb": 32768, "extra_specs": GPU}, f"{OTHERWISE} has more than 16 GiB"),
        ({"memory_mb": 32768, "availability_zone": "gpu"}, f"{OTHERWISE} has more than 16 GiB"),
        ({"extra_specs": {"trait:CUSTOM_X": "required"}}, "No host passes step traits"),
        (
            {"memory_mb": 40960, "extra_specs": {"hw:numa_nodes": "1"}},
            "has NUMA cells that could hold it",
        ),
        # These would fit a host once it had been emptied.
        ({"memory_mb": 65536}, None),
        ({"extra_specs": GPU}, None),
        ({"memory_mb": 32768, "extra_specs": {"hw:numa_nodes": "1"}}, None),
    ],
)
def test_it_says_when_no_host_could_take_a_request_even_if_empty(fields, words):
    cells = [hardware.cell(id, shared=8, memory=32768, memory_usage=30000) for id in (0, 1)]
    gpus = {
        "inventories": {"VGPU": {"total": 1, "used": 1}},
        "labels": {"availability_zone": "gpu"},
    }
    cloud = Cloud(
        report("large", memory_mb=65536, memory_mb_used=60000, numa_cells=cells),
        report("gpu", **gpus),
        enabled_filters=["ComputeFilter", "NUMATopologyFilter"],
    )
    explanation = explain(cloud, **fields)
    assert explanation["refusal"]
    if words:
        assert narrate(explanation)[1].endswith(f"{words}, even when empty.")
    else:
        assert explanation["never_fits"] is None
