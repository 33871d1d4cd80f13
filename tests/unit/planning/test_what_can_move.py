"""Plans and `survive` keep to what Nova will do with each server, and to what is safe."""

import json
import re

import pytest

from scheduler_worker.planning.moves import obstacles
from tests.support.builders import instance, report, running
from tests.support.hardware import cell, devices, pool
from tests.support.manage import manage
from tests.support.processes import write_config
from tests.support.project import TOP

GB = 1024
YOGA, ANTELOPE, CARACAL, EPOXY, GAZPACHO, LATEST = 61, 66, 67, 68, 72, 74
STOPPED = {"state": "stopped"}
TPM = {"hw:tpm_version": "2.0"}
TRAITS = [
    *("COMPUTE_SECURITY_TPM_2_0", "COMPUTE_SECURITY_TPM_TIS"),
    *(f"COMPUTE_SECURITY_TPM_SECRET_SECURITY_{each}" for each in ("USER", "HOST", "DEPLOYMENT")),
]
CLASSES = "VGPU", "CUSTOM_VGPU_A100", "CUSTOM_RENDERER", "CUSTOM_PMEM_NAMESPACE_4GB"


def host(name, *instances, version=LATEST, **fields):
    """One that has room for any server of these tests."""
    usual = {
        "nova_service_version": version,
        "hypervisor_type": "QEMU",
        "hypervisor_version": 8_002_000,
        "traits": TRAITS,
        "inventories": {name: {"total": 4} for name in CLASSES},
        "numa_cells": [cell(shared=8)],
        "pci_device_pools": [pool(4, live_migratable="true"), pool(4, physical_network="net")],
    }
    return running(name, *instances, **usual | fields)


@pytest.fixture
def run(tmp_path):
    def run(hosts, *arguments, config=None):
        (tmp_path / "fleet").write_text(json.dumps(hosts))
        conf = write_config(tmp_path / "conf", config or {})
        fleet = "--fleet", tmp_path / "fleet"
        result = manage("--config-file", conf, *arguments, *fleet, "-f", "json")
        return result.status, json.loads(result.out)

    return run


@pytest.fixture
def drain(run):
    """What becomes of the one server on the first host: its kind of move and target, or why not."""

    def drain(*hosts, config=None):
        status, plan = run(hosts, "plan", "drain", hosts[0]["host"], config=config)
        assert status == bool(plan["stuck"])
        (outcome,) = plan["moves"] + plan["stuck"]
        return outcome["reason"] if status else f"{outcome['kind']} to {outcome['to']}"

    return drain


@pytest.fixture
def homeless(run):
    def homeless(*hosts):
        status, rows = run(hosts, "survive")
        assert status == any(row["homeless"] for row in rows)
        return rows[0]["homeless"]

    return homeless


def vm(entry=None, **request):
    return instance("vm", entry=entry, **request)


def with_tpm(security, entry=None):
    return vm(entry, extra_specs=TPM | {"hw:tpm_secret_security": security})


def with_pci(entry=None, **spec):
    return vm(entry, spec={"pci_requests": [devices(**spec)]})


def with_class(name, entry=None):
    return vm(entry, extra_specs={f"resources:{name}": "1"})


PMEM = {"hw:pmem": "4GB"}
OWNER = "only its owner may read"
OUTCOMES = {
    "running": (vm(), YOGA, "live to b"),
    "paused": (vm({"state": "paused"}), YOGA, "live to b"),
    "stopped": (vm(STOPPED), YOGA, "cold to b"),
    "suspended": (vm({"state": "suspended"}), LATEST, "`openstack server resume vm`"),
    "resized": (vm({"state": "resized"}), LATEST, "`openstack server resize confirm vm`"),
    "in an unheard-of state": (vm({"state": "stoped"}), LATEST, "whose state is stoped"),
    "busy": (vm({"task": "image_uploading"}), LATEST, "(image_uploading): wait"),
    "with a misspelt feature": (vm({"features": ["vptm"]}), LATEST, "'vptm', which is not one of"),
    "a vTPM": (vm(extra_specs=TPM), LATEST, "stopping it would not help"),
    "a vTPM, stopped": (vm(STOPPED, extra_specs=TPM), LATEST, OWNER),
    "an image's vTPM": (vm(STOPPED, image_properties={"hw_tpm_version": "2.0"}), LATEST, OWNER),
    "a host vTPM": (with_tpm("host"), GAZPACHO, "live to b"),
    "a host vTPM, too early": (with_tpm("host"), EPOXY, "Nova 2026.1 or later"),
    "a host vTPM, stopped": (with_tpm("host", STOPPED), LATEST, "`openstack server start vm`"),
    "a deployment vTPM": (with_tpm("deployment"), LATEST, "`openstack server stop vm`"),
    "a deployment vTPM, stopped": (with_tpm("deployment", STOPPED), GAZPACHO, "cold to b"),
    "a deployment vTPM, too early": (with_tpm("deployment", STOPPED), EPOXY, "Nova 2026.1"),
    "an encrypted volume": (vm({"features": ["encrypted_volume"]}), LATEST, OWNER),
    "the same, stopped": (vm(STOPPED | {"features": ["encrypted_volume"]}), LATEST, OWNER),
    "persistent memory": (vm(extra_specs=PMEM), YOGA, "live to b"),
    "persistent memory, stopped": (vm(STOPPED, extra_specs=PMEM), LATEST, "loses the data"),
    "a PCI device": (with_pci(), LATEST, "only once it is stopped"),
    "a PCI device, stopped": (with_pci(STOPPED), YOGA, "cold to b"),
    "a migratable PCI device": (with_pci(live_migratable="true"), EPOXY, "live to b"),
    "an SR-IOV port": (with_pci(physical_network="net"), YOGA, "live to b"),
    "a vGPU": (with_class("VGPU"), CARACAL, "live to b"),
    "a vGPU, too early": (with_class("VGPU"), ANTELOPE, "Nova 2024.1 and QEMU 8.1"),
    "a vGPU, on an unknown release": (with_class("VGPU"), None, "must be known to have"),
    "a vGPU, stopped": (with_class("VGPU", STOPPED), YOGA, "cold to b"),
    "a vGPU of a custom class": (with_class("CUSTOM_VGPU_A100"), ANTELOPE, "Nova 2024.1"),
}


@pytest.mark.parametrize(("server", "version", "expected"), OUTCOMES.values(), ids=OUTCOMES)
def test_a_server_moves_as_nova_safely_can_or_says_what_to_do(drain, server, version, expected):
    assert expected in drain(host("a", server, version=version), host("b", version=version))


@pytest.mark.parametrize(
    ("card", "expected"), [({"ancestors": [0]}, "a vGPU or another"), ({}, "live to b")]
)
def test_a_custom_class_is_mediated_if_a_provider_under_the_host_has_it(drain, card, expected):
    providers = [{}, card | {"supplies": [{"resource": "CUSTOM_RENDERER", "free": 3}]}]
    fields = {"version": YOGA, "placement_providers": providers}
    server = with_class("CUSTOM_RENDERER")
    assert expected in drain(host("a", server, **fields), host("b", **fields))


def test_a_vgpu_needs_a_recent_nova_and_qemu_at_both_ends(drain):
    source, old_qemu = host("a", with_class("VGPU")), {"hypervisor_version": 8_000_000}
    assert "a host with Nova 2024.1" in drain(source, host("b", version=ANTELOPE))
    assert drain(source, host("b", version=ANTELOPE), host("c", version=CARACAL)) == "live to c"
    assert "QEMU 8.1" in drain(source | old_qemu, host("b"))


def test_one_old_host_holds_back_a_vtpm_in_its_own_cell_only(drain):
    hosts = host("a", with_tpm("host"), cell_uuid="one"), host("b", cell_uuid="one")
    assert "every host of the cell" in drain(*hosts, host("c", version=EPOXY, cell_uuid="one"))
    assert drain(*hosts, host("c", version=EPOXY, cell_uuid="two")) == "live to b"


def test_the_checks_of_a_live_migration_do_not_bind_other_moves(drain, homeless):
    newer = {"hypervisor_version": 9_000_000, "cpu_info": {"features": ["aes", "avx2"]}}
    older = host("b", cpu_info={"features": ["aes"]})
    assert "to move while it runs" in drain(host("a", vm(), **newer), older)
    assert drain(host("a", vm(STOPPED), **newer), older) == "cold to b"
    assert homeless(host("a", vm(), **newer), older) == 0


def test_no_move_changes_the_architecture(drain, homeless):
    x86, arm = ({"cpu_info": {"arch": arch}} for arch in ("x86_64", "aarch64"))
    assert "architecture" in drain(host("a", vm(STOPPED), **x86), host("b", **arm))
    assert homeless(host("a", vm(), **x86), host("b", **arm)) == 1


def on_large_pages(name, pages, *instances):
    """`pages` has the free and the used GiB by page size."""
    mempages = [{"size_kb": 4, "total": 2**21}] + [
        {"size_kb": size, "total": (free + used) * 2**20 // size, "used": used * 2**20 // size}
        for size, (free, used) in pages.items()
    ]
    return host(name, *instances, numa_cells=[cell(shared=8, memory=32 * GB, mempages=mempages)])


HUGE, GIANT = 2048, 2**20
PAGES = {
    "told by the pages in use": ({}, {GIANT: (3, 1), HUGE: (4, 0)}, "live to giant"),
    "told by the host": ({"page_size_kb": HUGE}, {GIANT: (3, 1), HUGE: (3, 1)}, "live to huge"),
    "not told": ({}, {GIANT: (3, 1), HUGE: (3, 1)}, "report its `page_size_kb`"),
    "of a size that nobody has": ({}, {32768: (3, 1)}, "pages of 32 MiB"),
    "of a stopped server": (STOPPED, {32768: (3, 1)}, "cold to"),
}


@pytest.mark.parametrize(("entry", "pages", "expected"), PAGES.values(), ids=PAGES)
def test_a_running_server_keeps_its_page_size(drain, entry, pages, expected):
    server = vm(entry, extra_specs={"hw:mem_page_size": "large"})
    targets = on_large_pages("giant", {GIANT: (4, 0)}), on_large_pages("huge", {HUGE: (4, 0)})
    config = {"filter_scheduler": {"enabled_filters": "NUMATopologyFilter"}}
    assert expected in drain(on_large_pages("a", pages, server), *targets, config=config)


def test_a_target_is_no_good_where_nova_would_pick_larger_pages(drain):
    source = on_large_pages("a", {HUGE: (3, 1)}, vm(extra_specs={"hw:mem_page_size": "large"}))
    assert "pages of 2 MiB" in drain(source, on_large_pages("b", {HUGE: (4, 0), GIANT: (4, 0)}))
    assert drain(source, on_large_pages("b", {HUGE: (4, 0), GIANT: (0, 4)})) == "live to b"


def intel(model, *flags):
    return {"cpu_info": {"vendor": "Intel", "model": model, "features": ["aes", *flags]}}


OLD = intel("Cascadelake-Server", "avx512f", "mpx", "rtm")
NEW = intel("Icelake-Server-noTSX", "avx512f", "gfni")
AMD = {"cpu_info": {"vendor": "AMD", "model": "EPYC-Rome", "features": ["aes"]}}
BROADWELL = {"cpu_model": "Broadwell-noTSX-IBRS"}
CUSTOM = {"libvirt": {"cpu_mode": "custom", "cpu_models": "Broadwell-noTSX-IBRS"}}
CPUS = {
    "an older model, to a newer host": (BROADWELL, OLD, NEW, {}, True),
    "an older model, to an older host": (BROADWELL, NEW, OLD, {}, True),
    "to a host older than the model": (BROADWELL, NEW, intel("Haswell"), {}, False),
    "to another maker's": (BROADWELL, NEW, AMD, CUSTOM, False),
    "a generic model, to another maker's": ({"cpu_model": "qemu64"}, NEW, AMD, {}, True),
    "a model with TSX, to a host without": ({"cpu_model": "Broadwell"}, OLD, NEW, {}, False),
    "a model with MPX": ({"cpu_model": "Skylake-Server-noTSX-IBRS"}, OLD, NEW, {}, False),
    "an extra flag that is lost": (BROADWELL | {"cpu_flags": ["gfni"]}, NEW, OLD, CUSTOM, False),
    "a host that only the config vouches for": (BROADWELL, NEW, intel("Odd"), CUSTOM, True),
    "the config's model": ({}, OLD, NEW, CUSTOM, True),
    "no known model": ({}, OLD, NEW, {}, False),
    "started before the config was so": ({"cpu_model": "host-model"}, OLD, NEW, CUSTOM, False),
}


@pytest.mark.parametrize(("entry", "source", "target", "config", "moves"), CPUS.values(), ids=CPUS)
def test_a_cpu_is_judged_by_the_guests_own_model(drain, entry, source, target, config, moves):
    outcome = drain(host("a", vm(entry), **source), host("b", **target), config=config)
    assert ("live to b" if moves else "it needs a CPU") in outcome


EVACUATIONS = {
    "a vTPM": (vm(extra_specs=TPM), 1),
    "a deployment vTPM": (with_tpm("deployment", STOPPED), 1),
    "an encrypted volume": (vm({"features": ["encrypted_volume"]}), 1),
    "a share": (vm({"features": ["share"]}), 1),
    "suspended": (vm({"state": "suspended"}), 1),
    "in ERROR": (vm({"state": "error"}), 0),
    "busy": (vm({"task": "image_uploading"}), 0),
    "being built": (vm({"state": "building"}), 0),
    "a PCI device": (with_pci(), 0),
    "kept from migrating": (vm({"movable": False}), 0),
}


@pytest.mark.parametrize(("server", "expected"), EVACUATIONS.values(), ids=EVACUATIONS)
def test_a_server_that_nova_will_not_evacuate_is_homeless(homeless, server, expected):
    assert homeless(host("a", server), *(host(name) for name in "bcde")) == expected


def test_survive_says_why_each_server_would_be_homeless(run):
    servers = vm(extra_specs=TPM), instance("large", 12 * GB)
    rows = run([host("a", *servers), host("b", instance("other", 8 * GB))], "survive")[1]
    assert rows[0]["reasons"]["vm"] == "Nova does not evacuate a server with a vTPM"
    assert "needs 12 GiB of RAM" in rows[0]["reasons"]["large"]


def test_an_operator_who_may_read_every_key_can_move_what_needs_one(drain):
    config = {"moves": {"may_read_tenant_keys": True}}
    server = vm(STOPPED | {"features": ["encrypted_volume"]}, extra_specs=TPM)
    assert drain(host("a", server), host("b"), config=config) == "cold to b"
    running_one = host("a", vm(extra_specs=TPM))
    assert "`openstack server stop vm`" in drain(running_one, host("b"), config=config)


def test_an_evacuation_stays_in_its_cell(homeless):
    assert homeless(host("a", vm(), cell_uuid="one"), host("b", cell_uuid="two")) == 1


def test_an_export_that_has_only_the_text_of_movable_stays_safe(drain, homeless):
    def exported(server):
        return host("a", server, version=None), host("b", version=None)

    # Such an export called a stopped server movable, whatever it had, and did not give its state.
    assert "a vTPM" in drain(*exported(vm({"movable": True}, extra_specs=TPM)))
    stop_it = {"movable": "Nova moves a server with a vTPM only once it is stopped"}
    assert "would not help" in drain(*exported(vm(stop_it, extra_specs=TPM)))
    suspended = vm({"movable": "Nova does not move a server whose state is suspended"})
    assert "resume" in drain(*exported(suspended))
    assert homeless(*exported(suspended)) == 1


SIZE = {"vcpus": 64, "memory_mb": 256 * GB, "local_gb": 2000}
ONE = [instance("vm", 8 * GB, 4, root_gb=40)]
USES = {
    "no list": ({"instances": None}, True),
    "an empty list, and RAM in use": ({"memory_mb_used": 240 * GB}, True),
    "an empty list, and disk in use": ({"local_gb_used": 1500}, True),
    "an empty list, and CPUs in use": ({"instances": [], "vcpus_used": 60}, True),
    "a list that is far too short": ({"instances": ONE, "memory_mb_used": 200 * GB}, True),
    "an inventory in use": ({"inventories": {"VCPU": {"total": 64, "used": 30}}}, True),
    "an empty list, and only a reserve": ({"memory_mb_used": 4 * GB}, False),
    "a list, and a reserve": (
        {"instances": ONE, "memory_mb_used": 24 * GB, "vcpus_used": 8},
        False,
    ),
    "a list that gives no disks": ({"instances": [instance("vm")], "local_gb_used": 1500}, True),
    "a large reserve that is stated": (
        {
            "instances": [],
            "memory_mb_used": 128 * GB,
            "inventories": {"MEMORY_MB": {"total": 256 * GB, "reserved": 128 * GB}},
        },
        False,
    ),
    "allocations that Nova has leaked": (
        {"instances": [], "nova_service_version": LATEST, "memory_mb_used": 200 * GB},
        False,
    ),
}


@pytest.mark.parametrize(("fields", "hides"), USES.values(), ids=USES)
def test_use_that_no_listed_instance_explains_is_not_called_safe(run, fields, hides):
    hosts = [report("a", **SIZE | fields), report("b", **SIZE)]
    assert run(hosts, "survive")[0] == hides
    assert run(hosts, "plan", "drain", "a")[0] == hides


def test_the_manual_has_the_same_table():
    page = (TOP / "docs/reference/what-can-move.rst").read_text()
    rows = [re.split(r"  +", line) for line in page.splitlines() if line.startswith("``")]
    printed = {row[0].strip("`"): row[2:] for row in rows if len(row) == 5}
    assert printed == {
        name: [getattr(each, "release", each) for each in (row.live, row.cold, row.evacuate)]
        for name, row in obstacles.TABLE.items()
    }
