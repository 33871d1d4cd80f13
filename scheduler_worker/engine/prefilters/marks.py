"""Marker traits, which the Nova bridge adds to a report for facts that no host knows.

Placement accepts only standard traits and those that start with CUSTOM_, so these names cannot
clash with real traits.
"""

import numpy as np
from numpy.typing import NDArray

from scheduler_worker.model.report import HostReport
from scheduler_worker.state.fleet.fleet import Fleet

# The node's nova-compute is recent enough to put OWNER_NOVA on its providers.
DECLARES_OWNER = "NOVA_DECLARES_OWNER"
# This is a key of the report, not a trait. It maps each PCI device's provider to its NUMA cell.
PCI_PROVIDER_CELLS = "pci_provider_cells"


def indirect(resource_class: str) -> str:
    """Return the marker of a node that gets this resource from a child or sharing provider."""
    return f"NOVA_INDIRECT_{resource_class}"


def shared(resource_class: str) -> str:
    """Return the marker of a node that gets this resource from a sharing provider."""
    return f"NOVA_SHARED_{resource_class}"


def shared_classes(report: HostReport) -> set[str]:
    return {name for name in report.inventories if shared(name) in report.facts.traits}


def nodes_with(fleet: Fleet, trait: str) -> NDArray[np.bool_]:
    return fleet.by_traits.judge(("has", trait), lambda traits: trait in traits)


def owner_is_declared(fleet: Fleet) -> bool:
    """Return whether OWNER_NOVA can be required without losing hosts that await an upgrade."""
    # Looking at one node first saves a test of the whole fleet in most clouds.
    is_possible = bool(fleet.nodes) and DECLARES_OWNER in fleet.nodes[0].traits
    return is_possible and bool(nodes_with(fleet, DECLARES_OWNER).all())
