"""Drafts, the transaction that waiting calls share, and catching up."""

import contextlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from scheduler_worker.model import priority
from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.priority import Urgency
from scheduler_worker.model.records import Claim
from scheduler_worker.model.usage import Usage
from scheduler_worker.service import committer
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.charges import Charges
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.aggregate_index import AggregateIndex
from scheduler_worker.storage.ledger import store
from tests.support.builders import Cloud, report
from tests.support.waiting import wait_until


def claim(name, cloud):
    now = cloud.clock()
    return Claim(name, name, "a", "a", now, now + 60, Usage({"MEMORY_MB": 1024}))


def gigabytes(cloud):
    return cloud.node("a").resource_usage()["MEMORY_MB"].used / 1024


@pytest.fixture
def database(tmp_path):
    connection = sqlite3.connect(tmp_path / "db", timeout=0, check_same_thread=False)
    with contextlib.closing(connection):
        yield connection


def test_a_draft_rolls_back_to_a_savepoint_and_saves_only_what_it_keeps():
    cloud = Cloud(report("a"))
    one, two, three = (claim(name, cloud) for name in "123")
    with Draft(cloud.cache, cloud.clock()) as draft:
        draft.add([one])
        savepoint = draft.savepoint()
        draft.remove([one])
        draft.add([two, three])
        assert gigabytes(cloud) == 2
        draft.roll_back(savepoint)
        assert not cloud.cache.records.unsaved
        draft.keep()
        draft.add([two])

    assert gigabytes(cloud) == 1
    assert cloud.cache.records.take_unsaved() == {(Claim, "1"): one}


@pytest.mark.parametrize(("admit_seconds", "commits"), [(3600, 1), (0, 4)])
def test_waiting_calls_share_a_transaction_and_one_fails_alone(
    worker, database, monkeypatch, admit_seconds, commits
):
    monkeypatch.setattr(committer, "ADMIT_SECONDS", admit_seconds)
    monkeypatch.setattr(committer, "LINGER_SECONDS", 3600)
    cloud = worker(report("a"))
    cloud.scheduler.sync()
    is_free = threading.Event()
    owner = cloud.scheduler.owner
    owner.post(lambda cache, now: is_free.wait())
    # The committer calls this once it has taken the first job from the queue.
    owner.wait_for_earlier_work = took_one = mock.Mock(wraps=owner.wait_for_earlier_work)

    with ThreadPoolExecutor(5) as callers:
        calls = [callers.submit(cloud.select, count) for count in (1, 1, 17, 1, 1)]
        wait_until(lambda: took_one.called)
        wait_until(lambda: len(cloud.scheduler.committer._queue) == len(calls) - 1)
        assert cloud.scheduler.status()["hosts"] == 1  # it does not wait for the owner
        is_free.set()

    assert isinstance(calls.pop(2).exception(), NoValidHost)
    assert [call.result() for call in calls] == 4 * [["a"]]
    assert gigabytes(cloud) == 4
    stored = database.execute("SELECT count(*), count(DISTINCT sequence) FROM scheduler_records")
    assert stored.fetchone() == (4, commits)


def test_a_caller_has_its_answer_before_the_rest_of_a_batch_has_run(monkeypatch):
    monkeypatch.setattr(committer, "ADMIT_SECONDS", 3600)
    monkeypatch.setattr(committer, "LINGER_SECONDS", 0)
    transactions, single = Cloud().scheduler.committer, committer.Job(lambda draft: "answer")
    batch = [
        committer.Job(lambda draft: transactions._submit([single])),
        committer.Job(lambda draft: None),
        committer.Job(lambda draft: single.outcome.get_nowait()),
    ]
    assert transactions.run_each(batch)[-1] == "answer"


@pytest.mark.parametrize(
    ("under_way", "commits"), [(Urgency.ONE_REQUEST, 3), (Urgency.MANY_REQUESTS, 1)]
)
def test_a_batch_steps_aside_for_a_single_call_that_has_yet_to_queue_its_job(
    worker, database, monkeypatch, under_way, commits
):
    monkeypatch.setattr(committer, "ADMIT_SECONDS", 3600)
    monkeypatch.setattr(committer, "STEP_ASIDE_SECONDS", 0)
    monkeypatch.setattr(priority, "_LONGEST_PRECEDENCE", 3600)
    cloud = worker(report("a"))
    cloud.scheduler.sync()

    with priority.precedence(under_way):
        cloud.scheduler.select_many([cloud.request() for _ in range(3)])

    stored = database.execute("SELECT count(*), count(DISTINCT sequence) FROM scheduler_records")
    assert stored.fetchone() == (3, commits)


@pytest.mark.parametrize("backlog", ["a start", "many records", "large records"])
def test_a_long_catch_up_leaves_the_ledger_to_other_workers(worker, database, monkeypatch, backlog):
    monkeypatch.setattr(store, "BRIEF_RECORDS", 5)
    monkeypatch.setattr(store, "BRIEF_BYTES", 10_000)
    busy, behind = worker(report("a")), worker(report("a"))
    if backlog != "a start":
        behind.scheduler.sync()
    if backlog == "large records":
        busy.aggregate("all", map(str, range(5000)))
    busy.select(10 if backlog == "many records" else 1)
    absorb, taken_in = HostCache.absorb, []

    def absorb_with_the_ledger_free(cache, update, now):
        if update.changes:
            database.executescript("BEGIN IMMEDIATE; ROLLBACK")
            taken_in.extend(update.changes)
        absorb(cache, update, now)

    monkeypatch.setattr(HostCache, "absorb", absorb_with_the_ledger_free)
    behind.select()

    assert len(taken_in) == len(list(busy.cache.records))
    assert gigabytes(behind) == gigabytes(busy) + 1


def spy_on(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or method(*given))
    return calls


def test_many_claims_of_one_node_are_read_or_ended_with_at_most_one_count_of_it(
    worker, monkeypatch
):
    first, second = worker(report("a")), worker(report("a"))
    first.select(10)
    counts = spy_on(monkeypatch, Charges, "recount")

    second.scheduler.sync()
    assert (gigabytes(second), len(counts)) == (10, 0)

    first.clock.now += first.conf.ledger.claim_ttl + 1
    first.scheduler.sync()
    assert (gigabytes(first), len(counts)) == (0, 1)


def test_a_nodes_aggregates_are_looked_up_once_however_many_arrive(monkeypatch):
    look_ups = spy_on(monkeypatch, AggregateIndex, "listing")
    cloud = Cloud(report("a"))
    look_ups.clear()

    for number in range(10):
        cloud.aggregate(f"all-{number}", ["a"])

    assert (len(cloud.node("a").aggregates), len(look_ups)) == (10, 1)
