"""The casts of whoever knows the hosts."""

import datetime
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec
import oslo_messaging
from oslo_config import cfg

from scheduler_worker.client.bus import BusUser
from scheduler_worker.model.errors import InvalidRequest

_REPORT_TOPIC = cfg.StrOpt("report_topic", default="scheduler-reports")
_AGENT_TOPIC = "scheduler-agent"
# Large enough to spread the cost of a message, small enough not to hold up calls.
BATCH_BYTES = 256 * 1024


class Publisher(BusUser):
    """Tells every worker about hosts. Workers do not answer, and apply casts a moment later.

    `transport` is a transport URL, or a ConfigOpts that has one. While the broker cannot be
    reached, each method raises SchedulerUnavailable within seconds and may be called again.
    """

    def __init__(self, transport: str | cfg.ConfigOpts, *, topic: str | None = None) -> None:
        super().__init__(transport)
        self._topic = topic or self._bus.setting("host_cache", _REPORT_TOPIC)

    def publish(self, reports: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> None:
        """Send one host report or many. One with no `timestamp` is taken as measured now."""
        now = _iso_time(None)
        many = [reports] if isinstance(reports, Mapping) else reports
        for batch in _batches([_stamped(report, now) for report in many]):
            self._bus.fanout(
                "update_service_capabilities",
                {"service_name": "compute", "host": batch[0]["host"], "capabilities": batch},
                topic=self._topic,
                version="2.4",
            )

    def remove_nodes(self, nodes: Iterable[tuple[str, str]]) -> None:
        """Have the workers forget these (host, node) pairs."""
        self._fanout("remove_nodes", {"nodes": [[host, node] for host, node in nodes]})

    def sync_aggregates(
        self,
        aggregates: Iterable[Mapping[str, Any]],
        timestamp: datetime.datetime | str | None = None,
    ) -> None:
        """Replace all aggregates with these, as they stood at `timestamp` (by default, now)."""
        whole_set = [msgspec.to_builtins(dict(aggregate)) for aggregate in aggregates]
        self._fanout(
            "sync_aggregates", {"aggregates": whole_set, "timestamp": _iso_time(timestamp)}
        )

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


def _stamped(report: Mapping[str, Any], now: str) -> dict[str, Any]:
    # In a batch, a worker would take a nameless report for one of the batch's first host.
    if not isinstance(report, Mapping) or not report.get("host"):
        raise InvalidRequest("each report must be a mapping with a host")
    return dict(msgspec.to_builtins({**report, "timestamp": report.get("timestamp") or now}))


def _batches(reports: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    batch: list[dict[str, Any]] = []
    room = BATCH_BYTES
    for report in reports:
        size = len(msgspec.json.encode(report))
        if batch and size > room:
            yield batch
            batch, room = [], BATCH_BYTES
        batch.append(report)
        room -= size
    if batch:
        yield batch
