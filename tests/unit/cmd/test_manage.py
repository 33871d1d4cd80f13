"""The parts of scheduler-manage that need no worker."""

import json
import os
import subprocess
import sys

import pytest

from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.cmd.manage.base import cell
from tests.support import hardware
from tests.support.builders import report
from tests.support.manage import manage
from tests.support.processes import script, write_config
from tests.support.wire import as_sent


def test_the_demo_places_workloads_and_explains_a_refusal(tmp_path):
    demo = subprocess.run(
        [script("scheduler-manage"), "demo"],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    assert (demo.returncode, demo.stderr) == (0, "")
    (web,) = (line for line in demo.stdout.splitlines() if "web servers" in line)
    assert len({word.strip(",") for word in web.split() if "rack-" in word}) == 3
    assert "No valid host was found." in demo.stdout
    assert "cn-6: has 56 GiB free, but the instance needs 96 GiB of RAM" in demo.stdout
    assert "\n4 moves in 1 wave.\n" in demo.stdout
    (page,) = tmp_path.glob("*/report.html")
    assert demo.stdout.endswith(f"{page.as_uri()}\n")
    assert "explain --refused trainer-1" in page.read_text()


def test_commands_that_only_call_a_worker_leave_the_engine_unloaded():
    code = (
        "import sys; from scheduler_worker.cmd.manage import aggregates, claims, hosts, placing,"
        " capacity, explain, history, holds, status;"
        " print([x for x in ('numpy', 'sqlalchemy', 'rich', 'wcwidth') if x in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_completion_covers_every_command_and_its_flags():
    status, out, _ = manage("complete")
    assert status == 0
    assert all(word in out for word in ("cmds_host='export list show'", "--refused", "--chart"))


def test_letters_that_the_terminal_lacks_are_spelt_out(tmp_path):
    config = write_config(tmp_path / "a.conf", {"ledger": {"größe": 1}})
    command = [script("scheduler-manage"), "--config-file", config, "config", "check"]
    run = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert rb"[ledger] gr\xf6\xdfe" in run.stdout


def test_db_sync_can_be_run_again(tmp_path):
    config = write_config(tmp_path / "a.conf", {"DEFAULT": {"state_path": tmp_path / "state"}})
    for _ in range(2):
        assert manage("--config-file", config, "db", "sync").status == 0
    assert (tmp_path / "state/ledger.sqlite").stat().st_size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status"], "transport_url is not set"),
        (["explain", "--vcpus", "1"], "--vcpus and --ram"),
        (["explain", "--refused", "req-1", "--ram", "1"], "not both"),
        (["select", "--vcpus", "1", "--ram", "1", "--scope", "rack"], "scope: needs a policy"),
        (["select", "--vcpus", "1", "--ram", "1", "--hint", "group=g"], "group: needs a policy"),
        (["capacity", "--request", "absent\x1b.json"], r"absent\x1b.json: No such file"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, arguments, message):
    status, out, err = manage("--config-file", write_config(tmp_path / "empty.conf"), *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("formatter", "value", "expected"),
    [
        ("table", "a\x1b[2J\nb", r"a\x1b[2J\nb"),
        ("table", {"k\r": ["é", 2], "l": None}, "k\\r: é, 2\nl: "),
        ("value", ["a\nb", "c"], r"a\nb, c"),
        ("csv", "=cmd()", "'=cmd()"),
        ("csv", ["@a", "b"], "'@a, b"),
        ("csv", -1, -1),
        ("shell", "$(id) `id` \\", r"\$(id) \`id\` \\"),
        ("json", "=\x1b", "=\x1b"),
    ],
)
def test_text_stays_text(formatter, value, expected):
    assert cell(value, formatter) == expected


@pytest.mark.parametrize(
    "given",
    [
        {"host": "bare"},
        report(
            "full",
            hypervisor_hostname="full.example.org",
            timestamp="2030-01-02T03:04:05.678901+00:00",
            enabled=False,
            cpu_info={"features": ["aes"]},
            supported_instances=[["x86_64", "kvm", "hvm"]],
            stats={"io_workload": 2, "failed_builds": 0, "own": "x"},
            metrics={"cpu.percent": 12},
            traits=["CUSTOM_A"],
            labels={"rack": "r7"},
            inventories={"PCPU": {"total": 4, "used": 2, "reserved": 1}},
            instances=["u1", {"uuid": "u2", "flavor_id": 5, "image_properties": {"os": "x"}}],
            consumers=["u1"],
            numa_cells=[hardware.cell(0, 2, 4, threads=2, pinned=[1], pages={2048: 1024})],
            pci_device_pools=[hardware.pool(2, 0, physical_network="a")],
            vendor_note={"any": ["thing"]},
        ),
    ],
    ids=lambda given: given["host"],
)
def test_a_listed_report_reads_back_as_it_was(given):
    original = read_report(given, None)
    assert read_report(json.loads(json.dumps(as_sent(original))), None) == original
