"""DynamicAggregateFilter: a spare takes a host type only when the hosts of that type are full."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from oslo_config import cfg

from scheduler_worker.engine.filters.aggregates import SPEC_SCOPE
from scheduler_worker.engine.filters.steering import (
    AmendsClaims,
    CouplesNodes,
    Coupling,
    OpensReserve,
    VetoesAlternates,
)
from scheduler_worker.engine.spares.preview import Preview
from scheduler_worker.model.host_types import MOCKUP
from scheduler_worker.model.records import Claim
from scheduler_worker.plugin import Column, Filter, HostState, Mask, NoValidHost, Request, Search
from scheduler_worker.state.spares.pool import untyped


class DynamicAggregateFilter(OpensReserve, AmendsClaims, VetoesAlternates, CouplesNodes):
    """Opens the untyped spares, which take no instances without this filter.

    Every step then judges a spare as it would be with the flavor's type. A spare that passes is
    chosen only if no other host passes, and the claim on it gives it the type.
    """

    looks_across_nodes = True

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._types = {name.lower() for name in conf.dynamic_aggregates.flavor_types} - {MOCKUP}

    def _wanted(self, request: Request) -> list[str]:
        """Returns the host types that the flavor asks for. A spare can take only one."""
        asked = {
            key.removeprefix(SPEC_SCOPE).lower()
            for key, value in request.flavor.extra_specs.items()
            if key.startswith(SPEC_SCOPE) and value == "true"
        }
        return sorted(asked & self._types)

    def applies(self, request: Request) -> bool:
        return bool(self._wanted(request))

    def wrap_step(self, step: Filter, request: Request) -> Filter:
        host_type, *others = self._wanted(request)
        if step.looks_across_nodes:
            return step
        if not others:
            return _AsTyped(step, host_type, _respelled(request, host_type))
        # The flavor has several types, so no spare may take it. Spares pass the other steps, so
        # that this filter refuses them and says why. A forced request would skip this filter.
        return step if request.is_forced else _PassesSpares(step)

    def mask(self, search: Search) -> Mask:
        wanted = self._wanted(search.request)
        types = search.fleet.categories("host type", lambda node: node.host_type)
        mask = types.among([None, *wanted])
        return mask if len(wanted) == 1 else mask & ~untyped(search.fleet)

    def has_exact_capacity(self, request: Request) -> bool:
        return True

    def reserve(self, search: Search) -> Mask:
        return untyped(search.fleet)

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        if not untyped(search.fleet)[host.row]:
            return claim
        search.prepared(_SearchState).has_converted = True
        return replace(claim, usage=replace(claim.usage, host_type=self._wanted(search.request)[0]))

    def allows_alternates(self, search: Search) -> bool:
        return not (search.prepared(_SearchState).has_converted or search.request.is_forced)

    def couplings(self, search: Search) -> list[Coupling]:
        return [_SparesLast()] if untyped(search.fleet).any() else []

    def requirement(self, request: Request) -> str:
        wanted = self._wanted(request)
        if len(wanted) == 1:
            return f"a host of type {wanted[0]}"
        return (
            f"a host of type {' or '.join(wanted)}, and not a spare, "
            "as the request has more than one flavor type"
        )

    def why_not(self, host: HostState, search: Search) -> str:
        if host.host_type:
            return f"has type {host.host_type}"
        return "is a spare, and the request has more than one flavor type"


class _SearchState:
    """What the filter keeps for as long as a search lasts."""

    def __init__(self, search: Search) -> None:
        self.has_converted = False
        self.memo_of_preview: dict[Any, Any] = {}


class _SparesLast(Coupling):
    def total(self, room: Column) -> float:
        """Spares are used only after the other hosts are full, which does not change the total."""
        return float(room.sum())


class _PassesSpares(Filter):
    """Wraps a step, under that step's name, so that every untyped spare passes it."""

    def __init__(self, step: Filter) -> None:
        self.name = step.name
        self.step = step
        self.once_per_request = step.once_per_request

    def has_exact_capacity(self, request: Request) -> bool:
        return self.step.has_exact_capacity(request)

    def requirement(self, request: Request) -> str:
        return self.step.requirement(request)

    def why_not(self, host: HostState, search: Search) -> str:
        return self.step.why_not(host, search)

    def mask(self, search: Search) -> Mask:
        return self.step.mask(search) | untyped(search.fleet)

    def capacity(self, search: Search) -> Column:
        return self.step.capacity(search)


class _AsTyped(_PassesSpares):
    """Wraps a step so that it judges each spare as the spare would be with `host_type`."""

    def __init__(self, step: Filter, host_type: str, respelled: Request | None) -> None:
        super().__init__(step)
        self._type = host_type
        self._respelled = respelled

    def mask(self, search: Search) -> Mask:
        return self._judge(self.step.mask, search)

    def capacity(self, search: Search) -> Column:
        return self._judge(self.step.capacity, search)

    def why_not(self, host: HostState, search: Search) -> str:
        preview = Preview.of(search.fleet, self._type)
        copy = preview.fleet.get(host.key)
        if copy is None:
            return super().why_not(host, search)
        return f"as type {self._type}, {self.step.why_not(copy, self._on(preview, search))}"

    def _judge(self, ask: Callable[[Search], NDArray[Any]], search: Search) -> NDArray[Any]:
        verdicts = ask(search)
        if self._respelled:
            verdicts = np.maximum(
                verdicts, ask(dataclasses.replace(search, request=self._respelled))
            )
        preview = Preview.of(search.fleet, self._type)
        if preview.rows.size:
            verdicts = np.array(verdicts)
            try:
                verdicts[preview.rows] = ask(self._on(preview, search))
            except NoValidHost:  # The request names a host that is not among the spares.
                verdicts[preview.rows] = 0
        return verdicts

    def _on(self, preview: Preview, search: Search) -> Search:
        """Returns the same search on the preview's fleet."""
        return dataclasses.replace(
            search,
            request=self._respelled or search.request,
            fleet=preview.fleet,
            candidates=search.candidates[preview.rows],
            memo=search.prepared(_SearchState).memo_of_preview,
        )


def _respelled(request: Request, host_type: str) -> Request | None:
    """Returns the request with its type in lower case, as spares have it, or None if it is so."""
    key, specs = SPEC_SCOPE + host_type, request.flavor.extra_specs
    lowered = {key if name.lower() == key else name: value for name, value in specs.items()}
    if lowered == specs:
        return None
    return replace(request, flavor=replace(request.flavor, extra_specs=lowered))
