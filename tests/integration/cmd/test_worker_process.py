"""scheduler-worker as a process: start-up, signals, secrets, and several on one ledger."""

import ast
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import kombu
import oslo_messaging
import psutil
import pytest

from scheduler_worker.bus.rpc.transport import open_transport
from scheduler_worker.client import Group, NoValidHost, PluginFailed, Publisher
from tests.support import wire
from tests.support.builders import load_conf, report
from tests.support.manage import manage
from tests.support.processes import Daemon
from tests.support.servers import LOOPBACK, free_port
from tests.support.waiting import DEADLINE, wait_until

SMALL = {"vcpus": 1, "memory_mb": 1024}
NOTIFICATIONS = "oslo_messaging_notifications"


@pytest.fixture
def publish(transport_url, client):
    """Publishes reports and waits until the workers, who take calls in turn, have them."""
    with Publisher(transport_url) as publisher:

        def published(*reports):
            publisher.publish(reports)
            wait_until(lambda: all(client.status()["hosts"] == len(reports) for _ in range(6)))

        yield published


@pytest.fixture
def worker_without_broker(tmp_path):
    url = f"rabbit://guest:hunter2@{LOOPBACK}:{free_port()}/"
    with contextlib.closing(Daemon("scheduler-worker", tmp_path, url)) as worker:
        yield worker


def in_parallel(count, call):
    """The first host of each call, or None where there was no valid one."""

    def host_or_none(number):
        with contextlib.suppress(NoValidHost):
            return call()[0].host

    with ThreadPoolExecutor(count) as threads:
        return Counter(threads.map(host_or_none, range(count)))


def test_60_parallel_calls_to_two_workers_place_exactly_the_40_that_fit(
    start_worker, client, publish, tmp_path
):
    ledger = {"ledger": {"connection": f"sqlite:///{tmp_path}/ledger.sqlite", "timeout": 60}}
    workers = [start_worker(ledger, wait=False) for _ in range(2)]
    for worker in workers:
        worker.wait_ready()
    hosts = [f"host-{number}" for number in range(10)]
    publish(*(report(host, memory_mb=4096) for host in hosts))

    assert in_parallel(60, lambda: client.select(**SMALL)) == {**dict.fromkeys(hosts, 4), None: 20}
    assert all("placed" in worker.log for worker in workers)

    client.release(claim["instance_uuid"] for claim in client.list_claims())
    apart = in_parallel(20, lambda: client.select(**SMALL, group=Group("g", "anti-affinity")))
    assert apart == {**dict.fromkeys(hosts, 1), None: 10}


def test_claims_group_places_and_aggregates_survive_kill_9(start_worker, client, publish):
    worker, fleet = start_worker(), [report("a", memory_mb=3072)]
    apart = SMALL | {"group": Group("g", "anti-affinity"), "availability_zone": "east"}
    publish(*fleet)
    client.set_aggregate("zone", hosts=["a"], metadata={"availability_zone": "east"})
    wait_until(client.list_aggregates)
    client.select(**apart)

    worker.kill()
    worker.start()
    publish(*fleet)

    assert client.capacity(**SMALL, availability_zone="east")["instances"] == 2
    with pytest.raises(NoValidHost, match="anti-affinity"):
        client.select(**apart)


def test_sighup_keeps_the_cache_a_bad_one_the_settings_and_sigterm_exits_0(
    start_worker, client, publish
):
    def best():
        return client.explain(**SMALL)["selected"]

    worker = start_worker()
    publish(report("small", memory_mb=2048), report("large"))
    assert best() == ["large"]

    worker.reload({"filter_scheduler": {"ram_weight_multiplier": -1}, "scheduler": {"topic": "x"}})
    worker.wait_for_log("Reloaded the settings")
    assert best() == ["small"]
    assert "[scheduler] topic changes only at a restart" in worker.log

    worker.reload({"filter_scheduler": {"ram_weight_multiplier": 1, "enabled_filters": "Nope"}})
    worker.wait_for_log("keeping the old settings")
    assert best() == ["small"]

    assert worker.stop() == 0
    wait_until(lambda: "STOPPING=1" in worker.notifications)
    states = [line for line in worker.notifications if line.startswith(("RE", "STOP"))]
    assert states == ["READY=1", *["RELOADING=1", "READY=1"] * 2, "STOPPING=1"]
    assert "WATCHDOG=1" in worker.notifications
    assert "Traceback" not in worker.log


def test_status_gets_past_a_frozen_worker(start_worker, client, tmp_path):
    ledger = {"ledger": {"connection": f"sqlite:///{tmp_path}/ledger.sqlite"}}
    awake, frozen = start_worker(ledger), start_worker(ledger)
    wait_until(lambda: all(len(client.status()["workers"]) == 2 for _ in range(2)))
    frozen.send_signal(signal.SIGSTOP)
    try:
        for _ in range(2):  # the broker deals the calls out in turn
            shown = manage("--config-file", awake.config_path, "--timeout", "2", "status")
            assert "queue_consumers" in shown.out, shown.err
    finally:
        frozen.send_signal(signal.SIGCONT)


def test_status_fails_if_another_program_takes_calls_too(start_worker, transport_url):
    worker = start_worker()
    # It has a low priority, so the broker gives all the calls to the worker.
    with kombu.Connection(transport_url.replace("rabbit:", "amqp:")) as connection:
        channel = connection.channel()
        channel.basic_consume("scheduler", arguments={"x-priority": -1}, callback=print)
        shown = manage("--config-file", worker.config_path, "status", "-f", "yaml")
    assert shown.status == 1 and "nova-scheduler still running" in " ".join(shown.out.split())
    assert manage("--config-file", worker.config_path, "status").status == 0


def test_the_threads_keep_to_one_cpu_until_that_is_turned_off(start_worker):
    def cpus_by_thread():
        threads = psutil.Process(worker.pid).threads()
        return {thread.id: os.sched_getaffinity(thread.id) for thread in threads}

    allowed = os.sched_getaffinity(0)
    worker = start_worker()
    wait_until(lambda: sum(len(cpus) == 1 for cpus in cpus_by_thread().values()) >= 3)
    assert cpus_by_thread()[worker.pid] == allowed  # or it could never find a less busy one

    worker.reload({"scheduler": {"keep_to_one_cpu": False}})
    worker.wait_for_log("Reloaded the settings")
    assert all(cpus == allowed for cpus in cpus_by_thread().values())


def test_the_worker_loads_numpy_without_avx_512():
    program = "import scheduler_worker.cmd.worker.main, numpy; print(numpy.show_config('dicts'))"
    plain = {name: value for name, value in os.environ.items() if not name.startswith("NPY_")}

    output = subprocess.check_output([sys.executable, "-c", program], env=plain, text=True)

    found = ast.literal_eval(output)["SIMD Extensions"].get("found", [])
    assert not [name for name in found if name.startswith(("X86_V4", "AVX512"))]


def test_no_token_or_cell_url_reaches_the_log_or_the_ledger(start_worker, transport_url, publish):
    worker = start_worker({"DEFAULT": {"debug": True}})
    arguments = wire.arguments("cold_migrate")
    spec = wire.fields(arguments["spec_obj"])
    cell = wire.fields(wire.fields(spec["requested_destination"])["cell"])
    cell |= {
        "database_connection": "mysql://n:hunter2@db",
        "transport_url": "rabbit://n:hunter2@mq",
    }
    context = wire.context("cold_migrate") | {"auth_token": "hunter2"}
    publish(report("a", cell_uuid=cell["uuid"], supported_instances=[["x86_64", "kvm", "hvm"]]))
    transport = open_transport(load_conf({"DEFAULT": {"transport_url": transport_url}}))
    target = oslo_messaging.Target(topic="scheduler", version="4.5")
    conductor = oslo_messaging.get_rpc_client(transport, target, timeout=DEADLINE)

    answers = [conductor.call(context, "select_destinations", **arguments)]
    for method, fault in [
        ("select_destinations", {"instance_uuids": arguments["spec_obj"]}),
        ("select_destinations", {"unknown": arguments["spec_obj"]}),
        ("no_such_method", {}),
    ]:
        conductor.cast(context, method, **arguments | fault)
        with pytest.raises(oslo_messaging.RemoteError) as failure:
            conductor.call(context, method, **arguments | fault)
        answers.append(str(failure.value))
    transport.cleanup()
    worker.stop()

    written = b"".join(path.read_bytes() for path in worker.directory.iterdir())
    assert context["request_id"] in worker.log
    assert (
        arguments["instance_uuids"][0].encode() in (worker.directory / "ledger.sqlite").read_bytes()
    )
    assert b"hunter2" not in written + json.dumps(answers).encode()


UNRULY_FILTER = """
import pathlib, sys, time
from scheduler_worker.plugin import Filter

class UnrulyFilter(Filter):
    def mask(self, search):
        if search.request.hint("exit"):
            sys.exit()
        if gate := search.request.hint("gate"):
            pathlib.Path(gate).touch()
            while pathlib.Path(gate).exists():
                time.sleep(0.01)
        return search.candidates
"""


def test_a_filter_that_hangs_holds_up_no_status_and_one_that_exits_fails_its_request(
    start_worker, client, publish, transport_url, tmp_path
):
    (tmp_path / "unruly.py").write_text(UNRULY_FILTER)
    address, gate = f"{LOOPBACK}:{free_port()}", tmp_path / "gate"
    config = {
        "DEFAULT": {"executor_thread_pool_size": 1},
        "filter_scheduler": {"enabled_filters": "unruly.UnrulyFilter"},
        "prometheus": {"listen": address},
    }
    start_worker(config, env={"PYTHONPATH": tmp_path})
    publish(report("a"))
    with pytest.raises(PluginFailed, match="UnrulyFilter raised SystemExit"):
        client.select(**SMALL, hints={"exit": "yes"})

    with ThreadPoolExecutor(1) as thread, Publisher(transport_url) as publisher:
        call = thread.submit(client.select, **SMALL, hints={"gate": str(gate)})
        wait_until(gate.exists)
        publisher.publish(report("b"))
        client.set_aggregate("meanwhile")
        assert client.status()["hosts"] == 1
        for path in "healthz", "metrics":
            assert (
                urllib.request.urlopen(f"http://{address}/{path}", timeout=DEADLINE).status == 200
            )
        gate.unlink()
        assert call.result()[0].host == "a"


def test_a_stop_is_quiet_and_a_killed_worker_is_not_shown_as_healthy(
    start_worker, client, tmp_path
):
    ledger = {"ledger": {"connection": f"sqlite:///{tmp_path}/ledger.sqlite"}}
    staying, stopped, killed = workers = [start_worker(ledger, wait=False) for _ in range(3)]
    for worker in workers:
        worker.wait_ready()

    def serving():
        return sum(each["is_warm"] and each["takes_calls"] for each in client.status()["workers"])

    wait_until(lambda: all(serving() == 3 for _ in workers))

    assert stopped.stop() == 0
    killed.kill()
    status, out, _ = manage("--config-file", staying.config_path, "status", "-f", "json")

    assert not re.search("WARNING|ERROR", stopped.log.partition("Stopping")[2])
    health = {each["name"].partition(":")[0]: each["health"] for each in json.loads(out)["workers"]}
    assert (status, health.pop(staying.directory.name)) == (1, "ok")
    assert list(health) == [killed.directory.name]
    assert "silent" in health[killed.directory.name]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        pytest.param(
            {
                "DEFAULT": {"transport_url": "rabbit//guest:hunter2@broker"},
                "filter_scheduler": {"enabled_filters": "Nope,Neither", "host_subset_size": "x"},
            },
            ["Nope", "Neither", "host_subset_size", "transport_url"],
            id="all at once",
        ),
        pytest.param(
            {NOTIFICATIONS: {"driver": "messagingv2", "transport_url": "rabbit://u:hunter2/@mq"}},
            [f"[{NOTIFICATIONS}] transport_url"],
            id="a bad URL for notifications",
        ),
        pytest.param(
            {NOTIFICATIONS: {"driver": "messagingv2", "transport_url": "owl://u:hunter2@mq"}},
            [f"[{NOTIFICATIONS}] transport_url", "owl"],
            id="an unknown bus for notifications",
        ),
        pytest.param(
            {NOTIFICATIONS: {"retry": "often"}, "scheduler": {"max_attempts": "many"}},
            [f"[{NOTIFICATIONS}] retry", "max_attempts"],
            id="a bad value for notifications",
        ),
        pytest.param(
            {"ledger": {"connection": "sqlite:////dev/null/ledger.sqlite"}},
            ["[ledger] connection", "/dev/null"],
            id="a ledger that cannot be made",
        ),
    ],
)
def test_bad_settings_stop_start_up_with_one_message(worker_without_broker, config, named):
    worker = worker_without_broker
    worker.configure(config)

    assert worker.start(wait=False).wait_exit() == 1

    message = worker.log.splitlines()[-1]
    assert message.startswith("scheduler-worker: ")
    assert [name for name in named if name not in message] == []
    assert "Traceback" not in worker.log
    assert "hunter2" not in worker.log


def test_with_no_broker_it_waits_unready_starves_the_watchdog_and_still_stops(
    worker_without_broker,
):
    worker = worker_without_broker.start(wait=False)
    worker.wait_for_log("Cannot listen on topic scheduler")
    worker.send_signal(signal.SIGHUP)
    worker.wait_for_log("Reloaded the settings")

    assert worker.stop() == 0

    assert wait_until(lambda: worker.notifications) == ["STOPPING=1"]
    assert "hunter2" not in worker.log


def test_a_thread_that_never_ends_does_not_keep_a_stopped_worker_alive(tmp_path, transport_url):
    with contextlib.closing(Daemon("scheduler-worker", tmp_path, transport_url)) as worker:
        program = """
import threading
from scheduler_worker.cmd.worker import main
threading.Thread(target=threading.Event().wait).start()
main._STOP_SECONDS = 1
raise SystemExit(main.main())
"""
        worker.command[:1] = [sys.executable, "-c", program]
        worker.start()

        assert worker.stop() == 0


@pytest.mark.parametrize("sticks_at", ["Stopping", "Reloaded the settings"])
def test_a_log_that_is_stuck_does_not_keep_a_stopped_worker_alive(
    tmp_path, transport_url, sticks_at
):
    with contextlib.closing(Daemon("scheduler-worker", tmp_path, transport_url)) as worker:
        program = f"""
import logging, sys, threading
from scheduler_worker.cmd.worker import main

class Stuck(logging.Handler):
    def emit(self, record):
        if record.msg == {sticks_at!r}:
            print("The log is stuck.", file=sys.stderr, flush=True)
            threading.Event().wait()

main.LOG.addHandler(Stuck())
main._STOP_SECONDS = 1
raise SystemExit(main.main())
"""
        worker.command[:1] = [sys.executable, "-c", program]
        worker.start()
        if sticks_at != "Stopping":
            worker.send_signal(signal.SIGHUP)
            worker.wait_for_log("The log is stuck.")

        assert worker.stop() == 0
        assert "The log is stuck." in worker.log
