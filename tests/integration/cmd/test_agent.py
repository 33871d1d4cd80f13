"""scheduler-agent as a process, reporting this machine to a worker."""

import os

import pytest

from scheduler_worker.client import Client, InvalidRequest, NoValidHost, SchedulerUnavailable
from tests.support.machines import domain, libvirt_node, needs_libvirt
from tests.support.waiting import wait_until


@pytest.fixture
def client(transport_url):
    with Client(transport_url, timeout=10) as client:
        yield client


@pytest.fixture
def start_agent(start_daemon):
    def start(config=None, *, wait=True, **options):
        sections = {
            "DEFAULT": {"host": "here", "reserved_host_memory_mb": 0},
            "agent": {"use_libvirt": False, "poll_interval": 0.2, **options},
        }
        return start_daemon("scheduler-agent", sections | (config or {}), wait=wait)

    return start


def wait_for_report(client, condition=bool):
    def current():
        report = client.show_host("here")[0]["report"]
        return condition(report) and report

    return wait_until(current, "the report", ignore=(InvalidRequest, SchedulerUnavailable))


def test_it_answers_a_new_worker_reloads_and_stops(start_agent, start_worker, client):
    agent = start_agent(poll_interval=3600, report_interval=3600, labels="rack:r7")
    start_worker()
    report = wait_for_report(client)
    assert (report["vcpus"], report["labels"]) == (os.cpu_count(), {"rack": "r7"})
    assert client.select(vcpus=1, memory_mb=1)[0].host == "here"

    agent.reload({"agent": {"traits": "nonsense", "labels": "rack:r8"}})
    agent.wait_for_log("keeping the old settings: [agent] traits: NONSENSE")
    agent.reload({"agent": {"traits": "", "disabled_reason": "new fans"}})
    wait_for_report(client, lambda report: report.get("disabled_reason") == "new fans")
    with pytest.raises(NoValidHost):
        client.select(vcpus=1, memory_mb=1)

    assert agent.stop() == 0
    assert "WATCHDOG=1" in agent.notifications


@needs_libvirt
def test_a_new_domain_confirms_its_claim(start_agent, start_worker, client, tmp_path):
    node = tmp_path / "node.xml"
    start_worker()
    start_agent({"libvirt": {"connection_uri": libvirt_node(node)}}, use_libvirt=True)
    wait_for_report(client)
    room = client.capacity(vcpus=1, memory_mb=64)["instances"]

    (selection,) = client.select(vcpus=1, memory_mb=64)
    libvirt_node(node, domain(selection.instance_uuid, vcpus=1, memory_mb=64))
    wait_until(lambda: client.status()["claims"] == 0, "the confirmation")
    assert client.capacity(vcpus=1, memory_mb=64)["instances"] == room - 1


def test_it_outlives_a_broker_and_starts_without_one(start_agent, start_worker, client, rabbitmq):
    early = start_agent()
    rabbitmq.kill()
    early.reload({"agent": {"labels": "rack:r8"}})
    late = start_agent({"DEFAULT": {"host": "late"}})
    for agent in early, late:
        agent.wait_for_log("Cannot publish")

    rabbitmq.start()
    for agent in early, late:
        agent.wait_for_log("Able to publish again")
    start_worker()
    wait_for_report(client, lambda report: report.get("labels") == {"rack": "r8"})
    wait_until(lambda: client.status()["hosts_up"] == 2, "both agents")


def test_bad_options_stop_it_with_one_line(start_agent):
    agent = start_agent({"compute": {"cpu_shared_set": "9999"}}, wait=False, poll_interval="soon")
    assert agent.wait_exit() == 1
    (line,) = agent.log.splitlines()
    assert "poll_interval" in line
    assert "cpu_shared_set: CPU 9999 is not online" in line


@pytest.mark.parametrize("command", ["scheduler-agent", "scheduler-nova-bridge"])
def test_every_daemon_warns_of_what_it_misreads(start_daemon, command):
    options = {"use_libvirt": False, "Disabled_Reason": "new fan", "labels": "rack:r7  # top shelf"}
    daemon = start_daemon(command, {"agent": options}, wait=False)
    daemon.wait_for_log("[agent] Disabled_Reason: is ignored: did you mean disabled_reason?")
    daemon.wait_for_log("[agent] labels: takes the comment after it")
