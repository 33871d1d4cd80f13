"""A worker behind a bridge, which is played here by hand."""

import contextvars
import itertools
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


class Numbered:
    """Casts to a worker as a bridge does, each with the next number."""

    def __init__(self, cloud, name="ours"):
        self.api, self.name, self.numbers = FleetApi(cloud.scheduler), name, itertools.count()

    def context(self):
        return {"bridge": self.name, "cast_number": next(self.numbers)}

    def lose_a_cast(self):
        self.context()

    def beat(self, **fields):
        self.api.bridge_heartbeat(self.context(), {"interval": 0, "sender": self.name, **fields})


@pytest.mark.parametrize(
    ("heard_before", "has_lost_casts", "is_whole"),
    [("ours", False, True), ("ours", True, False), ("another", False, False)],
)
def test_a_round_counts_only_if_it_was_heard_from_its_start(heard_before, has_lost_casts, is_whole):
    cloud = Cloud()
    senders = {name: Numbered(cloud, name) for name in ("ours", "another")}
    senders[heard_before].beat()
    if has_lost_casts:
        senders["ours"].lose_a_cast()
    senders["ours"].beat(ends_round=True)
    cloud.scheduler.owner.wait_for_earlier_work()
    assert (cloud.scheduler.bridges.round_heard_at is not None) == is_whole


def test_a_heartbeat_after_changes_that_could_not_be_read_vouches_for_nothing(cloud):
    publisher = {"exchange": "nova", "topic": "scheduler-agent", "server": "bridge"}
    sender = Numbered(cloud)

    def answer(asker, asked_at):
        cloud.questions.append(asked_at)
        if len(cloud.questions) == 1:
            sender.api.update_reports(sender.context(), publisher, [{"host": "b", "digest": "?"}])
        sender.beat(answers={asker: asked_at}, ends_round=True)

    cloud.on_asking_bridges = answer
    cloud.scheduler.bridges.refresh(time.monotonic())
    assert len(cloud.questions) == 2
    assert list(cloud.scheduler.updates.changes.take_wanted().values()) == [{"b"}]


def test_after_a_lost_cast_no_refusal_is_given_until_a_whole_round_has_come(cloud):
    sender, needs = Numbered(cloud), []

    def answer(asker, asked_at):
        if not needs:
            sender.lose_a_cast()
        elif len(needs) == 2:
            cloud.report(report("a"))
            sender.beat(ends_round=True)
        sender.beat(answers={asker: asked_at})
        needs.append(cloud.scheduler.bridges.take_need_of_round())

    cloud.on_asking_bridges = answer
    assert cloud.select() == ["a"]
    assert needs == [True, False, False]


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
