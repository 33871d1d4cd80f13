"""Checks that are always on: an instance goes where its slot is, and keeps its stack's rules."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from scheduler_worker.engine.filters.base import Check, CountingFilter
from scheduler_worker.engine.filters.rule_filter import RuleFilter
from scheduler_worker.engine.filters.rules import Apart, Members, Rule, Together, division
from scheduler_worker.engine.filters.steering import (
    AmendsClaims,
    PrefersNodes,
    VetoesAlternates,
    with_groups,
)
from scheduler_worker.model.groups import Group
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import HoldLink, HoldTerms, Offer
from scheduler_worker.plugin import Column, HostState, Mask, Request, Search
from scheduler_worker.state.fleet.fleet import Change
from scheduler_worker.state.fleet.state import ZONE_KEY
from scheduler_worker.state.hardware.fit import consume
from scheduler_worker.state.topology.domains import RACK_KEY

# Any other scope is a metadata key of the operator's own, which a refusal must not tell a tenant.
_PUBLIC_SCOPES = {"": "host", RACK_KEY: RACK_KEY, ZONE_KEY: ZONE_KEY}


class InstancesOnly(Members):
    counts_free_slots = False


def stack_rule(search: Search, group: Group, counting: type[Members] = Members) -> Together | Apart:
    members = counting(search, group.as_server_group(), division(group.scope))
    return Apart(members, group.limit) if group.policy.keeps_apart else Together(members)


def _linked(claim: Claim, host: HostState, link: HoldLink) -> Claim:
    return replace(
        with_groups(claim, host, link.groups), hold_id=link.hold_id, slot_id=link.slot_id
    )


def _terms(request: Request) -> HoldTerms:
    """A chain has these checks only for a request that has terms."""
    assert request.hold_terms
    return request.hold_terms


class StackCheck(Check, RuleFilter, AmendsClaims, VetoesAlternates):
    """An instance that belongs to a hold still does after a move, even after a forced one."""

    name = "hold rules"
    once_per_request = False

    def applies(self, request: Request) -> bool:
        return bool(_terms(request).links)

    def make_rules(self, search: Search) -> list[Rule]:
        groups = [] if search.request.is_forced else _stack_groups(search.request)
        return [stack_rule(search, group) for group in groups]

    def capacity(self, search: Search) -> Column:
        anywhere = np.full(len(search.fleet), np.inf)
        return super().capacity(search) if self.rules(search) else anywhere

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        link = _terms(search.request).links.get(claim.instance_uuid)
        return _linked(claim, host, link) if link else claim

    def allows_alternates(self, search: Search) -> bool:
        return not _stack_groups(search.request)

    def requirement(self, request: Request) -> str:
        needs = {
            f"{group.policy} by {_PUBLIC_SCOPES.get(group.scope, 'domain')}"
            for group in _stack_groups(request)
        }
        return f"its hold's {' and '.join(sorted(needs))}"

    def why_not(self, host: HostState, search: Search) -> str:
        return RuleFilter.why_not(self, host, search)


def _stack_groups(request: Request) -> list[Group]:
    links = _terms(request).links.values()
    return list({group.id: group for link in links for group in link.groups}.values())


class SlotCheck(Check, CountingFilter, AmendsClaims, PrefersNodes, VetoesAlternates):
    """Passes the nodes of the slots on offer, whose room the other steps see as free."""

    name = "hold"
    objection = "has no free slot of the hold that is large enough"
    once_per_request = False

    def applies(self, request: Request) -> bool:
        return bool(_terms(request).offers)

    def capacity(self, search: Search) -> Column:
        room = np.full(len(search.fleet), np.inf if _terms(search.request).is_optional else 0.0)
        # A slot may have come to break a rule of its stack, and not have been moved yet.
        offers = _terms(search.request).offers
        groups = {group.id: group for offer in offers for group in offer.link.groups}
        allows = {id: stack_rule(search, x, InstancesOnly).mask() for id, x in groups.items()}
        for row, left in offers_left(search).items():
            left[:] = (x for x in left if all(allows[group.id][row] for group in x.link.groups))
            room[row] += len(left)
        return room

    def has_exact_capacity(self, request: Request) -> bool:
        return not any(offer.link.groups for offer in _terms(request).offers)

    def preference(self, search: Search) -> Mask:
        """The smallest slots come first, or a small instance might leave a large one with none."""
        ranks = {
            row: left[0].rank
            for row, left in offers_left(search).items()
            if left and search.candidates[row]
        }
        smallest = min(ranks.values(), default=None)
        nodes = search.fleet.nodes
        return search.fleet.mask_of(nodes[row] for row in ranks if ranks[row] == smallest)

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        left = offers_left(search).get(host.row)
        return _linked(claim, host, left.pop(0).link) if left else claim

    def allows_alternates(self, search: Search) -> bool:
        return False

    def requirement(self, request: Request) -> str:
        return "a free slot of its hold"


class HeldHardwareCheck(Check):
    """The host chooses a guest's cells, and knows of no slots. They must fit in what it leaves."""

    name = "held hardware"
    objection = "would give the instance NUMA cells or devices that a hold needs"
    once_per_request = False

    def applies(self, request: Request) -> bool:
        return _terms(request).guards_hardware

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
            lambda x: x.reserved_hardware and (x.reserved_hardware, x.fit_rules),
            Change.HARDWARE,
        )
        return by_held.judge(demand, leaves_enough)


def offers_left(search: Search) -> dict[int, list[Offer]]:
    """By row, the offers that no pick of this search has taken, smallest first."""
    return search.prepared(_offers_by_row)


def _offers_by_row(search: Search) -> dict[int, list[Offer]]:
    by_row: dict[int, list[Offer]] = {}
    for offer in _terms(search.request).offers:
        is_taken = search.cache.members.of_slot(offer.link.slot_id or "")
        if (node := search.fleet.get(offer.node)) and not is_taken:
            by_row.setdefault(node.row, []).append(offer)
    return by_row
