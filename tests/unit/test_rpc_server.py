"""The RPC server, with oslo.messaging's own client, on the in-process broker."""

import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime, timedelta

import oslo_messaging
import pytest
from oslo_context.context import get_current
from oslo_messaging._drivers.common import serialize_remote_exception

from scheduler_worker.ledger import LedgerConflict
from scheduler_worker.model import errors, limits
from scheduler_worker.model.decision import Decision
from scheduler_worker.rpc import failures
from scheduler_worker.rpc.afterwards import after_reply
from scheduler_worker.rpc.server import Server
from scheduler_worker.rpc.transport import open_transport
from scheduler_worker.service.scheduler import Refusal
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

    def _private(self, context):
        return "secret"


class Rig:
    def __init__(self):
        options = {"transport_url": "kombu+memory://", "executor_thread_pool_size": 1}
        self.transport = open_transport(load_conf({"DEFAULT": options}))
        self.topic = secrets.token_hex(4)
        self.endpoint = Endpoint()
        self.server = Server(self.transport, self.topic, "name", [self.endpoint])
        target = oslo_messaging.Target(topic=self.topic, version="4.5")
        self.client = oslo_messaging.get_rpc_client(self.transport, target, timeout=DEADLINE)
        self.threads = ThreadPoolExecutor(8)

    def call_later(self, method, context=None, patience=None, **arguments):
        client = self.client.prepare(call_monitor_timeout=patience)
        return self.threads.submit(client.call, context or {}, method, **arguments)

    def block_the_pool(self, **options):
        call = self.call_later("wait_at_gate", **options)
        wait_until(lambda: "at the gate" in self.endpoint.seen)
        return call

    def on_channel(self, use):
        with self.transport._driver._get_connection() as connection:
            return use(connection.channel)

    def publish(self, body):
        self.on_channel(
            lambda channel: channel.basic_publish(
                channel.prepare_message(body), exchange="nova", routing_key=self.topic
            )
        )

    def waiting_in_broker(self):
        return self.on_channel(lambda channel: channel._size(self.topic))


@pytest.fixture
def warming_up(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_CALLS", 2)
    rig = Rig()
    rig.server.start()
    wait_until(lambda: rig.server.listener.is_consuming)
    yield rig
    rig.endpoint.gate.set()
    rig.threads.shutdown()
    rig.server.stop(DEADLINE)
    rig.transport.cleanup()


@pytest.fixture
def rig(warming_up):
    warming_up.server.listener.admit(1)
    wait_until(lambda: warming_up.server.listener.takes_calls)
    return warming_up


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


def test_a_long_call_outlasts_its_callers_timeout_and_one_that_waited_as_long_is_shed(rig):
    """Launchpad 1795992. Both get heartbeats, or their callers would time out."""
    running = rig.block_the_pool(patience=3)
    waiting = rig.call_later("note", patience=3, value="too late")

    assert not wait([running, waiting], timeout=5).done
    rig.endpoint.gate.set()

    assert running.result() is True
    assert failure_of(waiting)[0] == "SchedulerUnavailable"
    assert "too late" not in rig.endpoint.seen


def test_only_a_call_found_waiting_is_judged_by_the_age_of_its_context(warming_up):
    def made(minutes_ago):
        moment = datetime.now(UTC) - timedelta(minutes=minutes_ago)
        return {"timestamp": moment.replace(tzinfo=None).isoformat()}

    rig = warming_up
    old = rig.call_later("note", made(10), value="old")
    fresh = rig.call_later("note", made(0), value="fresh")
    undated = rig.call_later("note", value="undated")
    rig.client.prepare(fanout=True).cast({}, "note", value="fanout")
    wait_until(lambda: rig.waiting_in_broker() == 3 and rig.endpoint.seen == ["fanout"])

    rig.server.listener.admit(1)

    assert failure_of(old)[0] == "SchedulerUnavailable"
    assert (fresh.result(), undated.result()) == ("fresh", "undated")
    assert rig.call_later("note", made(10), value="live").result() == "live"


def test_stopping_answers_the_calls_that_were_accepted(rig):
    call = rig.block_the_pool()
    stopped = rig.threads.submit(rig.server.stop, DEADLINE)
    wait_until(lambda: not rig.server.listener.is_consuming)

    rig.endpoint.gate.set()

    assert call.result() is stopped.result() is True


@pytest.mark.parametrize(
    ("target", "method", "arguments", "name", "text"),
    [
        ({}, "missing", {}, "NoSuchMethod", "missing"),
        ({}, "_private", {}, "NoSuchMethod", "_private"),
        ({}, "target", {}, "NoSuchMethod", "target"),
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
    rig.client.call({}, "note", value="start the threads")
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
    for body in bodies * 20:
        rig.publish(body)

    assert rig.client.call({}, "note", value="alive") == "alive"
    warnings = [record for record in caplog.records if record.name.startswith("scheduler_worker")]
    assert 0 < len(warnings) <= len(bodies)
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
        (Refusal(Decision(refusal="Full.")), "nova.exception", "NoValidHost"),
        (errors.UnsupportedPolicyException("x"), "nova.exception", "UnsupportedPolicyException"),
        (errors.SchedulerHostFilterNotFound("x"), "nova.exception", "SchedulerHostFilterNotFound"),
        (errors.AllocationUpdateFailed("x"), "nova.exception", "AllocationUpdateFailed"),
        (LedgerConflict("Busy.", "db at 192.0.2.1"), errors.__name__, "SchedulerUnavailable"),
    ],
)
def test_an_error_crosses_the_wire_as_its_public_class_in_one_line(error, module, name):
    error.__cause__ = KeyError("hunter2")
    sent = json.loads(serialize_remote_exception(failures.for_the_wire(error)))
    assert (sent["module"], sent["class"], sent["args"]) == (module, name, [str(error)])
    assert sent["tb"] == [f"{module}.{name}: {error}\n"]
