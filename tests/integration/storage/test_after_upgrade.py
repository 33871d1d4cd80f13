"""What earlier releases promised still holds once their ledgers and files are opened.

tests/support/write_dumps.py shows what is in them.
"""

import json

import pytest

from scheduler_worker.cmd.manage.applying import _read_plan
from tests.support.builders import Clock, Cloud, group
from tests.support.dumps import CONFIG, Dump
from tests.support.holds import Desk, hint
from tests.support.manage import manage
from tests.support.old_release import FIRST_RELEASE, SECOND_RELEASE
from tests.support.processes import write_config

of_each_release = pytest.mark.parametrize("commit", [FIRST_RELEASE, SECOND_RELEASE])
DB = {"vcpus": 2, "memory_mb": 2048, "root_gb": 0}


@pytest.fixture
def commit():
    return SECOND_RELEASE


@pytest.fixture
def dump(commit):
    return Dump(commit)


@pytest.fixture
def reports(dump):
    return {each["host"]: each for each in dump.json("host-export.json")["hosts"]}


@pytest.fixture
def host_of(reports):
    """The first release exported only the UUID of each instance."""
    listed = ((each, host) for host in reports for each in reports[host]["instances"])
    return {each if isinstance(each, str) else each["uuid"]: host for each, host in listed}


@pytest.fixture
def cloud(dump, reports, tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.sqlite"
    dump.load_into(url)
    clock = Clock(dump.json("host-export.json")["taken_at"])
    cloud = Cloud(*reports.values(), config=CONFIG, ledger_url=url, clock=clock)
    cloud.wait(1)
    return cloud


@pytest.fixture
def on_export(dump, tmp_path):
    """Runs scheduler-manage with the dump's options, and returns its JSON."""
    config = write_config(tmp_path / "worker.conf", CONFIG)

    def run(*arguments):
        result = manage("--config-file", config, *arguments, "-f", "json")
        assert result.out, result.err
        return json.loads(result.out)

    return run


def hosts_in_racks_of(reports, *hosts):
    racks = {name: each.get("labels", {}).get("rack") for name, each in reports.items()}
    return {name for name, rack in racks.items() if rack in map(racks.get, hosts)}


@of_each_release
def test_anti_affine_members_are_still_avoided(cloud, reports, host_of):
    def closed_to(id):
        member = group("anti-affinity", id)
        return set(cloud.passing()) - set(cloud.passing(instance_group=member))

    open_hosts = set(cloud.passing())
    assert closed_to("apart") == {host_of["apart-0"], host_of["apart-1"]}
    racks = hosts_in_racks_of(reports, host_of["racks-0"], host_of["racks-1"])
    assert closed_to("racks") - {"spare"} == racks & open_hosts


@of_each_release
def test_placement_rules_still_hold(cloud, host_of):
    def passing(rule):
        hints = {"valet_groups": [rule], "service_instance_id": ["shop"]}
        return cloud.passing(scheduler_hints=hints)

    assert not {host_of["billing"], host_of["vault"]} & set(cloud.passing())
    assert host_of["billing"] in passing("billing")
    assert host_of["vault"] not in passing("billing")
    assert host_of["vault"] in passing("vault")
    assert set(cloud.passing()) - set(passing("spread")) == {host_of["spread"]}


@of_each_release
def test_aggregates_host_types_and_open_claims_are_still_there(cloud):
    # Of the aggregate's two hosts, cn-1 belongs to an exclusive group.
    assert cloud.passing(extra_specs={"aggregate_instance_extra_specs:ssd": "true"}) == ["cn-2"]
    assert cloud.node("spare").host_type == "gv"
    assert len(cloud.scheduler.release(["building"])) == 1


def test_holds_show_as_they_did(cloud, dump):
    desk = Desk(cloud.scheduler, cloud.reader)

    assert sorted(desk.names()) == ["grouped", "plain", "shop"]
    for before in dump.json("hold-show.json"):
        now = desk.show(before["name"])
        assert {key: now[key] for key in before} == before


def test_a_taken_slot_is_still_taken_and_a_free_one_can_be(cloud, dump):
    (shop,) = (hold for hold in dump.json("hold-show.json") if hold["name"] == "shop")
    free = [x["node"] for x in shop["slots"] if (x["member"], x["state"]) == ("db", "free")]

    assert cloud.select(**DB, **hint("shop", "db")) == free
    assert "shop" in cloud.refusal(**DB, **hint("shop", "db"))


@pytest.mark.parametrize(("moving", "staying"), [("db-0", "db-1"), ("old-0", "old-1")])
def test_a_stacks_rule_still_binds_a_move(cloud, reports, host_of, moving, staying):
    """The hold of the second pair was deleted before the upgrade."""
    allowed = set(cloud.passing(**DB))
    forbidden = hosts_in_racks_of(reports, host_of[staying])
    assert allowed & forbidden

    assert cloud.refusal(uuids=[moving], ignore_hosts=sorted(reports.keys() - forbidden), **DB)
    assert cloud.select(uuids=[moving], ignore_hosts=[host_of[moving]], **DB)


@of_each_release
def test_an_old_export_still_has_its_groups(dump, on_export):
    listed = on_export("group", "list", "--fleet", dump.directory / "host-export.json")

    groups = {each["id"]: (each["scope"], each["members"]) for each in listed}
    assert (groups["apart"], groups["racks"]) == (("host", 2), ("rack", 2))


def test_an_old_history_export_still_replays(dump, on_export):
    files = dump.directory / "host-export.json", dump.directory / "history-export.jsonl"

    (replay,) = on_export("simulate", *files)

    assert (replay["placed"], replay["refused"]) == (14, 1)


def test_an_old_plan_still_opens(dump):
    saved = dump.json("plan.json")["moves"]

    plan = _read_plan(str(dump.directory / "plan.json"))

    assert saved
    assert [(x.instance, x.target) for x in plan.moves] == [(x["instance"], x["to"]) for x in saved]
