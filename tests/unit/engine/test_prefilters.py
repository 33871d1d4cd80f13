"""Nova's request filters, with no Placement."""

import subprocess
import sys

import pytest
from msgspec.structs import replace

from scheduler_worker.conf.openstack import claims_in_placement
from scheduler_worker.engine.prefilters import marks
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.service.nova.setup import check_config, placement_claims
from tests.support import builders
from tests.support.builders import load_conf, report
from tests.support.project import TOP


class Cloud(builders.Cloud):
    def __init__(self, *reports, **scheduler_options):
        super().__init__(*reports, config={"scheduler": scheduler_options})

    def request(self, *args, disk_format=None, **fields):
        request = super().request(*args, **fields)
        if disk_format:
            request = replace(request, image=replace(request.image, disk_format=disk_format))
        return self.scheduler.engine.prefilter(request, self.cache)


BY_TYPE = {"query_placement_for_image_type_support": True}
BY_METADATA = {"image_metadata_prefilter": True}
TPM = "COMPUTE_SECURITY_TPM_SECRET_SECURITY_"

# Options, the request, and the traits that the pre-filters add.
TRAITS = {
    "plain": ({}, {"disk_format": "raw", "image": {"hw_disk_bus": "scsi"}}, set()),
    "accelerator": ({}, {"extra_specs": {"accel:device_profile": "x"}}, {"COMPUTE_ACCELERATORS"}),
    "packed ring": ({}, {"image": {"hw_virtio_packed_ring": True}}, {"COMPUTE_NET_VIRTIO_PACKED"}),
    "packed ring off": ({}, {"extra_specs": {"hw:virtio_packed_ring": "false"}}, set()),
    "virtio sound": ({}, {"image": {"hw_sound_model": "virtio"}}, {"COMPUTE_SOUND_MODEL_VIRTIO"}),
    "other sound": ({}, {"extra_specs": {"hw:sound_model": "ich9"}}, set()),
    "encryption": (
        {},
        {
            "extra_specs": {"hw:ephemeral_encryption": "True"},
            "image": {"hw_ephemeral_encryption_format": "luks"},
        },
        {"COMPUTE_EPHEMERAL_ENCRYPTION", "COMPUTE_EPHEMERAL_ENCRYPTION_LUKS"},
    ),
    "vTPM": ({}, {"image": {"hw_tpm_version": "2.0"}}, {TPM + "USER"}),
    "vTPM kept by the host": (
        {},
        {"extra_specs": {"hw:tpm_version": "2.0", "hw:tpm_secret_security": "host"}},
        {TPM + "HOST"},
    ),
    "image type": (BY_TYPE, {"disk_format": "qcow2"}, {"COMPUTE_IMAGE_TYPE_QCOW2"}),
    "image type of a volume": (BY_TYPE, {"disk_format": "qcow2", "is_bfv": True}, set()),
    "unknown image type": (BY_TYPE, {"disk_format": "floppy"}, set()),
    "no image type": (BY_TYPE, {}, set()),
    "devices": (
        BY_METADATA,
        {
            "image": {
                "hw_disk_bus": "scsi",
                "hw_vif_model": "spapr-vlan",
                "hw_architecture": "x86_64",
            }
        },
        {"COMPUTE_STORAGE_BUS_SCSI", "COMPUTE_NET_VIF_MODEL_SPAPR_VLAN", "HW_ARCH_X86_64"},
    ),
    "the other devices": (
        BY_METADATA,
        {
            "image": {
                "hw_cdrom_bus": "ide",
                "hw_emulation_architecture": "aarch64",
                "hw_video_model": "qxl",
            }
        },
        {"COMPUTE_STORAGE_BUS_IDE", "COMPUTE_ARCH_AARCH64", "COMPUTE_GRAPHICS_MODEL_QXL"},
    ),
    # Nova leaves MODEL out of the trait's name, and a drop-in must not refuse what Nova places.
    "a vIOMMU cancels all": (
        BY_METADATA,
        {"image": {"hw_disk_bus": "scsi", "hw_viommu_model": "intel"}},
        set(),
    ),
    "one unknown device cancels all": (
        BY_METADATA,
        {"image": {"hw_disk_bus": "scsi", "hw_video_model": "crayon"}},
        set(),
    ),
    "rebuild": (
        BY_TYPE,
        {
            "disk_format": "raw",
            "force_hosts": ["a"],
            "scheduler_hints": {"_nova_check_type": ["rebuild"]},
        },
        set(),
    ),
}


@pytest.mark.parametrize(("options", "fields", "added"), TRAITS.values(), ids=TRAITS)
def test_implied_traits(options, fields, added):
    request = Cloud(**options).request(**fields)
    assert request.granular.root_required == added
    assert request.demand.required_traits >= added


def test_an_unknown_tpm_security_is_named():
    specs = {"hw:tpm_version": "2.0", "hw:tpm_secret_security": "vault"}
    assert "'vault'" in Cloud(report("a")).refusal(extra_specs=specs)


def test_the_owner_trait_is_required_once_every_host_should_have_it():
    owned = report("owned", traits=[marks.DECLARES_OWNER, "OWNER_NOVA"])
    cloud = Cloud(owned, report("other"))
    assert cloud.passing() == ["other", "owned"]

    cloud.report(report("other", traits=[marks.DECLARES_OWNER]))
    assert cloud.passing() == ["owned"]


def test_a_disabled_cell_takes_only_moves_within_itself():
    cloud = Cloud(report("a", cell_uuid="one"), report("b", cell_uuid="two", cell_disabled=True))
    within = {"cell": {"uuid": "two"}}
    assert cloud.passing() == ["a"]
    assert cloud.passing(requested_destination=within) == ["b"]
    assert cloud.passing(requested_destination=within | {"allow_cross_cell_move": True}) == ["a"]


def tenant_cloud(**options):
    hosts = [report("a"), report("b"), report("c", labels={"filter_tenant_id": "red"}), report("d")]
    cloud = Cloud(*hosts, limit_tenants_to_placement_aggregate=True, **options)
    cloud.aggregate("one", ["a"], filter_tenant_id="blue", filter_tenant_id2="red")
    cloud.aggregate("two", ["b"], filter_tenant_id="blue", owner="red")
    return cloud


@pytest.mark.parametrize(("project", "hosts"), [("red", "ac"), ("blue", "ab"), ("green", "abcd")])
def test_a_tenant_stays_on_its_aggregates(project, hosts):
    assert tenant_cloud().passing(project_id=project) == list(hosts)


def test_a_tenant_may_be_required_to_have_an_aggregate():
    cloud = tenant_cloud(placement_aggregate_required_for_tenants=True)
    assert cloud.refusal(project_id="green") == "Scheduling failed: No hosts available for tenant"


@pytest.mark.parametrize(
    ("asked", "hosts"),
    [
        ([], ["open"]),
        (["A"], ["labelled", "one", "open"]),
        (["A", "B"], ["both", "labelled", "one", "open"]),
    ],
)
def test_an_isolated_aggregate_takes_only_requests_with_all_its_traits(asked, hosts):
    traits = {"traits": ["CUSTOM_A", "CUSTOM_B"]}
    reports = [report(name, **traits) for name in ("both", "one", "open")]
    labelled = report("labelled", labels={"trait:CUSTOM_A": "required"}, **traits)
    cloud = Cloud(*reports, labelled, enable_isolated_aggregate_filtering=True)
    cloud.aggregate("one", ["one"], **{"trait:CUSTOM_A": "required"})
    cloud.aggregate(
        "both", ["both"], **{"trait:CUSTOM_A": "required", "trait:CUSTOM_B": "required"}
    )

    specs = {f"trait:CUSTOM_{name}": "required" for name in asked}
    assert cloud.passing(extra_specs=specs) == hosts


@pytest.mark.parametrize(
    ("sections", "fault"),
    [
        ({"ledger": {"claim_in_placement": True}}, r"\[placement\] auth_type"),
        ({"placement": {"auth_section": "service"}}, r"\[service\] auth_type"),
        ({"placement": {"auth_type": "guess"}}, r"\[placement\].*guess"),
        ({"placement": {"auth_type": "password"}}, r"\[placement\].*auth_url"),
        ({"scheduler": {"query_placement_for_routed_network_aggregates": True}}, r"\[neutron\]"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_start(sections, fault):
    pytest.importorskip("keystoneauth1")
    with pytest.raises(ConfigError, match=fault):
        load_conf(sections, check_config)


def test_credentials_may_be_in_a_section_that_services_share():
    pytest.importorskip("keystoneauth1")
    sections = {
        "scheduler": {"query_placement_for_routed_network_aggregates": True},
        "placement": {"auth_section": "Service"},
        "neutron": {"auth_section": "Service"},
        "Service": {"auth_type": "admin_token", "token": "secret"},
    }
    conf = load_conf(sections, check_config)
    assert claims_in_placement(conf)
    assert placement_claims(conf, Cloud().scheduler)


def test_without_placement_neither_keystoneauth_nor_nova_is_imported():
    program = (
        "import sys; sys.modules.update(keystoneauth1=None, nova=None);"
        "from tests.support.builders import *;"
        "cloud = Cloud(report('a'));"
        "print(cloud.selector.select(cloud.request()).selections[0][0].host)"
    )
    root = TOP
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True) == "a\n"
