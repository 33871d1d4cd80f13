"""The agent beside real libvirt daemons, whose guests run on QEMU."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from oslo_utils.units import Gi, Mi

from scheduler_worker.client import Client, InvalidRequest, SchedulerUnavailable
from scheduler_worker.cmd.agent import disks, reporter
from scheduler_worker.cmd.agent.hypervisor import read_hypervisor
from scheduler_worker.cmd.agent.settings import AgentSettings
from tests.support.libvirtd import Libvirtd, libvirt, monitor
from tests.support.waiting import wait_until


@pytest.fixture
def host(shared_server):
    daemon = shared_server(Libvirtd)
    yield daemon
    daemon.remove_guests()


def read_guest(host):
    (guest,) = read_hypervisor(host.uri).guests
    return guest


def write_to_first_disk(guest, offset, length):
    """Writes through QEMU, as the guest's own operating system would."""
    disk = "/machine/peripheral/virtio-disk0/virtio-backend"
    line = f'qemu-io -d {disk} "write -f {offset} {length}"'
    assert monitor(guest, "human-monitor-command", {"command-line": line}) == ""


@pytest.mark.parametrize(
    ("kind", "options", "offset", "taken_mb"),
    [
        ("raw", [], 63 * Mi, 1),
        ("raw", ["-o", "preallocation=falloc"], 0, 64),
        ("qcow2", [], 63 * Mi, 1),
    ],
    ids=["sparse, written near its end", "full, written near its start", "qcow2"],
)
def test_a_disk_takes_what_its_file_takes(host, kind, options, offset, taken_mb):
    _, disk = host.create_disk("vda.img", kind, 64 * Mi, *options)
    guest = host.define(devices=disk)
    guest.create()
    write_to_first_disk(guest, offset, Mi)
    running = read_guest(host)
    guest.destroy()

    for read in running, read_guest(host):
        assert read.disk_bytes == 64 * Mi
        assert read.unwritten_disk_bytes == pytest.approx((64 - taken_mb) * Mi, abs=Mi / 2)


def test_a_sparse_disk_that_the_agent_may_not_look_at_is_not_taken_for_full(host, monkeypatch):
    def refuse(path):
        raise PermissionError(path)

    _, disk = host.create_disk("vda.img", "raw", 64 * Mi)
    guest = host.define(devices=disk)
    guest.create()
    write_to_first_disk(guest, 63 * Mi, Mi)
    with monkeypatch.context() as patch:
        patch.setattr("os.stat", refuse)
        unwritten = read_guest(host).unwritten_disk_bytes
    assert unwritten == pytest.approx(63 * Mi, abs=Mi / 2)


def test_a_vcpu_is_charged_once_it_is_plugged_in(host):
    guest = host.define("<vcpu current='1'>16</vcpu>")
    guest.create()
    assert len(read_guest(host).vcpus) == 1
    guest.setVcpu("5", 1, libvirt.VIR_DOMAIN_AFFECT_LIVE)
    assert len(read_guest(host).vcpus) == 2


def test_a_device_given_as_an_argument_of_qemu_keeps_its_guest_on_the_host(host):
    host.define("""
        <commandline xmlns="http://libvirt.org/schemas/domain/qemu/1.0">
          <arg value="-device"/> <arg value="vfio-pci,host=81:00.0"/>
        </commandline>""")
    assert "QEMU arguments" in read_guest(host).tie_to_host


def test_a_running_guests_cpu_and_its_hosts_are_given_in_the_same_words(host):
    cpu = '<cpu><model>Nehalem</model><feature policy="require" name="pclmuldq"/></cpu>'
    host.define(cpu).create()
    report = LastReport(host).poll()

    (entry,) = report["instances"]
    assert entry["cpu_model"] == "Nehalem"
    # The kernel spells these pclmulqdq and sse4_2.
    assert "pclmuldq" in entry["cpu_flags"]
    assert {"pclmuldq", "sse4.2", "sse4_2"} <= set(report["cpu_info"]["features"])
    assert report["cpu_info"]["model"] in host.connect().getCPUModelNames("x86_64")


class LastReport:
    """A reporter of one host, with a publisher that keeps what it is given."""

    def __init__(self, host):
        settings = AgentSettings("cn-1", libvirt_uri=host.uri)
        self._reporter = reporter.Reporter(settings, self, on_resync=None)

    def on_resync(self, callback, name):
        pass

    def publish(self, report):
        self._report = report

    def poll(self):
        self._reporter.poll(force=True)
        return self._report


def test_a_guest_that_hangs_keeps_its_figures_and_holds_up_no_report(host, monkeypatch):
    _, disk = host.create_disk("vda.img", "qcow2", 3 * Gi)
    host.define(devices=disk).create()
    agent = LastReport(host)
    wait_until(lambda: agent.poll()["local_gb_used"] == 3, "the size of the disk")

    (qemu,) = host.qemu_processes()
    monkeypatch.setattr(disks, "WAIT_SECONDS", 0.1)
    qemu.suspend()
    try:
        host.define()
        report = agent.poll()
    finally:
        qemu.resume()
    assert (report["enabled"], report["local_gb_used"], len(report["instances"])) == (True, 3, 2)


def test_a_libvirt_that_hangs_disables_its_host_until_it_answers(host, monkeypatch):
    host.define()
    agent = LastReport(host)
    before = agent.poll()

    with monkeypatch.context() as patch:
        patch.setattr(reporter, "MEASURE_TIMEOUT_SECONDS", 0.1)
        host.send_signal(signal.SIGSTOP)
        try:
            during = agent.poll()
        finally:
            host.send_signal(signal.SIGCONT)
    assert (during["enabled"], during["instances"]) == (False, before["instances"])
    assert "does not answer" in during["disabled_reason"]
    wait_until(lambda: agent.poll()["enabled"], "the host to be enabled")


@pytest.mark.long
def test_both_agents_go_on_reporting_while_a_guest_migrates_live(
    host, start_daemon, start_worker, transport_url
):
    def report(name):
        return client.show_host(name)[0]["report"]

    def wait_for_guests(name, *expected):
        """Returns the host's next report that lists these guests."""

        def fresh():
            now = report(name)
            listed = tuple(entry["uuid"] for entry in now["instances"])
            return listed == expected and now["timestamp"] != earlier["timestamp"] and now

        unknown = InvalidRequest, SchedulerUnavailable
        earlier = wait_until(lambda: report(name), f"a report of {name}", ignore=unknown)
        return wait_until(fresh, f"{name} to list {expected}")

    with Libvirtd() as target, Client(transport_url, timeout=10) as client:
        start_worker(wait=False)
        for name, daemon in ("source", host), ("target", target):
            config = {
                "DEFAULT": {"host": name},
                "libvirt": {"connection_uri": daemon.uri},
                "agent": {"poll_interval": 0.1, "report_interval": 0.1},
            }
            start_daemon("scheduler-agent", config, wait=False)
        _, disk = host.create_disk("vda.img", "raw", 2 * Gi)
        target.create_disk("vda.img", "raw", 2 * Gi)
        guest = host.define(devices=disk)
        uuid = guest.UUIDString()
        guest.create()
        write_to_first_disk(guest, 0, 128 * Mi)
        wait_for_guests("source", uuid)
        wait_for_guests("target")

        with ThreadPoolExecutor() as background:
            migration = background.submit(migrate_slowly, uuid, host, target)
            try:
                copying = wait_until(lambda: disk_copies(guest, migration), "the copy of the disk")
                job = {"device": copying[0]["device"]}
                # At one byte a second, the migration lasts for as long as the test needs.
                monitor(guest, "block-job-set-speed", job | {"speed": 1})
                for name in ("source", "target") * 2:
                    during = wait_for_guests(name, uuid)
                    figures = during["enabled"], during["vcpus_used"], during["local_gb_used"]
                    assert figures == (True, 1, 2)
                assert not migration.done()
                monitor(guest, "block-job-set-speed", job | {"speed": 0})
            except BaseException:
                guest.destroy()  # or the migration, and so the test, would never end
                raise
            migration.result()

        assert wait_for_guests("source")["local_gb_used"] == 0
        wait_until(lambda: wait_for_guests("target", uuid)["instances"][0]["movable"] is True)


@pytest.mark.long
def test_a_busy_guests_load_reaches_the_worker(host, start_daemon, start_worker, transport_url):
    path, disk = host.create_disk("vda.img", "raw", Mi)
    with path.open("r+b") as image:
        # This boot sector is one instruction, which jumps to itself.
        image.write(b"\xeb\xfe".ljust(510, b"\0") + b"\x55\xaa")
    spinning, paused = host.define(devices=disk), host.define()
    spinning.create()
    paused.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)
    start_worker()
    config = {
        "DEFAULT": {"host": "cn-1"},
        "agent": {"poll_interval": 0.2, "report_interval": 1},
        "libvirt": {"connection_uri": host.uri},
        "load": {"average_over": 2},
    }
    start_daemon("scheduler-agent", config)

    def node_once_it_spins():
        (node,) = client.show_host("cn-1")
        # On a busy machine, the guest gets only a part of a CPU.
        guests = (node["measured"] or {}).get("instances", {})
        return guests.get(spinning.UUIDString(), 0) > 0.15 and node

    with Client(transport_url) as client:
        node = wait_until(node_once_it_spins, ignore=(InvalidRequest, SchedulerUnavailable))
    cpu, guests = node["measured"]["cpu"], node["measured"]["instances"]
    assert guests[paused.UUIDString()] < 0.1 and guests[spinning.UUIDString()] < 1.5
    assert node["load"] == pytest.approx(100 * cpu / node["report"]["vcpus"], abs=0.1) and cpu > 0


def migrate_slowly(uuid, source, target):
    """Live migrates the guest, with a copy of its disk, at 1 MiB a second."""
    # On a connection that threads share, a long call can hold up the others.
    guest = source.connect().lookupByUUIDString(uuid)
    xml = guest.XMLDesc(libvirt.VIR_DOMAIN_XML_MIGRATABLE)
    parameters = {
        libvirt.VIR_MIGRATE_PARAM_URI: f"unix://{target.directory}/memory.sock",
        libvirt.VIR_MIGRATE_PARAM_DISKS_URI: f"unix://{target.directory}/disks.sock",
        libvirt.VIR_MIGRATE_PARAM_DEST_XML: xml.replace(
            str(source.directory), str(target.directory)
        ),
        libvirt.VIR_MIGRATE_PARAM_BANDWIDTH: 1,
    }
    flags = (
        libvirt.VIR_MIGRATE_LIVE
        | libvirt.VIR_MIGRATE_NON_SHARED_DISK
        | libvirt.VIR_MIGRATE_UNDEFINE_SOURCE
    )
    guest.migrate3(target.connect(), parameters, flags)


def disk_copies(guest, migration):
    assert not migration.done(), migration.exception()
    return monitor(guest, "query-block-jobs")
