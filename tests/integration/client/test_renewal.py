"""A caller keeps the claim of a slow build, over a real broker."""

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
