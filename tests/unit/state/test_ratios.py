"""Allocation ratios: a config's against the hosts' own, and `--ratio` over both."""

import json

import pytest

from tests.support.builders import instance, running
from tests.support.manage import manage
from tests.support.processes import write_config

FLAT = {"host": "a", "vcpus": 2, "memory_mb": 65536}
OWN_RATIOS = {
    "flat": FLAT | {"cpu_allocation_ratio": 4},
    "inventory": FLAT | {"inventories": {"VCPU": {"total": 2, "allocation_ratio": 4}}},
}


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Gives how many instances of one vCPU each config places, and the messages."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "requests").write_text("vcpus,ram\n" + 20 * "1,1\n")
    (tmp_path / "default.conf").write_text("")
    for ratio in 4, 8:
        (tmp_path / f"{ratio}.conf").write_text(f"[DEFAULT]\ncpu_allocation_ratio = {ratio}\n")

    def run(hosts, *arguments, config="default.conf"):
        (tmp_path / "fleet").write_text(json.dumps(hosts))
        command = "simulate", "fleet", "requests", "-f", "json"
        _, out, err = manage("--config-file", config, *command, *arguments)
        return [row["placed"] for row in json.loads(out or "[]")], err

    return run


@pytest.mark.parametrize("host", OWN_RATIOS.values(), ids=OWN_RATIOS)
def test_a_config_whose_ratio_loses_to_the_hosts_own_is_told_how_to_override_them(simulate, host):
    placed, err = simulate({"hosts": [host]}, "--compare", "4.conf", "8.conf")
    assert placed == [8, 8]
    assert [line for line in err.splitlines() if "ratio" in line] == [
        "cpu_allocation_ratio = 8 does not apply to 1 of 1 hosts, as a host's own ratio wins. "
        "To override those, give --ratio VCPU=8."
    ]

    placed, err = simulate([host], "--ratio", "VCPU=8", config="8.conf")
    assert (placed, "ratio" in err) == ([16], False)


def test_a_default_that_is_compared_with_the_hosts_own_ratio_is_told_too(simulate):
    _, err = simulate([FLAT | {"cpu_allocation_ratio": 8}], "--compare", "default.conf", "8.conf")
    assert "--ratio VCPU=4." in err


def test_nothing_is_said_where_no_ratio_is_set_or_the_configs_applies(simulate):
    assert "ratio" not in simulate([FLAT | {"cpu_allocation_ratio": 2}])[1]
    placed, err = simulate([FLAT], "--compare", "4.conf", "8.conf")
    assert (placed, "ratio" in err) == ([8, 16], False)


def test_a_ratio_also_overrides_the_config(simulate):
    assert simulate([FLAT], "--ratio", "vcpu=1.5", config="8.conf")[0] == [3]


def test_a_ratio_that_could_change_nothing_is_refused(simulate):
    placed, err = simulate([FLAT], "--ratio", "CPU=8")
    assert (placed, "--ratio: no host has CPU. They have " in err) == ([], True)

    pooled = {
        "inventories": {"DISK_GB": {"total": 100}},
        "placement_providers": [{}, {"supplies": [{"resource": "DISK_GB", "free": 100}]}],
    }
    placed, err = simulate([FLAT | pooled], "--ratio", "DISK_GB=2")
    assert (placed, "'a' has DISK_GB from other resource providers" in err) == ([], True)


@pytest.mark.parametrize(
    "ratio", ["VCPU", "VCPU=0", "VCPU=-1", "VCPU=nan", "VCPU=8:1", "VCPU=1e99"]
)
def test_a_ratio_is_a_positive_number(simulate, capsys, ratio):
    with pytest.raises(SystemExit, match="2"):
        simulate([FLAT], "--ratio", ratio)
    assert "argument --ratio: " in capsys.readouterr().err


@pytest.mark.parametrize("command", [("plan", "drain", "a"), ("survive",)])
def test_plans_too_tell_whose_ratio_wins_and_take_the_override(tmp_path, command):
    hosts = [running(x, instance(x, vcpus=8), vcpus=8, cpu_allocation_ratio=1) for x in "ab"]
    (tmp_path / "fleet").write_text(json.dumps(hosts))
    conf = write_config(tmp_path / "conf", {"DEFAULT": {"cpu_allocation_ratio": 2}})
    arguments = "--config-file", conf, *command, "--fleet", tmp_path / "fleet"
    status, _, err = manage(*arguments)
    assert (status, "--ratio VCPU=2." in err) == (1, True)
    status, _, err = manage(*arguments, "--ratio", "VCPU=2")
    assert (status, err) == (0, "")
