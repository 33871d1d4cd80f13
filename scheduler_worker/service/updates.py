"""News from casts, on its way into the cache. The ledger hears of it at the next transaction."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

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

T = TypeVar("T")

# Most reports only repeat the last, and the owner takes in this many of those in a millisecond.
_REPORTS_AT_A_TIME = 100

# By instance UUID, the instance and the name of its node, if that is known.
Announced = Mapping[str, tuple[Instance, str | None]]


class Updates:
    """Each method queues its change for the owner of the cache, and does not wait for it."""

    def __init__(self, owner: Owner) -> None:
        self.changes = ChangeInbox()
        self._post = owner.post
        self._wait_for_owner = owner.wait_for_earlier_work
        self._throttle = Throttle()

    def read_reports(
        self, entries: list[Any], read: Callable[[Any], HostReport | None], sender: Any
    ) -> None:
        """Applies what `read` makes of each entry. One that it refuses is dropped alone."""
        reports = (self._read(entry, read, sender) for entry in entries)
        for some in self._paced(in_slices(reports, _REPORTS_AT_A_TIME)):
            self.apply_reports([report for report in some if report])

    def _paced(self, slices: Iterable[T]) -> Iterator[T]:
        """Keeps a long cast from running ahead of the owner, as calls would queue behind it all."""
        for number, some in enumerate(slices):
            if number:
                self._wait_for_owner()
            yield some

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

    def take_loads(self, readings: Iterable[tuple[NodeKey, Load]]) -> None:
        for some in self._paced(in_slices(readings)):
            self._post(_take_loads, some, size=len(some))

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


def _take_loads(cache: HostCache, now: float, readings: list[tuple[NodeKey, Load]]) -> None:
    cache.loads.take_readings(readings, now)
