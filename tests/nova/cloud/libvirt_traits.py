"""What the installed release's own libvirt driver reports, without a libvirt to ask."""

from types import SimpleNamespace

import nova.conf
from nova.virt.libvirt.driver import LibvirtDriver


def vtpm_traits():
    """The traits of a host with `swtpm_enabled`, whose QEMU has every version and model."""
    nova.conf.CONF.set_override("swtpm_enabled", True, "libvirt")
    host = SimpleNamespace(tpm_models=["tpm-tis", "tpm-crb"], tpm_versions=["1.2", "2.0"])
    traits = LibvirtDriver._get_tpm_traits(SimpleNamespace(_host=host))
    return sorted(trait for trait, is_supported in traits.items() if is_supported)
