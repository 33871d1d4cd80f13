"""Nova's request filters, which add the traits and aggregates that a request implies."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import os_traits
from msgspec.structs import replace
from oslo_config import cfg
from oslo_utils.strutils import bool_from_string

from scheduler_worker.conf.openstack import claims_in_placement
from scheduler_worker.engine.filters.aggregates import TENANT_PREFIX
from scheduler_worker.engine.prefilters import marks, releases
from scheduler_worker.model.demand import named_traits
from scheduler_worker.model.demand import setting as demand_setting
from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.request import Request
from scheduler_worker.model.spec import GranularDemand
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.pools import pooled_classes
from scheduler_worker.state.fleet.state import HostState

_STANDARD_TRAITS = frozenset(os_traits.get_traits())
_TRAIT_PREFIXES = {
    "hw_architecture": "HW_ARCH",
    "hw_cdrom_bus": "COMPUTE_STORAGE_BUS",
    "hw_disk_bus": "COMPUTE_STORAGE_BUS",
    "hw_emulation_architecture": "COMPUTE_ARCH",
    "hw_video_model": "COMPUTE_GRAPHICS_MODEL",
    "hw_vif_model": "COMPUTE_NET_VIF_MODEL",
    "hw_viommu_model": "COMPUTE_VIOMMU",
}
_TRAIT_KEY = "trait:"


class RequestFilters:
    """Applies the request filters that need no call to another service.

    The options are read once, because oslo.config is too slow to ask for each request.
    """

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        options = conf.scheduler
        self._isolates: bool = options.enable_isolated_aggregate_filtering
        self._limits_tenants: bool = options.limit_tenants_to_placement_aggregate
        self._tenants_need_aggregate: bool = options.placement_aggregate_required_for_tenants
        self._checks_image_type: bool = options.query_placement_for_image_type_support
        self._checks_devices: bool = options.image_metadata_prefilter
        self._uses_placement = claims_in_placement(conf)
        # If this is true, a call also asks Neutron which hosts can reach its networks.
        self.follows_segments: bool = options.query_placement_for_routed_network_aggregates

    def apply(self, request: Request, cache: HostCache) -> Request:
        """Return the request with what it implies added. Raise NoValidHost if no host can do."""
        has_run = cache.maintenance.unfinished_nodes() is not None
        request = replace(request, is_prefiltered=True, is_during_maintenance=has_run)
        if request.is_rebuild:
            return request
        required: set[str] = set()
        if request.flavor.extra_specs or request.image.properties:
            request, required = self._adapt_to_release(request, cache.fleet)
        if self._isolates:
            request = constrain(request, not_member_of=_isolated_from(request, cache))
        if self._limits_tenants:
            if aggregates := _reserved_for(request.project_id, cache):
                request = constrain(request, member_of=[aggregates])
            elif self._tenants_need_aggregate:
                raise NoValidHost("Scheduling failed: No hosts available for tenant")

        if self._checks_image_type and not request.is_bfv:
            required |= _if_all_known([_trait("COMPUTE_IMAGE_TYPE", request.image.disk_format)])
        if marks.owner_is_declared(cache.fleet):
            required.add(os_traits.OWNER_NOVA)
        request = constrain(request, required=required)
        if cache.fleet.may_have_pools:
            pooled = filter(request.demand.resources.get, sorted(pooled_classes(cache.fleet)))
            request = replace(request, pooled_classes=tuple(pooled))
        if self._uses_placement and _spans_providers(request, cache.fleet):
            return _across_providers(request)
        return request

    def _adapt_to_release(self, request: Request, fleet: Fleet) -> tuple[Request, set[str]]:
        """Return the request without traits too new for this cloud, and the traits to add to it."""
        features = set(_feature_traits(request))
        devices = _device_traits(request) if self._checks_devices else set()
        if releases.NEWER_THAN_YOGA.isdisjoint(request.demand.required_traits | features | devices):
            return request, features | devices
        not_asked = releases.traits_not_asked(fleet)
        # If any device has no trait in its release, Nova asks for no device traits at all.
        if devices & not_asked:
            devices = set()
        return _without_implied(request, not_asked), (features - not_asked) | devices


def constrain(
    request: Request,
    required: Iterable[str] = (),
    member_of: Iterable[frozenset[str]] = (),
    not_member_of: Iterable[str] = (),
) -> Request:
    """Return the request with more constraints. The traits are required of the root provider."""
    if not (required or member_of or not_member_of):
        return request
    demand, granular = request.demand, request.granular
    return replace(
        request,
        demand=replace(
            demand,
            required_traits=demand.required_traits.union(required),
            member_of=(*demand.member_of, *member_of),
            not_member_of=demand.not_member_of.union(not_member_of),
        ),
        granular=replace(granular, root_required=granular.root_required.union(required)),
    )


def _without_implied(request: Request, traits: frozenset[str]) -> Request:
    """Drop these traits from the request, unless its flavor or image requires them by name."""
    granular = request.granular
    first, *others = granular.groups
    dropped = (first.required_traits & traits) - named_traits(request.flavor, request.image)
    if not dropped:
        return request
    first = replace(first, required_traits=first.required_traits - dropped)
    granular = replace(granular, groups=(first, *others))
    required = granular.root_required | _traits_of_groups(granular)
    return replace(
        request, granular=granular, demand=replace(request.demand, required_traits=required)
    )


def _traits_of_groups(granular: GranularDemand) -> frozenset[str]:
    return frozenset[str]().union(*(group.required_traits for group in granular.groups))


def _spans_providers(request: Request, fleet: Fleet) -> bool:
    """Return whether any resource of the request may come from a child or sharing provider."""
    return len(request.granular.groups) > 1 or any(
        marks.nodes_with(fleet, marks.indirect(resource)).any()
        for resource in request.demand.resources
    )


def _across_providers(request: Request) -> Request:
    """Mark the request as spanning providers, and check only the root's traits on the node.

    A request group's traits may be on a child provider, so they are checked with the providers.
    """
    granular = request.granular
    demand = replace(
        request.demand,
        required_traits=granular.root_required,
        forbidden_traits=granular.root_forbidden,
    )
    return replace(request, demand=demand, spans_providers=True)


def _feature_traits(request: Request) -> Iterator[str]:
    """Yield the traits of the features that the flavor or the image turns on.

    nova-api has already refused any request in which the two conflict.
    """
    setting = functools.partial(demand_setting, flavor=request.flavor, image=request.image)
    if request.flavor.extra_specs.get("accel:device_profile"):
        yield os_traits.COMPUTE_ACCELERATORS
    if bool_from_string(setting("hw:virtio_packed_ring")):
        yield os_traits.COMPUTE_NET_VIRTIO_PACKED
    if setting("hw:sound_model") == "virtio":
        yield os_traits.COMPUTE_SOUND_MODEL_VIRTIO
    if bool_from_string(setting("hw:ephemeral_encryption")):
        yield os_traits.COMPUTE_EPHEMERAL_ENCRYPTION
        if cipher_format := setting("hw:ephemeral_encryption_format"):
            yield _trait("COMPUTE_EPHEMERAL_ENCRYPTION", cipher_format)
    if setting("hw:tpm_version"):
        security = request.flavor.extra_specs.get("hw:tpm_secret_security") or "user"
        trait = _trait("COMPUTE_SECURITY_TPM_SECRET_SECURITY", security)
        if trait not in _STANDARD_TRAITS:
            raise NoValidHost(f"Scheduling failed: unknown hw:tpm_secret_security {security!r}")
        yield trait


def _device_traits(request: Request) -> set[str]:
    properties = request.image.properties
    return _if_all_known(
        _trait(prefix, properties[name])
        for name, prefix in _TRAIT_PREFIXES.items()
        if name in properties
    )


def _trait(prefix: str, value: Any) -> str:
    return f"{prefix}_{value}".replace("-", "_").upper()


def _if_all_known(traits: Iterable[str]) -> set[str]:
    """Return the traits if all of them are standard, and otherwise none, as Nova does."""
    wanted = set(traits)
    return wanted if wanted <= _STANDARD_TRAITS else set()


def _reserved_for(project_id: str | None, cache: HostCache) -> frozenset[str]:
    """Return the aggregates whose `filter_tenant_id` metadata names the project."""
    return frozenset(
        aggregate
        for aggregate, key, value in _metadata(cache)
        if value == project_id and key.startswith(TENANT_PREFIX)
    )


def _isolated_from(request: Request, cache: HostCache) -> set[str]:
    """Return the aggregates that require a trait which the request does not ask for."""
    asked = _traits_of_groups(request.granular)
    return {
        aggregate
        for aggregate, key, value in _metadata(cache)
        if value == "required"
        and key.startswith(_TRAIT_KEY)
        and key.removeprefix(_TRAIT_KEY) not in asked
    }


def _metadata(cache: HostCache) -> Iterator[tuple[str, str, str]]:
    """Yield (aggregate, key, value) for the metadata of every aggregate.

    A host label that restricts tenants or traits counts as an aggregate named `key=value`.
    """
    for aggregate in cache.aggregates:
        for key, value in aggregate.metadata.items():
            yield aggregate.uuid or aggregate.id, key, value
    by_labels = cache.fleet.categories("restricting labels", _restricting_labels)
    for code in np.unique(by_labels.codes).tolist():
        for key, value in by_labels.values[code]:
            yield f"{key}={value}", key, value


def _restricting_labels(node: HostState) -> frozenset[tuple[str, str]]:
    labels = node.report.facts.labels.items()
    return frozenset(label for label in labels if label[0].startswith((TENANT_PREFIX, _TRAIT_KEY)))
