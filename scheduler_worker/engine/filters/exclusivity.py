"""Hosts and racks that one group has to itself.

Nothing stores who owns what: a group owns the domains in which it has a member.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from oslo_config import cfg

from scheduler_worker.engine.filters.named_rules import LEVEL_KEYS, NamedRuleFilter, RuleGroup
from scheduler_worker.engine.filters.rules import division
from scheduler_worker.engine.filters.steering import with_labels
from scheduler_worker.model.groups import Group
from scheduler_worker.model.holds import Slot
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.records import Claim
from scheduler_worker.plugin import HostState, Mask, NoValidHost, Request, Search
from scheduler_worker.state.fleet.fleet import Change
from scheduler_worker.state.groups.members import MemberRecord
from scheduler_worker.state.topology.domains import RACK_KEY
from scheduler_worker.state.topology.occupancy import Locator, Occupancy


class _OwnershipFilter(NamedRuleFilter):
    rule_type = "exclusivity"
    # A pick makes its domain the group's own, so the domain still passes for the next instance.
    once_per_request = True

    def rule_groups(self, request: Request) -> list[RuleGroup]:
        groups = super().rule_groups(request)
        for level in LEVEL_KEYS:
            names = [repr(rule.name) for _, rule in groups if rule.level == level]
            if len(names) > 1:
                raise NoValidHost(
                    f"Placement rules {' and '.join(names)} each want a {level} to themselves."
                )
        return groups


class ExclusivityFilter(_OwnershipFilter):
    """Passes the domains that the group alone owns, and those with no instances."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        super().__init__(conf)
        if "NoExclusivityFilter" not in self._enabled:
            self.config_warnings = [
                "Without NoExclusivityFilter, other instances may land on exclusive hosts"
            ]

    def mask(self, search: Search) -> Mask:
        masks = [_nodes_open_to(group, search) for group in self.rule_groups(search.request)]
        mask: Mask = np.logical_and.reduce(masks)
        return mask

    def allows_alternates(self, search: Search) -> bool:
        return False

    def why_not(self, host: HostState, search: Search) -> str:
        return "; ".join(
            f"its {group.rule.level} has other instances"
            if division(LEVEL_KEYS[group.rule.level])(search.fleet).of(host)
            else "is in no rack"
            for group in self.rule_groups(search.request)
            if not _nodes_open_to(group, search)[host.row]
        )


class NoExclusivityFilter(_OwnershipFilter):
    """Keeps everyone else off the domains that a group owns."""

    def applies(self, request: Request) -> bool:
        return True

    def _owned(self, search: Search) -> Iterator[tuple[str, Mask]]:
        """Yields each level at which the request is not exclusive itself, with the owned nodes."""
        exclusive_at = {rule.level for _, rule in self.rule_groups(search.request)}
        for level in sorted(LEVEL_KEYS.keys() - exclusive_at):
            if owners := _all_owners(level, search):
                yield level, owners.domains.touching(owners.by_domain > 0)

    def mask(self, search: Search) -> Mask:
        mask = search.fleet.everywhere()
        for _, owned in self._owned(search):
            mask &= ~owned
        return mask

    def groups(self, search: Search) -> list[Group]:
        return []

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        # An exclusive group must see this instance, even where its node has not been heard from.
        return with_labels(claim, host, [RACK_KEY])

    def allows_alternates(self, search: Search) -> bool:
        return True

    def requirement(self, request: Request) -> str:
        return "a host that no exclusivity group owns"

    def why_not(self, host: HostState, search: Search) -> str:
        levels = [level for level, owned in self._owned(search) if owned[host.row]]
        return f"an exclusivity group owns its {' and '.join(levels)}"


def _nodes_open_to(group: RuleGroup, search: Search) -> Mask:
    """Returns the nodes whose domains are empty, or are owned by this group and by no other."""
    fleet, level = search.fleet, group.rule.level
    ours = _count(_records_in([group.group], search), level, search)
    owners = _all_owners(level, search) or ours
    unreported = _count(_on_unreported_nodes(search), level, search)
    instances = ours.domains.totals(fleet.figures.num_instances) + unreported.by_domain
    # The group's own short slots are charged to their nodes, but must not shut the group out.
    instances -= _count(_short_slots_of(group.group, search), level, search).by_domain
    is_ours = (ours.by_domain > 0) & (ours.by_domain >= owners.by_domain)
    return ours.domains.within(is_ours | (instances + owners.by_domain == 0))


def _records_in(groups: Iterable[Group], search: Search) -> list[MemberRecord | Slot]:
    """The claims, memberships and free slots that are in any of the groups, each once."""
    cache = search.cache
    found: Iterator[MemberRecord | Slot] = (
        record
        for group in groups
        for record in (*cache.members.of_group(group.id), *cache.slots.free(group.id))
    )
    return list({record.id: record for record in found}.values())


def _short_slots_of(group: Group, search: Search) -> list[MemberRecord | Slot]:
    slots, holds = search.cache.slots, search.cache.holds
    return [
        slot
        for hold in map(holds.get, slots.holds_that_are_short())
        if hold and any(group.id in member.group_ids for member in hold.members)
        for slot in slots.short_of(hold.id)
        if slot.node_key and group.id in slot.group_ids
    ]


def _on_unreported_nodes(search: Search) -> list[MemberRecord | Slot]:
    cache = search.cache
    slots = (slot for slot in cache.slots if slot.is_free)
    records: tuple[MemberRecord | Slot, ...] = (*cache.claims, *cache.memberships, *slots)
    return [x for x in records if x.node_key and not search.fleet.get(x.node_key)]


def _count(records: list[MemberRecord | Slot], level: str, search: Search) -> Occupancy:
    locator = Locator(search.cache)
    domains = division(LEVEL_KEYS[level])(search.fleet)
    return Occupancy(domains, ([locator.node_of(record)] for record in records))


def _all_owners(level: str, search: Search) -> Occupancy | None:
    """Counts the members of all exclusivity groups at one level, or returns None if there are none.

    Every request needs this count, so it is cached.
    """
    groups = search.cache.groups.with_policy(Policy.EXCLUSIVITY)
    records = _records_in((x for x in groups if x.scope == LEVEL_KEYS[level]), search)
    if not records:
        return None
    kept = search.fleet.memo.fetch((_LastCount, level), _LastCount)
    basis = search.fleet.changes.latest[Change.FACTS], records
    if kept.basis != basis:
        kept.basis, kept.owners = basis, _count(records, level, search)
    return kept.owners


class _LastCount:
    """The cached result of `_all_owners`, and what it was computed from."""

    basis: object = None
    owners: Occupancy | None = None
