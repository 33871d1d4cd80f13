"""What the options say, as the objects that a worker and `scheduler-manage` both work with."""

import functools
import random
from typing import NamedTuple

from oslo_config import cfg

from scheduler_worker.bus.wire.guest_pci import parse_pci_aliases
from scheduler_worker.bus.wire.instances import request_of
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.conf.worker import DEFAULT_RATIOS
from scheduler_worker.engine.catalogue import Resolver
from scheduler_worker.engine.engine import Engine, build_engine
from scheduler_worker.engine.filters.pool_files import read_host_types
from scheduler_worker.model.load import DIGITS, LoadSettings
from scheduler_worker.model.spec import Spec
from scheduler_worker.openstack.nova_plugins.resolver import plugin_resolver, worker_resolvers
from scheduler_worker.planning.failover.check import FailoverCheck
from scheduler_worker.planning.failover.kinds import Judge
from scheduler_worker.service.redaction import Redactor, host_keys
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.fleet.settings import CacheSettings


class Configuration(NamedTuple):
    """All that a `Scheduler` takes from the options. A reload replaces it whole."""

    # Only the owner of the cache runs this engine's plug-ins.
    engine: Engine
    # An equal engine, with plug-in objects of its own, for the thread that works on snapshots.
    snapshot_engine: Engine
    cache_settings: CacheSettings


def load_configuration(conf: cfg.ConfigOpts) -> Configuration:
    """Raises ConfigError."""
    with worker_resolvers(conf) as (for_the_owner, for_snapshots):
        engine = whole_engine(conf, resolve=for_the_owner)
        snapshot_engine = whole_engine(conf, resolve=for_snapshots)
    return Configuration(engine, snapshot_engine, cache_settings(conf))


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
        zones_from_placement=conf.scheduler.query_placement_for_availability_zone,
        pack_numa_cells=conf.compute.packing_host_numa_cells_allocation_strategy,
        host_types=read_host_types(conf.dynamic_aggregates.host_types_file),
        release_when_empty=conf.dynamic_aggregates.release_when_empty,
        load=LoadSettings(
            stale_after=conf.load.stale_after,
            average_over=conf.load.average_over,
            hot=round(conf.load.hot_percent / 100, DIGITS),
            hot_for=conf.load.hot_for,
            source_margin=conf.load.source_margin_percent / 100,
            target_margin=conf.load.target_margin_percent / 100,
            cool_down=conf.load.cool_down,
            busy_per_new_vcpu=conf.load.new_instance_percent / 100,
        ),
    )


def request_reader(conf: cfg.ConfigOpts) -> RequestReader:
    return RequestReader(
        parse_pci_aliases(conf.pci.alias), not conf.workarounds.disable_fallback_pcpu_query
    )


def load_engine(conf: cfg.ConfigOpts, rng: random.Random | None = None) -> Engine:
    """An engine for a command. Plug-ins that were written for Nova run in a child process."""
    with plugin_resolver(conf) as resolve:
        return whole_engine(conf, rng, resolve)


def whole_engine(
    conf: cfg.ConfigOpts, rng: random.Random | None = None, resolve: Resolver | None = None
) -> Engine:
    """Builds an engine that has the step `failover` too, if `[failover] scope` is set."""
    engine = build_engine(conf, rng, resolve)
    if not (scope := failover_scope(conf)):
        return engine

    def redact(spec: Spec, cache: HostCache) -> Spec:
        return Redactor(engine, lambda: host_keys(cache, 0)).stored_spec(spec)

    judge = failover_judge(conf, engine)
    return engine.with_last_check(FailoverCheck(scope, conf.failover.enforce, judge, redact))


def rules_of(engine: Engine) -> list[str]:
    """Names what most decides where an instance fits, so that two configs can be compared."""
    check = FailoverCheck.of(engine)
    reserve = [f"[failover] scope = {check.scope}"] if check and check.is_enforced else []
    return [*sorted(each.name for each in engine.filters), *reserve]


def failover_scope(conf: cfg.ConfigOpts) -> str:
    scope: str = (conf.failover.scope or "").strip()
    return "host" if scope.lower() == "host" else scope


def failover_judge(conf: cfg.ConfigOpts, engine: Engine) -> Judge:
    read_request = functools.partial(request_of, reader=request_reader(conf))
    return Judge(engine, read_request, conf.moves.may_read_tenant_keys)
