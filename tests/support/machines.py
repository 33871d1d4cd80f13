"""Made-up machines for the agent: a sysfs tree, and a node for libvirt's test driver."""

import importlib.util

import pytest

needs_libvirt = pytest.mark.skipif(
    importlib.util.find_spec("libvirt") is None, reason="libvirt-python is not installed"
)


def two_socket_tree(root):
    """Two cells of 16 GiB and two cores each, 2 MiB pages, and three devices for passthrough.

    CPUs n and n + 4 are the threads of one core. CPU 7 is offline.
    """
    files = {
        "proc/cpuinfo": "vendor_id\t: GenuineIntel\nmodel name\t: Xeon\nflags\t: fpu aes sse4_2\n",
        "proc/meminfo": "Hugepagesize:       2048 kB",
        "sys/devices/system/cpu/online": "0-6",
    }
    for cpu in range(7):
        topology = f"sys/devices/system/cpu/cpu{cpu}/topology"
        files[f"{topology}/physical_package_id"] = cpu % 4 // 2
        files[f"{topology}/thread_siblings_list"] = 3 if cpu == 3 else f"{cpu % 4},{cpu % 4 + 4}"
    for cell, cpus in enumerate(["0-1,4-5", "2-3,6-7"]):
        node = f"sys/devices/system/node/node{cell}"
        files[f"{node}/cpulist"] = cpus
        files[f"{node}/meminfo"] = f"Node {cell} MemTotal:       16777216 kB\n"
        files[f"{node}/hugepages/hugepages-2048kB/nr_hugepages"] = 2048
        files[f"{node}/hugepages/hugepages-2048kB/free_hugepages"] = 2048 if cell else 1948
    for function in range(3):
        device = f"sys/bus/pci/drivers/vfio-pci/0000:81:10.{function}"
        described = {"vendor": "0x8086", "device": "0x10ed", "numa_node": 1, "physfn": ""}
        files |= {f"{device}/{name}": text for name, text in described.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def domain(uuid, vcpus=1, memory_mb=512, xml="", *, stopped=False, vcpu_attributes=""):
    state = "<test:runstate>5</test:runstate>" if stopped else ""
    return f"""
        <domain type="test" xmlns:test="http://libvirt.org/schemas/domain/test/1.0">
          <name>{uuid}</name> <uuid>{uuid}</uuid> <os><type>hvm</type></os> {state}
          <memory unit="MiB">{memory_mb}</memory> <vcpu {vcpu_attributes}>{vcpus}</vcpu> {xml}
        </domain>"""


def pool(name, kind, source="", volumes=""):
    return f"""
        <pool type="{kind}">
          <name>{name}</name> <source>{source}</source> <target><path>/{name}</path></target>
          {volumes}
        </pool>"""


def libvirt_node(path, *domains):
    """The URI of a hypervisor with these domains, pools and networks, read at each connection."""
    draft = path.with_suffix(".draft")
    draft.write_text(f"<node>{''.join(domains)}</node>")
    draft.replace(path)
    return f"test://{path}"
