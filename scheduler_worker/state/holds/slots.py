"""The slots of all holds: which are free and where, and their charge on those nodes."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Literal, TypeVar

import numpy as np

from scheduler_worker.model.holds import Slot
from scheduler_worker.model.records import RecordKey
from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.book import Book
from scheduler_worker.state.charges import Charges
from scheduler_worker.state.columns.index import Index
from scheduler_worker.state.columns.memo import Memo
from scheduler_worker.state.columns.table import Column
from scheduler_worker.state.fleet.charge import Charge
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.groups.members import MemberIndex

# A slot is *short* if no instance has it, and its node cannot honour it or it has no node.
SlotState = Literal["free", "taken", "short"]

K = TypeVar("K")
V = TypeVar("V")

_KEPT_COLUMNS = 64


class SlotBook(Book[Slot]):
    """The slots, indexed by hold, by node and by state.

    Which slots are short is this worker's own judgement, by its own reports, and is not stored. A
    short slot is offered to nobody and counts in no group. It stays charged to its node all the
    same, so that no other request takes room that comes free there.
    """

    kind = Slot

    def __init__(
        self, unsaved: set[RecordKey], fleet: Fleet, charges: Charges, members: MemberIndex
    ) -> None:
        super().__init__(unsaved)
        self._fleet = fleet
        self._charges = charges
        self._members = members
        self._charge_of: dict[str, Charge] = {}
        self._hardware_charges = 0
        self._ids_by_hold: Index[str, str] = Index()
        self._short_ids_by_hold: dict[str, dict[str, None]] = {}
        self._short_ids_by_node: dict[NodeKey | None, dict[str, None]] = {}
        # This has the `placed_at` of each slot that was judged short,
        # so that moving it ends the judgement.
        self._short_since: dict[str, float] = {}
        # This has the free slots by tag and node.
        # A slot's tags are its group ids and (hold id, member).
        self._free: dict[Hashable, dict[NodeKey, dict[str, Slot]]] = {}
        self._free_counts: Counter[Hashable] = Counter()
        self._columns, self._row_order = Memo(_KEPT_COLUMNS), fleet.row_order
        # This rises whenever a member that had no free slot gets one.
        self.replenished = 0
        self.counts: Counter[SlotState] = Counter()
        # These slots are new, or have been freed or moved,
        # and the reconciler has yet to look at them.
        self.to_judge: set[str] = set()
        # This has each slot's node and `placed_at` as they were last kept,
        # to tell when it has moved.
        self._last_final: dict[str, tuple[NodeKey | None, float]] = {}

    # Look-ups

    def state_of(self, slot: Slot) -> SlotState:
        if not slot.is_free:
            return "taken"
        is_short = slot.node_key is None or self._short_since.get(slot.id) == slot.placed_at
        return "short" if is_short else "free"

    def of_hold(self, hold_id: str) -> list[Slot]:
        return [self._by_id[id] for id in self._ids_by_hold[hold_id]]

    def short_of(self, hold_id: str) -> Iterable[Slot]:
        return (self._by_id[id] for id in self._short_ids_by_hold.get(hold_id, ()))

    def short_count(self, hold_id: str) -> int:
        return len(self._short_ids_by_hold.get(hold_id, ()))

    def short_ids_on(self, key: NodeKey) -> Iterable[str]:
        return self._short_ids_by_node.get(key, ())

    def holds_that_are_short(self) -> Iterable[str]:
        return self._short_ids_by_hold.keys()

    def charged_to(self, key: NodeKey) -> list[Slot]:
        """Returns the free and the short slots of a node."""
        return [self._by_id[x.occupant] for x in self._charges.on_node(key) if x.is_reserved]

    @property
    def any_charged(self) -> bool:
        return bool(self._charge_of)

    @property
    def keep_hardware(self) -> bool:
        """Whether any slot is charged with NUMA cells or devices."""
        return self._hardware_charges > 0

    def free_count(self, tag: Hashable) -> int:
        """Counts the free slots with a tag: a group's id, or (a hold's id, a member's name)."""
        return self._free_counts[tag]

    def free(self, tag: Hashable) -> list[Slot]:
        return [slot for slots in self._free.get(tag, {}).values() for slot in slots.values()]

    def free_on(self, tag: Hashable, key: NodeKey) -> Iterable[Slot]:
        return self._free.get(tag, {}).get(key, {}).values()

    def free_by_node(self, tag: Hashable) -> Column:
        """Counts each node's free slots with the tag.

        Later changes alter the column in place, so read it at once.
        """

        def count() -> Column:
            column = np.zeros(len(self._fleet))
            for key, slots in self._free.get(tag, {}).items():
                if node := self._fleet.get(key):
                    column[node.row] = len(slots)
            return column

        return self._current_columns().fetch(tag, count)

    def least_wanted(self, slots: list[Slot], count: int) -> list[Slot]:
        """Returns the slots to give up when a hold shrinks: short ones first, taken ones last."""
        order = ("short", "free", "taken")
        ranked = sorted(slots, key=lambda slot: (order.index(self.state_of(slot)), -slot.number))
        return ranked[: max(count, 0)]

    # Changes

    def judge(self, slot: Slot, is_short: bool) -> None:
        """Records whether a slot that no instance has is short, as its node cannot honour it."""
        self._update_indexes(slot, -1)
        if is_short:
            self._short_since[slot.id] = slot.placed_at
        else:
            self._short_since.pop(slot.id, None)
        self._update_indexes(slot, 1)

    def _note_final(self, id: str) -> None:
        self._members.changed_slots.add(id)
        if not (slot := self.get(id)):
            self._short_since.pop(id, None)
            self._last_final.pop(id, None)
            self.to_judge.discard(id)
        elif self._last_final.get(id) != (position := (slot.node_key, slot.placed_at)):
            self._last_final[id] = position
            self.to_judge.add(id)

    def _reindex(self, changes: list[tuple[Slot | None, Slot | None]]) -> None:
        removed, added = [], []
        for old, new in changes:
            if old:
                self._ids_by_hold.remove(old.hold_id, old.id)
                self._update_indexes(old, -1)
                if charge := self._charge_of.pop(old.id, None):
                    removed.append(charge)
            if new:
                self._ids_by_hold.add(new.hold_id, new.id)
                self._update_indexes(new, 1)
                if new.is_free and new.node_key:
                    self._charge_of[new.id] = charge = Charge(
                        new.id,
                        new.node_key,
                        new.usage,
                        new.fitting_turn,
                        new.placed_at,
                        new.report_timestamp,
                        is_reserved=True,
                    )
                    added.append(charge)
        self._hardware_charges += sum(x.usage.hardware is not None for x in added)
        self._hardware_charges -= sum(x.usage.hardware is not None for x in removed)
        self._charges.update(removed, added)

    def _update_indexes(self, slot: Slot, change: Literal[1, -1]) -> None:
        """Add the slot to the indexes of its state, or take it out of them."""
        state = self.state_of(slot)
        self.counts[state] += change
        if state == "short":
            _set_or_drop(self._short_ids_by_hold, slot.hold_id, slot.id, None, change)
            _set_or_drop(self._short_ids_by_node, slot.node_key, slot.id, None, change)
        elif state == "free" and slot.node_key:
            node, columns = self._fleet.get(slot.node_key), self._current_columns()
            self.replenished += (slot.hold_id, slot.member) not in self._free
            for tag in ((slot.hold_id, slot.member), *slot.group_ids):
                _set_or_drop(self._free.setdefault(tag, {}), slot.node_key, slot.id, slot, change)
                self._free_counts[tag] += change
                if not self._free_counts[tag]:
                    del self._free_counts[tag], self._free[tag]
                if node and tag in columns:
                    columns[tag][node.row] += change

    def _current_columns(self) -> Memo:
        """Returns the cached columns of `free_by_node`. They last until a node comes or goes."""
        if self._row_order != self._fleet.row_order:
            self._row_order = self._fleet.row_order
            self._columns.clear()
        return self._columns


def _set_or_drop(index: dict[K, dict[str, V]], key: K, id: str, value: V, change: int) -> None:
    if change > 0:
        index.setdefault(key, {})[id] = value
    else:
        del index[key][id]
        if not index[key]:
            del index[key]
