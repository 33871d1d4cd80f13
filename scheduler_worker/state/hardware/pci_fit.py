"""How many guests each node has the PCI devices for, wherever those sit."""

import numpy as np

from scheduler_worker.model.hardware import (
    FitRules,
    HardwareDemand,
    HostHardware,
    PciPool,
    PciRequest,
)
from scheduler_worker.state.columns.table import Column
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.hardware.fit import count_guests
from scheduler_worker.state.hardware.pci import take_devices

# They concern only NUMA cells.
_ANY_RULES = FitRules(1.0, 1.0)


def guests_by_devices(
    fleet: Fleet, wanted: tuple[PciRequest, ...], limit: int, taken: tuple[PciRequest, ...] = ()
) -> Column:
    """Up to `limit`, once another guest has `taken` its own."""

    def count(pools: tuple[PciPool, ...]) -> int:
        left = HostHardware(pools=take_devices(HostHardware(pools=pools), taken) or ())
        return count_guests(left, HardwareDemand(pci=wanted), _ANY_RULES, limit)

    by_pools = fleet.categories(_pools, _pools, Change.HARDWARE)
    return by_pools.judge((wanted, limit, taken), count, np.float64)


def _pools(node: HostState) -> tuple[PciPool, ...]:
    return () if node.hardware_overbooked else node.hardware.pools
