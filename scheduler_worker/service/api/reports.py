"""The casts that feed the cache. Both topics accept them."""

import math
from datetime import datetime
from typing import Any

from oslo_messaging import Target

from scheduler_worker.bus.wire.dialects import missing_figures
from scheduler_worker.bus.wire.load import read_node_load, why_load_is_ignored
from scheduler_worker.bus.wire.objects import parse_list, seconds
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.model.bridge import Heartbeat
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.service.api.nova_api import Context, drop_invalid, valid_aggregates
from scheduler_worker.service.scheduler import Scheduler

# A call that arrives in the middle of a long cast waits for no more reports than this.
_REPORTS_AT_A_TIME = 25


class ReportApi:
    target = Target(version="2.9")

    def __init__(self, scheduler: Scheduler) -> None:
        self._updates = scheduler.updates
        self._throttle = Throttle()

    def update_service_capabilities(
        self, context: Context, service_name: Any, host: Any, capabilities: Any
    ) -> None:
        if service_name != "compute":
            return
        entries = capabilities if isinstance(capabilities, list) else [capabilities]
        for start in range(0, len(entries), _REPORTS_AT_A_TIME):
            some = entries[start : start + _REPORTS_AT_A_TIME]
            reports = [report for entry in some if (report := self._read(entry, host))]
            self._updates.apply_reports(reports)

    def _read(self, entry: Any, host: Any) -> HostReport | None:
        try:
            report = read_report(entry, host, self._updates.listings)
        except InvalidRequest as fault:
            name = entry.get("host", host) if isinstance(entry, dict) else host
            self._updates.log_dropped_report(name, fault)
            return None
        if missing := missing_figures(report) or why_load_is_ignored(report):
            self._throttle.warn(
                report.host, "Kept a report of host %r, but %s", report.host, missing
            )
        return report


class FleetApi:
    target = Target(namespace="worker", version="1.5")

    def __init__(self, scheduler: Scheduler) -> None:
        self._updates = scheduler.updates
        self._bridges = scheduler.bridges

    def bridge_heartbeat(self, context: Context, heartbeat: Any) -> None:
        self._bridges.hear(parse(heartbeat, Heartbeat, "heartbeat"))

    def update_load(self, context: Context, hosts: Any) -> None:
        entries = parse_list(hosts, "hosts")
        for start in range(0, len(entries), _REPORTS_AT_A_TIME):
            some = entries[start : start + _REPORTS_AT_A_TIME]
            self._updates.take_loads(drop_invalid(some, read_node_load, "the load of", "host"))

    def remove_nodes(self, context: Context, nodes: Any) -> None:
        keys = drop_invalid(
            parse_list(nodes, "nodes"), lambda key: parse(key, tuple[str, str], ""), "node"
        )
        self._updates.remove_nodes(keys)

    def sync_aggregates(self, context: Context, aggregates: Any, timestamp: Any = None) -> None:
        entries = parse_list(aggregates, "aggregates")
        snapshot = valid_aggregates(entries)
        has_gaps = len(snapshot) < len(entries)
        taken_at = (
            math.inf if timestamp is None else seconds(parse(timestamp, datetime, "timestamp"))
        )
        self._updates.replace_aggregates(snapshot, taken_at, has_gaps)
