"""A weigher that keeps hosts with PCI devices free for the guests that need them."""

from scheduler_worker.engine.weighers.base import ConfiguredWeigher
from scheduler_worker.plugin import Column, HostState, Search
from scheduler_worker.state.fleet.fleet import Change

# Hosts with this many free devices or more all count the same.
MAX_COUNTED_DEVICES = 99


class PCIWeigher(ConfiguredWeigher):
    """Prefers hosts with few free PCI devices, whether or not the request asks for any."""

    multiplier_key = "pci_weight_multiplier"
    ignores_request = True

    def weigh(self, search: Search) -> Column:
        return search.fleet.derive(_scarcity, _scarcity, Change.HARDWARE)


def _scarcity(host: HostState) -> int:
    return (
        MAX_COUNTED_DEVICES
        + 1
        - min(sum(pool.count for pool in host.hardware.pools), MAX_COUNTED_DEVICES)
    )
