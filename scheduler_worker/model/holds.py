"""Room that is kept for later. `Hold` is a stored format: add only, and with defaults.

Each slot, and each rule of a stack, is a group, and a claim has its places in them as in any
other. The first release keeps a claim's groups, and a rule's id says all that a move needs to
know once the hold has gone.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple

import msgspec

from scheduler_worker.model.request import Request
from scheduler_worker.model.rules import RULE_PREFIX
from scheduler_worker.model.value import Name, Value

HOLD_HINT, MEMBER_HINT = "hold", "member"
SLOT_PREFIX, STACK_PREFIX = f"{RULE_PREFIX}slot:", f"{RULE_PREFIX}stack:"
HARD_POLICIES = "affinity", "anti-affinity"
# The year 3000, which any date library can print.
NEVER = 32_503_680_000.0


class Member(Value, frozen=True, omit_defaults=True):
    name: str
    count: int
    # For one instance, before the pre-filters.
    request: Request
    # The groups that the request itself puts a slot in, as in `Claim.groups`.
    groups: dict[str, str] = {}


class StackRule(Value, frozen=True, forbid_unknown_fields=True):
    members: Annotated[tuple[Name, ...], msgspec.Meta(min_length=1)]
    policy: Name
    scope: Name | None = None
    max_server_per_host: Annotated[int, msgspec.Meta(ge=1, le=2**31)] = 1

    @property
    def key(self) -> str:
        """The metadata key of its domains. Empty for hosts."""
        return "" if self.scope in (None, "host") else self.scope or ""

    def __str__(self) -> str:
        return f"the {self.policy} by {self.key or 'host'} of {', '.join(self.members)}"


class Slot(NamedTuple):
    hold_id: str
    # Its member's position in the hold, and its own among that member's slots.
    member: int
    number: int

    @classmethod
    def parse(cls, id: str) -> "Slot":
        hold_id, member, number = id.removeprefix(SLOT_PREFIX).split(":")
        return cls(hold_id, int(member), int(number))

    @property
    def id(self) -> str:
        return f"{SLOT_PREFIX}{self.hold_id}:{self.member}:{self.number}"


class Hold(Value, frozen=True, omit_defaults=True):
    # Random, so that a new hold inherits nothing from an old one of its name.
    id: str
    name: str
    members: tuple[Member, ...]
    rules: tuple[StackRule, ...] = ()
    project_id: str | None = None
    until: float = NEVER
    is_open: bool = False

    @property
    def size(self) -> int:
        return sum(member.count for member in self.members)

    @property
    def is_plain(self) -> bool:
        """Its slots are all alike, and under no rule: it is no stack."""
        return len(self.members) == 1 and not self.rules

    def slots(self) -> list[Slot]:
        counts = enumerate(member.count for member in self.members)
        return [Slot(self.id, at, number) for at, count in counts for number in range(count)]

    def rules_by_group(self) -> dict[str, StackRule]:
        return {
            f"{STACK_PREFIX}{self.id}:{at}:{rule.policy}:{rule.max_server_per_host}": rule
            for at, rule in enumerate(self.rules)
        }

    def places(self, member: int) -> dict[str, str]:
        """The groups of the member's rules, as in `Claim.groups`."""
        name, rules = self.members[member].name, self.rules_by_group()
        return {id: rule.key for id, rule in rules.items() if name in rule.members}


def kept_by(names: Iterable[str]) -> str:
    """For operators only: a tenant must not learn the names."""
    return f"It would fit in room that is kept by hold {', '.join(names)}."


def policy_and_limit(group_id: str) -> tuple[str, int]:
    """Of a group that a stack's rule makes."""
    *_, policy, limit = group_id.split(":")
    return policy, int(limit)


def held_places(groups: Mapping[str, str]) -> dict[str, str]:
    """Of a claim's groups, those that came with a slot."""
    return {id: key for id, key in groups.items() if id.startswith((SLOT_PREFIX, STACK_PREFIX))}
