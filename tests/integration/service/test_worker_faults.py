"""Embedded workers on a real broker: outages, floods, strangers and each type of queue."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import kombu
import pytest

from scheduler_worker.client import NoValidHost, SchedulerUnavailable
from scheduler_worker.engine.filters.compute import ComputeFilter
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.service import owner
from scheduler_worker.state.columns.changes import View
from scheduler_worker.storage.ledger import Ledger
from tests.support.builders import report
from tests.support.manage import manage
from tests.support.rabbitmq import QUEUE_TYPES
from tests.support.site import AS_JSON, SMALL, envelope, status
from tests.support.waiting import DEADLINE, wait_until


def test_queue_options_that_differ_from_the_clouds_stop_start_up(site):
    site.worker()
    with pytest.raises(ConfigError, match=r"\[oslo_messaging_rabbit\] must match.*inequivalent"):
        site.worker(oslo_messaging_rabbit=QUEUE_TYPES["quorum"])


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


def test_a_reply_outlives_the_connection_that_was_to_carry_it(site, rabbitmq):
    site.worker()
    client = site.client()
    client.status()

    rabbitmq.evaluate('rabbit_networking:close_all_connections("test").')

    assert client.status()["hosts"] == 0


def test_replies_resume_after_a_callers_queue_was_missing_for_a_while(site):
    site.worker()
    channel = site.channel()

    def call(id):
        fields = {"namespace": "worker", "_msg_id": id, "_reply_q": "reply_back"}
        body = envelope("status", "1.0", {}, **fields)
        kombu.Producer(channel).publish(body, "scheduler", exchange="nova", **AS_JSON)

    call("while it is missing")
    time.sleep(14)
    channel.queue_declare("reply_back", auto_delete=False)
    call("once it is back")

    wait_until(
        lambda: channel.queue_declare("reply_back", passive=True).message_count == 2, timeout=30
    )


@pytest.mark.on_each_rabbitmq
def test_no_report_is_missed_when_the_stream_is_deleted(site):
    site.options["oslo_messaging_rabbit"] |= QUEUE_TYPES["stream"]
    fleet, worker, publisher = site.hosts(), site.worker(), site.publisher()

    def publish(names):
        for name in names:
            fleet.append(report(f"host-{name}"))
            publisher.publish(fleet[-1])
        wait_until(lambda: status(worker)["hosts"] == len(fleet))

    # The library may go on from its place in the old stream, which the new one never reaches.
    publish(range(300))
    site.channel().queue_delete("scheduler-reports_fanout")
    # These find no stream, so the worker must notice and ask again.
    publish(range(300, 310))
    publish(range(310, 360))


def test_a_lone_worker_refuses_nothing_until_the_hosts_that_it_had_are_back(site):
    patient = {"host_cache": {"warmup_time": 3600}}
    fleet = site.hosts(report("small", memory_mb=512), slow := report("large"))
    first = site.worker(**patient)
    assert first.stop()
    fleet.remove(slow)

    worker, client = site.worker(wait=False, **patient), site.client()
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(client.select, **SMALL)
        assert client.status()["hosts_up"] == 1
        assert not worker.wait_until_ready(timeout=3)
        exit_status, shown, _ = manage("--config-file", *site.conf().config_file, "status")
        assert (exit_status, "Warming up" in shown) == (1, True)
        site.publisher().publish(slow)
        assert call.result()[0].host == "large"


def test_a_plug_in_that_is_stuck_is_named_and_leaves_the_watchdog_unfed(site, monkeypatch):
    monkeypatch.setattr(owner, "STUCK_SECONDS", 0.5)
    is_free = threading.Event()
    site.hosts(report("a"))
    worker = site.worker(host_cache={"warmup_time": 3600})
    monkeypatch.setattr(ComputeFilter, "applies", lambda self, request: is_free.wait(DEADLINE))

    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(site.client().select, **SMALL)
        wait_until(lambda: worker.problems() == ["Plug-in ComputeFilter is stuck."])
        assert not worker.is_alive
        is_free.set()
        assert call.result()[0].host == "a"
    assert worker.is_alive


def test_the_first_call_finds_its_columns_built(site):
    site.hosts(report("a"), report("b"))
    worker = site.worker(host_cache={"warmup_time": 3600})

    def columns():
        return worker.assembly.scheduler.owner.run(
            lambda cache, now: {
                key for key, kept in cache.fleet.memo.items() if isinstance(kept, View)
            }
        )

    built = columns()
    site.client().select(**SMALL)
    assert built == columns() != set()


def test_hosts_that_stay_away_are_waited_for_no_longer_than_the_warmup_time(site):
    fleet = site.hosts(report("small", memory_mb=512), report("large"))
    site.worker(host_cache={"warmup_time": 3600}).stop()
    fleet.pop()

    site.worker(host_cache={"warmup_time": 2})

    with pytest.raises(NoValidHost):
        site.client().select(**SMALL)


def test_with_the_ledger_down_calls_are_refused_and_casts_kept(site, postgresql, caplog):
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
    assert "Connection refused" in caplog.text
    client.set_aggregate("meanwhile", hosts=["a"])
    wait_until(lambda: status(worker)["aggregates"])
    assert wait_until(worker.problems) == ["The ledger is unavailable."]
    postgresql.start()

    wait_until(lambda: not worker.problems())
    assert status(worker)["claims"] == 0
    assert client.select(**SMALL)[0].host == "a"
    assert status(site.worker())["aggregates"] == 1


def test_a_node_that_goes_stale_is_asked_to_report(site):
    fleet = site.hosts(report("a"))
    worker = site.worker(host_cache={"stale_after": 0.5})
    wait_until(lambda: status(worker)["hosts"])

    fleet.append(report("b"))

    wait_until(lambda: status(worker)["hosts"] == 2)


def test_a_flood_of_reports_stays_in_the_broker_while_calls_are_answered(site, rabbitmq):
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
        producer.publish(body, exchange="scheduler_fanout", **AS_JSON)
    (queue,) = (
        name for name in rabbitmq.queues_with_readers(site.url) if "scheduler_fanout" in name
    )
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
        producer.publish(
            envelope("status", "1.0", {}, **call), "scheduler", exchange="nova", **AS_JSON
        )

    assert site.client().status()["hosts"] == 0
