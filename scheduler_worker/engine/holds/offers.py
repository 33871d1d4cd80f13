"""What holds mean for a request: the slots that it may take, and the places that it has."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from scheduler_worker.engine.booking import Booking, start_search
from scheduler_worker.engine.drivers.driver import Driver
from scheduler_worker.model.errors import NoValidHost, SchedulerError
from scheduler_worker.model.holds import HOLD_HINT, MEMBER_HINT, Hold, Slot, held_places
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import Held, Offer, Request
from scheduler_worker.model.value import NodeKey
from scheduler_worker.plugin import Column, Mask
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.fleet import Change

# Setting a slot aside takes time, so only this many more than a request needs are tried at first.
_SPARE = 16

# A hold, and the position of one of its members.
_Member = tuple[Hold, int]


def bind(driver: Driver, draft: Draft, request: Request, to_all: bool = False) -> Request:
    """The request as it is to be decided. `to_all` offers it every slot. Raises NoValidHost."""
    if request.is_rebuild:
        return request
    return _with_slots(driver, draft, guarding(request, draft.cache), to_all)


def guarding(request: Request, cache: HostCache) -> Request:
    is_needed = request.hardware and cache.claims.free_slot_count
    return _noting(request, guards_hardware=True) if is_needed else request


def _noting(request: Request, **fields: Any) -> Request:
    return replace(request, held=replace(request.held or Held(), **fields))


def _with_slots(driver: Driver, draft: Draft, request: Request, to_all: bool) -> Request:
    cache, name = draft.cache, request.hint(HOLD_HINT)
    own = [claim for uuid in request.instance_uuids for claim in cache.claims.of_instance(uuid)]
    if not (name or own or cache.holds.open_to(request.project_id)):
        return request
    # Nova names the cell of an instance that it has built before, even if that is shelved.
    is_first = not request.destination.cell_uuid
    if (own and not is_first) or _is_built(request, own, cache):
        return following(request, own)
    must_take, wanted = bool(name) and is_first, len(request.instance_uuids)
    members = _members(request, cache, must_take)
    offers = _offers(driver, draft, request, members, own, None if to_all else wanted)
    found = tuple(itertools.islice(offers, None if to_all else wanted + _SPARE))

    is_unshelved = bool(name) and not is_first
    if len(found) == wanted + _SPARE or (found and is_unshelved):
        asked = _offered(request, found, cache)
        if not to_all and _fits(driver, draft, asked):
            return asked
    if is_unshelved:  # it needs no slot, but is still one of its stack
        places = members[0][0].places(members[0][1]) if members else {}
        return _noting(request, places=dict.fromkeys(request.instance_uuids, places))
    if found:
        return _offered(request, (*found, *offers), cache, is_optional=not must_take)
    if must_take:
        is_full = not any(cache.claims.free_slots(hold.id, at) for hold, at in members)
        which = "that is large enough" if is_full else "on a host that suits the request"
        raise NoValidHost(f"Hold {name!r} has no free slot {which}.")
    return request


def following(request: Request, own: Iterable[Claim]) -> Request:
    """For instances that move: their slots and their stack's rules go along."""
    places = {claim.instance_uuid: held for claim in own if (held := held_places(claim.groups))}
    return _noting(request, places=places) if places else request


def free_slots_for(request: Request, cache: HostCache) -> int:
    """How many free slots, of anybody's hold, are large enough for it."""
    members = _large_enough(request, cache.holds)
    return sum(len(cache.claims.free_slots(hold.id, at)) for hold, at in members)


def in_the_way(driver: Driver, draft: Draft, request: Request) -> tuple[str, ...]:
    """For a request that was refused, the holds on whose room it would be placed. For operators."""
    cache, fleet = draft.cache, draft.cache.fleet
    if not cache.claims.free_slot_count:
        return ()
    with contextlib.suppress(SchedulerError), Draft(cache, draft.now) as trial:
        request = request if request.held else bind(driver, draft, request)
        if request.held and request.held.offers and not request.held.is_optional:
            return ()
        able = _eligible(driver, draft, request)
        able &= fleet.derive("free slots", lambda node: node.free_slots, Change.USAGE) > 0
        for name, amount in request.demand.resources.items():
            if amount == request.demand.on_node(False).get(name):
                able &= fleet.resource_usage(name).free + _held(cache, name) >= amount
        rows = np.flatnonzero(able)[: len(request.instance_uuids) + _SPARE].tolist()
        claims = (claim for row in rows for claim in cache.claims.on_node(fleet.nodes[row].key))
        trial.remove(slots := [claim for claim in claims if claim.slot])
        with Booking(trial, request) as booking:
            if slots and driver.decide(booking).refusal is None:
                picked = {claim.node_key for claim in booking.claims}
                return cache.holds.names([each for each in slots if each.node_key in picked])
    return ()


def _held(cache: HostCache, resource: str) -> Column:
    key = "held", resource
    return cache.fleet.derive(key, lambda node: node.held.get(resource, 0), Change.USAGE)


def _is_built(request: Request, own: list[Claim], cache: HostCache) -> bool:
    listed = (uuid in n.listed for uuid in request.instance_uuids for n in cache.fleet.locate(uuid))
    return any(claim.is_confirmed for claim in own) or any(listed)


def _members(request: Request, cache: HostCache, must_take: bool) -> list[_Member]:
    """Those whose slots it may take, smallest first."""
    name, member = request.hint(HOLD_HINT), request.hint(MEMBER_HINT)
    if not name:
        return _large_enough(request, cache.holds.open_to(request.project_id))
    hold = cache.holds.named(name)
    found: list[_Member] = []
    # Another project's hold gets the same words as none, so that its name cannot be guessed.
    if not hold or hold.project_id not in (None, request.project_id):
        fault = f"The project has no hold named {name!r}."
    elif member and all(each.name != member for each in hold.members):
        fault = f"Hold {name!r} has no member {member!r}."
    else:
        found = _large_enough(request, [hold])
        found = [(hold, at) for _, at in found if member in (None, hold.members[at].name)]
        sizes = ", ".join(f"{key}={amount}" for key, amount in request.demand.resources.items())
        fault = f"No slot of hold {name!r} is large enough for {sizes}."
    if must_take and not found:
        raise NoValidHost(fault)
    return found


def _large_enough(request: Request, holds: Iterable[Hold]) -> list[_Member]:
    asked, found = request.demand.resources, list[tuple[float, Hold, int]]()
    for hold in holds:
        for at, member in enumerate(hold.members):
            has = member.request.demand.resources
            if all(amount <= has.get(name, 0) for name, amount in asked.items()):
                spare = sum(1 - asked.get(name, 0) / size for name, size in has.items() if size)
                found.append((spare + (member.request.hardware != request.hardware), hold, at))
    return [(hold, at) for _, hold, at in sorted(found, key=lambda each: each[0])]


def _offers(
    driver: Driver,
    draft: Draft,
    request: Request,
    members: list[_Member],
    own: list[Claim],
    most_per_node: int | None,
) -> Iterator[Offer]:
    """What an earlier call was given comes first, and then the free slots."""
    cache = draft.cache
    earlier = {tuple(held): (c.node_key, held) for c in own if (held := held_places(c.groups))}
    yield from (Offer(key, places, -1) for key, places in earlier.values())
    if not members:
        return
    eligible = _eligible(driver, draft, request)
    on_node = collections.Counter(key for key, _ in earlier.values())
    for rank, (hold, at) in enumerate(members):
        # Were it shown the room of several, it might use cells or devices of one that it leaves.
        is_alike = request.hardware in (None, hold.members[at].request.hardware)
        most = (most_per_node or hold.size) if is_alike else 1
        for claim in cache.claims.free_slots(hold.id, at):
            node = cache.fleet.get(claim.node_key)
            is_sound = Slot.parse(claim.slot) not in cache.holds.short
            if node and eligible[node.row] and is_sound and on_node[node.key] < most:
                on_node[node.key] += 1
                yield Offer(node.key, held_places(claim.groups), rank, claim.id)


def _offered(
    request: Request, offers: tuple[Offer, ...], cache: HostCache, is_optional: bool = False
) -> Request:
    nodes: set[NodeKey] = {offer.node for offer in offers}
    # A slot that is short must not keep a sound one on its node from being taken.
    short = (claim for slot in cache.holds.short for claim in cache.claims.of_group(slot.id))
    set_aside = [claim.id for claim in short if claim.slot and claim.node_key in nodes]
    if request.hardware and not (is_optional and len(request.instance_uuids) > 1):
        # Its slot is its own even if the host gives it cells on which other slots had counted.
        slots = (cache.claims.get(offer.claim_id or "") for offer in offers)
        alike = {slot.node_key for slot in slots if slot and slot.hardware == request.hardware}
        set_aside += (
            c.id for key in alike for c in cache.claims.on_node(key) if c.slot and c.hardware
        )
    set_aside += filter(None, (offer.claim_id for offer in offers))
    return _noting(request, offers=offers, set_aside=tuple(set_aside), is_optional=is_optional)


def _eligible(driver: Driver, draft: Draft, request: Request) -> Mask:
    return driver.chain(request).eligible(start_search(draft, request))


def _fits(driver: Driver, draft: Draft, request: Request) -> bool:
    with Booking(draft, request) as booking:
        return driver.decide(booking).refusal is None
