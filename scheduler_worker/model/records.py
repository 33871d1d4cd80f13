"""What the ledger stores. These fields are a stored format: add only, and with defaults."""

from scheduler_worker.model.hardware import HardwareDemand
from scheduler_worker.model.value import NodeKey, Value


class Claim(Value, frozen=True, omit_defaults=True):
    """One instance's hold on a node, and its place in groups."""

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

    @property
    def node_key(self) -> NodeKey:
        return self.host, self.node

    @property
    def is_confirmed(self) -> bool:
        return self.instance_seen_at is not None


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


Record = Claim | Aggregate | HostType
RecordKey = tuple[type[Record], str]
# A record's new value by key, or None where it is gone.
Changes = dict[RecordKey, Record | None]


class News(Value, frozen=True):
    """What other workers wrote since this one last looked."""

    changes: Changes = {}
    # `changes` is all that the ledger holds, so any other record is gone.
    is_complete: bool = False
