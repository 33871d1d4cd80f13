"""The life of a claim, on one worker and on two that share a ledger."""

import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import sqlalchemy

from scheduler_worker.model.errors import InvalidRequest, NoValidHost
from scheduler_worker.service.api.nova_api import SchedulerApi
from scheduler_worker.service.api.reports import FleetApi
from scheduler_worker.storage.ledger import LedgerUnavailable
from tests.support.builders import Clock, Cloud, group, new_uuids, report

START = Clock().now
APART = {"instance_group": group("anti-affinity")}
VM = "00000000-0000-4000-8000-ffffffffffff"


def host(name, *instances, at=None, gigabytes=4, **fields):
    """A host whose instances take 1 GB each, measured `at` seconds after the start."""
    if at is not None:
        fields["timestamp"] = datetime.fromtimestamp(START + at, UTC).isoformat()
    sizes = {"memory_mb": 1024 * gigabytes, "memory_mb_used": 1024 * len(instances)}
    return report(name, **sizes | {"instances": list(instances)} | fields)


def used(cloud, name="a"):
    """Gigabytes that the worker counts as taken, once it has caught up."""
    cloud.scheduler.sync()
    return cloud.node(name).resource_usage()["MEMORY_MB"].used / 1024


def claims(cloud):
    cloud.scheduler.sync()
    return sorted((claim.instance_uuid, claim.host) for claim in cloud.cache.claims)


def members(cloud):
    cloud.scheduler.sync()
    return sorted((each.instance_uuid, each.host) for each in cloud.cache.memberships)


# Field reports


def test_racing_anti_affine_requests_get_a_host_each(worker):
    """Launchpad 1821755."""
    workers = [worker(host("a", gigabytes=64), host("b")) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        chosen = threads.map(lambda each: each.select(**APART), workers)
    assert sorted(chosen) == [["a"], ["b"]]


def test_anti_affine_evacuations_do_not_share_the_last_host(worker):
    """Launchpad 1735407."""
    one, two = new_uuids(2)
    fleet = host("a", one, enabled=False), host("b", two, enabled=False), host("c")
    members = group("anti-affinity", "web", members=[one, two], hosts=["a", "b"])

    assert worker(*fleet).select(uuids=[one], ignore_hosts=["a"], instance_group=members) == ["c"]
    refusal = worker(*fleet).refusal(uuids=[two], ignore_hosts=["b"], instance_group=members)
    assert "anti-affinity of server group web" in refusal


def test_an_anti_affine_multi_create_leaves_the_heavier_host():
    """Launchpad 1781710."""
    assert Cloud(host("a", gigabytes=512), host("b")).select(2, **APART) == ["a", "b"]


def test_a_failed_multi_create_gives_everything_back(worker):
    """Launchpad 1408859."""
    first, second = worker(host("a", gigabytes=3)), worker(host("a", gigabytes=3))
    assert "MEMORY_MB" in first.refusal(4)
    assert first.select(1) + second.select(2) == ["a"] * 3


def test_a_resent_multi_create_claims_once_and_gets_the_same_answer(worker):
    """Launchpad 1795992."""
    fleet = [host(f"h{number}", gigabytes=10, vcpus=64) for number in range(100)]
    first, second, uuids = worker(*fleet), worker(*fleet), new_uuids(1000)

    assert first.select(uuids=uuids) == second.select(uuids=uuids)
    assert len(claims(first)) == first.scheduler.status()["claims"] == 1000


# Counted once


@pytest.mark.parametrize(
    ("later", "gigabytes", "still_open"),
    [
        pytest.param(host("a"), 1, 1, id="not built yet"),
        pytest.param(host("a", VM), 1, 0, id="listed"),
        pytest.param(host("a", VM, instances=None), 2, 1, id="a report with no list"),
        pytest.param(host("a", VM, instances=[], consumers=[VM]), 1, 1, id="a consumer only"),
        pytest.param(host("a", instances=[VM], consumers=[]), 1, 0, id="not yet a consumer"),
    ],
)
def test_what_a_report_confirms(later, gigabytes, still_open):
    cloud = Cloud(host("a"))
    cloud.select(uuids=[VM])
    cloud.report(later)
    assert (used(cloud), cloud.scheduler.status()["claims"]) == (gigabytes, still_open)


def test_a_resize_in_place_is_confirmed_only_by_the_new_flavor():
    cloud = Cloud(host("a", {"uuid": VM, "flavor_id": 1}))
    cloud.select(uuids=[VM], memory_mb=2048, flavor={"id": 2})

    cloud.report(host("a", {"uuid": VM, "flavor_id": 1}))
    assert used(cloud) == 3
    cloud.report(host("a", {"uuid": VM, "flavor_id": 2}, memory_mb_used=2048))
    assert used(cloud) == 2


def test_one_workers_confirmation_frees_nothing_for_one_with_the_older_report(worker):
    ahead, behind = worker(host("a", at=0)), worker(host("a", at=0))
    ahead.select(uuids=[VM])
    ahead.report(host("a", VM, at=5))

    assert used(ahead) == used(behind) == 1
    behind.report(host("a", at=4))
    assert used(behind) == 1
    behind.report(host("a", at=6))
    assert used(behind) == 0


def test_a_cached_report_from_before_the_hosts_clock_was_set_back_ends_no_claim(worker):
    old = worker(host("a", at=1000))
    old.select(uuids=[VM])
    assert used(worker(host("a", VM, at=5))) == 1
    assert used(old) == 1


# How it ends


@pytest.mark.parametrize(
    "end",
    [
        pytest.param(lambda cloud: cloud.scheduler.release([VM]), id="released"),
        pytest.param(lambda cloud: cloud.cache.delete_instance("a", VM, 0), id="deleted"),
        pytest.param(lambda cloud: cloud.wait(300), id="expired"),
        pytest.param(lambda cloud: cloud.report(host("b", VM)), id="an alternate was used"),
        pytest.param(
            lambda cloud: cloud.report(host("a", consumers=[VM]), host("a", consumers=[])),
            id="left Placement",
        ),
    ],
)
def test_a_claim_ends_for_every_worker(worker, end):
    first, second = worker(host("a")), worker(host("a"))
    first.select(uuids=[VM])
    assert used(second) == 1

    end(first)

    assert used(first) == used(second) == 0


def test_a_claim_lasts_its_ttl_and_a_deletion_elsewhere_does_not_end_it():
    cloud = Cloud(host("a"))
    cloud.select(uuids=[VM])
    cloud.cache.delete_instance("b", VM, 0)
    cloud.wait(299)
    assert used(cloud) == 1


@pytest.mark.parametrize("arrives", ["before the claim", "after the claim"])
def test_an_old_listing_elsewhere_is_not_taken_for_an_alternate(worker, arrives):
    """The instance went from c to b, and now goes to a. One worker is slow to hear of that."""
    deciding, slow = worker(host("a"), host("b", VM, at=-1)), worker(host("a"))
    if arrives == "before the claim":
        slow.report(host("c", VM, at=-9))
    deciding.select(uuids=[VM], ignore_hosts=["b"])
    slow.wait(1)
    slow.report(host("c", VM, at=-9))

    assert used(slow) == used(deciding) == 1


def test_a_move_back_is_not_ended_by_the_end_of_the_earlier_stay(worker):
    deciding, slow = worker(host("a", at=-2), host("b", VM, at=-1)), worker(host("a", VM, at=-9))
    deciding.select(uuids=[VM], ignore_hosts=["b"])
    slow.scheduler.sync()

    slow.report(host("a", at=-2))

    assert used(slow) == used(deciding) == 1


# Selecting again


def test_selecting_again_ignores_the_own_claim_and_keeps_the_node():
    cloud = Cloud(host("a", gigabytes=1))
    cloud.select(uuids=[VM])
    cloud.report(host("b", gigabytes=64))
    assert cloud.select(uuids=[VM]) == ["a"]
    assert claims(cloud) == [(VM, "a")]


def test_a_replaced_claim_counts_until_a_report_places_the_instance():
    cloud = Cloud(host("a"), host("b", gigabytes=2))
    cloud.select(uuids=[VM])
    cloud.refusal(uuids=[VM], memory_mb=9999)
    assert claims(cloud) == [(VM, "a")]
    cloud.select(uuids=[VM], ignore_hosts=["a"])
    assert claims(cloud) == [(VM, "a"), (VM, "b")]
    cloud.report(host("b", VM, gigabytes=2))
    assert claims(cloud) == [(VM, "b")]


# Places in groups


def test_a_place_in_a_group_lasts_until_the_instance_leaves(worker):
    cloud = worker(host("a", at=0))
    cloud.select(uuids=[VM], **APART)
    cloud.report(host("a", VM, at=1))
    cloud.wait(5000)

    restarted = worker(host("a", VM, at=5000))
    assert "anti-affinity" in restarted.refusal(**APART)
    restarted.report(host("a", at=5001))
    assert restarted.select(**APART) == ["a"]


def test_a_worker_that_was_cut_off_does_not_end_a_membership_by_its_stale_report(worker):
    cloud, cut_off = worker(host("a", at=0)), worker(host("a", at=0))
    cloud.select(uuids=[VM], **APART)
    cloud.report(host("a", VM, at=1))
    cloud.scheduler.sync()

    cut_off.wait(1000)

    assert members(cut_off) == members(cloud) == [(VM, "a")]


def test_a_membership_on_a_node_that_never_reports_again_lasts_until_it_is_forgotten(worker):
    cloud = worker(host("a"))
    cloud.select(uuids=[VM], **APART)
    cloud.report(host("a", VM))
    cloud.scheduler.sync()

    restarted = worker()
    restarted.wait(1000)
    restarted.wait(100 * 86400)
    assert (claims(restarted), members(restarted)) == ([], [(VM, "a")])

    restarted.scheduler.forget_instances([VM])
    restarted.scheduler.sync()
    assert members(fresh := worker()) == list(fresh.cache.groups) == []


# When the ledger fails


@pytest.mark.parametrize("is_stored", [False, True], ids=["lost", "stored after all"])
def test_a_failed_commit_claims_nothing_and_keeps_the_earlier_claim(worker, monkeypatch, is_stored):
    cloud = worker(host("a"), host("b", gigabytes=2))
    cloud.select(uuids=[VM])
    commit = sqlalchemy.Connection.commit

    def fail(connection):
        if is_stored:
            commit(connection)
        raise sqlalchemy.exc.OperationalError("COMMIT", None, OSError("connection lost"))

    with monkeypatch.context() as patch, pytest.raises(LedgerUnavailable):
        patch.setattr(sqlalchemy.Connection, "commit", fail)
        cloud.select(uuids=[VM, *new_uuids(1)], ignore_hosts=["a"])

    assert claims(cloud) == claims(worker()) == [(VM, "a")]


def test_a_turn_that_loses_at_the_commit_is_decided_again_and_claims_once(monkeypatch):
    """Galera finds a conflict only then."""
    cloud, commit = Cloud(host("a", gigabytes=1)), sqlalchemy.Connection.commit
    cloud.scheduler.sync()
    conflict = sqlite3.OperationalError()
    conflict.sqlite_errorname = "SQLITE_BUSY"

    def fail_once(connection):
        monkeypatch.setattr(sqlalchemy.Connection, "commit", commit)
        raise sqlalchemy.exc.OperationalError("COMMIT", None, conflict)

    monkeypatch.setattr(sqlalchemy.Connection, "commit", fail_once)

    assert cloud.select(uuids=[VM]) == ["a"]
    assert (claims(cloud), cloud.scheduler.committer.conflicts) == ([(VM, "a")], 1)


def test_a_ledger_that_was_set_back_gets_its_records_again(worker, tmp_path):
    cloud = worker(host("a"))
    cloud.aggregate("rack", ["a"])
    cloud.select(uuids=[VM])
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database:
        database.executescript(
            "DELETE FROM scheduler_records; UPDATE scheduler_head SET sequence=0"
        )

    cloud.scheduler.sync()

    restarted = worker(host("a"))
    assert used(restarted) == 1
    assert [each.name for each in restarted.node("a").aggregates] == ["rack"]


def test_contention_is_never_no_valid_host(worker):
    workers = [worker(host("a", gigabytes=20, vcpus=64)) for _ in range(3)]

    def is_placed(number):
        with contextlib.suppress(NoValidHost):
            return bool(workers[number % 3].select())

    with ThreadPoolExecutor(12) as threads:
        assert all(threads.map(is_placed, range(20)))
    assert not is_placed(0)


# Aggregates


def test_a_worker_that_missed_the_fanouts_learns_aggregates_from_the_ledger(worker):
    heard, missed = worker(host("a")), worker(host("a"))
    heard.aggregate("rack", ["a"], availability_zone="east")
    heard.wait(1)
    assert missed.select(availability_zone="east") == ["a"]

    heard.cache.aggregates.delete("rack", heard.clock())
    heard.wait(1)
    assert "zone" in missed.refusal(availability_zone="east").lower()


def test_an_update_beats_a_version_dated_by_a_faster_clock(worker):
    fast, slow = worker(host("a")), worker(host("a"))
    slow.clock = Clock(START - 60)
    fast.aggregate("rack", [])
    for each in fast, slow:
        each.scheduler.sync()

    slow.aggregate("rack", ["a"])
    for each in slow, fast, slow:
        each.scheduler.sync()

    assert fast.node("a").aggregates == slow.node("a").aggregates != ()


def test_a_bad_aggregate_is_dropped_alone_and_deletes_none(caplog):
    cloud = Cloud(host("a"))
    cloud.aggregate("bad", ["a"])
    cloud.clock.now += 1
    bad = {"name": "bad", "hosts": 7}

    FleetApi(cloud.scheduler).sync_aggregates({}, [bad, {"name": "synced"}])
    api = SchedulerApi(cloud.scheduler, cloud.selector, cloud.reader, True)
    api.update_aggregates({}, [bad, {"name": "updated"}])

    assert sorted(each.name for each in cloud.cache.aggregates) == ["bad", "synced", "updated"]
    assert "Dropped aggregate 'bad': aggregate.hosts" in caplog.text


def test_a_bad_node_or_instance_of_a_cast_is_dropped_alone(caplog):
    cloud = Cloud(host("a", instances=None), host("b"))
    api = SchedulerApi(cloud.scheduler, cloud.selector, cloud.reader, True)

    FleetApi(cloud.scheduler).remove_nodes({}, [["x", None], ["b", "b"]])
    assert [node.host for node in cloud.cache.fleet.nodes] == ["a"]
    api.update_instance_info({}, "a", [{"uuid": "bad", "node": "\udc80"}, {"uuid": "one"}])
    assert list(cloud.node("a").instances) == ["one"]
    api.sync_instance_info({}, "a", [None, "two"])
    assert list(cloud.node("a").instances) == ["two"]
    assert caplog.text.count("Dropped") == 3


def test_an_aggregate_too_large_for_a_database_is_refused_before_it_can_block_the_ledger():
    cloud = Cloud(host("a"))
    with pytest.raises(InvalidRequest, match="over the limit"):
        cloud.aggregate("rack", ["a"], note="x" * (13 << 20))
    with pytest.raises(InvalidRequest, match="longer than 255"):
        cloud.cache.aggregates.delete("9" * 3000, cloud.clock())
    assert not cloud.cache.records.unsaved
