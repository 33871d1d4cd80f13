"""How a worker takes in load, follows it over time, and weighs by it."""

import collections
import json

import pytest

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.cmd.manage.hosts import export_text
from scheduler_worker.cmd.manage.inputs.fleets import read_export
from scheduler_worker.cmd.manage.narration import narrate
from scheduler_worker.service.api.reports import FleetApi, ReportApi
from tests.support.builders import Cloud, Service, group, report
from tests.support.live_cloud import Direct
from tests.support.measured import busy, measured

PATIENT = {"host_cache": {"stale_after": 1e6}}
WEIGHED = {"config": PATIENT, "weight_classes": ["all_weighers", "MeasuredLoadWeigher"]}
X = busy("x", 20)


def loads(cloud):
    """Each host's present and expected load, as `host list` has them."""
    return {x["host"]: (x["load"], x["expected_load"]) for x in Direct(cloud).list_hosts()}


def send_load(cloud, host, cpu, **more):
    FleetApi(cloud.scheduler).update_load({}, [{"host": host, "load": {"cpu": cpu, **more}}])


def hot_for(cloud, host):
    return Direct(cloud).show_host(host)[0]["measured"]["hot_for"]


def test_load_outlasts_reports_without_it_until_it_is_stale():
    cloud = Cloud(measured("a", 40), config=PATIENT)
    cloud.wait(300)
    cloud.report(measured("a", 0, load=None))
    assert loads(cloud) == {"a": (40, 40)}
    cloud.wait(1)
    assert loads(cloud) == {"a": (None, None)}


def test_a_reading_changes_no_report_and_voids_nothing_that_is_cached():
    cloud = Cloud(measured("a", 40))
    before = cloud.node("a").report, list(cloud.cache.fleet.changes.latest)
    send_load(cloud, "a", 60)
    send_load(cloud, "unheard-of", 60)
    assert loads(cloud) == {"a": (60, 60)}
    assert (cloud.node("a").report, cloud.cache.fleet.changes.latest) == before


@pytest.mark.parametrize("load", [{"cpu": -1}, {"cpu": "much"}, {"instances": {}}])
def test_a_bad_load_costs_neither_the_report_nor_the_other_readings(load, caplog):
    cloud = Cloud(measured("b", 1))
    ReportApi(cloud.scheduler).update_service_capabilities(
        {}, "compute", "a", report("a", load=load)
    )
    entries = [{"host": "a", "load": load}, {"host": "b", "load": {"cpu": 7}}]
    FleetApi(cloud.scheduler).update_load({}, entries)
    assert loads(cloud) == {"a": (None, None), "b": (7, 7)}
    assert "Kept a report of host 'a', but load" in caplog.text


def test_a_key_named_load_that_is_something_else_is_still_there_for_filters():
    cloud = Cloud(report("a", load=0.7), report("b", load=3))
    assert cloud.passing(extra_specs={"capabilities:load": "<= 1"}) == ["a"]


def test_a_move_takes_its_load_along_before_the_averages_show_it():
    cloud = Cloud(measured("a", 90, X), measured("b", 10), config=PATIENT)
    cloud.select(uuids=["x"], ignore_hosts=["a"])
    assert loads(cloud) == {"a": (90, 90), "b": (10, 30)}
    cloud.report(measured("a", 0, load=None), measured("b", 0, X, load=None))
    assert loads(cloud) == {"a": (70, 70), "b": (10, 30)}

    # Half a window later, each host's average has half of it.
    send_load(cloud, "a", 80, instances={"x": 10})
    send_load(cloud, "b", 20, instances={"x": 10})
    assert loads(cloud) == {"a": (70, 70), "b": (20, 30)}
    cloud.wait(601)
    send_load(cloud, "b", 15, instances={"x": 5})
    assert loads(cloud)["b"] == (15, 15)


def test_the_hosts_own_load_is_not_lost_while_the_averages_follow_a_move():
    cloud = Cloud(measured("a", 100, X), measured("b", 50), config=PATIENT)
    cloud.report(measured("a", 0, load=None), measured("b", 0, X, load=None))
    # The guest's figure is whole on both hosts at once, while theirs change bit by bit.
    for moved in 2, 10, 18:
        cloud.wait(60)
        send_load(cloud, "a", 100 - moved, instances={"x": 20})
        send_load(cloud, "b", 50 + moved, instances={"x": 20})
        assert loads(cloud) == {"a": (80, 80), "b": (50 + moved, 70)}


def test_a_guest_that_the_host_has_never_listed_counts_as_the_hosts_own_load():
    cloud = Cloud(measured("a", 10))
    send_load(cloud, "a", 90, instances={"orphan": 80})
    assert loads(cloud) == {"a": (90, 90)}


def test_a_new_instance_counts_by_its_size_until_it_is_no_longer_young():
    cloud = Cloud(measured("a", 10), config=PATIENT)
    cloud.select(uuids=["new"], vcpus=8)
    assert loads(cloud) == {"a": (10, 14)}
    cloud.report(measured("a", 11, busy("new", 1, vcpus=8)))
    assert loads(cloud) == {"a": (11, 14)}
    cloud.wait(601)
    send_load(cloud, "a", 11, instances={"new": 1})
    assert loads(cloud) == {"a": (11, 11)}


def test_instances_that_come_and_go_are_forgotten_though_no_reading_comes():
    cloud = Cloud(measured("a", 10), config=PATIENT)
    for number in range(20):
        cloud.wait(400)
        cloud.report(measured("a", 0, busy(f"x{number}", 1), load=None))
    assert len(cloud.node("a").load.arrivals) == len(cloud.cache.loads._departures) == 2


def test_work_on_dedicated_cpus_does_not_heat_the_shared_ones():
    pinned = busy("p", 3, entry={"pinned_cpus": [4, 5, 6, 7]})
    fields = {"vcpus": 4, "inventories": {"PCPU": {"total": 4, "used": 4}}}
    assert loads(Cloud(measured("a", 4, pinned, **fields))) == {"a": (25, 25)}


def test_heat_counts_from_the_first_hot_reading_of_an_unbroken_series():
    cloud = Cloud(measured("a", 80), config=PATIENT)
    seen = []
    for seconds, cpu in (60, 81), (60, 95), (60, 80), (60, 90), (300, 90), (301, 90):
        cloud.wait(seconds)
        send_load(cloud, "a", cpu)
        seen.append(hot_for(cloud, "a"))
    assert seen == [0, 60, None, 0, 300, 0]


def test_a_reading_from_before_the_clock_was_set_back_is_unknown():
    cloud = Cloud(measured("a", 90))
    cloud.clock.step(-3600)
    assert loads(cloud) == {"a": (None, None)}


def test_an_export_has_all_that_the_worker_remembers():
    cloud = Cloud(measured("a", 90, X), measured("b", 70), measured("old", 5), config=PATIENT)
    cloud.wait(290)
    cloud.report(measured("a", 0, load=None), measured("b", 0, X, load=None))
    send_load(cloud, "a", 90, instances={"x": 20})
    send_load(cloud, "b", 85, instances={"x": 15})
    cloud.wait(20)
    cloud.select(vcpus=4, force_hosts=["a"])

    exported = json.loads("".join(export_text(Direct(cloud))))
    copy = read_export([exported]).restore(cloud.cache.fleet.settings)
    assert [x.load for x in copy.fleet.nodes] == [x.load for x in cloud.cache.fleet.nodes]
    shown = [copy.fleet.load_in_percent(x, cloud.clock()) for x in copy.fleet.nodes]
    assert shown == [(70, 72), (85, 90), (None, None)]


def test_the_weigher_is_not_a_standard_one():
    cloud = Cloud(measured("a", 70), measured("b", 10))
    assert len(set(cloud.weights().values())) == 1


def test_the_weigher_outweighs_free_room_and_takes_unknown_for_nearly_hot():
    hosts = measured("a", 70), measured("b", 10, busy("x", 1, 100, 90)), measured("c", 95)
    weights = Cloud(*hosts, measured("unknown", 0, load=None), **WEIGHED).weights()
    assert sorted(weights, key=weights.get, reverse=True) == ["b", "a", "unknown", "c"]


def test_with_no_load_known_the_weigher_changes_nothing():
    hosts = [report(f"h{n}", memory_mb_used=1000 * n) for n in range(4)]
    assert Cloud(*hosts, **WEIGHED).weights() == Cloud(*hosts).weights()


@pytest.mark.parametrize("at_once", [1, 30])
def test_a_burst_levels_the_hosts(at_once):
    hosts = measured("a", 10), measured("b", 30), measured("c", 50), measured("d", 75)
    cloud = Cloud(*hosts, weight_classes=["MeasuredLoadWeigher"])
    chosen = [host for _ in range(30 // at_once) for host in cloud.select(at_once, vcpus=6)]
    assert collections.Counter(chosen) == {"a": 17, "b": 10, "c": 3}


def test_the_weigher_gives_way_to_a_soft_group():
    cloud = Cloud(measured("a", 5), measured("b", 60), measured("c", 70), **WEIGHED)
    assert cloud.select(3, instance_group=group("soft-anti-affinity")) == ["a", "b", "c"]


def test_explain_shows_the_load_of_the_best_hosts():
    cloud = Cloud(measured("a", 12.4), measured("b", 0, load=None), **WEIGHED)
    cloud.select(vcpus=8)
    lines = narrate(plain(Service.of(cloud.scheduler).inspector.explain(cloud.request())))
    rows = [line.split()[:3] for line in lines[-3:]]
    assert rows == [["host", "load", "expected"], ["a", "12%", "16%"], ["b", "unknown", "unknown"]]
