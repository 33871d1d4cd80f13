"""Builds the bridge's threads from its options."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial

from oslo_config import cfg

from scheduler_worker.client import Client
from scheduler_worker.model.bridge import Heartbeat
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.openstack.bridge import service_record, servicegroup
from scheduler_worker.openstack.bridge.bridge import Bridge
from scheduler_worker.openstack.bridge.builds import BuildStatusEndpoint
from scheduler_worker.openstack.bridge.databases import Databases
from scheduler_worker.openstack.bridge.discovery import HostDiscovery
from scheduler_worker.openstack.bridge.load import LoadReader
from scheduler_worker.openstack.bridge.nova_decisions import NovaDecisionEndpoint
from scheduler_worker.openstack.bridge.periodic import PeriodicTask
from scheduler_worker.openstack.bridge.publisher import BridgePublisher
from scheduler_worker.openstack.placement.api import Placement

LOG = logging.getLogger(__name__)


def assemble(conf: cfg.ConfigOpts, on_beat: Callable[[Heartbeat], None]) -> list[PeriodicTask]:
    """Returns the tasks, which the caller must start. Raises ConfigError."""
    databases, group = Databases(conf), servicegroup.load(conf)
    publisher = BridgePublisher(conf)
    load = LoadReader(conf, publisher) if conf.load.prometheus_url else None
    bridge = Bridge(conf, databases, group, publisher, on_beat, load)
    with contextlib.suppress(SchedulerUnavailable):  # The tasks wait for an outage to end.
        databases.api.check_schema()
    endpoints = [
        NovaDecisionEndpoint(Placement(conf), databases, bridge.key_of),
        BuildStatusEndpoint(databases),
    ]
    start_answering = partial(publisher.serve_queries, endpoints, bridge.name)
    tasks = [
        PeriodicTask("publish the cloud's state", bridge.step),
        # This task ends as soon as it has reached the broker and started the RPC server.
        PeriodicTask("tell workers what became of requests", start_answering),
        *([load.task] if load else []),
    ]
    # The other tasks write to Nova's databases, which shadow mode must leave alone.
    if conf.scheduler.shadow:
        return tasks
    if databases.main is None:
        LOG.warning("Without [database] connection there is no service record or host discovery")
        return tasks
    # Workers on another topic answer no conductor, so the record is left to Nova's own scheduler.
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
