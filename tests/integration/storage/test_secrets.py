"""A secret that a user puts in a request reaches no store, and its absence changes no answer."""

import contextlib
import json
import sqlite3
import zlib

import pytest

from scheduler_worker.client import NoValidHost
from tests.support.builders import instance, report, running
from tests.support.manage import manage
from tests.support.site import SMALL
from tests.support.waiting import wait_until

SECRET = "hunter2"
PAIRS = {
    "api_key": SECRET,
    "private_key": SECRET,
    "pwd": SECRET,
    "admin_pass": SECRET,
    "os_password": SECRET,
    "source": f"https://images.example.org/disk?token={SECRET}",
    "img_block_device_mapping": [{"connection_info": {"auth_password": SECRET}}],
}
# Only host "a" is kept for another tier, and only the image's own property says so.
REQUEST = {
    "hints": PAIRS | {"different_host": "db"},
    "image_properties": PAIRS | {"tier": "gold"},
    "spec": {
        "admin_password": SECRET,
        "metadata": PAIRS,
        "system_metadata": PAIRS,
        "pci_requests": {"requests": [], **PAIRS},
        "image": {"direct_url": PAIRS["source"]},
    },
}
FILTERS = ["ComputeFilter", "DifferentHostFilter", "AggregateImagePropertiesIsolation"]


def text_of_database(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        text = "\n".join(database.iterdump())
        if "history" in path.name:
            bodies = database.execute("SELECT body FROM scheduler_decisions")
            text += "".join(zlib.decompress(body).decode() for (body,) in bodies)
    return text


def test_no_store_has_a_secret_and_every_answer_is_as_it_was(
    start_worker, client, publisher, tmp_path
):
    worker = start_worker(
        {"DEFAULT": {"debug": True}, "filter_scheduler": {"enabled_filters": FILTERS}}
    )

    def output(*arguments):
        status, out, err = manage("--config-file", worker.config_path, *arguments)
        assert status == 0, err
        return out

    # The weighers would choose the hosts in this order.
    publisher.publish(
        [
            report("a", memory_mb=65_536),
            running("b", instance("db"), memory_mb=49_152),
            report("c", memory_mb=32_768),
            running("d", instance("web", entry={"image_properties": PAIRS}, **REQUEST)),
        ]
    )
    wait_until(lambda: client.status()["hosts"] == 4)
    output("aggregate", "set", "bronze", "--host", "a", "--property", "tier=bronze")
    hold = client.create_hold("sale", **SMALL, **REQUEST)
    fleet, requests = tmp_path / "fleet.json", tmp_path / "requests.jsonl"
    fleet.write_text(output("host", "export"))
    plan = output("plan", "drain", "d", "-f", "json")
    (placed,) = client.select(**SMALL, **REQUEST)
    with pytest.raises(NoValidHost):
        client.select(**SMALL, **REQUEST, ignore_hosts=["c", "d"], request_id="req-refused")
    wait_until(lambda: client.why("req-refused")["decisions"])
    requests.write_text(output("history", "export"))

    stores = {
        "the log": worker.log,
        "the ledger": text_of_database(worker.directory / "ledger.sqlite"),
        "the history": text_of_database(worker.directory / "ledger-history.sqlite"),
        "why": json.dumps(client.why(placed.instance_uuid)),
        "host export": fleet.read_text(),
        "host show": output("host", "show", "d", "-f", "json"),
        "history export": requests.read_text(),
        "a plan": plan,
    }
    assert [name for name, text in stores.items() if SECRET in text] == []

    assert placed.host == hold["slots"][0]["host"] == json.loads(plan)["moves"][0]["to"] == "c"
    (replay,) = json.loads(output("simulate", fleet, requests, "-f", "json"))
    assert (replay["placed"], replay["refused"]) == (1, 1)
