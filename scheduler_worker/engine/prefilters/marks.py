"""Traits by which the bridge tells the worker what no host could say about itself.

Placement accepts only standard and CUSTOM_ traits, so these cannot clash with real ones.
"""

import numpy as np
from numpy.typing import NDArray

from scheduler_worker.state.fleet.fleet import Fleet

# The node's nova-compute is recent enough to put OWNER_NOVA on its providers.
DECLARES_OWNER = "NOVA_DECLARES_OWNER"
# Followed by the service version of the newest nova-conductor in the node's cell.
NOVA_VERSION = "NOVA_VERSION_"
# Followed by a resource class that the node gets from a sharing provider.
SHARED = "NOVA_SHARED_"
# Not a trait but a key of the report: the NUMA cell of each PCI device, by its provider.
PCI_PROVIDER_CELLS = "pci_provider_cells"


def indirect(resource_class: str) -> str:
    """The node gets this resource from a child provider or a sharing one."""
    return f"NOVA_INDIRECT_{resource_class}"


def shared_classes(traits: frozenset[str]) -> set[str]:
    return {trait.removeprefix(SHARED) for trait in traits if trait.startswith(SHARED)}


def nova_versions(traits: frozenset[str]) -> list[int]:
    versions = (each.removeprefix(NOVA_VERSION) for each in traits if each.startswith(NOVA_VERSION))
    return [int(version) for version in versions if version.isdecimal()]


def nodes_with(fleet: Fleet, trait: str) -> NDArray[np.bool_]:
    return fleet.by_traits.judge(("has", trait), lambda traits: trait in traits)


def owner_is_declared(fleet: Fleet) -> bool:
    """Whether OWNER_NOVA can be required without losing hosts that are yet to be upgraded."""
    is_possible = bool(fleet.nodes) and DECLARES_OWNER in fleet.nodes[0].traits
    return is_possible and bool(nodes_with(fleet, DECLARES_OWNER).all())
