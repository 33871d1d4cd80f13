"""Prints what a release's own scheduler code asks of Placement, for many flavors and images.

It runs in that release's environment, where nothing of ours is installed.
"""

import json
import sys
from unittest import mock

from oslo_utils import netutils

from tests.support.servers import LOOPBACK

netutils.get_my_ipv4 = netutils.get_my_ipv6 = lambda: LOOPBACK

import nova.conf  # noqa: E402
from nova import exception, objects  # noqa: E402

objects.register_all()

from nova.objects import service  # noqa: E402
from nova.scheduler import request_filter, utils  # noqa: E402
from nova.virt import hardware  # noqa: E402

from tests.nova.cloud.libvirt_traits import vtpm_traits  # noqa: E402

CONFIDENTIAL = {"hw_firmware_type": "uefi", "hw_machine_type": "q35"}
STATELESS = CONFIDENTIAL | {"hw_firmware_stateless": "true", "hw_video_model": "none"}
# Each value is tried in a flavor and in an image. A release may know neither.
SETTINGS = {
    "hw:ephemeral_encryption": "true false",
    "hw:maxphysaddr_mode": "passthrough emulate",
    "hw:pci_numa_affinity_policy": "socket required",
    "hw:sound_model": "virtio ich9",
    "hw:tpm_version": "1.2 2.0",
    "hw:virtio_packed_ring": "true false",
    "os:secure_boot": "required optional",
}
# The settings that count only beside others, as extra specs and image properties.
COMPANIONS = {
    "hw:cpu_thread_policy": ("prefer isolate require", {"hw:cpu_policy": "dedicated"}, {}),
    "hw:ephemeral_encryption_format": ("plain luks luksv2", {"hw:ephemeral_encryption": "1"}, {}),
    "hw:mem_encryption": ("true false", {}, CONFIDENTIAL),
    "hw:mem_encryption_model": (
        "amd-sev amd-sev-es amd-sev-snp intel-tdx",
        {"hw:mem_encryption": "true"},
        STATELESS,
    ),
    "hw:tpm_model": ("tpm-tis tpm-crb", {"hw:tpm_version": "2.0"}, {}),
    "hw:tpm_secret_security": ("user host deployment", {"hw:tpm_version": "2.0"}, {}),
}
FLAVORS = [
    {"accel:device_profile": "fpga"},
    {"hw:cpu_policy": "dedicated", "hw:emulator_threads_policy": "isolate"},
    {"hw:pmem": "4GB, 4GB,large"},
    {"hw:tpm_version": "2.0", "trait:COMPUTE_SECURITY_TPM_TIS": "required"},
    {"trait:CUSTOM_A": "forbidden", "resources1:VGPU": "1", "trait1:CUSTOM_B": "required"},
]
DISK_FORMATS = "aki ami ari iso ploop qcow2 raw vdi vhd vhdx vmdk gpt"


def cases():
    """Extra specs, image properties and a disk format."""
    settings = {name: (values, {}, {}) for name, values in SETTINGS.items()} | COMPANIONS
    for name, (values, specs, properties) in settings.items():
        for value in values.split():
            yield specs | {name: value}, properties, "raw"
            yield specs, properties | {name.replace(":", "_"): value}, "raw"
    yield from ((specs, {}, "raw") for specs in FLAVORS)
    yield from (({}, {}, disk_format) for disk_format in DISK_FORMATS.split())
    yield {}, STATELESS, "raw"
    yield {}, {"hw_tpm_version": "2.0", "trait:COMPUTE_SECURITY_TPM_TIS": "required"}, "raw"
    # Every value of every property that has a fixed set of them, so that none is overlooked.
    for name, field in objects.ImageMetaProps.fields.items():
        for value in getattr(field, "valid_values", ()):
            yield {}, {"hw_cdrom_bus": "ide", name: value}, "raw"


def asked_for(extra_specs, properties, disk_format):
    sizes = {"vcpus": 2, "memory_mb": 1024, "root_gb": 10, "ephemeral_gb": 0, "swap": 0}
    image = {"id": 32 * "1", "name": "x", "disk_format": disk_format, "properties": properties}
    spec = objects.RequestSpec(
        flavor=objects.Flavor(name="x", extra_specs=extra_specs, **sizes),
        image=objects.ImageMeta.from_dict(image),
        availability_zone=None,
        is_bfv=False,
        pci_requests=None,
        requested_networks=objects.NetworkRequestList(objects=[]),
        requested_resources=[],
    )
    spec.numa_topology = hardware.numa_get_constraints(spec.flavor, spec.image)
    sent = json.loads(json.dumps(spec.obj_to_primitive()))
    request_filter.process_reqspec(None, spec)
    request = utils.resources_from_request_spec(None, spec, None)
    return {"spec": sent, "query": request.to_querystring()}


def main():
    conf = nova.conf.CONF
    conf([], default_config_files=[], default_config_dirs=[])
    conf.set_override("image_metadata_prefilter", True, "scheduler")
    conf.set_override("query_placement_for_image_type_support", True, "scheduler")
    answers, version = [], service.SERVICE_VERSION
    with mock.patch.object(service, "get_minimum_version_all_cells", return_value=version):
        for case in cases():
            try:
                answers.append(asked_for(*case))
            except (exception.Invalid, ValueError):
                continue  # this release's API refuses such a server before any scheduling
    json.dump({"version": version, "answers": answers, "vtpm_traits": vtpm_traits()}, sys.stdout)


if __name__ == "__main__":
    main()
