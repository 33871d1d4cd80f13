"""Whatever a publisher leaves out, the worker must end up with the whole report."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler_worker.bus.wire.changes import Address, ChangeReader, ChangeWriter, Entry, Outgoing
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_REPORT_BYTES
from scheduler_worker.model.parsing import parse
from tests.support.builders import instance, report
from tests.support.hardware import cell

ONE, OTHER = (Address("nova", "scheduler-agent", name) for name in ("one", "other"))
UUIDS = st.sampled_from("abcd")
ENTRIES = UUIDS | st.builds(instance, UUIDS, st.sampled_from([512, 1024]))
CHOICES = {
    "timestamp": ["2027-01-01T00:00:00+00:00", "2027-01-01T00:01:00+00:00"],
    "load": [{"cpu": 1}, {"cpu": 2, "instances": {"a": 1}}, {"cpu": "bad"}],
    "memory_mb_used": [0, 512, None],
    "numa_cells": [[cell(0)], [cell(0), cell(1)], None],
    "pci_device_pools": [[{"count": 1}], []],
    "traits": [["A"], ["A", "B"], ["NOVA_VERSION_60"]],
    "cpu_info": [{"arch": "x86_64"}, '{"arch": "aarch64"}'],
    "nova_conductor_version": [66],
    "hypervisor_hostname": ["node", ""],
    "note": ["unknown"],
}
FIELDS = st.fixed_dictionaries(
    {},
    optional={name: st.sampled_from(values) for name, values in CHOICES.items()}
    | {"instances": st.none() | st.lists(ENTRIES, max_size=4)},
)


class Writer(ChangeWriter):
    def write(self, report):
        return super().write(Outgoing.of(report))


def read(reader, entry, sender=ONE):
    return reader.read(parse(json.loads(json.dumps(entry)), Entry, ""), sender)


@given(st.lists(st.tuples(st.sampled_from([ONE, OTHER]), FIELDS, st.booleans()), max_size=8))
def test_each_report_of_two_publishers_is_read_as_if_it_had_been_sent_whole(series):
    reader, writers, fields = ChangeReader(), {ONE: Writer(), OTHER: Writer()}, {}
    for sender, changed, builds_on_the_last in series:
        fields = fields | changed if builds_on_the_last else changed
        whole = {"host": "a", "memory_mb": 4096, **fields}
        assert read(reader, writers[sender].write(whole), sender) == read_report(whole, None)


def busy_host(*more):
    guests = [instance(f"vm-{number}") for number in range(30)]
    return report("a", instances=[*guests, *more], numa_cells=[cell(0)], traits=["A"])


def test_only_what_has_changed_is_sent():
    writer = Writer()
    writer.write(busy_host(instance("gone")))
    changes = writer.write(busy_host(instance("new")))
    assert (changes["report"]["instances"], changes["left"]) == ([instance("new")], ["gone"])
    assert not {"numa_cells", "traits"} & changes["report"].keys()
    still_so = writer.write(busy_host(instance("new")) | {"timestamp": "2027-01-01T00:00:00Z"})
    assert still_so.keys() == {"host", "digest", "timestamp"}


@pytest.mark.parametrize(
    "later", [busy_host(), busy_host(instance("new"))], ids=["same", "changed"]
)
def test_nothing_is_made_of_a_report_that_was_lost_until_it_is_sent_whole(later):
    writer, reader = Writer(), ChangeReader()
    writer.write(busy_host())
    assert read(reader, writer.write(later)) is None
    assert writer.forget({"a"}) and not writer.forget({"a", "b"})
    assert read(reader, writer.write(later)) == read_report(later, None)


def test_a_replaced_report_is_kept_only_while_another_publisher_builds_on_it():
    one, other, reader = Writer(), Writer(), ChangeReader()
    read(reader, one.write(busy_host()), ONE)
    read(reader, other.write(busy_host()), OTHER)
    still_so = other.write(busy_host())
    read(reader, one.write(busy_host("new")), ONE)
    assert read(reader, still_so, OTHER)
    read(reader, other.write(busy_host("newer")), OTHER)
    assert read(reader, still_so, OTHER) is None


def test_a_report_that_cannot_be_sent_is_not_built_on():
    writer, reader = Writer(), ChangeReader()
    read(reader, writer.write(busy_host()))
    with pytest.raises(InvalidRequest, match="finite"):
        writer.write(busy_host("new") | {"vcpus": math.nan})
    assert "new" in read(reader, writer.write(busy_host("new"))).instances


def test_a_publisher_and_a_worker_agree_to_the_byte_on_which_report_is_too_large():
    fields = {"host": "a", "timestamp": "2027-01-01T00:00:00Z", "load": {"cpu": 1}, "note": ""}
    room = MAX_REPORT_BYTES - len(json.dumps(fields, separators=(",", ":")))
    for check in Outgoing.of, lambda whole: read_report(whole, None):
        check(fields | {"note": "x" * room})
        with pytest.raises(InvalidRequest, match=f"{MAX_REPORT_BYTES + 1} bytes is over"):
            check(fields | {"note": "x" * (room + 1)})


def test_a_load_that_no_message_can_carry_is_named():
    with pytest.raises(InvalidRequest, match=r"^load\.cpu: is not a finite number"):
        Outgoing.of({"host": "a", "load": {"cpu": math.nan}})


@pytest.mark.parametrize("fault", [{"vcpus": -1}, {"timestamp": "noon", "vcpus": 2}])
def test_a_report_that_workers_drop_is_not_built_on(fault):
    writer, reader = Writer(), ChangeReader()
    read(reader, writer.write(busy_host()))
    for _ in range(2):
        with pytest.raises(InvalidRequest, match=next(iter(fault))):
            read(reader, writer.write(busy_host("new") | fault))
    assert "new" in read(reader, writer.write(busy_host("new"))).instances
