"""Reads the compute nodes in one cell's database, and notices when they change."""

import logging
import queue
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import sqlalchemy as sa
from oslo_config import cfg

from scheduler_worker.bus.wire.compute_node import read_compute_node
from scheduler_worker.conf.worker import DEFAULT_RATIOS
from scheduler_worker.engine.prefilters import marks
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.bridge import queries
from scheduler_worker.openstack.bridge.backlog import Backlog
from scheduler_worker.openstack.bridge.database import db_time
from scheduler_worker.openstack.bridge.databases import CellMapping, Databases
from scheduler_worker.openstack.bridge.instances import NodeInstances
from scheduler_worker.openstack.bridge.service_record import conductor_version
from scheduler_worker.openstack.bridge.servicegroup import ServiceGroup

LOG = logging.getLogger(__name__)

HOSTS_PER_POLL = 200
# Each poll looks back this many seconds beyond the last one. A row's time comes from its writer's
# clock, is cut to the second, and is taken some time before the row is committed.
TIMESTAMP_SLACK = 5.0
# At start-up, deletions this recent are published. Workers forget a silent node after a day anyway.
DELETIONS_REMEMBERED = 86400.0
# From this service version on, nova-compute puts the OWNER_NOVA trait on its providers.
FIRST_VERSION_WITH_OWNER = 73

Report = dict[str, Any]


class CellUpdate(NamedTuple):
    """What one poll of a cell found."""

    cell_uuid: str
    # The updates so far cover every change up to this time, except those on the `unread` hosts.
    as_of: float
    unread: frozenset[str]
    # These are the reports that changed, without Placement's part. None marks a node that is gone.
    nodes: dict[NodeKey, Report | None]
    # This is the same moment as `as_of`, on the monotonic clock.
    began_at: float


class _Service(NamedTuple):
    """The state of a host's nova-compute service. The defaults describe a healthy, recent one."""

    fault: str | None = None
    is_down: bool = False
    declares_owner: bool = True


class CellReader:
    """Reads one cell. Each is polled from its own thread, so that a dead cell delays no other."""

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        databases: Databases,
        servicegroup: ServiceGroup,
        mapping: CellMapping,
        on_update: Callable[[CellUpdate], None],
    ) -> None:
        self.mapping = mapping
        self._options = conf.nova_bridge
        self._with_images = bool(conf.filter_scheduler.image_props_weight_multiplier)
        self._ratios = _default_ratios(conf)
        self._databases = databases
        self._servicegroup = servicegroup
        self._on_update = on_update
        self._backlog = Backlog()
        self._outdated: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._polled_at = self._audited_at = 0.0
        self._reports: dict[str, dict[NodeKey, Report]] = {}
        self._unusual_services: dict[str, _Service] = {}
        self._unmapped: set[str] = set()
        self._nova_version: int | None = None

    def remap(self, mapping: CellMapping) -> None:
        """Takes the cell's new name, URL or disabled flag, and keeps what has been read so far."""
        self.mapping = mapping

    def read_again(self, host: str) -> None:
        """Has the next poll read the host, though its cell shows no change. Any thread may call."""
        self._outdated.put(host)

    def poll(self) -> float:
        """Passes what has changed to `on_update`, and returns the seconds until the next poll."""
        self._on_update(self._update())
        return 0 if self._backlog else float(self._options.poll_interval)

    def _update(self) -> CellUpdate:
        now, began_at = time.time(), time.monotonic()
        nodes: dict[NodeKey, Report | None] = {}
        with self._databases.of(self.mapping).connect() as cell:
            if not self._polled_at:
                nodes = dict.fromkeys(
                    queries.nodes_deleted(cell, db_time(now - DELETIONS_REMEMBERED))
                )
            self._find_changes(cell, now)
            if hosts := self._backlog.peek(HOSTS_PER_POLL):
                nodes |= self._reread(cell, hosts)
        self._polled_at = now
        return CellUpdate(self.mapping.uuid, now, frozenset(self._backlog.urgent), nodes, began_at)

    def _find_changes(self, cell: sa.Connection, now: float) -> None:
        """Queues the hosts that may have changed, and every host once in each `audit_interval`."""
        if now - self._audited_at > self._options.audit_interval:
            hosts = queries.all_hosts(cell) | self._reports.keys()
            self._backlog.add(hosts, urgent=not self._polled_at)
            self._audited_at = now
        changed = queries.hosts_changed(cell, db_time((self._polled_at or now) - TIMESTAMP_SLACK))
        services = self._read_services(cell)
        changed |= {host for host, _ in services.items() ^ self._unusual_services.items()}
        changed |= self._unmapped - self._unmapped_among(self._unmapped)
        self._unusual_services = services
        if (version := conductor_version(cell)) != self._nova_version:
            self._nova_version = version
            changed |= self._reports.keys()
        while not self._outdated.empty():
            changed.add(self._outdated.get())
        self._backlog.add(changed, urgent=True)

    def _reread(self, cell: sa.Connection, hosts: Collection[str]) -> dict[NodeKey, Report | None]:
        """Reads the hosts again, and returns the reports that differ from the last reading."""
        fresh = self._read(cell, hosts)
        changes: dict[NodeKey, Report | None] = {}
        for host in hosts:
            old, new = self._reports.pop(host, {}), fresh.get(host, {})
            changes |= {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
            self._backlog.discard(host)
        self._reports |= fresh
        return changes

    def _read(
        self, cell: sa.Connection, hosts: Collection[str]
    ) -> dict[str, dict[NodeKey, Report]]:
        instances = NodeInstances(cell, self._databases.api, hosts, self._with_images)
        rows = queries.nodes_of(cell, hosts)
        unmapped = self._unmapped_among({row.host for row in rows if not row.mapped})
        self._unmapped = self._unmapped.difference(hosts) | unmapped

        reports: dict[str, dict[NodeKey, Report]] = {}
        for row in rows:
            key = row.host, row.hypervisor_hostname
            try:
                report = self._report(row, key, instances)
            except InvalidRequest as error:
                LOG.error(
                    "Leaving out compute node %s, whose record is malformed: %s", row.uuid, error
                )
            else:
                reports.setdefault(row.host, {})[key] = report
        return reports

    def _report(self, node: Any, key: NodeKey, instances: NodeInstances) -> Report:
        previous = self._reports.get(node.host, {}).get(key, {})
        fault, is_down, declares_owner = self._unusual_services.get(node.host, _Service())
        if node.host in self._unmapped:
            fault = "not mapped to a cell: run nova-manage cell_v2 discover_hosts"
        report = read_compute_node(node._asdict(), self._ratios)
        pools = [pool for pool in report["pci_device_pools"] if "rp_uuid" in pool["tags"]]
        if cell_of := {pool["tags"]["rp_uuid"]: pool["numa_node"] for pool in pools}:
            report[marks.PCI_PROVIDER_CELLS] = cell_of
        return report | {
            "cell_uuid": self.mapping.uuid,
            "nova_service_version": node.service_version,
            "nova_conductor_version": self._nova_version or None,
            "enabled": fault is None,
            "disabled_reason": fault,
            "outage": "down" if is_down else None,
            "traits": [marks.DECLARES_OWNER] if declares_owner else [],
            "instances": instances.counted_by(node, previous.get("instances", [])),
        }

    def _read_services(self, cell: sa.Connection) -> dict[str, _Service]:
        """Returns, by host, the services that may be disabled, down or of an old version."""
        may_be_down = self._servicegroup.may_be_down()
        rows = queries.unusual_services(cell, may_be_down, FIRST_VERSION_WITH_OWNER)
        hosts_up = self._servicegroup.hosts_up(rows)
        services = {}
        for row in rows:
            fault, is_down = None, row.host not in hosts_up
            if row.disabled:
                fault = row.disabled_reason or "nova-compute is disabled"
            elif is_down:
                fault = "nova-compute is down"
            declares_owner = (row.version or 0) >= FIRST_VERSION_WITH_OWNER
            services[row.host] = _Service(fault, is_down, declares_owner)
        return services

    def _unmapped_among(self, hosts: Collection[str]) -> set[str]:
        if not hosts:
            return set()
        with self._databases.api.connect() as api:
            return queries.unmapped_among(api, hosts)


def _default_ratios(conf: cfg.ConfigOpts) -> dict[str, float]:
    """Returns the allocation ratios for a node whose row has none, by column name."""
    ratios = {}
    for name in (f"{resource}_allocation_ratio" for resource in DEFAULT_RATIOS):
        location = conf.get_location(name)
        is_set = location and location.location.is_user_controlled and conf[name]
        ratios[name] = conf[name if is_set else f"initial_{name}"]
    return ratios
