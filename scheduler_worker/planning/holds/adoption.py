"""Gives a running instance the slot that its hint names, where the ledger does not know of it.

That happens when the ledger is restored from a backup that is older than the instance.
"""

from msgspec.structs import replace

from scheduler_worker.engine.holds.members import named_members
from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.holds import MEMBER_HINT, Hold, Slot
from scheduler_worker.model.records import Claim
from scheduler_worker.plugin import HostState
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.holds.settling import taken


def strays(cache: HostCache, hold: Hold) -> list[tuple[str, HostState]]:
    """The instances that are reported with the hold's hint, and that no record ties to any hold."""
    return [
        (uuid, node)
        for uuid, node in cache.fleet.listed_with_hint(hold.name)
        if all(record.hold_id is None for record in cache.records_of(uuid))
        and hold.project_id in (None, node.listed[uuid].project_id or hold.project_id)
    ]


def live_strays(cache: HostCache, hold: Hold, now: float) -> list[tuple[str, HostState]]:
    """A dead host's last report may list an instance that has been evacuated and deleted since."""
    return [(uuid, node) for uuid, node in strays(cache, hold) if not cache.is_stale(node, now)]


def adopt_strays(draft: Draft, hold: Hold) -> None:
    cache, claims = draft.cache, list[Claim]()
    for uuid, node in live_strays(cache, hold, draft.now):
        slot = _slot_for(cache, hold, uuid, node)
        group_ids = tuple(group.id for group in hold.groups_of(slot.member)) if slot else ()
        claim = cache.claim_of_running(
            uuid, node, draft.now, group_ids, hold.id, slot.id if slot else None
        )
        draft.add([claim, taken(slot, claim)] if slot else [claim])
        claims.append(claim)
    draft.keep()
    cache.claims.confirm(claims, draft.now)


def pass_over_strays(draft: Draft, hold: Hold) -> None:
    """For a new hold. Instances that name it already are of an earlier hold, and get no slot."""
    cache = draft.cache
    draft.add(
        cache.claim_of_running(*each, draft.now, (), hold.id, None) for each in strays(cache, hold)
    )


def _slot_for(cache: HostCache, hold: Hold, uuid: str, node: HostState) -> Slot | None:
    """The slot that it took was on its node, unless it has moved since."""
    names = [member.name for member in hold.members]
    instance = node.listed[uuid]
    if instance.shape and (spec := instance.shape.spec):
        try:
            members = named_members(replace(spec, project_id=hold.project_id), cache)
            names = [each.member.name for each in members]
        except NoValidHost:  # it may have been resized beyond any slot
            names = [name for name in names if spec.hint(MEMBER_HINT) in (None, name)]

    def fits(slot: Slot) -> bool:
        return slot.hold_id == hold.id and slot.is_free and slot.member in names

    here = list(filter(fits, cache.slots.charged_to(node.key)))
    found = here or list(filter(fits, cache.slots.of_hold(hold.id)))
    return min(found, key=lambda slot: names.index(slot.member), default=None)
