"""The casts of whoever knows the hosts."""

import datetime
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import oslo_messaging
from oslo_config import cfg

from scheduler_worker.bus.wire.plain_json import check_plain
from scheduler_worker.bus.wire.report import check_report_size
from scheduler_worker.client.bus import BusUser
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.text import abridged

T = TypeVar("T")

_REPORT_TOPIC = cfg.StrOpt("report_topic", default="scheduler-reports")
_AGENT_TOPIC = "scheduler-agent"
# Large enough to spread the cost of a message, small enough not to hold up calls.
BATCH_BYTES = 256 * 1024
# Stands for aggregates that were left out. No worker can read it, and so none deletes them.
_GAP = {"name": "(left out by the publisher)", "hosts": 0}


class Publisher(BusUser):
    """Tells every worker about hosts. Workers do not answer, and apply casts a moment later.

    `transport` is a transport URL, or a ConfigOpts that has one. While the broker cannot be
    reached, each method raises SchedulerUnavailable within seconds and may be called again.
    """

    def __init__(self, transport: str | cfg.ConfigOpts, *, topic: str | None = None) -> None:
        super().__init__(transport)
        self._topic = topic or self._bus.setting("host_cache", _REPORT_TOPIC)

    def publish(self, reports: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> None:
        """Send one host report or many. One with no `timestamp` is taken as measured now.

        Reports that no message can carry are left out, and named by InvalidRequest at the end.
        """
        now, given = _iso_time(None), [reports] if isinstance(reports, Mapping) else reports
        sound, faults = _sift(given, lambda report: _stamped(report, now), "report", "host")
        for batch in _batches(sound):
            self._bus.fanout(
                "update_service_capabilities",
                {"service_name": "compute", "host": batch[0]["host"], "capabilities": batch},
                topic=self._topic,
                version="2.4",
            )
        _refuse(faults, len(sound), "reports")

    def remove_nodes(self, nodes: Iterable[tuple[str, str]]) -> None:
        """Have the workers forget these (host, node) pairs."""
        sound, faults = _sift(nodes, _pair, "node")
        self._fanout("remove_nodes", {"nodes": sound})
        _refuse(faults, len(sound), "nodes")

    def sync_aggregates(
        self,
        aggregates: Iterable[Mapping[str, Any]],
        timestamp: datetime.datetime | str | None = None,
    ) -> None:
        """Replace all aggregates with these, as they stood at `timestamp` (by default, now)."""
        sound, faults = _sift(aggregates, _plain, "aggregate", "name")
        whole_set = [*sound, _GAP] if faults else sound
        self._fanout(
            "sync_aggregates", {"aggregates": whole_set, "timestamp": _iso_time(timestamp)}
        )
        _refuse(faults, len(sound), "aggregates")

    def on_resync(
        self, callback: Callable[[], object], *, name: str | None = None, topic: str = _AGENT_TOPIC
    ) -> None:
        """Until `close`, run `callback` on another thread when a worker asks for all reports.

        `name` (by default the machine's) names this listener's queue on the broker.
        `topic` is one of the workers' `[host_cache] resync_topics`.
        """
        self._bus.listen(topic, name or socket.gethostname(), [_ResyncEndpoint(callback)])

    def _fanout(self, method: str, arguments: dict[str, Any]) -> None:
        # On the reports' topic, so that it stays in order with them.
        self._bus.fanout(method, arguments, topic=self._topic, namespace="worker", version="1.0")


class _ResyncEndpoint:
    target = oslo_messaging.Target(version="2.0")

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    def publish_service_capabilities(self, context: object, **unused: object) -> None:
        self._callback()


def _iso_time(moment: datetime.datetime | str | None) -> str:
    moment = moment or datetime.datetime.now(datetime.UTC)
    return moment if isinstance(moment, str) else moment.isoformat()


def _sift(
    entries: Iterable[Any], prepare: Callable[[Any], T], kind: str, key: str = ""
) -> tuple[list[T], list[str]]:
    """What can be sent, and the faults of the rest, each named by its `key` or its place."""
    sound, faults = [], []
    for number, entry in enumerate(entries, 1):
        try:
            sound.append(prepare(entry))
        except InvalidRequest as fault:
            name = entry.get(key) if isinstance(entry, Mapping) else None
            is_named = name and isinstance(name, str)
            subject = f"{key} '{abridged(str(name), 255)}'" if is_named else f"{kind} {number}"
            faults.append(f"{subject}: {fault}")
    return sound, faults


def _refuse(faults: list[str], sent: int, kinds: str) -> None:
    if faults:
        total = sent + len(faults)
        raise InvalidRequest(f"Left out {len(faults)} of {total} {kinds}: {'; '.join(faults)}")


def _pair(node: Any) -> list[str]:
    check_plain(node)
    return list(parse(node, tuple[str, str], ""))


def _stamped(report: Mapping[str, Any], now: str) -> tuple[dict[str, Any], int]:
    """The report as it is sent, and its size."""
    # In a batch, a worker would take a nameless report for one of the batch's first host.
    if not isinstance(report, Mapping) or not report.get("host"):
        raise InvalidRequest("must be a mapping with a host")
    stamped = _plain({**report, "timestamp": report.get("timestamp") or now})
    return stamped, check_report_size(stamped)


def _plain(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, Mapping):
        raise InvalidRequest("must be a mapping")
    check_plain(fields := dict(fields))
    return dict(msgspec.to_builtins(fields))


def _batches(reports: list[tuple[dict[str, Any], int]]) -> Iterator[list[dict[str, Any]]]:
    batch: list[dict[str, Any]] = []
    room = BATCH_BYTES
    for report, size in reports:
        if batch and size > room:
            yield batch
            batch, room = [], BATCH_BYTES
        batch.append(report)
        room -= size
    if batch:
        yield batch
