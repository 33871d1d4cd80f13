"""The hypervisor and its guests as libvirt describes them."""

import contextlib
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, fromstring, tostring

from msgspec.structs import replace

from scheduler_worker.cmd.agent.bindings import libvirt
from scheduler_worker.cmd.agent.devices import tie_through_network
from scheduler_worker.cmd.agent.disks import DiskGauge, DiskUse
from scheduler_worker.cmd.agent.domain import Guest, read_domain
from scheduler_worker.model.value import Value


class HypervisorUnreachable(Exception):
    pass


class Hypervisor(Value, frozen=True):
    type: str
    version: int
    supported_instances: tuple[tuple[str, str, str], ...]
    # Stopped ones too, as they may start again at any time.
    guests: tuple[Guest, ...]
    # libvirt's names for the host's CPU and its flags, which are the names that guests use.
    cpu_model: str | None = None
    cpu_flags: frozenset[str] = frozenset()


def read_hypervisor(uri: str, gauge: DiskGauge | None = None) -> Hypervisor:
    """Every reading has a connection of its own, so a restart of libvirt needs no handling."""
    libvirt.registerErrorHandler(lambda *_: None, None)  # or it prints each error as well
    try:
        with contextlib.closing(libvirt.openReadOnly(uri)) as connection:
            capabilities = fromstring(connection.getCapabilities())
            domains = dict(_domains(connection))
            disks = (gauge or DiskGauge()).measure(uri, domains)
            return Hypervisor(
                type=connection.getType(),
                version=connection.getVersion(),
                supported_instances=tuple(_supported(capabilities)),
                guests=tuple(_guest(connection, xml, disks[uuid]) for uuid, xml in domains.items()),
                cpu_model=capabilities.findtext("host/cpu/model"),
                cpu_flags=_cpu_flags(connection, capabilities),
            )
    except libvirt.libvirtError as error:
        raise HypervisorUnreachable(f"libvirt: {error}") from None


def _supported(capabilities: Element) -> Iterator[tuple[str, str, str]]:
    for guest in capabilities.iterfind("guest"):
        for arch in guest.iterfind("arch"):
            for domain in arch.iterfind("domain"):
                yield arch.attrib["name"], domain.attrib["type"], guest.findtext("os_type", "")


def _cpu_flags(connection: Any, capabilities: Element) -> frozenset[str]:
    """The capabilities list only the flags that the CPU has beyond those of its model."""
    if (cpu := capabilities.find("host/cpu")) is None:
        return frozenset()
    # libvirt cannot list the flags of a model on every architecture.
    with contextlib.suppress(libvirt.libvirtError):
        expand = libvirt.VIR_CONNECT_BASELINE_CPU_EXPAND_FEATURES
        cpu = fromstring(connection.baselineCPU([tostring(cpu, "unicode")], expand))
    return frozenset(flag.attrib["name"] for flag in cpu.iterfind("feature"))


def _domains(connection: Any) -> Iterator[tuple[str, Element]]:
    for domain in connection.listAllDomains():
        try:
            if domain.ID() != 0:  # Xen's domain 0 is the host itself
                yield domain.UUIDString(), fromstring(domain.XMLDesc())
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                raise


def _guest(connection: Any, xml: Element, disks: DiskUse) -> Guest:
    guest = read_domain(xml)
    is_busy = "it is too busy for its disks to be measured" if disks.is_estimate else ""
    return replace(
        guest,
        tie_to_host=guest.tie_to_host or _tie_through_networks(connection, xml),
        hindrance=guest.hindrance or is_busy,
        disk_bytes=disks.size,
        unwritten_disk_bytes=disks.unwritten,
    )


def _tie_through_networks(connection: Any, xml: Element) -> str:
    """A running guest's XML shows the card that its network gave it. A stopped one's does not."""
    for source in xml.iterfind("devices/interface[@type='network']/source[@network]"):
        # A network that is not defined gives the guest nothing.
        with contextlib.suppress(libvirt.libvirtError):
            network = connection.networkLookupByName(source.get("network"))
            if reason := tie_through_network(fromstring(network.XMLDesc())):
                return reason
    return ""
