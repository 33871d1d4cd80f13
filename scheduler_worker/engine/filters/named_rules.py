"""The operator's placement rules, which a request names in `valet_groups`."""

import json
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from oslo_config import cfg

from scheduler_worker.engine.filters.pool_files import read_rules
from scheduler_worker.engine.filters.rule_filter import RuleFilter
from scheduler_worker.engine.filters.rules import Apart, Members, Quorum, Rule, Together, division
from scheduler_worker.engine.filters.steering import (
    JoinsGroups,
    PrefersNodes,
    VetoesAlternates,
    with_labels,
)
from scheduler_worker.model.groups import Group
from scheduler_worker.model.limits import MAX_IDENTIFIER_LENGTH
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.records import Claim
from scheduler_worker.model.rules import RULE_PREFIX, NamedRule
from scheduler_worker.plugin import HostState, Mask, NoValidHost, Request, Search
from scheduler_worker.state.fleet.state import ZONE_KEY, split_values
from scheduler_worker.state.topology.domains import RACK_KEY

RULES_HINT = "valet_groups"
# These are the metadata keys of the levels. The empty key stands for hosts.
LEVEL_KEYS = {"host": "", "rack": RACK_KEY}

_FILTER_FOR_TYPE = {
    "affinity": "AffinityFilter",
    "diversity": "DiversityFilter",
    "quorum-diversity": "QuorumDiversityFilter",
    "exclusivity": "ExclusivityFilter",
}
# For each `app_scope`, instances are in one group if they have the same values of these hints.
_SCOPE_HINTS = {
    "lcp": (),
    "service": ("service_instance_id",),
    "vnf": ("service_instance_id", "vnf_instance_id"),
}


class RuleGroup(NamedTuple):
    """A rule, and the group of instances that share it within its `app_scope`."""

    group: Group
    rule: NamedRule


def _class_names(paths: Iterable[str]) -> set[str]:
    return {path.rpartition(".")[2] for path in paths}


class NamedRuleFilter(JoinsGroups, VetoesAlternates):
    """Finds the request's groups under the rules of one type, and makes each pick a member."""

    hints = (RULES_HINT, *_SCOPE_HINTS["vnf"])
    looks_across_nodes = True
    rule_type: ClassVar[str]

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._rules = read_rules(conf.dynamic_aggregates.rules_file)
        self._enabled = _class_names(conf.filter_scheduler.enabled_filters)
        if "solver" in conf.scheduler.driver.lower():
            self._enabled |= _class_names(conf.solver_scheduler.scheduler_solver_constraints)

    def rule_groups(self, request: Request) -> list[RuleGroup]:
        """Returns the request's groups under the rules of this filter's type.

        Raises NoValidHost if any rule that the request names, of any type, cannot be used.
        """
        given = [*request.hints.get(RULES_HINT, ()), request.metadata.get(RULES_HINT, "")]
        named = [self._group(name, request) for name in sorted(split_values(given) - {""})]
        return [group for group in named if group.rule.type == self.rule_type]

    def _group(self, name: str, request: Request) -> RuleGroup:
        rule = self._rules.get(name)
        if rule is None:
            raise NoValidHost(f"Unknown placement rule {name!r}.")
        if rule.status != "enabled":
            raise NoValidHost(f"Placement rule {name!r} is not enabled.")
        if rule.members and request.project_id not in rule.members:
            raise NoValidHost(f"Placement rule {name!r} is not open to this project.")
        enforcer = _FILTER_FOR_TYPE[rule.type]
        if enforcer not in (_class_names(request.filter_names) or self._enabled):
            raise NoValidHost(f"Placement rule {name!r} needs {enforcer}, which is not configured.")

        shared = {
            key: request.hint(key) or request.metadata.get(key)
            for key in _SCOPE_HINTS[rule.app_scope]
        }
        if missing := [key for key, value in shared.items() if not value]:
            raise NoValidHost(f"Placement rule {name!r} needs the hint {' and '.join(missing)}.")
        if any(len(value or "") > MAX_IDENTIFIER_LENGTH for value in shared.values()):
            raise NoValidHost(f"Placement rule {name!r} has a hint that is too long.")
        hints = {RULES_HINT: name} | {key: value for key, value in shared.items() if value}
        # Requests with the same values get the same id, whichever worker takes them.
        id = RULE_PREFIX + json.dumps(list(hints.values()))
        scope = LEVEL_KEYS[rule.level]
        return RuleGroup(
            Group(id, Policy(rule.type), scope, kind="placement_rule", hints=hints), rule
        )

    def applies(self, request: Request) -> bool:
        is_named = RULES_HINT in request.hints or RULES_HINT in request.metadata
        return is_named and bool(self.rule_groups(request))

    def groups(self, search: Search) -> list[Group]:
        return [group for group, _ in self.rule_groups(search.request)]

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        return with_labels(super().amend(claim, host, search), host, (RACK_KEY, ZONE_KEY))

    def allows_alternates(self, search: Search) -> bool:
        return all(group.rule.level == "host" for group in self.rule_groups(search.request))

    def requirement(self, request: Request) -> str:
        return ", ".join(
            f"the {rule.level} {rule.type} of rule {rule.name}"
            for _, rule in self.rule_groups(request)
        )


class _CountedRuleFilter(NamedRuleFilter, RuleFilter):
    """Enforces a type of rule by counting the members of each domain."""

    rule_class: ClassVar[type[Together | Apart]]
    # Unless this is true, only the members in the request's availability zone count.
    spans_zones: ClassVar[bool] = False

    def make_rules(self, search: Search) -> list[Rule]:
        zone = None if self.spans_zones else search.request.availability_zone
        return [
            self.rule_class(Members(search, group.as_server_group(), division(group.scope), zone))
            for group in self.groups(search)
        ]


class AffinityFilter(_CountedRuleFilter):
    rule_type = "affinity"
    rule_class = Together


class DiversityFilter(_CountedRuleFilter):
    rule_type = "diversity"
    rule_class = Apart


class QuorumDiversityFilter(_CountedRuleFilter, PrefersNodes):
    rule_type = "quorum-diversity"
    rule_class = Quorum
    spans_zones = True

    def preference(self, search: Search) -> Mask:
        """Prefers the domains that hold no member yet."""
        preferred = search.candidates
        for rule in self.rules(search):
            narrower = preferred & rule.unoccupied()
            preferred = narrower if narrower.any() else preferred
        return preferred
