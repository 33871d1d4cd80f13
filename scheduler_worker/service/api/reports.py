"""The casts that feed the cache. Both topics accept them."""

import functools
import math
from datetime import datetime
from typing import Any
from weakref import WeakValueDictionary

from oslo_messaging import Target

from scheduler_worker.bus.wire.dialects import missing_figures
from scheduler_worker.bus.wire.objects import parse_list, seconds
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.model.bridge import SERVICE_NAME, Beat
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.report import HostReport, Listing
from scheduler_worker.model.text import abridged
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.model.value import NodeKey
from scheduler_worker.service.api.nova_api import Context, sound, sound_aggregates
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.claims.tracked import CLOCK_STEP_SECONDS

# A call that arrives in the middle of a long cast waits for no more reports than this.
_REPORTS_AT_A_TIME = 25


class ReportApi:
    target = Target(version="2.9")

    def __init__(self, scheduler: Scheduler) -> None:
        self._post = scheduler.owner.post
        self._bridges = scheduler.bridges
        self._throttle = Throttle()
        # Those that the cache holds, which never change.
        self._listings = WeakValueDictionary[NodeKey, Listing]()

    def update_service_capabilities(
        self, context: Context, service_name: Any, host: Any, capabilities: Any
    ) -> None:
        if service_name == SERVICE_NAME:
            self._bridges.hear(parse(capabilities, Beat, "capabilities"))
        if service_name != "compute":
            return
        entries = capabilities if isinstance(capabilities, list) else [capabilities]
        for start in range(0, len(entries), _REPORTS_AT_A_TIME):
            some = entries[start : start + _REPORTS_AT_A_TIME]
            reports = [report for entry in some if (report := self._read(entry, host))]
            self._post(functools.partial(self._apply, reports), len(reports))

    def _read(self, entry: Any, host: Any) -> HostReport | None:
        try:
            report = read_report(entry, host, self._listings)
        except InvalidRequest as fault:
            self._drop(entry.get("host", host) if isinstance(entry, dict) else host, fault)
            return None
        if missing := missing_figures(report):
            self._throttle.warn(
                report.host, "Kept a report of host %r, but %s", report.host, missing
            )
        return report

    def _apply(self, reports: list[HostReport], cache: HostCache, now: float) -> None:
        for report in reports:
            try:
                behind = cache.apply_report(report, now)
            except InvalidRequest as fault:
                self._drop(report.host, fault)
                continue
            node = cache.fleet.get(report.key)
            if node and isinstance(listing := node.own_report.instances, Listing):
                self._listings[node.key] = listing
            # Two publishers of one host overtake each other all the time, but not by this much.
            if behind > CLOCK_STEP_SECONDS:
                self._drop(
                    report.host, f"it is {behind:.0f} s older than the last: check its clock"
                )

    def _drop(self, host: object, fault: object) -> None:
        name = abridged(repr(host), 300)
        self._throttle.warn(name, "Dropped a report of host %s: %s", name, fault)


class FleetApi:
    target = Target(namespace="worker", version="1.0")

    def __init__(self, scheduler: Scheduler) -> None:
        self._post = scheduler.owner.post

    def remove_nodes(self, context: Context, nodes: Any) -> None:
        keys = sound(
            parse_list(nodes, "nodes"), lambda key: parse(key, tuple[str, str], ""), "node"
        )
        self._post(lambda cache, now: cache.remove_nodes(keys))

    def sync_aggregates(self, context: Context, aggregates: Any, timestamp: Any = None) -> None:
        entries = parse_list(aggregates, "aggregates")
        snapshot = sound_aggregates(entries)
        has_gaps = len(snapshot) < len(entries)
        taken_at = (
            math.inf if timestamp is None else seconds(parse(timestamp, datetime, "timestamp"))
        )
        self._post(
            lambda cache, now: cache.aggregates.replace_all(snapshot, taken_at, now, has_gaps),
            len(snapshot),
        )
