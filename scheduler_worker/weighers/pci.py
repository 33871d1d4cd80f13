"""Keeps hosts with PCI devices free for the guests that need them."""

from oslo_config import cfg

from scheduler_worker.hosts.derived import Change
from scheduler_worker.plugin import Column, HostState, Search, Weigher

# Hosts with this many free devices or more all count the same.
PLENTY = 99


class PCIWeigher(Weigher):
    """Prefers hosts with few free PCI devices, whether or not the request asks for any."""

    multiplier_key = "pci_weight_multiplier"

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.multiplier = conf.filter_scheduler.pci_weight_multiplier

    def weigh(self, search: Search) -> Column:
        return search.fleet.derive(_scarcity, _scarcity, Change.HARDWARE)


def _scarcity(host: HostState) -> int:
    return PLENTY + 1 - min(sum(pool.count for pool in host.hardware.pools), PLENTY)
