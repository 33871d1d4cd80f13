"""Builds the scheduler and its RPC endpoints from the options."""

import threading
from collections.abc import Callable
from typing import Any

from oslo_config import cfg
from oslo_messaging.rpc.dispatcher import PingEndpoint

from scheduler_worker.cmd.config_check import log_findings
from scheduler_worker.cmd.worker.http import listen_address
from scheduler_worker.conf.worker import ledger_url
from scheduler_worker.openstack import notifications
from scheduler_worker.openstack.nova_plugins.resolver import stop_plugins
from scheduler_worker.service.api.batch import BatchApi
from scheduler_worker.service.api.claims import ClaimsApi
from scheduler_worker.service.api.classic import SchedulerApi2, SchedulerApi3
from scheduler_worker.service.api.holds import HoldsApi
from scheduler_worker.service.api.maintenance import MaintenanceApi
from scheduler_worker.service.api.nova_api import BaseApi, SchedulerApi
from scheduler_worker.service.api.operations import AggregatesApi, ExplainApi, ListingApi, StatusApi
from scheduler_worker.service.api.reports import FleetApi, ReportApi
from scheduler_worker.service.configuration import (
    cache_settings,
    load_configuration,
    load_engine,
    request_reader,
)
from scheduler_worker.service.export import Exports
from scheduler_worker.service.history.recorder import History
from scheduler_worker.service.holds.operations import Holds
from scheduler_worker.service.holds.upkeep import HoldUpkeep
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.listings import Listings
from scheduler_worker.service.monitoring.journal import Journal
from scheduler_worker.service.nova.bridges import AskBridges
from scheduler_worker.service.nova.setup import check_config, placement_claims
from scheduler_worker.service.observers import Observers
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.service.select import Selector
from scheduler_worker.service.shadow import Shadow, check_shadow_config
from scheduler_worker.storage.ledger import Ledger

# Pass these to `conf.load`, so that one message names every fault.
CONFIG_CHECKS = (
    cache_settings,
    request_reader,
    load_engine,
    check_config,
    notifications.check_config,
    listen_address,
    check_shadow_config,
)

# These requests are rehearsed before the first call, to build the columns that most calls need.
_SMALL = {"vcpus": 1, "memory_mb": 512, "root_gb": 1}
_REHEARSED = (
    {"flavor": _SMALL, "image": {"properties": {"hw_architecture": "x86_64"}}},
    {"flavor": _SMALL, "instance_group": {"uuid": "rehearsal", "policy": "anti-affinity"}},
    {"flavor": _SMALL | {"extra_specs": {"hw:cpu_policy": "dedicated"}}},
)


def check_ledger(conf: cfg.ConfigOpts) -> None:
    """Raises ConfigError if the ledger's URL is bad. Opens no connection."""
    Ledger(ledger_url(conf))


class Assembly:
    """The service, with no broker. The arguments are what it needs from the worker around it.

    `describe` adds to the answer to `status`. Only a shadow reads `is_warm` and `stands_by`.
    """

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        ask_bridges: AskBridges,
        describe: Callable[[], dict[str, Any]],
        is_warm: threading.Event,
        stands_by: Callable[[], bool],
    ) -> None:
        self._conf = conf
        self._describe = describe
        self._is_shadow: bool = conf.scheduler.shadow
        notifier = notifications.Notifications(conf)
        ledger = Ledger(ledger_url(conf), conf.ledger.timeout, self._is_shadow)
        self.scheduler = scheduler = Scheduler(
            load_configuration(conf), ledger, ask_bridges, conf.ledger.timeout
        )
        self._inspector = Inspector(scheduler)
        self.hold_upkeep = HoldUpkeep(scheduler, self._inspector)
        self._listings = Listings(scheduler, self._inspector)
        self.exports = Exports(scheduler, self._inspector)
        self.journal = Journal(scheduler, self._inspector)
        self.history = History(conf, self.journal.metrics.registry, scheduler)
        self._observers = Observers(
            self.journal, self.history, None if self._is_shadow else notifier
        )
        log_findings(conf, scheduler.engine)
        if ledger.is_sqlite:
            ledger.migrate()
        self._selector = self._new_selector(conf)

        casts: list[object] = [ReportApi(scheduler), FleetApi(scheduler)]
        self.shadow = None
        if self._is_shadow:
            self.shadow = Shadow(conf, self._selector, self.history.archive, is_warm, stands_by)
            casts = list(map(self.shadow.in_order, casts))
        # What is served on the topic of the reports, and on that of the calls.
        self.report_endpoints = (*casts, BaseApi())
        self.endpoints = self._new_endpoints(conf, self._selector)

    def reload(self, conf: cfg.ConfigOpts) -> None:
        """Take up new plug-ins and settings, all or none, and keep the cache.

        The caller must then give its server the new `endpoints`.
        """
        configuration, selector = load_configuration(conf), self._new_selector(conf)
        endpoints = self._new_endpoints(conf, selector)

        # Whatever could be wrong with the options has been found by now.
        self.scheduler.reconfigure(configuration)
        self.history.configure(conf)
        if self.shadow:
            self.shadow.reconfigure(conf)
        stop_plugins(self._conf)
        self._conf, self._selector, self.endpoints = conf, selector, endpoints
        log_findings(conf, configuration.engine)

    def rehearse(self) -> None:
        reader = request_reader(self._conf)
        self._inspector.rehearse([reader.read(spec, None) for spec in _REHEARSED])

    def keep_up(self) -> None:
        """One round of upkeep, for about every second. Raises SchedulerUnavailable."""
        self.exports.drop_abandoned()
        expired = self.scheduler.sync()
        if placement := self._selector.placement:
            placement.keep_up(expired)

    def close(self) -> None:
        self.scheduler.close()
        stop_plugins(self._conf)

    def _new_selector(self, conf: cfg.ConfigOpts) -> Selector:
        placement = None if self._is_shadow else placement_claims(conf, self.scheduler)
        return Selector(
            self.scheduler, self.hold_upkeep, self._observers, placement, self._is_shadow
        )

    def _new_endpoints(self, conf: cfg.ConfigOpts, selector: Selector) -> tuple[object, ...]:
        scheduler, reader = self.scheduler, request_reader(conf)
        return (
            SchedulerApi(scheduler, selector, reader, conf.filter_scheduler.track_instance_changes),
            SchedulerApi3(selector, reader),
            SchedulerApi2(selector, reader),
            BatchApi(selector, reader),
            ClaimsApi(scheduler, selector.placement),
            HoldsApi(Holds(scheduler, self._inspector, self.hold_upkeep), reader),
            StatusApi(scheduler, self._describe),
            ExplainApi(self._inspector, self.journal, self.history, reader),
            ListingApi(self._listings, self.exports),
            AggregatesApi(scheduler),
            MaintenanceApi(scheduler, self._inspector),
            PingEndpoint(),
            *([self.shadow.api] if self.shadow else []),
            *self.report_endpoints,
        )
