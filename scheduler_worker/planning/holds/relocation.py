"""Finds other nodes for slots that cannot stay where they are."""

import contextlib
from collections.abc import Sequence

from scheduler_worker.engine.engine import Engine
from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.model.holds import Hold, Slot
from scheduler_worker.model.limits import MAX_STACK_INSTANCES
from scheduler_worker.planning.failover.check import fallbacks_of_slots
from scheduler_worker.planning.holds.search import StackSearch, brief_effort
from scheduler_worker.plugin import HostState, Mask
from scheduler_worker.state.draft import Draft


def find_nodes(
    engine: Engine,
    draft: Draft,
    hold: Hold,
    slots: Sequence[Slot],
    among: Mask,
    most_together: int = MAX_STACK_INSTANCES,
) -> list[Slot]:
    """New versions of as many of the slots as have somewhere to go. The draft is left as it was.

    Slots under rules are first tried together, and then together with the hold's other free slots,
    which may have to follow them, as long as that makes no more than `most_together`.
    """
    fallbacks = fallbacks_of_slots(engine, draft, slots)

    def search(some: Sequence[Slot]) -> list[Slot]:
        """What it finds stays in the draft."""
        savepoint = draft.savepoint()
        # After an error, such as a plug-in's failure, the slots stay short.
        with contextlib.suppress(SchedulerError):
            stack = StackSearch(engine, draft, hold, some, fallbacks)
            return stack.run(brief_effort(len(some)), among).slots
        draft.roll_back(savepoint)
        return []

    with draft.trial():
        draft.remove(slots)
        if hold.rules:
            if len(slots) <= most_together and (found := search(slots)):
                return found
            if 0 < free_count(hold, draft) <= most_together - len(slots):
                others = [
                    x for each in hold.members for x in draft.cache.slots.free((hold.id, each.name))
                ]
                with draft.trial():
                    draft.remove(others)
                    if found := search([*slots, *others]):
                        return found
        found, hopeless = [], set()
        for slot in slots:
            if slot.member not in hopeless:
                found += (placed := search([slot]))
                hopeless |= set() if placed else {slot.member}
        return found


def move_slots(engine: Engine, draft: Draft, hold: Hold, moved: Sequence[Slot]) -> bool:
    """Make the moves that `find_nodes` found, if all of them can still be made. Says whether."""
    book = draft.cache.slots
    present = [book.get(slot.id) for slot in moved]
    if not all(slot and slot.is_free for slot in present):
        return False
    savepoint = draft.savepoint()
    with contextlib.suppress(SchedulerError):
        # As in the search, the hold's other short slots do not stand in the way.
        targets, ids = {slot.node_key for slot in moved}, {slot.id for slot in moved}
        short = (book.get(id) for key in targets if key for id in book.short_ids_on(key))
        waiting = [x for x in short if x and x.hold_id == hold.id and x.id not in ids]
        leaving = list(filter(None, present))
        fallbacks = fallbacks_of_slots(engine, draft, leaving)
        draft.remove([*moved, *waiting])
        if StackSearch(engine, draft, hold, leaving, fallbacks).check(moved).slots:
            draft.add(waiting)
            return True
    draft.roll_back(savepoint)
    return False


def move_slots_off(engine: Engine, draft: Draft, nodes: Sequence[HostState], among: Mask) -> None:
    """For a plan: do in the draft what a worker would do once these nodes were disabled."""
    by_hold: dict[str, list[Slot]] = {}
    for node in nodes:
        for slot in draft.cache.slots.charged_to(node.key):
            by_hold.setdefault(slot.hold_id, []).append(slot)
    for hold in filter(None, map(draft.cache.holds.get, sorted(by_hold))):
        draft.add(find_nodes(engine, draft, hold, by_hold[hold.id], among))


def free_count(hold: Hold, draft: Draft) -> int:
    return sum(draft.cache.slots.free_count((hold.id, member.name)) for member in hold.members)
