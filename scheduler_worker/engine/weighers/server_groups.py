"""The soft policies of server groups: over hosts, over a scope, and over aggregates."""

from typing import ClassVar

from oslo_config import cfg

from scheduler_worker.engine.filters.group_scope import scope_of
from scheduler_worker.engine.filters.rules import Members, MembersWithMover, closeness, division
from scheduler_worker.engine.filters.server_groups import by_aggregate
from scheduler_worker.engine.weighers.base import ConfiguredWeigher
from scheduler_worker.model.policies import Policy
from scheduler_worker.plugin import Column, Request, Search


class _PolicyWeigher(ConfiguredWeigher):
    # This is 1 if the weigher prefers nodes near the group's members, and -1 if it avoids them.
    sign: ClassVar[int]

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy in self.policies

    def weigh(self, search: Search) -> Column:
        return self.sign * closeness(search.prepared(self._members))

    def _members(self, search: Search) -> Members:
        group = search.request.group
        assert group
        scope = scope_of(search)
        # A host outside every domain would otherwise look empty however many it took.
        return (Members if scope else MembersWithMover)(
            search, group, division(scope, or_host=True)
        )


class ServerGroupSoftAffinityWeigher(_PolicyWeigher):
    policies = (Policy.SOFT_AFFINITY,)
    multiplier_key = "soft_affinity_weight_multiplier"
    sign = 1


class ServerGroupSoftAntiAffinityWeigher(_PolicyWeigher):
    policies = (Policy.SOFT_ANTI_AFFINITY,)
    multiplier_key = "soft_anti_affinity_weight_multiplier"
    sign = -1


class _AggregatePolicyWeigher(_PolicyWeigher):
    def __init__(self, conf: cfg.ConfigOpts) -> None:
        super().__init__(conf)
        self._divide = by_aggregate(conf)
        if self.multiplier < 0:
            self.config_warnings = [
                f"[filter_scheduler] {self.multiplier_key} is negative, "
                "which turns the policy into its opposite"
            ]

    def _members(self, search: Search) -> Members:
        assert search.request.group
        return Members(search, search.request.group, self._divide)


class ServerGroupAggregateSoftAffinityWeigher(_AggregatePolicyWeigher):
    policies = (Policy.AGGREGATE_SOFT_AFFINITY,)
    multiplier_key = "aggregate_soft_affinity_weight_multiplier"
    sign = 1


class ServerGroupAggregateSoftAntiAffinityWeigher(_AggregatePolicyWeigher):
    policies = (Policy.AGGREGATE_SOFT_ANTI_AFFINITY,)
    multiplier_key = "aggregate_soft_anti_affinity_weight_multiplier"
    sign = -1
