"""Steers new instances away from the hosts that a maintenance run has yet to empty."""

from scheduler_worker.engine.filters.base import Check
from scheduler_worker.engine.filters.steering import PrefersNodes
from scheduler_worker.plugin import Mask, Request, Search


class MaintenanceCheck(Check, PrefersNodes):
    """It refuses no host. An instance that it steers elsewhere is spared a migration."""

    name = "maintenance"
    # Sparing a migration is not worth the wrong slot of a hold, a spare host or the reserve.
    preference_order = 3

    def applies(self, request: Request) -> bool:
        # A preference outranks the weighers, and it is they that keep a soft group policy.
        has_soft_rule = request.group is not None and request.group.policy.is_soft
        return request.is_during_maintenance and not has_soft_rule

    def mask(self, search: Search) -> Mask:
        return search.candidates

    def preference(self, search: Search) -> Mask:
        unfinished = search.cache.maintenance.unfinished_nodes()
        return search.candidates if unfinished is None else ~unfinished
