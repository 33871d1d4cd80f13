"""scheduler-nova as a process: its name, its files, its signals, its health and its cold start."""

import itertools
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from scheduler_worker.client import Client, NoValidHost
from scheduler_worker.cmd.worker.warmup import QUIET_SECONDS
from tests.nova.cloud.replica import Replica, health
from tests.nova.cloud.seeding import BASIC, Database, Providers
from tests.nova.cloud.settings import endpoint
from tests.support.builders import new_uuids
from tests.support.processes import is_alive, write_config
from tests.support.servers import LOOPBACK, free_port
from tests.support.waiting import DEADLINE, wait_until

_numbers = itertools.count()


@pytest.fixture(scope="module")
def cloud(new_cloud):
    """Nova's weighers rank the hosts by name. Placement lets `a` have no more than one CPU."""
    cloud = new_cloud({"DEFAULT": {"service_down_time": 3600}})
    cloud.start_control_plane()
    providers, cell = Providers(cloud.placement), Database(cloud.databases["cell1"])
    for host, used in ("a", 0), ("b", 8192), ("c", 16384):
        limits = BASIC | {"VCPU": {"total": 16, "max_unit": 1 if host == "a" else 16}}
        providers.add(host, limits, ["OWNER_NOVA"])
        cell.add_node(host, memory_mb_used=used)
    return cloud


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def new_replica(cloud, tmp_path, port):
    replicas = []

    def create(config=None, port=port):
        own = {
            "ledger": {"connection": f"sqlite:///{tmp_path}/ledger.sqlite"},
            "prometheus": {"listen": f"{LOOPBACK}:{port}"},
        }
        replicas.append(Replica(cloud, f"controller{next(_numbers)}", own, config or {}))
        return replicas[-1]

    yield create
    for replica in replicas:
        print(replica.log)
        replica.close()


def test_both_halves_go_by_the_links_name_and_hear_each_signal(new_replica, port):
    replica = new_replica().start()
    halves = psutil.Process(replica.pid), replica.bridge
    assert [half.name() for half in halves] == ["nova-scheduler"] * 2
    assert all(half.cmdline()[-1].endswith("/nova-scheduler") for half in halves)
    wait_until(lambda: health(port) == "ok\n")

    replica.send_signal(signal.SIGUSR2)
    replica.wait_for_log("most recent call first")
    replica.send_signal(signal.SIGHUP)
    replica.wait_for_log("Reloaded the settings")
    replica.wait_for_log("The bridge keeps its options until a restart")

    assert replica.stop() == 0
    assert not is_alive(halves[1])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_it_fails_if_the_bridge_ends(new_replica, number):
    replica = new_replica().start()
    replica.bridge.send_signal(number)
    assert replica.wait_exit() == 1
    assert replica.log.splitlines()[-1].startswith("nova-scheduler: the bridge ")


def test_the_bridge_does_not_outlive_the_worker(new_replica):
    replica = new_replica().start()
    bridge = replica.bridge
    replica.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_alive(bridge))


def test_it_is_unhealthy_while_its_own_bridge_is_silent_whatever_others_do(new_replica, port):
    other_port = free_port()
    replica, other = new_replica().start(wait=False), new_replica(port=other_port).start()
    replica.wait_ready()

    replica.bridge.suspend()
    wait_until(lambda: health(port) == "503 The Nova bridge is silent.\n")
    wait_until(lambda: health(other_port) == "ok\n")
    replica.bridge.resume()
    wait_until(lambda: health(port) == "ok\n")
    assert other.is_running


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ({"ledger": {"connection": None}}, "[ledger] connection: must be set"),
        ({"ledger": {"connection": "sqlite:////dev/null/db"}}, "[ledger] connection: The ledger"),
        ({"api_database": {"connection": None}}, "[api_database] connection: must be set"),
        ({"filter_scheduler": {"weight_classes": "NoSuchWeigher"}}, "NoSuchWeigher"),
    ],
)
def test_a_bad_setting_of_either_half_stops_both_with_one_line(new_replica, config, fault):
    replica = new_replica(config).start(wait=False)
    assert replica.wait_exit() == 1
    (line,) = (each for each in replica.log.splitlines() if each.startswith("nova-scheduler: "))
    assert fault in line and "Traceback" not in replica.log
    assert not [
        x
        for x in psutil.process_iter(["cmdline"])
        if replica.command[0] in (x.info["cmdline"] or ())
    ]


def test_a_failed_start_is_in_the_log_file_too(new_replica, tmp_path):
    log_file = tmp_path / "nova-scheduler.log"
    config = {"DEFAULT": {"log_file": log_file}, "ledger": {"connection": "sqlite:////dev/null/db"}}
    assert new_replica(config).start(wait=False).wait_exit() == 1
    assert "Exiting: [ledger] connection: The ledger" in log_file.read_text()


def test_a_ledger_that_cannot_be_read_is_not_said_to_be_missing(new_replica):
    replica = new_replica({"ledger": {"connection": "mysql://nova:pa$sword@db/ledger"}})
    assert replica.start(wait=False).wait_exit() == 1
    assert "[ledger] connection: cannot be read" in replica.log
    assert "must be set" not in replica.log and "sword" not in replica.log


def test_files_are_found_and_ranked_as_by_nova(new_replica, tmp_path):
    replica = new_replica()
    (replica.home / ".nova/nova.conf.d").mkdir()
    later = write_config(replica.home / ".nova/nova.conf.d/01.conf", {"ledger": {"timeout": "x"}})
    named = write_config(tmp_path / "named.conf", {"ledger": {"timeout": "y"}})

    def complaint(*arguments):
        command, env = [*replica.command, *arguments], {"HOME": replica.home}
        return subprocess.run(command, env=env, capture_output=True, text=True).stderr

    assert f"'x' is not valid: write a number as in 1.5, with no unit (in {later})" in complaint()
    assert f"'y' is not valid: write a number as in 1.5, with no unit (in {named})" in complaint(
        "--config-file", named
    )
    assert f"(in {later})" in complaint("--config-file", named, "--config-dir", later.parent)


def test_a_call_outlasts_a_replica_that_is_restarted_while_it_waits_for_placement(
    cloud, new_replica, proxy, port
):
    replica = new_replica({"placement": endpoint(proxy.url)}).start()  # This declares the queue.
    replica.stop()
    proxy.intercept = lambda call, forward: (503, b"")

    with Client(cloud.transport_url) as client, ThreadPoolExecutor() as threads:
        boot = threads.submit(client.select, vcpus=1, memory_mb=64, instance_uuids=new_uuids(1))
        replica.start(wait=False).wait_for_log("will keep trying: Placement is unavailable")
        wait_until(lambda: (health(port) or "").startswith("503 Warming up"))
        time.sleep(2 * QUIET_SECONDS)  # By now a worker with no bridge of its own has the call.
        assert replica.stop() == 0 and not boot.done()
        assert replica.log.count("Placement failed on GET /resource_providers") == 1

        proxy.intercept = lambda call, forward: forward()
        replica.start()
        assert boot.result()[0].host == "a"


def test_after_a_cold_start_it_waits_for_every_host_and_not_for_their_detail(
    cloud, new_replica, proxy, port
):
    has_summaries, has_detail = threading.Event(), threading.Event()

    def hold_back(call, forward):
        if "allocation_candidates" in call:
            has_summaries.wait(DEADLINE)
        elif call.startswith("GET /resource_providers/") and not has_detail.is_set():
            return 503, b""
        return forward()

    proxy.intercept = hold_back
    config = {"placement": endpoint(proxy.url), "host_cache": {"warmup_time": 0}}
    replica = new_replica(config).start(wait=False)
    replica.wait_for_log("Listening on topic")
    time.sleep(2 * QUIET_SECONDS)
    assert health(port).startswith("503 Warming up") and not replica.is_ready()

    has_summaries.set()
    replica.wait_ready()
    with Client(cloud.transport_url) as client, ThreadPoolExecutor() as threads:
        too_large = threads.submit(client.select, vcpus=1, memory_mb=1 << 20)
        # The summary does not show the limit on `a`, but Placement enforces it.
        assert client.select(vcpus=2, memory_mb=64, instance_uuids=new_uuids(1))[0].host == "b"
        assert client.show_host("a")[0]["report"]["is_summary"] and not too_large.done()

        has_detail.set()
        assert isinstance(too_large.exception(), NoValidHost)
        assert "is_summary" not in client.show_host("a")[0]["report"]
