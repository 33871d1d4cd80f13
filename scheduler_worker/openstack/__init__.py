"""What the worker needs to stand in for nova-scheduler.

Importing this needs neither keystoneauth nor Nova; each is imported when the options call for it.
"""

import importlib.util
import pkgutil
from typing import Any

from oslo_config import cfg

from scheduler_worker.conf.openstack import claims_in_placement
from scheduler_worker.model.decision import Decision, Select
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.model.request import Request
from scheduler_worker.openstack.nova_runtime import load_nova
from scheduler_worker.openstack.prefilters import prefilter
from scheduler_worker.service.scheduler import Scheduler

__all__ = ["check_config", "import_plugin", "prefilter", "wrap"]


def wrap(conf: cfg.ConfigOpts, scheduler: Scheduler) -> Select:
    """`scheduler.select`, inside the pre-filters and Placement claims."""
    check_config(conf)
    select = _claiming(conf, scheduler) if claims_in_placement(conf) else scheduler.select

    def filter_and_select(request: Request) -> Decision:
        with scheduler.reading() as cache:
            request = prefilter(conf, request, cache)
        return select(request)

    return filter_and_select


def check_config(conf: cfg.ConfigOpts) -> None:
    """Raises ConfigError. Opens no connection."""
    uses_placement = claims_in_placement(conf)
    if conf.scheduler.query_placement_for_routed_network_aggregates and not (
        uses_placement and conf.neutron.auth_type
    ):
        raise ConfigError(
            "[scheduler] query_placement_for_routed_network_aggregates: needs "
            "[ledger] claim_in_placement and [neutron] auth_type"
        )
    if uses_placement:
        if importlib.util.find_spec("keystoneauth1") is None:
            raise ConfigError("claiming in Placement needs scheduler-worker[openstack] installed")
        from scheduler_worker.openstack.placement import Placement

        Placement(conf)


def import_plugin(conf: cfg.ConfigOpts, dotted_path: str) -> Any:
    """The object at this path, wrapped as one of our plug-ins if it is one of Nova's."""
    if importlib.util.find_spec("nova") is None:
        return pkgutil.resolve_name(dotted_path)
    load_nova(conf)
    from scheduler_worker.openstack.nova_plugins import adapt

    found = pkgutil.resolve_name(dotted_path)
    return adapt(found) or found


def _claiming(conf: cfg.ConfigOpts, scheduler: Scheduler) -> Select:
    from scheduler_worker.openstack.claims import PlacementClaims
    from scheduler_worker.openstack.neutron import NetworkPrefilter
    from scheduler_worker.openstack.placement import Placement

    placement = Placement(conf)
    claims = PlacementClaims(conf, placement, scheduler)
    if not conf.neutron.auth_type:
        return claims.select
    with_networks = NetworkPrefilter(conf, placement)
    return lambda request: claims.select(with_networks(request))
