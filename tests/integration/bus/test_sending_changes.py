"""A publisher that sends only changes, and workers that lack what they build on."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler_worker.client import SchedulerUnavailable
from tests.support.builders import instance, report
from tests.support.waiting import DEADLINE, wait_until

# These workers ask no host for its report when they start.
DEAF = {"host_cache": {"warmup_time": 0, "resync_topics": "nobody"}}


class Fleet:
    def __init__(self, site, *reports):
        self.reports, self.publisher, self.times_asked = list(reports), site.publisher(), 0
        self.publisher.on_resync(self._answer)

    def publish(self):
        self.publisher.publish(self.reports)

    def _answer(self):
        self.times_asked += 1
        self.publish()


def instances_by_host(client):
    return {each["host"]: each["instances"] for each in client.list_hosts()}


def test_a_worker_asks_once_for_the_reports_that_it_missed_and_then_follows_changes(site):
    fleet = Fleet(site, report("a", instances=[instance("old")]), report("b", instances=[]))
    fleet.publish()
    site.worker(**DEAF)
    client = site.client()
    fleet.reports[0]["instances"].append(instance("new"))
    fleet.publish()
    wait_until(lambda: instances_by_host(client) == {"a": 2, "b": 0})

    fleet.reports[1]["instances"].append(fleet.reports[0]["instances"].pop())
    fleet.publish()
    wait_until(lambda: instances_by_host(client) == {"a": 1, "b": 1})
    assert fleet.times_asked == 1


def test_a_host_is_heard_again_after_a_bad_report_or_its_removal(site):
    site.worker(**DEAF)
    client, fleet = site.client(), Fleet(site, report("a", instances=["old"], vcpus=-1))
    fleet.publish()
    fleet.reports[0]["vcpus"] = 8
    fleet.publish()
    wait_until(lambda: instances_by_host(client) == {"a": 1})

    fleet.publisher.remove_nodes([("a", "a")])
    wait_until(lambda: not instances_by_host(client))
    fleet.publish()
    wait_until(lambda: instances_by_host(client) == {"a": 1})
    assert not fleet.times_asked


def test_a_generator_may_wait_for_another_thread_that_publishes_and_reuse_its_dict(site):
    site.worker(**DEAF)
    client, publisher = site.client(), Fleet(site).publisher

    def inventory():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(publisher.publish, report("a", instances=[])).result(DEADLINE)
        reused = report("b", instances=["one"])
        yield reused
        reused["host"] = "c"
        reused["instances"].append("two")
        yield reused

    publisher.publish(inventory())
    wait_until(lambda: instances_by_host(client) == {"a": 0, "b": 1, "c": 2})


def test_changes_that_could_not_be_sent_are_not_built_on(site, monkeypatch):
    site.worker(**DEAF)
    client, fleet = site.client(), Fleet(site, report("a", instances=[]))
    fleet.publish()
    fleet.reports[0]["instances"] = ["new"]

    def fail(*arguments, **target):
        raise SchedulerUnavailable("The broker is down.")

    with monkeypatch.context() as patch, pytest.raises(SchedulerUnavailable):
        patch.setattr("scheduler_worker.client.bus.fanout", fail)
        fleet.publish()
    fleet.publish()
    wait_until(lambda: instances_by_host(client) == {"a": 1})
    assert not fleet.times_asked
