"""Holds on a worker process, through scheduler-manage and the client."""

import json
import urllib.request
from datetime import UTC, datetime, timedelta

import pytest

from scheduler_worker.client import Client, InvalidRequest, NoValidHost, Publisher
from scheduler_worker.cmd.manage.inputs.stacks import read_stack
from tests.support.builders import instance, new_uuids, running
from tests.support.manage import manage
from tests.support.servers import LOOPBACK, free_port
from tests.support.waiting import wait_until

STACK = """\ufeff
members:
  - {name: db, count: 2, vcpus: 2, ram: 3072}
  - {name: web, vcpus: 1, memory_mb: 1024, "hw:cpu_policy": shared}
rules:
  - {members: [db], policy: Anti_Affinity, scope: rack}
"""
LARGE = {"vcpus": 2, "memory_mb": 3072}


def host(name, *instances, **fields):
    return running(name, *instances, memory_mb=4096, labels={"rack": f"rack-{name}"}, **fields)


def test_every_command_knows_of_held_room(start_worker, transport_url, tmp_path):
    address = f"{LOOPBACK}:{free_port()}"
    worker = start_worker({"prometheus": {"listen": address}})

    def run(*arguments):
        return manage("--config-file", worker.config_path, *arguments)

    def as_json(*arguments):
        return json.loads(run(*arguments, "-f", "json").out)

    def is_short(count):
        metrics = urllib.request.urlopen(f"http://{address}/metrics").read().decode()
        return f'scheduler_worker_hold_slots{{state="short"}} {count}.0' in metrics

    with Client(transport_url) as client, Publisher(transport_url) as publisher:
        publisher.publish([host("a"), host("b"), host("c", instance("vm", **LARGE))])
        wait_until(lambda: client.status()["hosts"] == 3)
        (path := tmp_path / "stack.yaml").write_text(STACK)
        create = "hold", "create", "shop", "--stack", path, "--project", "p", "--until", "7d"
        assert as_json(*create, "--dry-run")["free"] == 3
        assert as_json("hold", "list") == []
        slots = as_json(*create)["slots"]
        assert [(x["member"], x["host"]) for x in slots[:2]] == [("db", "a"), ("db", "b")]
        assert "already" in run(*create).err
        flags = "--vcpus", 2, "--ram", 3072
        assert run("hold", "create", "more", *flags).status == 1

        (refused,) = new_uuids(1)
        with pytest.raises(NoValidHost) as refusal:
            client.select(instance_uuids=[refused], **LARGE)
        assert "shop" not in str(refusal.value)
        assert "hold shop" in run("why", refused).out
        assert "hold shop" in run("explain", *flags).out
        assert as_json("capacity", *flags)["held"] == 2
        assert as_json("host", "show", "a")["held"]["shop"]["MEMORY_MB"] >= 3072
        assert as_json("claim", "list") == []

        (export := tmp_path / "export.json").write_text(run("host", "export").out)
        (stuck,) = as_json("plan", "drain", "c", "--fleet", export)["stuck"]
        assert (stuck["instance"], "hold shop" in stuck["reason"]) == ("vm", True)
        drained = as_json("plan", "drain", "a")
        (stuck,) = drained["stuck"]
        assert stuck["reason"].startswith("hold shop would be short of a slot.")
        assert [row["homeless"] for row in as_json("survive")] == [0, 0, 1]
        wanted = LARGE | {"project_id": "p", "hints": {"hold": "shop"}}
        (requests := tmp_path / "requests.json").write_text(json.dumps([wanted] * 3))
        (result,) = as_json("simulate", export, requests)
        assert (result["placed"], result["refused"]) == (2, 1)

        publisher.publish([host("a", enabled=False)])
        wait_until(lambda: is_short(1))
        assert as_json("hold", "list")[0]["short"] == 1
        publisher.publish([host("c")])
        wait_until(lambda: is_short(0))
        assert {each.host for each in client.select(count=2, **wanted)} == {"b", "c"}
        assert as_json("hold", "show", "shop")["taken"] == 2
        assert [run("hold", "delete", "shop").status for _ in range(2)] == [0, 1]

        until = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
        client.create_hold("monday", vcpus=1, memory_mb=512, count=2, until=until)
        assert client.show_hold("monday")["until"] == until.isoformat()
        assert [(each["name"], each["free"]) for each in client.list_holds()] == [("monday", 2)]
        client.delete_hold("monday")
        with pytest.raises(InvalidRequest, match="member 'a': unknown keywords: cont"):
            client.create_hold("typo", stack={"members": [{"name": "a", "cont": 3}]})
        with pytest.raises(InvalidRequest, match="No hold is named"):
            client.show_hold("monday")


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("members: [", "line 1"),
        ("", "missing required field `members`"),
        ("members: []\nrules: []\nrules: []", "rules: is given twice"),
        ('{"members": [{"count": 4, "count": 1}]}', "count: is given twice"),
        ("members: []\nrule: []", "unknown field `rule`"),
        ("members: [{name: a, vcpus: 1}]", "member 1: memory_mb: is missing"),
        ("members: [{vcpus: 1, ram: 1}]", "member 1: name: is missing"),
        ("members: [{name: a, vcpus: 1, ram: 1, cuont: 2}]", "did you mean count"),
        ("members: [{name: a, vcpus: 1, ram: 1, colour: red}]", "unknown field 'colour'"),
    ],
)
def test_a_bad_stack_file_gets_a_clear_error(tmp_path, content, fault):
    (path := tmp_path / "stack.yaml").write_text(content)
    result = manage("hold", "create", "h", "--stack", path)
    assert (result.status, str(path) in result.err, fault in result.err) == (1, True, True), result


def test_a_stacks_values_are_read_as_typed(tmp_path):
    (path := tmp_path / "stack.yaml").write_text(
        "members: [{name: no, count: 010, vcpus: 1, ram: 1}]"
    )
    (member,) = read_stack(str(path))["members"]
    assert (member["name"], member["count"]) == ("no", 10)


def test_a_hold_is_changed_wholly_or_not_at_all(start_worker, transport_url):
    worker = start_worker()

    def set_hold(*flags):
        return manage("--config-file", worker.config_path, "hold", "set", "h", *flags, "-f", "json")

    with Client(transport_url) as client, Publisher(transport_url) as publisher:
        publisher.publish([host("a"), host("b")])
        wait_until(lambda: client.status()["hosts"] == 2)
        client.create_hold("h", **LARGE)

        grown = json.loads(set_hold("--count", "2", "--until", "2999-01-01").out)
        assert (grown["free"], grown["until"]) == (2, "2999-01-01T00:00:00+00:00")
        status, _, err = set_hold("--count", "3", "--until", "never")
        assert (status, "MEMORY_MB" in err) == (1, True)
        assert client.show_hold("h") == grown
        assert "--until, --count or both" in set_hold().err

        assert json.loads(set_hold("--until", "Never").out)["until"] is None
        assert client.set_hold("h", count=1)["free"] == 1


def test_the_slot_of_an_instance_whose_host_lists_none_is_freed_by_hand(
    start_worker, transport_url
):
    worker, (uuid,) = start_worker(), new_uuids(1)

    def forget():
        return manage("--config-file", worker.config_path, "instance", "forget", uuid)

    with Client(transport_url) as client, Publisher(transport_url) as publisher:
        publisher.publish({"host": "a", "memory_mb": 4096})
        wait_until(lambda: client.status()["hosts"] == 1)
        client.create_hold("h", **LARGE)
        client.select(instance_uuids=[uuid], hints={"hold": "h"}, **LARGE)

        assert (forget().status, client.show_hold("h")["free"]) == (0, 1)
        status, _, err = forget()
        assert (status, "has no record of instance" in err) == (1, True)
