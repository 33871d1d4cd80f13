"""nova-scheduler and the worker on one cloud's databases and one real Placement, claims included.

Run `python -m benchmarks.drop_in` where Nova and Placement are installed.
"""

import argparse
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import oslo_messaging

from benchmarks.bus import open_transport
from benchmarks.measure import in_turns, ratio, timed
from scheduler_worker.client import Client
from tests.nova.cloud.cloud import Cloud
from tests.nova.cloud.seeding import Database, Providers
from tests.support import wire
from tests.support.databases import MariaDB
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

TARGET = 30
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
    providers, cell = Providers(cloud.placement), Database(cloud.databases["cell1"])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda host: providers.add(host, INVENTORIES, traits), hosts))
    for host in hosts:
        cell.add_node(host)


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
            fanout.cast({}, "sync_instance_info", host_name=host, instance_uuids=[])
        cloud.wait_for(lambda last=last: last in process.log, "the instance cache")
    return conductor


def start_worker(cloud, hosts):
    for command in ("scheduler-worker", "scheduler-nova-bridge"):
        daemon = cloud.daemon(command, command, {"scheduler": {"topic": OUR_TOPIC}})
        cloud.services[command] = cloud.enter_context(daemon)
    client = cloud.enter_context(Client(cloud.transport_url, topic=OUR_TOPIC))
    cloud.wait_for(lambda: client.status()["hosts_up"] == len(hosts), "the bridge's reports")
    return Conductor(cloud, OUR_TOPIC)


def drop_in(broker, host_count=1000, rounds=10):
    hosts = [f"host{number:05}" for number in range(host_count)]
    with (
        tempfile.TemporaryDirectory() as directory,
        MariaDB() as database,
        broker.virtual_host() as url,
        Cloud(directory, url, CONFIG, database) as cloud,
    ):
        cloud.start_control_plane()
        seed(cloud, hosts)
        ours, novas = start_worker(cloud, hosts), start_nova_scheduler(cloud, hosts)
        slow, fast = in_turns(rounds, (novas.time_boot, 1), (ours.time_boot, 10))
    work = f"nova-scheduler against the worker at {host_count:,} hosts, with Placement"
    return ratio(work, slow.median, fast.median, TARGET, higher_is_better=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    with RabbitMQ() as broker:
        result = drop_in(broker, options.hosts, options.rounds)
    print(result)
    return not result.is_met


if __name__ == "__main__":
    sys.exit(main())
