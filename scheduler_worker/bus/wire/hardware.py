"""Reads a request's NUMA and PCI needs, and writes the NUMA limits of a reply."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from scheduler_worker.bus.wire.guest_numa import read_topology, unpack
from scheduler_worker.bus.wire.guest_pci import PciAliases, read_pci_requests, requests_from_aliases
from scheduler_worker.bus.wire.objects import parse_object, versioned
from scheduler_worker.model.hardware import HardwareDemand, Networks, NumaLimits
from scheduler_worker.model.numa_specs import needs_threads, topology_from_specs
from scheduler_worker.model.spec import Flavor, Image


def parse_hardware_demand(
    spec: Mapping[str, Any], flavor: Flavor, image: Image, aliases: PciAliases | None = None
) -> HardwareDemand | None:
    """Returns what a request asks of NUMA cells and PCI devices, or None if it asks nothing.

    Nova's API works out `numa_topology` and `pci_requests` and always sends both, even if null.
    Where a caller leaves one out, it is worked out here from the flavor and the image.
    """
    if "numa_topology" in spec:
        topology = read_topology(spec["numa_topology"])
    else:
        topology = topology_from_specs(flavor, image)
    if "pci_requests" in spec:
        pci = read_pci_requests(spec["pci_requests"])
    else:
        pci = requests_from_aliases(flavor, image, aliases or {})
    if topology is None:
        return HardwareDemand(pci=pci) if pci else None
    networks = unpack(spec.get("network_metadata"), "network_metadata")
    topology = replace(
        topology,
        networks=parse_object(networks, Networks, "network_metadata") if networks else None,
        needs_threads=needs_threads(flavor, image),
    )
    return HardwareDemand(topology, pci)


def numa_limits_primitive(limits: NumaLimits) -> dict[str, Any]:
    """Returns the limits as Nova's NUMATopologyLimits object, in its serialised form."""
    data: dict[str, Any] = {
        "cpu_allocation_ratio": limits.cpu_allocation_ratio,
        "ram_allocation_ratio": limits.ram_allocation_ratio,
    }
    if networks := limits.networks:
        data["network_metadata"] = versioned(
            "NetworkMetadata", "1.0", physnets=sorted(networks.physnets), tunneled=networks.tunneled
        )
    return versioned("NUMATopologyLimits", "1.1", **data)
