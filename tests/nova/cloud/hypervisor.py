"""Nova's fake hypervisor: plain, or with NUMA, huge pages, PCI, a vTPM and child providers."""

import json

from nova import objects
from nova.virt import fake

from tests.nova.cloud.libvirt_traits import vtpm_traits
from tests.nova.cloud.settings import PCI_CARD, uuid_of
from tests.support.servers import LOOPBACK


def _numa_cell(number):
    """Eight shared and eight dedicated threads, and 32 GiB, a quarter of it in huge pages."""
    threads = range(16 * number, 16 * number + 16)
    return objects.NUMACell(
        id=number,
        socket=number,
        cpuset=set(threads[:8]),
        pcpuset=set(threads[8:]),
        siblings=[{first, first + 1} for first in threads[::2]],
        cpu_usage=0,
        pinned_cpus=set(),
        memory=32768,
        memory_usage=0,
        mempages=[
            objects.NUMAPagesTopology(size_kb=kb, total=(gb << 20) // kb, used=0, reserved=0)
            for kb, gb in ((4, 24), (2048, 8))
        ],
        network_metadata=objects.NetworkMetadata(physnets=set(), tunneled=False),
    )


def _pci_device(number):
    return PCI_CARD | {
        "address": f"0000:8{number}:00.0",
        "dev_id": f"pci_0000_8{number}_00_0",
        "numa_node": number % 2,
        "dev_type": "type-PCI",
        "label": "label_8086_1520",
    }


class PlainHypervisor(fake.FakeDriver):
    vcpus, memory_mb, local_gb = 16, 65536, 1000

    def get_host_ip_addr(self):
        return LOOPBACK

    def get_nodenames_by_uuid(self, refresh=False):
        return {uuid_of(name): name for name in self.get_available_nodes()}

    def get_available_resource(self, nodename):
        own = {"uuid": uuid_of(nodename), "disk_available_least": None}
        return super().get_available_resource(nodename) | own


class Hypervisor(PlainHypervisor):
    capabilities = fake.FakeDriver.capabilities | {"supports_pcpus": True, "supports_vtpm": True}

    def get_available_resource(self, nodename):
        topology = objects.NUMATopology(cells=[_numa_cell(0), _numa_cell(1)])
        return super().get_available_resource(nodename) | {
            "disk_available_least": self.local_gb - self.resources.local_gb_used,
            "numa_topology": topology._to_json(),
            "pci_passthrough_devices": json.dumps([_pci_device(number) for number in range(4)]),
        }

    def update_provider_tree(self, tree, nodename, allocations=None):
        super().update_provider_tree(tree, nodename, allocations)
        tree.update_inventory(nodename, tree.data(nodename).inventory | {"PCPU": {"total": 16}})
        tree.add_traits(nodename, "HW_CPU_X86_AVX2", "HW_CPU_HYPERTHREADING")
        if nodename != "compute1":  # which the weighers prefer, all else being equal
            tree.add_traits(nodename, *vtpm_traits())
        for colour in ("red", "blue"):
            child = f"{nodename}_{colour}"
            if not tree.exists(child):
                tree.new_child(child, nodename, uuid=uuid_of(child))
            tree.update_inventory(child, {"CUSTOM_WIDGET": {"total": 4}})
            tree.add_traits(child, f"CUSTOM_{colour.upper()}")
