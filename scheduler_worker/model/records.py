"""What the ledger stores. These fields are a stored format: add only, and with defaults."""

from typing import Any

from scheduler_worker.model.hardware import HardwareDemand
from scheduler_worker.model.holds import Hold
from scheduler_worker.model.value import NodeKey, Value


class OwnedAllocation(Value, frozen=True, omit_defaults=True):
    """Allocations that were written for our own client, so that nobody else will delete them."""

    # Amounts by resource class, by provider: all that the instance held after the write.
    allocations: dict[str, dict[str, int]]
    # The consumer generation that the write made.
    generation: int
    # What it holds again once the loan is given back.
    before: dict[str, dict[str, int]] = {}


class Claim(Value, frozen=True, omit_defaults=True):
    """One instance's share of a node, and its place in groups."""

    id: str
    instance_uuid: str
    host: str
    node: str
    created_at: float
    expires_at: float
    resources: dict[str, int] = {}
    # What the flat figures gain, which weighers and filters read.
    vcpus: int = 0
    memory_mb: int = 0
    disk_gb: int = 0
    hardware: HardwareDemand | None = None
    project_id: str | None = None
    flavor_id: str | None = None
    # The scope of each group that it belongs to, by group id. Empty for a host's scope.
    groups: dict[str, str] = {}
    # The node's labels that put it in those scopes, for a worker that has no report of it.
    labels: dict[str, str] = {}
    # The type that a spare host has for as long as this claim is on it.
    host_type: str | None = None
    # Hosts, in lower case, that the instance may be leaving: seeing it there is no news.
    origins: frozenset[str] = frozenset()
    # The node listed the instance already, so only the new flavor confirms this claim.
    in_place: bool = False
    # Timestamps of the first reports that included the resources, and the instance.
    resources_seen_at: float | None = None
    instance_seen_at: float | None = None

    # The first release knows none of the rest, and drops it from a claim that it confirms.
    # The calls that were given this claim and have not failed.
    attempts: tuple[str, ...] = ()
    # What they asked, and the timestamp of the report on which they were decided.
    request_digest: str | None = None
    report_timestamp: float | None = None
    # Placement's form of the claim, once an attempt has allocated it there.
    allocation: dict[str, Any] | None = None
    # The attempts that have done so, and what to give back if the claim is never used.
    allocated_by: tuple[str, ...] = ()
    loan: OwnedAllocation | None = None
    # When the report of `instance_seen_at` arrived, by a worker's clock.
    confirmed_at: float | None = None
    # The id of the free slot that this is, if it is no instance's.
    slot: str = ""
    # The rule of its server group, for a plan that moves the instance.
    policy: str | None = None
    max_server_per_host: int = 1
    # Only in a replay, where no report confirms it: the instance's build is over.
    is_built: bool = False

    @property
    def node_key(self) -> NodeKey:
        return self.host, self.node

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


Record = Claim | Aggregate | HostType | FleetSize | Hold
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
