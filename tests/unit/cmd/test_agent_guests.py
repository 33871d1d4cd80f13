"""Each way in which libvirt defines CPUs, memory and devices, and what the agent makes of it."""

import functools
import json
import uuid

import pytest
from msgspec.structs import replace
from oslo_utils.units import Gi

from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.cmd.agent.hypervisor import read_hypervisor
from scheduler_worker.cmd.agent.machine import Capacity, read_machine
from scheduler_worker.cmd.agent.report import build_report
from scheduler_worker.cmd.agent.settings import AgentSettings
from tests.support.machines import domain, libvirt_node, needs_libvirt, two_socket_tree
from tests.support.manage import manage
from tests.support.processes import write_config

pytestmark = needs_libvirt

FIRST, SECOND = (str(uuid.UUID(int=number)) for number in (1, 2))
# Cell 0 of the machine has the CPUs 0, 1, 4 and 5. Cell 1 has 2, 3 and 6.
SETTINGS = AgentSettings(
    "cn-1", shared_cpus=frozenset({0, 4}), dedicated_cpus=frozenset({1, 2, 3, 5, 6})
)
PCI_ADDRESS = '<address domain="0" bus="0x81" slot="0x10" function="1"/>'


def huge_pages(pages='<page size="2" unit="MiB"/>'):
    return f"<memoryBacking><hugepages>{pages}</hugepages></memoryBacking>"


def guest_cells(*cells):
    """Returns the XML of the guest's NUMA cells, each given as its vCPUs and its MiB."""
    listed = "".join(
        f'<cell id="{id}" {f"cpus={cpus!r}" if cpus else ""} memory="{mb}" unit="MiB"/>'
        for id, (cpus, mb) in enumerate(cells)
    )
    return f"<cpu><numa>{listed}</numa></cpu>"


def tied(*nodesets):
    """Returns XML that binds each of the guest's cells to the given host cells."""
    listed = (f'<memnode cellid="{id}" nodeset="{nodes}"/>' for id, nodes in enumerate(nodesets))
    return f"<numatune>{''.join(listed)}</numatune>"


def pins(*cpusets, more=""):
    listed = (f'<vcpupin vcpu="{vcpu}" cpuset="{cpus}"/>' for vcpu, cpus in enumerate(cpusets))
    return f"<cputune>{''.join(listed)}{more}</cputune>"


def devices(xml):
    return f"<devices>{xml}</devices>"


def memory_device(model, source=""):
    """Returns the XML of a 512 MiB memory device in the guest's first cell."""
    node = "" if model == "virtio-pmem" else "<node>0</node>"
    return f"""
        <maxMemory slots="4" unit="GiB">64</maxMemory>
        <devices><memory model="{model}" {'access="shared"' if model == "virtio-pmem" else ""}>
          {source and f"<source>{source}</source>"}
          <target><size unit="MiB">512</size>{node}</target>
        </memory></devices>"""


@pytest.fixture
def report_of(tmp_path):
    """The report of a two-socket machine with these domains, after some of its files change."""

    def report(*domains, files=()):
        root = two_socket_tree(tmp_path)
        for name, text in dict(files).items():
            (root / name).write_text(text)
        room = Capacity(32 * Gi, 32 * Gi)
        machine = replace(read_machine(tmp_path, root), memory=room, disk=room)
        hypervisor = read_hypervisor(libvirt_node(tmp_path / "node.xml", *domains))
        built = build_report(SETTINGS, machine, hypervisor)
        assert all(each.shape.spec for each in read_report(built, None).instances.values())
        return built

    return report


@pytest.fixture
def ask(tmp_path):
    """The exit status and the answer of scheduler-manage, on a fleet of these reports."""

    def run(command, *reports, config=None):
        (tmp_path / "fleet").write_text(json.dumps(reports))
        result = manage(
            *("--config-file", write_config(tmp_path / "conf", config or {})),
            *(*command.split(), "--fleet", tmp_path / "fleet", "-f", "json"),
        )
        return result.status, json.loads(result.out)

    return run


@pytest.fixture
def drain(ask):
    return functools.partial(ask, "plan drain cn-1")


def used(report):
    return {name: inventory["used"] for name, inventory in report["inventories"].items()}


def huge_pages_used(report):
    return [cell["mempages"][-1]["used"] for cell in report["numa_cells"]]


def specs(report):
    return report["instances"][0]["request"]["extra_specs"]


def test_only_the_vcpus_that_are_plugged_in_are_charged(report_of):
    report = report_of(domain(FIRST, 16, vcpu_attributes="current='1'"))
    assert (used(report)["VCPU"], report["instances"][0]["request"]["vcpus"]) == (1, 1)


def test_plugged_vcpus_need_not_be_the_first_ones(report_of):
    states = """<vcpus>
        <vcpu id="0" enabled="yes"/> <vcpu id="1" enabled="no" hotpluggable="yes"/>
        <vcpu id="2" enabled="yes" hotpluggable="yes"/>
    </vcpus>"""
    xml = states + pins("0", "2", "3")
    report = report_of(domain(FIRST, 3, xml=xml, vcpu_attributes="current='2'"))
    assert report["instances"][0]["pinned_cpus"] == [3]
    assert specs(report)["hw:cpu_dedicated_mask"] == "1"
    assert (used(report)["VCPU"], used(report)["PCPU"]) == (1, 1)


def test_an_io_thread_takes_the_dedicated_cpu_that_it_is_pinned_to(report_of):
    xml = "<iothreads>1</iothreads>" + pins("2", more='<iothreadpin iothread="1" cpuset="3"/>')
    report = report_of(domain(FIRST, xml=xml))
    assert (used(report)["PCPU"], report["numa_cells"][1]["pinned_cpus"]) == (2, [2, 3])
    assert specs(report)["hw:emulator_threads_policy"] == "isolate"


def test_the_emulator_has_the_cpus_of_the_whole_guest_unless_it_is_pinned(report_of):
    report = report_of(domain(FIRST, xml=pins("2"), vcpu_attributes="cpuset='2-3'"))
    assert report["instances"][0]["pinned_cpus"] == [2, 3]


def test_memory_that_is_tied_to_no_cell_is_charged_where_the_vcpus_are_pinned(report_of):
    report = report_of(domain(FIRST, 2, 1024, pins("2", "6")))
    assert report["instances"][0]["numa_cells"] == [1]
    assert [cell["memory_usage"] for cell in report["numa_cells"]] == [0, 1024]


@pytest.mark.parametrize(
    "filters", [None, "ComputeFilter,NUMATopologyFilter"], ids=["default filters", "NUMA filter"]
)
def test_a_guest_on_huge_pages_of_any_cell_moves_only_to_a_host_that_has_them(
    report_of, drain, filters
):
    source = report_of(domain(FIRST, 2, 2048, huge_pages()))
    no_pages = {
        f"sys/devices/system/node/node{cell}/hugepages/hugepages-2048kB/{name}": "0"
        for cell in (0, 1)
        for name in ("nr_hugepages", "free_hugepages")
    }
    without = report_of(files=no_pages) | {"host": "cn-2"}
    config = {"filter_scheduler": {"enabled_filters": filters}}

    status, plan = drain(source, without, config=config)
    assert (status, plan["moves"], len(plan["stuck"])) == (1, [], 1)
    status, plan = drain(source, without, report_of() | {"host": "cn-3"}, config=config)
    assert (status, [move["to"] for move in plan["moves"]]) == (0, ["cn-3"])


def test_huge_pages_of_no_size_are_of_the_hosts_default_size(report_of):
    gigantic = {"proc/meminfo": "Hugepagesize: 1048576 kB"}
    report = report_of(domain(FIRST, 1, 1024, huge_pages("")), files=gigantic)
    assert specs(report)["hw:mem_page_size"] == "1048576"


def test_a_running_guest_is_charged_the_huge_pages_that_the_kernel_says_are_held(report_of):
    report = report_of(domain(FIRST, 1, 200, huge_pages()))
    assert huge_pages_used(report) == [100, 0]
    assert [cell["memory_usage"] for cell in report["numa_cells"]] == [200, 0]


@pytest.mark.parametrize(
    ("memory_mb", "tuning", "pages"),
    [
        (1024, "", [100, 512]),
        (6144, "", [1124, 2048]),
        (1024, '<numatune><memory nodeset="0"/></numatune>', [612, 0]),
        (1024, '<numatune><memory mode="interleave" nodeset="0-1"/></numatune>', [100, 512]),
    ],
    ids=["any cell", "more than a cell has", "one cell", "two cells"],
)
def test_a_stopped_guest_keeps_huge_pages_besides_those_that_are_held(
    report_of, memory_mb, tuning, pages
):
    report = report_of(domain(FIRST, 1, memory_mb, huge_pages() + tuning, stopped=True))
    assert huge_pages_used(report) == pages


def test_a_cell_that_no_page_size_names_has_small_pages(report_of):
    pages = huge_pages('<page size="2" unit="MiB" nodeset="0"/>')
    xml = guest_cells(("0", 512), ("1", 512)) + tied("0", "1") + pages
    report = report_of(domain(FIRST, 2, 1024, xml))
    assert huge_pages_used(report) == [256, 0]
    assert report["instances"][0]["movable"] == "its memory is on pages of several sizes"


def test_cells_of_unequal_size_are_asked_for_as_they_are(report_of):
    xml = guest_cells(("0,2", 1024), ("1", 512)) + tied("1", "0")
    report = report_of(domain(FIRST, 3, 1536, xml))
    assert specs(report) == {
        "hw:numa_nodes": "2",
        "hw:numa_cpus.0": "0,2",
        "hw:numa_mem.0": "1024",
        "hw:numa_cpus.1": "1",
        "hw:numa_mem.1": "512",
    }
    (entry,) = report["instances"]
    assert (entry["movable"], entry["numa_cells"]) == (True, [1, 0])


def test_cells_that_share_a_host_cell_ask_for_one(report_of):
    xml = guest_cells(("0", 512), ("1", 512)) + tied("1", "1")
    report = report_of(domain(FIRST, 2, 1024, xml))
    assert (specs(report), report["instances"][0]["numa_cells"]) == ({"hw:numa_nodes": "1"}, [1])


@pytest.mark.parametrize(
    ("source", "memory_usage", "pages"),
    [
        ("", [1536, 0], [100, 0]),
        ('<pagesize unit="MiB">2</pagesize><nodemask>1</nodemask>', [1024, 512], [100, 256]),
    ],
    ids=["as its cell", "with a source of its own"],
)
def test_a_memory_module_is_charged_to_a_cell(report_of, source, memory_usage, pages):
    xml = guest_cells(("0", 1024)) + tied("0") + memory_device("dimm", source)
    report = report_of(domain(FIRST, 1, 1536, xml))
    assert [cell["memory_usage"] for cell in report["numa_cells"]] == memory_usage
    assert (used(report)["MEMORY_MB"], huge_pages_used(report)) == (1536, pages)


@pytest.mark.parametrize(
    ("model", "source", "reason"),
    [
        ("nvdimm", "<path>/dev/dax0.0</path>", "persistent memory"),
        ("virtio-pmem", "<path>/pmem.img</path>", "persistent memory"),
        ("sgx-epc", "", "SGX"),
    ],
)
def test_memory_that_is_not_ram_is_not_charged_and_stays(report_of, model, source, reason):
    xml = guest_cells(("0", 1024)) + memory_device(model, source)
    report = report_of(domain(FIRST, 1, 1536, xml))
    assert used(report)["MEMORY_MB"] == 1024
    assert reason in report["instances"][0]["movable"]


def hostdev(attributes, source):
    return devices(f"<hostdev {attributes}><source>{source}</source></hostdev>")


VGPU = hostdev('type="mdev" model="vfio-pci"', f'<address uuid="{SECOND}"/>')
NVME = devices(f"""<disk type="nvme">
    <source type="pci" namespace="1">{PCI_ADDRESS}</source><target dev="vda"/></disk>""")
STUCK = {
    "a vGPU": (VGPU, "mediated device"),
    "an NVMe disk": (NVME, "PCI device"),
    "a USB device": (hostdev('type="usb"', '<address bus="1" device="2"/>'), "USB"),
    "a SCSI device": (
        hostdev(
            'type="scsi"', '<adapter name="scsi_host0"/><address bus="0" target="0" unit="0"/>'
        ),
        "SCSI",
    ),
    "a SCSI host": (
        devices("""<hostdev type="scsi_host">
            <source protocol="vhost" wwpn="naa.5000000000000001"/></hostdev>"""),
        "SCSI",
    ),
    "a character device": (
        hostdev('mode="capabilities" type="misc"', "<char>/dev/input/event3</char>"),
        "a device of its host",
    ),
    "a vDPA card": (
        devices('<interface type="vdpa"><source dev="/dev/vhost-vdpa-0"/></interface>'),
        "vDPA",
    ),
    "a whole card": (
        devices('<interface type="direct"><source dev="eth1" mode="passthrough"/></interface>'),
        "network card",
    ),
    "a card of a pool": (
        devices('<interface type="network"><source network="cards"/></interface>'),
        "network card",
    ),
    "a serial port": (
        devices('<serial type="dev"><source path="/dev/ttyS0"/></serial>'),
        "a device of its host",
    ),
    "a keyboard": (
        devices('<input type="evdev"><source dev="/dev/input/event1"/></input>'),
        "a device of its host",
    ),
    "a smart card": (devices('<smartcard mode="host"/>'), "a device of its host"),
    "the TPM": (
        devices('<tpm><backend type="passthrough"><device path="/dev/tpm0"/></backend></tpm>'),
        "TPM",
    ),
    "OpenGL": (devices('<graphics type="egl-headless"/>'), "GPU"),
    "shared memory": (devices('<shmem name="ring"/>'), "shares memory"),
    "a shared folder": (
        devices('<filesystem><source dir="/srv"/><target dir="srv"/></filesystem>'),
        "shares files",
    ),
    "protected memory": ('<launchSecurity type="s390-pv"/>', "protected"),
    "a part of the cache": (
        """<cputune><cachetune vcpus="0">
            <cache id="0" level="3" type="both" size="1024"/></cachetune></cputune>""",
        "CPU cache",
    ),
    "two vCPUs on one CPU": (pins("2", "2"), "one dedicated CPU each"),
    "two vCPUs on three CPUs": (pins("2-3", "6"), "one dedicated CPU each"),
    "an emulator on two CPUs": (pins("2", more='<emulatorpin cpuset="3,6"/>'), "emulator"),
    "only the emulator pinned": (pins(more='<emulatorpin cpuset="3"/>'), "emulator"),
    "one cell on two sockets": (pins("1", "2"), "several host cells"),
    "one of two cells tied": (guest_cells(("0", 256), ("1", 256)) + tied("0"), "only a part"),
    "a cell with no vCPU": (
        guest_cells(("0-1", 256), ("", 256)) + tied("0", "1"),
        "none of its vCPUs",
    ),
}
NETWORKS = """
    <network><name>cards</name><forward mode="hostdev"><pf dev="eth1"/></forward></network>
    <network><name>lan</name><forward mode="bridge"/><bridge name="br0"/></network>"""


@pytest.mark.parametrize(("xml", "reason"), STUCK.values(), ids=STUCK)
def test_a_guest_that_no_flavor_describes_is_not_movable_and_says_why(report_of, xml, reason):
    (entry,) = report_of(NETWORKS, domain(FIRST, 2, 512, xml, stopped=True))["instances"]
    assert reason in str(entry["movable"])


def test_a_drain_leaves_a_guest_with_a_vgpu_and_fails(report_of, drain):
    status, plan = drain(report_of(domain(FIRST, xml=VGPU)), report_of() | {"host": "cn-2"})
    assert (status, plan["moves"]) == (1, [])
    assert "mediated device" in plan["stuck"][0]["reason"]


def test_a_guest_with_a_vgpu_does_not_survive_its_host(report_of, ask):
    other = report_of() | {"host": "cn-2"}
    assert ask("survive", report_of(domain(FIRST)), other)[0] == 0
    assert ask("survive", report_of(domain(FIRST, xml=VGPU)), other)[0] == 1


@pytest.mark.parametrize(
    ("xml", "reason"),
    [
        ('<cpu mode="host-model"><feature policy="require" name="invtsc"/></cpu>', "invtsc"),
        ('<cpu mode="host-passthrough" migratable="off"/>', "not migratable"),
        (
            devices("""<disk type="block">
                <source dev="/dev/lun"/><target dev="vda"/><transient/></disk>"""),
            "transient disk",
        ),
    ],
    ids=["invtsc", "a CPU that is not migratable", "a transient disk"],
)
def test_a_guest_that_libvirt_will_not_migrate_moves_once_it_is_stopped(
    report_of, drain, ask, xml, reason
):
    running, other = report_of(domain(FIRST, xml=xml)), report_of() | {"host": "cn-2"}
    status, plan = drain(running, other)
    assert (status, reason in plan["stuck"][0]["reason"]) == (1, True)
    assert ask("survive", running, other)[0] == 0
    status, plan = drain(report_of(domain(FIRST, xml=xml, stopped=True)), other)
    assert (status, [move["kind"] for move in plan["moves"]]) == (0, ["cold"])


@pytest.mark.parametrize(
    ("cpu", "status"),
    [
        ("<cpu><model>Nehalem</model></cpu>", 0),
        ('<cpu><model>Nehalem</model><feature policy="require" name="avx2"/></cpu>', 1),
        ('<cpu><model>Nehalem</model><feature policy="disable" name="avx2"/></cpu>', 0),
        ('<cpu mode="host-passthrough"/>', 1),
        ('<cpu mode="maximum"/>', 1),
    ],
    ids=["an old model", "a flag more", "a flag less", "the host's CPU", "the most there is"],
)
def test_a_guest_moves_to_an_older_cpu_if_its_own_allows(report_of, drain, cpu, status):
    newer = {"cpu_info": {"model": "Haswell", "features": ["avx", "avx2"]}}
    older = {"host": "cn-2", "cpu_info": {"model": "IvyBridge", "features": ["avx"]}}
    assert drain(report_of(domain(FIRST, xml=cpu)) | newer, report_of() | older)[0] == status


def test_an_nvme_disk_takes_its_pci_device(report_of):
    (pool,) = report_of(domain(FIRST, xml=NVME))["pci_device_pools"]
    assert pool["count"] == 2


def test_what_any_host_can_give_keeps_no_guest_from_moving(report_of):
    xml = """
        <currentMemory unit="MiB">256</currentMemory>
        <maxMemory slots="4" unit="GiB">64</maxMemory>
        <numatune><memory mode="interleave" nodeset="0-1"/></numatune>
        <cputune><shares>512</shares><emulatorpin cpuset="0,4"/></cputune>
        <devices>
          <interface type="network"><source network="lan"/></interface>
          <interface type="direct"><source dev="eth0" mode="bridge"/></interface>
          <disk type="block"><source dev="/dev/mapper/lun"/><target dev="vda"/></disk>
          <serial type="pty"/> <input type="tablet"/> <graphics type="vnc"/>
          <tpm><backend type="emulator" version="2.0"/></tpm>
          <rng model="virtio"><backend model="random">/dev/urandom</backend></rng>
        </devices>"""
    assert report_of(NETWORKS, domain(FIRST, 2, 512, xml))["instances"] == [
        {
            "uuid": FIRST,
            "name": FIRST,
            "movable": True,
            "request": {"vcpus": 2, "memory_mb": 512, "root_gb": 0, "extra_specs": {}},
        }
    ]
