"""A worker process, its callers and its hosts on each release of RabbitMQ."""

import pytest

from scheduler_worker.client import Client, Publisher
from tests.support.builders import load_conf, report
from tests.support.rabbitmq import QUEUE_TYPES
from tests.support.waiting import wait_until


def test_the_second_release_under_test_is_the_fourth(rabbitmq4):
    assert '"4.' in rabbitmq4.evaluate("rabbit_misc:version().")


@pytest.mark.on_each_rabbitmq
@pytest.mark.parametrize("queues", QUEUE_TYPES)
def test_calls_and_fanouts_arrive_on_each_type_of_queue(start_worker, transport_url, queues):
    options = {"oslo_messaging_rabbit": QUEUE_TYPES[queues]}
    conf = {"DEFAULT": {"transport_url": transport_url}} | options
    with Client(load_conf(conf)) as client, Publisher(load_conf(conf)) as publisher:
        publisher.on_resync(lambda: publisher.publish(report("a")))

        worker = start_worker(options | {"host_cache": {"warmup_time": 3600}})

        assert client.select(vcpus=1, memory_mb=1024)[0].host == "a"
        # Far more casts than the prefetch count, so they all come only if acknowledged.
        for number in range(100):
            publisher.publish(report(f"host-{number}"))
        wait_until(lambda: client.status()["hosts"] == 101)
        assert worker.stop() == 0
