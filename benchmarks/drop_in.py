"""nova-scheduler and scheduler-nova on one cloud's databases and one real Placement.

Run `python -m benchmarks.drop_in` where Nova and Placement are installed.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import oslo_messaging
import sqlalchemy as sa

from benchmarks.bus import open_transport
from benchmarks.measure import Result, Times, in_turns, ratio, timed
from benchmarks.seeded_cloud import HELD, forget_new_allocations, instances_on, seed
from scheduler_worker.bus.wire.reply import PLACEMENT_VERSION
from scheduler_worker.client import Client, NoValidHost, SchedulerUnavailable
from scheduler_worker.openstack.placement.api import Consumer
from tests.nova.cloud.cloud import Cloud
from tests.nova.cloud.seeding import Database
from tests.nova.cloud.settings import PROJECT, USER, uuid_of
from tests.support import wire
from tests.support.databases import MariaDB
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

CALL_TARGET = 50
# How many of nova-scheduler's calls a start may take, to the first boot and to the last detail.
FIRST_BOOT_TARGET, DETAIL_TARGET = 4, 50
# Boots a second, against the single writes a second that Placement takes.
BOOT_STORM_TARGET = 1.5
# Queries a second, for the API database and one cell.
QUERIES_TARGET = 60
# A storm of boots outlasts the time for which the bridge puts its reading off.
CALLERS, BOOT_SECONDS, REFUSAL_SECONDS = 32, 30, 5
OUR_TOPIC = "scheduler-worker"
# The hosts have no nova-compute to keep their services alive.
CONFIG = {"DEFAULT": {"service_down_time": 86400}}


class Conductor:
    """Sends the recorded boot request. `check` then makes sure that each boot was claimed."""

    def __init__(self, cloud, topic):
        self._cloud = cloud
        transport = open_transport(cloud.transport_url)
        cloud.callback(transport.cleanup)
        target = oslo_messaging.Target(exchange="nova", topic=topic, version="4.5")
        self.rpc = oslo_messaging.get_rpc_client(transport, target, timeout=900)
        self._context, self._arguments = wire.context("boot"), wire.arguments("boot")
        self._chosen = {}

    def boot(self):
        instance = str(uuid.uuid4())
        context = self._context | {"timestamp": datetime.now(UTC).replace(tzinfo=None).isoformat()}
        arguments = self._arguments | {"instance_uuids": [instance]}
        [(chosen, *alternates)] = self.rpc.call(context, "select_destinations", **arguments)
        assert len(alternates) == 2
        self._chosen[instance] = wire.fields(chosen)["compute_node_uuid"]

    def time_boot(self):
        return timed(self.boot)

    def check(self):
        while self._chosen:
            instance, node = self._chosen.popitem()
            held = self._cloud.placement("GET", f"/allocations/{instance}")["allocations"]
            assert list(held) == [node]


def rate_of(action):
    """How many times a second the callers get the action done, each as often as it can."""
    began = time.monotonic()

    def repeat(caller):
        for count in itertools.count():
            if time.monotonic() - began > BOOT_SECONDS:
                return count
            action()

    with ThreadPoolExecutor(CALLERS) as pool:
        return sum(pool.map(repeat, range(CALLERS))) / (time.monotonic() - began)


def rate_of_single_writes(cloud, hosts):
    """Each is a scheduler's claim of one instance, on a host that no other write is for."""
    providers = itertools.cycle([uuid_of(host) for host in hosts])

    def write():
        claim = json.dumps(Consumer({next(providers): HELD}, None, PROJECT, USER).document())
        path, version = f"/allocations/{uuid.uuid4()}", f"placement {PLACEMENT_VERSION}"
        assert cloud.placement.send("PUT", path, claim, version)[0] == 204

    return rate_of(write)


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


def wait_for_detail(cloud):
    """A refusal waits until the bridge has read every node in full."""

    def is_refused():
        with contextlib.suppress(NoValidHost):
            return not client.select(vcpus=1, memory_mb=1 << 20)
        return True

    with Client(cloud.transport_url, topic=OUR_TOPIC) as client:
        wait_until(is_refused, "the detail", timeout=900, ignore=SchedulerUnavailable)


def storm_of_refusals(cloud):
    """What the bridge asks of Nova's databases while callers are refused as fast as they can be."""
    server, until = Database(cloud.databases["cell1"]), time.monotonic() + REFUSAL_SECONDS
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
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        refusals = sum(pool.map(be_refused, [client] * CALLERS))
        server.execute("SET GLOBAL general_log = 0")
        seconds = time.monotonic() - began
    with server.engine.connect() as connection:
        queries = connection.exec_driver_sql(
            "SELECT COUNT(*) FROM mysql.general_log JOIN information_schema.processlist "
            "ON id = thread_id WHERE command_type = 'Query' AND db IN (%s, %s)",
            tuple(names),
        ).scalar()
    detail = f"{refusals / seconds:.0f} refusals a second"
    return Result("queries in a storm of refusals", queries / seconds, QUERIES_TARGET, "/s", detail)


def starts_and_storms(cloud, hosts, ledgers, daemon, ours, novas, rounds):
    """Each turn begins on the seeded cloud. Nothing of ours runs while the others are timed."""
    calls, first_boots, details, our_rates = Times(), Times(), Times(), []

    def alone(measure, *arguments):
        assert not daemon.is_running or daemon.stop() == 0
        ours.check()
        novas.check()
        forget_new_allocations(cloud)
        return measure(*arguments)

    def start_cold():
        """The boot waits in the broker, as a conductor's does, from before the process starts."""
        daemon.configure({"ledger": {"connection": ledgers.create_database()}})
        began = time.monotonic()
        daemon.start(wait=False)
        ours.boot()
        first_boots.append(time.monotonic() - began)
        wait_for_detail(cloud)
        details.append(time.monotonic() - began)
        wait_for_detail(cloud)  # The first wait leaves a refresh pending, which this one ends.

    single_rates = [alone(rate_of_single_writes, cloud, hosts)]
    for _ in range(rounds):
        calls += [alone(novas.time_boot) for _ in range(3)]
        alone(start_cold)
        our_rates.append(rate_of(ours.boot))
        single_rates.append(alone(rate_of_single_writes, cloud, hosts))
    novas_rate = alone(rate_of, novas.boot)

    single_rate, our_rate = statistics.fmean(single_rates), statistics.fmean(our_rates)
    rates = (
        f"{our_rate:.1f} boots a second against {single_rate:.1f} writes, "
        f"and nova-scheduler's {novas_rate:.2f} boots"
    )
    storm, call = f"{CALLERS} callers against Placement's single writes", calls.median
    return [
        ratio("a cold start to the first boot", first_boots.median, call, FIRST_BOOT_TARGET),
        ratio("a cold start to the last detail", details.median, call, DETAIL_TARGET),
        Result(storm, our_rate / single_rate, BOOT_STORM_TARGET, "x", rates, higher_is_better=True),
    ]


def drop_in(broker, host_count=1000, rounds=3):
    hosts = [f"host{number:05}" for number in range(host_count)]
    with (
        tempfile.TemporaryDirectory() as directory,
        MariaDB() as database,
        broker.virtual_host() as url,
        Cloud(directory, url, CONFIG, database) as cloud,
    ):
        cloud.start_control_plane(placement_processes=2)  # one for each core, as deployers do
        seed(cloud, hosts)
        own = {
            "scheduler": {"topic": OUR_TOPIC},
            "ledger": {"connection": database.create_database()},
            "host_cache": {"warmup_time": None},
        }
        daemon = cloud.enter_context(cloud.daemon("scheduler-nova", "ours", own))
        wait_for_detail(cloud)
        load = storm_of_refusals(cloud)
        ours, novas = Conductor(cloud, OUR_TOPIC), start_nova_scheduler(cloud, hosts)
        slow, fast = in_turns(3 * rounds, (novas.time_boot, 1), (ours.time_boot, 10))
        results = starts_and_storms(cloud, hosts, database, daemon, ours, novas, rounds)
        novas.check()
    work = f"nova-scheduler against the worker at {host_count:,} hosts, with Placement"
    return [
        ratio(work, slow.median, fast.median, CALL_TARGET, higher_is_better=True),
        *results,
        load,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with RabbitMQ() as broker:
        results = drop_in(broker, options.hosts, options.rounds)
    print(*results, sep="\n")
    return not all(result.is_met for result in results)


if __name__ == "__main__":
    sys.exit(main())
