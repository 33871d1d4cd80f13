"""The timer's command cools a host of a real cloud, going by a real Prometheus."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler_worker.openstack.bridge.cell import TIMESTAMP_SLACK
from tests.releases.admin import HOST
from tests.releases.conftest import CONFIG
from tests.releases.environments import LATEST, OLDEST
from tests.releases.keystone_cloud import with_one_replica
from tests.support.manage import manage
from tests.support.prometheus import Exporters, as_in_kolla, scraping
from tests.support.rabbitmq import RabbitMQ
from tests.support.systemd import command_of
from tests.support.waiting import wait_until

ONLY_RELEASES = OLDEST, LATEST
CELLS = {"cell1": ["compute1", "compute2"], "cell2": ["compute3"]}
WEIGHERS = {"weight_classes": ["all_weighers", "MeasuredLoadWeigher"]}
# Every host has the same address in Nova. So the first two can be told only by their guests.
TARGETS = [
    *as_in_kolla("compute1", "192.0.2.1"),
    *as_in_kolla("compute2", "192.0.2.2"),
    *as_in_kolla("compute3", "compute3"),
]


def timers_command(config_path):
    """The words that the shipped unit gives to scheduler-manage."""
    (program, *words), _ = command_of(
        "scheduler-relieve", {"OPTIONS": f"--config-file {config_path}"}
    )
    assert program == "scheduler-manage"
    return words


@pytest.fixture
def guests():
    """By host, the CPUs that each guest keeps busy."""
    return {host: {} for hosts in CELLS.values() for host in hosts}


@pytest.fixture
def prometheus(guests):
    with scraping(Exporters(32, lambda host: dict(guests[host])), TARGETS) as server:
        yield server


@pytest.fixture
def running(release, shared_server, tmp_path, prometheus):
    own = {"load": prometheus.options() | {"stale_after": 15}, "filter_scheduler": WEIGHERS}
    with with_one_replica(tmp_path, shared_server(RabbitMQ), CONFIG, release, CELLS, own) as admin:
        yield admin


@pytest.mark.long
def test_the_timer_cools_a_hot_host_and_then_moves_nothing(
    running, guests, prometheus, monkeypatch
):
    admin, replica = running, running.cloud.services["controller"]
    for name, value in admin.cloud.login().items():
        monkeypatch.setenv(f"OS_{name.upper()}", value)
    timer = timers_command(replica.conf_path)

    def run(*words):
        return json.loads(manage("--config-file", replica.conf_path, *words, "-f", "json").out)

    def boot(host, cpus, ram):
        server = admin.boot(admin.flavor(vcpus=5, ram=ram), host=host)
        guests[host][server["id"]] = cpus
        return server

    def migrations():
        return [x["instance_uuid"] for x in admin.nova("GET", "/os-migrations")["migrations"]]

    def wait_for_plan(condition):
        return wait_until(lambda: condition(run("plan", "relieve")), "the plan")

    # A host has 16 shared CPUs, so compute1 is at 94%. Any one of its servers would cool it.
    opted_out, chosen, _ = (boot("compute1", 5, ram) for ram in (512, 1024, 2048))
    booted_at = time.monotonic()
    boot("compute2", 2, 512)
    wait_for_plan(lambda plan: [x["instance"] for x in plan["moves"]] == [opted_out["id"]])
    # The bridge would read the host again anyway, for as long as the boots count as recent.
    time.sleep(max(booted_at + TIMESTAMP_SLACK + 2 - time.monotonic(), 0))
    opt_out = {"metadata": {"scheduler:relieve": "false"}}
    admin.nova("POST", f"/servers/{opted_out['id']}/metadata", opt_out)
    wait_for_plan(
        lambda plan: [x["instance"] for x in plan["moves"]] == [chosen["id"]] and not plan["stuck"]
    )
    assert run("status")["hosts_by_load"] == {"hot": 1, "cool": 2, "unknown": 0}

    def follow_the_move():
        # compute3 is idle, but in the other cell.
        wait_until(lambda: admin.show(chosen)[HOST] == "compute2", "the move")
        guests["compute2"][chosen["id"]] = guests["compute1"].pop(chosen["id"])

    with ThreadPoolExecutor() as background:
        followed = background.submit(follow_the_move)
        status, out, err = manage(*timer)
    assert (status, migrations(), followed.exception()) == (0, [chosen["id"]], None), out + err
    status, out, err = manage(*timer)
    assert (status, migrations()) == (0, [chosen["id"]]), out + err

    expected = {"compute1": 62.5, "compute2": 43.8, "compute3": 0}
    shown = pytest.approx(expected, abs=3)
    wait_until(lambda: {x["host"]: x["load"] for x in run("host", "list")} == shown, "the loads")
    assert (manage(*timer).status, len(migrations())) == (0, 1)
    newcomer = admin.boot()
    best = admin.scheduler.why(newcomer["id"])["decisions"][0]["ranking"][0]
    assert (best["host"], best["weights"]["MeasuredLoadWeigher"]) == ("compute3", 5)
    assert best["load"] < 3

    # A worker that starts is given the load, and Nova's record tells it which server has moved.
    replica.restart()
    entries = run("host", "show", "compute2")["report"]["instances"]
    assert [each["uuid"] for each in entries if "moved_at" in each] == [chosen["id"]]
    wait_until(lambda: run("status").get("hosts_by_load", {}).get("cool") == 3, "the load")

    prometheus.stop()
    wait_until(lambda: run("status")["hosts_by_load"]["unknown"] == 3, "the load to go stale")
    assert "Prometheus cannot be reached" in run("status")["load_source"]
    admin.boot()
    status, out, _ = manage(*timer)
    assert (status, len(migrations())) == (1, 1) and "is not known" in out
