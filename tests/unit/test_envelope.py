"""Each short cut in decoding a message gives what oslo.messaging's own decoding gives."""

import json
import math

import pytest
from oslo_messaging._drivers.common import deserialize_msg, serialize_msg

from scheduler_worker.rpc.endpoints.reports import ReportApi
from scheduler_worker.rpc.message import read_message
from tests.support import wire
from tests.support.builders import Cloud, report


def body_of(message):
    return json.dumps(serialize_msg(message)).encode()


def cast_of(reports, **fields):
    arguments = {"service_name": "compute", "host": "sender", "capabilities": reports}
    return {"method": "update_service_capabilities", "version": "2.4", "args": arguments, **fields}


def many_reports():
    return [report(f"h{number}", note="x" * 500) for number in range(100)]


@pytest.mark.parametrize("wrap", [body_of, json.dumps])
def test_a_recorded_call_is_read_with_or_without_an_envelope(wrap):
    sent = wire.load("boot")["request"]
    message = read_message(wrap(sent))
    assert (message.args, message.context) == (sent["args"], wire.context("boot"))


def test_a_long_cast_is_decoded_one_report_at_a_time():
    message = read_message(body_of(cast_of(many_reports(), _unique_id="id")))
    reports = message.args["capabilities"]
    assert (message.version, message.unique_id, message.is_call) == ("2.4", "id", False)
    assert [next(reports), *reports] == many_reports()


def test_a_long_call_is_still_a_call():
    body = body_of(cast_of(many_reports(), _msg_id="id", _reply_q="queue"))
    message = read_message(body)
    assert message.is_call
    assert message.args == deserialize_msg(json.loads(body))["args"]


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize(
    "fault", [{"vcpus": math.nan}, {"vcpus": "OVERFLOW"}, {"vcpus": 10**30}, {"note": "\ud800"}]
)
def test_what_strict_json_lacks_spoils_only_its_own_report(count, fault, caplog):
    reports, cloud = many_reports()[:count], Cloud()
    reports[1] |= fault
    message = read_message(body_of(cast_of(reports)).replace(b'\\"OVERFLOW\\"', b"1e999"))

    ReportApi(cloud.scheduler).update_service_capabilities({}, **message.args)

    assert len(cloud.cache.fleet) == count - 1
    assert "Dropped a report of host 'h1'" in caplog.text
