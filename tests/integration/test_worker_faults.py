"""Embedded workers on a real broker: outages, floods, strangers and each type of queue."""

import contextlib
import itertools
import json
import socket
import threading

import kombu
import oslo_messaging
import pytest

from scheduler_worker import conf
from scheduler_worker.client import Client, Publisher, SchedulerUnavailable
from scheduler_worker.ledger import Ledger
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.rpc.transport import open_transport
from scheduler_worker.service.daemon import Worker
from tests.support.builders import report
from tests.support.processes import write_config
from tests.support.waiting import wait_until

SMALL = {"vcpus": 1, "memory_mb": 1024}
QUORUM = {"rabbit_quorum_queue": True, "rabbit_transient_quorum_queue": True}
QUEUE_TYPES = {
    "classic": {},
    "quorum": QUORUM,
    "stream": QUORUM | {"rabbit_stream_fanout": True, "rabbit_qos_prefetch_count": 10},
    "compressed": {"kombu_compression": "gzip"},
}


class Site:
    """Workers, callers and hosts that share a broker and, unless told otherwise, a ledger."""

    def __init__(self, transport_url, state_path, stack):
        self.url = transport_url
        self._stack = stack
        self._config_path = state_path / "site.conf"
        self.options = {
            "DEFAULT": {"transport_url": transport_url, "state_path": state_path},
            "host_cache": {"warmup_time": 0},
            "oslo_messaging_rabbit": {"rabbit_interval_max": 1},
        }

    def conf(self, **sections):
        path = write_config(self._config_path, self.options, sections)
        return conf.load(["--config-file", str(path)])

    def worker(self, wait=True, **sections):
        worker = Worker(self.conf(**sections))
        self._stack.callback(worker.stop)
        return worker.start(wait=wait)

    def client(self):
        return self._stack.enter_context(Client(self.conf()))

    def hosts(self, *reports):
        """They report only when asked, and the list that is returned may be changed."""
        publisher, fleet = self._stack.enter_context(Publisher(self.conf())), list(reports)
        publisher.on_resync(lambda: publisher.publish(fleet))
        return fleet

    def channel(self):
        connection = kombu.Connection(self.url.replace("rabbit", "amqp", 1))
        return self._stack.enter_context(connection).channel()


@pytest.fixture
def site(transport_url, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Site(transport_url, tmp_path, stack)


def status(worker):
    return worker.describe().status


def envelope(method, version, arguments, **more):
    message = {"method": method, "version": version, "args": arguments, **more}
    return json.dumps({"oslo.version": "2.0", "oslo.message": json.dumps(message)})


@pytest.mark.parametrize("queues", QUEUE_TYPES)
def test_a_worker_warms_up_and_serves_on_each_type_of_queue(site, queues):
    site.options["oslo_messaging_rabbit"] |= QUEUE_TYPES[queues]
    site.hosts(report("a"))

    worker = site.worker(host_cache={"warmup_time": 3600})

    assert site.client().select(**SMALL)[0].host == "a"
    # Far more casts than the prefetch count, so they all come only if acknowledged.
    with Publisher(site.conf()) as publisher:
        for number in range(100):
            publisher.publish(report(f"host-{number}"))
    wait_until(lambda: status(worker)["hosts"] == 101)
    assert worker.problems() == []


def test_queue_options_that_differ_from_the_clouds_stop_start_up(site):
    site.worker()
    with pytest.raises(ConfigError, match=r"\[oslo_messaging_rabbit\] must match.*inequivalent"):
        site.worker(oslo_messaging_rabbit=QUORUM)


def test_after_a_broker_outage_workers_reconnect_and_ask_for_what_they_missed(site, rabbitmq):
    """rcbops/chef-cookbooks 681 and bloomberg/chef-bcpc 928."""
    # A virtual host that was only just made might not survive the kill.
    site.options["DEFAULT"]["transport_url"] = rabbitmq.url
    fleet = site.hosts(report("a", memory_mb=1024))
    patient = {"host_cache": {"warmup_time": 3600, "stale_after": 3600}}
    old, client = site.worker(**patient), site.client()
    client.select(**SMALL)

    rabbitmq.kill()
    wait_until(lambda: not old.is_consuming)
    assert "The broker is not delivering" in wait_until(old.problems)[0]
    fleet.append(report("b"))
    new = site.worker(wait=False, **patient)
    assert not new.wait_until_ready(timeout=0.1)
    rabbitmq.start()

    for worker in old, new:
        wait_until(lambda worker=worker: worker.takes_calls and status(worker)["hosts"] == 2)
        assert (worker.problems(), status(worker)["claims"]) == ([], 1)
    chosen = wait_until(lambda: client.select(**SMALL), ignore=SchedulerUnavailable)
    assert chosen[0].host == "b"


@pytest.fixture
def replier(site):
    """A connection of the kind that carries replies."""
    transport = open_transport(site.conf(oslo_messaging_rabbit={"kombu_reconnect_delay": 0}))
    with transport._driver._get_connection() as connection:
        yield connection
    transport.cleanup()


@pytest.mark.parametrize("cut_by", ["broker", "network"])
def test_a_reply_outlives_the_connection_that_was_to_carry_it(site, rabbitmq, replier, cut_by):
    site.channel().queue_declare("caller", auto_delete=False)
    replier.direct_send("caller", {"sent": "before"})

    if cut_by == "broker":
        rabbitmq.evaluate('rabbit_networking:close_all_connections("test").')
    else:
        replier.channel.connection.sock.shutdown(socket.SHUT_RDWR)
    replier.direct_send("caller", {"sent": "after"})

    queue = kombu.Queue("caller")(site.channel())
    assert [queue.get().payload["sent"] for _ in range(2)] == ["before", "after"]


def test_a_reply_to_a_missing_queue_fails_so_that_it_is_tried_again(replier):
    with pytest.raises(oslo_messaging.MessageUndeliverable):
        replier.direct_send("reconnecting", {"sent": "too soon"})


def test_with_the_ledger_down_calls_are_refused_and_casts_kept(site, postgresql):
    url = postgresql.create_database()
    site.options["ledger"] = {"connection": url}
    site.hosts(report("a"))
    worker, client = site.worker(), site.client()
    assert "db sync" in worker.problems()[0]
    with contextlib.closing(Ledger(url)) as ledger:
        ledger.migrate()
    wait_until(lambda: not worker.problems() and status(worker)["hosts"])

    postgresql.kill()
    with pytest.raises(SchedulerUnavailable, match=r"^The ledger is unavailable\.$"):
        client.select(**SMALL)
    client.set_aggregate("meanwhile", hosts=["a"])
    wait_until(lambda: status(worker)["aggregates"])
    assert wait_until(worker.problems) == ["The ledger is unavailable."]
    postgresql.start()

    wait_until(lambda: not worker.problems())
    assert status(worker)["claims"] == 0
    assert client.select(**SMALL)[0].host == "a"
    assert status(site.worker())["aggregates"] == 1


def test_workers_on_different_ledgers_notice_until_the_stranger_leaves(site, tmp_path, caplog):
    first, second = site.worker(), site.worker()
    wait_until(lambda: first.peers() and second.peers())
    assert first.problems() == second.problems() == []

    stranger = site.worker(DEFAULT={"state_path": tmp_path / "elsewhere"})

    wait_until(lambda: len(stranger.problems()) == 2)
    (problem,) = wait_until(first.problems)
    assert problem.startswith(f"Worker {stranger.name!r} uses another ledger")
    wait_until(lambda: problem in caplog.messages)
    stranger.stop()
    wait_until(lambda: not first.problems())


def test_a_node_that_goes_stale_is_asked_to_report(site):
    fleet = site.hosts(report("a"))
    worker = site.worker(host_cache={"stale_after": 0.5})
    wait_until(lambda: status(worker)["hosts"])

    fleet.append(report("b"))

    wait_until(lambda: status(worker)["hosts"] == 2)


def test_a_flood_of_reports_stays_in_the_broker_while_calls_are_answered(site):
    worker, client, channel = site.worker(), site.client(), site.channel()
    producer, flood = kombu.Producer(channel), 3000
    applied, endpoint = itertools.count(), worker.assembly.report_endpoints[0]
    apply, slowly = endpoint.update_service_capabilities, threading.Event()

    def apply_slowly(*arguments, **keywords):
        slowly.wait(0.05)
        next(applied)
        apply(*arguments, **keywords)

    endpoint.update_service_capabilities = apply_slowly
    for number in range(flood):
        arguments = {"service_name": "compute", "host": "", "capabilities": report(f"h{number}")}
        body = envelope("update_service_capabilities", "2.4", arguments)
        producer.publish(body, exchange="scheduler_fanout")
    queues = worker._listeners[0]._link._consumers
    queue = next(each.queue_name for each in queues if each.exchange_name == "scheduler_fanout")
    wait_until(lambda: channel.queue_declare(queue, passive=True).message_count > flood / 2)

    assert client.select(**SMALL)

    assert next(applied) < flood / 2
    slowly.set()
    wait_until(lambda: status(worker)["hosts"] == flood)


def test_callers_that_have_gone_do_not_hold_up_the_others(site):
    options = {"kombu_missing_consumer_retry_timeout": 1}
    site.worker(DEFAULT={"executor_thread_pool_size": 2}, oslo_messaging_rabbit=options)
    producer = kombu.Producer(site.channel())
    for number in range(200):
        call = {"namespace": "worker", "_msg_id": str(number), "_reply_q": "reply_gone"}
        producer.publish(envelope("status", "1.0", {}, **call), "scheduler", exchange="nova")

    assert site.client().status()["hosts"] == 0
