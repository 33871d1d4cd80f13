"""What the engine answers."""

from typing import Any, Self

from scheduler_worker.model.hardware import NumaLimits
from scheduler_worker.model.refusal import Refusal, Step
from scheduler_worker.model.value import NodeKey, Value

# How many of the best nodes, or of the nearest misses, are shown.
SHOWN = 5


class Ranked(Value, frozen=True):
    host: str
    nodename: str
    rank: int
    weight: float
    weights: dict[str, float]


class Limits(Value, frozen=True):
    """The capacities that the compute host should check its own claim against."""

    vcpu: float | None = None
    memory_mb: float | None = None
    disk_gb: float | None = None
    numa_topology: NumaLimits | None = None


class Selection(Value, frozen=True):
    host: str
    node: str
    availability_zone: str
    node_uuid: str | None = None
    cell_uuid: str | None = None
    limits: Limits = Limits()
    # What the instance takes from this node. None if nothing is claimed.
    resources: dict[str, int] | None = None
    # Placement's form of it, where that is more than `resources` on the node itself.
    allocation_request: dict[str, Any] | None = None

    @property
    def node_key(self) -> NodeKey:
        return self.host, self.node


class Decision(Value, frozen=True):
    # For each instance, the chosen node and then its alternates. Empty if refused.
    selections: tuple[tuple[Selection, ...], ...] = ()
    # The chain of the first instance or, if refused, of the one that found no node.
    steps: tuple[Step, ...] = ()
    refusal: Refusal | None = None
    # The best nodes for the first instance, if the request `wants_ranking`.
    ranking: tuple[Ranked, ...] = ()
    # When it was taken. Decisions follow each other in the ledger in this order.
    decided_at: float | None = None
    # How many claims were open before it. Weighers take them for builds under way.
    open_claims: int | None = None
    # If refused, the holds that are in the way. Only operators may learn their names.
    holds: tuple[str, ...] = ()

    @classmethod
    def refused(cls, refusal: Refusal) -> Self:
        return cls(steps=refusal.counts, refusal=refusal)
