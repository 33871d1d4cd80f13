"""Turns any number of rules into a filter."""

import abc
import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from scheduler_worker.filters.base import Bond, CountingFilter, SteeringFilter
from scheduler_worker.filters.rules import Rule
from scheduler_worker.model.records import Claim
from scheduler_worker.plugin import Column, HostState, Mask, Search


class RuleFilter(CountingFilter, SteeringFilter):
    """A node must satisfy each of the rules."""

    looks_across_nodes = True

    @abc.abstractmethod
    def make_rules(self, search: Search) -> Iterable[Rule]:
        """At least one, for a request that it applies to."""

    def rules(self, search: Search) -> list[Rule]:
        if self not in search.memo:
            search.memo[self] = list(self.make_rules(search))
        rules: list[Rule] = search.memo[self]
        return rules

    def capacity(self, search: Search) -> Column:
        return functools.reduce(np.minimum, (rule.capacity() for rule in self.rules(search)))

    def bonds(self, search: Search) -> Sequence[Bond]:
        return [bond for rule in self.rules(search) if (bond := rule.bond())]

    def couples_nodes(self, search: Search) -> bool:
        return any(rule.bond() for rule in self.rules(search))

    def total(self, search: Search, room: Column) -> float | None:
        binding = [rule for rule in self.rules(search) if rule.bond()]
        return binding[0].total(room) if len(binding) == 1 else None

    def route(self, search: Search, room: Column) -> list[Mask] | None:
        return common_route(rule.route(room) for rule in self.rules(search))

    def why_not(self, host: HostState, search: Search) -> str:
        broken = (rule for rule in self.rules(search) if rule.capacity()[host.row] < 1)
        return "; ".join(rule.why_not(host) for rule in broken)


def common_route(routes: Iterable[list[Mask] | None]) -> list[Mask] | None:
    """For each instance, the nodes that every route allows."""
    stages = itertools.zip_longest(*filter(None, routes))
    return [
        functools.reduce(np.logical_and, [mask for mask in masks if mask is not None])
        for masks in stages
    ] or None


def with_place(claim: Claim, group_id: str, scope: str) -> Claim:
    return replace(claim, groups=claim.groups | {group_id: scope})


def with_label(claim: Claim, host: HostState, key: str) -> Claim:
    """Let the place count even for a worker that never hears from the node."""
    label = host.report.facts.labels.get(key)
    return claim if label is None else replace(claim, labels=claim.labels | {key: label})
