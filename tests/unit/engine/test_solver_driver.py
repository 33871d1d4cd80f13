"""The solver as a driver: worked examples, groups, claims and start-up."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_worker.model.errors import ConfigError, NoValidHost, UnsupportedPolicyException
from scheduler_worker.planning.explain.explanation import explain
from scheduler_worker.plugin import HostFilter
from scheduler_worker.state.draft import Draft
from tests.support.builders import group, new_uuids, report
from tests.support.domains import RULE_FILTERS, RULES, of_type, profile, racked, spare, under
from tests.support.solver import abc, solver_cloud

GROUPS = ["ServerGroupAffinityConstraint", "ServerGroupAntiAffinityConstraint"]


@pytest.fixture(params=["FastSolver", "ExactSolver"])
def cloud_of(request):
    return lambda *reports, **options: solver_cloud(*reports, solver=request.param, **options)


def placed(cloud, count, **fields):
    return "".join(cloud.select(count, memory_mb=2048, **fields))


def test_a_batch_is_spread_by_free_ram(cloud_of):
    assert placed(cloud_of(*abc(), constraints=["RamConstraint"]), 4) == "AAAB"


def test_a_batch_that_does_not_fit_claims_nothing(cloud_of):
    cloud = cloud_of(*abc(), constraints=["RamConstraint"])
    assert cloud.refusal(8, memory_mb=2048) == (
        "There are not enough hosts available. MEMORY_MB leaves room for 7 of the 8 instances "
        "(needs 2 GiB of RAM). Hosts left: 3 at first, 3 with room for one or more."
    )
    assert cloud.scheduler.status()["claims"] == 0
    assert placed(cloud, 7) == "AAAABBC"


@pytest.mark.parametrize(
    "solver, options, expected",
    [
        ("FastSolver", {}, "AAAA"),
        ("ExactSolver", {}, "ABBC"),
        ("nova_solverscheduler.scheduler.solvers.pulp_solver.PulpSolver", {}, "ABBC"),
        ("ExactSolver", {"pulp_solver_timeout_seconds": 0}, "AAAA"),
    ],
)
def test_the_solvers_differ_when_stacking(solver, options, expected):
    cloud = solver_cloud(*abc(), solver=solver, ram_cost_multiplier=-1, **options)
    assert placed(cloud, 4) == expected


def test_a_new_affinity_group_starts_where_all_of_it_fits(cloud_of):
    cloud = cloud_of(*abc(), constraints=GROUPS, ram_cost_multiplier=-1)
    assert placed(cloud, 2, instance_group=group("affinity")) == "BB"


def test_a_new_anti_affinity_group_takes_one_place_on_each_host(cloud_of):
    cloud = cloud_of(*abc(), constraints=GROUPS)
    refusal = cloud.refusal(4, memory_mb=2048, instance_group=group("anti-affinity"))
    assert "ServerGroupAntiAffinityConstraint leaves room for 3 of the 4" in refusal
    assert placed(cloud, 3, instance_group=group("anti-affinity")) == "ABC"


@pytest.mark.parametrize("multiplier, expected", [(1, "AA"), (2, "AC")])
def test_soft_same_host_is_weighed_against_ram(cloud_of, multiplier, expected):
    cloud = cloud_of(
        *abc(C={"instances": ["friend"]}),
        costs=["RamCost", "AffinityCost"],
        affinity_cost_multiplier=multiplier,
    )
    assert placed(cloud, 2, scheduler_hints={"soft_same_host": "friend"}) == expected


@pytest.mark.parametrize("on_b, expected", [([], "AAA"), (["project"], "BBC")])
def test_a_project_keeps_to_one_rack(cloud_of, on_b, expected):
    instances = [{"uuid": "old", "project_id": project} for project in on_b]
    cloud = cloud_of(*abc(B={"instances": instances}), constraints=["TenantRackConstraint"])
    cloud.aggregate("r1", "A", rack="r1")
    cloud.aggregate("r2", "BC", rack="r2")
    assert placed(cloud, 3) == expected


def test_a_new_project_gets_a_rack_in_which_its_affinity_group_fits(cloud_of):
    hosts = map(racked, "abcd", "xxxy", (2, 2, 2, 3))
    cloud = cloud_of(*hosts, constraints=["TenantRackConstraint", *GROUPS])
    assert cloud.select(3, instance_group=group("affinity")) == list("ddd")


def test_chosen_hosts_are_charged_and_capacity_is_checked_by_default(cloud_of):
    cloud = cloud_of(*abc())
    assert [placed(cloud, 2) for _ in range(3)] == ["AA", "AB", "AB"]
    assert "room for 1 of the 2" in cloud.refusal(2, memory_mb=2048)


def test_a_cost_that_does_not_vary_with_the_count_decides_alone(cloud_of):
    cloud = cloud_of(
        *abc(B={"instances": [{"uuid": "old", "project_id": "project"}]}),
        costs=["TenantRackAffinityCost"],
    )
    assert placed(cloud, 3) == "ABB"


def test_ties_go_by_name_and_not_by_arrival(cloud_of):
    assert cloud_of(*map(report, "dcba")).select(6) == list("aabbcd")


def test_constraints_apply_to_forced_hosts(cloud_of):
    cloud = cloud_of(*abc(A={"enabled": False}))
    for count in (1, 2):
        assert "ActiveHostsConstraint" in cloud.refusal(count, force_hosts=["A"])
    assert placed(cloud, 2, force_hosts=["B"]) == "BB"


def test_an_empty_cache_is_named(cloud_of):
    assert cloud_of().refusal(2).endswith("No host has reported to the scheduler.")


def test_a_repeated_call_keeps_its_nodes():
    cloud, uuids = solver_cloud(*abc(), solver="ExactSolver", ram_cost_multiplier=-1), new_uuids(4)
    assert placed(cloud, 4, uuids=uuids) == "ABBC"
    cloud.report(report("0", memory_mb=2048))
    assert placed(cloud, 4, uuids=uuids[::-1]) == "CBBA"
    assert cloud.scheduler.status()["claims"] == 4
    cloud.report(report("C", enabled=False))
    assert placed(cloud, 4, uuids=uuids) == "ABB0"


def test_a_rebuild_claims_nothing_even_on_a_full_host(cloud_of):
    cloud = cloud_of(report("a", memory_mb_used=16384, instances=["vm"]), report("b"))
    hints = {"_nova_check_type": ["rebuild"]}
    assert cloud.select(uuids=["vm"], force_hosts=["a"], scheduler_hints=hints) == ["a"]
    assert cloud.scheduler.status()["claims"] == 0


def lists_of_nodes(cloud, count, **fields):
    decision = cloud.decide(count, alternates=True, **fields)
    return ["".join(each.node for each in selections) for selections in decision.selections]


def test_alternates_are_the_cheapest_hosts_that_got_no_instance(cloud_of):
    sizes = {"a": 2048, "b": 8192, "c": 4096, "d": 3072, "e": 8192}
    cloud = cloud_of(*(report(h, memory_mb=size) for h, size in sizes.items()), constraints=GROUPS)
    assert lists_of_nodes(cloud, 2) == ["bcd", "ecd"]
    assert lists_of_nodes(cloud, 2, instance_group=group("affinity")) == ["b", "b"]


def nodes(host, *sizes, rack=None):
    """The nodes of one host, with room for these numbers of instances."""
    labels = {"rack": rack} if rack else {}
    return [
        report(host, hypervisor_hostname=f"{host}{number}", memory_mb=1024 * size, labels=labels)
        for number, size in enumerate(sizes, 1)
    ]


def test_anti_affinity_counts_the_nodes_of_a_host_as_one(cloud_of):
    cloud = cloud_of(*nodes("a", 4, 8, 6), *nodes("b", 1), constraints=GROUPS)
    assert "room for 2 of the 3" in cloud.refusal(3, instance_group=group("anti-affinity"))
    assert cloud.select(2, instance_group=group("anti-affinity")) == ["a2", "b1"]


def test_an_affinity_group_may_use_all_the_nodes_of_one_host(cloud_of):
    cloud = cloud_of(*nodes("a", 3), *nodes("b", 2, 2), constraints=GROUPS)
    assert "room for 4 of the 5" in cloud.refusal(5, instance_group=group("affinity"))
    assert cloud.select(4, instance_group=group("affinity")) == ["b1", "b1", "b2", "b2"]


def test_a_scope_widens_the_group_and_leaves_no_alternates(cloud_of):
    racks = [*nodes("a", 9, rack="x"), *nodes("b", 8, rack="x"), *nodes("c", 2, rack="y")]
    cloud = cloud_of(*racks, *nodes("d", 16), *nodes("e", 1, rack="z"), constraints=GROUPS)
    scoped = {"scheduler_hints": {"group_scope": "rack"}}
    apart = group("anti-affinity")
    assert lists_of_nodes(cloud, 2, instance_group=apart, **scoped) == ["a1", "c1"]
    assert "room for 1 of the 2" in cloud.refusal(2, instance_group=apart)
    together = cloud.select(10, instance_group=group("affinity", "other"), **scoped)
    assert Counter(together) == {"a1": 5, "b1": 5}


def test_overlapping_domains_are_honoured(cloud_of):
    cloud = cloud_of(*abc(), constraints=["ServerGroupAggregateAntiAffinityConstraint"])
    cloud.aggregate("one", "AB")
    cloud.aggregate("two", "AC")
    assert placed(cloud, 2, instance_group=group("aggregate-anti-affinity")) == "BC"


@pytest.mark.parametrize(
    "policy, scope, expected",
    [
        ("soft-affinity", None, "AAA"),
        ("soft-anti-affinity", None, "ABC"),
        ("soft-anti-affinity", "rack", "ACA"),
    ],
)
def test_soft_policies_need_no_configuration(cloud_of, policy, scope, expected):
    cloud = cloud_of(*abc())
    cloud.aggregate("x", "AB", rack="x")
    hints = {"group_scope": scope}
    assert placed(cloud, 3, instance_group=group(policy), scheduler_hints=hints) == expected


@pytest.mark.parametrize(
    "rule, count, expected", [("rack-diversity", 2, "ac"), ("rack-quorum-diversity", 5, "acdac")]
)
def test_named_rules_are_kept(cloud_of, tmp_path, rule, count, expected):
    (tmp_path / "rules.json").write_text(json.dumps(RULES))
    cloud = cloud_of(
        *map(racked, "abcd", "xxyz", (16, 12, 8, 4)),
        constraints=RULE_FILTERS,
        config={"dynamic_aggregates": {"rules_file": tmp_path / "rules.json"}},
    )
    assert cloud.select(count, **under(rule)) == list(expected)


def test_a_spare_is_used_only_when_the_typed_hosts_are_full(cloud_of):
    cloud = cloud_of(
        spare("a", "x", gv=profile(32, 65536, 1000)),
        racked("b", "x", slots=2, labels={"gv": "true"}),
        constraints=["DynamicAggregateFilter", "TenantRackConstraint"],
    )
    assert cloud.select(3, extra_specs=of_type("gv")) == list("bba")
    assert cloud.node("a").host_type == "gv"


def test_a_hard_policy_needs_its_constraint():
    with pytest.raises(UnsupportedPolicyException, match="ServerGroupAffinityConstraint not conf"):
        solver_cloud(*abc()).select(2, instance_group=group("affinity"))


@settings(max_examples=60)
@given(
    hosts=st.lists(
        st.tuples(st.lists(st.integers(1, 4), min_size=1, max_size=2), st.sampled_from("xyz")),
        min_size=1,
        max_size=5,
    ),
    solver=st.sampled_from(["FastSolver", "ExactSolver"]),
    multiplier=st.sampled_from([-1, 1]),
    policy=st.sampled_from(["affinity", "anti-affinity"]),
    scope=st.sampled_from([None, "rack"]),
    limit=st.integers(1, 3),
    counts=st.lists(st.integers(1, 5), min_size=1, max_size=3),
)
def test_batches_succeed_exactly_when_they_keep_every_cap(
    hosts, solver, multiplier, policy, scope, limit, counts
):
    reports = [
        r for i, (sizes, rack) in enumerate(hosts) for r in nodes(f"h{i}", *sizes, rack=rack)
    ]
    cloud = solver_cloud(
        *reports, solver=solver, constraints=GROUPS, ram_cost_multiplier=multiplier
    )
    domain = {
        r["hypervisor_hostname"]: r["labels"]["rack"] if scope else r["host"] for r in reports
    }
    free = Counter({r["hypervisor_hostname"]: r["memory_mb"] // 1024 for r in reports})
    members = Counter()
    request = {
        "instance_group": group(policy, rules={"max_server_per_host": limit}),
        "scheduler_hints": {"group_scope": scope},
    }
    for count in counts:
        room = Counter(domain[node] for node in free.elements())
        if policy == "affinity":
            most = max((room[name] for name in members or room), default=0)
        else:
            most = sum(min(left, limit - members[name]) for name, left in room.items())
        if count > most:
            with pytest.raises(NoValidHost):
                cloud.select(count, **request)
            continue
        chosen = cloud.select(count, **request)
        free.subtract(chosen)
        members.update(domain[node] for node in chosen)
        assert min(free.values()) >= 0
        assert len(members) == 1 if policy == "affinity" else max(members.values()) <= limit


def test_explain_shows_each_cost():
    cloud = solver_cloud(*abc(), costs=["RamCost", "AffinityCost"])
    request = cloud.request(4, memory_mb=2048, scheduler_hints={"soft_same_host": ""})
    found = explain(cloud.scheduler.engine, Draft(cloud.cache, cloud.clock()), request)
    assert found.selected == list("AAAA")
    assert [(each.host, each.weights) for each in found.ranking] == [
        (host, {"RamCost": share, "AffinityCost": 1})
        for host, share in zip("ABC", (0.75, 0.25, 0), strict=True)
    ]
    assert found.unread_hints == []


class TwoPerHostFilter(HostFilter):
    def host_passes(self, host, request):
        return host.num_instances < 2


@pytest.mark.parametrize("extra_specs", [{}, of_type("gv")])
def test_a_filter_that_gives_no_count_is_asked_for_each_instance(cloud_of, extra_specs):
    constraints = [f"{__name__}.TwoPerHostFilter", "DynamicAggregateFilter"]
    assert placed(cloud_of(*abc(), constraints=constraints), 5, extra_specs=extra_specs) == "AABBC"


@pytest.mark.parametrize("name, expected", [("JsonConstraint", "AAA"), ("JsonFilter", "ABC")])
def test_only_the_filter_puts_a_query_again_after_each_pick(cloud_of, name, expected):
    hints = {"query": '["=", "$num_instances", 0]'}
    assert placed(cloud_of(*abc(), constraints=[name]), 3, scheduler_hints=hints) == expected


def test_every_unknown_name_is_in_one_error():
    with pytest.raises(ConfigError) as caught:
        solver_cloud(solver="SlowSolver", constraints=["RamConstrain", "No"], costs=["Price"])
    assert sorted(caught.value.faults) == [
        "unknown constraint 'No'",
        "unknown constraint 'RamConstrain' (did you mean RamConstraint?)",
        "unknown cost 'Price'",
        "unknown solver 'SlowSolver'",
    ]


def test_old_class_paths_are_accepted():
    package = "nova_solverscheduler.scheduler"
    cloud = solver_cloud(
        *abc(),
        constraints=[f"{package}.solvers.constraints.ram_constraint.RamConstraint"],
        costs=[f"{package}.solvers.costs.ram_cost.RamCost"],
        config={"scheduler": {"driver": f"{package}.solver_scheduler.ConstraintSolverScheduler"}},
    )
    assert placed(cloud, 4) == "AAAB"


def test_enabled_filters_stay_in_force_if_no_constraints_are_listed():
    filters = {"enabled_filters": ["NumInstancesFilter"], "max_instances_per_host": 1}
    assert placed(solver_cloud(*abc(), config={"filter_scheduler": filters}), 3) == "ABC"


def test_an_enabled_filter_that_would_lapse_is_refused_or_warned_of():
    def start(*constraints):
        filters = {"enabled_filters": ["ComputeFilter", "RamFilter", "InstanceTypeFilter"]}
        return solver_cloud(constraints=list(constraints), config={"filter_scheduler": filters})

    with pytest.raises(ConfigError, match=r"^InstanceTypeFilter is in \[filter_scheduler\]"):
        start("ActiveHostsConstraint")
    engine = start("ActiveHostsConstraint", "InstanceTypeFilter").scheduler.engine
    assert [warning.split()[0] for warning in engine.config_warnings] == ["RamFilter"]
