"""What the ledger stores. This is a stored format, so add fields only with defaults."""

from typing import Any

from scheduler_worker.model.groups import Group, Membership
from scheduler_worker.model.holds import Hold, Slot
from scheduler_worker.model.maintenance import HostProgress, MaintenanceRun, Turn
from scheduler_worker.model.spec import Spec
from scheduler_worker.model.usage import Usage
from scheduler_worker.model.value import NodeKey, Value


class OwnedAllocation(Value, frozen=True, omit_defaults=True):
    """An allocation in Placement that we must delete ourselves if its claim is never used.

    A conductor deletes what was allocated for it, but our own client does not.
    """

    # This is all that the instance held after our write: amounts by resource class, by provider.
    allocations: dict[str, dict[str, int]]
    # The consumer generation that our write made.
    generation: int
    # The instance held this before our write, and holds it again once we have undone that.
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
    # Which cells and devices a guest gets depends on those before it, so every worker fits a node's
    # guests in the order in which they were placed. Times cannot tell that: clocks differ, and the
    # claims of one request share a time. This is 0 for a guest that asks for no hardware.
    fitting_turn: int = 0
    # With `[failover] scope` set, this tells every worker where the instance could be built again.
    spec: Spec | None = None
    # An instance that is moving kept this many shared CPUs busy on the node that it leaves.
    measured_cpus: float | None = None

    # These fields say what the instance belongs to.
    # A `Membership` takes them over when the claim ends.

    group_ids: tuple[str, ...] = ()
    # These labels of the node tell a worker that has no report of it which
    # domains the instance is in.
    labels: dict[str, str] = {}
    # The hold that it was placed under, and the slot that it has taken, if it has taken one.
    hold_id: str | None = None
    slot_id: str | None = None

    # These fields say how reports confirm the claim.

    # These are the hosts, in lower case, that the instance may be leaving. If one of them lists the
    # instance, that does not mean that the claim went unused.
    origins: frozenset[str] = frozenset()
    # If the node listed the instance already, as in a resize, only a report of its new flavor
    # confirms the claim.
    in_place: bool = False
    # The timestamps of the first reports that included its resources, and the instance itself.
    resources_seen_at: float | None = None
    instance_seen_at: float | None = None
    # When the report of `instance_seen_at` arrived, by a worker's clock.
    confirmed_at: float | None = None

    # These fields say which calls the claim belongs to. `state/claims/attempts.py` has the rules.

    # The ids of the calls that were given this claim and have not failed.
    attempts: tuple[str, ...] = ()
    # These are a digest of the calls' request, and the timestamp of the node's report that the
    # decision went by.
    request_digest: str | None = None
    report_timestamp: float | None = None
    # Placement's form of the claim, once an attempt has allocated it there.
    allocation: dict[str, Any] | None = None
    # These attempts have written the allocation to Placement.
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


class Watch(Value, frozen=True, omit_defaults=True):
    """A write to Placement that may have left an instance with allocations that it will not use.

    It is stored so that the workers go on checking it even if the one that wrote it has stopped.
    """

    id: str
    instance_uuid: str
    node_key: NodeKey
    # These three are as in `OwnedAllocation`.
    allocations: dict[str, dict[str, int]]
    generation: int
    before: dict[str, dict[str, int]] = {}
    # This has the node of each provider that is held only for the sake of a claim.
    nodes: dict[str, NodeKey] = {}
    # If this is true, a caller was given the answer, and will use one of those nodes.
    has_succeeded: bool = False
    # If this is false, Placement may not have received the write yet.
    has_arrived: bool = False

    @property
    def node_keys(self) -> set[NodeKey]:
        return {self.node_key, *self.nodes.values()}


class Aggregate(Value, frozen=True, omit_defaults=True):
    """A host aggregate, as in Nova."""

    id: str
    name: str = ""
    uuid: str | None = None
    hosts: frozenset[str] = frozenset()
    metadata: dict[str, str] = {}
    # This is the time at which this version was current. The later of two versions wins.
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
    # This is true once any worker has heard from a Nova bridge.
    has_bridge: bool = False
    # A worker that starts writes a ticket here,
    # to prove to running workers that it shares their ledger.
    tickets: tuple[str, ...] = ()


Record = (
    Claim
    | Membership
    | Group
    | Hold
    | Slot
    | Aggregate
    | HostType
    | FleetSize
    | Turn
    | MaintenanceRun
    | HostProgress
    | Watch
)
RecordKey = tuple[type[Record], str]
# This maps each record's key to its new value, or to None if the record was deleted.
Changes = dict[RecordKey, Record | None]


class Update(Value, frozen=True):
    """What other workers wrote since this one last looked."""

    changes: Changes = {}
    # If this is true, `changes` is all that the ledger holds, so any other record is gone.
    is_complete: bool = False
    # If this is true, the ledger was replaced or restored,
    # so a record that it lacks may still be valid.
    is_rewound: bool = False
