"""Random NUMA and PCI hosts and guests, in our form and in Nova's."""

import contextlib
import uuid
from dataclasses import dataclass, field
from unittest import mock

from nova import objects
from nova.pci.stats import PciDeviceStats
from nova.virt import hardware

objects.register_all()

PHYSNETS = ("physnet0", "physnet1", "physnet2")
CARD = {"vendor_id": "10de", "product_id": "1eb8"}
NIC = {"vendor_id": "8086", "product_id": "10ed"}
DEVICES = (
    (CARD, {"dev_type": "type-PCI"}),
    (CARD, {"dev_type": "type-PCI", "live_migratable": "true"}),
    (NIC, {"dev_type": "type-VF", "physical_network": "physnet0", "remote_managed": "false"}),
    (NIC, {"dev_type": "type-VF", "physical_network": "PHYSNET1", "trusted": "True"}),
    (NIC, {"dev_type": "type-VF", "physical_network": None, "remote_managed": "true"}),
    (NIC, {"dev_type": "type-PF", "physical_network": "physnet0"}),
    (NIC, {"dev_type": "vdpa", "physical_network": "physnet0"}),
)
PCI_SPECS = (
    [CARD],
    [CARD],
    [NIC],
    [CARD, NIC],
    [{"vendor_id": "10DE", "dev_type": "type-PCI", "resource_class": "CUSTOM_GPU"}],
    [{**CARD, "live_migratable": "true"}],
    [{"physical_network": "physnet0"}],
    [{"physical_network": "physnet0", "dev_type": "type-PF"}],
    [{"physical_network": "physnet0", "dev_type": "vdpa"}],
    [{"physical_network": "physnet1", "trusted": "true"}],
    [{"physical_network": None, "remote_managed": "True"}],
)


def random_hardware(rng):
    """The keys `numa_cells` and `pci_device_pools` of a report of a partly used host."""
    count = rng.choice([0, 1, 2, 2, 2, 2, 3, 4, 4])
    model = {
        "threads": rng.choice([1, 2, 2, 4]),
        "cores": rng.choice([4, 6, 8]),
        "sets": rng.choice(["split", "split", "split", "ragged", "same", "dedicated", "shared"]),
        "page_sizes": rng.choice([(4,), (4, 2048), (4, 2048, 1048576), (4, 2048, 1048576), (64,)]),
        "cells_per_socket": rng.choice([1, 2, 2, None]),
        "wired": rng.random() < 0.4,
    }
    nodes = [*range(count), *range(count), None]
    pools = [_random_pool(rng, rng.choice(nodes)) for _ in range(rng.choice([0, 2, 5, 8, 12]))]
    cells = [_random_cell(rng, id, **model) for id in range(count)]
    return {"numa_cells": cells or None, "pci_device_pools": pools}


def _random_cell(rng, id, threads, cores, sets, page_sizes, cells_per_socket, wired):
    cpus = range(id * cores * threads, (id + 1) * cores * threads)
    siblings = [list(cpus[core::cores]) for core in range(cores)]
    shared = {
        "split": siblings[0] + siblings[1],
        "ragged": rng.sample(cpus, len(cpus) // 3),
        "dedicated": [],
    }.get(sets, list(cpus))
    dedicated = [cpu for cpu in cpus if sets == "same" or cpu not in shared]
    load = rng.choice([0, 0, 0.2, 0.6])
    pages = []
    for size in page_sizes:
        total = rng.choice([2, 4, 8, 8]) * 1024 * 1024 // size
        used = int(total * load * rng.random())
        pages.append({"size_kb": size, "total": total, "used": used, "reserved": rng.randrange(2)})
    return {
        "id": id,
        "socket": cells_per_socket and id // cells_per_socket,
        "cpuset": sorted(shared),
        "pcpuset": dedicated,
        "pinned_cpus": [cpu for cpu in dedicated if rng.random() < load],
        "siblings": siblings,
        "cpu_usage": int(len(shared) * 4 * load * rng.random()),
        "memory": sum(each["total"] * each["size_kb"] for each in pages) // 1024,
        "memory_usage": sum(each["used"] * each["size_kb"] for each in pages) // 1024,
        "mempages": pages,
        "network_metadata": {
            "physnets": [name for name in PHYSNETS if wired and rng.random() < 0.3],
            "tunneled": wired and rng.random() < 0.3,
        },
    }


def _random_pool(rng, numa_node):
    ids, tags = rng.choice(DEVICES)
    return {**ids, "numa_node": numa_node, "count": rng.choice([0, 1, 1, 2, 4]), "tags": {**tags}}


def nova_numa_topology(report):
    """A NUMATopology, or None. Its `_to_json()` is a ComputeNode's `numa_topology`."""
    cells = [
        objects.NUMACell(
            **{
                **cell,
                **{key: set(cell[key]) for key in ("cpuset", "pcpuset", "pinned_cpus")},
                "siblings": [set(core) for core in cell["siblings"]],
                "mempages": [objects.NUMAPagesTopology(**pages) for pages in cell["mempages"]],
                "network_metadata": _nova_networks(cell["network_metadata"]),
            }
        )
        for cell in report["numa_cells"] or ()
    ]
    return objects.NUMATopology(cells=cells) if cells else None


def nova_pci_pools(report):
    """A ComputeNode's `pci_device_pools`."""
    pools = [objects.PciDevicePool(**pool) for pool in report["pci_device_pools"]]
    return objects.PciDevicePoolList(objects=pools)


def nova_pci_stats(report):
    """A HostState's `pci_stats`."""
    return PciDeviceStats(nova_numa_topology(report), stats=nova_pci_pools(report))


def _nova_networks(networks):
    physnets = set(networks["physnets"])
    return objects.NetworkMetadata(physnets=physnets, tunneled=networks["tunneled"])


@dataclass
class Guest:
    vcpus: int
    memory_mb: int
    extra_specs: dict = field(default_factory=dict)
    image_properties: dict = field(default_factory=dict)
    pci_requests: list = field(default_factory=list)
    networks: dict | None = None

    def nova_fields(self):
        """A RequestSpec's `numa_topology`, `pci_requests` and perhaps `network_metadata`."""
        flavor = objects.Flavor(
            name="flavor", vcpus=self.vcpus, memory_mb=self.memory_mb, extra_specs=self.extra_specs
        )
        image = objects.ImageMeta.from_dict({"name": "image", "properties": self.image_properties})
        requests = [
            objects.InstancePCIRequest(alias_name="a", request_id=str(uuid.UUID(int=i)), **request)
            for i, request in enumerate(self.pci_requests)
        ]
        fields = {
            "numa_topology": hardware.numa_get_constraints(flavor, image),
            "pci_requests": objects.InstancePCIRequests(requests=requests),
        }
        if self.networks:
            fields["network_metadata"] = _nova_networks(self.networks)
        return fields


def random_guest(rng):
    """A valid guest that asks for NUMA cells, PCI devices or both."""
    guest = Guest(vcpus=2, memory_mb=1024)
    wants_pci = rng.random() < 0.35
    if not wants_pci or rng.random() < 0.7:
        _add_cells(rng, guest)
        _add_cpu_policy(rng, guest)
        _add_pages(rng, guest)
    for _ in range(rng.choice([1, 1, 2]) if wants_pci else 0):
        policy = rng.choice([None, "legacy", "required", "preferred", "socket"])
        count = rng.choice([1, 1, 1, 2, 3])
        spec = rng.choice(PCI_SPECS)
        guest.pci_requests.append({"count": count, "spec": spec, "numa_policy": policy})
    if rng.random() < 0.3:
        physnets = rng.sample(PHYSNETS, rng.randrange(3))
        guest.networks = {"physnets": physnets, "tunneled": rng.random() < 0.4}
    return guest


def _add_cells(rng, guest):
    count = rng.choice([1, 1, 1, 2, 2, 3])
    sizes = [(rng.randint(1, 5), rng.choice([511, 512, 1024, 1024, 2048])) for _ in range(count)]
    is_even = rng.random() < 0.6
    if is_even:
        sizes = sizes[:1] * count
    guest.vcpus, guest.memory_mb = map(sum, zip(*sizes, strict=True))
    on_image = rng.random() < 0.2
    target, prefix = (guest.image_properties, "hw_") if on_image else (guest.extra_specs, "hw:")
    target[f"{prefix}numa_nodes"] = str(count)
    first = 0
    for index, (vcpus, memory) in enumerate([] if is_even else sizes):
        target[f"{prefix}numa_cpus.{index}"] = f"{first}-{first + vcpus - 1}"
        target[f"{prefix}numa_mem.{index}"] = str(memory)
        first += vcpus


def _add_cpu_policy(rng, guest):
    specs = guest.extra_specs
    policy = rng.choice([None, "shared", "dedicated", "dedicated", "dedicated", "mixed"])
    if policy is None or (policy == "mixed" and guest.vcpus == 1):
        return
    specs["hw:cpu_policy"] = policy
    if policy == "shared":
        return
    if policy == "mixed":
        pinned = rng.sample(range(guest.vcpus), rng.randrange(1, guest.vcpus))
        mask = "hw:cpu_dedicated_mask"
        if rng.random() < 0.3:
            specs["hw:cpu_realtime"], mask = "yes", "hw:cpu_realtime_mask"
        specs[mask] = ",".join(map(str, pinned))
    threads = rng.choice([None, None, "prefer", "require", "isolate"])
    if threads:
        specs["hw:cpu_thread_policy"] = threads
    if threads in (None, "prefer") and rng.random() < 0.2:
        guest.image_properties["hw_cpu_thread_policy"] = "require"
    # Nova can fail to record an emulator thread beside isolated cores, so that is left out.
    if threads != "isolate" and rng.random() < 0.4:
        specs["hw:emulator_threads_policy"] = rng.choice(["isolate", "isolate", "share"])


def _add_pages(rng, guest):
    size = rng.choice([None, None, None, None, "small", "large", "any", "2MB", "1GB", "2048", "4"])
    if size:
        guest.extra_specs["hw:mem_page_size"] = size
    if size in ("large", "any") and rng.random() < 0.2:
        guest.image_properties["hw_mem_page_size"] = rng.choice(["2MB", "small"])


class _Forgetful(set):
    def add(self, item):
        if not isinstance(item, tuple):
            super().add(item)


@contextlib.contextmanager
def sound_nova_search():
    """Makes Nova's search try each pair of cells afresh.

    As shipped, it remembers verdicts under a guest cell's id, and each trial overwrites that id
    and the page size asked for. One cell's verdict then passes for another's.
    """
    fit_cell = hardware._numa_fit_instance_cell

    def fit_a_copy(host_cell, guest_cell, *args):
        return fit_cell(host_cell, guest_cell.obj_clone(), *args)

    with (
        mock.patch.object(hardware, "_numa_fit_instance_cell", fit_a_copy),
        mock.patch.object(hardware, "set", _Forgetful, create=True),
    ):
        yield
