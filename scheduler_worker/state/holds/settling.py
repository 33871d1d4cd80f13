"""Keeps each slot in step with its hold, and with the instance that has taken it.

A boot takes its slot in the same transaction that stores its claim. But a claim or a membership can
end in many ways, on any worker, and this is the one place that then frees the slot.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from scheduler_worker.model.holds import Hold, Slot
from scheduler_worker.model.records import Claim
from scheduler_worker.model.usage import Usage
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.groups.members import MemberIndex, MemberRecord
from scheduler_worker.state.holds.book import HoldBook
from scheduler_worker.state.holds.slots import SlotBook


class Settler:
    """Adds, frees and deletes slots, to match changes in holds, claims and memberships."""

    def __init__(
        self, fleet: Fleet, holds: HoldBook, slots: SlotBook, members: MemberIndex
    ) -> None:
        self._fleet = fleet
        self._holds = holds
        self._slots = slots
        self._members = members

    def settle(self, now: float) -> None:
        """Updates the slots.

        Call this after whatever may have ended a claim, and before the next decision, which could
        otherwise give away the room of a slot that has come free.
        """
        while self._holds.changed:
            hold_id = self._holds.changed.pop()
            self._slots.write(dict(self._slot_changes_for(hold_id)))
        if changed := self._members.changed_slots:
            slots = filter(None, map(self._slots.get, changed))
            settled = ((slot, self.settled(slot, now)) for slot in slots)
            self._slots.write({slot.id: new for slot, new in settled if new != slot})
            changed.clear()

    def settled(self, slot: Slot, now: float) -> Slot | None:
        """Returns the slot as its hold and its instance's records say it should be.

        Returns None if its hold has ended.
        """
        if not (hold := self._holds.get(slot.hold_id)):
            return None
        if users := self._members.of_slot(slot.id):
            return taken(slot, max(users, key=_newest_last))
        return slot if slot.is_free else self._freed(slot, hold, now)

    def _freed(self, slot: Slot, hold: Hold, now: float) -> Slot:
        """Returns the slot as free, at its full size, on its instance's last node."""
        node = self._fleet.get(slot.node_key) if slot.node_key else None
        has_pcpu, host_type = (node.has_pcpu, node.host_type) if node else (True, None)
        return replace(
            slot,
            instance_uuid=None,
            usage=Usage.of(
                hold.member(slot.member).spec, has_pcpu, slot.usage.host_type or host_type
            ),
            report_timestamp=node.report.timestamp if node else None,
            placed_at=now,
        )

    def _slot_changes_for(self, hold_id: str) -> Iterator[tuple[str, Slot | None]]:
        """Yields the slots to add or delete, so that each member of the hold has its count."""
        hold, slots = self._holds.get(hold_id), self._slots.of_hold(hold_id)
        if hold is None:
            yield from ((slot.id, None) for slot in slots)
            return
        for member in hold.members:
            own = [slot for slot in slots if slot.member == member.name]
            for slot in self._slots.least_wanted(own, len(own) - member.count):
                yield slot.id, None
            for slot in hold.more_slots(member, own):
                yield slot.id, slot


def taken(slot: Slot, user: MemberRecord) -> Slot:
    """Returns the slot as taken by the instance of a claim or membership, on that record's node."""
    usage = slot.usage
    if isinstance(user, Claim) or user.node_key != slot.node_key:
        usage = replace(usage, host_type=user.usage.host_type if isinstance(user, Claim) else None)
    return replace(
        slot,
        instance_uuid=user.instance_uuid,
        node_key=user.node_key,
        labels=user.labels,
        usage=usage,
    )


def _newest_last(user: MemberRecord) -> tuple[float, str]:
    """A sort key. While an instance moves, its newest claim says where it is going."""
    return user.created_at if isinstance(user, Claim) else 0, user.id
