"""The casts that feed the cache. Both topics accept them."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from oslo_messaging import Target

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.value import NodeKey
from scheduler_worker.rpc.endpoints.nova_api import Context
from scheduler_worker.rpc.warnings import Throttle
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.wire.dialects import missing_figures
from scheduler_worker.wire.fanouts import read_aggregate
from scheduler_worker.wire.objects import parse, parse_list, seconds
from scheduler_worker.wire.report import read_report


class ReportApi:
    target = Target(version="2.9")

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._throttle = Throttle()

    def update_service_capabilities(
        self, context: Context, service_name: Any, host: Any, capabilities: Any
    ) -> None:
        if service_name != "compute":
            return
        for entry in capabilities if isinstance(capabilities, list | Iterator) else [capabilities]:
            try:
                report = read_report(entry, host)
                with self._scheduler.reading() as cache:
                    cache.apply_report(report, self._scheduler.clock())
                if missing := missing_figures(report):
                    self._throttle.warn(
                        report.key, "Kept a report of host %r, but %s", report.host, missing
                    )
            except InvalidRequest as fault:
                sender = entry.get("host", host) if isinstance(entry, dict) else host
                self._throttle.warn(
                    str(sender), "Dropped a report of host %.300r: %.300r", sender, str(fault)
                )


class FleetApi:
    target = Target(namespace="worker", version="1.0")

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def remove_nodes(self, context: Context, nodes: Any) -> None:
        keys = parse(nodes, list[NodeKey], "nodes")
        with self._scheduler.reading() as cache:
            cache.remove_nodes(keys)

    def sync_aggregates(self, context: Context, aggregates: Any, timestamp: Any = None) -> None:
        snapshot = [read_aggregate(entry) for entry in parse_list(aggregates, "aggregates")]
        now = self._scheduler.clock()
        taken_at = now if timestamp is None else seconds(parse(timestamp, datetime, "timestamp"))
        with self._scheduler.reading() as cache:
            cache.aggregates.replace_all(snapshot, taken_at, now)
