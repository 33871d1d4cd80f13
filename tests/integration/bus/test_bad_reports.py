"""One bad report among good ones, on its way through a real broker to a worker process."""

import json
import math

import amqp
import numpy as np
import pytest

from scheduler_worker.client import InvalidRequest
from tests.support.builders import report
from tests.support.site import AS_JSON
from tests.support.waiting import wait_until

# By host: a field, its value as a sender in another language may write it, and the complaint.
FOREIGN = {
    "nan": ("vcpus", "NaN", "vcpus: Expected"),
    "overflow": ("memory_mb", "1e999", "memory_mb: Expected"),
    "surrogate": ("note", r'"\ud800"', "note: holds text that is not valid Unicode"),
    "digits": ("note", "-" + "9" * 4000, "note: has more than 400 digits"),
    "deep": ("note", '[{"a":' * 200 + "1" + "}]" * 200, "note.0.a.0: is nested more than"),
    "loud": ("inventories", json.dumps({"\x1b[2J\nFORGED": {}}), r"inventories.\x1b[2J\nFORGED"),
}


def deep_list():
    value = []
    for _ in range(5000):
        value = [value]
    return value


def test_the_neighbours_of_a_bad_report_arrive(start_worker, site):
    worker, client, channel = start_worker(), site.client(), site.channel()

    def expect(*hosts):
        wait_until(lambda: {*hosts} <= {each["host"] for each in client.list_hosts()}, hosts)

    for host, (field, text, complaint) in FOREIGN.items():
        reports = [report(f"before-{host}"), report(host, **{field: "?"}), report(f"after-{host}")]
        arguments = {"service_name": "compute", "host": "any", "capabilities": reports}
        message = {"method": "update_service_capabilities", "version": "2.4", "args": arguments}
        body = {"oslo.version": "2.0", "oslo.message": json.dumps(message).replace('"?"', text)}
        channel.basic_publish(amqp.Message(json.dumps(body), **AS_JSON), "scheduler-reports_fanout")
        expect(f"before-{host}", f"after-{host}")
        worker.wait_for_log(f"Dropped a report of host {host!r}: {complaint}")

    values = [math.nan, math.inf, "\ud800", 10**5000, deep_list(), np.int64(1), np.float64(1)]
    values += [{(1, 2): 3}, "x" * 2**20]
    bad = [report(f"bad-{number}", note=value) for number, value in enumerate(values)]
    with pytest.raises(InvalidRequest, match="Left out 11 of 13 reports") as caught:
        site.publisher().publish([report("first"), *bad, {"vcpus": 1}, None, report("last")])
    assert all(f"host '{each['host']}': " in str(caught.value) for each in bad)
    assert "report 11: must be a mapping with a host" in str(caught.value)
    expect("first", "last")

    assert client.status()["hosts"] == 2 * len(FOREIGN) + 2
    assert "\x1b" not in worker.log and "Traceback" not in worker.log
