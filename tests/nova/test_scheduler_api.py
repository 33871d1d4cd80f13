"""Nova's own RPC clients drive a worker process through RabbitMQ."""

import contextlib
import json
import uuid

import nova.conf
import pytest
from nova import baserpc, context, exception, objects, rpc
from nova.scheduler.rpcapi import SchedulerAPI

from scheduler_worker.client import Client, Publisher
from tests.support import wire
from tests.support.builders import new_uuids, report
from tests.support.waiting import wait_until

objects.register_all()

CELL = str(uuid.uuid4())
NODE_UUIDS = {host: str(uuid.uuid4()) for host in ("compute1", "compute2", "compute3")}


@pytest.fixture
def configure_nova(transport_url):
    conf = nova.conf.CONF
    with contextlib.ExitStack() as stack:

        def configure(name, value, group=None):
            conf.set_override(name, value, group)
            stack.callback(conf.clear_override, name, group)

        conf([], project="nova", default_config_files=[], default_config_dirs=[])
        rpc.messaging.TransportURL.parse(conf, transport_url)  # registers the two options below
        configure("transport_url", transport_url)
        configure("control_exchange", "nova")
        rpc.init(conf)
        stack.callback(rpc.cleanup)
        yield configure


@pytest.fixture
def client(start_worker, transport_url, configure_nova):
    """A view of a worker that knows three hosts, the first of them the emptiest."""
    start_worker({"filter_scheduler": {"enabled_filters": "ComputeFilter,SameHostFilter"}})
    with Client(transport_url) as client, Publisher(transport_url) as publisher:
        publisher.publish(
            report(host, uuid=node, cell_uuid=CELL, memory_mb_used=4096 * rank, instances=None)
            for rank, (host, node) in enumerate(NODE_UUIDS.items())
        )
        wait_until(lambda: client.status()["hosts"] == 3, "the reports")
        yield client


@pytest.fixture
def admin():
    return context.get_admin_context()


def spec(name="boot", **fields):
    request_spec = objects.RequestSpec.obj_from_primitive(wire.arguments(name)["spec_obj"])
    for field, value in fields.items():
        setattr(request_spec, field, value)
    return request_spec


def test_a_conductor_gets_selections_and_true_refusals(client, admin):
    api = SchedulerAPI()
    assert baserpc.BaseAPI("scheduler").ping(admin, "hello") == {
        "service": "scheduler",
        "arg": "hello",
    }

    [choices] = api.select_destinations(admin, spec(), new_uuids(1), True, True)
    assert all(isinstance(choice, objects.Selection) for choice in choices)
    assert [(each.service_host, each.compute_node_uuid) for each in choices] == [
        *NODE_UUIDS.items()
    ]
    best = choices[0]
    assert all(best.obj_attr_is_set(field) for field in best.fields)
    assert (best.cell_uuid, best.availability_zone) == (CELL, "nova")
    assert best.to_dict() == {"host": "compute1", "nodename": "compute1", "limits": {}}
    assert json.loads(best.allocation_request)["allocations"] == {
        NODE_UUIDS["compute1"]: {"resources": {"VCPU": 2, "MEMORY_MB": 1024, "DISK_GB": 10}}
    }

    lists = api.select_destinations(admin, spec(), new_uuids(2), True, False)
    assert [len(choices) for choices in lists] == [1, 1]

    with pytest.raises(exception.NoValidHost) as refusal:
        api.select_destinations(admin, spec("no_valid_host"), new_uuids(1), True, True)
    assert refusal.value.format_message().startswith("No valid host was found. There are not")
    assert "Traceback" not in str(refusal.value)
    assert client.status()["claims"] == 3


def test_every_older_version_gets_plain_destinations(client, admin, configure_nova):
    for version in "4.0", "4.1", "4.2", "4.3", "4.4", "4.5":
        configure_nova("scheduler", version, "upgrade_levels")
        reply = SchedulerAPI().select_destinations(
            admin, spec(ignore_hosts=["compute1", "compute3"]), new_uuids(1)
        )
        assert reply == [{"host": "compute2", "nodename": "compute2", "limits": {}}], version


def test_novas_fanouts_steer_later_requests(client, admin):
    api = SchedulerAPI()

    def wait_for_answer(expected, **fields):
        def answer():
            instance = new_uuids(1)
            try:
                return api.select_destinations(admin, spec(**fields), instance)[0]["host"]
            except exception.NoValidHost:
                return None
            finally:
                client.release(instance)

        wait_until(lambda: answer() == expected, f"the answer {expected}")

    aggregate = objects.Aggregate(
        id=1, name="edge", hosts=["compute3"], metadata={"availability_zone": "edge"}
    )
    api.update_aggregates(admin, [aggregate])
    wait_for_answer("compute3", availability_zone="edge")
    api.delete_aggregate(admin, aggregate)
    wait_for_answer(None, availability_zone="edge")

    neighbour = new_uuids(1)[0]
    beside_it = {"scheduler_hints": {"same_host": [neighbour]}}
    instances = objects.InstanceList(objects=[objects.Instance(uuid=neighbour)])
    api.update_instance_info(admin, "compute2", instances)
    wait_for_answer("compute2", **beside_it)
    api.delete_instance_info(admin, "compute2", neighbour)
    wait_for_answer(None, **beside_it)
    api.sync_instance_info(admin, "compute3", [neighbour])
    wait_for_answer("compute3", **beside_it)
