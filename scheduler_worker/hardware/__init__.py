"""NUMA and PCI fitting, as pure functions."""

from scheduler_worker.hardware.fit import consume

__all__ = ["consume"]
