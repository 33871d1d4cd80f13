"""A guest as libvirt's domain XML defines it. No I/O.

libvirt writes every memory size in KiB, whatever unit the domain was defined in.
"""

import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from oslo_utils.units import Gi, Ki

from scheduler_worker.cmd.agent.devices import pci_addresses, tie_to_host
from scheduler_worker.cmd.agent.machine import SMALL_PAGE_KB
from scheduler_worker.model.numa_specs import parse_cpu_set
from scheduler_worker.model.value import Value

# The other models of memory device are backed by a file or by the CPU's enclave memory.
_RAM_MODELS = ("dimm", "virtio-mem")


class Vcpu(Value, frozen=True):
    guest_cell: int
    # Where it may run. Empty if any CPU will do.
    host_cpus: frozenset[int]


class Memory(Value, frozen=True):
    """The memory that one of a guest's cells starts with, or a module that is added to it."""

    guest_cell: int
    size_kb: int
    # None is the host's default size of huge page.
    page_size_kb: int | None
    # Where it may be taken from. Empty if any cell will do.
    host_cells: frozenset[int]

    @property
    def is_huge(self) -> bool:
        return self.page_size_kb != SMALL_PAGE_KB

    @property
    def host_cell(self) -> int | None:
        """None if it may be taken from several."""
        return min(self.host_cells) if len(self.host_cells) == 1 else None


class Guest(Value, frozen=True):
    uuid: str
    memory_kb: int
    # Those that are plugged in.
    vcpus: tuple[Vcpu, ...]
    # The host CPUs on which its emulator and each of its I/O threads may run.
    helper_threads: tuple[frozenset[int], ...] = ()
    memory: tuple[Memory, ...] = ()
    device_addresses: frozenset[str] = frozenset()
    is_running: bool = True
    # libvirt's name for its CPU model, or else its CPU mode. The flags are required besides.
    cpu_model: str | None = None
    cpu_flags: tuple[str, ...] = ()
    # What it has that no other host is known to have, and what only keeps it from migrating.
    # Each is empty, or a sentence about the guest.
    tie_to_host: str = ""
    hindrance: str = ""
    # Of its disk files: the size that it sees, and the part not yet taken from the host.
    disk_bytes: int = 0
    unwritten_disk_bytes: int = 0

    @property
    def memory_mb(self) -> int:
        return math.ceil(self.memory_kb / Ki)

    @property
    def disk_gb(self) -> int:
        return math.ceil(self.disk_bytes / Gi)


def read_domain(xml: Element) -> Guest:
    """All but the sizes of its disks, which the XML does not give."""
    memory = tuple(_memory(xml))
    is_running = "id" in xml.attrib
    required = xml.iterfind("cpu/feature[@policy='require']")
    cpu_flags = tuple(sorted(flag.attrib["name"] for flag in required))
    return Guest(
        uuid=xml.findtext("uuid", ""),
        memory_kb=sum(part.size_kb for part in memory),
        vcpus=tuple(_vcpus(xml)),
        helper_threads=(
            _host_cpus(xml, "cputune/emulatorpin"),
            *(_numbers(pin, ".", "cpuset") for pin in xml.iterfind("cputune/iothreadpin")),
        ),
        memory=memory,
        device_addresses=pci_addresses(xml),
        is_running=is_running,
        cpu_model=_cpu_model(xml),
        cpu_flags=cpu_flags,
        tie_to_host=tie_to_host(xml),
        hindrance=_why_not_live(xml, cpu_flags) if is_running else "",
    )


def _cpu_model(xml: Element) -> str | None:
    """When a guest starts, libvirt turns `host-model` into a named model with flags."""
    cpu = xml.find("cpu")
    mode = "custom" if cpu is None else cpu.get("mode", "custom")
    if mode == "custom":
        return xml.findtext("cpu/model") or None
    return "host-passthrough" if mode == "maximum" else mode


def _why_not_live(xml: Element, cpu_flags: tuple[str, ...]) -> str:
    """What libvirt refuses to migrate, though any host could start the guest."""
    if "invtsc" in cpu_flags and xml.find("clock/timer[@name='tsc'][@frequency]") is None:
        return "it has the CPU flag invtsc and no fixed TSC frequency, so it must be stopped first"
    if xml.find("cpu[@migratable='off']") is not None:
        return "its CPU is defined as not migratable, so it must be stopped first"
    if xml.find("devices/disk/transient") is not None:
        return "it has a transient disk, so it must be stopped first"
    return ""


def _vcpus(xml: Element) -> Iterator[Vcpu]:
    cell_of = {
        vcpu: int(cell.attrib["id"])
        for cell in xml.iterfind("cpu/numa/cell")
        for vcpu in _numbers(cell, ".", "cpus")
    }
    for vcpu in _plugged_vcpus(xml):
        # A vCPU that no cell names belongs to the first.
        yield Vcpu(cell_of.get(vcpu, 0), _host_cpus(xml, f"cputune/vcpupin[@vcpu='{vcpu}']"))


def _plugged_vcpus(xml: Element) -> list[int]:
    """The text of <vcpu> is only the most that may ever be plugged in."""
    if enabled := xml.findall("vcpus/vcpu[@enabled='yes']"):
        return [int(vcpu.attrib["id"]) for vcpu in enabled]
    fewer = xml.find("vcpu[@current]")
    count = xml.findtext("vcpu", "1") if fewer is None else fewer.attrib["current"]
    return list(range(int(count)))


def _host_cpus(xml: Element, pin: str) -> frozenset[int]:
    """A thread with no pin of its own has that of the whole guest."""
    return _numbers(xml, pin, "cpuset") or _numbers(xml, "vcpu", "cpuset")


def _memory(xml: Element) -> Iterator[Memory]:
    """<memory> includes the memory devices, but the sizes of the cells do not."""
    devices = {
        each: int(each.findtext("target/size", "0")) for each in xml.iterfind("devices/memory")
    }
    cells = {
        int(cell.attrib["id"]): int(cell.attrib["memory"]) for cell in xml.iterfind("cpu/numa/cell")
    }
    initial_kb = int(xml.findtext("memory", "0")) - sum(devices.values())
    for cell, size_kb in (cells or {0: initial_kb}).items():
        yield Memory(cell, size_kb, _page_size_kb(xml, cell), _host_cells(xml, cell))
    for device, size_kb in devices.items():
        if device.get("model") in _RAM_MODELS:
            cell = int(device.findtext("target/node", "0"))
            own_page_kb = int(device.findtext("source/pagesize", "0"))
            own_cells = frozenset(parse_cpu_set(device.findtext("source/nodemask", ""), "nodemask"))
            yield Memory(
                cell,
                size_kb,
                own_page_kb or _page_size_kb(xml, cell),
                own_cells or _host_cells(xml, cell),
            )


def _host_cells(xml: Element, cell: int) -> frozenset[int]:
    own = _numbers(xml, f"numatune/memnode[@cellid='{cell}']", "nodeset")
    return own or _numbers(xml, "numatune/memory", "nodeset")


def _page_size_kb(xml: Element, cell: int) -> int | None:
    """A <page> with no nodeset is for the cells that no other <page> names."""
    pages = xml.findall("memoryBacking/hugepages/page")
    if not pages:
        return SMALL_PAGE_KB if xml.find("memoryBacking/hugepages") is None else None
    matching = [page for page in pages if cell in _numbers(page, ".", "nodeset")]
    matching += [page for page in pages if "nodeset" not in page.attrib]
    return int(matching[0].attrib["size"]) if matching else SMALL_PAGE_KB


def _numbers(xml: Element, path: str, attribute: str) -> frozenset[int]:
    element = xml.find(path)
    text = "" if element is None else element.get(attribute, "")
    return frozenset(parse_cpu_set(text, attribute))
