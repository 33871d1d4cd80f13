"""`scheduler-manage config check`."""

import json

import pytest

from tests.support.manage import manage


@pytest.fixture
def check(tmp_path):
    def run(text):
        path = tmp_path / "nova.conf"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        status, out, _ = manage("--config-file", path, "config", "check", "-f", "json")
        findings = [f"{each['option']} {each['problem']}".strip() for each in json.loads(out)]
        assert status == (1 if findings else 0)
        return findings

    return run


IGNORED = {
    "max_attempts beside the filters": (
        "[filter_scheduler]\nmax_attempts = 5",
        "[filter_scheduler] max_attempts is ignored in this section: "
        "move it to [scheduler] max_attempts",
    ),
    "host_subset_size under [scheduler]": (
        "[scheduler]\nhost_subset_size = 4",
        "move it to [filter_scheduler] host_subset_size",
    ),
    "scheduler spelt schedule": ("[schedule]\nmax_attempts = 5", "section is spelt [scheduler]"),
    "a hyphen in the section": (
        "[filter-scheduler]\nenabled_filter = X",
        "did you mean [filter_scheduler] enabled_filters?",
    ),
    "a slip": ("[ledger]\nclaim_tll = 5", "did you mean claim_ttl?"),
    "capitals and hyphens": ("[filter_scheduler]\nHost-Subset-Size = 2", "mean host_subset_size?"),
    "a slip in another section": ("[scheduler]\nstale_aftr = 5", "mean [host_cache] stale_after?"),
    "a slip in [DEFAULT]": ("[DEFAULT]\nram_alocation_ratio = 2", "mean ram_allocation_ratio?"),
    "[default]": ("[default]\nram_allocation_ratio = 2", "the section is spelt [DEFAULT]"),
    "in one of Nova's sections": ("[libvirt]\nenabled_filters = X", "[filter_scheduler] enabled"),
    "an old name in the new section": (
        "[filter_scheduler]\nscheduler_default_filters = X",
        "move it to [filter_scheduler] enabled_filters",
    ),
    "no such option": ("[host_cache]\ncolour = red", "this scheduler has no such option"),
    "a comment after a value": ("[scheduler]\ntopic = trial  # for now", "takes the comment"),
    "an indented option": (
        "[DEFAULT]\nmy_ip = ::1\n  ram_allocation_ratio = 2",
        "[DEFAULT] my_ip takes the indented ram_allocation_ratio below",
    ),
    "a byte-order mark": ("\ufeff[DEFAULT]\n", "nova.conf, line 1: starts with a byte-order mark"),
    "another encoding": (
        b"[DEFAULT]\n" + 3000 * b"# filler\n" + b"# K\xf6ln\n",
        "nova.conf, line 3002: is not valid in the locale's encoding",
    ),
    "a bad value": ("[scheduler]\nmax_attempts = many", "[scheduler] max_attempts"),
    "a bad address": ("[prometheus]\nlisten = 9100", "'9100' is not host:port"),
    "an unknown weigher": (
        "[filter_scheduler]\nweight_classes = all_weighers,RamWeigher",
        "did you mean RAMWeigher?",
    ),
    "a group filter left out": (
        "[filter_scheduler]\nenabled_filters = ServerGroupAffinityFilter",
        "anti-affinity, so their requests fail: enable ServerGroupAntiAffinityFilter",
    ),
}


@pytest.mark.parametrize(("text", "expected"), IGNORED.values(), ids=IGNORED)
def test_finding(check, text, expected):
    (finding,) = check(text)
    assert expected in finding


def test_the_rest_of_a_nova_conf_draws_no_comment(check):
    assert not check(
        "[DEFAULT]\nscheduler_max_attempts = 3\ninitial_ram_allocation_ratio = 1\nmy_ip = ::1\n"
        "[conductor]\nworkers = 4\n[database]\nconnection = x\n[placement]\nregion_name = one\n"
        "[cinder]\nauth_type = password\ntimeout = 1\n[pci]\ndevice_spec = {}\n"
        "[SCHEDULER]\nworkers = 2\n[neutron]\npassword = a #b\n"
    )


def test_every_kind_of_finding_is_made_in_one_run_and_no_value_is_quoted(check):
    findings = check(
        "[scheduler]\nmax_attempts = 0\nconnection = mysql://user:secret@db\n"
        "[filter_scheduler]\nenabled_filters = Nonesuch\n"
    )
    assert len(findings) == 3
    assert "secret" not in str(findings)


@pytest.mark.parametrize("before", ["", "report_interval = 5\n", "ram_allocation_ratio = 1\n"])
def test_a_secret_on_an_indented_line_is_not_quoted(check, before):
    findings = check(f"[DEFAULT]\n{before}  connection = mysql://user:hunter2@db/\n")
    assert findings
    assert "hunter2" not in str(findings)


def test_a_placement_rule_that_nothing_enforces(check, tmp_path):
    rules = tmp_path / "rules.json"
    rules.write_text('[{"name": "apart", "type": "diversity", "level": "rack"}]')
    assert check(f"[dynamic_aggregates]\nrules_file = {rules}") == [
        "nothing enforces the rule 'apart': enable a filter for diversity"
    ]


def test_a_directory_is_checked_and_the_file_named(tmp_path):
    (tmp_path / "10-late.conf").write_text("[schedule]\ntopic = x\n")
    status, out, _ = manage(
        "--config-dir", tmp_path, "config", "check", "-f", "value", "-c", "file"
    )
    assert (status, out) == (1, f"{tmp_path / '10-late.conf'}\n")


def test_a_missing_file_is_a_finding(tmp_path):
    status, out, _ = manage("--config-file", tmp_path / "absent.conf", "config", "check")
    assert status == 1
    assert "absent.conf" in out
