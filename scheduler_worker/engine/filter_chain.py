"""The steps that narrow the fleet for one request: the checks of `always_on.py`, then filters."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from scheduler_worker.engine import always_on
from scheduler_worker.engine.filters import near_names
from scheduler_worker.engine.filters.steering import (
    AmendsClaims,
    CouplesNodes,
    Coupling,
    JoinsGroups,
    OpensReserve,
    PrefersNodes,
    SetsLimits,
    SteeringFilter,
    VetoesAlternates,
    VetoesPicks,
)
from scheduler_worker.engine.guard import applicable, ask, capacity_under, passing
from scheduler_worker.model.decision import Limits
from scheduler_worker.model.groups import Group
from scheduler_worker.model.records import Claim
from scheduler_worker.model.refusal import Refusal, Step
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search

F = TypeVar("F", bound=Filter)

_NO_LIMITS = Limits()


@dataclasses.dataclass(slots=True)
class FilterChain:
    """The steps for one request: first the checks that are always on, and then the filters."""

    # The steps that have a say about this request, in order.
    steps: Sequence[Filter]
    # This also has the enabled filters that do not apply, since a decision's record lists them too.
    _listed: Sequence[Filter]
    # These steps do more than pass or fail nodes, as `filters/steering.py` describes. They do so
    # even for a forced host.
    _steering: tuple[Filter, ...] = ()
    _limiters: Sequence[SetsLimits] = ()
    # These steps prefer some of the nodes that pass. They are asked in this order.
    preference_filters: Sequence[PrefersNodes] = ()

    @classmethod
    def of(
        cls,
        request: Request,
        filters: Sequence[Filter],
        forcing_skips: bool = True,
        last_checks: Sequence[Filter] = (),
    ) -> Self:
        """Builds the request's chain. A forced host skips the filters if `forcing_skips`.

        The `last_checks` run after the filters, and for a forced host too.
        """
        checks = always_on.checks_for(request, filters)
        if request.is_rebuild:
            checks = [check for check in checks if check.run_on_rebuild]
            filters = [each for each in filters if each.run_on_rebuild]
        active, last = applicable(filters, request), applicable(last_checks, request)
        steering = _with_role(SteeringFilter, (*checks, *active, *last))
        if request.is_forced and forcing_skips:
            filters, active = [], []
        steps, listed = [*checks, *active, *last], [*checks, *filters, *last]
        if not steering:
            return cls(steps, listed)

        limiters, preferring = (
            _with_role(SetsLimits, tuple(steps)),
            _with_role(PrefersNodes, tuple(steps)),
        )
        for opener in _with_role(OpensReserve, steering):
            wrapped = {step: opener.wrap_step(step, request) for step in steps}
            steps, listed = list(wrapped.values()), [wrapped.get(x, x) for x in listed]
        in_order = sorted(preferring, key=lambda each: each.preference_order)
        return cls(steps, listed, steering, limiters, in_order)

    @property
    def _repeated(self) -> list[Filter]:
        """The steps that must run again for each instance of the request."""
        return [step for step in self.steps if not step.once_per_request]

    def narrow(self, search: Search) -> list[Step]:
        """Runs the steps on `search.candidates`, and stops when no candidate is left.

        Returns how many nodes each step was given and how many it left.
        """
        counts = []
        left = int(np.count_nonzero(search.candidates))
        for step in self._repeated if search.picks else self._listed:
            if not left:
                break
            before = left
            if step in self.steps and (passed := passing(step, search)) is not search.candidates:
                search.candidates, left = passed, int(np.count_nonzero(passed))
            counts.append(Step(step.name, before, left))
        return counts

    def eligible(self, search: Search) -> Mask:
        """The nodes that pass every step whose verdict does not depend on what a node holds."""
        for step in self.steps:
            if step.once_per_request and search.candidates.any():
                search.candidates = passing(step, search)
        return search.candidates

    def only(self, is_kept: Callable[[Filter], bool]) -> "FilterChain":
        """Returns a copy of the chain with only the steps for which `is_kept` is true."""

        def kept(steps: Sequence[F]) -> tuple[F, ...]:
            return tuple(filter(is_kept, steps))

        return FilterChain(
            kept(self.steps),
            kept(self._listed),
            kept(self._steering),
            kept(self._limiters),
            kept(self.preference_filters),
        )

    def without(self, dropped: Filter) -> "FilterChain":
        return self.only(lambda step: step is not dropped)

    def including(self, added: Filter) -> "FilterChain":
        """Returns the chain with one more step at its end, unless it has a step of that class."""
        if any(isinstance(step, type(added)) for step in self.steps):
            return self
        return dataclasses.replace(self, steps=[*self.steps, added], _listed=[*self._listed, added])

    def room(self, search: Search) -> Column:
        """How many instances each candidate can take, by the step that allows the fewest."""
        room = np.where(search.candidates, np.inf, 0.0)
        for step in self._repeated:
            np.minimum(room, capacity_under(step, search), out=room)
        return room

    def step_named(self, name: str) -> Filter:
        return next(step for step in self.steps if step.name == name)

    def refusal(
        self, counts: Sequence[Step], search: Search, first: Sequence[Step] = ()
    ) -> Refusal:
        """Says why no node is left. `first` has the first instance's counts, if that was placed."""
        if not counts:
            return Refusal(is_fleet_empty=True)
        last = counts[-1]
        # The step that refused must stay the last, and no host may be counted as removed twice.
        if first:
            counts = [*first, Step("earlier instances", first[-1].after, 0), Step(last.name, 0, 0)]
        culprit = self.step_named(last.name)
        return Refusal(
            step=last,
            need=ask(culprit, culprit.requirement, search.request),
            counts=tuple(counts),
            wanted=len(search.request.instance_uuids),
            placed=len(search.picks),
            remark=near_names.for_tenant(last.name, search).strip(),
        )

    # The methods below ask the steps that have a role from `filters/steering.py`.

    def shortlist(self, search: Search) -> list[Step]:
        """Narrows `search.candidates` to the preferred nodes, if any. Returns the counts."""
        counts = []
        for step in self.preference_filters:
            preferred = search.candidates & ask(step, step.preference, search)
            before, after = (int(np.count_nonzero(each)) for each in (search.candidates, preferred))
            if 0 < after < before:
                search.candidates = preferred
                counts.append(Step(step.name, before, after))
        return counts

    def reserve(self, search: Search) -> Mask:
        """The nodes that the request may use only as a last resort."""
        masks = [
            step.reserve(search)
            for step in self.preference_filters
            if isinstance(step, OpensReserve)
        ]
        return functools.reduce(np.logical_or, masks, search.fleet.mask_of(()))

    def couplings(self, search: Search) -> dict[Coupling, Filter]:
        """Returns the ways in which one pick affects other nodes, each with its step."""
        steps = (step for step in self.steps if isinstance(step, CouplesNodes))
        return {each: step for step in steps for each in ask(step, step.couplings, search)}

    def has_exact_capacity(self, request: Request) -> bool:
        return all(ask(step, step.has_exact_capacity, request) for step in self.steps)

    def limits(self, host: HostState, search: Search) -> Limits:
        """Returns the limits that the compute host should check its own claim against."""
        fields: dict[str, Any] = {}
        for step in self._limiters:
            fields |= ask(step, step.limits, host, search)
        return Limits(**fields) if fields else _NO_LIMITS

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        """Lets each step add to the claim of a pick, such as a group or a slot."""
        for step in _with_role(AmendsClaims, self._steering):
            claim = ask(step, step.amend, claim, host, search)
        return claim

    def groups(self, search: Search) -> list[Group]:
        """The groups that `amend` puts each pick in, other than those that come with a slot."""
        steps = _with_role(JoinsGroups, self._steering)
        return [group for step in steps for group in ask(step, step.groups, search)]

    @property
    def vetoer(self) -> VetoesPicks | None:
        return next(iter(_with_role(VetoesPicks, self._steering)), None)

    def try_pick(self, host: HostState, search: Search, claim: Callable[[], None]) -> Mask | None:
        """Has `claim` called. If it returns nodes, they are refused, and the claim must go."""
        if vetoer := self.vetoer:
            return vetoer.try_pick(host, search, claim)
        claim()
        return None

    def allows_alternates(self, search: Search) -> bool:
        steps = _with_role(VetoesAlternates, self._steering)
        return all(step.allows_alternates(search) for step in steps)


@functools.lru_cache(maxsize=256)
def _with_role(role: type, steps: tuple[Filter, ...]) -> tuple[Any, ...]:
    """Returns the steps of one class.

    It is cached, as `isinstance` is slow for abstract classes.
    """
    return tuple(step for step in steps if isinstance(step, role))
