"""The files that operators copy from etc/."""

import importlib.metadata
import re
import socket
import subprocess
import textwrap

import pytest

from scheduler_worker import conf
from tests.support.manage import manage
from tests.support.processes import script
from tests.support.project import TOP
from tests.support.servers import find_program

SAMPLE = TOP / "etc/scheduler-worker.conf.sample"
UNITS = sorted(TOP.glob("etc/systemd/*.service"))
TIMERS = sorted(TOP.glob("etc/systemd/*.timer"))


def settings(text):
    return set(re.findall(r"^(\[\w+\]|#\w+ =.*)$", text, re.MULTILINE))


def own_options(text):
    blocks = re.findall(r"From scheduler_worker\n(.*?)(?=\n#\n# From |\n\[|\Z)", text, re.DOTALL)
    return [block.strip() for block in blocks]


def test_the_sample_config_is_current():
    """Only the project's own options are compared: a library's change with its releases."""
    generated = subprocess.check_output(
        [script("oslo-config-generator"), "--namespace=scheduler_worker", "--wrap-width=100"],
        text=True,
    )
    assert own_options(generated)
    assert own_options(SAMPLE.read_text()) == own_options(generated), "run tools/test -e genconfig"


def test_the_sample_config_holds_nothing_of_the_machine_that_made_it():
    values = {line.partition("=")[2].strip() for line in settings(SAMPLE.read_text())}
    assert socket.gethostname() not in values - {"localhost"}
    assert not [value for value in values if value.startswith(("/root", "/home", "/opt", str(TOP)))]


def test_the_sample_config_gives_the_defaults_in_force():
    assert "#control_exchange = nova" in settings(SAMPLE.read_text())
    assert conf.load(["--config-file", str(SAMPLE)]).scheduler.topic == "scheduler"


def test_the_installation_page_has_the_file_that_the_unit_reads(tmp_path):
    guide = (TOP / "docs/install.rst").read_text()
    blocks = re.findall(r"^``(/etc/\S+)``:\n\n.. code:: \w+\n((?:\n| {4}.*\n)+)", guide, re.M)
    files = {path: textwrap.dedent(text) for path, text in blocks}
    unit = (TOP / "etc/systemd/scheduler-nova.service").read_text()

    nova_conf, own = re.findall(r"--config-file ([\w/.-]+)", unit)

    assert nova_conf == "/etc/nova/nova.conf"
    state = re.search(r"StateDirectory=(.*)", unit)[1]
    assert f"connection = sqlite:////var/lib/{state}/" in files[own]
    (tmp_path / "own.conf").write_text(files[own])
    assert manage("--config-file", tmp_path / "own.conf", "config", "check")[0] == 0


def test_systemd_finds_no_fault_in_the_units():
    command = [find_program("systemd-analyze"), "verify", "--recursive-errors=no", *UNITS, *TIMERS]
    done = subprocess.run(command, capture_output=True, text=True)
    ours = [line for line in (done.stdout + done.stderr).splitlines() if "scheduler" in line]
    assert (done.returncode, ours) == (0, [])


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_a_unit_runs_one_of_our_commands_confined(unit):
    options = dict(re.findall(r"^(\w+)=(.*)$", unit.read_text(), re.MULTILINE))
    commands = importlib.metadata.distribution("scheduler-worker").entry_points.names
    assert options["ExecStart"].split()[1] in commands
    assert options["Type"] == ("oneshot" if unit.with_suffix(".timer").exists() else "notify")
    assert options["User"] != "root"

    check = [find_program("systemd-analyze"), "security", "--offline=yes", "--threshold=20", unit]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
