"""Room that is kept for later. These are stored, so add fields only with defaults."""

import itertools
import uuid
from collections.abc import Collection, Iterable

from scheduler_worker.model.groups import Group
from scheduler_worker.model.spec import Spec
from scheduler_worker.model.usage import Usage
from scheduler_worker.model.value import NodeKey, Value

# The scheduler hints with which a request names a hold, and one of its members.
HOLD_HINT, MEMBER_HINT = "hold", "member"
# A hold with no end lasts until the year 3000, which any date library can print.
NEVER = 32_503_680_000.0


class Member(Value, frozen=True, omit_defaults=True):
    """One size of slot in a hold, and how many of them there are."""

    name: str
    count: int
    spec: Spec
    # The groups that each of its slots is in: those of the spec, and those of the stack's rules.
    group_ids: tuple[str, ...] = ()


class StackRule(Value, frozen=True):
    """The slots of these members, and the instances that take them, are one group."""

    members: tuple[str, ...]
    group: Group

    def __str__(self) -> str:
        scope = self.group.scope or "host"
        return f"the {self.group.policy} by {scope} of {', '.join(self.members)}"


class Slot(Value, frozen=True, omit_defaults=True):
    """Room for one instance of a hold. While it is free, it is charged to its node."""

    id: str
    hold_id: str
    # These are the name of the slot's member, and the slot's number among that member's slots.
    member: str
    number: int
    # This is the node on which the room is kept or the instance runs.
    # It is None if the slot has no node.
    node_key: NodeKey | None = None
    # This instance has taken the slot. It is None while the slot is free.
    instance_uuid: str | None = None
    usage: Usage = Usage()
    # These four fields have the same meaning as in a `Claim`.
    fitting_turn: int = 0
    group_ids: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    report_timestamp: float | None = None
    # This is when the slot was put on its node, or came free there.
    placed_at: float = 0.0

    @property
    def is_free(self) -> bool:
        return self.instance_uuid is None


class Hold(Value, frozen=True, omit_defaults=True):
    """Room that is kept for instances which will be asked for later, as a slot for each."""

    # The id is random, so that a new hold inherits nothing from an old one of the same name.
    id: str
    name: str
    members: tuple[Member, ...]
    rules: tuple[StackRule, ...] = ()
    # Only this project may take its slots. With None, any project may.
    project_id: str | None = None
    until: float = NEVER
    # If this is true, the project's requests take the hold's slots even without the hint.
    is_open: bool = False
    # A stack is a hold that was made with several members or with rules. Any other is a plain hold.
    is_stack: bool = False
    # Each `hold set` makes a new one at random, so that one which fails can undo itself alone.
    change_id: str = ""

    @property
    def size(self) -> int:
        return sum(member.count for member in self.members)

    def member(self, name: str) -> Member:
        return next(member for member in self.members if member.name == name)

    def groups_of(self, member: str) -> tuple[Group, ...]:
        """The groups of the stack's rules that an instance joins with a slot of this member."""
        return tuple(rule.group for rule in self.rules if member in rule.members)

    def new_slot(self, member: Member, number: int) -> Slot:
        """A slot that has no node yet. Two workers that make the same slot give it the same id.

        Filters count a free slot as an instance with that id, so the id has the form of a UUID.
        """
        id = uuid.uuid5(uuid.NAMESPACE_OID, ascii((self.id, member.name, number)))
        return Slot(str(id), self.id, member.name, number, group_ids=member.group_ids)

    def more_slots(self, member: Member, existing: Collection[Slot] = ()) -> list[Slot]:
        """The new slots that bring the member's existing ones up to its count."""
        used = {slot.number for slot in existing}
        unused = (number for number in itertools.count() if number not in used)
        lacking = max(member.count - len(existing), 0)
        return [self.new_slot(member, number) for number in itertools.islice(unused, lacking)]

    def new_slots(self) -> list[Slot]:
        return [slot for member in self.members for slot in self.more_slots(member)]


def kept_by(names: Iterable[str]) -> str:
    """Names the holds that are in a request's way. Only operators may be shown this sentence."""
    return f"It would fit in room that is kept by hold {', '.join(names)}."
