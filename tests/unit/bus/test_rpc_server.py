"""The RPC server, with oslo.messaging's own client, on the in-process broker."""

import json
import secrets
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime, timedelta

import kombu
import oslo_messaging
import pytest
from oslo_context.context import get_current

from scheduler_worker.bus.rpc import broker, failures
from scheduler_worker.bus.rpc.after_reply import after_reply
from scheduler_worker.bus.rpc.server import Server
from scheduler_worker.bus.rpc.transport import fanout, is_worth_logging, open_transport
from scheduler_worker.model import errors, limits
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.refusal import Refusal
from scheduler_worker.service.scheduler import RefusedDecision
from scheduler_worker.storage.ledger import LedgerConflict
from tests.support.builders import load_conf
from tests.support.waiting import DEADLINE, wait_until


class Endpoint:
    target = oslo_messaging.Target(version="4.5")

    def __init__(self):
        self.seen = []
        self.gate = threading.Event()

    def note(self, context, value):
        self.seen.append(value)
        return value

    def wait_at_gate(self, context):
        self.seen.append("at the gate")
        return self.gate.wait(DEADLINE)

    def note_later(self, context, value):
        after_reply(lambda: self.gate.wait(DEADLINE) and self.seen.append(value))

    def crash(self, context):
        raise TypeError("mysql://nova:hunter2@db")

    def log_context(self, context):
        return get_current().to_dict()

    def status(self, context):
        return "quick"

    def ping(self, context):
        pass

    def repeat(self, context, text, times):
        return text * times

    def _private(self, context):
        return "secret"


class Rig:
    def __init__(self):
        options = {"transport_url": "kombu+memory://", "executor_thread_pool_size": 1}
        self.transport = open_transport(load_conf({"DEFAULT": options}))
        self.topic = secrets.token_hex(4)
        self.endpoint = Endpoint()
        target = oslo_messaging.Target(topic=self.topic, version="4.5", server="name")
        self.client = oslo_messaging.get_rpc_client(
            self.transport, target(server=None), timeout=DEADLINE
        )
        self.is_open = threading.Event()
        self.server = Server(
            self.transport,
            target,
            [self.endpoint],
            lambda context: fanout(self.client, "ping", {}, context),
            self.is_open,
        )
        self.channel = kombu.Connection("memory://").channel()
        self.threads = ThreadPoolExecutor(8)

    def call_later(self, method, context=None, patience=None, **arguments):
        client = self.client.prepare(call_monitor_timeout=patience)
        return self.threads.submit(client.call, context or {}, method, **arguments)

    def block_the_pool(self, **options):
        call = self.call_later("wait_at_gate", **options)
        wait_until(lambda: "at the gate" in self.endpoint.seen)
        return call

    def publish(self, body):
        message = self.channel.prepare_message(body, content_type="application/json")
        self.channel.basic_publish(message, exchange="nova", routing_key=self.topic)

    def start(self):
        self.server.start()
        wait_until(lambda: self.server.is_consuming)

    def stop(self):
        self.server.stop()
        return self.server.wait(DEADLINE)


@pytest.fixture
def unstarted(monkeypatch, request):
    monkeypatch.setattr(limits, "MAX_WAITING_CALLS", getattr(request, "param", 10))
    rig = Rig()
    yield rig
    rig.endpoint.gate.set()
    rig.threads.shutdown()
    rig.stop()
    rig.transport.cleanup()


@pytest.fixture
def rig(unstarted):
    unstarted.is_open.set()
    unstarted.start()
    return unstarted


def failure_of(call):
    error = call.exception()
    return error.exc_type, error.value


def test_casts_run_in_order_even_while_every_thread_is_busy(rig):
    rig.block_the_pool()
    for number in range(200):
        rig.client.prepare(fanout=True).cast({}, "note", value=number)
    wait_until(lambda: len(rig.endpoint.seen) == 201)
    assert rig.endpoint.seen[1:] == list(range(200))


def test_a_caller_does_not_wait_for_work_that_was_put_off(rig):
    rig.client.call({}, "note_later", value="logged")
    assert rig.endpoint.seen == []
    rig.endpoint.gate.set()
    wait_until(lambda: rig.endpoint.seen == ["logged"])


@pytest.mark.parametrize("unstarted", [2], indirect=True)
def test_calls_past_the_limit_are_refused_at_once_and_the_others_answered(rig):
    rig.block_the_pool()
    calls = [rig.call_later("note", value="served") for _ in range(3)]

    (refused,), waiting = wait(calls, return_when="FIRST_COMPLETED")
    rig.endpoint.gate.set()

    assert failure_of(refused) == (
        "SchedulerUnavailable",
        "The scheduler has too many calls waiting.",
    )
    assert [call.result() for call in waiting] == ["served"] * 2


def test_status_is_answered_while_every_thread_is_busy(rig):
    blocked = rig.block_the_pool()
    assert rig.client.call({}, "status") == "quick"
    assert not blocked.done()


def test_only_quick_calls_are_served_until_the_server_is_opened(unstarted):
    unstarted.start()
    call = unstarted.call_later("note", value="served")
    assert unstarted.client.call({}, "status") == "quick"
    assert not wait([call], timeout=0.5).done
    unstarted.is_open.set()
    assert call.result() == "served"


def test_a_long_call_outlasts_its_callers_timeout_and_one_that_waited_as_long_is_shed(rig):
    """Launchpad 1795992. Both get heartbeats, or their callers would time out."""
    running = rig.block_the_pool(patience=3)
    waiting = rig.call_later("note", patience=3, value="too late")

    assert not wait([running, waiting], timeout=5).done
    rig.endpoint.gate.set()

    assert running.result() is True
    assert failure_of(waiting)[0] == "SchedulerUnavailable"
    assert "too late" not in rig.endpoint.seen


def test_only_a_call_found_waiting_is_judged_by_the_age_of_its_context(unstarted):
    def made(minutes_ago):
        moment = datetime.now(UTC) - timedelta(minutes=minutes_ago)
        return {"timestamp": moment.replace(tzinfo=None).isoformat()}

    rig = unstarted
    exchange = kombu.Exchange("nova", "topic", durable=False)
    kombu.Queue(rig.topic, exchange, rig.topic, durable=False)(rig.channel).declare()
    old = rig.call_later("note", made(10), value="old")
    fresh = rig.call_later("note", made(0), value="fresh")
    undated = rig.call_later("note", value="undated")
    wait_until(lambda: broker.queue_state(rig.transport.conf, rig.topic)[0] == 3)

    rig.is_open.set()
    rig.start()

    assert failure_of(old)[0] == "SchedulerUnavailable"
    assert (fresh.result(), undated.result()) == ("fresh", "undated")
    assert rig.call_later("note", made(10), value="live").result() == "live"


def test_stopping_answers_the_calls_that_were_accepted(rig):
    call = rig.block_the_pool()
    stopped = rig.threads.submit(rig.stop)
    wait_until(lambda: not rig.server.is_consuming)

    rig.endpoint.gate.set()

    assert call.result() is stopped.result() is True


@pytest.mark.parametrize(
    ("target", "method", "arguments", "name", "text"),
    [
        ({}, "missing", {}, "NoSuchMethod", "missing"),
        ({}, "_private", {}, "NoSuchMethod", "_private"),
        ({}, "target", {}, "InvalidRequest", "method"),
        ({}, "repeat", {"text": '"', "times": 5_000_000}, "InvalidRequest", "over the limit"),
        ({"version": "4.6"}, "note", {}, "UnsupportedVersion", "4.6"),
        ({"version": "3.0"}, "note", {}, "UnsupportedVersion", "3.0"),
        ({"namespace": "other"}, "note", {}, "UnsupportedVersion", "4.5"),
        ({}, "note", {}, "InvalidRequest", "missing a required argument: 'value'"),
        ({}, "note", {"value": 1, "colour": 2}, "InvalidRequest", "argument 'colour'"),
        ({}, "crash", {}, "TypeError", "The scheduler failed; its log says why."),
    ],
)
def test_a_bad_call_gets_a_clear_error_and_leaves_no_thread(
    rig, target, method, arguments, name, text
):
    rig.call_later("note", patience=60, value="start the threads").result()
    threads = set(threading.enumerate())

    with pytest.raises(oslo_messaging.RemoteError) as failure:
        rig.client.prepare(call_monitor_timeout=60, **target).call({}, method, **arguments)

    assert failure.value.exc_type == name
    assert text in failure.value.value
    assert "Traceback" not in str(failure.value)
    assert set(threading.enumerate()) <= threads


def test_garbage_is_dropped_with_few_warnings_that_quote_none_of_it(rig, caplog):
    envelope = {"oslo.version": "2.0"}
    bodies = ["hunter2", b"\xff", "[" * 100_000]
    bodies += map(
        json.dumps,
        [
            ["hunter2"],
            envelope | {"oslo.message": "hunter2"},
            envelope | {"oslo.message": 7},
            {"oslo.version": "9.0", "oslo.message": "{}"},
            {"method": "note", "version": "4.0", "args": ["hunter2"]},
            {"method": ["note"], "version": {}, "namespace": {}},
            {"method": "note", "_timeout": "hunter2", "_context_auth_token": "hunter2"},
        ],
    )
    caplog.clear()
    caplog.handler.addFilter(is_worth_logging)
    for body in bodies * 20:
        rig.publish(body)

    assert rig.client.call({}, "note", value="alive") == "alive"
    caplog.handler.removeFilter(is_worth_logging)
    assert 0 < len(caplog.records) <= len(bodies)
    assert "hunter2" not in caplog.text
    assert "Traceback" not in caplog.text


def test_a_repeated_message_runs_once_however_many_came_between(rig):
    for number in [*range(100), 0]:
        message = {"method": "note", "version": "4.0", "args": {"value": number}}
        rig.publish(json.dumps(message | {"_unique_id": f"id-{number}"}))
    rig.client.call({}, "note", value="end")
    assert rig.endpoint.seen == [*range(100), "end"]


def test_log_lines_get_the_request_id_and_nothing_else_of_the_context(rig):
    context = {"request_id": "req-1", "auth_token": "hunter2", "global_request_id": "a\nb"}
    logged = rig.client.call(context, "log_context")
    assert logged["request_id"] == "req-1"
    assert logged["auth_token"] is logged["global_request_id"] is None


@pytest.mark.parametrize(
    ("error", "module", "name"),
    [
        (
            RefusedDecision(Decision(refusal=Refusal(remark="Full."))),
            "nova.exception",
            "NoValidHost",
        ),
        (errors.UnsupportedPolicyException("x"), "nova.exception", "UnsupportedPolicyException"),
        (errors.SchedulerHostFilterNotFound("x"), "nova.exception", "SchedulerHostFilterNotFound"),
        (errors.AllocationUpdateFailed("x"), "nova.exception", "AllocationUpdateFailed"),
        (LedgerConflict("Busy.", "db at 192.0.2.1"), errors.__name__, "SchedulerUnavailable"),
    ],
)
def test_an_error_crosses_the_wire_as_its_public_class_in_one_line(error, module, name):
    error.__cause__ = KeyError("hunter2")
    kind, sent, _ = failure = failures.for_the_wire(error)
    assert (kind.__module__, kind.__name__, sent.args) == (module, name, (str(error),))
    assert traceback.format_exception(*failure) == [f"{module}.{name}: {error}\n"]
