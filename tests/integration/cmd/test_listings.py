"""The listings and the what-if questions, put to a worker that has 600 hosts."""

import contextlib
import json

import pytest

from scheduler_worker.client import NoValidHost
from scheduler_worker.cmd.manage.workers import Workers
from tests.support import made_up_cloud as cloud
from tests.support.manage import manage
from tests.support.rabbitmq import RabbitMQ
from tests.support.site import Site
from tests.support.waiting import wait_until

HOSTS = cloud.made_up_cloud(600)
MEDIUM = "--vcpus", 4, "--ram", 8192
# Each listing has the end of its last line, and its number of rows in all and for the rack r02.
LISTINGS = {
    "host list": ("of the disk.", 600, 20),
    "aggregate list": ("2 aggregates, of 600 hosts.", 2, 1),
    "claim list": ("3 open claims, on 2 hosts.", 3, 1),
    "hold list": ("2 holds. Slots: 3 free, 0 taken, 0 short.", 2, 1),
    "group list": ("Broken: payments-db. See `plan repair`.", 201, 8),
    "history list": ("4 decisions: 2 placed, 2 refused.", 4, 1),
    "maintenance list": ("2 runs. Not finished: all, one.", 2, 1),
    "survive --scope rack": ("which may have changed.", 30, 1),
}


@pytest.fixture(scope="module")
def run(shared_server, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(shared_server(RabbitMQ).virtual_host())
        site = Site(url, tmp_path_factory.mktemp("site"), stack)
        site.options["host_cache"] |= {"stale_after": 3600}
        site.options["ledger"] = {"claim_ttl": 3600}
        site.options["load"] = {"stale_after": 3600}
        site.hosts(*HOSTS)
        site.worker()
        with Workers(site.conf(), 60, "scheduler") as workers:
            _fill(workers)
        (config,) = site.conf().config_file
        yield lambda *words: manage("--config-file", config, *words)


def _fill(workers):
    wait_until(lambda: workers.status()["hosts"] == len(HOSTS))
    names, small = [each["host"] for each in HOSTS], {"vcpus": 2, "memory_mb": 4096}
    workers.store_aggregate({"name": "all", "hosts": names, "metadata": {"ssd": "true"}})
    workers.store_aggregate({"name": "one", "hosts": names[:1], "metadata": {}})
    workers.select(**small, force_hosts=["cn-0021"])
    workers.select(**small, force_hosts=["cn-0003"], count=2)
    for uuid, gigabytes in ("huge", 340), ("never", 2048):
        with pytest.raises(NoValidHost):
            workers.select(vcpus=8, memory_mb=1024 * gigabytes, instance_uuids=[uuid])
    workers.create_hold("here", **small, force_hosts=["cn-0022"], count=2, project_id="a" * 32)
    workers.create_hold("there", **small, force_hosts=["cn-0599"])
    workers.take_turn("me", "a test", None)
    for name, hosts in ("all", names), ("one", names[:1]):
        workers.create_maintenance("me", name, hosts, [])
    workers.end_turn("me")


def as_json(run, *words):
    return json.loads(run(*words, "-f", "json").out)


@pytest.mark.parametrize("command", LISTINGS)
def test_a_listing_fits_ends_with_a_summary_and_takes_where(run, command, monkeypatch):
    (ending, rows, rows_in_rack), words = LISTINGS[command], command.split()
    for columns, most in ("", 120), ("80", 80):
        monkeypatch.setenv("COLUMNS", columns)
        out = run(*words).out
        assert max(map(len, out.splitlines())) <= most
        assert " ".join(out.split()).endswith(ending)
    assert len(as_json(run, *words)) == rows
    assert len(as_json(run, *words, "--where", "rack=r02")) == rows_in_rack
    status, _, err = run(*words, "--where", "rak=r02")
    assert status == 1
    assert err.endswith("No host has rak=r02. Did you mean 'rack' for 'rak'?\n")


def test_the_list_of_hosts_says_what_is_held_and_why_a_host_is_not_up(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    lines = {x.split()[0]: " ".join(x.split()) for x in run("host", "list").out.splitlines() if x}
    assert lines["host"] == "host state zone rack vms cpu ram disk load held why not up"
    assert lines[cloud.DISABLED].endswith("disabled east r01 18 53% 41% 20% 17% replacing a fan")
    assert lines["cn-0022"].endswith("% 8 GiB")
    assert lines["600"] == "600 hosts: 597 up, 1 disabled, 1 down, 1 stale."


def test_the_json_of_hosts_keeps_its_keys_in_their_order(run):
    (row,) = as_json(run, "host", "list", "--where", "state=down", "--where", "ssd=true")
    earlier = "host nodename state zones instances vcpus_used vcpus_limit ram_used ram_limit"
    assert list(row)[:13] == [*earlier.split(), "disk_used", "disk_limit", "report_age", "load"]
    assert (row["host"], row["why_not_up"]) == (cloud.DOWN, "nova-compute is down")


def test_a_table_is_sorted_by_a_heading_or_by_a_key(run):
    fullest = max(HOSTS, key=lambda x: x["memory_mb_used"] / x["memory_mb"])["host"]
    for name in "ram", "ram_used_percent":
        out = run("host", "list", "--sort-column", name, "--sort-descending").out
        assert out.splitlines()[1].startswith(fullest)


def test_the_hosts_of_a_run_can_be_narrowed(run):
    words = "maintenance", "show", "all", "--where", "zone=west", "--where", "state=waiting"
    assert run(*words).out.endswith("0 of 200 hosts are done; 200 waiting.\n")


def test_a_what_if_starts_from_what_the_worker_counts(run):
    now = as_json(run, "capacity", *MEDIUM)["instances"]
    more = as_json(run, "capacity", *MEDIUM, "--add-hosts", 10, "--like", "cn-0001")
    # Such a host has 192 vCPUs and 384 GiB.
    assert (more["before"], more["instances"]) == (now, now + 10 * 48)


def test_a_refusal_can_be_explained_on_another_fleet_and_given_room(run):
    assert as_json(run, "explain", "--refused", "huge")["never_fits"] is None
    bought = as_json(run, "explain", "--refused", "huge", "--add-hosts", 1, "--like", "cn-0001")
    assert bought["selected"] == ["cn-0001-new-1"]
    plan = as_json(run, "plan", "room", "--refused", "huge")
    assert (bool(plan["moves"]), plan["stuck"]) == (True, [])

    never = "It needs 2,048 GiB of RAM. No host has more than 1,024 GiB, even when empty."
    assert never in run("explain", "--refused", "never").out
    status, out, _ = run("plan", "room", "--refused", "never")
    assert (status, f"No move would help. {never}" in out) == (1, True)
    status, _, err = run("plan", "room", "--refused", "other")
    assert (status, "no refusal of other" in err) == (1, True)


def test_requests_can_be_replayed_on_the_live_fleet(run, tmp_path):
    (tmp_path / "requests.csv").write_text("vcpus,ram\n8,900000\n")
    for flags, placed in ((), 0), (("--add-hosts", 1, "--like", "cn-0041"), 1):
        (row,) = as_json(run, "simulate", tmp_path / "requests.csv", *flags)
        assert row["placed"] == placed


def test_where_takes_the_words_that_the_product_shows(run):
    hot = [x["host"] for x in HOSTS if x["load"]["cpu"] > 0.8 * x["vcpus"]]
    assert [x["host"] for x in as_json(run, "host", "list", "--where", "hot=yes")] == hot
    assert len(as_json(run, "host", "list", "--where", "state=Down")) == 1
    assert [x["id"] for x in as_json(run, "group", "list", "--where", "kept=no")] == ["payments-db"]


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("host list --where state=donw", 1, "state=donw: give one of up,"),
        ("host list --where hot=jes", 1, "hot=jes: give one of yes, no,"),
        ("history list --where outcome=refuse", 1, "give one of placed, refused, failed."),
        ("maintenance show all --where state=faild", 1, "state=faild: give one of"),
        ("host list --where zone=south", 0, "=south. One has, for example, west."),
    ],
)
def test_a_mistyped_value_does_not_pass_for_good_news(run, command, status, message):
    result = run(*command.split())
    assert (result.status, message in result.err) == (status, True), result


def test_a_proper_value_that_no_row_has_is_no_mistake(run):
    assert run("host", "list", "--where", "overfull=yes") == (0, "No hosts.\n", "")
    assert run("history", "list", "--where", "outcome=failed") == (0, "No decisions.\n", "")


def test_a_boot_that_is_under_way_is_not_homeless(run):
    assert [x["homeless"] for x in as_json(run, "survive", "--where", "host=cn-0003")] == [0]


def test_a_what_if_under_another_config_than_the_workers_says_so(run, tmp_path):
    question = "capacity", *MEDIUM, "--ratio", "VCPU=6"
    assert "your config files" not in run(*question).err
    (tmp_path / "own.conf").write_text(
        "[filter_scheduler]\nenabled_filters = ComputeFilter, RamFilter"
    )
    err = run("--config-file", tmp_path / "own.conf", *question).err
    assert "Only the worker has ComputeCapabilitiesFilter" in err
    assert "Only your files have RamFilter." in err
