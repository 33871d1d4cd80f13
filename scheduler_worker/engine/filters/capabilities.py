"""Filters that compare a flavor's extra specs with what a host reports."""

import numpy as np

from scheduler_worker.engine.filters import operators
from scheduler_worker.engine.filters.base import CountingFilter
from scheduler_worker.engine.filters.resources import (
    describe_flavor,
    flavor_capacity,
    why_flavor_does_not_fit,
)
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search
from scheduler_worker.state.fleet.capabilities import ATTRIBUTES, REPORT_KEYS, Capability
from scheduler_worker.state.fleet.fleet import Fleet

_ADDRESS_BITS = "hw:maxphysaddr_bits"


class ComputeCapabilitiesFilter(Filter):
    """Passes hosts that match the flavor's `capabilities:` and unscoped extra specs."""

    once_per_request = True

    def applies(self, request: Request) -> bool:
        return bool(_specs(request))

    def mask(self, search: Search) -> Mask:
        mask = search.candidates
        for key, spec in _specs(search.request).items():
            mask = mask & _nodes_matching(search.fleet, key, spec)
        return mask

    def requirement(self, request: Request) -> str:
        return operators.describe(_specs(request))

    def why_not(self, host: HostState, search: Search) -> str:
        return "; ".join(
            _mismatch(_capability(key), host, spec)
            for key, spec in _specs(search.request).items()
            if not _nodes_matching(search.fleet, key, spec)[host.row]
        )


class InstanceTypeFilter(CountingFilter):
    """Nova's filter of 2011, which passes enabled hosts that fit the flavor without overcommit.

    Every extra spec must also equal the host's capability of the same name.
    """

    def capacity(self, search: Search) -> Column:
        mask = np.isfinite(search.fleet.figures.alive_at)
        for key, wanted in search.request.flavor.extra_specs.items():
            mask = mask & _nodes_equal_to(search.fleet, key, wanted)
        return np.where(mask, flavor_capacity(search), 0.0)

    def requirement(self, request: Request) -> str:
        specs = operators.describe(request.flavor.extra_specs)
        return describe_flavor(request) + (f", and {specs}" if specs else "")

    def why_not(self, host: HostState, search: Search) -> str:
        if not host.report.enabled:
            return "is disabled"
        mismatches = [
            _mismatch(Capability((key,)), host, wanted)
            for key, wanted in search.request.flavor.extra_specs.items()
            if not _nodes_equal_to(search.fleet, key, wanted)[host.row]
        ]
        return "; ".join(mismatches) or why_flavor_does_not_fit(host, search.request)


def _specs(request: Request) -> dict[str, str]:
    """Return the extra specs that ComputeCapabilitiesFilter tests.

    An unscoped key may be meant for another filter. It is skipped if it names a field of our
    reports that Nova's HostState lacks, because Nova would not have tested it.
    """
    given = request.flavor.extra_specs
    specs = {
        key: spec
        for key, spec in given.items()
        if key.startswith("capabilities:") or (":" not in key and key not in REPORT_KEYS)
    }
    if _ADDRESS_BITS in given:
        specs["capabilities:cpu_info:maxphysaddr:bits"] = f">= {given[_ADDRESS_BITS]}"
    return specs


def _capability(key: str) -> Capability:
    return Capability(tuple(key.removeprefix("capabilities:").split(":")))


def _nodes_matching(fleet: Fleet, key: str, spec: str) -> Mask:
    capability = _capability(key)
    compare = operators.numeric_test(spec)
    if compare and (figure := capability.figure(fleet)) is not None:
        return np.asarray(compare(figure) & ~np.isnan(figure))
    # As in Nova, a host passes an unscoped key that it knows nothing about.
    is_optional = ":" not in key and key not in ATTRIBUTES
    matches = operators.matcher(spec)
    return capability.judge(
        fleet,
        (_nodes_matching, spec, is_optional),
        lambda value: is_optional if value is None else matches(str(value)),
    )


def _nodes_equal_to(fleet: Fleet, key: str, wanted: str) -> Mask:
    return Capability((key,)).judge(
        fleet, (_nodes_equal_to, wanted), lambda value: value is not None and str(value) == wanted
    )


def _mismatch(capability: Capability, host: HostState, spec: str) -> str:
    name, value = ":".join(capability.path), capability.of(host)
    if value is None:
        return f"reports no {name}"
    return f"has {name} {value!r}, which does not match {spec!r}"
