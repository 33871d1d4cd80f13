"""The history of worker processes, through scheduler-manage and the client."""

import contextlib
import json
import random

import pytest

from scheduler_worker.client import Group, NoValidHost, Publisher, SchedulerUnavailable
from scheduler_worker.storage.ledger import Ledger
from tests.support.builders import new_uuids, report
from tests.support.manage import manage
from tests.support.processes import write_config
from tests.support.waiting import wait_until

FLEET = [report(f"cn-{n}", memory_mb=4096 + 1024 * n) for n in range(6)]
SMALL = {"vcpus": 1, "memory_mb": 1024}


@pytest.fixture
def publish(transport_url, client):
    def publish(fleet):
        with Publisher(transport_url) as publisher:
            publisher.publish(fleet)
        wait_until(lambda: client.status()["hosts"] == len(fleet))

    return publish


def built(claims):
    for host in FLEET:
        own = [claim for claim in claims if claim["host"] == host["host"]]
        used = {f"{name}_used": sum(each[name] for each in own) for name in SMALL}
        yield host | used | {"instances": [each["instance_uuid"] for each in own]}


def test_decisions_outlive_a_killed_worker_and_its_fleet(start_worker, client, publish, tmp_path):
    worker = start_worker()

    def run(*arguments):
        return manage("--config-file", worker.config_path, *arguments)

    def as_json(*arguments):
        return json.loads(run(*arguments, "-f", "json").out)

    publish(FLEET)
    (tmp_path / "fleet.json").write_text(run("host", "export").out)
    then = client.explain(**SMALL)
    (placed,) = client.select(**SMALL, request_id="req-small", project_id="shop")
    (refused,) = new_uuids(1)
    with pytest.raises(NoValidHost):
        client.select(vcpus=1, memory_mb=20_000, instance_uuids=[refused])
    rng, counts = random.Random(1), {"placed": 1, "refused": 1}
    for turn in range(30):
        if turn == 5:  # builds weigh against a host until it reports them
            publish(list(built(client.list_claims())))
            wait_until(lambda: not client.status()["claims"])
        request = {"vcpus": 1, "memory_mb": rng.choice([512, 2048]), "count": rng.choice([1, 3])}
        outcome, group = "refused", rng.choice([None, Group("apart", "anti-affinity")])
        with contextlib.suppress(NoValidHost):
            client.select(**request, group=group)
            outcome = "placed"
        counts[outcome] += request["count"]
    wait_until(lambda: len(as_json("history", "list")) == 32)
    worker.kill()
    worker.start()
    publish([report("new", memory_mb=32_768)])

    for name in placed.instance_uuid, "req-small":
        (decision,) = as_json("why", name)["decisions"]
        assert client.why(name) == {"decisions": [decision]}
        assert (decision["outcome"], decision["reason"]) == ("placed", None)
        assert all(decision[key] == then[key] for key in ("selected", "steps", "ranking"))
    assert "\nPlaced on cn-5.\n" in run("why", "req-small").out
    assert "\nRefused: There are not enough hosts" in run("why", refused).out
    status, out, err = run("why", "req-other", "-f", "json")
    assert (status, json.loads(out), err[:11]) == (1, {"decisions": []}, "No decision")

    assert as_json("explain", "--refused", refused)["selected"] == ["new"]
    assert as_json("explain", "--instance", refused)["selected"] == ["new"]
    assert as_json("explain", "--instance", refused, "--count", 1, "--vcpus", 99)["refusal"]
    assert "history has no request" in run("explain", "--instance", "other").err

    (row,) = as_json("history", "list", "--project", "shop", "--since", "1h")
    assert row["request_id"] == "req-small"
    assert len(as_json("history", "list", "--since", row["time"][:10])) == 32
    assert as_json("history", "list", "--since", "2999-01-01T00:00+01:00") == []
    assert as_json("history", "list", "--outcome", "refused")[0]["instance_uuids"] == [refused]

    (tmp_path / "requests.jsonl").write_text(run("history", "export").out)
    files = tmp_path / "fleet.json", tmp_path / "requests.jsonl"
    _, out, err = run("--quiet", "simulate", *files, "-f", "json")
    (replay,) = json.loads(out)
    assert (replay | counts, replay["first_refused_line"], err) == (replay, 2, "")
    assert min(counts.values()) > 10


def test_a_worker_decides_without_the_historys_tables_and_records_after_db_sync(
    postgresql, start_worker, client, publish, tmp_path
):
    config = {"ledger": {"connection": postgresql.create_database()}}
    sync = "--config-file", write_config(tmp_path / "db.conf", config), "db", "sync"
    Ledger(config["ledger"]["connection"]).migrate()
    worker = start_worker(config)
    publish(FLEET)

    (unrecorded,) = client.select(**SMALL)
    with pytest.raises(SchedulerUnavailable, match="db sync"):
        client.why(unrecorded.instance_uuid)
    assert manage("--config-file", worker.config_path, "status").status == 0

    assert manage(*sync).status == 0
    (recorded,) = client.select(**SMALL)
    wait_until(lambda: client.why(recorded.instance_uuid)["decisions"])
