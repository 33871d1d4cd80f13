"""Puts a new hold, or a changed one, into a draft: all of its slots or none."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from scheduler_worker.engine.engine import Engine
from scheduler_worker.model.errors import InvalidRequest, NoValidHost
from scheduler_worker.model.groups import Group
from scheduler_worker.model.holds import Hold, Slot, StackRule
from scheduler_worker.model.policies import NOVAS_HARD_POLICIES
from scheduler_worker.model.request import HoldLink, HoldTerms, Request
from scheduler_worker.model.text import counted
from scheduler_worker.planning.holds.search import as_claimed, chain_for_slots
from scheduler_worker.state.draft import Draft


def new_id() -> str:
    """For a hold, or for the group of one of its rules."""
    return os.urandom(16).hex()


def book_plain(engine: Engine, draft: Draft, hold: Hold) -> Hold:
    """Place a plain hold's slots, and return the hold as it is to be stored. Raises NoValidHost.

    A hard policy of its server group also becomes a rule of the hold. It then binds the instances
    that take the slots even if their own requests do not name the group.
    """
    (member,) = hold.members
    slots = _place_alike(engine, draft, hold, hold.new_slots())
    asked = member.spec.group
    if (
        asked
        and asked.policy in NOVAS_HARD_POLICIES
        and (known := draft.cache.groups.get(asked.id))
    ):
        group = Group(new_id(), asked.policy, known.scope, asked.max_server_per_host, "stack_rule")
        hold = replace(hold, rules=(StackRule((member.name,), group),))
        slots = [replace(slot, group_ids=(*slot.group_ids, group.id)) for slot in slots]
        draft.add([group])
    draft.add(slots)
    return with_groups_of(hold, slots)


def with_groups_of(hold: Hold, slots: Sequence[Slot]) -> Hold:
    """Only the plug-ins can tell which groups a spec joins, so the hold notes what they said."""
    group_ids = {slot.member: slot.group_ids for slot in slots}
    members = (replace(member, group_ids=group_ids[member.name]) for member in hold.members)
    return replace(hold, members=tuple(members))


def resize(engine: Engine, draft: Draft, hold: Hold, count: int) -> Hold:
    """Give a plain hold this many slots, and return it. Raises NoValidHost or InvalidRequest."""
    (member,), book = hold.members, draft.cache.slots
    slots = book.of_hold(hold.id)
    if (taken := sum(not slot.is_free for slot in slots)) > count:
        raise InvalidRequest(f"count: hold {hold.name!r} has {taken} slots that are taken")
    member = replace(member, count=count)
    draft.remove(book.least_wanted(slots, len(slots) - count))
    if more := hold.more_slots(member, slots):
        try:
            draft.add(_place_alike(engine, draft, hold, more))
        except NoValidHost as error:
            room = (
                f"The hold still has {counted(len(slots), 'slot')}. "
                f"Room was found for {error.refusal.placed} more."
            )
            remark = f"{error.refusal.remark} {room}".strip()
            raise NoValidHost(replace(error.refusal, remark=remark)) from None
    return replace(hold, members=(member,))


def _place_alike(engine: Engine, draft: Draft, hold: Hold, slots: list[Slot]) -> list[Slot]:
    """As one request for that many instances would be. The caller adds the slots to the draft."""
    (member,), ids = hold.members, [slot.id for slot in slots]
    link = HoldLink(hold.id, None, hold.groups_of(member.name))
    # With terms of its own, the request is not offered the slots of the project's open holds.
    terms = HoldTerms(links=dict.fromkeys(ids, link) if link.groups else {})
    request = replace(
        engine.prefilter(Request.of(member.spec, *ids), draft.cache), hold_terms=terms
    )
    decision = engine.place(draft, request, chain=chain_for_slots(engine, request))
    if decision.refusal is not None:
        raise NoValidHost(decision.refusal)
    claims = draft.cache.claims.unconfirmed(ids)
    draft.remove(claims)
    return [as_claimed(slot, claim) for slot, claim in zip(slots, claims, strict=True)]
