"""An always-on check: a request that spans providers must fit them, and not only their sum."""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from scheduler_worker.engine.filters.base import Check
from scheduler_worker.model.providers import Packing, Provider, Supply
from scheduler_worker.model.report import MEMORY_MB, PCPU
from scheduler_worker.plugin import Column, HostState, Mask, Request, Search
from scheduler_worker.state.fleet.fleet import Change


class _Tree(NamedTuple):
    """All that the verdict on a node depends on."""

    providers: tuple[Provider, ...] | None
    traits: frozenset[str]
    has_pcpu: bool
    # What claims take of the classes that several providers may give.
    claimed: frozenset[tuple[str, int]]


class ProviderCheck(Check):
    name = "providers"
    once_per_request = False

    def applies(self, request: Request) -> bool:
        return request.spans_providers and request.offered_nodes is None

    def mask(self, search: Search) -> Mask:
        return _room(search, 1) >= 1

    def capacity(self, search: Search) -> Column:
        """The search takes a step for each instance, so it goes no further than matters."""
        most = len(search.request.instance_uuids)
        if memory := search.request.demand.resources.get(MEMORY_MB):
            most = int(
                min(most, search.fleet.resource_usage(MEMORY_MB).free.max(initial=0) / memory)
            )
        return _room(search, max(most, 1))

    def requirement(self, request: Request) -> str:
        return "a resource provider with the room and the traits for each request group"


def _room(search: Search, most: int) -> Column:
    request = search.request
    question = ascii((request.granular, request.demand.resources_without_pcpu)), most
    trees = search.fleet.categories("provider trees", _tree_of, Change.USAGE)
    return trees.judge(question, lambda tree: _count(tree, request, most), np.float64)


def _tree_of(node: HostState) -> _Tree:
    providers = node.report.facts.placement_providers
    supplies = (supply for provider in providers or () for supply in provider.supplies)
    spread = {supply.resource for supply in supplies if supply.free is not None}
    claimed = frozenset(item for item in node.claimed.items() if item[0] in spread)
    return _Tree(providers, node.traits, PCPU in node.report.inventories, claimed)


def _count(tree: _Tree, request: Request, most: int) -> int:
    demand = request.granular if tree.has_pcpu else request.granular_without_pcpu
    asked = {name for group in demand.groups for name in group.resources}
    own, *others = tree.providers or [Provider(tuple(map(Supply, asked)))]
    # A claim does not say which providers it took from, so it counts as instances like these.
    amounts = request.demand.resources
    taken = max((math.ceil(n / amounts[x]) for x, n in tree.claimed if x in amounts), default=0)
    packing = Packing([replace(own, traits=tree.traits), *others], demand)
    return max(packing.count(most + taken) - taken, 0)
