"""What workers keep of maintenance runs and the turn, and how a run steers new instances."""

import pytest

from scheduler_worker.model import limits
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.maintenance import TURN_SECONDS
from tests.support.builders import Cloud, group, report
from tests.support.holds import Site, hint, member
from tests.support.live_cloud import Direct

MOVE = {"instance": "vm", "source": "a", "target": "b", "kind": "cold"}


def start_run(cloud, hosts, **states):
    workers = Direct(cloud)
    workers.take_turn("me", "a command", "patch")
    workers.create_maintenance("me", "patch", list(hosts), [])
    workers.update_maintenance("me", "patch", [{"host": x, "state": states[x]} for x in states])
    return workers


@pytest.fixture
def cloud():
    """The weighers prefer a, and then b."""
    return Cloud(*(report(x, memory_mb=gb << 10) for x, gb in {"a": 64, "b": 32, "c": 4}.items()))


def test_workers_of_one_ledger_give_the_turn_to_one_command(tmp_path):
    first = Cloud(ledger_url=f"sqlite:///{tmp_path}/ledger")
    second = Cloud(ledger_url=f"sqlite:///{tmp_path}/ledger", clock=first.clock)
    one, other = Direct(first), Direct(second)
    assert one.take_turn("A", "first", None)["holder"] == "A"
    first.clock.now += TURN_SECONDS - 1
    other.renew_turn("A", [MOVE])
    first.clock.now += TURN_SECONDS - 1
    other.end_turn("B")
    assert one.take_turn("B", "second", None)["description"] == "first"

    first.clock.now += 1
    taken = other.take_turn("B", "second", None)
    assert (taken["holder"], taken["moves"]) == ("B", [MOVE])
    with pytest.raises(InvalidRequest, match="lost its turn"):
        one.create_maintenance("A", "patch", ["a"], [])
    one.end_turn("B")
    assert other.take_turn("C", "third", None)["holder"] == "C"


def test_a_renewal_that_arrives_late_does_not_take_the_turn_back(cloud):
    workers = start_run(cloud, "a")
    workers.end_turn("me")
    with pytest.raises(InvalidRequest, match="lost its turn"):
        workers.renew_turn("me")


def test_a_large_run_is_stored_whole_and_deleted_whole(tmp_path):
    url, hosts = f"sqlite:///{tmp_path}/ledger", [f"h{number:04}" for number in range(2500)]
    start_run(Cloud(ledger_url=url), hosts, **dict.fromkeys(hosts[::2], "done")).end_turn("me")

    later = Cloud(ledger_url=url)
    shown = Direct(later).show_maintenance("patch")
    assert [each["host"] for each in shown] == hosts
    assert [each["state"] for each in shown] == ["done", "waiting"] * 1250
    Direct(later).delete_maintenance("patch")
    assert [type(each).__name__ for each in later.cache.records] == ["Turn"]


def test_bad_calls_are_refused(cloud, monkeypatch):
    workers = start_run(cloud, "a")
    monkeypatch.setattr(limits, "MAX_MAINTENANCE_RUNS", 1)
    with pytest.raises(InvalidRequest, match="Delete one"):
        workers.create_maintenance("me", "another", ["a"], [])
    with pytest.raises(InvalidRequest, match="'b' is not a host of the run"):
        workers.update_maintenance("me", "patch", [{"host": "b", "state": "done"}])
    with pytest.raises(InvalidRequest, match="state"):
        workers.update_maintenance("me", "patch", [{"host": "a", "state": "patched"}])


def test_new_instances_prefer_finished_hosts_for_as_long_as_those_have_room(cloud):
    start_run(cloud, "abc", c="done")
    assert cloud.select(count=5) == ["c"] * 4 + ["a"]


def test_a_host_outside_the_run_is_as_good_as_a_finished_one(cloud):
    start_run(cloud, "a")
    assert cloud.select() == ["b"]


def test_the_one_finished_host_still_comes_with_alternates(cloud):
    start_run(cloud, "abc", c="done")
    (choices,) = cloud.decide(alternates=True).selections
    assert [each.host for each in choices] == ["c", "a", "b"]


def test_a_run_that_is_over_steers_nothing(cloud):
    workers = start_run(cloud, "abc", a="skipped", c="done")
    assert cloud.passing(memory_mb=1) == ["a", "b", "c"] and cloud.select() == ["c"]
    workers.update_maintenance("me", "patch", [{"host": "b", "state": "done"}])
    assert cloud.select() == ["a"]


@pytest.mark.parametrize("policy", ["anti-affinity", "soft-anti-affinity"])
def test_a_group_is_not_crowded_onto_the_finished_host(policy):
    cloud = Cloud(*map(report, "abc"))
    start_run(cloud, "abc", c="done")
    assert sorted(cloud.select(count=3, instance_group=group(policy))) == ["a", "b", "c"]


def test_an_open_holds_instance_takes_its_slot_on_an_unfinished_host():
    site = Site(report("a", memory_mb=65536), report("b"))
    site.holds.create("h", member(), project_id="project", open=True)
    site.holds.create("named", member())
    start_run(site, "ab", b="done")
    assert site.select() + site.select(**hint("named")) + site.select() == ["a", "a", "b"]
