"""The files in etc/ for deployment tools, as far as they can be checked without those tools."""

import configparser
import re
import shlex
from pathlib import Path, PurePath

import pytest
import yaml

from scheduler_worker import conf
from tests.support.manage import manage
from tests.support.processes import script
from tests.support.project import TOP

KOLLA, HELM, ANSIBLE = TOOLS = [
    TOP / "etc" / name for name in ("kolla-ansible", "openstack-helm", "openstack-ansible")
]
FILES = sorted(path for folder in TOOLS for path in folder.iterdir())
PAGES = "".join(path.read_text() for path in TOP.glob("docs/switch-*.rst"))
NOVA_CONF = "[DEFAULT]\ntransport_url = rabbit://broker.invalid/\nlog_dir = /var/log/nova\n"


def load(path):
    return yaml.safe_load(path.read_text())


def filled_in(template):
    """An account and a server stand in for what the tool would put into a ledger's URL."""
    template = re.sub(r"(?<=://){{.*}}(?=/)", "nova:secret@db.invalid", template)
    return re.sub(r"{{.*}}$", "", template, flags=re.MULTILINE)


def kolla_shadow():
    lines = (KOLLA / "shadow.env").read_text().splitlines()
    return "", dict(line.split("=", 1) for line in lines if not line.startswith("#"))


def kolla_switch():
    return filled_in((KOLLA / "nova-scheduler.conf").read_text()), {}


def helm_object(file):
    """The one object that the file adds, with every condition true and every expression a word."""
    (template,) = load(HELM / file)["extraObjects"].values()
    template = re.sub(r"^ *{{- .*\n", "", template, flags=re.MULTILINE)
    template = template.replace("{{ $url }}", "mysql+pymysql://nova@db.invalid/nova_scheduler")
    return yaml.safe_load(re.sub(r"{{.*?}}", "word", template))


def helm_shadow_pod():
    return helm_object("shadow.yaml")["spec"]["template"]["spec"]


def helm_shadow():
    (container,) = helm_shadow_pod()["containers"]
    return "", {each["name"]: each["value"] for each in container["env"]}


def helm_switch():
    return helm_object("switch.yaml")["stringData"]["ledger.conf"], {}


def ansible_options(command):
    """The template of the file that a unit's command reads after Nova's."""
    program, *arguments = shlex.split(command)
    assert program == "/opt/scheduler-worker/bin/scheduler-nova"
    assert arguments[:3] == ["--config-file", "/etc/nova/nova.conf", "--config-file"]
    own = PurePath(arguments[3])
    writing = load(ANSIBLE / "install.yml")[0]["tasks"][-1]
    assert own.name in writing["loop"]
    assert writing["ansible.builtin.template"]["dest"] == f"{own.parent}/{{{{ item }}}}"
    return filled_in((ANSIBLE / own.name).read_text())


def ansible_shadow():
    (service,) = load(ANSIBLE / "shadow.yml")[0]["roles"][0]["systemd_services"]
    options = ansible_options(service["execstarts"])
    assert f"sqlite:////var/lib/{service['state_directory']}/" in options
    return options, {}


def ansible_switch():
    overrides = load(ANSIBLE / "user_scheduler_worker.yml")["nova_scheduler_init_overrides"]
    return ansible_options(overrides["Service"]["ExecStart"]), {}


SHADOWS = [kolla_shadow, helm_shadow, ansible_shadow]
SWITCHES = [kolla_switch, helm_switch, ansible_switch]


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """Applies a file's text and an environment to a nova.conf, and returns the arguments."""

    def apply(text, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "nova.conf").write_text(NOVA_CONF)
        (tmp_path / "own.conf").write_text(text)
        return [f"--config-file={tmp_path / name}" for name in ("nova.conf", "own.conf")]

    return apply


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_file_parses_and_is_in_the_manual(path):
    if path.suffix in (".yml", ".yaml"):
        assert load(path)
    elif path.suffix == ".conf":
        assert configparser.ConfigParser(interpolation=None).read(path)
    assert path.name in PAGES


@pytest.mark.parametrize("settings", SHADOWS + SWITCHES)
def test_the_options_pass_the_config_check(settings, arguments):
    assert manage(*arguments(*settings()), "config", "check")[:2] == (0, "No findings.\n")


@pytest.mark.parametrize("settings", SHADOWS)
def test_a_shadow_has_a_ledger_of_its_own(settings, arguments):
    options = conf.load(arguments(*settings()))
    assert options.scheduler.shadow
    assert options.ledger.connection.startswith("sqlite:////")


@pytest.mark.parametrize("settings", SWITCHES)
def test_a_switch_serves_on_the_database_that_the_manual_creates(settings, arguments):
    options = conf.load(arguments(*settings()))
    (created,) = set(re.findall(r"CREATE DATABASE (\w+)", PAGES))
    assert not options.scheduler.shadow
    assert options.ledger.connection.endswith(f"@db.invalid/{created}")


def test_kollas_shadow_keeps_off_the_log_and_the_ledger_of_the_real_scheduler(arguments):
    options = conf.load(arguments(kolla_switch()[0], kolla_shadow()[1]))
    assert options.log_file == "scheduler-shadow.log"
    assert options.ledger.connection.startswith("sqlite:")


@pytest.mark.parametrize("file", ["shadow.yaml", "switch.yaml"])
def test_helms_values_leave_alone_the_options_that_every_pod_of_nova_reads(file):
    assert "conf" not in load(HELM / file)


def test_helms_switch_mounts_the_secret_that_it_adds():
    (source,) = load(HELM / "switch.yaml")["pod"]["etcSources"]["nova_scheduler"]
    assert source["secret"]["name"] == helm_object("switch.yaml")["metadata"]["name"]


def test_helms_shadow_runs_our_command_and_has_each_volume_that_it_mounts():
    pod = helm_shadow_pod()
    (container,) = pod["containers"]
    mounted = {each["name"] for each in container["volumeMounts"]}

    assert Path(script(container["command"][0])).exists()
    assert mounted == {each["name"] for each in pod["volumes"]}
