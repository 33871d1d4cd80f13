"""News from casts, on its way into the cache. The ledger hears of it at the next transaction."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from scheduler_worker.bus.wire.dialects import missing_figures
from scheduler_worker.bus.wire.load import why_load_is_ignored
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.load import Load
from scheduler_worker.model.priority import in_slices
from scheduler_worker.model.records import Aggregate
from scheduler_worker.model.report import HostReport, Instance
from scheduler_worker.model.text import abridged
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.model.value import NodeKey
from scheduler_worker.service.change_inbox import ChangeInbox
from scheduler_worker.service.owner import Owner
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.claims.tracked import CLOCK_STEP_SECONDS

# By instance UUID, the instance and the name of its node, if that is known.
Announced = Mapping[str, tuple[Instance, str | None]]


class Updates:
    """Each method queues its change for the owner of the cache, and does not wait for it."""

    def __init__(self, owner: Owner) -> None:
        self.changes = ChangeInbox()
        self._post = owner.post
        self._throttle = Throttle()

    def read_reports(
        self, entries: list[Any], read: Callable[[Any], HostReport | None], sender: Any
    ) -> None:
        """Applies what `read` makes of each entry. One that it refuses is dropped alone."""
        for reports in in_slices(self._read(entry, read, sender) for entry in entries):
            self.apply_reports([report for report in reports if report])

    def _read(
        self, entry: Any, read: Callable[[Any], HostReport | None], sender: Any
    ) -> HostReport | None:
        try:
            report = read(entry)
        except InvalidRequest as fault:
            host = entry.get("host", sender) if isinstance(entry, dict) else sender
            self.log_dropped_report(host, fault)
            return None
        if report and (lack := missing_figures(report) or why_load_is_ignored(report)):
            self._throttle.warn(report.key, "Kept a report of host %r, but %s", report.host, lack)
        return report

    def apply_reports(self, reports: Sequence[HostReport]) -> None:
        self._post(self._apply_reports, reports, size=len(reports))

    def take_loads(self, readings: Sequence[tuple[NodeKey, Load]]) -> None:
        self._post(lambda cache, now: cache.loads.take_readings(readings, now), size=len(readings))

    def log_dropped_report(self, host: object, fault: object) -> None:
        name = abridged(repr(host), 300)
        self._throttle.warn(name, "Dropped a report of host %s: %s", name, fault)

    def remove_nodes(self, keys: Sequence[NodeKey]) -> None:
        self._post(lambda cache, now: cache.remove_nodes(keys))

    def record_fleet_size(self, hosts_up: int) -> None:
        """Tell workers that start later how many nodes they should wait for."""
        self._post(lambda cache, now: cache.fleet_sizes.note_hosts_up(hosts_up))

    def update_aggregate(self, aggregate: Aggregate) -> None:
        self._post(lambda cache, now: cache.aggregates.update(aggregate, now))

    def delete_aggregate(self, aggregate_id: str) -> None:
        self._post(lambda cache, now: cache.aggregates.delete(aggregate_id, now))

    def replace_aggregates(
        self, aggregates: list[Aggregate], taken_at: float, has_gaps: bool
    ) -> None:
        """These were all the aggregates at `taken_at`, unless some were unreadable (`has_gaps`)."""
        self._post(
            lambda cache, now: cache.aggregates.replace_all(aggregates, taken_at, now, has_gaps),
            size=len(aggregates),
        )

    def update_instances(self, host: str, instances: Announced) -> None:
        self._post(lambda cache, now: cache.announcements.update(host, instances))

    def delete_instance(self, host: str, instance_uuid: str) -> None:
        self._post(lambda cache, now: cache.delete_instance(host, instance_uuid, now))

    def sync_instances(self, host: str, instance_uuids: list[str]) -> None:
        self._post(lambda cache, now: cache.announcements.sync(host, instance_uuids))

    def _apply_reports(self, cache: HostCache, now: float, reports: Sequence[HostReport]) -> None:
        for report in reports:
            try:
                behind = cache.apply_report(report, now)
            except InvalidRequest as fault:
                self.log_dropped_report(report.host, fault)
                continue
            # Two publishers of one host overtake each other all the time, but not by this much.
            if behind > CLOCK_STEP_SECONDS and not report.is_summary:
                self.log_dropped_report(
                    report.host, f"it is {behind:.0f} s older than the last: check its clock"
                )
