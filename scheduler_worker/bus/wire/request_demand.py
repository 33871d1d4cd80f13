"""Works out which resources, traits and aggregates a RequestSpec asks for."""

import functools
from typing import Any

import msgspec

from scheduler_worker.bus.wire.objects import parse_object
from scheduler_worker.model import demand
from scheduler_worker.model.spec import Demand, Flavor, GranularDemand, Image, ResourceGroup
from scheduler_worker.model.value import Count, Identifier, Name, Value

# Larger inputs are not cached, so that callers cannot fill the worker's memory with them.
_MAX_CACHED_BYTES = 8192


class _RequestGroup(Value, frozen=True):
    requester_id: Name
    resources: dict[Identifier, Count] = {}
    required_traits: frozenset[Identifier] = frozenset()
    forbidden_traits: frozenset[Identifier] = frozenset()
    aggregates: tuple[frozenset[Identifier], ...] = ()
    forbidden_aggregates: frozenset[Identifier] = frozenset()
    in_tree: Identifier | None = None


class _LevelParams(Value, frozen=True):
    root_required: frozenset[Identifier] = frozenset()
    root_forbidden: frozenset[Identifier] = frozenset()
    same_subtree: tuple[tuple[Identifier, ...], ...] = ()


class _DemandInputs(Value, frozen=True, array_like=True):
    """Everything on which a request's demand depends."""

    flavor: Flavor
    image: Image
    is_bfv: bool
    requested_groups: tuple[ResourceGroup, ...]
    level: _LevelParams
    aggregates: tuple[str, ...]
    forbidden_aggregates: frozenset[str]
    pcpu_fallback: bool


def read_demands(
    flavor: Flavor,
    image: Image,
    *,
    is_bfv: bool,
    requested_resources: list[Any],
    request_level_params: Any,
    aggregates: tuple[str, ...],
    forbidden_aggregates: frozenset[str],
    pcpu_fallback: bool,
) -> tuple[GranularDemand, Demand]:
    """Returns one instance's demand twice: by Placement request group, and summed for a node."""
    inputs = _DemandInputs(
        flavor,
        image,
        is_bfv,
        tuple(map(_resource_group, requested_resources)),
        parse_object(request_level_params, _LevelParams, "request_level_params"),
        aggregates,
        forbidden_aggregates,
        pcpu_fallback,
    )
    # The inputs hold dicts, which cannot be hashed, so their JSON is the cache's key.
    text = msgspec.json.encode(inputs)
    return _cached_demands(text) if len(text) <= _MAX_CACHED_BYTES else _demands(text)


@functools.lru_cache(maxsize=256)
def _cached_demands(text: bytes) -> tuple[GranularDemand, Demand]:
    """A cloud has few flavors and images, so most requests have been seen before."""
    return _demands(text)


def _demands(text: bytes) -> tuple[GranularDemand, Demand]:
    inputs = msgspec.json.decode(text, type=_DemandInputs)
    flavor, image, level = inputs.flavor, inputs.image, inputs.level
    requested_groups = inputs.requested_groups
    main, *suffixed = demand.request_groups(flavor, image, inputs.is_bfv, requested_groups)
    main = msgspec.structs.replace(
        main,
        member_of=tuple(frozenset(each.split(",")) for each in inputs.aggregates),
        not_member_of=inputs.forbidden_aggregates,
    )
    policy = flavor.extra_specs.get("group_policy")
    if policy not in ("none", "isolate"):
        # Placement requires a policy if there are several suffixed groups. Like Nova, we default to
        # "none" unless the flavor itself has several, in which case its author must choose.
        policy = "none" if len(suffixed) > 1 >= len(suffixed) - len(requested_groups) else None
    granular = GranularDemand(
        (main, *suffixed), policy, level.root_required, level.root_forbidden, level.same_subtree
    )
    # A node with no PCPU inventory is asked for the same groups, with VCPU in place of PCPU.
    unpinned = None
    if inputs.pcpu_fallback and demand.is_dedicated(flavor, image):
        unpinned = demand.request_groups(flavor, image, inputs.is_bfv, requested_groups, False)
    return granular, demand.flatten(granular, unpinned)


def _resource_group(value: Any) -> ResourceGroup:
    group = parse_object(value, _RequestGroup, "requested_resources")
    return ResourceGroup(
        group.requester_id,
        {name: amount for name, amount in group.resources.items() if amount},
        group.required_traits,
        group.forbidden_traits,
        group.aggregates,
        group.forbidden_aggregates,
        group.in_tree,
    )
