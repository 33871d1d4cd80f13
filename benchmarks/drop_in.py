"""nova-scheduler and the worker on one cloud's databases and one real Placement, claims included.

Run `python -m benchmarks.drop_in` where Nova and Placement are installed.
"""

import argparse
import contextlib
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import oslo_messaging
import sqlalchemy as sa

from benchmarks.bus import open_transport
from benchmarks.measure import Result, in_turns, ratio, timed
from scheduler_worker.client import Client, NoValidHost
from scheduler_worker.model.report import FLAT_FIGURES
from tests.nova.cloud.cloud import Cloud
from tests.nova.cloud.seeding import Database, Providers
from tests.nova.cloud.settings import PROJECT, uuid_of
from tests.support import wire
from tests.support.databases import MariaDB
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

TARGET = 50
# How many of nova-scheduler's calls the bridge may take to have every host up.
START_TARGET = 50
# Queries a second, for the API database and one cell.
STORM_TARGET = 60
STORM_CALLERS, STORM_SECONDS = 32, 5
INSTANCES_PER_HOST = 20
HELD = {"VCPU": 1, "MEMORY_MB": 1024, "DISK_GB": 10}
OUR_TOPIC = "scheduler-worker"
INVENTORIES = {
    "VCPU": {"total": 16, "allocation_ratio": 4.0},
    "PCPU": 16,
    "MEMORY_MB": {"total": 65536, "reserved": 512},
    "DISK_GB": 1000,
}
# The hosts have no nova-compute to keep their services alive.
CONFIG = {"DEFAULT": {"service_down_time": 86400}}


class Conductor:
    """Sends the recorded boot request, and checks afterwards that it was claimed."""

    def __init__(self, cloud, topic):
        self._cloud = cloud
        transport = open_transport(cloud.transport_url)
        cloud.callback(transport.cleanup)
        target = oslo_messaging.Target(exchange="nova", topic=topic, version="4.5")
        self.rpc = oslo_messaging.get_rpc_client(transport, target, timeout=300)

    def time_boot(self):
        instance, replies = str(uuid.uuid4()), []
        context, arguments = wire.context("boot"), wire.arguments("boot")
        arguments["instance_uuids"] = [instance]
        seconds = timed(
            lambda: replies.extend(self.rpc.call(context, "select_destinations", **arguments))
        )
        [(chosen, *alternates)] = replies
        held = self._cloud.placement("GET", f"/allocations/{instance}")["allocations"]
        assert list(held) == [wire.fields(chosen)["compute_node_uuid"]] and len(alternates) == 2
        return seconds


def seed(cloud, hosts):
    recorded = wire.load("allocation_candidates")["response"]["provider_summaries"].values()
    traits = max((summary["traits"] for summary in recorded), key=len)
    Providers(cloud.placement).add(hosts[0], INVENTORIES, traits)
    copy_provider(Database(cloud.databases["placement"]), hosts)
    cell = Database(cloud.databases["cell1"])
    usage = {
        f"{column}_used": INSTANCES_PER_HOST * HELD[name] for name, column in FLAT_FIGURES.items()
    }
    cell.add_node(hosts[0], **usage)
    copy_node(cell, hosts)
    api = Database(cloud.databases["api"])
    [mapping] = api.rows("cell_mappings", name="cell1")
    api.insert_many("host_mappings", [{"host": host, "cell_id": mapping.id} for host in hosts])
    common = {"project_id": PROJECT, "instance_type_id": 1, "vm_state": "active", "deleted": 0}
    cell.insert_many(
        "instances",
        [
            common | {"uuid": instance, "host": host, "node": host}
            for host in hosts
            for instance in instances_on(host)
        ],
    )
    allocate(cloud, hosts)


def copy_provider(placement, hosts):
    """The first host's, for the others. Through the API they would take minutes."""
    [provider] = placement.rows("resource_providers")
    ids = dict(enumerate(hosts[1:], provider.id + 1))
    placement.insert_many(
        "resource_providers",
        [
            provider._asdict() | {"id": id, "root_provider_id": id, "name": x, "uuid": uuid_of(x)}
            for id, x in ids.items()
        ],
    )
    for table in ("inventories", "resource_provider_traits"):
        rows = [
            {k: v for k, v in row._asdict().items() if k != "id"} for row in placement.rows(table)
        ]
        placement.insert_many(table, [x | {"resource_provider_id": id} for id in ids for x in rows])


def copy_node(cell, hosts):
    [service], [node] = cell.rows("services", host=hosts[0]), cell.rows("compute_nodes")
    services, nodes = [], []
    for id, host in enumerate(hosts[1:], service.id + 1):
        own = {"id": id, "host": host, "uuid": uuid_of(host)}
        services.append(service._asdict() | own)
        nodes.append(node._asdict() | own | {"service_id": id, "hypervisor_hostname": host})
    cell.insert_many("services", services)
    cell.insert_many("compute_nodes", nodes)


def instances_on(host):
    return [uuid_of(f"{host}-{number}") for number in range(INSTANCES_PER_HOST)]


def allocate(cloud, hosts):
    """Copies of one real allocation. Through the API they would take a quarter of an hour."""
    placement = Database(cloud.databases["placement"])
    model = Providers(cloud.placement).allocate(**{hosts[0]: HELD})
    [consumer] = placement.rows("consumers", uuid=model)
    shares = placement.rows("allocations", consumer_id=model)
    cloud.placement("DELETE", f"/allocations/{model}")
    consumers, allocations = [], []
    for provider in placement.rows("resource_providers"):
        for instance in instances_on(provider.name):
            consumers.append(consumer._asdict() | {"id": None, "uuid": instance})
            own = {"id": None, "consumer_id": instance, "resource_provider_id": provider.id}
            allocations += [share._asdict() | own for share in shares]
    placement.insert_many("consumers", consumers)
    placement.insert_many("allocations", allocations)


def start_nova_scheduler(cloud, hosts):
    """With its instance cache confirmed, as computes do, or it would query once for each host."""
    process, conductor = cloud.start("scheduler"), Conductor(cloud, "scheduler")
    baseapi = conductor.rpc.prepare(namespace="baseapi", version="1.1", timeout=2)
    # Until it has declared its queue, the broker drops the call.
    wait_until(
        lambda: baseapi.call({}, "ping", arg=None),
        "nova-scheduler",
        ignore=oslo_messaging.MessagingTimeout,
    )
    fanout = conductor.rpc.prepare(fanout=True, version="4.2")
    # The first round makes a host known and the second confirms it. An unknown name is logged.
    for last in ("end-of-first-round", "end-of-second-round"):
        for host in (*hosts, last):
            fanout.cast({}, "sync_instance_info", host_name=host, instance_uuids=instances_on(host))
        cloud.wait_for(lambda last=last: last in process.log, "the instance cache")
    return conductor


def start_worker(cloud, hosts):
    """Also returns the seconds from the bridge's start until every host is up."""
    for command in ("scheduler-worker", "scheduler-nova-bridge"):
        started = time.monotonic()
        daemon = cloud.daemon(command, command, {"scheduler": {"topic": OUR_TOPIC}})
        cloud.services[command] = cloud.enter_context(daemon)
    client = cloud.enter_context(Client(cloud.transport_url, topic=OUR_TOPIC))
    cloud.wait_for(lambda: client.status()["hosts_up"] == len(hosts), "the bridge's reports")
    return Conductor(cloud, OUR_TOPIC), time.monotonic() - started


def storm(cloud):
    """What the bridge asks of Nova's databases while callers are refused as fast as they can be."""
    server, until = Database(cloud.databases["cell1"]), time.monotonic() + STORM_SECONDS
    names = [sa.make_url(cloud.databases[name]).database for name in ("api", "cell1")]

    def be_refused(client):
        count = 0
        while time.monotonic() < until:
            with contextlib.suppress(NoValidHost):
                assert not client.select(vcpus=1, memory_mb=1 << 20)
            count += 1
        return count

    server.execute("SET GLOBAL log_output = 'TABLE', GLOBAL general_log = 1")
    began = time.monotonic()
    with (
        Client(cloud.transport_url, topic=OUR_TOPIC) as client,
        ThreadPoolExecutor(STORM_CALLERS) as pool,
    ):
        refusals = sum(pool.map(be_refused, [client] * STORM_CALLERS))
        server.execute("SET GLOBAL general_log = 0")
        seconds = time.monotonic() - began
    with server.engine.connect() as connection:
        queries = connection.exec_driver_sql(
            "SELECT COUNT(*) FROM mysql.general_log JOIN information_schema.processlist "
            "ON id = thread_id WHERE command_type = 'Query' AND db IN (%s, %s)",
            tuple(names),
        ).scalar()
    detail = f"{refusals / seconds:.0f} refusals a second"
    return Result("queries in a storm of refusals", queries / seconds, STORM_TARGET, "/s", detail)


def drop_in(broker, host_count=1000, rounds=10):
    hosts = [f"host{number:05}" for number in range(host_count)]
    with (
        tempfile.TemporaryDirectory() as directory,
        MariaDB() as database,
        broker.virtual_host() as url,
        Cloud(directory, url, CONFIG, database) as cloud,
    ):
        cloud.start_control_plane(placement_processes=2)  # one for each core, as deployers do
        seed(cloud, hosts)
        ours, start_time = start_worker(cloud, hosts)
        load, novas = storm(cloud), start_nova_scheduler(cloud, hosts)
        slow, fast = in_turns(rounds, (novas.time_boot, 1), (ours.time_boot, 10))
    work = f"nova-scheduler against the worker at {host_count:,} hosts, with Placement"
    return [
        ratio(work, slow.median, fast.median, TARGET, higher_is_better=True),
        ratio("the bridge's start against a call of Nova's", start_time, slow.median, START_TARGET),
        load,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    with RabbitMQ() as broker:
        results = drop_in(broker, options.hosts, options.rounds)
    print(*results, sep="\n")
    return not all(result.is_met for result in results)


if __name__ == "__main__":
    sys.exit(main())
