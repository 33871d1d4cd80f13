"""Finds the host devices that a domain's XML uses, which tie the guest to its host."""

from xml.etree.ElementTree import Element

_QEMU = "{http://libvirt.org/schemas/domain/qemu/1.0}"
_PCI_DEVICES = (
    "devices/hostdev[@type='pci']",
    "devices/interface[@type='hostdev']",
    "devices/disk[@type='nvme']",
)
_NETWORK_TIE = "it has a network card of its host"
# This maps each reason why a guest cannot leave its host to the XPaths that reveal it. Reports do
# not say which hosts have such devices, so a plan could only guess where the guest would run. The
# first reason that matches is given.
_TIES = {
    "it has a PCI device of its host": _PCI_DEVICES,
    "it has a mediated device of its host, such as a vGPU": ("devices/hostdev[@type='mdev']",),
    "it has a USB device of its host": ("devices/hostdev[@type='usb']",),
    "it has a SCSI device of its host": (
        "devices/hostdev[@type='scsi']",
        "devices/hostdev[@type='scsi_host']",
    ),
    "it has a vDPA device of its host": (
        "devices/interface[@type='vdpa']",
        "devices/disk[@type='vhostvdpa']",
    ),
    _NETWORK_TIE: (
        "devices/interface[@type='direct']/source[@mode='passthrough']",
        "devices/hostdev[@type='net']",
    ),
    "it has a device of its host": (
        "devices/hostdev",
        "devices/input[@type='passthrough']",
        "devices/input[@type='evdev']",
        "devices/smartcard[@mode='host']",
        # This matches a serial or parallel port, a console or a channel.
        "devices/*[@type='dev']",
    ),
    "it has the TPM of its host": (
        "devices/tpm/backend[@type='passthrough']",
        "devices/tpm/backend[@type='external']",
    ),
    "it draws with the GPU of its host": (
        "devices/graphics[@type='egl-headless']",
        "devices/graphics/gl[@enable='yes']",
    ),
    "it has persistent memory of its host": (
        "devices/memory[@model='nvdimm']",
        "devices/memory[@model='virtio-pmem']",
    ),
    "it has SGX enclave memory of its host": ("devices/memory[@model='sgx-epc']",),
    "it shares memory with its host": ("devices/shmem",),
    "it shares files with its host": (
        "devices/filesystem/source[@dir]",
        "devices/filesystem/source[@socket]",
        "devices/disk[@type='dir']",
    ),
    "its memory is protected by the CPU of its host": ("launchSecurity",),
    "it has a share of the CPU cache or memory bandwidth of its host": (
        "cputune/cachetune/cache",
        "cputune/memorytune/node",
    ),
    "it has QEMU arguments of its own, which may give it anything of its host": (
        f"{_QEMU}commandline/{_QEMU}arg",
    ),
}


def tie_to_host(xml: Element) -> str:
    """Returns why the guest cannot be placed on another host, or "" if it can."""
    for reason, paths in _TIES.items():
        if any(xml.find(path) is not None for path in paths):
            return reason
    return ""


def tie_through_network(network: Element) -> str:
    """Returns a reason like `tie_to_host` if a libvirt network hands out the host's own NICs."""
    modes = {forward.get("mode") for forward in network.iterfind("forward")}
    return _NETWORK_TIE if modes & {"hostdev", "passthrough"} else ""


def pci_addresses(xml: Element) -> frozenset[str]:
    """Returns the addresses of the host's PCI devices that are passed through to the guest."""
    return frozenset(
        _pci_address(address)
        for path in _PCI_DEVICES
        for address in xml.iterfind(f"{path}/source/address[@slot]")
    )


def _pci_address(address: Element) -> str:
    parts = (int(address.get(part, "0"), 0) for part in ("domain", "bus", "slot", "function"))
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*parts)
