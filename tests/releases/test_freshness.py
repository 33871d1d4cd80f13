"""What nova-api has finished is in force for the very next request. $TRIES repeats each case."""

import os

import pytest

from scheduler_worker.client import SchedulerUnavailable
from tests.releases.admin import HOST, HOSTS
from tests.releases.environments import LATEST
from tests.support.waiting import wait_until

RELEASE = LATEST
TRIES = range(int(os.environ.get("TRIES", "1")))
# More than half of a host's RAM.
BIG = {"ram": 40_000}


@pytest.fixture
def empty(admin):
    admin.delete_servers()
    yield admin
    admin.delete_servers()


def test_a_host_that_was_just_disabled_gets_nothing_and_one_just_enabled_is_used(empty):
    flavor = empty.flavor()
    for _ in TRIES:
        [best] = empty.scheduler.explain(vcpus=2, memory_mb=1024)["selected"]
        empty.set_status(best, "disabled")
        assert empty.boot(flavor)[HOST] != best

        empty.set_status(best, "enabled")
        assert empty.boot(flavor, host=best)[HOST] == best
        empty.delete_servers()


@pytest.mark.parametrize("scarce", ["room", "group place"])
def test_what_was_just_freed_is_there(empty, scarce):
    flavor, hints = empty.flavor(**BIG), {}
    if scarce == "group place":
        body = {"server_group": {"name": "apart", "policy": "anti-affinity"}}
        group = empty.nova("POST", "/os-server-groups", body)["server_group"]
        flavor, hints = empty.flavor(), {"group": group["id"]}
    servers = empty.boot_many(len(HOSTS), flavor, hints)

    for number in TRIES:
        if number % 2 == 0:  # otherwise its claim may still be open
            empty.wait_for_claims()
        empty.delete(gone := servers.pop())
        servers.append(empty.boot(flavor, hints))
        assert servers[-1][HOST] == gone[HOST]


def test_what_select_took_is_given_back_and_free_at_once(empty):
    request = {"vcpus": 1, "memory_mb": BIG["ram"], "count": len(HOSTS)}
    for _ in range(2):
        uuids = [each.instance_uuid for each in empty.scheduler.select(**request)]
        assert all(map(empty.held_by, uuids))
        wait_until(
            lambda: all(x["resources_seen_at"] for x in empty.scheduler.list_claims()),
            ignore=KeyError,
        )
        empty.scheduler.release(uuids)
        assert not any(map(empty.held_by, uuids))


def test_with_the_bridge_stopped_the_worker_is_unhealthy_and_refuses_nothing(empty):
    def problems():
        """What /healthz lists."""
        return {text for each in empty.scheduler.status()["workers"] for text in each["problems"]}

    bridge = empty.cloud.services["scheduler-nova-bridge"]
    bridge.stop()
    try:
        for host in HOSTS:
            empty.set_status(host, "disabled")
        with pytest.raises(SchedulerUnavailable, match="no fresh news"):
            empty.scheduler.select(vcpus=1, memory_mb=1)
        # A bridge whose last scan was slow is allowed a longer silence than the call has waited.
        wait_until(lambda: "The Nova bridge is silent." in problems())
    finally:
        bridge.start()
        for host in HOSTS:
            empty.set_status(host, "enabled")
    wait_until(lambda: not problems())
    empty.wait_for_hosts(len(HOSTS))
