"""A worker behind a bridge, which is played here by hand."""

import contextvars
import time

import pytest

from scheduler_worker.bus.rpc.arrival import arrived_at
from scheduler_worker.model import bridge
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from scheduler_worker.service.api.nova_api import SchedulerApi
from scheduler_worker.service.api.reports import FleetApi
from scheduler_worker.service.nova.claims import PlacementClaims
from tests.support.builders import Cloud, new_uuids, report
from tests.support.placement import Consumers

FULL = report("a", memory_mb_used=16384)


class Bridged(Cloud):
    def __init__(self, *reports, **more):
        super().__init__(*reports, **more)
        self.questions, self.news, self.silent_cells = [], [], []

    def beat(self, **answers):
        beat = {"interval": 0, "silent_cells": self.silent_cells, "answers": answers}
        FleetApi(self.scheduler).bridge_heartbeat({}, beat)

    def decide(self, *args, **fields):
        return self.selector.select(self.request(*args, **fields))

    def on_asking_bridges(self, asker, asked_at):
        self.questions.append(asked_at)
        self.report(*self.news)
        self.beat(**{asker: asked_at})


@pytest.fixture
def cloud():
    cloud = Bridged(FULL)
    cloud.beat()
    return cloud


def test_with_no_bridge_a_refusal_waits_for_nothing():
    cloud = Bridged(FULL)
    assert "MEMORY_MB" in cloud.refusal()
    assert not cloud.questions


def test_only_a_refusal_waits_for_a_refresh(cloud):
    assert "MEMORY_MB" in cloud.refusal()
    cloud.news = [report("a")]
    assert cloud.select() == cloud.select() == ["a"]
    assert len(cloud.questions) == 2


def test_calls_that_arrived_before_a_refresh_share_it(cloud):
    context = contextvars.copy_context()
    context.run(arrived_at.set, time.monotonic())
    for _ in range(3):
        context.run(cloud.refusal)
    assert len(cloud.questions) == 1


def test_the_answer_to_an_earlier_question_or_to_another_worker_does_not_count(cloud, monkeypatch):
    monkeypatch.setattr(bridge, "LEAST_SILENCE", 0.05)
    earlier = time.monotonic()
    cloud.on_asking_bridges = lambda asker, at: cloud.beat(**{asker: earlier, "other": at})
    with pytest.raises(SchedulerUnavailable, match="no fresh news"):
        cloud.select()


@pytest.mark.parametrize(("cell", "error"), [(None, SchedulerUnavailable), ("up", NoValidHost)])
def test_a_silent_cell_is_an_outage_to_the_requests_that_could_use_it(cloud, cell, error):
    cloud.silent_cells = ["down"]
    with pytest.raises(error):
        cloud.select(requested_destination=cell and {"cell": {"uuid": cell}})


def test_a_change_to_an_aggregate_is_followed_into_placement_before_the_next_decision():
    cloud = Bridged(*(report(name, placement_zones=["east"]) for name in "ab"))
    cloud.beat()
    cloud.news = [report("a", placement_zones=[])]
    aggregate = {"name": "east", "hosts": ["b"], "metadata": {"availability_zone": "east"}}
    SchedulerApi(cloud.scheduler, None, None, False).update_aggregates({}, [aggregate])

    assert cloud.select(availability_zone="east") == ["b"]


@pytest.mark.parametrize(
    ("heard_before", "has_lost_casts", "is_whole"),
    [("ours", False, True), ("ours", True, False), ("another", False, False)],
)
def test_a_round_counts_only_if_it_was_heard_from_its_start(heard_before, has_lost_casts, is_whole):
    scheduler = Cloud().scheduler
    scheduler.bridges.hear(bridge.Heartbeat(1, sender=heard_before))
    if has_lost_casts:
        scheduler.bridges.note_lost_casts()
    scheduler.bridges.hear(bridge.Heartbeat(1, sender="ours", ends_round=True))
    scheduler.owner.wait_for_earlier_work()
    assert (scheduler.bridges.round_heard_at is not None) == is_whole


def test_a_heartbeat_after_changes_that_could_not_be_read_vouches_for_nothing(cloud):
    publisher = {"exchange": "nova", "topic": "scheduler-agent", "server": "bridge"}
    api, bridges = FleetApi(cloud.scheduler), cloud.scheduler.bridges

    def answer(asker, asked_at):
        cloud.questions.append(asked_at)
        if is_first := len(cloud.questions) == 1:
            api.update_reports({}, publisher, [{"host": "b", "digest": "unknown"}])
        beat = {"interval": 0, "answers": {asker: asked_at}, "ends_round": is_first}
        api.bridge_heartbeat({}, beat)

    cloud.on_asking_bridges = answer
    bridges.refresh(time.monotonic())
    cloud.scheduler.owner.wait_for_earlier_work()
    assert len(cloud.questions) == 2 and bridges.round_heard_at is None
    assert list(cloud.scheduler.updates.changes.take_wanted().values()) == [{"b"}]


def test_a_refusal_does_not_rest_on_a_refresh_whose_reports_were_lost_with_the_connection(cloud):
    def answer(asker, asked_at):
        cloud.questions.append(asked_at)
        if len(cloud.questions) == 1:
            cloud.scheduler.bridges.note_lost_casts()
        else:
            cloud.report(report("a"))
        cloud.beat(**{asker: asked_at})

    cloud.on_asking_bridges = answer
    assert cloud.select() == ["a"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("summarised_at", "winner"), [("01:00", False), ("02:00", True)])
def test_a_summary_does_not_replace_what_a_running_bridge_reports(order, summarised_at, winner):
    detail = report("a", timestamp="2027-01-01T00:00:00Z")
    summary = report("a", timestamp=f"2027-01-01T00:{summarised_at}Z", is_summary=True)
    assert Cloud(*[detail, summary][::order]).node("a").report.is_summary == winner


def test_a_restarted_worker_misses_the_bridge_until_any_host_reports(tmp_path, monkeypatch):
    monkeypatch.setattr(bridge, "LEAST_SILENCE", 0)
    url = f"sqlite:///{tmp_path / 'ledger'}"
    first = Bridged(ledger_url=url)
    assert not first.scheduler.bridges.are_silent
    first.beat()
    first.scheduler.sync()

    second = Bridged(ledger_url=url)
    second.scheduler.sync()
    assert second.scheduler.bridges.are_silent
    with pytest.raises(SchedulerUnavailable):
        second.select()

    second.report(FULL)
    assert "MEMORY_MB" in second.refusal()


@pytest.mark.parametrize("is_asked_again", [False, True])
def test_a_claim_ends_with_its_allocation_unless_an_attempt_joins_meanwhile(is_asked_again):
    cloud, placement, [uuid] = Cloud(report("a", uuid="a")), Consumers(), new_uuids(1)
    claims, request = (
        PlacementClaims(cloud.conf, placement, cloud.scheduler),
        cloud.request(uuids=[uuid]),
    )
    claims.select(request)
    del placement.by_instance[uuid]
    if is_asked_again:
        placement.after_read[uuid] = lambda _: cloud.scheduler.select(request)

    for _ in range(2):
        claims.audit.run()
        assert cloud.cache.claims.open_count == is_asked_again
