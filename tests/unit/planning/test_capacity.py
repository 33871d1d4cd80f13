"""`capacity` is the size of the largest request that can then really be placed."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import UNSET
from msgspec.structs import replace

from scheduler_worker.model.errors import InvalidRequest, NoValidHost
from scheduler_worker.planning import capacity
from scheduler_worker.plugin import HostFilter
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.snapshot import Snapshot
from tests.support.builders import Cloud, group, new_uuids, report
from tests.support.hardware import cell
from tests.support.holds import Site, member

GROUP_FILTERS = ["ServerGroupAntiAffinityFilter", "ServerGroupAffinityFilter"]
FILTERS = ["ComputeFilter", "NUMATopologyFilter", "NumInstancesFilter", *GROUP_FILTERS]
SOLVER = {
    "scheduler": {"driver": "solver_scheduler"},
    "solver_scheduler": {
        "scheduler_solver_constraints": [
            "ActiveHostsConstraint",
            "NUMATopologyConstraint",
            "ServerGroupAffinityConstraint",
            "ServerGroupAntiAffinityConstraint",
        ]
    },
}


class TwoPerHostFilter(HostFilter):
    """Depends on what a host holds, and gives no count."""

    def host_passes(self, host, request):
        return host.num_instances < 2


def count(cloud, **fields):
    inspector = Inspector(cloud.scheduler)
    return inspector.capacity(cloud.request(**fields))


def fits(cloud, number, **fields):
    uuids = new_uuids(number)
    try:
        cloud.select(uuids=uuids, **fields)
    except NoValidHost:
        return False
    cloud.scheduler.release(uuids)
    return True


def assert_exact(cloud, **fields):
    counted = count(cloud, **fields)
    assert counted.is_exact
    wanted = {None: counted.instances, **counted.zones}
    for zone, number in wanted.items():
        assert number == 0 or fits(cloud, number, availability_zone=zone, **fields), zone
        assert not fits(cloud, number + 1, availability_zone=zone, **fields), zone
    return counted.instances


@st.composite
def fleets(draw):
    reports = []
    for number in range(draw(st.integers(1, 6))):
        cells = [
            cell(id, shared=draw(st.integers(1, 4)), memory=draw(st.sampled_from([2048, 5120])))
            for id in range(draw(st.integers(1, 3)))
        ]
        labels = {
            "rack": draw(st.sampled_from(["r1", "r2", "r3", "r1,r2", None])),
            "availability_zone": draw(st.sampled_from(["east", "west"])),
        }
        reports.append(
            report(
                f"h{draw(st.integers(0, number))}",
                hypervisor_hostname=f"n{number}",
                vcpus=sum(len(each["cpuset"]) for each in cells),
                memory_mb=sum(each["memory"] for each in cells),
                memory_mb_used=draw(st.sampled_from([0, 1024])),
                enabled=draw(st.integers(0, 9)) < 9,
                numa_cells=cells,
                labels=labels,
            )
        )
    return reports


@st.composite
def requests(draw):
    fields = {"vcpus": 2, "memory_mb": draw(st.sampled_from([1024, 2048]))}
    if cells := draw(st.integers(0, 2)):
        fields["extra_specs"] = {"hw:numa_nodes": str(cells)}
    if policy := draw(st.sampled_from(["anti-affinity", "affinity", None])):
        limit = {"max_server_per_host": draw(st.integers(1, 3))}
        fields["instance_group"] = group(policy, rules=limit if policy != "affinity" else {})
        if draw(st.booleans()):
            fields["scheduler_hints"] = {"group_scope": "rack"}
    return fields


@pytest.mark.parametrize("config", [{}, SOLVER], ids=["filters", "solver"])
@settings(max_examples=80)
@given(fleet=fleets(), fields=requests(), earlier=st.integers(0, 2))
def test_capacity_is_what_can_then_be_placed(config, fleet, fields, earlier):
    cloud = Cloud(*fleet, config=config, enabled_filters=FILTERS, max_instances_per_host=5)
    if earlier and fits(cloud, earlier, **fields):
        cloud.select(earlier, **fields)
    assert_exact(cloud, **fields)


@settings(max_examples=40)
@given(fleet=fleets(), fields=requests())
def test_arithmetic_and_placing_agree(fleet, fields):
    cloud = Cloud(*fleet, enabled_filters=FILTERS)
    arguments = cloud.scheduler.engine, Draft(cloud.cache, cloud.clock()), cloud.request(**fields)
    if counted := capacity.by_arithmetic(*arguments):
        assert replace(counted, reason=UNSET) == capacity.by_placing(*arguments)


def pinned(vcpus):
    return {"vcpus": vcpus, "memory_mb": 512, "extra_specs": {"hw:cpu_policy": "dedicated"}}


def site_with_cells(hosts, config=None):
    """Each host is given as the dedicated CPUs of its cells."""
    reports = [
        report(
            f"h{number}",
            numa_cells=[cell(id, dedicated=count) for id, count in enumerate(cpus)],
            labels={"availability_zone": ["east", "west"][number % 2]},
        )
        for number, cpus in enumerate(hosts)
    ]
    return Site(*reports, config=config or {}, enabled_filters=FILTERS)


@pytest.mark.parametrize("config", [{}, SOLVER], ids=["filters", "solver"])
@settings(max_examples=40)
@given(
    hosts=st.lists(
        st.lists(st.sampled_from([4, 6, 8]), min_size=2, max_size=2), min_size=1, max_size=4
    ),
    held=st.integers(1, 4),
    slots=st.integers(1, 2),
    wanted=st.integers(1, 4),
)
def test_capacity_beside_held_cells_is_what_can_then_be_placed(config, hosts, held, slots, wanted):
    site = site_with_cells(hosts, config)
    site.holds.create("h", member(count=slots, **pinned(held)))
    assert_exact(site, **pinned(wanted))


def test_a_hold_with_no_hardware_leaves_pinned_guests_to_arithmetic():
    site = site_with_cells([[4, 4], [6, 4]])
    site.holds.create("h", member())
    draft = Draft(site.cache, site.clock())

    counted = capacity.by_arithmetic(site.scheduler.engine, draft, site.request(**pinned(2)))

    assert counted.instances == assert_exact(site, **pinned(2)) == 9


def test_only_the_nodes_with_held_cells_are_counted_by_placing(monkeypatch):
    capacity._placeholder_uuids()  # They are cached, and later tests need all of them.
    monkeypatch.setattr(capacity, "_MAX_COUNT", 6)
    site = site_with_cells([[4, 4]] * 3)
    site.holds.create("h", member(**pinned(4)))

    counted = count(site, **pinned(2))

    # Placing them all would have stopped at the most that one request may have.
    assert counted.is_exact
    assert counted.instances == assert_exact(site, **pinned(2)) > 6


def spare(name, memory_mb, rack):
    profile = {"avail_vCPUs": 32, "avail_mem": memory_mb, "avail_local_disk": 500}
    types = {"gv": [profile], "mockup": [profile | {"avail_mem": 1024}]}
    return report(name, candidate_host_types=types, labels={"rack": rack})


@pytest.mark.parametrize(
    ("rules", "expected"),
    [("", 9), ("apart", 2), ("together", 7), ("apart-hosts,together", 2), ("quorum", 9)],
)
def test_spares_and_named_rules_are_counted(tmp_path, rules, expected):
    kinds = {
        "apart": ("diversity", "rack"),
        "apart-hosts": ("diversity", "host"),
        "together": ("affinity", "rack"),
        "quorum": ("quorum-diversity", "host"),
    }
    rules_file = tmp_path / "rules.json"
    rules_file.write_text(
        json.dumps([{"name": n, "type": kind, "level": at} for n, (kind, at) in kinds.items()])
    )
    cloud = Cloud(
        spare("a", 8192, "r1"),
        spare("b", 6144, "r1"),
        spare("c", 4096, "r2"),
        config={"dynamic_aggregates": {"rules_file": rules_file}},
        enabled_filters=[
            "DiversityFilter",
            "QuorumDiversityFilter",
            "AffinityFilter",
            "DynamicAggregateFilter",
        ],
    )
    fields = {
        "memory_mb": 2048,
        "extra_specs": {"aggregate_instance_extra_specs:gv": "true"},
        "scheduler_hints": {"valet_groups": rules} if rules else {},
    }
    assert assert_exact(cloud, **fields) == expected


def test_a_filter_that_gives_no_count_is_found_out_by_placing():
    cloud = Cloud(report("a"), report("b"), enabled_filters=[f"{__name__}.TwoPerHostFilter"])
    assert assert_exact(cloud) == 4


def test_a_query_on_what_is_free_is_put_again_after_each_instance():
    cloud = Cloud(report("a"), enabled_filters=["JsonFilter"])
    assert assert_exact(cloud, scheduler_hints={"query": '[">=", "$free_ram_mb", 8192]'}) == 9


def test_the_base_driver_is_counted_too():
    cloud = Cloud(report("a"), report("b"), config={"scheduler": {"driver": "base_scheduler"}})
    assert assert_exact(cloud, memory_mb=4096) == 8


def test_it_counts_beyond_the_size_of_one_request():
    cloud = Cloud(*(report(f"h{n}", memory_mb=4000, vcpus=1000) for n in range(3)))
    assert count(cloud, memory_mb=1, root_gb=0) == capacity.Capacity(12_000, {"nova": 12_000})


def test_a_flavor_of_no_size_gets_a_lower_bound():
    assert not count(Cloud(report("a")), vcpus=0, memory_mb=0, root_gb=0).is_exact


def test_the_claim_of_the_named_instance_still_counts_and_nothing_is_claimed():
    cloud, uuids = Cloud(report("a")), new_uuids(1)
    cloud.select(uuids=uuids, memory_mb=4096)
    assert count(cloud, uuids=uuids, memory_mb=4096).instances == 3
    assert cloud.scheduler.status()["claims"] == 1


def test_an_empty_cache_has_no_room():
    assert count(Cloud()) == capacity.Capacity(0, reason=Cloud().refusal())


def test_a_rebuild_is_refused():
    with pytest.raises(InvalidRequest, match="rebuild"):
        count(
            Cloud(report("a")), force_hosts=["a"], scheduler_hints={"_nova_check_type": "rebuild"}
        )


def test_a_copy_of_the_cache_has_the_same_figures():
    cloud = Cloud(report("a", stats={"failed_builds": 1}), report("b", instances=None))
    cloud.aggregate("fast", ["a"], ssd="true")
    cloud.cache.announcements.sync("b", new_uuids(2))
    cloud.select(3)
    cloud.wait(20)
    cloud.report(report("a", stats={"failed_builds": 1}))
    copy = Snapshot.of(cloud.cache, cloud.clock()).restore(cloud.cache.fleet.settings)
    assert [column.tolist() for column in copy.fleet.figures] == [
        column.tolist() for column in cloud.cache.fleet.figures
    ]
    assert copy.fleet.nodes[0].metadata == {"ssd": {"true"}}
