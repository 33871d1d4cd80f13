"""Hosts and racks that one group has to itself.

Nothing stores who owns what: a group owns the domains in which it has a place.
"""

import logging
from collections.abc import Iterator

import numpy as np
from oslo_config import cfg

from scheduler_worker.engine.filters.named_rules import LEVEL_KEYS, NamedRuleFilter, RuleGroup
from scheduler_worker.engine.filters.rule_filter import with_label, with_place
from scheduler_worker.engine.filters.rules import division
from scheduler_worker.model.records import Claim
from scheduler_worker.model.rules import RULE_PREFIX
from scheduler_worker.plugin import HostState, Mask, NoValidHost, Request, Search
from scheduler_worker.state.fleet.fleet import Change
from scheduler_worker.state.topology.domains import RACK_KEY
from scheduler_worker.state.topology.occupancy import Locator, Occupancy

LOG = logging.getLogger(__name__)


def _owners(level: str) -> str:
    """The id of the group that the members of all exclusivity groups of a level are also in."""
    return RULE_PREFIX + level


class _OwnershipFilter(NamedRuleFilter):
    rule_type = "exclusivity"
    # A pick makes its domain the group's own, so it passes as it did while empty.
    once_per_request = True

    def groups(self, request: Request) -> list[RuleGroup]:
        groups = super().groups(request)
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
            LOG.warning("Without NoExclusivityFilter, other instances may land on exclusive hosts")

    def mask(self, search: Search) -> Mask:
        masks = [_open_to(group, search) for group in self.groups(search.request)]
        mask: Mask = np.logical_and.reduce(masks)
        return mask

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        for _, rule in self.groups(search.request):
            claim = with_place(claim, _owners(rule.level), rule.level)
        return super().amend(claim, host, search)

    def allows_alternates(self, search: Search) -> bool:
        return False

    def why_not(self, host: HostState, search: Search) -> str:
        return "; ".join(
            f"its {group.rule.level} has other instances"
            if division(LEVEL_KEYS[group.rule.level])(search.fleet).of(host)
            else "is in no rack"
            for group in self.groups(search.request)
            if not _open_to(group, search)[host.row]
        )


class NoExclusivityFilter(_OwnershipFilter):
    """Keeps everyone else off the domains that a group owns."""

    def applies(self, request: Request) -> bool:
        return True

    def _owned(self, search: Search) -> Iterator[tuple[str, Mask]]:
        exclusive_at = {rule.level for _, rule in self.groups(search.request)}
        for level in sorted(LEVEL_KEYS.keys() - exclusive_at):
            if owners := _all_owners(level, search):
                yield level, owners.domains.touching(owners.by_domain > 0)

    def mask(self, search: Search) -> Mask:
        mask = search.fleet.everywhere()
        for _, owned in self._owned(search):
            mask &= ~owned
        return mask

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        # An exclusive group must see this instance, even where its node has not been heard from.
        return with_label(claim, host, RACK_KEY)

    def allows_alternates(self, search: Search) -> bool:
        return True

    def requirement(self, request: Request) -> str:
        return "a host that no exclusivity group owns"

    def why_not(self, host: HostState, search: Search) -> str:
        levels = [level for level, owned in self._owned(search) if owned[host.row]]
        return f"an exclusivity group owns its {' and '.join(levels)}"


def _open_to(group: RuleGroup, search: Search) -> Mask:
    fleet, level = search.fleet, group.rule.level
    ours = _count(search.claims.of_group(group.id), level, search)
    owners = _all_owners(level, search) or ours
    unheard = _count([c for c in search.claims if not fleet.get(c.node_key)], level, search)
    instances = ours.domains.totals(fleet.figures.num_instances) + unheard.by_domain
    is_ours = (ours.by_domain > 0) & (ours.by_domain >= owners.by_domain)
    return ours.domains.within(is_ours | (instances + owners.by_domain == 0))


def _count(claims: list[Claim], level: str, search: Search) -> Occupancy:
    locator = Locator(search.fleet, search.claims)
    domains = division(LEVEL_KEYS[level])(search.fleet)
    return Occupancy(domains, ([locator.node_of(claim)] for claim in claims))


def _all_owners(level: str, search: Search) -> Occupancy | None:
    """Every request asks, so the count is kept for as long as it holds."""
    claims = search.claims.of_group(_owners(level))
    if not claims:
        return None
    kept = search.fleet.memo.fetch(_owners(level), _LastCount)
    basis = search.fleet.changes.latest[Change.FACTS], claims
    if kept.basis != basis:
        kept.basis, kept.owners = basis, _count(claims, level, search)
    return kept.owners


class _LastCount:
    basis: object = None
    owners: Occupancy | None = None
