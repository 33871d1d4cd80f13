"""Tells whether some guests fit a node's NUMA cells and devices, whichever of them comes first.

The host chooses each guest's cells as it arrives, so guests that fit in one order may not in
another.
"""

import functools
import math

from scheduler_worker.model.hardware import FitRules, HardwareDemand, HostHardware
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.hardware.fit import consume

# This has the number of guests with each demand.
GuestCounts = frozenset[tuple[HardwareDemand, int]]

# A mix of guests that has more subsets than this would take too long to try, so it does not fit.
_MAX_SUBSETS = 64
# The search recurses once for each guest.
_MAX_GUESTS = 128


def with_more(guests: GuestCounts, demand: HardwareDemand, count: int) -> GuestCounts:
    """Returns the guests with `count` more of one demand. The count may be negative."""
    counts = dict(guests)
    counts[demand] = counts.get(demand, 0) + count
    return frozenset(item for item in counts.items() if item[1])


def fit_in_any_order(node: HostState, guests: GuestCounts) -> bool:
    """The node's free slots must still fit too, although the host knows nothing of them."""
    subsets = math.prod(count + 1 for _, count in guests)
    if node.hardware_overbooked or subsets > (_MAX_SUBSETS if len(guests) > 1 else _MAX_GUESTS):
        return False
    hardware, slots = node.reserved_hardware or (node.hardware, ())
    return _fit(hardware, slots, node.fit_rules, guests)


@functools.lru_cache(maxsize=16384)
def _fit(
    hardware: HostHardware, slots: tuple[HardwareDemand, ...], rules: FitRules, guests: GuestCounts
) -> bool:
    with_slots: HostHardware | None = hardware
    for slot in slots:
        with_slots = with_slots and consume(with_slots, slot, rules)
    if with_slots is None:
        return False
    for first, _ in guests:
        # The scheduler judges a guest with the slots in place, and the host fits it without them.
        after = consume(hardware, first, rules)
        if after is None or (slots and consume(with_slots, first, rules) is None):
            return False
        if not _fit(after, slots, rules, with_more(guests, first, -1)):
            return False
    return True
