"""A caller keeps the claim of a slow build, over a real broker."""

import pytest

from scheduler_worker.client import SchedulerUnavailable
from tests.support.builders import report
from tests.support.site import SMALL, status
from tests.support.waiting import wait_until


def test_a_caller_renews_a_claim_and_learns_of_one_that_has_ended(site):
    site.hosts(report("a"))
    worker, client = site.worker(), site.client()
    wait_until(lambda: status(worker)["hosts"])
    slow, released = (each.instance_uuid for each in client.select(**SMALL, count=2))
    client.release(released)
    (before,) = client.list_claims()

    assert client.renew([slow, released]) == [slow]

    (after,) = client.list_claims()
    assert after["expires_at"] > before["expires_at"]


@pytest.mark.parametrize("ignored", [[], ["a"]], ids=["the same host", "another host"])
def test_a_release_that_arrives_late_leaves_the_next_claim(site, monkeypatch, ignored):
    site.hosts(report("a"), report("b"))
    worker, client = site.worker(), site.client()
    wait_until(lambda: status(worker)["hosts"] == 2)
    client.select(**SMALL, instance_uuids=["vm"])
    call, late = client._call, []

    def delay_the_release(method, *args, **more):
        if method != "release_claims":
            return call(method, *args, **more)
        late.append(lambda: call(method, *args, **more))
        raise SchedulerUnavailable("No worker answered in time.")

    monkeypatch.setattr(client, "_call", delay_the_release)
    with pytest.raises(SchedulerUnavailable):
        client.release("vm")
    (again,) = client.select(**SMALL, instance_uuids=["vm"], ignore_hosts=ignored)
    late.pop()()

    assert [claim["host"] for claim in client.list_claims()] == [again.host]
