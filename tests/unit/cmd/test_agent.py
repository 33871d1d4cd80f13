"""What the agent reports of a machine, and when."""

import os
import uuid
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace
from oslo_utils.units import Gi, Mi

from scheduler_worker import conf
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.client import ConfigError, SchedulerUnavailable
from scheduler_worker.cmd.agent.hypervisor import (
    Guest,
    Hypervisor,
    HypervisorUnreachable,
    read_hypervisor,
)
from scheduler_worker.cmd.agent.machine import SMALL_PAGE_KB, Capacity, Processor, read_machine
from scheduler_worker.cmd.agent.report import build_report
from scheduler_worker.cmd.agent.reporter import Reporter, measure
from scheduler_worker.cmd.agent.settings import AgentSettings, read_settings
from tests.support.machines import domain, libvirt_node, needs_libvirt, pool, two_socket_tree
from tests.support.processes import write_config

FIRST, SECOND = (str(uuid.UUID(int=number)) for number in (1, 2))
SPLIT_CPUS = {"compute": {"cpu_shared_set": "0-5,^2,^3", "cpu_dedicated_set": "2-3,6"}}
PINNED_GUEST = """
    <cputune>
      <vcpupin vcpu="0" cpuset="2"/> <vcpupin vcpu="1" cpuset="6"/> <emulatorpin cpuset="3"/>
    </cputune>
    <cpu><numa><cell id="0" cpus="0-1" memory="1" unit="GiB"/></numa></cpu>
    <numatune><memnode cellid="0" mode="strict" nodeset="1"/></numatune>
    <memoryBacking><hugepages><page size="2" unit="MiB" nodeset="0"/></hugepages></memoryBacking>
    <devices><hostdev mode="subsystem" type="pci"><source>
      <address domain="0" bus="0x81" slot="0x10" function="1"/>
    </source></hostdev></devices>"""
CELL_BOUND_GUEST = """
    <cputune><vcpupin vcpu="0" cpuset="0-1,4-5"/></cputune>
    <numatune><memory mode="strict" nodeset="0"/></numatune>"""
DISKS = """
    <devices>
      <disk type="file" device="disk"><source file="/a.img"/><target dev="vda"/></disk>
      <disk type="file" device="cdrom"><source file="/b.iso"/><target dev="hdc"/></disk>
      <disk type="block" device="disk"><source dev="/dev/volume"/><target dev="vdb"/></disk>
    </devices>"""
VOLUME = """
    <devices><disk type="volume" device="disk">
      <source pool="{}" volume="a.img"/><target dev="vda"/>
    </disk></devices>"""


def listed(report):
    return [entry["uuid"] for entry in report["instances"]]


@pytest.fixture
def machine(tmp_path):
    read = read_machine(tmp_path, two_socket_tree(tmp_path))
    return replace(read, memory=Capacity(32 * Gi, 29 * Gi), disk=Capacity(500 * Gi, 400 * Gi))


@pytest.fixture
def settings(tmp_path, machine):
    def load(*layers):
        path = write_config(tmp_path / "agent.conf", {"DEFAULT": {"host": "cn-1"}}, *layers)
        return read_settings(conf.load(["--config-file", str(path)]), machine)

    return load


def test_cells_follow_sysfs_and_the_cpu_sets(machine, settings):
    first, second = build_report(settings(SPLIT_CPUS), machine, None)["numa_cells"]

    assert first == {
        "id": 0,
        "socket": 0,
        "memory": 16384,
        "memory_usage": 0,
        "cpuset": [0, 1, 4, 5],
        "cpu_usage": 0,
        "pcpuset": [],
        "pinned_cpus": [],
        "siblings": [[0, 4], [1, 5]],
        "mempages": [
            {"size_kb": SMALL_PAGE_KB, "total": 12 * Mi // SMALL_PAGE_KB, "used": 0, "reserved": 0},
            {"size_kb": 2048, "total": 2048, "used": 100, "reserved": 0},
        ],
    }
    assert (second["socket"], second["cpuset"], second["pcpuset"]) == (1, [], [2, 3, 6])
    assert second["siblings"] == [[2, 6], [3]]


@pytest.mark.parametrize(
    ("sets", "shared", "dedicated"),
    [
        ({}, 7, None),
        ({"cpu_shared_set": "0-1"}, 2, None),
        ({"cpu_dedicated_set": "2-3,6"}, 0, 3),
        (SPLIT_CPUS["compute"], 4, 3),
    ],
    ids=["neither", "shared", "dedicated", "both"],
)
def test_cpu_sets_give_the_inventories(machine, settings, sets, shared, dedicated):
    inventories = build_report(settings({"compute": sets}), machine, None)["inventories"]
    assert inventories["VCPU"]["total"] == shared
    assert inventories.get("PCPU", {}).get("total") == dedicated


def test_the_config_reaches_the_worker(machine, settings):
    config = {
        "DEFAULT": {
            "my_ip": "192.0.2.1",
            "reserved_host_cpus": 1,
            "reserved_host_memory_mb": 4096,
            "reserved_host_disk_mb": 1500,
            "reserved_huge_pages": ("node:0,size:2MB,count:64", "Node: 1, Size: 2048, Count: 8"),
            "cpu_allocation_ratio": 2.5,
        },
        "agent": {"traits": "custom_gold,", "labels": "rack:r7", "disabled_reason": "new fans"},
    }
    hypervisor = Hypervisor("QEMU", 9000000, (), ())
    report = read_report(build_report(settings(config), machine, hypervisor), None)

    assert (report.host, report.facts.host_ip) == ("cn-1", "192.0.2.1")
    assert (report.enabled, report.disabled_reason) == (False, "new fans")
    assert report.facts.labels == {"rack": "r7"}
    assert {"CUSTOM_GOLD", "HW_CPU_HYPERTHREADING"} <= report.facts.traits
    assert (report.usage.cpu_allocation_ratio, report.usage.ram_allocation_ratio) == (2.5, None)
    reserved = {name: amounts.reserved for name, amounts in report.inventories.items()}
    assert reserved == {"VCPU": 1, "MEMORY_MB": 4096, "DISK_GB": 2}
    assert (report.usage.memory_mb_used, report.inventories["MEMORY_MB"].used) == (4096, 0)
    huge_pages = [cell.mempages[-1] for cell in report.hardware.cells]
    assert [(pages.reserved, pages.used) for pages in huge_pages] == [(64, 36), (8, 0)]


def test_cpu_features_become_traits(machine, settings):
    x86 = replace(machine, processor=replace(machine.processor, arch="x86_64"))
    assert build_report(settings(), x86, None)["traits"] == [
        "HW_ARCH_X86_64",
        "HW_CPU_HYPERTHREADING",
        "HW_CPU_X86_AESNI",
        "HW_CPU_X86_SSE42",
    ]


@pytest.mark.parametrize(
    ("arch", "vendor", "flags", "traits"),
    [
        (
            "x86_64",
            "Intel",
            "bmi1 sha_ni gfni vaes md_clear pcid ssbd vmx rtm amx_bf16 ibpb",
            "X86_BMI X86_SHA X86_AVX512GFNI X86_AVX512VAES X86_INTEL_MD_CLEAR X86_INTEL_PCID "
            "X86_INTEL_SSBD X86_VMX X86_INTEL_VMX X86_TSX X86_AMXBF16",
        ),
        (
            "x86_64",
            "AMD",
            "svm sev sev_es ssbd virt_ssbd ibpb",
            "X86_SVM X86_AMD_SVM X86_AMD_SEV X86_AMD_SEV_ES X86_AMD_SSBD X86_AMD_VIRT_SSBD "
            "X86_AMD_IBPB",
        ),
        ("aarch64", None, "aes sha2 asimddp", "AARCH64_AES AARCH64_SHA2 AARCH64_ASIMDDP"),
    ],
    ids=["Intel", "AMD", "Arm"],
)
def test_each_flag_gets_the_name_that_os_traits_has(machine, settings, arch, vendor, flags, traits):
    machine = replace(machine, processor=Processor(arch, vendor, None, tuple(flags.split())))
    assert set(build_report(settings(), machine, None)["traits"]) == {
        f"HW_ARCH_{arch.upper()}",
        *(f"HW_CPU_{name}" for name in ("HYPERTHREADING", *traits.split())),
    }


def test_without_a_hypervisor_use_is_measured_and_no_instances_are_listed(machine, settings):
    report = build_report(settings(), machine, None)
    assert (report["memory_mb_used"], report["local_gb_used"]) == (3072, 100)
    assert "instances" not in report

    drifted = replace(machine, memory=Capacity(32 * Gi, 29 * Gi + 10 * Mi))
    assert build_report(settings(), drifted, None) == report


def test_thin_disks_count_in_full(machine, settings):
    guest = Guest(FIRST, 1024, (), disk_bytes=80 * Gi, unwritten_disk_bytes=70 * Gi)
    report = build_report(settings(), machine, Hypervisor("QEMU", 1, (), (guest,)))
    assert (report["local_gb_used"], report["disk_available_least"]) == (80, 330)


@pytest.mark.parametrize(
    ("section", "options", "fault"),
    [
        ("compute", {"cpu_shared_set": "0..3"}, "cpu_shared_set: '0..3' is not a list like"),
        ("compute", {"cpu_shared_set": "^1"}, "leaves no CPU"),
        ("compute", {"cpu_dedicated_set": "6-7"}, "cpu_dedicated_set: CPU 7 is not online"),
        ("compute", {"cpu_shared_set": "0-2", "cpu_dedicated_set": "2"}, "both have [2]"),
        ("DEFAULT", {"reserved_huge_pages": "node:0,count:1"}, "is not like node:0,size"),
        ("DEFAULT", {"reserved_huge_pages": "node:0,size:1GB,count:1"}, "pages of 1048576 KiB"),
        ("agent", {"traits": "GOLD"}, "GOLD: neither a standard trait nor CUSTOM_NAME"),
    ],
)
def test_a_bad_option_is_named(settings, section, options, fault):
    with pytest.raises(ConfigError) as caught:
        settings({section: options})
    assert fault in str(caught.value)


def test_this_machine():
    report = read_report(measure(AgentSettings("here", instances_path=Path("/no/such/dir"))), None)

    assert report.usage.vcpus == os.cpu_count()
    assert report.usage.memory_mb == psutil.virtual_memory().total // Mi
    assert report.usage.local_gb == psutil.disk_usage("/").total // Gi
    if Path("/sys/devices/system/node/node0").exists():
        assert sum(len(cell.cpuset) for cell in report.hardware.cells) == os.cpu_count()


@needs_libvirt
def test_each_listed_guest_is_counted(machine, settings, tmp_path):
    uri = libvirt_node(
        tmp_path / "node.xml",
        domain(FIRST, 2, 1024, PINNED_GUEST),
        domain(SECOND, 3, 2048, CELL_BOUND_GUEST, stopped=True),
    )
    report = build_report(settings(SPLIT_CPUS), machine, read_hypervisor(uri))

    pinned, bound = report["instances"]
    assert pinned == {
        "uuid": FIRST,
        "name": FIRST,
        "movable": "it has a PCI device of its host",
        "tied_to_host": True,
        "numa_cells": [1],
        "pinned_cpus": [2, 3, 6],
        "request": {
            "vcpus": 2,
            "memory_mb": 1024,
            "root_gb": 0,
            "extra_specs": {
                "hw:cpu_policy": "dedicated",
                "hw:emulator_threads_policy": "isolate",
                "hw:numa_nodes": "1",
                "hw:mem_page_size": "2048",
            },
        },
    }
    assert (bound["uuid"], bound["movable"], bound["numa_cells"]) == (SECOND, True, [0])
    assert all(each.shape.spec for each in read_report(report, None).instances.values())
    used = {name: inventory["used"] for name, inventory in report["inventories"].items()}
    assert used == {"VCPU": 3, "PCPU": 3, "MEMORY_MB": 3072, "DISK_GB": 0}
    first, second = report["numa_cells"]
    assert (first["cpu_usage"], first["memory_usage"], first["pinned_cpus"]) == (1, 2048, [])
    assert (second["memory_usage"], second["pinned_cpus"]) == (1024, [2, 3, 6])
    assert [pages["used"] for pages in second["mempages"]] == [0, 512]
    assert report["pci_device_pools"] == [
        {
            "vendor_id": "8086",
            "product_id": "10ed",
            "numa_node": 1,
            "count": 2,
            "tags": {"dev_type": "type-VF"},
        }
    ]
    assert report["hypervisor_type"] == "TEST"
    assert ("i686", "test", "hvm") in report["supported_instances"]


@needs_libvirt
def test_only_disk_files_are_local_disk(tmp_path):
    [guest] = read_hypervisor(libvirt_node(tmp_path / "node.xml", domain(FIRST, xml=DISKS))).guests
    assert guest.disk_bytes == 1099506450432  # the test driver's size for every disk


@needs_libvirt
@pytest.mark.parametrize(("pool_name", "files"), [("local", 1), ("ceph", 0), ("gone", 0)])
def test_a_volume_of_a_directory_pool_counts_as_its_file_does(tmp_path, pool_name, files):
    uri = libvirt_node(
        tmp_path / "node.xml",
        pool("local", "dir"),
        pool("ceph", "rbd", '<name>vms</name><host name="ceph.example.org"/>'),
        domain(FIRST, xml=DISKS),
        domain(SECOND, xml=VOLUME.format(pool_name)),
    )
    by_path, by_volume = sorted(read_hypervisor(uri).guests, key=lambda guest: guest.uuid)
    assert by_volume.disk_bytes == files * by_path.disk_bytes
    assert by_volume.unwritten_disk_bytes == files * by_path.unwritten_disk_bytes


@needs_libvirt
def test_the_pool_is_asked_where_the_domain_cannot_size_its_volume(tmp_path, monkeypatch):
    import libvirt

    def refuse(*arguments):
        raise libvirt.libvirtError("the domain is not running")

    monkeypatch.setattr(libvirt.virDomain, "blockInfo", refuse)
    sizes = "<capacity>5000</capacity><allocation>1000</allocation>"
    local = pool("local", "dir", volumes=f"<volume><name>a.img</name>{sizes}</volume>")
    stopped = domain(FIRST, xml=VOLUME.format("local"), stopped=True)
    [guest] = read_hypervisor(libvirt_node(tmp_path / "node.xml", local, stopped)).guests
    assert (guest.disk_bytes, guest.unwritten_disk_bytes) == (5000, 4000)


class Bench:
    """A reporter with a hand-driven clock, and a publisher that keeps what it is given."""

    def __init__(self, tmp_path):
        self.node = tmp_path / "node.xml"
        self.now, self.broker_is_up, self._sent = 0, True, []
        settings = AgentSettings("cn-1", libvirt_uri=libvirt_node(self.node, domain(FIRST)))
        self.reporter = Reporter(settings, self, on_resync=None, clock=lambda: self.now)

    def on_resync(self, callback, name):
        pass

    def publish(self, report):
        if not self.broker_is_up:
            raise SchedulerUnavailable("no broker")
        self._sent.append(report)

    def poll(self, **options):
        self.reporter.poll(**options)
        return self._sent.pop() if self._sent else None


@pytest.fixture
def bench(tmp_path, machine, monkeypatch):
    monkeypatch.setattr("scheduler_worker.cmd.agent.reporter.read_machine", lambda path: machine)
    return Bench(tmp_path)


@needs_libvirt
def test_it_reports_on_change_when_due_and_when_asked(bench):
    assert listed(bench.poll()) == [FIRST]
    assert bench.poll() is None
    libvirt_node(bench.node, domain(FIRST), domain(SECOND))
    assert listed(bench.poll()) == [FIRST, SECOND]
    bench.now = 59
    assert bench.poll() is None
    bench.now = 60
    assert bench.poll()
    assert bench.poll(force=True)


@needs_libvirt
def test_a_report_that_could_not_be_sent_is_sent_later(bench, caplog):
    bench.poll()
    bench.broker_is_up = False
    assert bench.poll(force=True) is None
    assert bench.poll() is None
    bench.broker_is_up = True
    assert bench.poll()
    assert caplog.text.count("Cannot publish") == 1


@needs_libvirt
def test_a_silent_libvirt_disables_the_host_and_frees_nothing(bench):
    before = bench.poll()
    bench.node.unlink()
    during = bench.poll()
    assert (during["enabled"], listed(during)) == (False, [FIRST])
    assert during["inventories"] == before["inventories"]
    assert "libvirt" in during["disabled_reason"]
    libvirt_node(bench.node, domain(FIRST))
    assert bench.poll()["enabled"]


class TestWithoutTheBinding:
    @pytest.fixture(autouse=True)
    def no_binding(self, monkeypatch):
        monkeypatch.setattr("scheduler_worker.cmd.agent.settings.HAS_LIBVIRT", False)

    @pytest.fixture
    def read(self, tmp_path, monkeypatch):
        """Reads the settings on a machine whose files are under `read.root`."""

        def machine(*_):
            return read_machine(tmp_path, root)

        def read(*layers):
            path = write_config(tmp_path / "agent.conf", {"DEFAULT": {"host": "cn-1"}}, *layers)
            return read_settings(conf.load(["--config-file", str(path)]), machine())

        read.root = root = two_socket_tree(tmp_path)
        monkeypatch.setattr("scheduler_worker.cmd.agent.reporter.read_machine", machine)
        return read

    @pytest.mark.parametrize("sign", ["run/libvirt", "usr/sbin/libvirtd", "usr/sbin/virtqemud"])
    def test_a_host_with_libvirt_is_refused_unless_it_is_said_to_have_no_guests(self, read, sign):
        (read.root / sign).mkdir(parents=True)
        with pytest.raises(ConfigError, match=f"/{sign} exists.*use_libvirt = false"):
            read()
        assert "inventories" in measure(read({"agent": {"use_libvirt": False}}))

    def test_a_hypervisor_that_the_options_name_is_not_overlooked(self, read):
        with pytest.raises(ConfigError, match="connection_uri is set"):
            read({"libvirt": {"connection_uri": "test:///default"}})

    def test_a_host_is_reported_only_until_libvirt_is_installed(self, read):
        settings = read()
        assert "inventories" in measure(settings)
        (read.root / "run/libvirt").mkdir(parents=True)
        with pytest.raises(HypervisorUnreachable, match="libvirt-python is not installed"):
            measure(settings)
