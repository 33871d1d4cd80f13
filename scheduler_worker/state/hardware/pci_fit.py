"""Counts how many guests each node has the PCI devices for, ignoring NUMA affinity."""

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

# Fit rules affect only NUMA cells, so any values will do for counting devices.
_ANY_RULES = FitRules(1.0, 1.0)


def guests_by_devices(
    fleet: Fleet, wanted: tuple[PciRequest, ...], limit: int, taken: tuple[PciRequest, ...] = ()
) -> Column:
    """Return how many guests with the `wanted` devices fit each node, up to `limit`.

    The devices for the requests in `taken` are removed first, as if another guest had them.
    """

    def count(pools: tuple[PciPool, ...]) -> int:
        left = HostHardware(pools=take_devices(HostHardware(pools=pools), taken) or ())
        return count_guests(left, HardwareDemand(pci=wanted), _ANY_RULES, limit)

    by_pools = fleet.categories(_pools, _pools, Change.HARDWARE)
    return by_pools.judge((wanted, limit, taken), count, np.float64)


def _pools(node: HostState) -> tuple[PciPool, ...]:
    return () if node.hardware_overbooked else node.hardware.pools
