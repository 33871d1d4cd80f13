"""What is kept of a decision, and what happens when the database cannot keep it."""

import contextlib
import json
import sqlite3
import time
from unittest import mock

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from scheduler_worker.planning.explain.explanation import explain
from scheduler_worker.service.api.nova_api import request_in
from scheduler_worker.service.history.recorder import History
from scheduler_worker.service.observers import Observers
from scheduler_worker.service.select import Selector
from scheduler_worker.state.draft import Draft
from scheduler_worker.storage.history import backlog
from scheduler_worker.storage.history.archive import Query
from tests.support import wire
from tests.support.builders import Clock, Cloud, Service, new_uuids, report

FLEET = [report(f"cn-{n}", memory_mb=4096 + 512 * n, vcpus=16 - n) for n in range(7)]
RECORDED = sorted(
    path.stem
    for path in wire.DIRECTORY.glob("*.json")
    if '"method": "select_destinations"' in path.read_text()
)


class Recorded(Cloud):
    def __init__(self, url, *reports, **sections):
        config = {"ledger": {"connection": url, "timeout": 0.1}} | sections
        super().__init__(*reports, config=config, clock=Clock(time.time()))
        self.registry = CollectorRegistry()
        self.history = History(self.conf, self.registry, self.scheduler)

    def send(self, request=None, through=None, **fields):
        """Returns the first instance."""
        request = request or self.request(**fields)
        self.clock.now += 0.001
        selector = Selector(
            self.scheduler,
            Service.of(self.scheduler).upkeep,
            Observers(self.selector.observers.journal, self.history),
        )
        with (
            contextlib.suppress(NoValidHost),
            mock.patch.object(self.scheduler, "select", through or self.scheduler.select),
        ):
            selector.select(request)
        return request.instance_uuids[0]

    def listed(self, **query):
        return [each["instance_uuids"][0] for each in self.history.page(Query(**query))]

    def dropped(self):
        return self.registry.get_sample_value("scheduler_worker_history_dropped_total")


@pytest.fixture
def recorded(tmp_path):
    with contextlib.ExitStack() as stack:

        def make(*reports, url=f"sqlite:///{tmp_path}/ledger.db", **sections):
            cloud = Recorded(url, *reports, **sections)
            stack.callback(cloud.history.close)
            return cloud

        yield make


@pytest.mark.parametrize("driver", ["filter_scheduler", "solver_scheduler", "base_scheduler"])
@pytest.mark.parametrize(("count", "memory_mb"), [(1, 1024), (3, 1024), (1, 7000), (1, 9000)])
def test_a_decision_is_kept_as_explain_showed_it(recorded, driver, count, memory_mb):
    cloud = recorded(*FLEET, scheduler={"driver": driver})
    for _ in range(2):  # the second builds on the kept ranking of the first
        request = cloud.request(count, alternates=True, memory_mb=memory_mb)
        shown = plain(explain(cloud.scheduler.engine, Draft(cloud.cache, cloud.clock()), request))
        cloud.send(request)

        (kept,) = plain(cloud.history.about(request.instance_uuids[-1]))

        assert kept["outcome"] == ("refused" if shown["refusal"] else "placed")
        assert kept["reason"] == shown["refusal"]
        for name in "selected", "steps", "ranking":
            assert kept[name] == shown[name]


@pytest.mark.parametrize("name", RECORDED)
def test_a_request_of_nova_reads_back_the_same(recorded, name):
    cloud = recorded()
    request = request_in(wire.arguments(name), cloud.reader, wire.context(name))

    again = cloud.history.refused_request(cloud.send(request), cloud.reader)

    incidental = {"nova_spec": None, "context": None, "request_id": None, "is_anonymous": False}
    assert replace(again, **incidental) == replace(request, **incidental)


def test_no_secret_is_kept(recorded):
    cloud, arguments = recorded(*FLEET), wire.arguments("cold_migrate")
    spec = wire.fields(arguments["spec_obj"])
    cell = wire.fields(wire.fields(spec["requested_destination"])["cell"])
    cell |= {"transport_url": "rabbit://u:SECRET@mq", "database_connection": "mysql://SECRET"}
    wire.fields(spec["image"])["direct_url"] = "swift://SECRET"
    spec["system_metadata"] = {"password_0": "SECRET"}
    spec["metadata"] = {"admin_pass": "SECRET", "vnf_instance_id": "vnf-1"}
    spec["admin_password"] = "SECRET"
    context = wire.context("cold_migrate") | {"auth_token": "SECRET"}
    request = cloud.reader.read(arguments["spec_obj"], context=context)

    def broken(request):
        raise KeyError("SECRET")

    cloud.send(request)
    with pytest.raises(KeyError):
        cloud.send(request, through=broken)

    kept = cloud.history.about(context["request_id"])
    assert {each["outcome"] for each in kept} == {"placed", "failed"}
    assert kept[0]["spec"]["metadata"] == {"vnf_instance_id": "vnf-1"}
    assert "SECRET" not in json.dumps(kept)


def test_each_database_finds_pages_and_purges(recorded, database_url):
    cloud = recorded(*FLEET, url=database_url, ledger={"connection": database_url})
    archive = cloud.history.archive
    for _ in range(2):
        archive.migrate()
    odd = cloud.send(uuids=["Ünï\x00code " * 20], project_id="Shop")
    refused = cloud.send(memory_mb=99_999, project_id="shop")
    placed = [cloud.send() for _ in range(4)]

    assert [len(cloud.history.about(name)) for name in (odd, odd.lower(), "")] == [1, 0, 0]
    assert cloud.listed(project="shop") == cloud.listed(outcome="refused") == [refused]
    assert cloud.listed(since=cloud.clock() - 0.0015) == placed[2:]
    marker = cloud.history.page(Query(limit=2))[-1]["marker"]
    assert cloud.listed(marker=marker) == placed

    archive.delete(archive.older_than(cloud.clock() - 0.0005))
    assert cloud.listed() == placed[3:]
    with archive.reading() as connection:
        assert connection.exec_driver_sql("SELECT * FROM scheduler_decision_names").all()[1:] == []


@pytest.mark.parametrize(("option", "value"), [("max_decisions", 1), ("keep_days", 1)])
def test_the_options_bound_it(recorded, option, value):
    cloud = recorded(*FLEET, history={option: value})
    cloud.clock.now -= 86_500
    cloud.send()
    cloud.clock.now += 200
    recent = cloud.send()
    cloud.history.keep_up()
    assert cloud.listed() == [recent]


@pytest.mark.parametrize("option", ["max_decisions", "keep_days"])
def test_zero_turns_it_off(recorded, tmp_path, option):
    cloud = recorded(*FLEET, history={option: 0})
    uuid = cloud.send()
    cloud.history.keep_up()
    assert cloud.history.about(uuid) == cloud.listed() == list(tmp_path.iterdir()) == []


def test_a_stuck_database_costs_history_and_no_decision(recorded, tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_WAITING_BYTES", 0)
    cloud = recorded(*FLEET)
    cloud.history.keep_up()
    with contextlib.closing(sqlite3.connect(tmp_path / "ledger-history.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        cloud.send(), cloud.send()
        assert cloud.dropped() == 1  # as there was no room for it to wait
        cloud.history.keep_up()
        assert cloud.dropped() == 2

    kept = cloud.send()
    assert cloud.listed() == [kept]
    assert cloud.scheduler.status()["claims"] == 3


def test_a_server_without_the_tables_is_told_what_to_run(recorded, postgresql):
    cloud = recorded(*FLEET, url=postgresql.create_database())
    with pytest.raises(SchedulerUnavailable, match=r"history has no tables.*db sync"):
        cloud.history.about(cloud.send())
    assert cloud.dropped() == 1
    assert cloud.history.refused_request(new_uuids(1)[0], cloud.reader) is None


def test_a_ledger_in_memory_has_its_history_there(recorded):
    cloud = recorded(*FLEET, url="sqlite://")
    assert len(cloud.history.about(cloud.send())) == 1
