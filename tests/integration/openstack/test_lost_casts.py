"""A worker learns from the numbers of a bridge's casts that one has not arrived."""

import threading

from scheduler_worker.model.bridge import Heartbeat
from scheduler_worker.openstack.bridge.publisher import BridgePublisher
from tests.support.builders import report
from tests.support.waiting import wait_until


def test_a_worker_asks_for_a_round_when_a_cast_is_lost_and_its_connection_is_not(site, monkeypatch):
    worker, asked = site.worker(), threading.Event()
    bridges = worker.assembly.scheduler.bridges
    with BridgePublisher(worker.conf) as publisher:
        publisher.beat(Heartbeat(60, sender=publisher.id))
        publisher.publish(report("a"))
        publisher.beat(Heartbeat(60, sender=publisher.id, ends_round=True))
        wait_until(lambda: bridges.round_heard_at and worker.takes_calls)
        publisher.on_resync(asked.set)
        assert not asked.wait(1)

        with monkeypatch.context() as patch:
            patch.setattr("scheduler_worker.client.bus.fanout", lambda *args, **target: None)
            publisher.publish(report("b"))
        publisher.beat(Heartbeat(60, sender=publisher.id))
        assert asked.wait(10)
