"""The machine as the kernel describes it."""

import mmap
import os
import platform
from pathlib import Path

import psutil

from scheduler_worker.model.numa_specs import parse_cpu_set
from scheduler_worker.model.value import Value

SMALL_PAGE_KB = mmap.PAGESIZE // 1024


class Pages(Value, frozen=True):
    total: int
    in_use: int = 0


class Cell(Value, frozen=True):
    id: int
    memory_kb: int
    cpus: frozenset[int]
    socket: int | None
    # By size in KiB.
    pages: dict[int, Pages]


class Device(Value, frozen=True):
    """What makes PCI devices interchangeable."""

    vendor_id: str
    product_id: str
    numa_node: int | None
    dev_type: str


class Space(Value, frozen=True):
    """In bytes."""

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
    cores: frozenset[frozenset[int]]
    memory: Space
    disk: Space
    cells: tuple[Cell, ...]
    # Those that are ready for passthrough, by address.
    devices: dict[str, Device]
    # What a guest gets that asks for huge pages and names no size.
    default_huge_page_kb: int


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
        memory=Space(memory.total, memory.available),
        disk=Space(disk.total, disk.free),
        cells=tuple(sorted(cells, key=lambda cell: cell.id)),
        devices={path.name: _device(path) for path in sorted(passthrough)},
        default_huge_page_kb=_default_huge_page_kb(root / "proc/meminfo"),
    )


def _cell(path: Path, sockets: dict[int, int]) -> Cell:
    cell_id = int(path.name.removeprefix("node"))
    memory_kb = int(_table(path / "meminfo")[f"Node {cell_id} MemTotal"].removesuffix("kB"))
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
    """A kernel without huge pages names no size. It runs no guest that wants them either."""
    facts = _table(meminfo) if meminfo.exists() else {}
    return int(facts.get("Hugepagesize", "2048").removesuffix("kB"))


def _device(path: Path) -> Device:
    vendor, product = (_text(path / name).removeprefix("0x") for name in ("vendor", "device"))
    numa_node = _number(path / "numa_node") if (path / "numa_node").exists() else -1
    if (path / "physfn").exists():
        dev_type = "type-VF"
    else:
        dev_type = "type-PF" if (path / "sriov_totalvfs").exists() else "type-PCI"
    return Device(vendor, product, numa_node if numa_node >= 0 else None, dev_type)


def _processor(cpuinfo: Path) -> Processor:
    facts = _table(cpuinfo)
    vendor = facts.get("vendor_id")
    return Processor(
        arch=platform.machine(),
        vendor={"GenuineIntel": "Intel", "AuthenticAMD": "AMD"}.get(vendor or "", vendor),
        model=facts.get("model name"),
        features=tuple(sorted(facts.get("flags", facts.get("Features", "")).split())),
    )


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if os.path.exists(place))


def _table(path: Path) -> dict[str, str]:
    rows = (line.partition(":") for line in _text(path).splitlines())
    return {name.strip(): value.strip() for name, _, value in rows}


def _cpu_list(path: Path) -> frozenset[int]:
    return frozenset(parse_cpu_set(_text(path), str(path)))


def _number(path: Path) -> int:
    return int(_text(path))


def _text(path: Path) -> str:
    return path.read_text().strip()
