"""`scheduler-manage config check`."""

import json

import pytest
from oslo_config import types

from scheduler_worker import conf
from scheduler_worker.bus.rpc import transport
from scheduler_worker.cmd.config_check import log_findings
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.service.configuration import load_configuration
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


SOLVER = (
    "[scheduler]\ndriver = solver_scheduler\n[solver_scheduler]\nscheduler_solver_constraints = "
    "ServerGroupAffinityConstraint, ServerGroupAntiAffinityConstraint\n"
)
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
    "no target for relief": ("[load]\nhot_percent = 30\ntarget_margin_percent = 30", "no target"),
    "a URL with no scheme": ("[load]\nprometheus_url = prometheus:9091", "must begin with http"),
    "a slip": ("[ledger]\nclaim_tll = 5", "did you mean claim_ttl?"),
    "capitals and hyphens": ("[filter_scheduler]\nHost-Subset-Size = 2", "mean host_subset_size?"),
    "a slip in another section": ("[scheduler]\nstale_aftr = 5", "or [host_cache] stale_after?"),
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
    "a bad value": ("[scheduler]\nmax_attempts = many", "[scheduler] max_attempts 'many' is not"),
    "a bad value by a former name": ("[DEFAULT]\nram_weight_multiplier = 1,5", "'1,5' is not"),
    "a bad value of the log's": ("[DEFAULT]\nuse_stderr = maybe", "use_stderr 'maybe' is not"),
    "a bad value of a flag": ("[DEFAULT]\ndebug = maybe", "[DEFAULT] debug 'maybe' is not valid"),
    "a bad value of the transport's": (
        "[oslo_messaging_rabbit]\nrabbit_quorum_queue = ture",
        "rabbit_quorum_queue 'ture' is not valid",
    ),
    "a slip in the transport's section": (
        "[oslo_messaging_rabbit]\nrabbit_quorum_queues = true\nkombu_reconnect_delay = 1",
        "did you mean rabbit_quorum_queue?",
    ),
    "an option given twice": (
        "[agent]\nlabels = rack:r7\nlabels = room:2\ntraits = CUSTOM_A\ntraits = CUSTOM_A\n"
        "[DEFAULT]\nreserved_huge_pages = node:7,size:4,count:1\nreserved_huge_pages =",
        "[agent] labels is given more than once",
    ),
    "labels with no comma": ("[agent]\nlabels = rack:r7 zone:east", "put a comma between"),
    "a label that is nearly the zone": (
        "[agent]\nlabels = url:http://a:1, Availability_Zone:west",
        "did you mean availability_zone?",
    ),
    "a bad CPU set": (
        "[compute]\ncpu_shared_set = 0-x\ncpu_dedicated_set = 900-999",
        "[compute] cpu_shared_set '0-x' is not a list",
    ),
    "a bad ledger": ("[ledger]\nconnection = postgres//u:p@x", "[ledger] connection is not a URL"),
    "a dollar sign": ("[agent]\ndisabled_reason = see $ticket", "write $$ for the sign itself"),
    "weighers under the solver": (
        f"{SOLVER}[filter_scheduler]\nweight_classes = RAMWeigher",
        "[filter_scheduler] weight_classes is ignored by the solver",
    ),
    "a multiplier under the solver": (
        f"{SOLVER}[DEFAULT]\nram_weight_multiplier = -1\n"
        "[filter_scheduler]\nsoft_affinity_weight_multiplier = 2",
        "[DEFAULT] ram_weight_multiplier is ignored by the solver",
    ),
    "a subset with no weighing": (
        "[scheduler]\ndriver = BaseScheduler\n[filter_scheduler]\nhost_subset_size = 3",
        "host_subset_size is ignored by base_scheduler",
    ),
    "costs with no solver": (
        "[solver_scheduler]\nscheduler_solver_costs = RamCost",
        "[scheduler] driver is not solver_scheduler",
    ),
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


def test_what_the_bridge_reads_of_an_old_nova_conf_draws_no_comment(check):
    database = "connection = mysql://nova@db/nova\nconnection_recycle_time = 10\nmax_retries = -1\n"
    assert not check(
        "[DEFAULT]\nservicegroup_driver = mc\nservice_down_time = 120\nreport_interval = 20\n"
        f"[database]\n{database}[api_database]\n{database}[cache]\nenabled = true\n"
        "[scheduler]\nquery_placement_for_availability_zone = true\n"
    )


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


@pytest.mark.parametrize(
    "before",
    [
        "",
        "debug = true\n",
        "rpc_response_timeout = 5\n",
        "report_interval = 5\n",
        "ram_allocation_ratio = 1\n",
    ],
)
def test_a_secret_on_an_indented_line_is_not_quoted(check, before):
    findings = check(f"[DEFAULT]\n{before}  connection = mysql://user:hunter2@db/\n")
    assert findings
    assert "hunter2" not in str(findings)


def test_an_empty_number_is_the_default(tmp_path):
    numbers = [
        (section, each.dest)
        for section, options in conf.list_opts()
        for each in options
        if isinstance(each.type, types.Number)
    ] + [
        ("DEFAULT", "rate_limit_burst"),
        ("DEFAULT", "rpc_response_timeout"),
        (transport.RABBIT, "rabbit_qos_prefetch_count"),
    ]

    def values(text):
        (path := tmp_path / "site.conf").write_text(text)
        loaded = conf.load(["--config-file", str(path)], transport.check_config)
        return {(s, name): (loaded if s == "DEFAULT" else loaded[s])[name] for s, name in numbers}

    emptied = values("".join(f"[{section}]\n{name} =\n" for section, name in numbers))
    assert emptied == values("")
    assert emptied["ledger", "claim_ttl"] == 300


@pytest.mark.parametrize("timeout", [9, 10])
def test_a_plug_in_that_may_outlast_the_wait_for_the_ledger(check, timeout):
    findings = check(f"[nova_plugins]\npython = /absent/python\ntimeout = {timeout}")
    assert ("timeout below [ledger] timeout" in str(findings)) == (timeout == 10)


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


def test_a_bad_value_is_named_with_the_file_that_wins(tmp_path, monkeypatch):
    for name, value in ("first", 60), ("second", "3m"):
        (tmp_path / f"{name}.conf").write_text(f"[host_cache]\nstale_after = {value}\n")
    monkeypatch.setenv("OS_SCHEDULER__MAX_ATTEMPTS", "0")
    with pytest.raises(ConfigError) as caught:
        conf.load(["--config-dir", str(tmp_path)])
    assert sorted(caught.value.faults) == [
        "[host_cache] stale_after: '3m' is not valid: write a number as in 1.5, with no unit "
        f"(in {tmp_path}/second.conf)",
        "[scheduler] max_attempts: '0' is not valid: Should be greater than or equal to 1 "
        "(in $OS_SCHEDULER__MAX_ATTEMPTS)",
    ]
    _, out, _ = manage("--config-dir", tmp_path, "config", "check", "-f", "value", "-c", "file")
    assert f"{tmp_path}/second.conf" in out.splitlines()


def test_other_commands_warn_but_leave_room_for_the_options_of_plug_ins(tmp_path):
    path = tmp_path / "site.conf"
    path.write_text(
        f"[DEFAULT]\nstate_path = {tmp_path}\n[ledger]\nclaim_tll = 5\n"
        "[filter_scheduler]\nsite_colour = red\n"
    )
    status, _, err = manage("--config-file", path, "db", "sync")
    assert status == 0
    assert err == f"Config check: {path}: [ledger] claim_tll: is ignored: did you mean claim_ttl?\n"


NEGATIVE = "[filter_scheduler]\naggregate_soft_affinity_weight_multiplier = -1\n"
DOUBTFUL = {
    "a negative multiplier": (NEGATIVE, "turns the policy into its opposite"),
    "a negative multiplier in the solver": (SOLVER + NEGATIVE, "turns the policy into its"),
    "half of exclusivity": (
        "[filter_scheduler]\nenabled_filters = ExclusivityFilter",
        "Without NoExclusivityFilter",
    ),
    "a filter that the solver leaves out": (
        SOLVER + "[filter_scheduler]\nenabled_filters = RamFilter",
        "RamFilter is in [filter_scheduler] enabled_filters",
    ),
}


@pytest.mark.parametrize(("text", "warning"), DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_warning_of_the_engine_is_shown_once(check, tmp_path, caplog, text, warning):
    assert sum(warning in finding for finding in check(text)) == 1

    options = conf.load(["--config-file", str(tmp_path / "nova.conf")])
    caplog.clear()
    log_findings(options, load_configuration(options).engine)
    assert caplog.text.count(warning) == 1
