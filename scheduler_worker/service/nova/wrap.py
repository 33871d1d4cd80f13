"""What the worker needs to stand in for nova-scheduler.

Importing this does not need keystoneauth, which is imported when the options call for it.
"""

import importlib.util

from oslo_config import cfg

from scheduler_worker.conf.openstack import claims_in_placement, has_credentials
from scheduler_worker.model.decision import Decision, Select
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.model.request import Request
from scheduler_worker.service.nova.freshness import refreshing
from scheduler_worker.service.scheduler import Scheduler


def wrap(conf: cfg.ConfigOpts, scheduler: Scheduler) -> Select:
    """`scheduler.select`, inside the pre-filters and Placement claims."""
    check_config(conf)
    if not claims_in_placement(conf):
        scheduler.allocator = None
        return refreshing(scheduler.select, scheduler.bridges)
    return _claiming(conf, scheduler)


def check_config(conf: cfg.ConfigOpts) -> None:
    """Raises ConfigError. Opens no connection."""
    uses_placement = claims_in_placement(conf)
    if conf.scheduler.query_placement_for_routed_network_aggregates and not (
        uses_placement and has_credentials(conf, "neutron")
    ):
        raise ConfigError(
            "[scheduler] query_placement_for_routed_network_aggregates: needs "
            "[ledger] claim_in_placement and [neutron] auth_type"
        )
    if uses_placement:
        if importlib.util.find_spec("keystoneauth1") is None:
            raise ConfigError("claiming in Placement needs scheduler-worker[openstack] installed")
        from scheduler_worker.openstack.placement.api import Placement

        Placement(conf)


def _claiming(conf: cfg.ConfigOpts, scheduler: Scheduler) -> Select:
    from scheduler_worker.openstack.placement.api import Placement
    from scheduler_worker.openstack.placement.neutron import NetworkPrefilter
    from scheduler_worker.service.nova.claims import PlacementClaims

    placement = Placement(conf)
    claims = PlacementClaims(conf, placement, scheduler)
    with_networks = NetworkPrefilter(conf, placement) if has_credentials(conf, "neutron") else None

    def select(request: Request) -> Decision:
        narrowed = scheduler.owner.run(
            lambda cache, now: scheduler.engine.prefilter(request, cache)
        )
        return claims.select(with_networks(narrowed) if with_networks else narrowed)

    return refreshing(select, scheduler.bridges, claims.audit.run)
