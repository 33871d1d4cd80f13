"""The hard policies of server groups: over hosts, over a scope, and over aggregates."""

import abc
from typing import ClassVar

from oslo_config import cfg

from scheduler_worker.engine.filters.group_scope import scope_of
from scheduler_worker.engine.filters.rule_filter import RuleFilter
from scheduler_worker.engine.filters.rules import (
    Apart,
    Division,
    Members,
    MembersAsNamed,
    Rule,
    Together,
    division,
)
from scheduler_worker.engine.filters.steering import VetoesAlternates
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.spec import ServerGroup
from scheduler_worker.plugin import Request, Search
from scheduler_worker.state.topology.domains import Domains


def by_aggregate(conf: cfg.ConfigOpts) -> Division:
    """Divides the fleet by aggregate, using only those with the configured key, if there is one."""
    key = conf.filter_scheduler.aggregate_affinity_metadata_key
    return lambda fleet: Domains.aggregates(fleet, key)


class _PolicyFilter(RuleFilter, VetoesAlternates):
    @abc.abstractmethod
    def rule(self, search: Search, group: ServerGroup) -> Rule: ...

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy in self.policies

    def make_rules(self, search: Search) -> list[Rule]:
        assert search.request.group
        return [self.rule(search, search.request.group)]

    def allows_alternates(self, search: Search) -> bool:
        # Nobody claims an alternate. The compute host checks the group's policy again,
        # but only by host.
        return not scope_of(search)

    def requirement(self, request: Request) -> str:
        group = request.group
        assert group
        scope = f" by {group.scope}" if group.scope else ""
        return f"the {group.policy}{scope} of server group {group.id}"


class ServerGroupAffinityFilter(_PolicyFilter):
    policies: ClassVar[tuple[str, ...]] = (Policy.AFFINITY,)

    def rule(self, search: Search, group: ServerGroup) -> Rule:
        scope = scope_of(search)
        return Together((Members if scope else MembersAsNamed)(search, group, division(scope)))


class ServerGroupAntiAffinityFilter(_PolicyFilter):
    policies: ClassVar[tuple[str, ...]] = (Policy.ANTI_AFFINITY,)

    def rule(self, search: Search, group: ServerGroup) -> Rule:
        return Apart(Members(search, group, division(scope_of(search))), group.max_server_per_host)


class GroupAffinityFilter(ServerGroupAffinityFilter):
    """Affinity for the `group` hint as it was before Nova's groups had policies."""

    policies = (Policy.LEGACY,)


class GroupAntiAffinityFilter(ServerGroupAntiAffinityFilter):
    """Anti-affinity for the `group` hint as it was before Nova's groups had policies."""

    policies = (Policy.LEGACY,)


class _AggregatePolicyFilter(_PolicyFilter):
    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._divide = by_aggregate(conf)

    def allows_alternates(self, search: Search) -> bool:
        return False


class ServerGroupAggregateAffinityFilter(_AggregatePolicyFilter):
    policies = (Policy.AGGREGATE_AFFINITY,)

    def rule(self, search: Search, group: ServerGroup) -> Rule:
        return Together(Members(search, group, self._divide))


class ServerGroupAggregateAntiAffinityFilter(_AggregatePolicyFilter):
    policies = (Policy.AGGREGATE_ANTI_AFFINITY,)

    def rule(self, search: Search, group: ServerGroup) -> Rule:
        return Apart(Members(search, group, self._divide), needs_domain=False)
