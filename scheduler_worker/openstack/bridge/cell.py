"""Following the compute nodes in one cell's database."""

import logging
import time
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any, NamedTuple

import nova.conf
import nova.context
from nova import objects, servicegroup

from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack import marks
from scheduler_worker.openstack.bridge import compute_node, queries
from scheduler_worker.openstack.bridge.backlog import Backlog
from scheduler_worker.openstack.bridge.occupants import Occupants

LOG = logging.getLogger(__name__)

HOSTS_PER_POLL = 200
# A row is stamped by its writer's clock, to the second, and some time before it is committed.
STAMP_SLACK = 5.0
# Workers forget a silent node after a day, so older deletions are no news to them.
DELETIONS_REMEMBERED = 86400.0
FIRST_VERSION_WITH_OWNER = 73

Report = dict[str, Any]


class CellNews(NamedTuple):
    cell_uuid: str
    # Everything that the cell had at this time has now been told, but for the `unread` hosts.
    as_of: float
    unread: frozenset[str]
    # Reports without Placement's part. None for a node that is gone.
    nodes: dict[NodeKey, Report | None]


class _Service(NamedTuple):
    fault: str | None = None
    declares_owner: bool = True


def _utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)


class Cell:
    """Poll each cell from a thread of its own, so that a dead one holds up no other."""

    def __init__(self, mapping: Any, options: Any, tell: Callable[[CellNews], None]) -> None:
        self._mapping = mapping
        self._options = options
        self._tell = tell
        self._backlog = Backlog()
        self._polled_at = self._audited_at = 0.0
        self._reports: dict[str, dict[NodeKey, Report]] = {}
        self._unusual_services: dict[str, _Service] = {}
        self._unmapped: set[str] = set()

    def poll(self) -> float:
        """Tell what has changed. Returns the seconds until the next poll."""
        self._tell(self._news())
        return 0 if self._backlog else float(self._options.poll_interval)

    def _news(self) -> CellNews:
        now = time.time()
        nodes: dict[NodeKey, Report | None] = {}
        with nova.context.target_cell(nova.context.get_admin_context(), self._mapping) as context:
            if not self._polled_at:
                nodes = dict.fromkeys(
                    queries.nodes_deleted(context, _utc(now - DELETIONS_REMEMBERED))
                )
            self._find_changes(context, now)
            if hosts := self._backlog.peek(HOSTS_PER_POLL):
                nodes |= self._reread(context, hosts)
        self._polled_at = now
        return CellNews(self._mapping.uuid, now, frozenset(self._backlog.urgent), nodes)

    def _find_changes(self, context: Any, now: float) -> None:
        if now - self._audited_at > self._options.audit_interval:
            self._backlog.add(queries.all_hosts(context) | self._reports.keys(), urgent=False)
            self._audited_at = now
        changed = queries.hosts_changed(context, _utc((self._polled_at or now) - STAMP_SLACK))
        services = _unusual_services(context, now)
        changed |= {host for host, _ in services.items() ^ self._unusual_services.items()}
        changed |= self._unmapped - queries.unmapped_among(context, self._unmapped)
        self._unusual_services = services
        self._backlog.add(changed, urgent=True)

    def _reread(self, context: Any, hosts: Collection[str]) -> dict[NodeKey, Report | None]:
        """Returns what differs from the last reading."""
        fresh = self._read(context, hosts)
        changes: dict[NodeKey, Report | None] = {}
        for host in hosts:
            old, new = self._reports.pop(host, {}), fresh.get(host, {})
            changes |= {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
            self._backlog.discard(host)
        self._reports |= fresh
        return changes

    def _read(self, context: Any, hosts: Collection[str]) -> dict[str, dict[NodeKey, Report]]:
        with_images = bool(nova.conf.CONF.filter_scheduler.image_props_weight_multiplier)
        occupants = Occupants(context, hosts, with_images)
        rows = queries.nodes_of(context, hosts)
        unmapped = queries.unmapped_among(context, {row.host for row in rows if not row.mapped})
        self._unmapped = self._unmapped.difference(hosts) | unmapped

        reports: dict[str, dict[NodeKey, Report]] = {}
        for row in rows:
            key = row.host, row.hypervisor_hostname
            try:
                # One by one: Nova's list would fail as a whole on a single bad row.
                node = objects.ComputeNode._from_db_object(
                    context, objects.ComputeNode(), row._asdict()
                )
                report = self._report(node, key, occupants)
            except Exception as error:
                LOG.error(
                    "Leaving out compute node %s, whose record is malformed: %r", row.uuid, error
                )
            else:
                reports.setdefault(row.host, {})[key] = report
        return reports

    def _report(self, node: Any, key: NodeKey, occupants: Occupants) -> Report:
        previous = self._reports.get(node.host, {}).get(key, {})
        fault, declares_owner = self._unusual_services.get(node.host, _Service())
        if node.host in self._unmapped:
            fault = "not mapped to a cell: run nova-manage cell_v2 discover_hosts"
        return compute_node.describe(node) | {
            "cell_uuid": self._mapping.uuid,
            "enabled": fault is None,
            "disabled_reason": fault,
            "traits": [marks.DECLARES_OWNER] if declares_owner else [],
            "instances": occupants.counted_by(node, previous.get("instances", [])),
        }


def _unusual_services(context: Any, now: float) -> dict[str, _Service]:
    silent_since = _utc(now - nova.conf.CONF.service_down_time)
    is_up = servicegroup.API().service_is_up
    services = {}
    for row in queries.unusual_services(context, silent_since, FIRST_VERSION_WITH_OWNER):
        fault = None
        if row.disabled:
            fault = row.disabled_reason or "nova-compute is disabled"
        elif not is_up(row._asdict()):
            fault = "nova-compute is down"
        services[row.host] = _Service(fault, (row.version or 0) >= FIRST_VERSION_WITH_OWNER)
    return services
