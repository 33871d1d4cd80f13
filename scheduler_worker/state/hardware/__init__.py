"""Fits guests to hosts' NUMA cells and PCI devices, making the same choices as Nova.

A guest is an instance, and a cell in this package is always a NUMA cell, never a Nova cell. Each
cell of a guest needs a different cell of the host.

These modules are pure functions on one host. Start with `consume` in fit.py.

- fit.py fits a whole guest, and release.py takes one off again.
- cell_resources.py tests one guest cell against one host cell.
- cores.py picks the CPUs to pin.
- search.py assigns guest cells to host cells, within the constraints from affinity.py.
- pci.py picks the devices.
- reasons.py puts a demand, or a failure to fit, into words.

Calling those functions for every node would be too slow, so filters and weighers use these modules:

- numa_columns.py keeps the cells of the whole fleet as numpy columns.
- numa_fit.py counts the guests that fit each node, with numa_rounds.py for the hard cases.
- pci_fit.py counts the guests that each node has devices for.
- footprints.py estimates how much capacity a guest would cost, for FragmentationWeigher.
"""

from scheduler_worker.state.hardware.fit import consume

__all__ = ["consume"]
