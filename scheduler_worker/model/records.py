"""What the ledger stores. This is a stored format, so add fields only with defaults."""

from typing import Any

from scheduler_worker.model.groups import Group, Membership
from scheduler_worker.model.holds import Hold, Slot
from scheduler_worker.model.usage import Usage
from scheduler_worker.model.value import NodeKey, Value


class OwnedAllocation(Value, frozen=True, omit_defaults=True):
    """An allocation in Placement that we must delete ourselves if its claim is never used.

    A conductor deletes what was allocated for it, but our own client does not.
    """

    # Amounts by resource class, by provider: all that the instance held after our write.
    allocations: dict[str, dict[str, int]]
    # The consumer generation that our write made.
    generation: int
    # What the instance held before, and holds again once we have taken our write back.
    before: dict[str, dict[str, int]] = {}


class Claim(Value, frozen=True, omit_defaults=True):
    """Room on a node that is promised to an instance, until every worker's report includes it."""

    id: str
    instance_uuid: str
    host: str
    node: str
    created_at: float
    expires_at: float
    usage: Usage = Usage()

    # What the instance belongs to. When the claim has ended, a `Membership` carries this on.

    group_ids: tuple[str, ...] = ()
    # The node's labels that put it in those groups' domains, for a worker with no report of it.
    labels: dict[str, str] = {}
    # The hold that it was placed under, and the slot that it has taken, if it has taken one.
    hold_id: str | None = None
    slot_id: str | None = None

    # How reports confirm it

    # The hosts, in lower case, that the instance may be leaving. Seeing it there proves nothing.
    origins: frozenset[str] = frozenset()
    # The node listed the instance already, so only a report of its new flavor confirms the claim.
    in_place: bool = False
    # The timestamps of the first reports that included its resources, and the instance itself.
    resources_seen_at: float | None = None
    instance_seen_at: float | None = None
    # When the report of `instance_seen_at` arrived, by a worker's clock.
    confirmed_at: float | None = None

    # Which calls it belongs to. `state/claims/attempts.py` has the rules.

    # The ids of the calls that were given this claim and have not failed.
    attempts: tuple[str, ...] = ()
    # A digest of what they asked, and the timestamp of the report on which they were decided.
    request_digest: str | None = None
    report_timestamp: float | None = None
    # Placement's form of the claim, once an attempt has allocated it there.
    allocation: dict[str, Any] | None = None
    # The attempts that have done so.
    allocated_by: tuple[str, ...] = ()
    owned_allocation: OwnedAllocation | None = None

    @property
    def node_key(self) -> NodeKey:
        return self.host, self.node

    @property
    def belongs_to_anything(self) -> bool:
        """Whether there is a group or a hold to remember once the claim has ended."""
        return bool(self.group_ids) or self.hold_id is not None

    @property
    def is_confirmed(self) -> bool:
        return self.instance_seen_at is not None

    @property
    def is_allocated(self) -> bool:
        """Whether every attempt has written to Placement."""
        return bool(self.attempts) and set(self.attempts) <= set(self.allocated_by)


class Aggregate(Value, frozen=True, omit_defaults=True):
    id: str
    name: str = ""
    uuid: str | None = None
    hosts: frozenset[str] = frozenset()
    metadata: dict[str, str] = {}
    # When this version was current. The later of two versions wins.
    as_of: float = 0.0


class HostType(Value, frozen=True, omit_defaults=True):
    """The type of a spare host that has run an instance."""

    id: str
    host: str
    node: str
    type: str


class FleetSize(Value, frozen=True, omit_defaults=True):
    """How many nodes were up, which is how many a worker that starts should wait for."""

    hosts_up: int
    id: str = "fleet"
    # A Nova bridge has been heard.
    has_bridge: bool = False
    # What the latest workers wrote to prove that they share this ledger with those before them.
    tickets: tuple[str, ...] = ()


Record = Claim | Membership | Group | Hold | Slot | Aggregate | HostType | FleetSize
RecordKey = tuple[type[Record], str]
# A record's new value by key, or None where it is gone.
Changes = dict[RecordKey, Record | None]


class Update(Value, frozen=True):
    """What other workers wrote since this one last looked."""

    changes: Changes = {}
    # `changes` is all that the ledger holds, so any other record is gone.
    is_complete: bool = False
    # The ledger was replaced or set back, so a record that it lacks may never have ended.
    is_rewound: bool = False
