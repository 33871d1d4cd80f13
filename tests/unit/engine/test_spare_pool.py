"""Spare hosts that take a type on demand, and PackingWeigher."""

import json
import re

import numpy as np
import pytest

from scheduler_worker.cmd.worker import assembly
from scheduler_worker.engine.weighers import packing
from scheduler_worker.model.decision import Limits
from scheduler_worker.model.errors import ConfigError, InvalidRequest
from scheduler_worker.planning.explain.explanation import explain
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.settings import CacheSettings
from scheduler_worker.state.topology.domains import Domains
from tests.support.builders import load_conf
from tests.support.domains import cloud_of, of_type, profile, racked, spare, under

G = {"vcpus": 12, "memory_mb": 8192, "root_gb": 40, "extra_specs": of_type("gv")}
LARGE = profile(32, 65536, 1000)
U1 = spare("u1", gv=profile(8, 16384, 200))
U2 = spare("u2", gv=LARGE, nv=LARGE)
U2_IN_USE = U2 | {"instances": ["x"], "vcpus_used": 12, "memory_mb_used": 8192, "local_gb_used": 40}


def typed(host, rack, vcpus=12, **fields):
    sizes = {"vcpus": vcpus, "cpu_allocation_ratio": 1, "local_gb": 40 * vcpus // 12}
    return racked(host, rack, 8 * vcpus // 12, labels={"gv": "true"}, **sizes | fields)


def types(cloud):
    return {node.host: node.host_type for node in cloud.cache.fleet.nodes if node.host_type}


def free(cloud, host):
    return packing.free_resources(cloud.cache.fleet)[:, cloud.node(host).row].tolist()


def rack_free(cloud, rack):
    racks = Domains.racks(cloud.cache.fleet)
    (id,) = racks.ids([rack])
    return [racks.totals(row)[id] for row in packing.free_resources(cloud.cache.fleet)]


# Taking a type


def test_a_typed_host_in_another_rack_comes_before_any_spare():
    cloud = cloud_of(U1, U2, typed("z1", "r2"))
    assert cloud.passing(**G) == ["z1"]
    assert cloud.select(**G) == ["z1"]
    assert types(cloud) == {}


def test_every_spare_is_tried_and_only_the_chosen_one_is_converted():
    cloud = cloud_of(U1, U2, spare("u3", "r3", gv=LARGE))
    assert cloud.passing(**G) == ["u2", "u3"]
    assert (types(cloud), rack_free(cloud, "r1")) == ({}, [32, 65536, 1000])
    assert cloud.select(**G) == ["u2"]
    assert types(cloud) == {"u2": "gv"}
    assert (free(cloud, "u2"), rack_free(cloud, "r1")) == ([20, 57344, 960], [36, 90112, 1460])


def test_later_instances_see_the_spare_as_typed_and_larger_than_its_mockup():
    assert cloud_of(U1, U2, spare("u3", gv=LARGE)).select(3, **G) == ["u2", "u2", "u3"]


def test_a_failed_request_leaves_the_spare_untyped():
    cloud = cloud_of(U1, U2)
    assert "instance 3 of 3 (needs 12 vCPUs)" in cloud.refusal(3, **G)
    assert (types(cloud), rack_free(cloud, "r1")) == ({}, [32, 65536, 1000])
    assert cloud.select(2, **G) == ["u2", "u2"]


def test_undoing_one_conversion_leaves_another_in_the_same_rack():
    cloud = cloud_of(U2, spare("u3", gv=LARGE))
    cloud.select(2, **G)
    cloud.refusal(3, **G)
    assert (types(cloud), rack_free(cloud, "r1")) == ({"u2": "gv"}, [24, 81920, 1420])


def test_a_spare_is_taken_part_way_when_the_typed_hosts_fill_up():
    assert cloud_of(U2, typed("z1", "r2")).select(2, **G) == ["z1", "u2"]


def test_rack_affinity_spends_no_spare_while_another_rack_has_typed_room():
    cloud = cloud_of(typed("a", "r1"), U2, typed("z", "r2", 24))
    assert cloud.select(2, **G, **under("rack-affinity")) == ["z", "z"]


def test_rack_affinity_counts_the_room_of_spares():
    cloud = cloud_of(typed("a", "r0"), typed("b", "r1"), U2)
    assert cloud.select(3, **G, **under("rack-affinity")) == ["b", "u2", "u2"]


def test_zones_and_rules_apply_to_spares():
    cloud = cloud_of(U2, spare("u3", gv=LARGE), spare("u4", "r2", gv=LARGE))
    cloud.aggregate("east", ["u3"], availability_zone="east")
    assert cloud.passing(availability_zone="east", **G) == ["u3"]
    assert cloud.select(2, **G, **under("rack-diversity")) == ["u2", "u4"]


def test_spares_and_rules_work_among_the_solvers_constraints():
    constraints = ["DynamicAggregateFilter", "DiversityFilter", "RamConstraint"]
    config = {
        "scheduler": {"driver": "solver_scheduler"},
        "solver_scheduler": {"scheduler_solver_constraints": constraints},
    }
    hosts = [U2, spare("u3", "r2", gv=LARGE), typed("z", "r2", 24)]
    cloud = cloud_of(*hosts, config=config, enabled_filters=[])
    assert cloud.select(2, **G, **under("rack-diversity")) == ["z", "u2"]
    assert types(cloud) == {"u2": "gv"}


def test_a_typed_spare_takes_no_other_type_even_without_the_extra_spec_filter():
    cloud = cloud_of(U2, enabled_filters=["DynamicAggregateFilter"])
    cloud.select(**G)
    assert cloud.why_not("u2", extra_specs=of_type("nv")) == "DynamicAggregateFilter: has type gv"


def test_a_spare_gains_the_metadata_of_its_types_aggregate_but_not_its_zone():
    cloud, wanted = cloud_of(U2), of_type("gv", ssd="yes")
    assert cloud.why_not("u2", extra_specs=wanted).startswith("AggregateInstanceExtraSpecsFilter")
    cloud.aggregate("gv", [], gv="true", ssd="yes", availability_zone="east")
    (first,), *_ = cloud.decide(extra_specs=wanted).selections
    assert (first.host, first.availability_zone) == ("u2", "nova")


@pytest.mark.parametrize(("asked", "offered"), [("GV", "gv"), ("gv", "Gv")])
def test_type_names_ignore_letter_case(asked, offered):
    cloud = cloud_of(spare("u", **{offered: LARGE}))
    assert cloud.select(2, extra_specs=of_type(asked)) == ["u", "u"]


@pytest.mark.parametrize(
    ("defaults", "vcpus"), [((False, True), 2), ((False, False), 1), (("false", "true"), 2)]
)
def test_the_default_profile_is_used_or_else_the_first(defaults, vcpus):
    profiles = [profile(n, 4096, 100, default=flag) for n, flag in enumerate(defaults, 1)]
    cloud = cloud_of(spare("u", gv=profiles))
    cloud.select(extra_specs=of_type("gv"))
    assert cloud.node("u").vcpus_total == vcpus


def test_a_profile_replaces_inventories_and_ratios():
    own = {"inventories": {"VCPU": {"total": 64, "allocation_ratio": 16}}}
    cloud = cloud_of(spare("u", fields=own, gv=LARGE))
    assert "instance 3 of 3" in cloud.refusal(3, **G)


def test_limits_are_those_of_the_type():
    cloud = cloud_of(U2, enabled_filters=["DynamicAggregateFilter", "RamFilter", "CoreFilter"])
    assert cloud.decide(**G).selections[0][0].limits == Limits(vcpu=32, memory_mb=65536)


def test_no_alternates_with_a_conversion_and_no_spare_as_an_alternate():
    cloud = cloud_of(U2, spare("u3", gv=LARGE), typed("y", "r2"), typed("z", "r2"))

    def choices(count):
        selections = cloud.decide(count, alternates=True, **G).selections
        return [[each.host for each in choice] for choice in selections]

    assert choices(1) == [["y", "z"]]
    assert choices(2) == [["z"], ["u2"]]


# No way round the checks


@pytest.mark.parametrize("extra_specs", [{}, of_type("ns"), of_type("unheard"), of_type("mockup")])
def test_a_flavor_with_no_type_that_the_spare_offers_gets_no_spare(extra_specs):
    cloud = cloud_of(U2)
    assert "There are not enough hosts" in cloud.refusal(extra_specs=extra_specs)
    reason = cloud.why_not("u2", extra_specs=extra_specs)
    assert reason == "vacancy: is an untyped spare, which DynamicAggregateFilter can give gv, nv"


def test_a_flavor_with_two_types_gets_no_spare():
    cloud = cloud_of(U2)
    assert "more than one flavor type" in cloud.refusal(extra_specs=of_type("gv", "nv"))
    assert "vacancy" in cloud.refusal(extra_specs=of_type("gv", "nv"), force_hosts=["u2"])


@pytest.mark.parametrize("forced", [[], ["u2"]])
def test_nothing_lands_on_a_spare_without_the_filter(forced):
    cloud = cloud_of(U2, enabled_filters=["ComputeFilter"])
    assert "vacancy removed" in cloud.refusal(force_hosts=forced, **G)


@pytest.mark.parametrize(
    "target",
    [lambda host: {"force_hosts": [host]}, lambda host: {"requested_destination": {"host": host}}],
)
def test_a_named_spare_is_held_to_its_profile(target):
    cloud = cloud_of(U1, U2, typed("z", "r2"))
    assert "VCPU removed" in cloud.refusal(**target("u1"), **G)
    assert [cloud.select(**target(host), **G) for host in ("z", "u2")] == [["z"], ["u2"]]
    assert types(cloud) == {"u2": "gv"}


@pytest.mark.parametrize(
    "in_use", [{"instances": ["x"]}, {"instances": None, "vcpus_used": 1}, {"enabled": False}]
)
def test_a_spare_that_is_in_use_or_disabled_is_not_offered(in_use):
    cloud = cloud_of(U2)
    assert cloud.passing(**G) == ["u2"]
    cloud.report(U2 | in_use)
    assert cloud.passing(**G) == []


def test_spares_that_come_and_go_are_judged_by_their_own_profiles():
    cloud = cloud_of(U1, racked("plain", None), U2)
    assert cloud.passing(**G) == ["u2"]
    cloud.cache.remove_nodes([("u1", "u1")])
    cloud.report(spare("u3", gv=LARGE), U1)
    assert cloud.passing(**G) == ["u2", "u3"]
    cloud.cache.remove_nodes([("u2", "u2"), ("u1", "u1")])
    assert cloud.passing(**G) == ["u3"]


def test_every_failed_check_is_reported():
    cloud = cloud_of(U1)
    request = cloud.request(**G | {"root_gb": 300})
    (miss,) = explain(
        cloud.scheduler.engine, Draft(cloud.cache, cloud.clock()), request, "u1"
    ).named
    assert [each.reason for each in miss.reasons] == [
        "as type gv, has 8 free, but the instance needs 12 vCPUs",
        "as type gv, has 200 GiB free, but the instance needs 300 GiB of disk",
    ]


# One-cell NUMA


def cells(first, second):
    return {f"cell_{n}": {"cpus": c, "mem": m} for n, (c, m) in enumerate((first, second))}


def free_in_cells(cloud):
    by_id = sorted(cloud.node("u").hardware.cells, key=lambda cell: cell.id)
    return [(len(c.cpuset) - c.cpu_usage, c.memory - c.memory_usage) for c in by_id]


def one_cell(vcpus, memory_mb):
    specs = of_type("gv") | {"hw:numa_nodes": "1"}
    return {"vcpus": vcpus, "memory_mb": memory_mb, "extra_specs": specs}


def test_the_cell_that_fits_is_charged_not_the_one_with_more_cpus():
    cloud = cloud_of(spare("u", gv=profile(12, 18432, 100, NUMA=cells((8, 2048), (4, 16384)))))
    cloud.select(**one_cell(4, 8192))
    assert free_in_cells(cloud) == [(8, 2048), (0, 8192)]
    assert "NUMATopologyFilter removed" in cloud.refusal(**one_cell(4, 8192))


def test_without_cell_data_the_totals_are_halved():
    cloud = cloud_of(spare("u", gv=profile(9, 8193, 100)))
    assert cloud.why_not("u", **one_cell(6, 1024)).startswith("NUMATopologyFilter: as type gv")
    cloud.select(**one_cell(5, 1024))
    assert free_in_cells(cloud) == [(4, 4096), (0, 3073)]


def test_a_tie_goes_to_cell_1_and_the_next_guest_to_the_emptier_cell():
    cloud = cloud_of(spare("u", gv=profile(8, 8192, 100)))
    cloud.select(**one_cell(2, 1024))
    assert free_in_cells(cloud) == [(4, 4096), (2, 3072)]
    cloud.select(**one_cell(1, 1024))
    assert free_in_cells(cloud) == [(3, 3072), (2, 3072)]


def test_a_host_that_reports_cells_says_what_each_has_used():
    report = spare("u", gv=profile(12, 18432, 100, NUMA=cells((8, 2048), (4, 16384))))
    cloud = cloud_of(report)
    cloud.select(uuids=["x"], **one_cell(4, 8192))
    used = [{"id": 0, "memory": 1}, {"id": 1, "memory": 1, "cpu_usage": 4, "memory_usage": 8192}]
    cloud.report(report | {"instances": ["x"], "numa_cells": used})
    assert free_in_cells(cloud) == [(8, 2048), (0, 8192)]


def test_extra_specs_of_other_scopes_need_no_aggregate():
    cell = {"id": 0, "memory": 4096, "cpuset": [0, 1]}
    cloud = cloud_of(racked("plain", None, numa_cells=[cell]), U2)
    assert cloud.select(extra_specs={"hw:numa_nodes": "1"}) == ["plain"]


# Giving a type back


def test_a_spare_reverts_when_its_last_claim_is_released():
    cloud = cloud_of(U2)
    cloud.select(uuids=["x"], **G)
    cloud.select(uuids=["y"])
    cloud.scheduler.release(["x"])
    assert types(cloud) == {"u2": "gv"}
    cloud.scheduler.release(["y"])
    assert types(cloud) == {}
    assert cloud.select(extra_specs=of_type("nv")) == ["u2"]


def test_a_spare_reverts_when_its_claims_expire_and_no_instance_appeared():
    cloud = cloud_of(U2, pool_options={"release_when_empty": False})
    cloud.select(**G)
    cloud.wait(CacheSettings().claim_ttl)
    assert (types(cloud), rack_free(cloud, "r1")) == ({}, [16, 32768, 500])


@pytest.mark.parametrize(("release", "expected"), [(True, {}), (False, {"u2": "gv"})])
def test_a_type_survives_its_claim_and_a_restart_until_the_host_empties(
    tmp_path, release, expected
):
    options = {
        "ledger_url": f"sqlite:///{tmp_path}/ledger",
        "pool_options": {"release_when_empty": release},
    }
    cloud = cloud_of(U2, **options)
    cloud.select(uuids=["x"], **G)
    cloud.report(U2_IN_USE)
    cloud.wait(1000)
    assert list(cloud.cache.claims) == []

    restarted = cloud_of(U2_IN_USE, clock=cloud.clock, **options)
    restarted.wait(0)
    assert free(restarted, "u2") == [20, 57344, 960]
    restarted.report(U2)
    restarted.wait(0)
    cloud.wait(0)
    assert types(restarted) == types(cloud) == expected


def test_a_worker_with_an_older_report_does_not_release_a_host_in_use(tmp_path):
    url = f"sqlite:///{tmp_path}/ledger"
    empty = U2 | {"timestamp": "2026-01-01T00:00:00Z"}
    first = cloud_of(empty, ledger_url=url)
    behind = cloud_of(empty, ledger_url=url, clock=first.clock)
    first.select(uuids=["x"], **G)
    first.report(U2_IN_USE | {"timestamp": "2026-01-01T00:01:00Z"})
    for seconds in (0, 1, 1000, 1):
        first.wait(seconds)
        behind.wait(0)
        if not seconds:
            behind.report(empty)
        assert types(first) == types(behind) == {"u2": "gv"}


def test_a_host_whose_type_lost_its_profile_takes_nothing():
    cloud = cloud_of(U2)
    cloud.select(**G)
    cloud.report(spare("u2", nv=LARGE))
    assert cloud.why_not("u2") == "vacancy: has type gv, for which it no longer has a profile"


# Where profiles come from


def test_the_file_gives_profiles_to_hosts_whose_reports_have_none():
    host_types = {"plain": {"gv": [LARGE]}, "u1": {"gv": [LARGE]}}
    assert cloud_of(racked("plain", "r1"), U1, host_types=host_types).passing(**G) == ["plain"]


def test_new_settings_move_hosts_into_the_pool_and_out():
    cloud, with_file = cloud_of(racked("a", None)), cloud_of(host_types={"a": {"gv": LARGE}})
    cloud.cache.configure(with_file.cache.fleet.settings)
    assert (cloud.passing(), cloud.passing(**G)) == ([], ["a"])
    cloud.cache.configure(CacheSettings())
    assert (cloud.passing(), cloud.passing(**G)) == (["a"], [])


BROKEN = [
    ({"gv": [{"avail_vCPUs": 1, "avail_mem": 1}]}, "type 'gv': .*`avail_local_disk`"),
    ({"gv": [LARGE, profile(-1, 1, 1)]}, r"type 'gv': .*\$\[1\].avail_vcpus"),
    ({"gv": [LARGE | {"NUMA": {"cell_0": {"cpus": 1, "mem": 1}}}]}, "type 'gv': .*`cell_1`"),
    ({"gv": []}, "type 'gv' has no profile"),
    ({"gv": [LARGE], "GV": [LARGE]}, "type 'GV' is given twice"),
]


@pytest.mark.parametrize(("host_types", "fault"), BROKEN)
def test_a_broken_file_stops_the_start(tmp_path, host_types, fault):
    path = tmp_path / "types.json"
    path.write_text(json.dumps({"u1": {"gv": [LARGE]}, "u2": host_types}))
    with pytest.raises(ConfigError, match=f"^{re.escape(str(path))}: host 'u2': {fault}"):
        load_conf({"dynamic_aggregates": {"host_types_file": path}}, *assembly.CONFIG_CHECKS)


@pytest.mark.parametrize(("host_types", "fault"), BROKEN)
def test_a_report_with_broken_profiles_changes_nothing(host_types, fault):
    cloud = cloud_of(U2)
    for host in ("u2", "new"):
        with pytest.raises(InvalidRequest, match=f"^candidate_host_types: {fault}"):
            cloud.report(racked(host, "r1", candidate_host_types=host_types))
    assert (len(cloud.cache.fleet), cloud.passing(**G)) == (1, ["u2"])


# Best fit


def sized(host, rack, vcpus, memory_mb, disk_gb):
    return racked(
        host, rack, vcpus=vcpus, memory_mb=memory_mb, local_gb=disk_gb, cpu_allocation_ratio=1
    )


def packed(*hosts):
    return cloud_of(*hosts, weight_classes=["PackingWeigher"])


def test_the_host_with_the_lowest_score_wins():
    cloud = packed(sized("z", "r1", 8, 16384, 100), sized("b", "r1", 24, 16384, 300))
    scores = packing.scores(packing.free_resources(cloud.cache.fleet), np.array([4, 4096, 100]))
    assert scores.tolist() == pytest.approx([0.6875, 1.3125])
    assert cloud.select(vcpus=4, memory_mb=4096, root_gb=100) == ["z"]


def test_the_fullest_rack_comes_before_the_fullest_host():
    cloud = packed(racked("a", "r1", 1), racked("b", "r1", 30), racked("c", "r2", 2))
    assert cloud.select(4) == ["c", "c", "a", "b"]


def test_equal_racks_go_by_their_names_and_then_equal_hosts_by_theirs():
    cloud = packed(racked("a", "r2"), racked("b", "r2"), racked("d", "r1"), racked("c", "r1"))
    assert cloud.select() == ["c"]


@pytest.mark.parametrize("sizes", [{"root_gb": 0}, {"vcpus": 0, "memory_mb": 0, "root_gb": 0}])
def test_no_free_disk_and_no_demand_divide_nothing_by_zero(sizes):
    cloud = packed(sized("a", "r1", 8, 8192, 0), sized("b", "r1", 4, 4096, 0))
    assert cloud.select(**sizes) == ["b"]
