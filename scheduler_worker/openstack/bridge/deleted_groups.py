"""Notices when a server group is deleted, which changes no row in any cell."""

from collections.abc import Iterable, Iterator

from scheduler_worker.openstack.bridge import queries
from scheduler_worker.openstack.bridge.cell import Report
from scheduler_worker.openstack.bridge.database import Database


class GroupWatch:
    """Groups are only counted, until the count shows that one of them has gone."""

    def __init__(self, api: Database) -> None:
        self._api = api
        self._last_id = self._count = 0

    def outdated_among(self, reports: Iterable[Report]) -> list[Report]:
        """Returns the reports that name a group which has been deleted since the last call."""
        with self._api.connect() as api:
            still_there, count, last_id = queries.count_groups(api, up_to_id=self._last_id)
            existing = queries.group_uuids(api) if still_there < self._count else None
        self._last_id, self._count = last_id, count
        if existing is None:
            return []
        return [report for report in reports if not existing.issuperset(_groups_in(report))]


def _groups_in(report: Report) -> Iterator[str]:
    groups = ((entry.get("request") or {}).get("group") for entry in report["instances"])
    return (group["id"] for group in groups if group)
