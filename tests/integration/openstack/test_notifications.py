"""The worker's notifications, as a listener on the broker receives them."""

import signal

import kombu
import psutil
import pytest

from scheduler_worker.client import Client, NoValidHost, Publisher
from tests.support import wire
from tests.support.builders import report
from tests.support.waiting import wait_until

START, END = "scheduler.select_destinations.start", "scheduler.select_destinations.end"


def drain(transport_url, topic):
    """What has been sent to a topic. The sender declares its queue, so nothing is missed."""
    messages = []
    with kombu.Connection(transport_url.replace("rabbit://", "amqp://")) as connection:
        queue = kombu.Queue(f"{topic}.info", durable=False)(connection.default_channel)
        queue.queue_declare()
        while message := queue.get(no_ack=True):
            messages.append(wire.opened(message))
    return messages


@pytest.mark.parametrize("chosen", ["unversioned", "versioned", "both"])
def test_notifications_equal_the_recorded_ones(start_worker, transport_url, chosen):
    start_worker(
        {
            "DEFAULT": {"host": "controller"},
            "oslo_messaging_notifications": {"driver": "messagingv2"},
            "notifications": {"notification_format": chosen},
        }
    )
    spec = wire.arguments("boot")["spec_obj"]
    with Client(transport_url) as client, Publisher(transport_url) as publisher:
        with pytest.raises(NoValidHost):
            client.select(spec=spec)
        publisher.publish(report("a"))
        wait_until(lambda: client.status()["hosts"])
        client.select(spec=spec)

    legacy, versioned = (each["message"] for each in wire.load("notifications"))
    # Nova pours the insides of a Python object into this field, the caller's token included.
    legacy["payload"]["request_spec"]["instance_properties"]["pci_requests"] = {"requests": []}
    for name, topic, recorded in [
        ("unversioned", "notifications", legacy),
        ("versioned", "versioned_notifications", versioned),
    ]:
        sent = drain(transport_url, topic)
        is_on = chosen in (name, "both")
        assert [each["event_type"] for each in sent] == ([START, START, END] if is_on else [])
        for message in sent:
            for key in ("publisher_id", "priority", "payload"):
                assert message[key] == recorded[key]


def test_a_reload_keeps_notifying_and_opens_no_more_connections(start_worker, transport_url):
    def connections_after_a_call():
        with pytest.raises(NoValidHost):
            client.select(vcpus=1, memory_mb=1)
        return len(psutil.Process(worker.pid).net_connections("tcp"))

    # With one connection in each pool, their number does not depend on timing.
    pools = {"rpc_conn_pool_size": 1, "conn_pool_min_size": 1}
    worker = start_worker(
        {"oslo_messaging_notifications": {"driver": "messagingv2"}, "oslo_messaging_rabbit": pools}
    )
    with Client(transport_url) as client:
        before = connections_after_a_call()
        worker.send_signal(signal.SIGHUP)
        worker.wait_for_log("Reloaded the settings")
        assert connections_after_a_call() == before

    assert [each["event_type"] for each in drain(transport_url, "notifications")] == [START] * 2
