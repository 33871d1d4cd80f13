"""The steps that narrow the fleet for one request: always-on checks, then filters."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from scheduler_worker.engine.blame import blame, raise_for
from scheduler_worker.engine.shapes import checked_column, checked_mask
from scheduler_worker.filters import destination, inventory
from scheduler_worker.filters.base import Bond, Check, SteeringFilter
from scheduler_worker.filters.group_scope import GroupScopeCheck
from scheduler_worker.model.decision import Limits, Step
from scheduler_worker.model.records import Claim
from scheduler_worker.plugin import Column, Filter, HostState, Plugin, Request, Search

P = TypeVar("P", bound=Plugin)

_CHECKS: tuple[Check, ...] = (
    GroupScopeCheck(),
    destination.RequestedHostCheck(),
    destination.IgnoredHostsCheck(),
    destination.ForcedHostsCheck(),
    destination.CellCheck(),
    destination.ZoneCheck(),
    destination.AggregateCheck(),
    destination.PlacementCheck(),
    inventory.TraitCheck(),
    inventory.VacancyCheck(),
)
_NO_LIMITS = Limits()


def applicable(plugins: Iterable[P], request: Request) -> list[P]:
    found = []
    for plugin in plugins:
        try:
            if plugin.applies(request):
                found.append(plugin)
        except Exception as error:
            raise_for(plugin, error)
    return found


class Funnel:
    def __init__(self, request: Request, filters: Sequence[Filter], forcing_skips: bool = True):
        checks = [check for check in _CHECKS if check.applies(request)]
        checks += _resource_checks(request, filters)
        if request.is_rebuild:
            checks = [check for check in checks if check.run_on_rebuild]
            filters = [each for each in filters if each.run_on_rebuild]
        active = applicable(filters, request)
        self._amenders = [each for each in (*checks, *active) if isinstance(each, SteeringFilter)]
        if request.is_forced and forcing_skips:
            filters, active = [], []

        judges: dict[Filter, Filter] = {step: step for step in (*checks, *active)}
        for overseer in self._amenders:
            judges = {step: overseer.oversee(judge, request) for step, judge in judges.items()}

        # The steps that have a say, in order.
        self.steps: list[Filter] = list(judges.values())
        # These and the enabled filters that have none, which the record shows all the same.
        self._listed = [judges.get(step, step) for step in (*checks, *filters)]
        self._repeated = [step for step in self.steps if not step.once_per_request]
        self._steering = [each for each in active if isinstance(each, SteeringFilter)]

    def narrow(self, search: Search) -> list[Step]:
        """Cut `search.candidates` down, up to the step that leaves none. Returns the counts."""
        is_first = not search.picks
        counts = []
        left = int(np.count_nonzero(search.candidates))
        for step in self._listed if is_first else self._repeated:
            if not left:
                break
            before = left
            if not is_first or step in self.steps:
                try:
                    search.candidates = search.candidates & checked_mask(step.mask(search), search)
                except Exception as error:
                    raise_for(step, error)
                left = int(np.count_nonzero(search.candidates))
            counts.append(Step(step.name, before, left))
        return counts

    def without(self, dropped: Filter) -> "Funnel":
        """The same funnel less one step, to ask what would happen if it were not there."""
        funnel = copy.copy(self)
        for name, steps in vars(self).items():
            setattr(funnel, name, [step for step in steps if step is not dropped])
        return funnel

    def room(self, search: Search) -> Column:
        """How many instances each candidate can take, by the tightest step."""
        room = np.where(search.candidates, np.inf, 0.0)
        for step in self._repeated:
            with blame(step):
                np.minimum(room, checked_column(step.capacity(search), search), out=room)
        return room

    def refusal(self, counts: Sequence[Step], search: Search) -> str:
        """Why no node is left, for the tenant. The cause comes first, as Nova cuts long faults."""
        opening = "There are not enough hosts available."
        if not counts:
            return f"{opening} No host has reported to the scheduler."
        last = counts[-1]
        culprit = next(step for step in self.steps if step.name == last.name)
        with blame(culprit):
            requirement = culprit.requirement(search.request)
        total = len(search.request.instance_uuids)
        narrowing = [f"{step.name} {step.after}" for step in counts if step.after < step.before]
        return "".join(
            [
                f"{opening} {last.name} removed the last ",
                "host" if last.before == 1 else f"{last.before} hosts",
                f" for instance {len(search.picks) + 1} of {total}" if total > 1 else "",
                f" (needs {requirement})" if requirement else "",
                f". Hosts left: {counts[0].before} at first, {', '.join(narrowing)}.",
            ]
        )

    # What the steering filters add

    def bonds(self, search: Search) -> list[tuple[SteeringFilter, Bond]]:
        steering = (step for step in self.steps if isinstance(step, SteeringFilter))
        return [(step, bond) for step in steering for bond in step.bonds(search)]

    def limits(self, host: HostState, search: Search) -> Limits:
        fields: dict[str, Any] = {}
        for step in self._steering:
            try:
                fields |= step.limits(host, search)
            except Exception as error:
                raise_for(step, error)
        return Limits(**fields) if fields else _NO_LIMITS

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        for step in self._amenders:
            with blame(step):
                claim = step.amend(claim, host, search)
        return claim

    def allows_alternates(self, search: Search) -> bool:
        return all(step.allows_alternates(search) for step in self._amenders)


def _resource_checks(request: Request, filters: Sequence[Filter]) -> list[Check]:
    demand = request.demand
    ratio_sources = {
        each.sets_ratio_of: each for each in filters if isinstance(each, SteeringFilter)
    }
    return [
        inventory.ResourceCheck(resource, ratio_sources.get(resource))
        for resource in demand.resources | (demand.resources_without_pcpu or {})
    ]
