"""NUMA and PCI fitting, as pure functions."""

from scheduler_worker.state.hardware.fit import consume

__all__ = ["consume"]
