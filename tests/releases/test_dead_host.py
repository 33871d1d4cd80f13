"""Evacuating a nova-compute that has been killed, behind Keystone and with two cells."""

import random
import re

import pytest

from tests.releases.admin import HOST
from tests.releases.conftest import CONFIG
from tests.releases.environments import LATEST, OLDEST
from tests.releases.keystone_cloud import with_one_replica
from tests.support.manage import manage
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

# In this cloud of two cells, on 2025.1 and 2025.2, a scheduled build never reaches nova-compute.
ONLY_RELEASES = OLDEST, LATEST
CELLS = {"cell1": ["compute1", "compute2", "compute3"], "cell2": ["compute4"]}
RESERVE = {"failover": {"scope": "host"}}
NO_QUOTA = {"instances": -1, "cores": -1, "ram": -1}
NO_ROOM = "There are not enough hosts available."


@pytest.fixture
def running(request, release, shared_server, tmp_path):
    own = getattr(request, "param", {})
    with with_one_replica(tmp_path, shared_server(RabbitMQ), CONFIG, release, CELLS, own) as admin:
        yield admin


def test_a_killed_hosts_servers_come_back_in_their_cell_and_within_their_groups(running):
    admin, cloud, dead = running, running.cloud, "compute1"
    # The weighers prefer compute4, which is empty but in the other cell. Next comes compute2.
    admin.boot(admin.flavor(ram=16384), host="compute3")
    apart, together = admin.group_hint("anti-affinity"), admin.group_hint("affinity")
    admin.boot(hints=apart, host="compute2")
    member, bound = (admin.boot(hints=hints, host=dead) for hints in (apart, together))
    pinned = admin.boot(admin.flavor({"hw:cpu_policy": "dedicated"}), host=dead)
    stopped = admin.act(admin.boot(host=dead), "os-stop", status="SHUTOFF")
    admin.wait_for_claims()
    login = [f"--os-{name.replace('_', '-')}={each}" for name, each in cloud.login().items()]
    config = "--config-file", cloud.services["controller"].conf_path
    evacuate = *config, *login, "plan", "evacuate", dead, "--apply", "--yes", "--first", "admin"

    cloud.services.pop(dead).kill()
    # For a minute Nova goes by the last heartbeat, and so the host may still be running.
    status, out, _ = manage(*evacuate, "--fenced")
    assert (status, admin.nova("GET", "/os-migrations")["migrations"]) == (1, []), out

    admin.set_forced_down(dead, True)
    status, out, err = manage(*evacuate)

    assert status == 1 and "Made 3 moves.\nNOT EVACUATED" in out, out + err
    assert admin.settled(member, "ACTIVE")[HOST] == "compute3"
    assert admin.settled(pinned, "ACTIVE")[HOST] in ("compute2", "compute3")
    assert admin.settled(stopped, "SHUTOFF")[HOST] in ("compute2", "compute3")
    # Nova would have refused this one, and left it in ERROR.
    assert admin.settled(bound, "ACTIVE")[HOST] == dead
    (group,) = set(re.findall("`openstack server group delete (.*?)`", out))
    admin.nova("DELETE", f"/os-server-groups/{group}")
    status, out, err = manage(*evacuate)
    assert status == 0 and out.endswith("Nova lists no server on compute1.\n"), out + err
    assert admin.settled(bound, "ACTIVE")[HOST] in ("compute2", "compute3")


@pytest.mark.parametrize("running", [RESERVE], indirect=True, ids=["reserve"])
def test_a_cloud_that_was_filled_until_it_refused_gets_back_all_servers_of_a_killed_host(running):
    admin, cloud, rng = running, running.cloud, random.Random(0)
    admin.nova("PUT", f"/os-quota-sets/{admin.boot()['tenant_id']}", {"quota_set": NO_QUOTA})
    apart = admin.group_hint("anti-affinity")
    pinned = admin.flavor({"hw:cpu_policy": "dedicated"}, ram=8192)
    servers = [*admin.boot_many(2, hints=apart), *admin.boot_many(2, pinned)]
    for gigabytes in 30, 18, 7:
        flavor = admin.flavor(vcpus=1, ram=gigabytes * 1024)
        for _ in range(2 if gigabytes == 30 else 100):
            if (server := admin.boot(flavor, status=None))["status"] == "ERROR":
                break
            servers.append(server)
    admin.wait_for_claims()

    assert server["fault"]["message"] == f"No valid host was found. {NO_ROOM}"
    (decision,) = admin.scheduler.why(server["id"])["decisions"]
    assert decision["steps"][-1]["name"] == "failover"
    capacity = admin.scheduler.capacity(vcpus=1, memory_mb=7 * 1024)
    assert capacity["instances"] == 0 < capacity["without_reserve"]

    # The only host of the other cell is full too, of servers that could never be rebuilt.
    servers = admin.nova("GET", "/servers/detail?status=ACTIVE")["servers"]
    dead = max(
        CELLS["cell1"], key=lambda host: sum(x["flavor"]["ram"] for x in servers if x[HOST] == host)
    )
    evacuees = [each for each in servers if each[HOST] == dead]
    cloud.services.pop(dead).kill()
    admin.set_forced_down(dead, True)
    # As Masakari would, this names no target, and leaves the choice to the scheduler.
    for server in rng.sample(evacuees, len(evacuees)):
        admin.nova("POST", f"/servers/{server['id']}/action", {"evacuate": {}})

    # Nova changes a server's host only after it has made the server active again.
    wait_until(lambda: all(admin.settled(x, "ACTIVE")[HOST] != dead for x in evacuees), "the moves")
    hosts = [admin.show(server)[HOST] for server in evacuees]
    assert len(hosts) > 2 and set(hosts) <= set(CELLS["cell1"]) - {dead}
    admin.wait_for_claims()
    assert admin.scheduler.capacity(vcpus=1, memory_mb=1)["reserve"]["short_instances"] > 0
