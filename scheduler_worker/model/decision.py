"""What the engine answers."""

from typing import Any, Self

from scheduler_worker.model.hardware import NumaLimits
from scheduler_worker.model.refusal import Refusal, Step
from scheduler_worker.model.value import NodeKey, Value

# How many of the best nodes, or of the nearest misses, are shown.
SHOWN = 5


class Ranked(Value, frozen=True, omit_defaults=True):
    """A node's position among the candidates, with its total weight and each weigher's share."""

    host: str
    nodename: str
    rank: int
    weight: float
    weights: dict[str, float]
    # If its load is known, these are in percent: as measured, and with claims and young instances.
    load: float | None = None
    expected_load: float | None = None


class Limits(Value, frozen=True):
    """The capacities that the compute host should check its own claim against."""

    vcpu: float | None = None
    memory_mb: float | None = None
    disk_gb: float | None = None
    numa_topology: NumaLimits | None = None


class Selection(Value, frozen=True):
    """A node that was chosen for an instance, or an alternate."""

    host: str
    node: str
    availability_zone: str
    node_uuid: str | None = None
    cell_uuid: str | None = None
    limits: Limits = Limits()
    # The instance takes these resources from the node. It is None for a rebuild,
    # which claims nothing.
    resources: dict[str, int] | None = None
    # This is the allocation in Placement's form,
    # if it takes more than `resources` on the node itself.
    allocation_request: dict[str, Any] | None = None

    @property
    def node_key(self) -> NodeKey:
        return self.host, self.node


class Decision(Value, frozen=True):
    """The answer to one request: a node for every instance, or a refusal."""

    # For each instance, the chosen node and then its alternates. Empty if refused.
    selections: tuple[tuple[Selection, ...], ...] = ()
    # These count the nodes that each check and filter left, as a refusal's `counts` do.
    steps: tuple[Step, ...] = ()
    refusal: Refusal | None = None
    # The best nodes for the first instance, if the request `wants_ranking`.
    ranking: tuple[Ranked, ...] = ()
    # This is when the decision was made. Decisions follow each other in the ledger in this order.
    decided_at: float | None = None
    # This many claims were open before the decision. Weighers count them as builds under way.
    open_claims: int | None = None
    # For a refusal, these are the holds that are in the way. Only operators may learn their names.
    holds: tuple[str, ...] = ()

    @classmethod
    def refused(cls, refusal: Refusal) -> Self:
        return cls(steps=refusal.counts, refusal=refusal)
