"""The checks that run whichever filters are enabled, in the order in which they run.

To add a check, write a subclass of `Check` in this file and put it in `CHECKS`. Nothing else has to
know of it: calls, holds, `explain`, `capacity` and plans all get their steps from here. This check
would keep every instance off the hosts that have a certain trait::

    from scheduler_worker.plugin import Mask, Search

    class QuarantineCheck(Check):
        name = "quarantine"
        objection = "is in quarantine"

        def mask(self, search: Search) -> Mask:
            return search.fleet.by_traits.judge(self.name, lambda x: "CUSTOM_QUARANTINE" not in x)

`judge` keeps its verdicts under its first argument, so that must include whatever the function
reads from the request. `Check` says what else to set. The built-in checks are in `filters/`, next
to the filters that they share code with.
"""

import functools
from collections.abc import Sequence

from scheduler_worker.engine.filters import destination, inventory
from scheduler_worker.engine.filters.base import Check
from scheduler_worker.engine.filters.group_scope import GroupScopeCheck
from scheduler_worker.engine.filters.maintenance import MaintenanceCheck
from scheduler_worker.engine.filters.pools import PoolCheck
from scheduler_worker.engine.filters.providers import ProviderCheck
from scheduler_worker.engine.guard import applicable
from scheduler_worker.engine.holds.checks import HeldHardwareCheck, SlotCheck, StackCheck
from scheduler_worker.plugin import Filter, Request

# A refusal blames the step that removed the last node, so the checks of where a request may go come
# before the checks of whether there is room.
CHECKS: tuple[Check, ...] = (
    GroupScopeCheck(),
    destination.RequestedHostCheck(),
    destination.IgnoredHostsCheck(),
    destination.ForcedHostsCheck(),
    destination.NovaCellCheck(),
    destination.ZoneCheck(),
    destination.AggregateCheck(),
    destination.PlacementCheck(),
    inventory.TraitCheck(),
    inventory.OpenNodeCheck(),
    MaintenanceCheck(),
)
_HOLD_CHECKS = (SlotCheck(), StackCheck(), HeldHardwareCheck())
_PROVIDER_CHECKS = (ProviderCheck(), PoolCheck())


def checks_for(request: Request, filters: Sequence[Filter]) -> list[Filter]:
    """Returns the checks that apply to the request, in order. The `filters` run after them."""
    checks: list[Filter] = applicable(CHECKS, request)
    if request.hold_terms:
        checks += applicable(_HOLD_CHECKS, request)
    resources = request.demand.on_node(True) | request.demand.on_node(False)
    checks += resource_checks(tuple(resources), tuple(filters))
    checks += applicable(_PROVIDER_CHECKS, request)
    return checks


@functools.lru_cache(maxsize=64)
def resource_checks(
    resources: Sequence[str], filters: Sequence[Filter]
) -> Sequence[inventory.ResourceCheck]:
    """Returns a check for each resource class.

    If an enabled filter takes a resource's allocation ratio from aggregates, so does the check.
    """
    keys = {
        each.resource: each.ratio_key
        for each in filters
        if isinstance(each, inventory.ResourceFilter) and each.ratio_key
    }
    return [inventory.ResourceCheck(resource, keys.get(resource)) for resource in resources]
