"""What an operator sees and does when a running worker meets a record that it cannot read."""

import contextlib
import sqlite3

import pytest

from scheduler_worker.client import Client, Publisher, SchedulerUnavailable
from tests.support.builders import report
from tests.support.manage import manage
from tests.support.waiting import wait_until

SMALL = {"vcpus": 1, "memory_mb": 1024}


def test_a_worker_names_the_record_and_goes_on_once_it_is_discarded(
    start_worker, transport_url, tmp_path
):
    worker = start_worker({"ledger": {"connection": f"sqlite:///{tmp_path}/ledger.sqlite"}})
    config = "--config-file", worker.config_path
    with Client(transport_url) as client, Publisher(transport_url) as publisher:
        publisher.publish([report("cn-1")])
        wait_until(client.list_hosts)
        client.select(**SMALL)
        (claim,) = client.list_claims()
        name = f"claim record {claim['id']!r}"
        with contextlib.closing(sqlite3.connect(tmp_path / "ledger.sqlite", timeout=60)) as ledger:
            ledger.executescript(
                "BEGIN IMMEDIATE; UPDATE scheduler_head SET sequence = sequence + 1;"
                "UPDATE scheduler_records SET body = '{', sequence = "
                "(SELECT sequence FROM scheduler_head) WHERE kind = 'claim'; COMMIT"
            )

        with pytest.raises(SchedulerUnavailable, match=name):
            client.select(**SMALL)
        worker.wait_for_log(name)
        wait_until(lambda: name in manage(*config, "status", "-f", "json").out, "status to say so")

        assert manage(*config, "db", "sync", "--discard-unreadable").status == 0

        assert client.select(**SMALL)[0].host == "cn-1"
        wait_until(lambda: manage(*config, "status").status == 0, "a healthy worker")
