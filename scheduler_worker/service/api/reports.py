"""The casts that feed the cache. Both topics accept them."""

import math
from datetime import datetime
from typing import Any

from oslo_messaging import Target

from scheduler_worker.bus.wire.changes import Address, Entry
from scheduler_worker.bus.wire.load import read_node_load
from scheduler_worker.bus.wire.objects import parse_list, seconds
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.model.bridge import CastNumber, Heartbeat
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.report import HostReport
from scheduler_worker.service.api.nova_api import (
    Context,
    drop_invalid,
    valid_aggregates,
    valid_among,
)
from scheduler_worker.service.scheduler import Scheduler


class ReportApi:
    target = Target(version="2.9")

    def __init__(self, scheduler: Scheduler) -> None:
        self._updates = scheduler.updates

    def update_service_capabilities(
        self, context: Context, service_name: Any, host: Any, capabilities: Any
    ) -> None:
        if service_name != "compute":
            return
        entries = capabilities if isinstance(capabilities, list) else [capabilities]
        self._updates.read_reports(entries, lambda entry: read_report(entry, host), host)


class FleetApi:
    target = Target(namespace="worker", version="1.7")

    def __init__(self, scheduler: Scheduler) -> None:
        self._updates = scheduler.updates
        self._bridges = scheduler.bridges

    def bridge_heartbeat(self, context: Context, heartbeat: Any) -> None:
        self._note_cast(context)
        self._bridges.hear(parse(heartbeat, Heartbeat, "heartbeat"))

    def update_reports(self, context: Context, publisher: Any, reports: Any) -> None:
        cast, sender = self._note_cast(context), parse(publisher, Address, "publisher")

        def read(entry: Any) -> HostReport | None:
            report = self._updates.changes.read(parse(entry, Entry, ""), sender)
            if report is None:
                self._bridges.note_unknown_report(cast)
            return report

        self._updates.read_reports(parse_list(reports, "reports"), read, None)

    def update_load(self, context: Context, hosts: Any) -> None:
        entries = parse_list(hosts, "hosts")
        self._updates.take_loads(valid_among(entries, read_node_load, "the load of", "host"))

    def remove_nodes(self, context: Context, nodes: Any) -> None:
        self._note_cast(context)
        keys = drop_invalid(
            parse_list(nodes, "nodes"), lambda key: parse(key, tuple[str, str], ""), "node"
        )
        self._updates.remove_nodes(keys)

    def sync_aggregates(self, context: Context, aggregates: Any, timestamp: Any = None) -> None:
        self._note_cast(context)
        entries = parse_list(aggregates, "aggregates")
        snapshot = valid_aggregates(entries)
        has_gaps = len(snapshot) < len(entries)
        taken_at = (
            math.inf if timestamp is None else seconds(parse(timestamp, datetime, "timestamp"))
        )
        self._updates.replace_aggregates(snapshot, taken_at, has_gaps)

    def _note_cast(self, context: Context) -> CastNumber:
        cast = parse(context, CastNumber, "context")
        self._bridges.note_cast(cast)
        return cast
