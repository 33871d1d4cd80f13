"""Maps new hosts to their cells, as `nova-manage cell_v2 discover_hosts` does."""

import logging
import time
from collections.abc import Callable, Set

import sqlalchemy as sa
from oslo_config import cfg

from scheduler_worker.model.errors import ConfigError, SchedulerUnavailable
from scheduler_worker.openstack.bridge import queries, tables
from scheduler_worker.openstack.bridge.database import db_time
from scheduler_worker.openstack.bridge.databases import CellMapping, Databases

LOG = logging.getLogger(__name__)

_node = tables.compute_nodes.c


class HostDiscovery:
    def __init__(
        self, conf: cfg.ConfigOpts, databases: Databases, live_schedulers: Callable[[], Set[str]]
    ) -> None:
        self._host: str = conf.host
        self._interval: float = conf.scheduler.discover_hosts_in_cells_interval
        self._databases = databases
        self._live_schedulers = live_schedulers

    def run(self) -> float:
        """Maps the new hosts of every cell, and returns the seconds until the next run.

        Only the live scheduler whose host name sorts first does this, so that they do not race.
        """
        if not any(peer < self._host for peer in self._live_schedulers()):
            for cell in self._databases.cells():
                try:
                    self._discover(cell)
                except (ConfigError, SchedulerUnavailable) as error:
                    LOG.warning("Cannot discover the hosts of %s: %s", cell, error)
        return self._interval

    def _discover(self, cell: CellMapping) -> None:
        database = self._databases.of(cell)
        is_new = (sa.func.coalesce(_node.mapped, 0) == 0) & (_node.deleted == 0)
        with database.connect() as connection:
            hosts = set(connection.scalars(sa.select(_node.host).where(is_new)))
        if mapped := self._map(hosts, cell):
            # `updated_at` is left alone, because the bridge reads it as the time when the node last
            # saved its usage.
            mark = tables.compute_nodes.update().where(is_new, _node.host.in_(mapped))
            with database.connect() as connection:
                connection.execute(mark.values(mapped=1))

    def _map(self, hosts: Set[str], cell: CellMapping) -> list[str]:
        """Creates a mapping for each host that has none, and returns those hosts."""
        mapped = []
        with self._databases.api.connect() as api:
            for host in queries.unmapped_among(api, hosts):
                row = {"host": host, "cell_id": cell.id, "created_at": db_time(time.time())}
                try:
                    api.execute(tables.host_mappings.insert().values(row))
                except sa.exc.IntegrityError:
                    continue  # Another process has just mapped the host.
                LOG.info("Mapped host %s to %s", host, cell)
                mapped.append(host)
        return mapped
