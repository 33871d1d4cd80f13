"""What nova-scheduler does besides scheduling."""

import logging
import time
from typing import Any

import nova.conf
import nova.context
from nova import exception, objects, servicegroup
from nova.objects import host_mapping
from nova.objects.service import SERVICE_VERSION

LOG = logging.getLogger(__name__)

BINARY = "nova-scheduler"


class Duties:
    def __init__(self) -> None:
        self._conf = nova.conf.CONF
        self._discovery_interval: int = self._conf.scheduler.discover_hosts_in_cells_interval
        self._reported_at = self._discovered_at = -float("inf")
        periods = self._conf.report_interval, self._discovery_interval
        self._pause: float = min((period for period in periods if period > 0), default=60)

    def perform(self) -> float:
        """Do what is due. Returns the seconds until the next call."""
        context, now = nova.context.get_admin_context(), time.monotonic()
        if now - self._reported_at >= self._conf.report_interval:
            self._report_state(context)
            self._reported_at = now
        if 0 < self._discovery_interval <= now - self._discovered_at and self._leads(context):
            self._discovered_at = now
            _discover_hosts(context)
        return self._pause

    def _report_state(self, context: Any) -> None:
        """Keep the record that `openstack compute service list` shows, the one Nova itself used."""
        host = self._conf.host
        service = objects.Service.get_by_host_and_binary(context, host, BINARY)
        if service is None:
            service = objects.Service(
                context, host=host, binary=BINARY, topic="scheduler", report_count=0
            )
            service.create()
        if service.version != SERVICE_VERSION:
            service.version = SERVICE_VERSION
        service.report_count += 1
        service.save()

    def _leads(self, context: Any) -> bool:
        """Of the live schedulers, be they Nova's or bridges, the first by name discovers."""
        is_up = servicegroup.API().service_is_up
        peers = objects.ServiceList.get_by_binary(context, BINARY)
        return not any(peer.host < self._conf.host and is_up(peer) for peer in peers)


def _discover_hosts(context: Any) -> None:
    """A cell at a time, so that one that fails does not hide the hosts of the rest."""
    for cell in objects.CellMappingList.get_all(context):
        try:
            for mapping in host_mapping.discover_hosts(context, cell_uuid=cell.uuid):
                LOG.info("Mapped host %s to cell %s", mapping.host, cell.identity)
        except exception.HostMappingExists:
            LOG.debug("Something else is mapping the hosts of cell %s too", cell.identity)
        except Exception as error:
            LOG.warning("Cannot discover the hosts of cell %s: %s", cell.identity, error)
