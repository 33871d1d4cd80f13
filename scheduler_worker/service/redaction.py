"""What may be stored of a request: the parts that scheduling reads, and nothing else.

Users put passwords and tokens in hints, metadata and image properties, under names that nobody can
foresee. So a value is kept only if Nova, a plug-in, an aggregate or the operator names its key.
Whatever writes a request down, be it to the history, the ledger or an export, goes through here.

Two things are kept whole, as filters may match any key of them and only operators write them: a
flavor's extra specs, and what a host reports about itself.
"""

import functools
import re
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from scheduler_worker.bus.wire.instances import InstanceWriter
from scheduler_worker.bus.wire.listing import write_report
from scheduler_worker.bus.wire.objects import fields
from scheduler_worker.engine.engine import Engine
from scheduler_worker.model.holds import Hold
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.spec import Spec
from scheduler_worker.state.cache import HostCache

T = TypeVar("T")
Json = dict[str, Any]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These are kept even if the built-in plug-in that reads them is off, since a replay may turn it on.
_RULE_KEYS = _names("valet_groups service_instance_id vnf_instance_id")
_HINTS = _RULE_KEYS | _names(
    """group group_scope same_host different_host query build_near_host_ip cidr target_cell
    different_cell _nova_check_type hold member soft_same_host soft_different_host same_rack
    different_rack"""
)
_METADATA = _RULE_KEYS | _names("image_architecture image_hypervisor_type image_vm_mode")
# The image properties that Nova defines, and the old names of four. Any that hold free text or lead
# to a secret are left out: the kernel's command line, block device mappings, signatures, key ids.
_IMAGE_PROPERTIES = _names(
    """architecture hypervisor_type hypervisor_version_requires vm_mode traits_required
    hw_architecture hw_auto_disk_config hw_boot_menu hw_cdrom_bus hw_cpu_cores hw_cpu_max_cores
    hw_cpu_max_sockets hw_cpu_max_threads hw_cpu_policy hw_cpu_realtime_mask hw_cpu_sockets
    hw_cpu_thread_policy hw_cpu_threads hw_device_id hw_disk_bus hw_disk_type
    hw_emulation_architecture hw_ephemeral_encryption hw_ephemeral_encryption_format
    hw_firmware_stateless hw_firmware_type hw_floppy_bus hw_input_bus hw_ipxe_boot
    hw_locked_memory hw_machine_type hw_maxphysaddr_bits hw_maxphysaddr_mode hw_mem_encryption
    hw_mem_encryption_model hw_mem_page_size hw_numa_cpus hw_numa_mem hw_numa_nodes
    hw_pci_numa_affinity_policy hw_pmu hw_pointer_model hw_qemu_guest_agent
    hw_redirected_usb_ports hw_rescue_bus hw_rescue_device hw_rng_model hw_scsi_model
    hw_serial_port_count hw_sound_model hw_time_hpet hw_tpm_model hw_tpm_version hw_usb_model
    hw_video_model hw_video_ram hw_vif_model hw_vif_multiqueue_enabled hw_viommu_model
    hw_virtio_packed_ring hw_vm_mode hw_watchdog_action img_bdm_v2 img_bittorrent
    img_cache_in_nova img_compression_level img_config_drive img_hide_hypervisor_id
    img_hv_requested_version img_hv_type img_linked_clone img_owner_id img_root_device_name
    img_use_agent img_version os_admin_user os_distro os_require_quiesce os_secure_boot
    os_skip_agent_inject_files_at_boot os_skip_agent_inject_ssh os_type"""
)
_IMAGE_PROPERTY_FAMILIES = re.compile(r"trait:[A-Z0-9_]+|hw_numa_(cpus|mem)\.\d+")

# An outline says what to keep of an object. For each field that is kept, it has None to keep all of
# it, an outline of the objects in it, or a function that picks among keys that users choose.
_Outline = Mapping[str, "_Outline | Callable[[Json], Json] | None"]


def _outline(whole: str, **parts: _Outline | Callable[[Json], Json]) -> _Outline:
    return {**dict.fromkeys(whole.split()), **parts}


_PCI_REQUEST = _outline("count spec numa_policy alias_name request_id")
_FIXED_PARTS = _outline(
    """project_id user_id availability_zone is_bfv num_instances instance_uuid ignore_hosts
    force_hosts force_nodes""",
    flavor=_outline("id name vcpus memory_mb root_gb ephemeral_gb swap extra_specs"),
    instance_group=_outline(
        "uuid name policy policies members hosts nodes",
        rules=_outline("max_server_per_host"),
        _rules=_outline("max_server_per_host"),
    ),
    requested_destination=_outline(
        "host node allow_cross_cell_move aggregates forbidden_aggregates", cell=_outline("uuid")
    ),
    requested_resources=_outline(
        """requester_id resources required_traits forbidden_traits aggregates
        forbidden_aggregates in_tree"""
    ),
    request_level_params=_outline("root_required root_forbidden same_subtree"),
    requested_networks=_outline("network_id port_id"),
    network_metadata=_outline("physnets tunneled"),
    retry=_outline("num_attempts", hosts=_outline("host hypervisor_hostname")),
    numa_topology=_outline(
        "emulator_threads_policy",
        cells=_outline("memory cpuset pcpuset pagesize cpu_policy cpu_thread_policy"),
    ),
    # Nova wraps the list in an object, and other callers do not.
    pci_requests={**_PCI_REQUEST, "requests": _PCI_REQUEST},
)
_FIXED_KEYWORDS = _outline(
    """vcpus memory_mb root_gb ephemeral_gb swap extra_specs flavor_id flavor_name image_id is_bfv
    availability_zone group project_id user_id force_hosts force_nodes ignore_hosts"""
)


def host_keys(cache: HostCache, now: float) -> set[str]:
    """The keys of the aggregates' metadata and of the hosts' labels."""
    return cache.fleet.metadata_keys().union(*(each.metadata for each in cache.aggregates))


class Redactor:
    """Get a new one from `Scheduler.redactor` for each task, as it remembers the hosts' keys.

    It asks for those keys only when it meets a key that Nova does not define, which is rare.
    """

    def __init__(self, engine: Engine, host_keys: Callable[[], Container[str]]) -> None:
        self._engine = engine
        self._ask_for_host_keys = host_keys

    def spec(self, spec: Json) -> Json:
        """What may be stored of a RequestSpec, in plain dicts."""
        return _kept(fields(spec), self._spec_outline)

    def stored_spec(self, spec: Spec) -> Spec:
        return replace(
            spec,
            hints=self._hints(spec.hints),
            metadata=self._metadata(spec.metadata),
            system_metadata=self._metadata(spec.system_metadata),
            image=replace(spec.image, properties=self._properties(spec.image.properties)),
            nova_spec=spec.nova_spec and self.spec(spec.nova_spec),
        )

    def hold(self, hold: Hold) -> Hold:
        members = (replace(each, spec=self.stored_spec(each.spec)) for each in hold.members)
        return replace(hold, members=tuple(members))

    def report(self, report: HostReport) -> Json:
        """A host's report as `write_report` gives it, whose instances may have their requests."""
        return write_report(report, self._instances)

    @functools.cached_property
    def _instances(self) -> InstanceWriter:
        return InstanceWriter(self._instance)

    def _instance(self, entry: Json) -> Json:
        entry = dict(entry)
        if "image_properties" in entry:
            entry["image_properties"] = self._properties(entry["image_properties"])
        if "request" in entry:
            entry["request"] = _pruned(entry["request"], self._keywords_outline)
        return entry

    @functools.cached_property
    def _spec_outline(self) -> _Outline:
        return {
            **_FIXED_PARTS,
            "image": _outline("id disk_format", properties=self._properties),
            "scheduler_hints": self._hints,
            "metadata": self._metadata,
            "system_metadata": self._metadata,
        }

    @functools.cached_property
    def _keywords_outline(self) -> _Outline:
        return {
            **_FIXED_KEYWORDS,
            "image_properties": self._properties,
            "hints": self._hints,
            "spec": self.spec,
        }

    def _hints(self, hints: dict[str, T]) -> dict[str, T]:
        return self._named(hints, _HINTS, "hints")

    def _metadata(self, metadata: dict[str, T]) -> dict[str, T]:
        return self._named(metadata, _METADATA)

    def _properties(self, properties: dict[str, T]) -> dict[str, T]:
        in_families = filter(_IMAGE_PROPERTY_FAMILIES.fullmatch, properties)
        return self._named(properties, _IMAGE_PROPERTIES.union(in_families), "image_properties")

    def _named(
        self, pairs: dict[str, T], built_in: frozenset[str], declared_in: str = ""
    ) -> dict[str, T]:
        """`declared_in` is the attribute in which a plug-in names the keys that it reads."""
        if built_in.issuperset(pairs):
            return pairs
        declared = (getattr(plugin, declared_in, ()) for plugin in self._engine.plugins)
        named = [built_in, self._engine.stored_keys, self._host_keys, *filter(None, declared)]
        return {key: pairs[key] for names in named for key in pairs if key in names}

    @functools.cached_property
    def _host_keys(self) -> Container[str]:
        return self._ask_for_host_keys()


def _pruned(value: Any, outline: _Outline | Callable[[Json], Json] | None) -> Any:
    if outline is None:
        return value
    value = fields(value)
    if isinstance(value, list):
        return [_pruned(item, outline) for item in value]
    if not isinstance(value, dict):
        return value
    if callable(outline):
        return outline(value)
    if value.keys() == {"objects"}:  # This is how Nova sends a list.
        return _pruned(value["objects"], outline)
    return _kept(value, outline)


def _kept(given: Json, outline: _Outline) -> Json:
    return {key: _pruned(value, outline[key]) for key, value in given.items() if key in outline}
