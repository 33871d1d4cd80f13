"""Reads all of Placement's providers in a few calls, so that a new bridge can publish at once.

A summary has a provider's capacity, use, traits and aggregates, which is enough to choose a host.
It does not say who the consumers are, or how the capacity is made up. Reading that takes four calls
for each provider, so `provider_cache` does it afterwards.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from typing import Any

import os_resource_classes as orc
from msgspec.structs import replace

from scheduler_worker.openstack.bridge.providers import Provider, ProviderTree
from scheduler_worker.openstack.placement.api import Placement


def read_summaries(
    placement: Placement,
    roots: Collection[str],
    aggregate_uuids: Collection[str],
    readers: Executor,
) -> dict[str, ProviderTree]:
    """Returns the trees by their roots' UUIDs, without any that Placement's answer left out."""
    read_at = time.time()
    members = readers.map(lambda uuid: placement.providers(member_of=uuid), aggregate_uuids)
    summaries, with_room = _summaries_with_room(placement, roots)
    aggregates_of = defaultdict(set)
    for aggregate_uuid, providers in zip(aggregate_uuids, members, strict=True):
        for provider in providers:
            aggregates_of[provider["uuid"]].add(aggregate_uuid)

    # Placement says nothing of a tree that has no room, so that is taken to have no capacity.
    summarised = {summary["root_provider_uuid"] for summary in summaries.values()}
    trees = {
        root: {root: Provider(usage={})}
        for root in roots
        if root in summarised or root not in with_room
    }
    for uuid, summary in summaries.items():
        if tree := trees.get(summary["root_provider_uuid"]):
            tree[uuid] = _provider(summary)
    for root, tree in trees.items():
        tree[root] = replace(tree[root], aggregates=frozenset(aggregates_of[root]))
    return {root: ProviderTree(root, tree, read_at) for root, tree in trees.items()}


def with_largest_units(tree: ProviderTree, totals: Mapping[str, int]) -> ProviderTree:
    """Gives a summary the `max_unit` that nova-compute sets: what the host has in all."""
    root = tree.providers[tree.root_uuid]
    inventories = {
        name: inventory | {"max_unit": totals.get(name) or inventory["max_unit"]}
        for name, inventory in root.inventories.items()
    }
    return replace(
        tree, providers=tree.providers | {tree.root_uuid: replace(root, inventories=inventories)}
    )


def _summaries_with_room(
    placement: Placement, roots: Collection[str]
) -> tuple[dict[str, Any], set[str]]:
    """Returns Placement's summaries, and the roots of all trees that could take an instance.

    A virtual machine needs memory, and a bare-metal one a custom class. Placement may be set up to
    cut its summaries short, but never a listing.
    """
    summaries = placement.summaries(orc.MEMORY_MB)
    with_room = {summary["root_provider_uuid"] for summary in summaries.values()}
    if with_room.issuperset(roots):
        return summaries, with_room
    for name in orc.MEMORY_MB, *placement.custom_classes():
        listed = {each["root_provider_uuid"] for each in placement.providers(resources=f"{name}:1")}
        if name != orc.MEMORY_MB and not listed <= with_room:
            summaries |= placement.summaries(name)
        with_room |= listed
    return summaries, with_room


def _provider(summary: Mapping[str, Any]) -> Provider:
    resources = summary["resources"]
    return Provider(
        inventories={name: _inventory(each["capacity"]) for name, each in resources.items()},
        traits=frozenset(summary["traits"]),
        usage={name: each["used"] for name, each in resources.items()},
    )


def _inventory(capacity: int) -> dict[str, Any]:
    """Any amount is taken to be allowed. If one is not, Placement refuses the claim."""
    units = {"min_unit": 1, "max_unit": capacity, "step_size": 1}
    return {"total": capacity, "reserved": 0, "allocation_ratio": 1.0, **units}
