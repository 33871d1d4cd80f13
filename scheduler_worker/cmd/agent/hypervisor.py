"""Reads the hypervisor and its guests from libvirt."""

import contextlib
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, fromstring, tostring

from msgspec.structs import replace

from scheduler_worker.cmd.agent.bindings import libvirt
from scheduler_worker.cmd.agent.devices import tie_through_network
from scheduler_worker.cmd.agent.disks import DiskUsage, DiskUsageReader
from scheduler_worker.cmd.agent.domain import Guest, read_domain
from scheduler_worker.model.value import Value


class HypervisorUnreachable(Exception):
    pass


class Hypervisor(Value, frozen=True):
    type: str
    version: int
    supported_instances: tuple[tuple[str, str, str], ...]
    # Stopped guests are included, because they may start again at any time.
    guests: tuple[Guest, ...]
    # The host's CPU model and flags are in libvirt's spelling, as those of the guests are.
    cpu_model: str | None = None
    cpu_flags: frozenset[str] = frozenset()
    # This has the CPU time that each running guest has used since it started, by UUID.
    cpu_seconds: dict[str, float] = {}


def read_hypervisor(uri: str, disk_reader: DiskUsageReader | None = None) -> Hypervisor:
    """Reads libvirt over a new connection, so that a restart of libvirt needs no handling.

    Pass the same `disk_reader` each time, so that a guest that hangs keeps its last disk sizes.
    Raises HypervisorUnreachable.
    """
    libvirt.registerErrorHandler(lambda *_: None, None)  # By default it prints every error.
    try:
        with contextlib.closing(libvirt.openReadOnly(uri)) as connection:
            capabilities = fromstring(connection.getCapabilities())
            domains = dict(_domains(connection))
            disks = (disk_reader or DiskUsageReader()).measure(uri, domains)
            return Hypervisor(
                type=connection.getType(),
                version=connection.getVersion(),
                supported_instances=tuple(_supported(capabilities)),
                guests=tuple(_guest(connection, xml, disks[uuid]) for uuid, xml in domains.items()),
                cpu_model=capabilities.findtext("host/cpu/model"),
                cpu_flags=_cpu_flags(connection, capabilities),
                cpu_seconds=_cpu_seconds(connection),
            )
    except libvirt.libvirtError as error:
        raise HypervisorUnreachable(f"libvirt: {error}") from None


def _supported(capabilities: Element) -> Iterator[tuple[str, str, str]]:
    for guest in capabilities.iterfind("guest"):
        for arch in guest.iterfind("arch"):
            for domain in arch.iterfind("domain"):
                yield arch.attrib["name"], domain.attrib["type"], guest.findtext("os_type", "")


def _cpu_flags(connection: Any, capabilities: Element) -> frozenset[str]:
    """Returns all the host's CPU flags. The capabilities omit those that its model implies."""
    if (cpu := capabilities.find("host/cpu")) is None:
        return frozenset()
    # libvirt cannot list the flags of a model on every architecture.
    with contextlib.suppress(libvirt.libvirtError):
        expand = libvirt.VIR_CONNECT_BASELINE_CPU_EXPAND_FEATURES
        cpu = fromstring(connection.baselineCPU([tostring(cpu, "unicode")], expand))
    return frozenset(flag.attrib["name"] for flag in cpu.iterfind("feature"))


def _cpu_seconds(connection: Any) -> dict[str, float]:
    """The host is worth reporting without its guests' load, so an error gives no figures."""
    running = libvirt.VIR_CONNECT_GET_ALL_DOMAINS_STATS_ACTIVE
    flags = running | libvirt.VIR_CONNECT_GET_ALL_DOMAINS_STATS_NOWAIT
    with contextlib.suppress(libvirt.libvirtError):
        found = connection.getAllDomainStats(libvirt.VIR_DOMAIN_STATS_CPU_TOTAL, flags)
        return {
            x.UUIDString(): stats["cpu.time"] / 1e9 for x, stats in found if "cpu.time" in stats
        }
    return {}


def _domains(connection: Any) -> Iterator[tuple[str, Element]]:
    for domain in connection.listAllDomains():
        try:
            if domain.ID() != 0:  # Xen's domain 0 is the host itself.
                yield domain.UUIDString(), fromstring(domain.XMLDesc())
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                raise


def _guest(connection: Any, xml: Element, disks: DiskUsage) -> Guest:
    guest = read_domain(xml)
    is_busy = "it is too busy for its disks to be measured" if disks.is_estimate else ""
    return replace(
        guest,
        tie_to_host=guest.tie_to_host or _tie_through_networks(connection, xml),
        live_migration_blocker=guest.live_migration_blocker or is_busy,
        disk_bytes=disks.size,
        unwritten_disk_bytes=disks.unwritten,
    )


def _tie_through_networks(connection: Any, xml: Element) -> str:
    """Returns the reason if one of the guest's networks gives it a NIC of the host.

    A running guest's XML shows that NIC, but a stopped guest's XML only names the network.
    """
    for source in xml.iterfind("devices/interface[@type='network']/source[@network]"):
        # A network that is not defined gives the guest nothing.
        with contextlib.suppress(libvirt.libvirtError):
            network = connection.networkLookupByName(source.get("network"))
            if reason := tie_through_network(fromstring(network.XMLDesc())):
                return reason
    return ""
