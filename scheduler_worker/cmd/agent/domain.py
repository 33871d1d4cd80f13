"""Parses libvirt's domain XML into a `Guest`, without any I/O.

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
    # The vCPU may run on these host CPUs, or on any if the set is empty.
    host_cpus: frozenset[int]


class Memory(Value, frozen=True):
    """A block of guest memory: what one guest cell starts with, or a hot-plugged module."""

    guest_cell: int
    size_kb: int
    # None stands for the host's default huge page size.
    page_size_kb: int | None
    # The memory may come from these host cells, or from any if the set is empty.
    host_cells: frozenset[int]

    @property
    def is_huge(self) -> bool:
        return self.page_size_kb != SMALL_PAGE_KB

    @property
    def host_cell(self) -> int | None:
        """The host cell that the memory is bound to, or None if it may come from several."""
        return min(self.host_cells) if len(self.host_cells) == 1 else None


class Guest(Value, frozen=True):
    uuid: str
    memory_kb: int
    # Only the vCPUs that are plugged in are listed.
    vcpus: tuple[Vcpu, ...]
    name: str = ""
    # This has the CPU affinity of the guest's emulator thread and of each of its I/O threads.
    helper_threads: tuple[frozenset[int], ...] = ()
    memory: tuple[Memory, ...] = ()
    device_addresses: frozenset[str] = frozenset()
    is_running: bool = True
    # The model is libvirt's name for the guest's CPU model or, failing that, its CPU mode. The
    # flags are those that the guest requires on top of the model.
    cpu_model: str | None = None
    cpu_flags: tuple[str, ...] = ()
    # `tie_to_host` says why the guest cannot run on another host at all, and
    # `live_migration_blocker` why it cannot move while it runs. Each is empty if nothing is wrong.
    tie_to_host: str = ""
    live_migration_blocker: str = ""
    # These are the virtual size of its disk files, and the part not yet allocated on the host.
    disk_bytes: int = 0
    unwritten_disk_bytes: int = 0

    @property
    def memory_mb(self) -> int:
        return math.ceil(self.memory_kb / Ki)

    @property
    def disk_gb(self) -> int:
        return math.ceil(self.disk_bytes / Gi)


def read_domain(xml: Element) -> Guest:
    """Returns the guest without the sizes of its disks, which the XML does not give."""
    memory = tuple(_memory(xml))
    is_running = "id" in xml.attrib
    required = xml.iterfind("cpu/feature[@policy='require']")
    cpu_flags = tuple(sorted(flag.attrib["name"] for flag in required))
    return Guest(
        uuid=xml.findtext("uuid", ""),
        memory_kb=sum(part.size_kb for part in memory),
        vcpus=tuple(_vcpus(xml)),
        name=xml.findtext("name", ""),
        helper_threads=(
            _host_cpus(xml, "cputune/emulatorpin"),
            *(_id_set(pin, ".", "cpuset") for pin in xml.iterfind("cputune/iothreadpin")),
        ),
        memory=memory,
        device_addresses=pci_addresses(xml),
        is_running=is_running,
        cpu_model=_cpu_model(xml),
        cpu_flags=cpu_flags,
        tie_to_host=tie_to_host(xml),
        live_migration_blocker=_live_migration_blocker(xml, cpu_flags) if is_running else "",
    )


def _cpu_model(xml: Element) -> str | None:
    """When a guest starts, libvirt turns `host-model` into a named model with flags."""
    cpu = xml.find("cpu")
    mode = "custom" if cpu is None else cpu.get("mode", "custom")
    if mode == "custom":
        return xml.findtext("cpu/model") or None
    return "host-passthrough" if mode == "maximum" else mode


def _live_migration_blocker(xml: Element, cpu_flags: tuple[str, ...]) -> str:
    """Returns why libvirt would refuse to live migrate the guest, or "" if it would not."""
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
        for vcpu in _id_set(cell, ".", "cpus")
    }
    for vcpu in _plugged_vcpus(xml):
        # A vCPU that no cell names belongs to the first.
        yield Vcpu(cell_of.get(vcpu, 0), _host_cpus(xml, f"cputune/vcpupin[@vcpu='{vcpu}']"))


def _plugged_vcpus(xml: Element) -> list[int]:
    """Returns the ids of the vCPUs in use. The text of <vcpu> gives only the maximum count."""
    if enabled := xml.findall("vcpus/vcpu[@enabled='yes']"):
        return [int(vcpu.attrib["id"]) for vcpu in enabled]
    current = xml.find("vcpu[@current]")
    count = xml.findtext("vcpu", "1") if current is None else current.attrib["current"]
    return list(range(int(count)))


def _host_cpus(xml: Element, pin: str) -> frozenset[int]:
    """Returns a thread's CPU affinity, which is the whole guest's unless it has its own."""
    return _id_set(xml, pin, "cpuset") or _id_set(xml, "vcpu", "cpuset")


def _memory(xml: Element) -> Iterator[Memory]:
    """Yields a block of memory for each guest cell, and one for each RAM module.

    The size in <memory> includes the memory devices, but the sizes of the cells do not.
    """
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
    own = _id_set(xml, f"numatune/memnode[@cellid='{cell}']", "nodeset")
    return own or _id_set(xml, "numatune/memory", "nodeset")


def _page_size_kb(xml: Element, cell: int) -> int | None:
    """Returns a guest cell's page size, or None for the host's default huge page size.

    A <page> with no nodeset applies to the cells that no other <page> names.
    """
    pages = xml.findall("memoryBacking/hugepages/page")
    if not pages:
        return SMALL_PAGE_KB if xml.find("memoryBacking/hugepages") is None else None
    matching = [page for page in pages if cell in _id_set(page, ".", "nodeset")]
    matching += [page for page in pages if "nodeset" not in page.attrib]
    return int(matching[0].attrib["size"]) if matching else SMALL_PAGE_KB


def _id_set(xml: Element, path: str, attribute: str) -> frozenset[int]:
    """Parses an attribute such as "0-3,^2". The set is empty if the attribute is missing."""
    element = xml.find(path)
    text = "" if element is None else element.get(attribute, "")
    return frozenset(parse_cpu_set(text, attribute))
