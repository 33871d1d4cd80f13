"""Always-on checks: an instance goes where its slot is, and keeps its stack's rules if it moves."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from scheduler_worker.engine.filters.base import Check, CountingFilter
from scheduler_worker.engine.filters.rule_filter import RuleFilter, with_label
from scheduler_worker.engine.filters.rules import Apart, Members, Rule, Together, division
from scheduler_worker.engine.filters.steering import AmendsClaims, PrefersNodes, VetoesAlternates
from scheduler_worker.model.holds import SLOT_PREFIX, STACK_PREFIX, policy_and_limit
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import Offer
from scheduler_worker.model.spec import ServerGroup
from scheduler_worker.plugin import Column, HostState, Mask, Request, Search
from scheduler_worker.state.fleet.fleet import Change
from scheduler_worker.state.fleet.state import ZONE_KEY
from scheduler_worker.state.hardware.fit import consume
from scheduler_worker.state.topology.domains import RACK_KEY
from scheduler_worker.state.topology.occupancy import Locator, Place

# Any other scope is a metadata key of the operator's own, which a refusal must not tell a tenant.
_PUBLIC_SCOPES = {"": "host", RACK_KEY: RACK_KEY, ZONE_KEY: ZONE_KEY}


class _InstancesOnly(Members):
    def _locate(self, finder: Locator, mover: str | None) -> list[Place]:
        members = finder.members(self.group)
        slots = {c.instance_uuid for c in self.search.claims.of_group(self.group.id) if c.slot}
        return [members[uuid] for uuid in members.keys() - slots - {mover}]


def stack_rule(
    search: Search, group_id: str, key: str, counting: type[Members] = Members
) -> Together | Apart:
    policy, limit = policy_and_limit(group_id)
    members = counting(search, ServerGroup(group_id, Policy(policy)), division(key))
    return Together(members) if policy == "affinity" else Apart(members, limit)


def with_places(claim: Claim, host: HostState, places: Mapping[str, str]) -> Claim:
    for key in filter(None, places.values()):
        claim = with_label(claim, host, key)
    return replace(claim, groups={**claim.groups, **places})


class StackCheck(Check, RuleFilter, AmendsClaims, VetoesAlternates):
    """For instances that have had a slot. Their places go with them, even to a forced host."""

    name = "stack rules"
    once_per_request = False

    def applies(self, request: Request) -> bool:
        return bool(request.held and request.held.places)

    def make_rules(self, search: Search) -> list[Rule]:
        rules = {} if search.request.is_forced else _rules_of(search.request)
        return [stack_rule(search, id, key) for id, key in rules.items()]

    def capacity(self, search: Search) -> Column:
        anywhere = np.full(len(search.fleet), np.inf)
        return super().capacity(search) if self.rules(search) else anywhere

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        assert search.request.held
        return with_places(claim, host, search.request.held.places.get(claim.instance_uuid, {}))

    def allows_alternates(self, search: Search) -> bool:
        return not _rules_of(search.request)

    def requirement(self, request: Request) -> str:
        needs = {
            f"{policy_and_limit(id)[0]} by {_PUBLIC_SCOPES.get(key, 'domain')}"
            for id, key in _rules_of(request).items()
        }
        return f"its stack's {' and '.join(sorted(needs))}"

    def why_not(self, host: HostState, search: Search) -> str:
        return RuleFilter.why_not(self, host, search)


def _rules(places: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(id, key) for id, key in places.items() if id.startswith(STACK_PREFIX)]


def _rules_of(request: Request) -> dict[str, str]:
    assert request.held
    return dict(rule for places in request.held.places.values() for rule in _rules(places))


class SlotCheck(Check, CountingFilter, AmendsClaims, PrefersNodes, VetoesAlternates):
    """The booking has set the slots on offer aside, so the other steps see their room as free."""

    name = "hold"
    objection = "has no free slot of the hold that is large enough"
    once_per_request = False

    def applies(self, request: Request) -> bool:
        return bool(request.held and request.held.offers)

    def capacity(self, search: Search) -> Column:
        assert search.request.held
        room = np.full(len(search.fleet), np.inf if search.request.held.is_optional else 0.0)
        # A slot may have come to break a rule, and not have been moved yet.
        under = functools.cache(
            lambda id, key: stack_rule(search, id, key, _InstancesOnly).capacity()
        )
        for row, offers in _left(search).items():
            offers[:] = (x for x in offers if all(under(*rule)[row] for rule in _rules(x.places)))
            room[row] += len(offers)
        return room

    def has_exact_capacity(self, request: Request) -> bool:
        assert request.held
        return not any(_rules(offer.places) for offer in request.held.offers)

    def preference(self, search: Search) -> Mask:
        """The smallest slots, or a small instance might leave a large one with none."""
        ranks = np.full(len(search.fleet), np.inf)
        for row, offers in _left(search).items():
            ranks[row] = offers[0].rank if offers and search.candidates[row] else np.inf
        smallest: Mask = ranks == ranks.min()
        return smallest

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        offers = _left(search).get(host.row)
        return with_places(claim, host, offers.pop(0).places) if offers else claim

    def allows_alternates(self, search: Search) -> bool:
        return False

    def requirement(self, request: Request) -> str:
        return "a free slot of its hold"


class HeldHardwareCheck(Check):
    """The host chooses a guest's cells, and knows of no slot. Those must fit in what it leaves."""

    name = "held hardware"
    objection = "would give the instance NUMA cells or devices that a hold needs"
    once_per_request = False

    def applies(self, request: Request) -> bool:
        return bool(request.held and request.held.guards_hardware)

    def mask(self, search: Search) -> Mask:
        demand = search.request.hardware
        assert demand

        def leaves_enough(held: Any) -> bool:
            if held:
                (left, slots), rules = held
                for turn, each in enumerate((demand, *slots)):
                    if (left := consume(left, each, rules)) is None:
                        return not turn  # if the instance itself does not fit, a filter says why
            return True

        by_held = search.fleet.categories(
            "held hardware",
            lambda x: x.held_hardware and (x.held_hardware, x.fit_rules),
            Change.HARDWARE,
        )
        return by_held.judge(demand, leaves_enough)


def _left(search: Search) -> dict[int, list[Offer]]:
    """By row, the offers that no pick of this search has taken, smallest first."""
    return search.prepared(_offers_by_row)


def _offers_by_row(search: Search) -> dict[int, list[Offer]]:
    assert search.request.held
    by_row: dict[int, list[Offer]] = {}
    for offer in search.request.held.offers:
        slots = (id for id in offer.places if id.startswith(SLOT_PREFIX))
        if (node := search.fleet.get(offer.node)) and not any(map(search.claims.of_group, slots)):
            by_row.setdefault(node.row, []).append(offer)
    return by_row
