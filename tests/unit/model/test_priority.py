"""Long work stands aside for a call, but never for long."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from scheduler_worker.model import priority
from scheduler_worker.model.priority import Urgency
from tests.support.builders import Cloud
from tests.support.waiting import DEADLINE


@pytest.fixture
def thread():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def test_long_work_goes_on_only_when_the_call_has_ended(monkeypatch, thread):
    monkeypatch.setattr(priority, "_LONGEST_PRECEDENCE", 3600)
    monkeypatch.setattr(priority, "_SLICE_SECONDS", 0)
    done, has_begun = [], threading.Event()

    def work():
        for results in priority.in_slices(range(3)):
            done.extend(results)
            has_begun.set()

    with priority.precedence(Urgency.ONE_REQUEST):
        working = thread.submit(work)
        assert has_begun.wait(DEADLINE)
        with pytest.raises(TimeoutError):
            working.result(0.05)
        assert done == [0]
    working.result(DEADLINE)
    assert done == [0, 1, 2]


def test_a_call_that_waits_for_the_work_does_not_hold_it_up_for_ever(thread):
    with priority.precedence(Urgency.ONE_REQUEST):
        portions = thread.submit(list, priority.in_slices(range(60))).result(DEADLINE)
    assert [item for portion in portions for item in portion] == list(range(60))


def test_the_owner_of_the_cache_waits_for_no_call(monkeypatch, thread):
    monkeypatch.setattr(priority, "_LONGEST_PRECEDENCE", 3600)
    owner = Cloud().scheduler.owner
    with priority.precedence(Urgency.ONE_REQUEST):
        asking = thread.submit(owner.run, lambda cache, now: priority.give_way() or "done")
        assert asking.result(DEADLINE) == "done"


@pytest.mark.parametrize("ours", Urgency)
@pytest.mark.parametrize("theirs", Urgency)
def test_a_call_gives_way_only_to_a_more_urgent_one(monkeypatch, thread, ours, theirs):
    monkeypatch.setattr(priority, "_LONGEST_PRECEDENCE", 3600)

    def call():
        with priority.precedence(ours):
            priority.give_way()

    with priority.precedence(theirs):
        calling = thread.submit(call)
        done, _ = wait([calling], 0.05 if theirs > ours else DEADLINE)
        assert bool(done) == (theirs <= ours)
    calling.result(DEADLINE)


def test_the_most_urgent_call_takes_no_lock_to_give_way(monkeypatch):
    with priority.precedence(Urgency.ONE_REQUEST), monkeypatch.context() as patch:
        patch.setattr(priority, "_call_ended", None)
        priority.give_way()


def test_a_call_of_no_urgency_takes_no_lock_and_wakes_nobody(monkeypatch):
    monkeypatch.setattr(priority, "_call_ended", None)
    with priority.precedence(Urgency.NONE):
        priority.give_way()
