"""Which claims and memberships name each group and each slot."""

from scheduler_worker.model.groups import Membership
from scheduler_worker.model.records import Claim

# These records say what an instance belongs to: first its claim, and later its membership.
MemberRecord = Claim | Membership
_Index = dict[str, dict[tuple[type, str], MemberRecord]]


class MemberIndex:
    """Finds the claims and memberships of a group or a slot. The books of both keep it current."""

    def __init__(self) -> None:
        self._by_group: _Index = {}
        self._by_slot: _Index = {}
        # The groups that have lost their last member, those that an instance has joined without
        # taking a slot, and the slots whose users have changed. Whoever acts on one of these sets
        # also empties it.
        self.emptied_groups: set[str] = set()
        self.joined_without_slot: set[str] = set()
        self.changed_slots: set[str] = set()

    def of_group(self, group_id: str) -> list[MemberRecord]:
        return list(self._by_group.get(group_id, {}).values())

    def has_group(self, group_id: str) -> bool:
        return group_id in self._by_group

    def of_slot(self, slot_id: str) -> list[MemberRecord]:
        """Returns the records of the instance that has the slot. It has two while it moves."""
        return list(self._by_slot.get(slot_id, {}).values())

    def replace(self, old: MemberRecord | None, new: MemberRecord | None) -> None:
        if old:
            for group_id in old.group_ids:
                if _remove(self._by_group, group_id, old):
                    self.emptied_groups.add(group_id)
            if old.slot_id:
                _remove(self._by_slot, old.slot_id, old)
                self.changed_slots.add(old.slot_id)
        if new:
            for group_id in new.group_ids:
                self._by_group.setdefault(group_id, {})[_key(new)] = new
            if new.slot_id:
                self._by_slot.setdefault(new.slot_id, {})[_key(new)] = new
                self.changed_slots.add(new.slot_id)


def _key(record: MemberRecord) -> tuple[type, str]:
    return type(record), record.id


def _remove(index: _Index, id: str, record: MemberRecord) -> bool:
    """Removes a record from the index. Returns whether it was the last one under the id."""
    records = index.get(id, {})
    records.pop(_key(record), None)
    if not records:
        index.pop(id, None)
    return not records
