"""When the items of callers that wait together are sent, and in which batches."""

import queue
import threading

import pytest

from scheduler_worker.service.nova import batcher
from tests.support.waiting import DEADLINE


class Service:
    """Each call lasts until the test ends it."""

    def __init__(self):
        self._calls, self.ends = queue.SimpleQueue(), []

    def send(self, items):
        self.ends.append(end := threading.Event())
        self._calls.put(("".join(items), end.set))
        assert end.wait(DEADLINE)
        return "".join(items)

    def next_call(self):
        return self._calls.get(timeout=DEADLINE)


@pytest.fixture
def service(monkeypatch):
    for name in "GATHER_SECONDS", "CONFLICT_SECONDS":
        monkeypatch.setattr(batcher, name, DEADLINE)
    service = Service()
    yield service
    for end in service.ends:
        end.set()


def test_items_gather_only_while_every_lane_is_taken(service):
    batches = batcher.Batcher(service.send, lanes=2)
    batches.submit("a")
    first, end_first = service.next_call()
    batches.submit("b")
    second, _ = service.next_call()
    outcomes = [batches.submit(item) for item in "cde"]
    end_first()
    third, end_third = service.next_call()
    end_third()
    assert (first, second, third) == ("a", "b", "cde")
    assert [outcome.result() for outcome in outcomes] == ["cde"] * 3


def test_a_batch_waits_for_one_that_has_any_of_its_keys_though_a_lane_is_free(service):
    batches = batcher.Batcher(service.send, lanes=3, fits=lambda item, others: item != "z")
    batches.submit("a", ["host"])
    _, end_first = service.next_call()
    batches.submit("b", ["host"])
    batches.submit("z", ["another host"])
    assert service.next_call()[0] == "z"
    end_first()
    assert service.next_call()[0] == "b"


def test_a_call_that_hangs_holds_up_the_next_only_for_a_while(service, monkeypatch):
    for name in "GATHER_SECONDS", "CONFLICT_SECONDS":
        monkeypatch.setattr(batcher, name, 0.01)
    batches = batcher.Batcher(service.send, lanes=1)
    for item in "ab":
        batches.submit(item, ["host"])
        assert service.next_call()[0] == item
