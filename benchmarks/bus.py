"""A real worker and a no-op server on one broker, with callers and reporting hosts."""

import contextlib
import json
import logging
import multiprocessing
import subprocess
import tempfile
import threading
import time
import uuid
from datetime import datetime
from pathlib import Path

import kombu
import oslo_messaging
import psutil
from oslo_config import cfg

from benchmarks import workload
from benchmarks.measure import timed
from scheduler_worker.bus.wire.changes import ChangeWriter, Outgoing
from scheduler_worker.client import Publisher
from tests.support import wire
from tests.support.processes import Daemon, script, write_config
from tests.support.waiting import wait_until

NO_OP_TOPIC = "no-op"
REPORT_TOPIC = "scheduler-reports"
PUBLISHER = {"exchange": "nova", "topic": "scheduler-agent", "server": "benchmark"}
LISTENING = f"Listening on topic {REPORT_TOPIC}"

# Children start clean, with none of the benchmark's connections or fleets.
processes = multiprocessing.get_context("spawn")


def open_transport(url):
    logging.getLogger("oslo.messaging").setLevel(logging.ERROR)  # its advice on queue types
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[], default_config_dirs=[])
    return oslo_messaging.get_rpc_transport(conf, url)


class Caller:
    def __init__(self, url):
        self._transport = open_transport(url)
        target = oslo_messaging.Target(exchange="nova", topic="scheduler", version="4.5")
        self._worker = oslo_messaging.get_rpc_client(self._transport, target, timeout=120)
        self._no_op = self._worker.prepare(topic=NO_OP_TOPIC)
        self._operations = self._worker.prepare(namespace="worker", version="1.0")
        self._context = wire.context("boot")

    def select(self, arguments):
        return self._worker.call(self._context, "select_destinations", **arguments)

    def select_at_first(self, arguments):
        client = self._worker.prepare(server="first")
        return client.call(self._context, "select_destinations", **arguments)

    def no_op(self, arguments):
        return self._no_op.call(self._context, "select_destinations", **arguments)

    def size_no_op_reply(self, reply):
        self._no_op.call({}, "set_reply", reply=reply)

    def operate(self, method, **arguments):
        return self._operations.call({}, method, **arguments)

    def set_aggregates(self, aggregates):
        self._operations.prepare(fanout=True).cast({}, "sync_aggregates", aggregates=aggregates)
        wait_until(lambda: self.operate("status")["aggregates"] == len(aggregates))

    def time_select(self, arguments):
        return timed(self.select, arguments)

    def time_no_op(self, arguments):
        return timed(self.no_op, arguments)

    def close(self):
        self._transport.cleanup()


class _NoOp:
    target = oslo_messaging.Target(version="4.5")
    reply = None

    def set_reply(self, context, reply):
        self.reply = reply

    def select_destinations(self, context, **arguments):
        return self.reply


def _serve_no_op(url, ready):
    target = oslo_messaging.Target(exchange="nova", topic=NO_OP_TOPIC, server="no-op")
    oslo_messaging.get_rpc_server(open_transport(url), target, [_NoOp()]).start()
    ready.set()
    threading.Event().wait()


@contextlib.contextmanager
def child(target, *args):
    """Run `target(*args, ready)` in a process for the length of the block, once it is ready."""
    ready = processes.Event()
    process = processes.Process(target=target, args=(*args, ready), daemon=True)
    process.start()
    try:
        if not ready.wait(300):
            raise RuntimeError(f"{target.__name__} did not start")
        yield process
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def no_op_server(url):
    """A stock oslo.messaging server that does nothing, and a caller."""
    with child(_serve_no_op, url), contextlib.closing(Caller(url)) as caller:
        yield caller


def _casts(indexes, minute, per_cast, report, changes):
    """As a `Publisher` sends them. With no `changes`, as that of an earlier release does."""
    for start in range(0, len(indexes), per_cast):
        reports = [report(index, minute) for index in indexes[start : start + per_cast]]
        if changes:
            message = {"method": "update_reports", "namespace": "worker", "version": "1.7"}
            arguments = {
                "publisher": PUBLISHER,
                "reports": [changes.write(Outgoing.of(x)) for x in reports],
            }
        else:
            message = {"method": "update_service_capabilities", "version": "2.4"}
            arguments = {"service_name": "compute", "host": "any", "capabilities": reports}
        message |= {"args": arguments, "_unique_id": uuid.uuid4().hex}
        yield json.dumps({"oslo.version": "2.0", "oslo.message": json.dumps(message)}).encode()


def _publish(url, casts, interval=0.0):
    """With kombu, which costs the shared cores far less than oslo.messaging would."""
    with kombu.Connection(url.replace("rabbit://", "amqp://")) as connection:
        producer = connection.Producer(auto_declare=False)
        start = time.monotonic()
        for sent, body in enumerate(casts):
            time.sleep(max(start + sent * interval - time.monotonic(), 0))
            producer.publish(
                body,
                exchange=f"{REPORT_TOPIC}_fanout",
                content_type="application/json",
                content_encoding="utf-8",
            )


def _report(url, hosts, per_cast, seconds, first_minute, report, changes, ready):
    """Every host once a minute. All casts are made beforehand, to keep that out of the way."""
    casts = [
        cast
        for start in range(0, seconds, 60)
        for cast in _casts(
            range(hosts * min(seconds - start, 60) // 60),
            first_minute + start // 60,
            per_cast,
            report,
            changes,
        )
    ]
    ready.set()
    _publish(url, casts, 60 * per_cast / hosts)


class Rig:
    """A worker on its durable SQLite ledger, with a full cache."""

    def __init__(self, url, worker, caller, hosts, report, config, changes):
        self._report, self.config = report, config
        self.url, self.caller, self.hosts = url, caller, hosts
        self.worker = worker
        self.process = psutil.Process(worker.pid)
        self._minute = 0
        self._changes = changes
        # A reporter has its own copy of `_changes`, and is stopped wherever it has got to.
        self._is_in_step = True

    @contextlib.contextmanager
    def reports_arriving(self, seconds, per_cast=100):
        """By default in batches, as a bridge sends them. An agent sends one to a cast."""
        if not self._is_in_step:
            self._report_all(self._minute + 1)
        first_minute, self._minute = self._minute + 1, self._minute + 1 + seconds // 60
        self._is_in_step = not self._changes
        arguments = self.hosts, per_cast, seconds, first_minute, self._report, self._changes
        with child(_report, self.url, *arguments) as reporter:
            yield reporter
            if not reporter.is_alive():
                raise RuntimeError("the reports ran out before the measuring did")

    def change_every_host(self):
        self._report_all(self._minute + workload.MINUTES_PER_CHANGE)

    def _report_all(self, minute):
        if not self._is_in_step:
            self._changes.forget_all()
        self._minute, self._is_in_step = minute, True
        _publish(self.url, _casts(range(self.hosts), minute, 100, self._report, self._changes))
        last = self._report(self.hosts - 1, minute)

        def is_applied():
            (node,) = self.caller.operate("show_host", host=last["host"])
            return datetime.fromisoformat(node["report"]["timestamp"]) == datetime.fromisoformat(
                last["timestamp"]
            )

        wait_until(is_applied)

    def add_workers(self, count, stack):
        for number in range(count):
            config = self.config | {"DEFAULT": {"host": f"other-{number}"}}
            worker = Daemon(
                "scheduler-worker", self.worker.directory / str(number), self.url, config
            )
            stack.callback(worker.close)
            worker.start(wait=False)
            worker.wait_for_log(LISTENING)
        self._is_in_step = False  # The new workers need whole reports.
        self._report_all(self._minute + 1)

        def are_all_warm():
            workers = self.caller.operate("status")["workers"]
            return sum(x["is_warm"] and x["takes_calls"] for x in workers) == 1 + count

        wait_until(are_all_warm)

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])


@contextlib.contextmanager
def rig(broker, hosts, config=None, report=workload.report, **options):
    # Only some of the hosts report again while a row is measured.
    patient = {
        "DEFAULT": {"host": "first"},
        "host_cache": {"stale_after": 3600, "warmup_time": 3600},
        "ledger": {"claim_ttl": 3600},
    }
    config = patient | (config or {})
    if connection := config["ledger"].get("connection"):
        with tempfile.TemporaryDirectory() as directory:
            path = write_config(Path(directory, "db.conf"), {"ledger": {"connection": connection}})
            subprocess.run(
                [script("scheduler-manage"), "--config-file", path, "db", "sync"], check=True
            )
    with (
        broker.virtual_host() as url,
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(Daemon("scheduler-worker", directory, url, config, **options)) as worker,
        no_op_server(url) as caller,
        Publisher(url) as publisher,
    ):
        # The worker warms up on these, as it would on hosts that answer its request for reports.
        worker.start(wait=False)
        changes = None if "release" in options else ChangeWriter()
        casts = list(_casts(range(hosts), 0, 100, report, changes))
        worker.wait_for_log(LISTENING)
        publisher.sync_aggregates(workload.racks(hosts))
        _publish(url, casts)
        worker.wait_ready()
        wait_until(lambda: caller.operate("status")["hosts"] == hosts)
        yield Rig(url, worker, caller, hosts, report, config, changes)
