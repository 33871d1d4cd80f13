"""Reads the host's CPUs, memory, disk space and PCI devices, and looks for libvirt."""

import mmap
import os
import platform
from pathlib import Path

import psutil

from scheduler_worker.model.numa_specs import parse_cpu_set
from scheduler_worker.model.value import Value

SMALL_PAGE_KB = mmap.PAGESIZE // 1024
# libvirt's daemons count as well as their sockets, since its guests may start after the agent.
_SIGNS_OF_LIBVIRT = (
    "run/libvirt",
    "usr/sbin/libvirtd",
    "usr/sbin/virtqemud",
    "usr/bin/libvirtd",
    "usr/bin/virtqemud",
)


class Pages(Value, frozen=True):
    total: int
    in_use: int = 0


class Cell(Value, frozen=True):
    id: int
    memory_kb: int
    cpus: frozenset[int]
    socket: int | None
    # The keys are page sizes in KiB.
    pages: dict[int, Pages]


class Device(Value, frozen=True):
    """A kind of PCI device. Devices that are equal in these fields are interchangeable."""

    vendor_id: str
    product_id: str
    numa_node: int | None
    dev_type: str


class Capacity(Value, frozen=True):
    """The total and the free amount of memory or disk space, in bytes."""

    total: int
    free: int


class Processor(Value, frozen=True):
    arch: str
    vendor: str | None
    model: str | None
    features: tuple[str, ...]


class Machine(Value, frozen=True):
    processor: Processor
    cpus: frozenset[int]
    # Each core is the set of its hardware threads.
    cores: frozenset[frozenset[int]]
    memory: Capacity
    disk: Capacity
    cells: tuple[Cell, ...]
    # These are the devices that are bound to vfio-pci for passthrough, by PCI address.
    devices: dict[str, Device]
    # A guest that asks for huge pages without naming a size gets this size.
    default_huge_page_kb: int
    # This path shows that libvirt is on the host. It is None if there is no such path.
    sign_of_libvirt: str | None


def read_machine(instances_path: Path, root: Path = Path("/")) -> Machine:
    system = root / "sys/devices/system"
    cpus = _cpu_list(system / "cpu/online")
    topology = {cpu: system / f"cpu/cpu{cpu}/topology" for cpu in cpus}
    sockets = {cpu: _number(path / "physical_package_id") for cpu, path in topology.items()}
    memory = psutil.virtual_memory()
    disk = psutil.disk_usage(str(_nearest_existing(instances_path)))
    cells = (_cell(path, sockets) for path in system.glob("node/node[0-9]*"))
    passthrough = root.glob("sys/bus/pci/drivers/vfio-pci/*:*")
    return Machine(
        processor=_processor(root / "proc/cpuinfo"),
        cpus=cpus,
        cores=frozenset(_cpu_list(path / "thread_siblings_list") for path in topology.values()),
        memory=Capacity(memory.total, memory.available),
        disk=Capacity(disk.total, disk.free),
        cells=tuple(sorted(cells, key=lambda cell: cell.id)),
        devices={path.name: _device(path) for path in sorted(passthrough)},
        default_huge_page_kb=_default_huge_page_kb(root / "proc/meminfo"),
        sign_of_libvirt=next(
            (f"/{path}" for path in _SIGNS_OF_LIBVIRT if os.path.exists(root / path)), None
        ),
    )


def _cell(path: Path, sockets: dict[int, int]) -> Cell:
    cell_id = int(path.name.removeprefix("node"))
    memory_kb = int(_key_values(path / "meminfo")[f"Node {cell_id} MemTotal"].removesuffix("kB"))
    huge = {}
    for pool in path.glob("hugepages/hugepages-*kB"):
        size_kb = int(pool.name.removeprefix("hugepages-").removesuffix("kB"))
        total = _number(pool / "nr_hugepages")
        huge[size_kb] = Pages(total, total - _number(pool / "free_hugepages"))
    small_kb = memory_kb - sum(size_kb * pages.total for size_kb, pages in huge.items())
    cpus = _cpu_list(path / "cpulist").intersection(sockets)
    own_sockets = {sockets[cpu] for cpu in cpus}
    return Cell(
        id=cell_id,
        memory_kb=memory_kb,
        cpus=cpus,
        # The kernel says -1 where it does not know.
        socket=min(own_sockets) if len(own_sockets) == 1 and -1 not in own_sockets else None,
        pages={SMALL_PAGE_KB: Pages(small_kb // SMALL_PAGE_KB), **huge},
    )


def _default_huge_page_kb(meminfo: Path) -> int:
    """Returns 2 MiB if the kernel has no huge pages, as no running guest can then use any."""
    values = _key_values(meminfo) if meminfo.exists() else {}
    return int(values.get("Hugepagesize", "2048").removesuffix("kB"))


def _device(path: Path) -> Device:
    vendor, product = (_text(path / name).removeprefix("0x") for name in ("vendor", "device"))
    numa_node = _number(path / "numa_node") if (path / "numa_node").exists() else -1
    if (path / "physfn").exists():
        dev_type = "type-VF"
    else:
        dev_type = "type-PF" if (path / "sriov_totalvfs").exists() else "type-PCI"
    return Device(vendor, product, numa_node if numa_node >= 0 else None, dev_type)


def _processor(cpuinfo: Path) -> Processor:
    values = _key_values(cpuinfo)
    vendor = values.get("vendor_id")
    return Processor(
        arch=platform.machine(),
        vendor={"GenuineIntel": "Intel", "AuthenticAMD": "AMD"}.get(vendor or "", vendor),
        model=values.get("model name"),
        features=tuple(sorted(values.get("flags", values.get("Features", "")).split())),
    )


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if os.path.exists(place))


def _key_values(path: Path) -> dict[str, str]:
    rows = (line.partition(":") for line in _text(path).splitlines())
    return {name.strip(): value.strip() for name, _, value in rows}


def _cpu_list(path: Path) -> frozenset[int]:
    return frozenset(parse_cpu_set(_text(path), str(path)))


def _number(path: Path) -> int:
    return int(_text(path))


def _text(path: Path) -> str:
    return path.read_text().strip()
