"""Builds the scheduler and its RPC endpoints from the options."""

import functools
import time
from collections.abc import Callable
from typing import Any

from oslo_config import cfg

from scheduler_worker.cmd.config_check import log_findings
from scheduler_worker.cmd.worker.http import listen_address
from scheduler_worker.conf.worker import ledger_url
from scheduler_worker.engine.rehearsal import rehearse
from scheduler_worker.model.decision import Decision, Select
from scheduler_worker.model.errors import outcome_of, result_of
from scheduler_worker.model.request import Request
from scheduler_worker.openstack import notifications
from scheduler_worker.openstack.nova_plugins.resolver import stop_plugins
from scheduler_worker.service.api.batch import BatchApi
from scheduler_worker.service.api.classic import SchedulerApi2, SchedulerApi3
from scheduler_worker.service.api.holds import HoldsApi
from scheduler_worker.service.api.nova_api import BaseApi, SchedulerApi
from scheduler_worker.service.api.operations import OperationsApi
from scheduler_worker.service.api.reports import FleetApi, ReportApi
from scheduler_worker.service.configuration import cache_settings, load_engine, request_reader
from scheduler_worker.service.history.recorder import History
from scheduler_worker.service.holds import Holds
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.monitoring.journal import Journal
from scheduler_worker.service.nova.wrap import check_config, wrap
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.service.shadow import Shadow, check_shadow_config, turn_away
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


_SMALL = {"vcpus": 1, "memory_mb": 512, "root_gb": 1}
_REHEARSED = (
    {"flavor": _SMALL, "image": {"properties": {"hw_architecture": "x86_64"}}},
    {"flavor": _SMALL, "instance_group": {"uuid": "rehearsal", "policy": "anti-affinity"}},
    {"flavor": _SMALL | {"extra_specs": {"hw:cpu_policy": "dedicated"}}},
)


def _decided(outcome: Decision | Exception) -> Select:
    return lambda request: result_of(outcome)


def check_ledger(conf: cfg.ConfigOpts) -> None:
    Ledger(ledger_url(conf))  # which does not connect yet


class Assembly:
    """The endpoint lists keep their identity across a reload, which replaces their contents."""

    def __init__(self, conf: cfg.ConfigOpts, describe: Callable[[], dict[str, Any]]) -> None:
        self._conf = conf
        self._describe = describe
        self._notifications = notifications.Notifications(conf)
        ledger = Ledger(ledger_url(conf), conf.ledger.timeout, conf.scheduler.shadow)
        self.scheduler = Scheduler(
            load_engine(conf), cache_settings(conf), ledger, conf.ledger.timeout
        )
        self.journal = Journal(self.scheduler)
        self.history = History(conf, self.journal.metrics.registry, self.scheduler)
        log_findings(conf, self.scheduler.engine)
        self.report_endpoints: list[object] = [ReportApi(self.scheduler), FleetApi(self.scheduler)]
        if ledger.is_sqlite:
            ledger.migrate()
        self.shadow = None
        if conf.scheduler.shadow:
            registry = self.journal.metrics.registry
            self.shadow = Shadow(conf, self.scheduler, self.history.archive, registry)
            self.report_endpoints = list(map(self.shadow.in_order, self.report_endpoints))
        self.endpoints = self._endpoints(conf)

    def reload(self, conf: cfg.ConfigOpts) -> None:
        """Take up new plug-ins and settings, all or none, and keep the cache."""
        engine, settings, endpoints = (
            load_engine(conf),
            cache_settings(conf),
            self._endpoints(conf),
        )
        self.scheduler.configure(engine, settings)
        self.endpoints[: len(endpoints)] = endpoints
        self.history.configure(conf)
        stop_plugins(self._conf)
        self._conf = conf
        log_findings(conf, engine)

    def rehearse(self) -> None:
        reader, engine = request_reader(self._conf), self.scheduler.engine
        requests = [reader.read(spec, None) for spec in _REHEARSED]
        self.scheduler.owner.run(functools.partial(rehearse, engine, requests))

    def close(self) -> None:
        self.scheduler.ledger.close()
        stop_plugins(self._conf)

    def _endpoints(self, conf: cfg.ConfigOpts) -> list[object]:
        scheduler, reader = self.scheduler, request_reader(conf)
        inspector = Inspector(scheduler)

        def recorded(select: Select, since: float | None = None) -> Select:
            return self.journal.wrap(self.history.wrap(select), inspector, since)

        def select_many(requests: list[Request]) -> list[Decision | Exception]:
            if self.shadow or scheduler.allocator or scheduler.bridges.are_expected:
                # Each may have to wait for Nova, which no transaction can.
                return [outcome_of(select, request) for request in requests]
            since, prepared = time.perf_counter(), list(map(self.history.prepared, requests))
            return [
                outcome_of(recorded(self._notifications.wrap(_decided(outcome)), since), request)
                for request, outcome in zip(prepared, scheduler.select_many(prepared), strict=True)
            ]

        if self.shadow:
            self.shadow.configure(conf, reader, recorded)
            select: Select = turn_away
        else:
            select = recorded(self._notifications.wrap(wrap(conf, scheduler)))
        return [
            SchedulerApi(scheduler, select, reader, conf.filter_scheduler.track_instance_changes),
            SchedulerApi3(select, reader),
            SchedulerApi2(select, reader),
            OperationsApi(
                scheduler,
                reader,
                inspector,
                self.journal.refused_request,
                self._describe,
                self.history,
            ),
            HoldsApi(Holds(scheduler, inspector), reader),
            BatchApi(select_many, reader),
            BaseApi(),
            *([self.shadow.api] if self.shadow else []),
            *self.report_endpoints,
        ]
