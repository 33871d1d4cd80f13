"""Publishes host reports and aggregates to the workers, as an agent or a bridge does."""

import datetime
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import oslo_messaging
from oslo_config import cfg

from scheduler_worker.bus.wire.changes import Address, ChangeWriter, Outgoing
from scheduler_worker.bus.wire.load import read_node_load
from scheduler_worker.bus.wire.plain_json import as_plain_json
from scheduler_worker.bus.wire.report import check_report_size
from scheduler_worker.client.bus import BusUser
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.text import abridged

T = TypeVar("T")

_REPORT_TOPIC = cfg.StrOpt("report_topic", default="scheduler-reports")
_AGENT_TOPIC = "scheduler-agent"
# A batch is large enough to spread the cost of a message, yet too small to hold up calls.
BATCH_BYTES = 256 * 1024
BATCH_ENTRIES = 500
# This malformed aggregate is sent in place of those that could not be. A worker that cannot read
# all of a set deletes no aggregate, so the ones that were left out survive.
_LEFT_OUT_MARKER = {"name": "(left out by the publisher)", "hosts": 0}


class Publisher(BusUser):
    """Tells every worker about hosts. Workers do not answer, and apply casts a moment later.

    `transport` is a transport URL, or a ConfigOpts that has one. While the broker cannot be
    reached, each method raises SchedulerUnavailable within seconds and may be called again.
    """

    def __init__(self, transport: str | cfg.ConfigOpts, *, topic: str | None = None) -> None:
        super().__init__(transport)
        self._topic = topic or self._bus.setting("host_cache", _REPORT_TOPIC)
        # Only a publisher that listens sends changes, as a worker must be able to ask for the rest.
        self._address: Address | None = None
        self._changes = ChangeWriter()
        # Changes must leave in the order in which they were worked out.
        self._lock = threading.Lock()

    def publish(self, reports: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> None:
        """Send one host report or many. One with no `timestamp` is taken as measured now.

        Reports that no message can carry are left out, and named by InvalidRequest at the end.
        After `on_resync`, only what has changed since a host's last report is sent.
        """
        now, given = _iso_time(None), [reports] if isinstance(reports, Mapping) else reports
        # The caller's generator may take locks of its own, so it must not run under ours.
        valid, faults = _prepare_each(given, lambda report: _stamped(report, now), "report", "host")
        with self._lock:
            if self._address:
                self._send_changes(valid)
            else:
                self._send_whole(valid)
        _raise_if_left_out(faults, len(valid), "reports")

    def publish_load(self, hosts: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> None:
        """Send hosts' `load` without the rest of their reports, which the workers must have.

        Each entry has `host`, `load` and, if the host's reports have it, `hypervisor_hostname`.
        """
        given = [hosts] if isinstance(hosts, Mapping) else hosts
        valid, faults = _prepare_each(given, _load_entry, "load", "host")
        for batch in _batches(valid):
            self._fanout("update_load", {"hosts": batch}, version="1.5")
        _raise_if_left_out(faults, len(valid), "loads")

    def remove_nodes(self, nodes: Iterable[tuple[str, str]]) -> None:
        """Have the workers forget these (host, node) pairs."""
        valid, faults = _prepare_each(nodes, _node_key, "node")
        # Workers soon forget a report that nobody names, so a node that returns is sent whole.
        with self._lock:
            self._changes.forget({host for host, _ in valid})
        self._fanout("remove_nodes", {"nodes": valid})
        _raise_if_left_out(faults, len(valid), "nodes")

    def sync_aggregates(
        self,
        aggregates: Iterable[Mapping[str, Any]],
        timestamp: datetime.datetime | str | None = None,
    ) -> None:
        """Replace all aggregates with these, as they stood at `timestamp` (by default, now)."""
        valid, faults = _prepare_each(aggregates, _plain, "aggregate", "name")
        whole_set = [*valid, _LEFT_OUT_MARKER] if faults else valid
        self._fanout(
            "sync_aggregates", {"aggregates": whole_set, "timestamp": _iso_time(timestamp)}
        )
        _raise_if_left_out(faults, len(valid), "aggregates")

    def on_resync(
        self, callback: Callable[[], object], *, name: str | None = None, topic: str = _AGENT_TOPIC
    ) -> None:
        """Until `close`, run `callback` on another thread when a worker asks for reports.

        `name` (by default the machine's) names this listener's queue on the broker.
        `topic` is one of the workers' `[host_cache] resync_topics`.
        """
        endpoint = _ResyncEndpoint(callback, self._changes, self._lock)
        with self._lock:
            self._address = self._bus.listen(topic, name or socket.gethostname(), [endpoint])

    def _send_changes(self, reports: list[Outgoing]) -> None:
        try:
            for batch in _batches(map(self._changes.write, reports)):
                arguments = {"publisher": msgspec.to_builtins(self._address), "reports": batch}
                self._fanout("update_reports", arguments, version="1.7")
        except BaseException:
            self._changes.forget_all()  # Workers may have some of these reports, or none.
            raise

    def _send_whole(self, reports: list[Outgoing]) -> None:
        for batch in _batches(map(Outgoing.whole, reports)):
            self._bus.fanout(
                "update_service_capabilities",
                {"service_name": "compute", "host": batch[0]["host"], "capabilities": batch},
                topic=self._topic,
                version="2.4",
            )

    def _fanout(self, method: str, arguments: dict[str, Any], version: str = "1.0") -> None:
        # The cast goes to the reports' topic, so that it stays in order with them.
        target = {"topic": self._topic, "namespace": "worker", "version": version}
        self._bus.fanout(method, arguments, context=self._next_context(method), **target)

    def _next_context(self, method: str) -> dict[str, Any]:
        return {}


class _ResyncEndpoint:
    target = oslo_messaging.Target(version="2.0")

    def __init__(
        self, callback: Callable[[], object], changes: ChangeWriter, lock: threading.Lock
    ) -> None:
        self._callback = callback
        self._changes = changes
        self._lock = lock

    def publish_service_capabilities(self, context: object, **unused: object) -> None:
        with self._lock:
            self._changes.forget_all()
        self._callback()

    def send_whole(self, context: object, hosts: Any) -> None:
        """A worker lacks the reports that these hosts' changes build on."""
        with self._lock:
            is_news = self._changes.forget(parse(hosts, set[str], "hosts"))
        if is_news:
            self._callback()


def _iso_time(moment: datetime.datetime | str | None) -> str:
    moment = moment or datetime.datetime.now(datetime.UTC)
    return moment if isinstance(moment, str) else moment.isoformat()


def _prepare_each(
    entries: Iterable[Any], prepare: Callable[[Any], T], kind: str, key: str = ""
) -> tuple[list[T], list[str]]:
    """Returns the entries that `prepare` accepts, and a message for each one that it refuses.

    A message names its entry by the field `key` or, failing that, by its position.
    """
    valid, faults = [], []
    for number, entry in enumerate(entries, 1):
        try:
            valid.append(prepare(entry))
        except InvalidRequest as fault:
            name = entry.get(key) if isinstance(entry, Mapping) else None
            is_named = name and isinstance(name, str)
            subject = f"{key} '{abridged(str(name), 255)}'" if is_named else f"{kind} {number}"
            faults.append(f"{subject}: {fault}")
    return valid, faults


def _raise_if_left_out(faults: list[str], sent: int, kinds: str) -> None:
    if faults:
        total = sent + len(faults)
        raise InvalidRequest(f"Left out {len(faults)} of {total} {kinds}: {'; '.join(faults)}")


def _node_key(node: Any) -> list[str]:
    as_plain_json(node)
    return list(parse(node, tuple[str, str], ""))


def _stamped(report: Mapping[str, Any], now: str) -> Outgoing:
    # In a batch, a worker would take a nameless report for one of the batch's first host.
    if not isinstance(report, Mapping) or not report.get("host"):
        raise InvalidRequest("must be a mapping with a host")
    return Outgoing.of({**report, "timestamp": report.get("timestamp") or now})


def _load_entry(entry: Any) -> dict[str, Any]:
    read_node_load(fields := _plain(entry))
    check_report_size(fields)
    return fields


def _plain(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, Mapping):
        raise InvalidRequest("must be a mapping")
    as_plain_json(fields := dict(fields))
    return dict(msgspec.to_builtins(fields))


def _batches(reports: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    batch: list[dict[str, Any]] = []
    room = BATCH_BYTES
    for report in reports:
        size = len(msgspec.json.encode(report))
        if batch and (size > room or len(batch) == BATCH_ENTRIES):
            yield batch
            batch, room = [], BATCH_BYTES
        batch.append(report)
        room -= size
    if batch:
        yield batch
