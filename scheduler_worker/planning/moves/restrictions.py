"""What the operator, or a move that has already failed, rules out for a whole plan."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from scheduler_worker.engine.filters.base import Check
from scheduler_worker.engine.filters.inventory import ResourceFilter
from scheduler_worker.model.report import MEMORY_MB, PCPU, VCPU
from scheduler_worker.plugin import Filter, Mask, Request, Search


class Setbacks(NamedTuple):
    """What the executor has learnt from the moves so far. The keys are instances' UUIDs."""

    # A move of the instance to each of these hosts has failed.
    failed_targets: Mapping[str, frozenset[str]] = MappingProxyType({})
    # The instance is not to be tried again, for this reason.
    given_up: Mapping[str, str] = MappingProxyType({})


class Restrictions(NamedTuple):
    max_moves: float = math.inf
    crosses_zones: bool = False
    # The goal is about the hosts that have all of these metadata keys and values.
    where: Sequence[tuple[str, str]] = ()
    # No move takes a target's CPUs or RAM beyond this share of its limit.
    max_fill: float = 1.0
    excluded_projects: frozenset[str] = frozenset()
    setbacks: Setbacks = Setbacks()


class FillCheck(Check):
    """Enforces `max_fill`. As it is a step of the chain, bystanders may move to satisfy it."""

    name = "--max-fill"
    once_per_request = False

    def __init__(self, share: float, steps: Sequence[Filter]) -> None:
        """The other `steps` know each node's limits, which an aggregate's ratio may set."""
        self._share = share
        self._limiters = [
            step
            for step in steps
            if isinstance(step, ResourceFilter) and step.resource in (VCPU, PCPU, MEMORY_MB)
        ]

    def mask(self, search: Search) -> Mask:
        passing = search.fleet.everywhere()
        for step in self._limiters:
            usage, amounts = step.resource_usage(search.fleet), step.amounts(search)
            # The margin keeps rounding from refusing a host that would be at the share exactly.
            passing &= (amounts == 0) | (usage.used + amounts <= usage.limit * self._share + 1e-6)
        return passing

    def requirement(self, request: Request) -> str:
        return f"a host that it would fill to at most {self._share * 100:g}%"
