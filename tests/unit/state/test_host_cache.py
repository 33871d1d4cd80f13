"""Reports, staleness, instance fanouts, and the columns that follow them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.model import limits
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.report import Instance
from scheduler_worker.service.api.nova_api import SchedulerApi
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.fleet.fleet import Change
from scheduler_worker.state.fleet.settings import CacheSettings
from tests.support.builders import Cloud, report


def at(second, **fields):
    return report("a", timestamp=f"2026-01-01T00:00:{second:02d}Z", **fields)


def test_an_older_report_is_dropped_unless_the_node_is_stale():
    cloud = Cloud(at(10, vcpus_used=1), at(9, vcpus_used=2))
    assert cloud.node("a").vcpus_used == 1
    cloud.wait(181)
    cloud.report(at(9, vcpus_used=2))
    assert cloud.node("a").vcpus_used == 2


def test_a_full_cache_refuses_new_nodes_and_still_hears_its_own(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 2)
    cloud = Cloud(report("a"), report("b"))
    with pytest.raises(InvalidRequest, match="the cache is full"):
        cloud.report(report("c"))
    cloud.report(report("b", enabled=False))
    assert cloud.passing() == ["a"]


def test_one_host_cannot_fill_the_cache(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES_PER_HOST", 2)
    cloud = Cloud(*(report("a", hypervisor_hostname=name) for name in "xy"))
    with pytest.raises(InvalidRequest, match="has 2 nodes already"):
        cloud.report(report("a", hypervisor_hostname="z"))
    cloud.report(report("b"))
    assert cloud.passing() == ["b", "x", "y"]


def test_no_hosts_can_use_up_the_resource_classes(monkeypatch):
    monkeypatch.setattr("scheduler_worker.state.fleet.fleet._KEPT_CUSTOM_CLASSES", 2)

    def having(host, *names):
        return report(host, inventories={name: {"total": 1} for name in names})

    def asking(name):
        return {"extra_specs": {f"resources:{name}": "1"}}

    cloud = Cloud(*(having(host, *(f"CUSTOM_{host}{n}" for n in range(497))) for host in "AB"))
    cloud.cache.remove_nodes([("A", "A")])
    cloud.report(having("late", "VGPU", "CUSTOM_LATE"))
    for name, host in ("CUSTOM_LATE", "late"), ("VGPU", "late"), ("CUSTOM_B1", "B"):
        assert cloud.select(**asking(name)) == [host]
    assert cloud.passing(**asking("CUSTOM_B2")) == ["B"]
    # Its columns have made way, and come back with the claim.
    assert cloud.passing(**asking("CUSTOM_LATE")) == cloud.passing(**asking("CUSTOM_A1")) == []
    cloud.report(having("later", "CUSTOM_LATE"))
    assert cloud.passing(**asking("CUSTOM_LATE")) == ["later"]


@pytest.mark.parametrize("is_tracking", [True, False])
def test_instance_fanouts_count_only_while_they_are_tracked(is_tracking):
    cloud = Cloud(report("a", instances=None))
    api = SchedulerApi(cloud.scheduler, cloud.selector, cloud.reader, is_tracking)
    api.sync_instance_info({}, "a", ["old"])
    api.update_instance_info({}, "a", [{"uuid": "new"}])
    assert set(cloud.node("a").instances) == ({"old", "new"} if is_tracking else set())


def test_a_silent_host_goes_down_and_is_later_forgotten():
    cloud = Cloud(report("a"), report("b"), report("off", enabled=False))
    cloud.wait(180)
    assert cloud.passing() == ["a", "b"]
    cloud.report(report("b"))
    cloud.wait(1)
    assert cloud.why_not("a") == "ComputeFilter: last reported 3 min ago"
    assert cloud.scheduler.status() == {"hosts": 3, "hosts_up": 1, "aggregates": 0, "claims": 0}

    cloud.clock.now += 86400
    cloud.report(report("b"), report("off", enabled=False))
    cloud.wait(1)
    assert sorted(node.host for node in cloud.cache.fleet.nodes) == ["b", "off"]


def test_an_aggregate_outranks_a_label_and_may_come_before_its_host():
    cloud = Cloud()
    cloud.aggregate("r1", ["a"], rack="r1")
    cloud.report(report("a", labels={"rack": "r7", "row": 3}))
    assert cloud.node("a").metadata == {"rack": {"r1"}, "row": {"3"}}
    cloud.cache.aggregates.delete("r1", cloud.clock())
    assert cloud.node("a").metadata == {"rack": {"r7"}, "row": {"3"}}


def test_a_reports_instance_list_outranks_the_fanouts():
    cloud = Cloud(report("lists", instances=["x"]))
    for host in ("lists", "silent"):
        cloud.cache.announcements.update(host, {"y": (Instance(), None), "z": (Instance(), None)})
    cloud.report(report("silent", instances=None))
    cloud.cache.delete_instance("silent", "z", 0)
    assert list(cloud.node("lists").instances) == ["x"]
    assert list(cloud.node("silent").instances) == ["y"]
    cloud.cache.announcements.sync("silent", ["w"])
    assert cloud.cache.fleet.locate("w") == (cloud.node("silent"),)
    assert cloud.cache.fleet.locate("y") == ()


def test_a_usage_report_does_not_have_static_facts_judged_again():
    cloud = Cloud(*(report(name, traits=["CUSTOM_A"]) for name in "abc"))
    looked_at, judged = [], []

    def ask():
        traits = cloud.cache.fleet.categories(
            "probe", lambda node: looked_at.append(node.host) or node.traits
        )
        return traits.judge("any", lambda value: judged.append(value) or bool(value)).tolist()

    assert ask() == [True] * 3
    cloud.report(report("b", traits=["CUSTOM_A"], vcpus_used=3))
    cloud.select()
    cloud.report(report("c"))
    assert ask() == [True, True, False]
    assert looked_at == ["a", "b", "c", "c"]
    assert judged == [{"CUSTOM_A"}, set()]


EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["report", "report", "remove", "look"]),
        st.integers(0, 20),
        st.integers(0, 3),
    ),
    max_size=120,
)


@given(EVENTS)
def test_columns_follow_nodes_as_they_come_change_and_go(events):
    cache, expected = HostCache(CacheSettings()), {}
    fleet = cache.fleet

    def look():
        sizes = [expected[node.host] for node in fleet.nodes]
        assert len(sizes) == len(expected)
        assert fleet.figures.vcpus_used.tolist() == sizes
        assert fleet.resource_usage("VGPU").largest.tolist() == sizes
        assert fleet.derive("used", lambda node: node.vcpus_used, Change.USAGE).tolist() == sizes
        assert fleet.metadata("size").among([frozenset("1")]).tolist() == [s == 1 for s in sizes]
        assert np.broadcast_to(fleet.override("size", -1), len(sizes)).tolist() == sizes
        assert [fleet.nodes[row].host for row in fleet.name_rank.argsort()] == sorted(expected)
        for node in fleet.nodes:
            assert fleet.locate(f"{node.host}/{expected[node.host]}") == (node,)

    for event, number, size in events:
        host = f"h{number}"
        if event == "report":
            fields = {
                "vcpus_used": size,
                "labels": {"size": size},
                "inventories": {"VGPU": {"total": size}} if size else {},
                "instances": [f"{host}/{size}"],
            }
            cache.apply_report(read_report(report(host, **fields), None), 0)
            expected[host] = size
        elif event == "remove":
            cache.remove_nodes([(host, host)])
            assert fleet.locate(f"{host}/{expected.pop(host, 0)}") == ()
        else:
            look()
    look()
