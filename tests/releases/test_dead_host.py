"""`plan evacuate` for a nova-compute that has been killed, behind Keystone and with two cells."""

import re

import pytest

from scheduler_worker import conf
from scheduler_worker.client import Client
from tests.nova.cloud.replica import Replica
from tests.releases.admin import HOST, Admin
from tests.releases.conftest import CONFIG
from tests.releases.environments import LATEST, OLDEST
from tests.releases.keystone_cloud import KeystoneCloud
from tests.support.manage import manage
from tests.support.rabbitmq import RabbitMQ

# In this cloud of two cells, on 2025.1 and 2025.2, a scheduled build never reaches nova-compute.
ONLY_RELEASES = OLDEST, LATEST
CELLS = {"cell1": ["compute1", "compute2", "compute3"], "cell2": ["compute4"]}


@pytest.fixture
def running(release, shared_server, tmp_path):
    with KeystoneCloud(tmp_path, shared_server(RabbitMQ), CONFIG, release, CELLS) as cloud:
        cloud.start_everything()
        replica = Replica(
            cloud, "controller", {"ledger": {"connection": cloud.new_sqlite("ledger")}}
        )
        cloud.callback(replica.close)
        cloud.services["controller"] = replica.start()
        client = cloud.enter_context(Client(conf.load(["--config-file", str(cloud.conf_path)])))
        admin = Admin(cloud, client, workers=1)
        admin.wait_for_hosts(4)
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
