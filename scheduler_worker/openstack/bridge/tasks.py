"""Puts a bridge together from its options."""

import contextlib
import logging
from functools import partial

from oslo_config import cfg

from scheduler_worker.client import Client
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.openstack.bridge import service_record, servicegroup
from scheduler_worker.openstack.bridge.bridge import Bridge
from scheduler_worker.openstack.bridge.builds import Builds
from scheduler_worker.openstack.bridge.databases import Databases
from scheduler_worker.openstack.bridge.discovery import HostDiscovery
from scheduler_worker.openstack.bridge.link import Link
from scheduler_worker.openstack.bridge.outcomes import Outcomes
from scheduler_worker.openstack.bridge.periodic import PeriodicTask
from scheduler_worker.openstack.placement.api import Placement

LOG = logging.getLogger(__name__)


def assemble(conf: cfg.ConfigOpts) -> list[PeriodicTask]:
    """The tasks, yet to be started. Raises ConfigError."""
    databases, group = Databases(conf), servicegroup.load(conf)
    bridge = Bridge(conf, databases, group, link := Link(conf))
    with contextlib.suppress(SchedulerUnavailable):  # the tasks wait out an outage
        databases.api.check_schema()
    tasks = [PeriodicTask("publish the cloud's state", bridge.step)]

    def serve_outcomes() -> float:
        outcomes = Outcomes(Placement(conf), databases, bridge.key_of)
        link.serve_outcomes([outcomes, Builds(databases)], f"nova-bridge.{conf.host}")
        answering.stop()
        return 0

    tasks.append(answering := PeriodicTask("tell workers what became of requests", serve_outcomes))
    if conf.scheduler.shadow:  # all the rest writes to Nova's databases
        return tasks
    if databases.main is None:
        LOG.warning("Without [database] connection there is no service record or host discovery")
        return tasks
    # Workers on another topic answer no conductor, and the record may be nova-scheduler's own.
    if conf.report_interval > 0 and conf.scheduler.topic == service_record.TOPIC:
        # Unlike `ping`, `status` is not answered by a nova-scheduler on the same topic.
        call_worker = Client(conf, timeout=conf.report_interval).status
        record = service_record.ServiceRecord(conf, databases.main, group, call_worker)
        tasks += [
            PeriodicTask("learn the service version", partial(record.learn_version, databases)),
            PeriodicTask("keep the nova-scheduler service up", record.beat, conf.report_interval),
        ]
    if conf.scheduler.discover_hosts_in_cells_interval > 0:
        peers = partial(service_record.live_schedulers, databases.main, group)
        tasks.append(PeriodicTask("discover hosts", HostDiscovery(conf, databases, peers).run))
    return tasks
