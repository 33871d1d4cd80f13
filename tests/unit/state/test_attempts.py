"""Late calls, retries and clocks that step: nothing takes away what a caller was told."""

import datetime
import logging

import pytest
import sqlalchemy

from scheduler_worker.bus.wire import reply
from scheduler_worker.model.errors import InvalidRequest, SchedulerUnavailable
from scheduler_worker.model.limits import MAX_REPLY_BYTES
from scheduler_worker.service.api.batch import BatchApi
from scheduler_worker.service.api.reports import ReportApi
from scheduler_worker.storage.ledger import LedgerUnavailable
from tests.support.builders import Clock, Cloud, group, new_uuids, report, spec

X, Y, OLD = new_uuids(3)


def host(name, *instances, at=0, gigabytes=1):
    """Each instance takes 1 GB. Measured `at` seconds after the start, by the host's clock."""
    timestamp = datetime.datetime.fromtimestamp(Clock().now + at, datetime.UTC).isoformat()
    sizes = {"memory_mb": 1024 * gigabytes, "memory_mb_used": 1024 * len(instances)}
    return report(name, instances=list(instances), timestamp=timestamp, **sizes)


def claims(cloud):
    cloud.scheduler.sync()
    return sorted((claim.instance_uuid, claim.host) for claim in cloud.cache.claims)


@pytest.mark.parametrize("is_built", [False, True], ids=["being built", "confirmed"])
def test_a_late_call_on_older_reports_leaves_the_retrys_answer(worker, is_built):
    fleet = host("h1", OLD), host("h2")
    paused, awake = worker(*fleet), worker(*fleet)
    awake.report(host("h1", at=1))
    assert awake.select(uuids=[X]) == ["h1"]
    if is_built:
        awake.report(host("h1", X, at=2))
        awake.scheduler.sync()

    assert paused.select(uuids=[X]) == ["h1"]

    assert claims(awake) == [(X, "h1")]
    assert awake.select(uuids=[Y]) == ["h2"]


def test_a_claim_fails_only_with_its_last_attempt(worker):
    first, second = worker(host("a")), worker(host("a"))
    request = first.request(uuids=[X])
    first.scheduler.select(request, "slow")
    second.scheduler.select(request, "retry")

    first.scheduler.withdraw("slow", [X])
    assert claims(first) == claims(second) == [(X, "a")]

    second.scheduler.withdraw("retry", [X])
    assert claims(first) == claims(second) == []


def test_taking_back_a_commit_of_unknown_fate_spares_a_retry_that_joined(worker, monkeypatch):
    first, second = worker(host("a")), worker(host("a"))
    first.scheduler.sync()
    commit = sqlalchemy.Connection.commit

    def commit_and_fail(connection):
        commit(connection)
        raise sqlalchemy.exc.OperationalError("COMMIT", None, OSError("connection lost"))

    with monkeypatch.context() as patch, pytest.raises(LedgerUnavailable):
        patch.setattr(sqlalchemy.Connection, "commit", commit_and_fail)
        first.select(uuids=[X])
    assert second.select(uuids=[X]) == ["a"]

    assert claims(first) == claims(second) == [(X, "a")]


def test_an_affinity_group_waits_while_a_member_may_be_in_two_places():
    cloud = Cloud(host("a", gigabytes=4), host("b", gigabytes=2))
    together = {"instance_group": group("affinity")}
    assert cloud.select(uuids=[X], **together) == ["a"]
    assert cloud.select(uuids=[X], ignore_hosts=["a"], **together) == ["b"]

    with pytest.raises(SchedulerUnavailable):
        cloud.select(**together)

    cloud.report(host("b", X, at=1, gigabytes=2))
    assert cloud.select(**together) == ["b"]


def test_a_host_whose_clock_is_set_back_keeps_its_room_taken(caplog):
    cloud = Cloud(host("a", at=600))
    api = ReportApi(cloud.scheduler)
    cloud.select(uuids=[X])
    for elapsed in range(20, 1000, 20):
        cloud.wait(20)
        is_corrected = elapsed >= 160
        latest = host("a", X, at=elapsed) if is_corrected else host("a", at=600 + elapsed)
        with caplog.at_level(logging.WARNING):
            api.update_service_capabilities({}, "compute", "a", latest)
        assert cloud.refusal()

    assert "Dropped a report of host 'a'" in caplog.text
    assert "check its clock" in caplog.text


def test_a_step_of_the_workers_clock_ends_no_claim():
    clock = Clock()
    cloud = Cloud(host("a"), clock=clock)
    cloud.select(uuids=[X])

    clock.step(3600)
    assert claims(cloud) == [(X, "a")]

    cloud.wait(cloud.conf.ledger.claim_ttl + 1)
    assert claims(cloud) == []


def test_a_reply_too_large_for_the_broker_has_fewer_alternates():
    fleet = [report(f"host-{n}", vcpus=999, memory_mb=1 << 20, local_gb=9999) for n in range(10)]
    fleet += [report(f"alternate-{n}") for n in range(10)]
    cloud = Cloud(*fleet, config={"scheduler": {"max_attempts": 10}})

    objects = reply.selection_objects(cloud.decide(2500, alternates=True))

    assert 1 < min(map(len, objects)) == max(map(len, objects)) < 10
    assert reply.size_in_message(objects) <= MAX_REPLY_BYTES < 16 << 20


def test_requests_of_one_call_share_the_room_in_its_reply(monkeypatch):
    monkeypatch.setattr(reply, "MAX_REPLY_BYTES", 20_000)
    cloud = Cloud(*map(report, "abcdefghijklmnop"))
    api = BatchApi(cloud.selector, cloud.reader)
    arguments = {"spec_obj": spec(), "return_objects": True, "return_alternates": True}

    results = api.select_many({}, [arguments | {"instance_uuids": [x]} for x in new_uuids(10)])

    assert [len(each["selections"][0]) for each in results] == 10 * [2]
    assert reply.size_in_message(results) <= 20_000


def test_a_reply_that_cannot_be_made_to_fit_is_an_error_and_claims_nothing(monkeypatch):
    monkeypatch.setattr(reply, "MAX_REPLY_BYTES", 2000)
    cloud = Cloud(report("a"))

    with pytest.raises(InvalidRequest, match="ask for fewer instances"):
        cloud.select(10)

    assert claims(cloud) == []
