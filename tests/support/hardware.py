"""Small builders for NUMA cells, PCI pools and the guests that ask for them."""

from scheduler_worker.bus.wire.hardware import parse_hardware_demand
from scheduler_worker.bus.wire.host_hardware import parse_host_hardware
from scheduler_worker.model.spec import Flavor, Image


def cell(id=0, shared=0, dedicated=0, threads=1, pinned=(), memory=8192, pages=None, **others):
    """A report's cell. `pinned` counts from its first dedicated CPU; `pages` is MiB by size."""
    cpus = list(range(id * 1000, id * 1000 + shared + dedicated))
    return {
        "id": id,
        "memory": memory,
        "cpuset": cpus[:shared],
        "pcpuset": cpus[shared:],
        "pinned_cpus": [cpus[shared + index] for index in pinned],
        "siblings": [cpus[first : first + threads] for first in range(0, len(cpus), threads)],
        "mempages": [
            {"size_kb": size, "total": mib * 1024 // size} for size, mib in (pages or {}).items()
        ],
        **others,
    }


def pool(count=1, numa_node=None, product_id="1520", **tags):
    ids = {"vendor_id": "8086", "product_id": product_id}
    return {**ids, "count": count, "numa_node": numa_node, "tags": tags}


def devices(count=1, numa_policy=None, **spec):
    """One entry of a request's `pci_requests`."""
    return {"count": count, "numa_policy": numa_policy, "spec": [spec or {"product_id": "1520"}]}


def host_hardware(*cells, pools=None):
    return parse_host_hardware(list(cells), pools)


def guest(vcpus=2, memory=1024, pci=None, networks=None, image=None, **hw_specs):
    """A HardwareDemand. `numa_cpus_0="0"` stands for the extra spec `hw:numa_cpus.0`."""
    specs = {
        "hw:" + (f"{key[:-2]}.{key[-1]}" if key[-1].isdigit() else key): str(value)
        for key, value in hw_specs.items()
    }
    spec = {"pci_requests": pci, "network_metadata": networks}
    flavor = Flavor(vcpus, memory, extra_specs=specs)
    return parse_hardware_demand(spec, flavor, Image(properties=image or {}))
