"""What the client puts on a real broker, and how it behaves when nobody answers."""

import datetime
import json
import queue

import oslo_messaging
import pytest
from oslo_config import cfg

from scheduler_worker.client import (
    Client,
    ConfigError,
    InvalidRequest,
    Publisher,
    SchedulerUnavailable,
)
from scheduler_worker.client.bus import Bus
from scheduler_worker.client.publisher import BATCH_BYTES
from tests.support.processes import write_config
from tests.support.servers import free_port
from tests.support.waiting import DEADLINE, wait_until


class ReportEndpoint:
    target = oslo_messaging.Target(version="2.4")

    def __init__(self):
        self.batches = queue.Queue()

    def update_service_capabilities(self, context, service_name, host, capabilities):
        self.batches.put(capabilities)


class StatusEndpoint:
    target = oslo_messaging.Target(namespace="worker", version="1.0")

    def status(self, context):
        return {"request_id": context["request_id"]}


def nowhere():
    return f"rabbit://user:hunter2@127.0.0.1:{free_port()}/"


def load(path, sections):
    conf = cfg.ConfigOpts()
    conf(["--config-file", str(write_config(path, sections))], default_config_dirs=[])
    return conf


def test_a_fleet_is_sent_whole_in_order_stamped_and_in_bounded_batches(transport_url):
    listener, endpoint = Bus(transport_url), ReportEndpoint()
    listener.listen("scheduler-reports", "test", [endpoint])
    measured = datetime.datetime(2026, 1, 2, 3, 4, 5, 6, datetime.UTC)
    fleet = [{"host": f"cn-{n}", "note": "x" * 1000} for n in range(1000)]
    fleet[0]["timestamp"] = measured

    with Publisher(transport_url) as publisher, pytest.raises(InvalidRequest, match="with a host"):
        publisher.publish(iter([*fleet[:500], {"memory_mb": 1}, *fleet[500:]]))
    batches = []
    while sum(map(len, batches)) < len(fleet):
        batches.append(endpoint.batches.get(timeout=DEADLINE))
    listener.close()

    received = [report for batch in batches for report in batch]
    assert [report["host"] for report in received] == [report["host"] for report in fleet]
    assert len(batches) == 5
    assert all(len(json.dumps(batch)) < 1.1 * BATCH_BYTES for batch in batches)
    stamps = [datetime.datetime.fromisoformat(report["timestamp"]) for report in received]
    assert stamps[0] == measured
    assert stamps[1] > measured
    assert "timestamp" not in fleet[1]


def test_the_callers_own_config_gives_exchange_and_topic(transport_url, tmp_path):
    sections = {
        "DEFAULT": {"transport_url": transport_url, "control_exchange": "cloud"},
        "scheduler": {"topic": "placer"},
    }
    conf = load(tmp_path / "conductor.conf", sections)
    listener = Bus(conf)
    listener.listen("placer", "test", [StatusEndpoint()])
    with Client(conf) as client:
        assert client.status()["request_id"].startswith("req-")
    on_novas_exchange = Client(transport_url, topic="placer", timeout=0.2)
    with on_novas_exchange, pytest.raises(SchedulerUnavailable, match="No worker answered"):
        on_novas_exchange.status()
    listener.close()


def test_a_queues_readers_are_counted(transport_url):
    bus = Bus(transport_url)
    assert bus.queue_state("scheduler") == (0, 0)
    bus.listen("scheduler", "test", [StatusEndpoint()])
    wait_until(lambda: bus.queue_state("scheduler") == (0, 1), "the listener")
    bus.close()


@pytest.mark.parametrize(
    ("kind", "action"),
    [
        (Client, lambda client: client.status()),
        (Publisher, lambda publisher: publisher.publish({"host": "cn-1"})),
        (Publisher, lambda publisher: publisher.on_resync(print)),
    ],
    ids=["call", "publish", "listen"],
)
def test_with_no_broker_nothing_blocks(kind, action, tmp_path):
    impatient = {"rabbit_retry_backoff": 0, "rabbit_interval_max": 1}
    sections = {"DEFAULT": {"transport_url": nowhere()}, "oslo_messaging_rabbit": impatient}
    with (
        kind(load(tmp_path / "caller.conf", sections)) as user,
        pytest.raises(SchedulerUnavailable, match="message broker") as caught,
    ):
        action(user)
    assert "hunter2" not in str(caught.value)


def test_a_wrong_password_is_named(rabbitmq):
    with (
        Client(rabbitmq.url.replace(":guest@", ":hunter2@")) as client,
        pytest.raises(SchedulerUnavailable, match="ACCESS_REFUSED"),
    ):
        client.status()


@pytest.mark.parametrize("url", ["", "user:hunter2@127.0.0.1", "amqps://user:hunter2@127.0.0.1:1/"])
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ConfigError, match="must look like") as caught:
        Client(url)
    assert "hunter2" not in str(caught.value)


def test_publishing_after_the_last_worker_has_gone_logs_no_error(site, caplog):
    publisher = site.publisher()
    publisher.publish({"host": "a"})
    # The broker does this when the last worker stops listening.
    site.channel().exchange_delete("scheduler-reports_fanout")
    for _ in range(3):
        publisher.publish({"host": "a"})
    assert [each.getMessage() for each in caplog.records if each.levelname == "ERROR"] == []
