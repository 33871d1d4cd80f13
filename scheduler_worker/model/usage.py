"""What an instance takes from its node. It is stored, so add fields only with defaults."""

from typing import Self

from scheduler_worker.model.hardware import HardwareDemand
from scheduler_worker.model.spec import Spec
from scheduler_worker.model.value import Value


class Usage(Value, frozen=True, omit_defaults=True):
    """A claim charges its node with one of these, and so does a free slot of a hold."""

    # These amounts by resource class decide whether the instance fits on a node.
    resources: dict[str, int] = {}
    # These are added to the node's flat figures, such as `vcpus_used`, which weighers and Nova's
    # older filters read.
    vcpus: int = 0
    memory_mb: int = 0
    disk_gb: int = 0
    # This is what the instance needs of NUMA cells, huge pages and PCI devices.
    hardware: HardwareDemand | None = None
    # Some filters keep a host to one project, or to one flavor.
    project_id: str | None = None
    flavor_id: str | None = None
    # A spare host has this type for as long as the usage is charged to it.
    host_type: str | None = None

    @classmethod
    def of(cls, spec: Spec, has_pcpu: bool, host_type: str | None) -> Self:
        """`has_pcpu` says whether the node counts its dedicated CPUs apart from the shared ones."""
        flavor = spec.flavor
        return cls(
            spec.demand.on_node(has_pcpu),
            flavor.vcpus,
            flavor.memory_mb,
            flavor.local_gb(spec.is_bfv),
            spec.hardware,
            spec.project_id,
            flavor.id,
            host_type,
        )
