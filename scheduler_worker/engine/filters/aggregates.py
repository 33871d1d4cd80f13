"""Filters on aggregate metadata: which flavors, images and projects a host is for."""

import abc
from collections.abc import Callable, Iterable

import numpy as np
from oslo_config import cfg

from scheduler_worker.engine.filters import operators
from scheduler_worker.plugin import Filter, HostState, Mask, Request, Search
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.state import split_values

SPEC_SCOPE = "aggregate_instance_extra_specs:"
TENANT_PREFIX = "filter_tenant_id"


class _MetadataFilter(Filter):
    """Compares what a request wants, key by key, with the host's aggregate metadata."""

    once_per_request = True

    @abc.abstractmethod
    def wanted(self, request: Request) -> list[tuple[str, str]]:
        """Return each metadata key that the request cares about, with the value that it wants."""

    def test(self, wanted: str) -> Callable[[frozenset[str]], bool]:
        """Return a test of a host's values for one key. By default, a host with none passes."""
        return lambda values: not values or wanted in values

    def applies(self, request: Request) -> bool:
        return bool(self.wanted(request))

    def mask(self, search: Search) -> Mask:
        mask = search.candidates
        for key, wanted in self.wanted(search.request):
            mask = mask & self._passing(search.fleet, key, wanted)
        return mask

    def why_not(self, host: HostState, search: Search) -> str:
        metadata = host.metadata
        return "; ".join(
            f"has {key} {_listed(metadata[key])}, which does not match {wanted!r}"
            if key in metadata
            else f"is in no aggregate with {key}"
            for key, wanted in self.wanted(search.request)
            if not self.test(wanted)(metadata.get(key, frozenset()))
        )

    def _passing(self, fleet: Fleet, key: str, wanted: str) -> Mask:
        passes = self.test(wanted)
        if not fleet.has_metadata_key(key):
            return np.full(len(fleet), passes(frozenset()))
        by_values = fleet.categories(
            (split_values, key), lambda node: split_values(node.metadata_values(key))
        )
        return by_values.judge((type(self), wanted), passes)


class AggregateInstanceExtraSpecsFilter(_MetadataFilter):
    """Passes hosts whose aggregate metadata matches the flavor's extra specs."""

    def wanted(self, request: Request) -> list[tuple[str, str]]:
        return [
            (key.removeprefix(SPEC_SCOPE), spec)
            for key, spec in request.flavor.extra_specs.items()
            if key.startswith(SPEC_SCOPE) or ":" not in key
        ]

    def test(self, wanted: str) -> Callable[[frozenset[str]], bool]:
        matches = operators.matcher(wanted)
        return lambda values: any(map(matches, values))

    def requirement(self, request: Request) -> str:
        return operators.describe(dict(self.wanted(request)))


class AggregateImagePropertiesIsolation(_MetadataFilter):
    """Refuses hosts whose aggregates list only other values for a property of the image."""

    run_on_rebuild = True

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        options = conf.filter_scheduler
        namespace = options.aggregate_image_properties_isolation_namespace
        separator = options.aggregate_image_properties_isolation_separator
        self._prefix: str = namespace + separator if namespace else ""

    def wanted(self, request: Request) -> list[tuple[str, str]]:
        return [
            (key, str(value))
            for key, value in request.image.properties.items()
            if value and key.startswith(self._prefix)
        ]

    def requirement(self, request: Request) -> str:
        return "a host that is not kept for images with other properties"


class AggregateTypeAffinityFilter(_MetadataFilter):
    """Refuses hosts whose aggregates list only other flavors under `instance_type`."""

    def wanted(self, request: Request) -> list[tuple[str, str]]:
        return [("instance_type", request.flavor.name or "a flavor with no name")]

    def requirement(self, request: Request) -> str:
        return "a host that is not kept for other flavors"


class AggregateMultiTenancyIsolation(Filter):
    """Refuses hosts whose aggregates list only other projects under `filter_tenant_id`."""

    once_per_request = True

    def mask(self, search: Search) -> Mask:
        project = search.request.project_id
        tenants = search.fleet.categories(_tenants, _tenants)
        return tenants.judge(project, lambda projects: not projects or project in projects)

    def requirement(self, request: Request) -> str:
        return "a host that is open to this project"

    def why_not(self, host: HostState, search: Search) -> str:
        return f"is kept for projects {_listed(_tenants(host))}"


def _tenants(node: HostState) -> frozenset[str]:
    listings = (values for key, values in node.metadata.items() if key.startswith(TENANT_PREFIX))
    return frozenset().union(*listings)


def _listed(values: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(values)))
