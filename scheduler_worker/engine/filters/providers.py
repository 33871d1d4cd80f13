"""Checks that a request fits a node's resource providers one by one, and not only their sum.

For example, two GPUs with one free VGPU each cannot serve a request group that needs two.
"""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from scheduler_worker.engine.filters.base import Check
from scheduler_worker.model.providers import Packing, Provider, Supply
from scheduler_worker.model.report import MEMORY_MB, PCPU
from scheduler_worker.plugin import Column, HostState, Mask, Request, Search
from scheduler_worker.state.fleet.fleet import Change

# For each node, how many instances were found to fit, and whether the search stopped early.
_OUTCOME = np.dtype([("count", np.float64), ("has_given_up", np.bool_)])


class _Tree(NamedTuple):
    """Everything about a node that its verdict depends on. Equal trees share one verdict."""

    providers: tuple[Provider, ...] | None
    traits: frozenset[str]
    has_pcpu: bool
    # This is how much open claims take of each class that a child or sharing provider offers.
    claimed: frozenset[tuple[str, int]]


class ProviderCheck(Check):
    """Runs for a request that spans providers, unless Placement has already offered nodes."""

    name = "providers"
    once_per_request = False

    def applies(self, request: Request) -> bool:
        return request.spans_providers and request.offered_nodes is None

    def mask(self, search: Search) -> Mask:
        return _outcomes(search, 1)["count"] >= 1

    def capacity(self, search: Search) -> Column:
        return _outcomes(search, _most_needed(search))["count"]

    def given_up_on(self, search: Search) -> Mask:
        """Returns the nodes that may have room for more than `capacity` says."""
        return _outcomes(search, _most_needed(search))["has_given_up"]

    def requirement(self, request: Request) -> str:
        return "a resource provider with the room and the traits for each request group"


def _most_needed(search: Search) -> int:
    """Counting is slow, so it stops at the request's size or at what the free RAM allows."""
    limit = len(search.request.instance_uuids)
    if memory := search.request.demand.resources.get(MEMORY_MB):
        limit = int(min(limit, search.fleet.resource_usage(MEMORY_MB).free.max(initial=0) / memory))
    return max(limit, 1)


def _outcomes(search: Search, limit: int) -> NDArray[np.void]:
    request = search.request
    question = ascii((request.granular, request.demand.resources_without_pcpu)), limit
    trees = search.fleet.categories("provider trees", _tree_of, Change.USAGE)
    return trees.judge(question, lambda tree: _count(tree, request, limit), _OUTCOME)


def _tree_of(node: HostState) -> _Tree:
    providers = node.report.facts.placement_providers
    supplies = (supply for provider in providers or () for supply in provider.supplies)
    spread = {supply.resource for supply in supplies if supply.free is not None}
    claimed = frozenset(item for item in node.claimed.items() if item[0] in spread)
    return _Tree(providers, node.traits, PCPU in node.report.inventories, claimed)


def _count(tree: _Tree, request: Request, limit: int) -> tuple[int, bool]:
    """Return an `_OUTCOME` for the request's instances, counting no more than `limit`."""
    demand = request.granular if tree.has_pcpu else request.granular_without_pcpu
    asked = {name for group in demand.groups for name in group.resources}
    own, *others = tree.providers or [Provider(tuple(map(Supply, asked)))]
    # A claim does not say which providers it took from. So the claimed amounts are counted as so
    # many instances of this request, which are packed first.
    amounts = request.demand.resources
    taken = max((math.ceil(n / amounts[x]) for x, n in tree.claimed if x in amounts), default=0)
    packing = Packing([replace(own, traits=tree.traits), *others], demand)
    return max(packing.count(limit + taken) - taken, 0), packing.has_given_up
