"""The four `aggregate-*` policies of server groups."""

import pytest

from scheduler_worker.model.errors import UnsupportedPolicyException
from tests.support.builders import Cloud, group, new_uuids, report
from tests.support.domains import cloud_of

TOGETHER, APART = "aggregate-affinity", "aggregate-anti-affinity"
NEAR, FAR = "aggregate-soft-affinity", "aggregate-soft-anti-affinity"
WEIGHERS = [
    "ServerGroupAggregateSoftAffinityWeigher",
    "ServerGroupAggregateSoftAntiAffinityWeigher",
]


def overlapping(instances=None, key=None, **options):
    """Two racks, an aggregate `ssd` across them, and h5 in nothing."""
    if key:
        options["aggregate_affinity_metadata_key"] = key
    hosts = [report(f"h{n}", instances=(instances or {}).get(f"h{n}", [])) for n in range(1, 6)]
    cloud = cloud_of(*hosts, weight_classes=WEIGHERS, **options)
    cloud.aggregate("rack1", ["h1", "h2"], rack="1")
    cloud.aggregate("rack2", ["h3", "h4"], rack="2")
    cloud.aggregate("ssd", ["h2", "h3"])
    return cloud


def node(name, **fields):
    return report("compute", hypervisor_hostname=name, hypervisor_type="ironic", **fields)


def bare_metal(*nodes):
    cloud = cloud_of(*map(node, nodes or ("n1", "n2", "n3", "n4")), weight_classes=WEIGHERS)
    cloud.aggregate("rack1", ["n1", "n2"])
    cloud.aggregate("rack2", ["n3", "n4"])
    cloud.aggregate("computes", ["compute"])
    return cloud


@pytest.mark.parametrize("known_by", ["members", "hosts"])
@pytest.mark.parametrize(
    ("policy", "member_on", "key", "expected"),
    [
        (TOGETHER, None, None, "h1 h2 h3 h4"),
        (TOGETHER, "h1", None, "h1"),
        (TOGETHER, "h2", None, "h1 h2"),
        (TOGETHER, "h1", "rack", "h1 h2"),
        (TOGETHER, "h5", None, ""),
        (APART, None, None, "h1 h2 h3 h4 h5"),
        (APART, "h1", None, "h3 h4 h5"),
        (APART, "h2", None, "h4 h5"),
        (APART, "h2", "rack", "h3 h4 h5"),
        (APART, "h5", None, "h1 h2 h3 h4 h5"),
    ],
)
def test_hard_policies(policy, member_on, key, expected, known_by):
    known = {"members": ["m"], "hosts": [member_on]}[known_by] if member_on else []
    cloud = overlapping({member_on: ["m"]}, key)
    assert cloud.passing(instance_group=group(policy, **{known_by: known})) == expected.split()


@pytest.mark.parametrize(
    ("policy", "weights", "pick"),
    [(NEAR, [1, 0.75, 0.5, 0.5, 0], "h1"), (FAR, [0, 0.25, 0.5, 0.5, 1], "h5")],
)
def test_soft_policies_weigh_the_mean_over_a_hosts_aggregates(policy, weights, pick):
    cloud = overlapping({"h1": ["x", "y"], "h3": ["z"]})
    fields = {"instance_group": group(policy, members=["x", "y", "z"], hosts=["h1", "h3"])}
    assert list(cloud.weights(**fields).values()) == weights
    assert cloud.select(**fields) == [pick]


@pytest.mark.parametrize(
    ("policy", "count", "expected"),
    [(TOGETHER, 2, "n1 n2"), (APART, 2, "n1 n3"), (FAR, 3, "n1 n3 n2"), (NEAR, 3, "n1 n2 n3")],
)
def test_a_batch_on_bare_metal_sees_its_own_picks(policy, count, expected):
    assert bare_metal().select(count, instance_group=group(policy)) == expected.split()


@pytest.mark.parametrize("policy", [TOGETHER, APART])
def test_three_on_bare_metal_are_refused_and_claim_nothing(policy):
    cloud = bare_metal()
    assert f"the {policy} of server group" in cloud.refusal(3, instance_group=group(policy))
    assert cloud.scheduler.status()["claims"] == 0


def test_affinity_starts_again_in_the_rack_that_has_room():
    cloud = bare_metal()
    cloud.report(node("n2", instances=["other"]))
    assert cloud.select(2, instance_group=group(TOGETHER)) == ["n3", "n4"]


def test_affinity_starts_again_on_a_host_whose_aggregates_reach_further():
    cloud = overlapping()
    assert sorted(cloud.select(2, memory_mb=16384, instance_group=group(TOGETHER))) == ["h1", "h2"]


def test_anti_affinity_gives_up_a_pick_that_used_up_two_aggregates():
    cloud = cloud_of(report("both"), report("left"), report("right"))
    cloud.aggregate("left", ["both", "left"])
    cloud.aggregate("right", ["both", "right"])
    assert cloud.select(2, instance_group=group(APART)) == ["left", "right"]


@pytest.mark.parametrize(("policy", "second"), [(APART, "n3"), (TOGETHER, "n2")])
def test_a_second_request_sees_the_first_before_it_is_reported(policy, second):
    cloud = bare_metal()
    assert [cloud.select(instance_group=group(policy))[0] for _ in range(2)] == ["n1", second]


@pytest.mark.parametrize("known", [{"members": ["m"]}, {"nodes": ["n1"]}])
def test_the_name_of_a_bare_metal_compute_host_stands_for_no_aggregate(known):
    cloud = bare_metal()
    cloud.report(node("n1", instances=["m"]))
    assert cloud.passing(instance_group=group(APART, hosts=["compute"], **known)) == ["n3", "n4"]
    assert cloud.passing(instance_group=group(TOGETHER, hosts=["compute"], **known)) == ["n2"]


@pytest.mark.parametrize("named", [{"nodes": ["n1"]}, {"hosts": ["n1"]}])
def test_a_name_that_never_reported_stands_for_the_aggregates_that_list_it(named):
    cloud = bare_metal("n2", "n3")
    assert cloud.passing(instance_group=group(APART, **named)) == ["n3"]


def test_a_name_in_no_aggregate_changes_nothing():
    cloud = overlapping()
    assert len(cloud.passing(instance_group=group(APART, hosts=["stranger"]))) == 5
    assert (len(cloud.cache.aggregates), len(cloud.cache.fleet)) == (3, 5)
    assert cloud.cache.fleet.aggregates.listing("stranger") == ()


def test_members_on_hosts_that_are_not_candidates_count():
    cloud = overlapping({"h1": ["m"]})
    fields = {"instance_group": group(APART, members=["m"]), "ignore_hosts": ["h1"]}
    assert cloud.passing(**fields) == ["h3", "h4", "h5"]


def test_the_instance_being_placed_is_left_out():
    cloud = overlapping({"h1": ["m"]})
    fields = {"uuids": ["m"], "instance_group": group(TOGETHER, members=["m"], hosts=["h1"])}
    assert cloud.passing(**fields) == ["h1", "h2", "h3", "h4"]


def test_a_reason_names_the_aggregate():
    reason = overlapping().why_not("h2", instance_group=group(TOGETHER, hosts=["h1"]))
    assert reason == "ServerGroupAggregateAffinityFilter: the group is not in aggregate ssd"


def test_weighers_count_instances_and_keep_nothing_for_the_next_request():
    crowd = new_uuids(10)
    cloud = overlapping({"h1": crowd, "h4": ["m"]}, "rack")
    large = cloud.weights(instance_group=group(NEAR, "large", members=[*crowd, "m"]))
    assert list(large.values()) == [1, 1, 0.1, 0.1, 0]
    state = [dict(vars(weigher)) for weigher in cloud.scheduler.engine.weighers]
    small = cloud.weights(instance_group=group(NEAR, "small", members=["m"]))
    assert list(small.values()) == [0, 0, 1, 1, 0]
    assert [vars(weigher) for weigher in cloud.scheduler.engine.weighers] == state


@pytest.mark.parametrize("multiplier", [3, -2])
def test_the_multiplier_is_that_of_the_loaded_config(multiplier):
    cloud = overlapping(aggregate_soft_affinity_weight_multiplier=multiplier)
    assert cloud.weights(instance_group=group(NEAR, hosts=["h1"]))["h1"] == multiplier
    warnings = " ".join(cloud.scheduler.engine.config_warnings)
    assert ("turns the policy into its opposite" in warnings) == (multiplier < 0)


def test_the_weighers_are_among_all_weighers():
    assert set(WEIGHERS) <= {weigher.name for weigher in Cloud().scheduler.engine.weighers}


@pytest.mark.parametrize(
    ("policy", "missing"),
    [
        (TOGETHER, "ServerGroupAggregateAffinityFilter"),
        (APART, "ServerGroupAggregateAntiAffinityFilter"),
        (NEAR, "ServerGroupAggregateSoftAffinityWeigher"),
        (FAR, "ServerGroupAggregateSoftAntiAffinityWeigher"),
        ("affinity", "ServerGroupAffinityFilter"),
        ("anti-affinity", "ServerGroupAntiAffinityFilter"),
        ("soft-affinity", "ServerGroupSoftAffinityWeigher"),
        ("soft-anti-affinity", "ServerGroupSoftAntiAffinityWeigher"),
        ("made-up", "A plug-in for policy 'made-up'"),
    ],
)
def test_a_policy_that_nothing_enforces_is_refused(policy, missing):
    # Each of these names is part of the name of a filter that is missing.
    similar = ["AffinityFilter", "GroupAffinityFilter", "GroupAntiAffinityFilter"]
    cloud = cloud_of(report("a"), enabled_filters=similar)
    with pytest.raises(UnsupportedPolicyException, match=f"{missing} not configured"):
        cloud.select(instance_group=group(policy))
