"""Nova's server groups: over hosts, and widened by `group_scope`."""

import pytest

from scheduler_worker.bus.wire.legacy_request import read_legacy_request
from scheduler_worker.model.errors import NoValidHost
from tests.support.builders import Cloud, group, new_uuids, report
from tests.support.domains import racked


def scoped(policy, scope="rack", **fields):
    return {"instance_group": group(policy, **fields), "scheduler_hints": {"group_scope": scope}}


def two_racks(**options):
    return Cloud(*(racked(host, f"r{host[0]}") for host in ("a1", "a2", "b1", "b2")), **options)


# Over hosts


def test_a_place_outlives_confirmation_until_the_instance_leaves():
    cloud = Cloud(report("a"))
    cloud.select(uuids=["x"], instance_group=group("anti-affinity"))
    cloud.report(report("a", instances=["x"]))
    assert cloud.passing(instance_group=group("anti-affinity")) == []
    cloud.report(report("a"))
    assert cloud.passing(instance_group=group("anti-affinity")) == ["a"]


def test_the_nodes_of_one_host_share_its_limit():
    cloud = Cloud(*(report("a", hypervisor_hostname=node) for node in ("n1", "n2")))
    fields = {"instance_group": group("anti-affinity", rules={"max_server_per_host": 3})}
    assert "instance 4 of 4" in cloud.refusal(4, **fields)
    assert len(cloud.select(3, **fields)) == 3


def test_a_member_may_resize_where_it_is_even_beside_another():
    cloud = Cloud(report("a", instances=["x", "y"]))
    members = group("anti-affinity", members=["x", "y"], hosts=["a"])
    assert cloud.passing(uuids=["x"], instance_group=members) == ["a"]


def test_affinity_holds_a_moving_member_to_the_named_hosts_as_nova_does():
    cloud = Cloud(report("a", instances=["x"]), report("b"))
    alone = group("affinity", members=["x"], hosts=["a"])
    assert cloud.passing(uuids=["x"], instance_group=alone) == ["a"]


def test_soft_weights_count_members_and_do_not_carry_over_between_requests():
    crowd = new_uuids(10)
    cloud = Cloud(
        report("a", instances=crowd),
        report("b", instances=["x"]),
        report("c"),
        weight_classes=["ServerGroupSoftAffinityWeigher"],
    )
    large = group("soft-affinity", "large", members=[*crowd, "x"])
    assert cloud.weights(instance_group=large) == {"a": 1, "b": 0.1, "c": 0}
    small = group("soft-affinity", "small", members=["x"])
    assert cloud.weights(instance_group=small) == {"a": 0, "b": 1, "c": 0}


# Looking ahead


def stacking(*hosts):
    return Cloud(*hosts, weight_classes=["RAMWeigher"], ram_weight_multiplier=-1)


def test_affinity_starts_again_on_the_best_host_that_holds_all():
    cloud = stacking(racked("tiny", None, 1), racked("mid", None, 3), racked("big", None, 9))
    assert cloud.select(3, instance_group=group("affinity")) == ["mid"] * 3
    assert cloud.scheduler.status()["claims"] == 3


def test_the_one_rack_that_fits_is_found_among_very_many():
    small = [racked(f"h{number}", f"r{number}", 1) for number in range(600)]
    cloud = stacking(*small, racked("x1", "last", 2), racked("x2", "last", 2))
    assert cloud.select(4, **scoped("affinity")) == ["x1", "x1", "x2", "x2"]


def test_a_request_that_fits_no_rack_claims_nothing():
    cloud = Cloud(racked("a", "r1", 2), racked("b", "r2", 2))
    assert "the affinity by rack of server group" in cloud.refusal(3, **scoped("affinity"))
    assert cloud.scheduler.status()["claims"] == 0


# Over a scope


@pytest.mark.parametrize(
    ("policy", "count", "rules", "expected"),
    [
        ("anti-affinity", 2, {}, ["a1", "b1"]),
        ("anti-affinity", 4, {"max_server_per_host": 2}, ["a1", "a2", "b1", "b2"]),
        ("affinity", 4, {}, ["a1", "a2", "a1", "a2"]),
    ],
)
def test_a_scope_widens_a_hard_policy(policy, count, rules, expected):
    assert two_racks().select(count, **scoped(policy, rules=rules)) == expected


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("soft-affinity", {"a1": 1, "a2": 1, "b1": 0, "b2": 0}),
        ("soft-anti-affinity", {"a1": 0, "a2": 0, "b1": 1, "b2": 1}),
    ],
)
def test_a_scope_widens_a_soft_policy(policy, expected):
    weighers = ["ServerGroupSoftAffinityWeigher", "ServerGroupSoftAntiAffinityWeigher"]
    assert two_racks(weight_classes=weighers).weights(**scoped(policy, hosts=["a1"])) == expected


def test_a_host_with_no_rack_does_not_attract_every_member_of_a_soft_group():
    cloud = Cloud(
        racked("a", None), racked("b", "r1"), weight_classes=["ServerGroupSoftAntiAffinityWeigher"]
    )
    assert cloud.select(4, **scoped("soft-anti-affinity")) == ["a", "b", "a", "b"]


@pytest.mark.parametrize("policy", ["affinity", "anti-affinity"])
def test_a_host_with_no_value_fails_a_hard_policy(policy):
    cloud = Cloud(racked("a", "r1"), racked("b", None))
    assert cloud.passing(**scoped(policy)) == ["a"]
    assert cloud.why_not("b", **scoped(policy)).endswith(": is in no rack")


def test_reasons_name_the_domain():
    cloud = two_racks()
    apart, together = (scoped(policy, hosts=["a1"]) for policy in ("anti-affinity", "affinity"))
    assert cloud.why_not("a2", **apart).endswith(
        "rack ra already has 1 member of the group, and the limit is 1"
    )
    assert cloud.why_not("b1", **together).endswith("the group is not in rack rb")


def test_a_host_in_no_zone_is_in_the_default_one():
    cloud = Cloud(report("a"), report("b"), report("c"))
    cloud.aggregate("east", ["c"], availability_zone="east")
    fields = scoped("anti-affinity", "availability_zone")
    assert cloud.select(2, **fields) == ["a", "c"]
    assert cloud.passing(**fields) == []


@pytest.mark.parametrize("policy", ["anti-affinity", "affinity"])
def test_an_only_member_may_move_anywhere(policy):
    cloud = two_racks()
    cloud.report(racked("a1", "ra", instances=["x"]))
    fields = scoped(policy, members=["x"], hosts=["a1"])
    assert cloud.passing(uuids=["x"], **fields) == ["a1", "a2", "b1", "b2"]


def test_a_member_that_is_moving_within_a_rack_counts_once():
    cloud = two_racks()
    cloud.report(racked("a1", "ra", instances=["x"]), racked("a2", "ra", instances=["x"]))
    fields = scoped("anti-affinity", members=["x"], rules={"max_server_per_host": 2})
    assert cloud.passing(**fields) == ["a1", "a2", "b1", "b2"]


@pytest.mark.parametrize("policy", ["anti-affinity", "soft-anti-affinity"])
class TestTheFirstScope:
    def test_binds_members_that_give_none_even_after_the_first_has_gone(self, policy):
        cloud = two_racks(soft_anti_affinity_weight_multiplier=10)
        assert cloud.select(uuids=["first"], **scoped(policy)) == ["a1"]
        assert cloud.select(instance_group=group(policy)) == ["b1"]
        cloud.scheduler.release(["first"])
        cloud.report(racked("b2", "rb", 999))
        assert cloud.select(instance_group=group(policy)) == ["a1"]

    @pytest.mark.parametrize(("first", "then"), [("rack", "host"), ("host", "rack")])
    def test_refuses_another(self, policy, first, then):
        cloud = two_racks()
        cloud.select(**scoped(policy, first))
        reason = cloud.refusal(**scoped(policy, then), force_hosts=["b1"])
        assert reason == f"Server group group has group_scope {first!r}, not {then!r}."

    def test_must_be_a_known_key(self, policy):
        assert "Unknown group_scope 'rakc'" in Cloud(report("a")).refusal(**scoped(policy, "rakc"))


@pytest.mark.parametrize(("scope", "choices"), [("rack", 1), ("host", 3)])
def test_no_alternates_under_a_hard_rule_wider_than_a_host(scope, choices):
    (selections,) = two_racks().decide(alternates=True, **scoped("anti-affinity", scope)).selections
    assert len(selections) == choices


@pytest.mark.parametrize("by_label", [True, False])
def test_a_place_counts_for_a_worker_that_never_heard_from_its_node(tmp_path, by_label):
    url = f"sqlite:///{tmp_path}/ledger"
    hosts = [racked(host, f"r{host[0]}" if by_label else None) for host in ("a1", "a2", "b1")]
    first, second = Cloud(*hosts, ledger_url=url), Cloud(*hosts[1:], ledger_url=url)
    if not by_label:
        first.aggregate("ra", ["a1", "a2"], rack="ra")
        first.aggregate("rb", ["b1"], rack="rb")
    assert first.select(**scoped("anti-affinity")) == ["a1"]
    assert second.select(**scoped("anti-affinity")) == ["b1"]


def test_a_host_that_changes_racks_takes_its_members_along():
    cloud = two_racks()
    cloud.select(**scoped("anti-affinity"))
    cloud.aggregate("moved", ["a1"], rack="rb")
    assert cloud.passing(**scoped("anti-affinity")) == ["a2"]


# The classic filters


def classic(cloud, count, **properties):
    request = read_legacy_request(
        cloud.reader,
        {"instance_type": {"memory_mb": 1024, "vcpus": 1}, "num_instances": count},
        properties,
    )
    return [first.host for first, *_ in cloud.scheduler.select(request).selections]


@pytest.mark.parametrize(
    ("name", "properties", "expected"),
    [
        ("GroupAffinityFilter", {"scheduler_hints": {"group": "g"}}, ["a", "a"]),
        ("GroupAffinityFilter", {"group_policies": ["legacy"], "group_hosts": ["c"]}, ["c", "c"]),
        ("GroupAffinityFilter", {}, ["a", "b"]),
        ("GroupAntiAffinityFilter", {"scheduler_hints": {"group": "g"}}, ["a", "b"]),
        ("GroupAntiAffinityFilter", {"group_hosts": ["a"]}, ["b", "c"]),
    ],
)
def test_classic_filters_go_by_group_hosts_and_each_pick(name, properties, expected):
    cloud = Cloud(report("a"), report("b"), report("c"), enabled_filters=[name])
    assert classic(cloud, 2, **properties) == expected


def test_classic_anti_affinity_runs_out_of_hosts():
    cloud = Cloud(report("a"), enabled_filters=["GroupAntiAffinityFilter"])
    with pytest.raises(NoValidHost, match="GroupAntiAffinityFilter removed the last host"):
        classic(cloud, 2, scheduler_hints={"group": "g"})


def test_classic_filters_leave_groups_with_a_policy_alone():
    filters = ["GroupAffinityFilter", "ServerGroupAntiAffinityFilter"]
    cloud = Cloud(report("a"), report("b"), enabled_filters=filters)
    assert cloud.select(2, instance_group=group("anti-affinity")) == ["a", "b"]
