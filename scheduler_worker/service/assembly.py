"""Builds the scheduler and its RPC endpoints from the options."""

import functools
import random
from collections.abc import Callable
from typing import Any

from oslo_config import cfg

from scheduler_worker import openstack
from scheduler_worker.conf.worker import DEFAULT_RATIOS, ledger_url
from scheduler_worker.engine.driver import Driver, load_driver
from scheduler_worker.filters.pool_files import read_host_types
from scheduler_worker.hosts.settings import CacheSettings
from scheduler_worker.ledger import Ledger
from scheduler_worker.monitoring.http import listen_address
from scheduler_worker.monitoring.journal import Journal
from scheduler_worker.openstack import notifications
from scheduler_worker.rpc.endpoints.classic import SchedulerApi2, SchedulerApi3
from scheduler_worker.rpc.endpoints.nova_api import BaseApi, SchedulerApi
from scheduler_worker.rpc.endpoints.operations import OperationsApi
from scheduler_worker.rpc.endpoints.reports import FleetApi, ReportApi
from scheduler_worker.service.config_check import log_findings
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.wire.hardware import parse_pci_aliases
from scheduler_worker.wire.request import RequestReader


def cache_settings(conf: cfg.ConfigOpts) -> CacheSettings:
    cpu, ram, disk = (
        conf[f"{resource}_allocation_ratio"] or default
        for resource, default in DEFAULT_RATIOS.items()
    )
    return CacheSettings(
        stale_after=conf.host_cache.stale_after,
        forget_after=conf.host_cache.forget_after,
        claim_ttl=conf.ledger.claim_ttl,
        cpu_allocation_ratio=cpu,
        ram_allocation_ratio=ram,
        disk_allocation_ratio=disk,
        default_zone=conf.default_availability_zone,
        pack_numa_cells=conf.compute.packing_host_numa_cells_allocation_strategy,
        host_types=read_host_types(conf.dynamic_aggregates.host_types_file),
        release_when_empty=conf.dynamic_aggregates.release_when_empty,
    )


def request_reader(conf: cfg.ConfigOpts) -> RequestReader:
    return RequestReader(
        parse_pci_aliases(conf.pci.alias), not conf.workarounds.disable_fallback_pcpu_query
    )


def build_driver(conf: cfg.ConfigOpts, rng: random.Random | None = None) -> Driver:
    return load_driver(conf, rng, resolve=functools.partial(openstack.import_plugin, conf))


# Pass these to `conf.load`, so that one message names every fault.
CONFIG_CHECKS = (
    cache_settings,
    request_reader,
    build_driver,
    openstack.check_config,
    notifications.check_config,
    listen_address,
)


class Assembly:
    """The endpoint lists keep their identity across a reload, which replaces their contents."""

    def __init__(self, conf: cfg.ConfigOpts, describe: Callable[[], dict[str, Any]]) -> None:
        self._describe = describe
        self._notifications = notifications.Notifications(conf)
        ledger = Ledger(ledger_url(conf), conf.ledger.timeout)
        self.scheduler = Scheduler(
            build_driver(conf), cache_settings(conf), ledger, conf.ledger.timeout
        )
        self.journal = Journal(self.scheduler)
        log_findings(conf, self.scheduler.driver)
        self.report_endpoints: list[object] = [ReportApi(self.scheduler), FleetApi(self.scheduler)]
        self.endpoints = self._endpoints(conf)
        if ledger.is_sqlite:
            ledger.migrate()

    def reload(self, conf: cfg.ConfigOpts) -> None:
        """Take up new plug-ins and settings, all or none, and keep the cache."""
        driver, settings, endpoints = (
            build_driver(conf),
            cache_settings(conf),
            self._endpoints(conf),
        )
        self.scheduler.configure(driver, settings)
        self.endpoints[: len(endpoints)] = endpoints
        log_findings(conf, driver)

    def close(self) -> None:
        self.scheduler.ledger.close()

    def _endpoints(self, conf: cfg.ConfigOpts) -> list[object]:
        scheduler, reader = self.scheduler, request_reader(conf)
        inspector = Inspector(scheduler, functools.partial(openstack.prefilter, conf))
        select = self._notifications.wrap(openstack.wrap(conf, scheduler))
        select = self.journal.wrap(select, inspector)
        return [
            SchedulerApi(scheduler, select, reader, conf.filter_scheduler.track_instance_changes),
            SchedulerApi3(select, reader),
            SchedulerApi2(select, reader),
            OperationsApi(
                scheduler, reader, inspector, self.journal.refused_request, self._describe
            ),
            BaseApi(),
            *self.report_endpoints,
        ]
