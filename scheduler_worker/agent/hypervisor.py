"""The hypervisor and its guests as libvirt describes them."""

import contextlib
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, fromstring

from scheduler_worker.agent.machine import SMALL_PAGE_KB
from scheduler_worker.model.value import Value
from scheduler_worker.wire.numa_specs import parse_cpu_set

try:
    import libvirt
except ImportError:
    libvirt = None

HAS_LIBVIRT = libvirt is not None

_LOCAL_FILE_POOLS = ("dir", "fs")


class HypervisorUnreachable(Exception):
    pass


class BoundMemory(Value, frozen=True):
    """A part of a guest's memory that is tied to one host cell."""

    host_cell: int
    size_kb: int
    page_size_kb: int


class Guest(Value, frozen=True):
    uuid: str
    memory_kb: int
    # For each vCPU, the host CPUs that it may run on. Empty if any will do.
    vcpus: tuple[frozenset[int], ...]
    emulator_cpus: frozenset[int] = frozenset()
    bound_memory: tuple[BoundMemory, ...] = ()
    device_addresses: frozenset[str] = frozenset()
    # Of its disk files: the size that it sees, and the part not yet taken from the host.
    disk_bytes: int = 0
    unwritten_disk_bytes: int = 0


class Hypervisor(Value, frozen=True):
    type: str
    version: int
    supported_instances: tuple[tuple[str, str, str], ...]
    # Stopped ones too, as they may start again at any time.
    guests: tuple[Guest, ...]


def read_hypervisor(uri: str) -> Hypervisor:
    """Every reading has a connection of its own, so a restart of libvirt needs no handling."""
    libvirt.registerErrorHandler(lambda *_: None, None)  # or it prints each error as well
    try:
        with contextlib.closing(libvirt.openReadOnly(uri)) as connection:
            return Hypervisor(
                type=connection.getType(),
                version=connection.getVersion(),
                supported_instances=tuple(_supported(fromstring(connection.getCapabilities()))),
                guests=tuple(_guests(connection)),
            )
    except libvirt.libvirtError as error:
        raise HypervisorUnreachable(f"libvirt: {error}") from None


def _supported(capabilities: Element) -> Iterator[tuple[str, str, str]]:
    for guest in capabilities.iterfind("guest"):
        for arch in guest.iterfind("arch"):
            for domain in arch.iterfind("domain"):
                yield arch.attrib["name"], domain.attrib["type"], guest.findtext("os_type", "")


def _guests(connection: Any) -> Iterator[Guest]:
    for domain in connection.listAllDomains():
        try:
            if domain.ID() != 0:  # Xen's domain 0 is the host itself
                yield _guest(connection, domain)
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                raise


def _guest(connection: Any, domain: Any) -> Guest:
    # libvirt gives every size in KiB, whatever unit the domain was defined in.
    xml = fromstring(domain.XMLDesc())
    memory_kb = int(xml.findtext("memory", "0"))
    disks = list(_disk_sizes(connection, domain, xml))
    addresses = xml.findall("devices/hostdev/source/address[@slot]")
    addresses += xml.findall("devices/interface[@type='hostdev']/source/address[@slot]")
    return Guest(
        uuid=domain.UUIDString(),
        memory_kb=memory_kb,
        vcpus=tuple(
            _numbers(xml, f"cputune/vcpupin[@vcpu='{vcpu}']", "cpuset")
            or _numbers(xml, "vcpu", "cpuset")
            for vcpu in range(int(xml.findtext("vcpu", "1")))
        ),
        emulator_cpus=_numbers(xml, "cputune/emulatorpin", "cpuset"),
        bound_memory=tuple(_bound_memory(xml, memory_kb)),
        device_addresses=frozenset(map(_pci_address, addresses)),
        disk_bytes=sum(capacity for capacity, _ in disks),
        unwritten_disk_bytes=sum(max(capacity - written, 0) for capacity, written in disks),
    )


def _disk_sizes(connection: Any, domain: Any, xml: Element) -> Iterator[tuple[int, int]]:
    """Of the disks that are files, be they named by path or as the volume of a pool."""
    for disk in xml.iterfind("devices/disk[@device='disk']"):
        target, volume = disk.find("target"), disk.find("source[@pool]")
        # A missing file takes no space, and must not hide the rest of its guest.
        with contextlib.suppress(libvirt.libvirtError):
            if disk.get("type") == "file" and target is not None:
                yield domain.blockInfo(target.attrib["dev"])[:2]
            elif volume is not None and target is not None:
                yield from _volume_size(connection, domain, volume.attrib, target.attrib["dev"])


def _volume_size(
    connection: Any, domain: Any, source: dict[str, str], device: str
) -> Iterator[tuple[int, int]]:
    pool = connection.storagePoolLookupByName(source["pool"])
    if fromstring(pool.XMLDesc()).get("type") in _LOCAL_FILE_POOLS:
        try:
            yield domain.blockInfo(device)[:2]
        except libvirt.libvirtError:  # a stopped domain may not have resolved its volumes
            yield pool.storageVolLookupByName(source["volume"]).info()[1:]


def _bound_memory(xml: Element, memory_kb: int) -> Iterator[BoundMemory]:
    cells = {
        int(cell.attrib["id"]): int(cell.attrib["memory"]) for cell in xml.iterfind("cpu/numa/cell")
    }
    for cell, size_kb in (cells or {0: memory_kb}).items():
        host_cells = _numbers(xml, f"numatune/memnode[@cellid='{cell}']", "nodeset")
        host_cells = host_cells or _numbers(xml, "numatune/memory", "nodeset")
        if len(host_cells) == 1:
            yield BoundMemory(min(host_cells), size_kb, _page_size_kb(xml, cell))


def _page_size_kb(xml: Element, cell: int) -> int:
    hugepages = xml.find("memoryBacking/hugepages")
    if hugepages is None:
        return SMALL_PAGE_KB
    size_kb = 2048  # what a guest that names no size gets on most hosts
    for page in hugepages:
        cells = _numbers(page, ".", "nodeset")
        if cell in cells:
            return int(page.attrib["size"])
        if not cells:
            size_kb = int(page.attrib["size"])
    return size_kb


def _pci_address(address: Element) -> str:
    parts = (int(address.get(part, "0"), 0) for part in ("domain", "bus", "slot", "function"))
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*parts)


def _numbers(xml: Element, path: str, attribute: str) -> frozenset[int]:
    element = xml.find(path)
    text = "" if element is None else element.get(attribute, "")
    return frozenset(parse_cpu_set(text, attribute))
