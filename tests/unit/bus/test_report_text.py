"""Reports are parsed only in part at first. The result must be the same as parsing them whole."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler_worker.bus.wire.message import read_message
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_REPORT_BYTES
from tests.support.builders import instance, report
from tests.support.hardware import cell

UUIDS = st.sampled_from(["a", "b", "c", "d"])
ENTRIES = UUIDS | st.builds(instance, UUIDS, st.sampled_from([512, 1024]))


def cast(capabilities):
    arguments = {"service_name": "compute", "host": "a", "capabilities": capabilities}
    return {"method": "update_service_capabilities", "version": "2.4", "args": arguments}


def from_text(given, earlier=None, **style):
    message = read_message(json.dumps(cast(given), **style))
    listings = {earlier.key: earlier.instances} if earlier and earlier.instances else {}
    return read_report(message["args"]["capabilities"], None, listings)


@given(st.lists(st.lists(ENTRIES, max_size=5), max_size=5), st.sampled_from([None, 2]))
def test_each_report_of_a_series_is_read_as_it_would_be_alone(listings, indent):
    latest = None
    for entries in listings:
        sent = report("a", instances=[instance("first"), *entries], numa_cells=[cell(0)])
        latest = from_text(sent, latest, indent=indent)
        assert latest == read_report(sent, None)


def test_only_new_entries_are_read(monkeypatch):
    earlier = from_text(report("a", instances=[instance("old"), instance("resized")]))
    read = []
    monkeypatch.setattr(
        "scheduler_worker.bus.wire.instances.read_instance",
        lambda entry: read.append(entry.uuid) or (entry.uuid, None),
    )
    entries = [instance("new"), instance("old"), instance("resized", 2048)]
    from_text(report("a", instances=entries), earlier)
    assert read == ["new", "resized"]


@pytest.mark.parametrize(
    "fields",
    [
        {"instances": [instance("old"), {"uuid": 3}]},
        {"instances": [instance("old"), instance("new", vcpus=-1)]},
        {"instances": [instance("new", hints=json.loads('{"a":' * 100 + "1" + "}" * 100))]},
        {"instances": [instance("new", hints={"a": "x" * MAX_REPORT_BYTES})]},
        {"instances": {"uuid": "new"}},
        {"numa_cells": [{"id": "first"}]},
        {"numa_cells": 2},
    ],
    ids=["uuid", "request", "depth", "size", "no list", "cell", "no cells"],
)
def test_a_bad_report_is_refused_in_the_same_words(fields):
    earlier = from_text(report("a", instances=[instance("old")]))
    with pytest.raises(InvalidRequest) as whole:
        read_report(report("a", **fields), None)
    with pytest.raises(InvalidRequest) as in_part:
        from_text(report("a", **fields), earlier)
    assert str(in_part.value) == str(whole.value)


@pytest.mark.parametrize(
    "message",
    [
        cast([3, report("a")]),
        cast(None),
        {"method": "update_service_capabilities"},
        {"method": "why", "args": {"instance_uuid": "update_service_capabilities"}},
    ],
)
def test_any_other_message_is_parsed_whole(message):
    assert read_message(json.dumps(message)) == message
