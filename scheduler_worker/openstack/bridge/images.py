"""Converts the image properties that Nova stores with an instance to the form in a request."""

from collections.abc import Mapping
from typing import Any

from oslo_utils.strutils import bool_from_string

from scheduler_worker.bus.wire.request import image_properties
from scheduler_worker.engine.filters.guest_kind import GuestKind

# Nova ignores properties with any other prefix, so no request has them.
_PREFIXES = ("hw_", "img_", "os_", "traits_required")
# Nova replaces these legacy names before a request reaches the scheduler.
_RENAMED = {
    **{name: f"hw_{name}" for name in ("auto_disk_config", "ipxe_boot")},
    **{name: f"img_{name}" for name in ("bdm_v2", "cache_in_nova", "owner_id", "root_device_name")},
    "vmware_disktype": "hw_disk_type",
    "vmware_image_version": "img_version",
    "vmware_linked_clone": "img_linked_clone",
    "vmware_ostype": "os_distro",
}
_GUEST_KIND = ("hw_architecture", "img_hv_type", "hw_vm_mode")
_FLAGS = (
    *("hw_boot_menu", "hw_ephemeral_encryption", "hw_firmware_stateless", "hw_ipxe_boot"),
    *("hw_locked_memory", "hw_mem_encryption", "hw_pmu", "hw_qemu_guest_agent", "hw_time_hpet"),
    *("hw_vif_multiqueue_enabled", "hw_virtio_packed_ring", "img_bdm_v2", "img_bittorrent"),
    *("img_cache_in_nova", "img_hide_hypervisor_id", "img_linked_clone", "img_use_agent"),
    *("os_require_quiesce", "os_skip_agent_inject_files_at_boot", "os_skip_agent_inject_ssh"),
)


def as_requested(stored: Mapping[str, str]) -> dict[str, Any]:
    """Returns the properties with the names and value types that a request would give them."""
    renamed = {new: stored[old] for old, new in _RENAMED.items() if old in stored}
    # In a request, `traits_required` lists the `trait:` properties. An image property of that name
    # is ignored.
    found = image_properties({**renamed, **stored, "traits_required": []})
    properties = {
        name: value for name, value in found.items() if name.startswith(_PREFIXES) and value != []
    }
    kind = GuestKind.named(*map(properties.get, _GUEST_KIND))
    properties |= {name: value for name, value in zip(_GUEST_KIND, kind, strict=True) if value}
    return properties | {name: bool_from_string(found[name]) for name in _FLAGS if name in found}
