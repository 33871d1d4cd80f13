"""No caller holds up the others: not a large batch, a diagnosis, a listing or a slow question."""

import collections
import contextlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler_worker.bus.wire import reply
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.service import scheduler
from scheduler_worker.service.api.batch import BatchApi
from scheduler_worker.service.inspector import Inspector
from tests.support.builders import Cloud, new_uuids, report, spec
from tests.support.holds import Desk, member
from tests.support.waiting import wait_until

HUGE = {"vcpus": 99_999, "memory_mb": 1 << 24, "local_gb": 1 << 20}


@pytest.fixture
def database(tmp_path):
    """Another worker's connection to the ledger of the `worker` fixture."""
    connection = sqlite3.connect(tmp_path / "db", timeout=0, check_same_thread=False)
    with contextlib.closing(connection):
        yield connection


@contextlib.contextmanager
def busy_owner(cloud):
    is_free = threading.Event()
    cloud.scheduler.owner.post(lambda cache, now: is_free.wait())
    try:
        yield
    finally:
        is_free.set()


def test_a_single_call_does_not_wait_for_the_whole_of_a_batch():
    cloud = Cloud(*(report(f"h{n}", **HUGE) for n in range(20)))
    cloud.scheduler.sync()
    requests, queue = [cloud.request(10) for _ in range(1000)], cloud.scheduler.committer._queue

    with ThreadPoolExecutor(2) as callers, busy_owner(cloud):
        batch = callers.submit(cloud.scheduler.select_many, requests)
        wait_until(lambda: len(queue) == len(requests) - 1)  # The first has been taken.
        single = callers.submit(cloud.decide)
        wait_until(lambda: len(queue) == len(requests))

    assert single.result().open_claims == 20
    claims_before_each = [decision.open_claims for decision in batch.result()]
    assert claims_before_each == [0, 10, *range(21, 10_000, 10)]


def test_a_batch_that_gets_no_turn_fails_and_claims_nothing_later(monkeypatch):
    cloud, has_started, may_end = Cloud(report("a")), threading.Event(), threading.Event()
    committer = cloud.scheduler.committer

    with ThreadPoolExecutor(1) as callers:
        callers.submit(committer.run, lambda draft: has_started.set() or may_end.wait())
        has_started.wait()
        with monkeypatch.context() as patch:
            patch.setattr(committer, "_timeout", 0.01)
            outcomes = cloud.scheduler.select_many([cloud.request() for _ in range(3)])
        may_end.set()

    assert [type(each) for each in outcomes] == 3 * [SchedulerUnavailable]
    assert cloud.decide().open_claims == 0


@pytest.mark.parametrize(("room", "choices"), [(60_000, 3), (20_000, 2)])
def test_a_refused_request_leaves_its_room_in_the_reply_to_the_others(monkeypatch, room, choices):
    monkeypatch.setattr(reply, "MAX_REPLY_BYTES", room)
    cloud = Cloud(*map(report, "abcdefghijklmnop"))
    arguments = {"return_objects": True, "return_alternates": True}
    small = [arguments | {"spec_obj": spec(), "instance_uuids": [x]} for x in new_uuids(10)]
    hopeless = arguments | {"spec_obj": spec(vcpus=999), "instance_uuids": new_uuids(room // 2000)}

    refused, *placed = BatchApi(cloud.selector, cloud.reader).select_many({}, [hopeless, *small])

    assert refused["error"] == "NoValidHost"
    assert [len(each["selections"][0]) for each in placed] == 10 * [choices]
    assert reply.size_in_message([refused, *placed]) <= room


def test_a_refusal_is_diagnosed_with_the_ledger_unlocked(worker, database, monkeypatch):
    cloud = worker(report("a"))
    Desk(cloud.scheduler, cloud.reader).create("sale", member(count=16))
    in_the_way = scheduler.holds_in_the_way

    def diagnose_while_another_worker_writes(*arguments):
        database.executescript("BEGIN IMMEDIATE; ROLLBACK")
        return in_the_way(*arguments)

    monkeypatch.setattr(scheduler, "holds_in_the_way", diagnose_while_another_worker_writes)
    with pytest.raises(scheduler.RefusedDecision) as refusal:
        cloud.select()

    assert refusal.value.decision.holds == ("sale",)


def test_holds_are_listed_while_another_worker_has_the_ledger_locked(worker, database):
    cloud = worker(report("a"))
    desk = Desk(cloud.scheduler, cloud.reader)
    desk.create("sale", member())

    database.execute("BEGIN IMMEDIATE")

    assert desk.names() == ["sale"]


def test_no_plugin_object_runs_on_two_threads(monkeypatch):
    cloud, threads = Cloud(report("a", **HUGE)), collections.defaultdict(set)
    inspector, kind = Inspector(cloud.scheduler), type(cloud.scheduler.engine.filters[0])
    applies = kind.applies

    def note_thread(plugin, request):
        threads[plugin].add(threading.current_thread())
        return applies(plugin, request)

    monkeypatch.setattr(kind, "applies", note_thread)
    for count in 1, 11, 11:
        with ThreadPoolExecutor(1) as caller:
            assert caller.submit(inspector.explain, cloud.request(count)).result().fitting == count
            assert isinstance(caller.submit(cloud.decide, count).result(), Decision)

    assert [len(each) for each in threads.values()] == [1, 1]
