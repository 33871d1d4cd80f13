"""What holds mean for a request: the slots that it is offered, or the hold that it belongs to.

To offer a slot is to take it out of the draft, so that every filter sees its room as free. That
takes time for each slot. So a request is offered a few, from nodes that are likely to suit it, and
is offered more only if those do not do.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from scheduler_worker.engine.booking import start_search
from scheduler_worker.engine.drivers.driver import Driver
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.filters.load import IoOpsFilter
from scheduler_worker.engine.filters.numa import NUMATopologyFilter
from scheduler_worker.engine.filters.pci import PciPassthroughFilter
from scheduler_worker.engine.filters.rule_filter import RuleFilter
from scheduler_worker.engine.filters.rules import Together
from scheduler_worker.engine.holds.checks import SlotCheck
from scheduler_worker.engine.holds.members import HoldMember, named_members, open_members
from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.holds import HOLD_HINT
from scheduler_worker.model.records import Claim
from scheduler_worker.model.refusal import Step
from scheduler_worker.model.request import HoldLink, HoldTerms, Offer, Request
from scheduler_worker.plugin import Column, Filter, Mask, Search
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.columns.table import Rows
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.groups.members import MemberRecord

# The first try has this many more slots than instances. Each later try has so many times more.
_SPARE_OFFERS, _GROWTH = 2, 8


def with_terms(
    driver: Driver, draft: Draft, request: Request, every_slot: bool = False
) -> Iterator[Request]:
    """The request with its `hold_terms`, once for each try. If all are refused, the last tells why.

    With `every_slot` there is one try, which is offered them all. Raises NoValidHost.
    """
    cache, name = draft.cache, request.hint(HOLD_HINT)
    if request.is_rebuild or request.hold_terms:
        yield request
        return
    request = guarding_hardware(request, cache)
    own = [record for uuid in request.instance_uuids for record in cache.records_of(uuid)]
    if not (name or own or cache.holds.any_open_to(request.project_id)):
        yield request
        return
    # Nova names the cell of an instance that it has built before, even if that is shelved now.
    is_first_boot = not request.destination.cell_uuid
    if (own and not is_first_boot) or _is_running(request, own, cache):
        yield keeping_links(request, own, cache)
        return

    must_take = bool(name) and is_first_boot
    members = _members(request, cache, must_take)
    finder = _OfferFinder(driver, draft, request, members, must_take)
    offers, found = finder.offers(own, every_slot), tuple[Offer, ...]()
    size = len(request.instance_uuids) + _SPARE_OFFERS
    while (
        not every_slot
        and len(found := (*found, *itertools.islice(offers, size - len(found)))) == size
    ):
        yield _offered(request, found, cache)
        size *= _GROWTH
    found += tuple(offers)

    if name and not is_first_boot:  # an unshelved instance needs no slot, but is still of its stack
        if found and not every_slot:
            yield _offered(request, found, cache)
        links = {uuid: _link(each, None) for uuid in request.instance_uuids for each in members[:1]}
        yield _with(request, links=links)
    elif found:
        yield _offered(request, found, cache, is_optional=not must_take)
    elif must_take:
        raise finder.why_none()
    else:
        yield request


def guarding_hardware(request: Request, cache: HostCache) -> Request:
    is_needed = request.hardware and cache.slots.keep_hardware
    return _with(request, guards_hardware=True) if is_needed else request


def keeping_links(request: Request, own: Iterable[MemberRecord], cache: HostCache) -> Request:
    """For instances that move: their slots and their stack's rules go with them."""
    links = {record.instance_uuid: link for record in own if (link := _link_in(record, cache))}
    return _with(request, links=links) if links else request


def _with(request: Request, **terms: Any) -> Request:
    return replace(request, hold_terms=replace(request.hold_terms or HoldTerms(), **terms))


def _link(of: HoldMember, slot_id: str | None) -> HoldLink:
    return HoldLink(of.hold.id, slot_id, of.hold.groups_of(of.member.name))


def _link_in(record: MemberRecord, cache: HostCache) -> HoldLink | None:
    groups = tuple(x for x in cache.groups.among(record.group_ids) if x.kind == "stack_rule")
    if record.hold_id is None and not groups:
        return None
    return HoldLink(record.hold_id or "", record.slot_id, groups)


def _is_running(request: Request, own: list[MemberRecord], cache: HostCache) -> bool:
    fleet = cache.fleet
    listed = (uuid in node.listed for uuid in request.instance_uuids for node in fleet.locate(uuid))
    return any(not isinstance(x, Claim) or x.is_confirmed for x in own) or any(listed)


def _members(request: Request, cache: HostCache, must_take: bool) -> list[HoldMember]:
    if must_take:
        return named_members(request, cache)
    if not request.hint(HOLD_HINT):
        return open_members(request, cache)
    with contextlib.suppress(NoValidHost):
        return named_members(request, cache)
    return []


def _offered(
    request: Request, offers: Sequence[Offer], cache: HostCache, is_optional: bool = False
) -> Request:
    slots = cache.slots
    offered = [x for offer in offers if (x := slots.get(offer.link.slot_id or "")) and x.is_free]
    set_aside = [slot.id for slot in offered]
    # A slot is the instance's own even if the host gives it cells on which other slots had counted.
    may_displace = request.hardware and not (is_optional and len(request.instance_uuids) > 1)
    alike = {x.node_key for x in offered if may_displace and x.usage.hardware == request.hardware}
    for key in {offer.node for offer in offers}:
        set_aside += slots.short_ids_on(key)  # they must not keep a sound slot from being taken
        if key in alike:
            set_aside += (slot.id for slot in slots.charged_to(key) if slot.usage.hardware)
    return _with(request, offers=tuple(offers), set_aside=tuple(set_aside), is_optional=is_optional)


class _OfferFinder:
    """Finds free slots on the nodes that pass every step which the slots' own room cannot sway."""

    def __init__(
        self,
        driver: Driver,
        draft: Draft,
        request: Request,
        members: list[HoldMember],
        must_take: bool,
    ) -> None:
        self._driver, self._draft, self._request = driver, draft, request
        self._slots = draft.cache.slots
        self._members = members
        self._must_take = must_take

    def offers(self, own: list[MemberRecord], every_slot: bool) -> Iterator[Offer]:
        """What an earlier call for these instances was given comes first, then the smallest."""
        cache, request = self._draft.cache, self._request
        earlier = {
            link.slot_id: Offer(record.node_key, link, rank=-1)
            for record in own
            if (link := _link_in(record, cache))
        }
        yield from earlier.values()
        if not any(self._slots.free_count(each.tag) for each in self._members):
            return
        with self._draft.trial():
            self._draft.remove(own)  # as in the decision, they must not be in their own way
            search, chain = self._eligible()
            chain.narrow(search)
            together = [x for x in chain.couplings(search) if isinstance(x, Together)]
        search.memo.clear()  # a cycle, whose columns would wait for the garbage collector

        on_node = collections.Counter(offer.node for offer in earlier.values())
        order = self._in_order(search.candidates, together)
        for rank, each in enumerate(self._members):
            most = each.hold.size if every_slot else len(request.instance_uuids)
            if request.hardware not in (None, each.member.spec.hardware):
                most = 1  # or it might use cells or devices of a slot that it then does not take
            if not self._slots.free_count(each.tag):
                continue
            for row in order[self._slots.free_by_node(each.tag)[order] > 0]:
                key = cache.fleet.nodes[row].key
                free = self._slots.free_on(each.tag, key)
                for slot in list(itertools.islice(free, max(most - on_node[key], 0))):
                    on_node[key] += 1
                    yield Offer(key, _link(each, slot.id), rank)

    def why_none(self) -> NoValidHost:
        name = self._request.hint(HOLD_HINT)
        if not any(self._slots.free_count(each.tag) for each in self._members):
            return NoValidHost(f"Hold {name!r} has no free slot that is large enough.")
        search, chain = self._eligible()
        before = int(search.candidates.sum())
        search.candidates = search.candidates & (self._slots_by_node() > 0)
        counts = [Step(SlotCheck.name, before, int(search.candidates.sum())), *chain.narrow(search)]
        if len(counts) > 1 and not counts[-1].after:
            return NoValidHost(chain.refusal(counts, search))
        return NoValidHost(f"Hold {name!r} has no free slot on a host that suits the request.")

    def _eligible(self) -> tuple[Search, FilterChain]:
        """A search that is past the once-per-request steps, and the later steps that may run."""
        search, chain = (
            start_search(self._draft, self._request, counts_free_slots=False),
            self._driver.chain(self._request),
        )
        chain.eligible(search)
        return search, chain.only(self._ignores_slots)

    def _ignores_slots(self, step: Filter) -> bool:
        if isinstance(step, NUMATopologyFilter | PciPassthroughFilter):
            return not any(each.member.spec.hardware for each in self._members)
        return isinstance(step, RuleFilter | IoOpsFilter)

    def _slots_by_node(self) -> Column:
        total: Column = np.sum([self._slots.free_by_node(x.tag) for x in self._members], axis=0)
        return total

    def _in_order(self, likely: Mask, together: list[Together]) -> Rows:
        """The rows of the nodes whose slots are to be offered."""
        wanted = len(self._request.instance_uuids)
        if not (together and wanted > 1 and self._must_take):
            return np.flatnonzero(likely)
        # The instances must share a domain, so the domains are offered whole, the fullest first.
        # If none has enough slots, only the fullest is offered, so that the refusal comes quickly.
        kinds = together[0].domains.kind_of_node
        reach = together[0].domains.within_reach(self._slots_by_node() * likely)
        has_enough = reach >= wanted
        rows = np.flatnonzero(likely & (has_enough | (kinds == kinds[reach.argmax()])))
        return rows[np.lexsort((kinds[rows], -reach[rows]))]
