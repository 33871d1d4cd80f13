"""Sets up claiming in Placement, if the options ask for it.

Importing this module does not need keystoneauth, which is imported only when it will be used.
"""

import importlib.util
from typing import TYPE_CHECKING

from oslo_config import cfg

from scheduler_worker.conf.openstack import claims_in_placement, has_credentials
from scheduler_worker.model.errors import ConfigError, OptionFault
from scheduler_worker.service.scheduler import Scheduler

if TYPE_CHECKING:
    from scheduler_worker.service.nova.claims import PlacementClaims


def placement_claims(conf: cfg.ConfigOpts, scheduler: Scheduler) -> "PlacementClaims | None":
    """None if the worker is not to claim in Placement. Raises ConfigError."""
    check_config(conf)
    if not claims_in_placement(conf):
        return None

    from scheduler_worker.openstack.placement.api import Placement
    from scheduler_worker.openstack.placement.neutron import NetworkPrefilter
    from scheduler_worker.service.nova.claims import PlacementClaims

    placement = Placement(conf)
    networks = NetworkPrefilter(conf, placement) if has_credentials(conf, "neutron") else None
    return PlacementClaims(conf, placement, scheduler, networks)


def check_config(conf: cfg.ConfigOpts) -> None:
    """Raises ConfigError. Opens no connection."""
    uses_placement = claims_in_placement(conf)
    if conf.scheduler.query_placement_for_routed_network_aggregates and not (
        uses_placement and has_credentials(conf, "neutron")
    ):
        raise ConfigError(
            OptionFault(
                "scheduler",
                "query_placement_for_routed_network_aggregates",
                "needs [ledger] claim_in_placement and [neutron] auth_type",
            )
        )
    if uses_placement:
        if importlib.util.find_spec("keystoneauth1") is None:
            raise ConfigError("claiming in Placement needs scheduler-worker[openstack] installed")
        from scheduler_worker.openstack.placement.api import Placement

        Placement(conf)
