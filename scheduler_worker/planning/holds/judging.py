"""Decides which slots are short: those that their node can no longer honour."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters.breaches import Standing
from scheduler_worker.engine.filters.rules import division
from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.model.holds import Hold, Slot
from scheduler_worker.model.policies import NOVAS_HARD_POLICIES
from scheduler_worker.planning.holds.search import StackSearch
from scheduler_worker.plugin import HostState, Mask, Request
from scheduler_worker.state.charges import is_report_older
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.topology.occupancy import Locator


class Verdicts(NamedTuple):
    sound: list[Slot]
    short: list[Slot]
    # This worker's reports are behind, so it cannot tell yet.
    in_doubt: list[Slot]


def judge(
    engine: Engine, draft: Draft, hold: Hold, slots: Sequence[Slot], are_in_breach: bool = False
) -> Verdicts:
    """The slots are the hold's, and no instance has them. The draft is left as it was."""
    cache, verdicts, to_try = draft.cache, Verdicts([], [], []), []
    suitable = {name: _suitable(engine, draft, hold, name) for name in {x.member for x in slots}}
    may_yet_report = len(cache.fleet) < cache.fleet_size.hosts_up
    for slot in slots:
        node = cache.fleet.get(slot.node_key) if slot.node_key else None
        # While it was short, its place in its groups may have gone to another.
        is_returning = slot.group_ids and cache.slots.state_of(slot) == "short"
        if node is None:
            is_awaited = may_yet_report and cache.slots.state_of(slot) == "free"
            (verdicts.in_doubt if is_awaited else verdicts.short).append(slot)
        elif not suitable[slot.member][node.row]:
            verdicts.short.append(slot)
        elif not (are_in_breach or is_returning or is_overbooked(node)):
            verdicts.sound.append(slot)
        elif any(
            is_report_older(node, x.report_timestamp, x.since)
            for x in cache.charges.on_node(node.key)
        ):
            verdicts.in_doubt.append(slot)
        else:
            to_try.append(slot)
    fitting = _that_still_fit(engine, draft, hold, to_try) if to_try else set()
    for slot in to_try:
        (verdicts.sound if slot.id in fitting else verdicts.short).append(slot)
    return verdicts


def slots_in_breach(draft: Draft, hold: Hold) -> list[Slot]:
    """The free slots that may be to blame where one of their groups' rules is broken."""
    cache, found = draft.cache, dict[str, Slot]()
    group_ids = dict.fromkeys(id for member in hold.members for id in member.group_ids)
    for group in cache.groups.among(group_ids):
        if group.policy not in NOVAS_HARD_POLICIES or group.kind == "placement_rule":
            continue
        slots = {x.id: x for x in cache.slots.free(group.id)}
        nodes = {id: cache.fleet.get(x.node_key) for id, x in slots.items() if x.node_key}
        members = Locator(cache).members(group.as_server_group())
        members |= {id: [node] for id, node in nodes.items() if node}
        standing = Standing(group.as_server_group(), division(group.scope)(cache.fleet), members)
        found |= {id: slots[id] for id in standing.suspects if id in slots}
    return list(found.values())


def is_overbooked(node: HostState) -> bool:
    """Whether the node may lack some of the room that is reserved on it."""
    if not node.reserved_count:
        return False
    usage = node.resource_usage()
    return (
        node.hardware_overbooked
        or (node.is_bare_metal and node.num_instances > 1)
        or any(name not in usage or usage[name].free < 0 for name in node.reserved)
    )


def _suitable(engine: Engine, draft: Draft, hold: Hold, member: str) -> Mask:
    """The nodes that are up, and of the right zone, traits and so on."""
    is_up = draft.cache.fleet.is_up(draft.now)
    with contextlib.suppress(SchedulerError):
        search = engine.search(draft, Request.of(hold.member(member).spec, ""))
        return is_up & engine.chain(search).eligible(search)
    return is_up


def _that_still_fit(engine: Engine, draft: Draft, hold: Hold, slots: list[Slot]) -> set[str]:
    """Take the slots off their nodes, and put back one by one those that the engine accepts."""
    book, fitting, full = draft.cache.slots, set[str](), set()
    keys = {slot.node_key for slot in slots if slot.node_key}
    short = filter(None, (book.get(id) for key in keys for id in book.short_ids_on(key)))
    # Those that have been sound until now, and of them the oldest, have the first call on the room.
    slots = sorted(
        slots,
        key=lambda slot: (
            book.state_of(slot) == "short",
            slot.placed_at,
            slot.fitting_turn,
            slot.number,
        ),
    )
    with draft.trial(), contextlib.suppress(SchedulerError):
        draft.remove([*short, *slots])
        search = StackSearch(engine, draft, hold, slots)
        for slot in slots:
            if (slot.member, slot.node_key) not in full and search.check([slot]).slots:
                fitting.add(slot.id)
            else:
                full.add((slot.member, slot.node_key))
    return fitting
