"""Messages recorded on a Nova cloud are put on the broker as they were, and get Nova's answers."""

import json
import uuid

import kombu
import pytest

from scheduler_worker.client import Client, InvalidRequest, Publisher
from tests.support import wire
from tests.support.builders import report
from tests.support.processes import Daemon
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import DEADLINE, wait_until

FILTERS = (
    "ComputeFilter,ComputeCapabilitiesFilter,ImagePropertiesFilter,ServerGroupAntiAffinityFilter,"
    "ServerGroupAffinityFilter,SameHostFilter,DifferentHostFilter,JsonFilter"
)
NODES = {fields["nodename"]: fields for fields in map(wire.fields, wire.result("boot")[0])}
BOOTED = wire.arguments("boot")["instance_uuids"][0]
# Free RAM, far enough apart that no other weigher or multiplier changes the order.
BEST, NEXT, LAST = 65536, 16384, 4096


class Cloud:
    """The three recorded hosts, a worker, and a sender that knows nothing of oslo.messaging."""

    def __init__(self, connection, client, publisher):
        self.client = client
        self._connection, self._publisher = connection, publisher

    def reset(self, free_ram=(BEST, NEXT, LAST), instances=None, zoned=True, building=None):
        """With `instances` None the reports list none, so Nova's fanouts are what counts."""
        self.client.release([claim["instance_uuid"] for claim in self.client.list_claims()])
        self._publisher.remove_nodes((host, host) for host in NODES)
        self._publisher.sync_aggregates([])
        serial = uuid.uuid4().hex
        self._publisher.publish(
            report(
                host,
                uuid=NODES[host]["compute_node_uuid"],
                cell_uuid=NODES[host]["cell_uuid"],
                memory_mb=BEST,
                memory_mb_used=BEST - free,
                instances=None if instances is None else instances.get(host, []),
                stats={"io_workload": int(host == building)},
                supported_instances=[["x86_64", "fake", "hvm"]],
                labels={"serial": serial},
            )
            for host, free in zip(sorted(NODES), free_ram, strict=True)
        )
        wait_until(lambda: serial in str(self.client.show_host("compute3")), ignore=InvalidRequest)
        if zoned:
            self.send("update_aggregates")
            wait_until(self.client.list_aggregates, "the aggregate")

    def send(self, name, **arguments):
        recording = wire.load(name)
        # The worker would drop a message that it has seen before.
        message = recording["request"] | {"_unique_id": uuid.uuid4().hex}
        message["args"] |= arguments
        self._connection.Producer().publish(
            {"oslo.version": "2.0", "oslo.message": json.dumps(message)},
            exchange=recording["exchange"],
            routing_key=recording["routing_key"],
        )

    def call(self, name):
        with self._connection.SimpleBuffer(wire.load(name)["request"]["_reply_q"]) as replies:
            self.send(name)
            while True:
                reply = wire.opened(replies.get(timeout=DEADLINE))
                if reply["ending"]:
                    return reply

    def instance_count(self, host):
        return self.client.show_host(host)[0]["instances"]


@pytest.fixture(scope="module")
def cloud(shared_server, tmp_path_factory):
    config = {"filter_scheduler": {"enabled_filters": FILTERS}}
    with (
        shared_server(RabbitMQ).virtual_host() as url,
        Daemon("scheduler-worker", tmp_path_factory.mktemp("worker"), url, config),
        kombu.Connection(url.replace("rabbit:", "amqp:"), heartbeat=0) as connection,
        Client(url) as client,
        Publisher(url) as publisher,
    ):
        yield Cloud(connection, client, publisher)


def comparable(value):
    """Without the order of change marks, and with JSON in strings parsed."""
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: json.loads(item) if key == "allocation_request" else comparable(item)
        for key, item in value.items()
        if key != "nova_object.changes"
    }


def member_of(name):
    """The member of a recorded group that was running already."""
    group = wire.fields(wire.fields(wire.arguments(name)["spec_obj"])["instance_group"])
    (member,) = set(group["members"]) - set(wire.arguments(name)["instance_uuids"])
    return member


# The recordings do not say how full the hosts were. Here a host that the request rules out is
# the emptiest, so that only the rule keeps it out of the answer.
CASES = {
    "boot": {"free_ram": (NEXT, LAST, BEST), "zoned": False},
    "multi": {"free_ram": (BEST, BEST, LAST), "zoned": False, "building": "compute3"},
    "bfv": {"free_ram": (NEXT, BEST, LAST)},
    "az": {"free_ram": (LAST, BEST, BEST)},
    "forced_host": {"free_ram": (BEST, LAST, BEST)},
    "requested_host": {"free_ram": (BEST, LAST, BEST)},
    "anti_affinity": {
        "free_ram": (BEST, LAST, NEXT),
        "instances": {"compute1": [member_of("anti_affinity")]},
    },
    "soft_affinity": {
        "free_ram": (NEXT, BEST, LAST),
        "instances": {"compute1": [member_of("soft_affinity")]},
    },
    "hints": {"free_ram": (BEST, BEST, LAST), "instances": {"compute3": [BOOTED]}},
    "resize": {"free_ram": (NEXT, LAST, BEST), "instances": {"compute3": [BOOTED]}},
    "cold_migrate": {"instances": {"compute1": [BOOTED]}},
    "live_migrate": {"instances": {"compute1": [BOOTED]}},
    "evacuate": {"instances": {"compute1": [BOOTED]}},
    "unshelve": {},
    "rebuild": {"free_ram": (BEST, BEST, 0)},
    "v4_0": {},
    "v4_3": {},
    "v4_4": {},
}


@pytest.mark.parametrize("name", CASES)
def test_the_reply_is_the_one_that_nova_scheduler_gave(cloud, name):
    cloud.reset(**CASES[name])
    reply = cloud.call(name)
    assert reply["failure"] is None
    assert comparable(reply["result"]) == comparable(wire.result(name))
    assert cloud.client.status()["claims"] == (0 if name == "rebuild" else len(reply["result"]))


@pytest.mark.parametrize("name", ["no_valid_host", "no_valid_host_multi"])
def test_a_refusal_has_novas_form_and_no_traceback(cloud, name):
    cloud.reset()
    ours = json.loads(cloud.call(name)["failure"])
    novas = json.loads(wire.load(name)["reply"]["failure"])

    assert (ours["module"], ours["class"]) == (novas["module"], novas["class"])
    assert ours["message"].startswith(novas["message"])
    assert ours["args"] == [ours["message"]]
    assert "File " not in "".join(ours["tb"])
    assert cloud.client.status()["claims"] == 0


def test_aggregate_fanouts(cloud):
    cloud.reset()
    (aggregate,) = cloud.client.list_aggregates()
    assert (aggregate["name"], aggregate["hosts"]) == ("rack1", ["compute1"])

    doomed = wire.arguments("delete_aggregate")["aggregate"]
    cloud.send("update_aggregates", aggregates=[doomed])
    wait_until(lambda: len(cloud.client.list_aggregates()) == 2, "the second aggregate")
    cloud.send("delete_aggregate")
    wait_until(lambda: cloud.client.list_aggregates() == [aggregate], "its deletion")


def test_instance_fanouts(cloud):
    cloud.reset()
    cloud.send("update_instance_info")
    cloud.send("sync_instance_info")
    wait_until(lambda: cloud.instance_count("compute2") == 3, "the synced list")
    assert comparable(cloud.call("hints")["result"]) == comparable(wire.result("hints"))

    deleted = wire.arguments("delete_instance_info")["instance_uuid"]
    cloud.send("sync_instance_info", host_name="compute1", instance_uuids=[deleted])
    wait_until(lambda: cloud.instance_count("compute1") == 1, "the instance")
    cloud.send("delete_instance_info")
    wait_until(lambda: cloud.instance_count("compute1") == 0, "its deletion")


def test_reports_outrank_the_fanout_that_names_a_live_migrations_source(cloud):
    cloud.reset(instances={"compute3": [BOOTED]}, zoned=False)
    cloud.send("update_instance_info_live_migrate")
    cloud.send("update_aggregates")  # in the same queue, so it shows that the first has landed
    wait_until(cloud.client.list_aggregates, "the aggregate")
    assert comparable(cloud.call("hints")["result"]) == comparable(wire.result("hints"))
