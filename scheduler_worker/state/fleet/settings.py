"""The few options that the cache itself reads."""

from scheduler_worker.model.host_types import Profiles
from scheduler_worker.model.load import LoadSettings
from scheduler_worker.model.value import Value


class CacheSettings(Value, frozen=True):
    stale_after: float = 180
    forget_after: float = 86400
    claim_ttl: float = 300
    cpu_allocation_ratio: float = 4.0
    ram_allocation_ratio: float = 1.0
    disk_allocation_ratio: float = 1.0
    default_zone: str = "nova"
    # Behind Nova, this says whether a node's zone comes from its aggregates in Placement,
    # or in Nova.
    zones_from_placement: bool = True
    pack_numa_cells: bool = False
    # A claim normally counts as a build under way, and so as an I/O operation. Plans and
    # simulations may turn that off.
    claims_are_builds: bool = True
    # The profiles of spares whose reports give none, by host name.
    host_types: dict[str, Profiles] = {}
    release_when_empty: bool = True
    load: LoadSettings = LoadSettings()
