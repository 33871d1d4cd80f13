"""Extra specs that test what a host reports."""

from typing import Any

from scheduler_worker.filters.operators import matches
from scheduler_worker.hosts.derived import Change
from scheduler_worker.plugin import Filter, HostState, Mask, Request, Search


class ComputeCapabilitiesFilter(Filter):
    once_per_request = True

    def applies(self, request: Request) -> bool:
        return bool(_specs(request))

    def mask(self, search: Search) -> Mask:
        mask = search.candidates
        for key, spec in _specs(search.request).items():
            mask = mask & _meeting(search, key, spec)
        return mask


def _meeting(search: Search, key: str, spec: str) -> Mask:
    values = search.fleet.categories(
        ("capability", key), lambda node: _capability(node, key), Change.USAGE
    )
    return values.judge(
        spec, lambda value: ":" not in key if value is None else matches(value, spec)
    )


def _specs(request: Request) -> dict[str, str]:
    return {
        key: spec
        for key, spec in request.flavor.extra_specs.items()
        if ":" not in key or key.startswith("capabilities:")
    }


def _capability(node: HostState, key: str) -> str | None:
    first, *rest = key.removeprefix("capabilities:").split(":")
    report = node.report
    value: Any = getattr(report.facts, first, None) or (report.stats | report.extra).get(first)
    for part in rest:
        value = value.get(part) if isinstance(value, dict) else None
    return None if value is None else str(value)
