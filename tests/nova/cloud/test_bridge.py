"""What a running bridge publishes as Nova's databases and Placement change under it."""

import contextlib
import itertools
import json
import math
import signal
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import oslo_messaging
import pytest
from msgspec.structs import replace
from oslo_cache import core as oslo_cache
from oslo_config import cfg

from scheduler_worker.bus.wire.changes import Address, ChangeReader, Entry
from scheduler_worker.client import (
    Client,
    Group,
    InvalidRequest,
    NoValidHost,
    SchedulerUnavailable,
)
from scheduler_worker.engine.prefilters import marks
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.report import Inventory
from scheduler_worker.openstack.bridge import refresh
from tests.nova.cloud.seeding import BASIC, Database, Providers, utcnow
from tests.nova.cloud.settings import PROJECT, endpoint, uuid_of
from tests.nova.cloud.web import Proxy
from tests.support.builders import load_conf
from tests.support.memcached import Memcached
from tests.support.servers import LOOPBACK
from tests.support.waiting import wait_until

CONFIG = {
    # No nova-compute is there to keep its service alive.
    "DEFAULT": {
        "service_down_time": 3600,
        "report_interval": 1,
        "cpu_allocation_ratio": 3,
        "initial_cpu_allocation_ratio": 16,
        "initial_ram_allocation_ratio": 1.5,
    },
    "filter_scheduler": {"image_props_weight_multiplier": 1},
    "host_cache": {"stale_after": 3600},
    "nova_bridge": {"poll_interval": 0.1, "cell_timeout": 5},
}
_numbers = itertools.count()


class Listener:
    """Hears the report topic as a worker does, and keeps the latest of everything."""

    def __init__(self, transport_url):
        self.reports, self.published, self.aggregates = {}, [], []
        self.entries = {}
        conf = cfg.ConfigOpts()
        conf([], default_config_files=[])
        self._transport = oslo_messaging.get_rpc_transport(conf, transport_url)
        target = oslo_messaging.Target("nova", "scheduler-reports", server="listener")
        self._server = oslo_messaging.get_rpc_server(self._transport, target, [_Fleet(self)])
        self._server.start(override_pool_size=1)

    def close(self):
        self._server.stop()
        self._server.wait()
        self._transport.cleanup()

    def ask_for_everything(self):
        target = oslo_messaging.Target("nova", "scheduler-agent", version="2.0", fanout=True)
        oslo_messaging.get_rpc_client(self._transport, target).cast(
            {}, "publish_service_capabilities"
        )

    def until(self, host, condition=lambda report: True):
        """The host's report, parsed as a worker parses it, once it meets the condition."""

        def met():
            report = self.reports.get(host)
            return report and condition(report) and report

        return wait_until(met, f"the report of {host}")


class _Fleet:
    target = oslo_messaging.Target(namespace="worker", version="1.7")

    def __init__(self, listener):
        self._listener = listener
        self._changes = ChangeReader()

    def update_reports(self, context, publisher, reports):
        sender = parse(publisher, Address, "")
        for entry in reports:
            report = self._changes.read(parse(entry, Entry, ""), sender)
            # A new bridge's summaries have tests of their own. The detail follows each of them.
            if not report.is_summary:
                self._listener.reports[report.host] = report
                self._listener.published.append(report.host)
                self._listener.entries[report.host] = entry

    def bridge_heartbeat(self, context, heartbeat):
        """Only a worker has a use for it."""

    def remove_nodes(self, context, nodes):
        for host, _ in nodes:
            self._listener.reports.pop(host, None)

    def sync_aggregates(self, context, aggregates, timestamp):
        self._listener.aggregates = aggregates


@pytest.fixture(scope="module")
def cloud(new_cloud):
    cloud = new_cloud(CONFIG)
    cloud.start_control_plane()
    return cloud


@pytest.fixture(scope="module")
def proxy(cloud):
    return cloud.enter_context(Proxy(cloud.placement))


@pytest.fixture(scope="module")
def start_bridge(cloud, proxy):
    def start(name, config=None):
        settings = CONFIG | {"placement": endpoint(proxy.url)} | (config or {})
        return cloud.enter_context(cloud.daemon("scheduler-nova-bridge", name, settings))

    return start


@pytest.fixture(scope="module")
def heard(cloud):
    listener = Listener(cloud.transport_url)
    cloud.callback(listener.close)
    return listener


@pytest.fixture(scope="module")
def bridge(heard, start_bridge):
    return start_bridge("bridge-b")


@pytest.fixture(scope="module")
def cell(cloud):
    return Database(cloud.databases["cell1"])


@pytest.fixture(scope="module")
def api(cloud):
    return Database(cloud.databases["api"])


@pytest.fixture(scope="module")
def providers(cloud):
    return Providers(cloud.placement)


@pytest.fixture
def new_host(bridge, heard, cell, providers):
    """Adds a host, and waits until it has been published."""

    def add(inventories=BASIC, to=cell, **columns):
        host = f"host{next(_numbers)}"
        providers.add(host, inventories, ["OWNER_NOVA"])
        to.add_node(host, **columns)
        heard.until(host, lambda report: "OWNER_NOVA" in report.facts.traits)
        return host

    return add


@pytest.fixture
def add_cell(cloud, api):
    def add(url=None):
        name = f"cell-{next(_numbers)}"
        url = url or cloud.new_sqlite(name, like="cell0")
        mapping = {"uuid": uuid_of(name), "database_connection": url, "transport_url": "none:///"}
        api.insert("cell_mappings", name=name, disabled=False, **mapping)
        return uuid_of(name), Database(url)

    yield add
    api.execute("DELETE FROM cell_mappings WHERE name LIKE 'cell-%'")


def save_usage(cell, host, vcpus_used):
    cell.update("compute_nodes", {"host": host}, vcpus_used=vcpus_used)


def test_a_report_has_the_node_and_its_provider(heard, new_host, api):
    memory = {"total": 65536, "reserved": 512, "allocation_ratio": 1.5, "max_unit": 32768}
    metrics = [{"name": "cpu.percent", "value": 0.25, "timestamp": "2020-01-01", "source": "x"}]
    host = new_host({"MEMORY_MB": memory}, disk_available_least=-5, metrics=json.dumps(metrics))

    report = heard.until(host)

    assert (report.facts.uuid, report.enabled) == (uuid_of(host), True)
    assert report.facts.cell_uuid == api.rows("cell_mappings", name="cell1")[0].uuid
    assert report.facts.traits == {"OWNER_NOVA", marks.DECLARES_OWNER}
    assert report.facts.cpu_info["vendor"] == "Intel"
    assert (report.usage.vcpus, report.usage.disk_available_least) == (16, 0)
    assert report.metrics == {"cpu.percent": 25}
    assert report.inventories == {
        "MEMORY_MB": Inventory(**memory),
        "VCPU": Inventory(total=0),
        "DISK_GB": Inventory(total=0),
    }
    assert [cell.pinned_cpus for cell in report.hardware.cells] == [(), (24, 25)]
    assert [pool.count for pool in report.hardware.pools] == [0, 0, 1, 1]


def test_no_number_that_nova_or_placement_holds_costs_a_host_its_report(heard, new_host):
    values = {"cpu.idle.time": 11 * 10**15, "site.heat": 1e308, "site.broken": math.nan}
    metrics = [{"name": name, "value": value} for name, value in values.items()]
    per_cell = {"name": "numa.membw.max", "numa_membw_values": {"0": 5}}
    boundless = {"VCPU": {"total": 16, "allocation_ratio": 1e30}}

    host = new_host(boundless, metrics=json.dumps([*metrics, per_cell]))

    assert heard.until(host).metrics == {"cpu.idle.time": 1.1e16, "site.heat": 1e308}


def test_a_node_with_no_ratios_gets_the_configured_or_the_initial_ones(heard, new_host):
    usage = heard.until(new_host(cpu_allocation_ratio=None, ram_allocation_ratio=0)).usage
    assert (usage.cpu_allocation_ratio, usage.ram_allocation_ratio) == (3, 1.5)


def test_a_new_instance_is_listed_only_once_its_usage_is_saved(heard, new_host, cell, providers):
    host = new_host()
    instance = cell.add_instance(host, vm_state="building")
    providers.allocate(instance, **{host: {"VCPU": 2}})
    # A later change shows that the bridge has seen the earlier one.
    witness = cell.add_instance(host)
    report = heard.until(host, lambda report: report.consumers and witness in report.instances)
    assert (report.consumers, report.inventories["VCPU"].used) == ({instance}, 2)
    assert instance not in report.instances

    save_usage(cell, host, 2)
    report = heard.until(host, lambda report: report.usage.vcpus_used == 2)
    assert report.instances[instance].project_id == PROJECT

    cell.update("instances", {"uuid": instance}, progress=1)
    cell.update("instances", {"uuid": witness}, vm_state="deleted")
    assert instance in heard.until(host, lambda report: witness not in report.instances).instances


def test_a_move_is_listed_at_both_ends_until_it_is_confirmed(heard, new_host, cell):
    source, target = new_host(), new_host()
    instance = cell.add_instance(source, task_state="resize_prep")
    ends = {
        "source_compute": source,
        "source_node": source,
        "dest_compute": target,
        "dest_node": target,
    }
    flavors = {"old_instance_type_id": 1, "new_instance_type_id": 2}
    move = {"id": cell.insert("migrations", instance_uuid=instance, **ends, **flavors)}
    cell.update("migrations", move, status="pre-migrating")
    witness = cell.add_instance(target)
    assert heard.until(target, lambda report: report.instances).instances.keys() == {witness}

    save_usage(cell, target, 4)
    assert heard.until(target, lambda r: r.usage.vcpus_used).instances[instance].flavor_id == "2"

    arrived = {"host": target, "node": target, "instance_type_id": 2, "task_state": None}
    cell.update("instances", {"uuid": instance}, vm_state="resized", **arrived)
    save_usage(cell, source, 1)
    assert heard.until(source, lambda r: r.usage.vcpus_used).instances[instance].flavor_id == "1"

    cell.update("migrations", move, status="confirmed")
    heard.until(source, lambda report: not report.instances)


def test_image_properties_are_listed_for_their_weigher(heard, new_host, cell):
    host, instance = new_host(), str(uuid.uuid4())
    for key, value in {"image_os_distro": "debian", "image_min_ram": "0", "other": "x"}.items():
        cell.insert("instance_system_metadata", instance_uuid=instance, key=key, value=value)
    cell.add_instance(host, uuid=instance)

    listed = heard.until(host, lambda report: report.instances).instances[instance]
    assert listed.image_properties == {("os_distro", "debian")}


def test_a_deleted_allocation_is_noticed_though_it_leaves_no_trace(heard, new_host, providers):
    host = new_host()
    consumer = providers.allocate(**{host: {"VCPU": 2}})
    heard.until(host, lambda report: report.consumers)

    providers.api("DELETE", f"/allocations/{consumer}")
    assert heard.until(host, lambda report: not report.consumers).inventories["VCPU"].used == 0


def test_a_change_beside_a_new_allocation_is_not_taken_for_it(heard, new_host, providers, proxy):
    host, healthy = new_host(), proxy.intercept
    proxy.intercept = lambda *_: (503, b"")
    try:
        providers.set(host, "traits", ["HW_CPU_X86_AVX"])
        providers.allocate(**{host: {"VCPU": 2}})
    finally:
        proxy.intercept = healthy
    assert heard.until(host, lambda report: report.consumers).facts.traits >= {"HW_CPU_X86_AVX"}


def test_child_and_sharing_providers_are_added_up_and_marked(heard, new_host, providers):
    host = new_host({"VCPU": 4})
    for child in ("gpu0", "gpu1"):
        providers.add(child, {"VGPU": 2}, ["CUSTOM_FAST"], parent=host)
    providers.allocate(gpu1={"VGPU": 1})
    providers.add(
        "ceph", {"DISK_GB": {"total": 100, "reserved": 10}}, ["MISC_SHARES_VIA_AGGREGATE"]
    )
    for name in (host, "ceph"):
        providers.set(name, "aggregates", [uuid_of("storage")])

    report = heard.until(host, lambda r: r.inventories["DISK_GB"].total and r.consumers)

    assert (report.inventories["VGPU"].total, report.inventories["VGPU"].used) == (4, 1)
    assert report.inventories["DISK_GB"].total == 90
    assert report.facts.traits - {"OWNER_NOVA", marks.DECLARES_OWNER} == {
        marks.indirect("VGPU"),
        marks.indirect("DISK_GB"),
        marks.shared("DISK_GB"),
    }


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"disabled": True, "disabled_reason": "new fans"}, (None, "new fans")),
        ({"disabled": True, "disabled_reason": "smoke", "forced_down": True}, ("down", "smoke")),
        ({"forced_down": True}, ("down", "nova-compute is down")),
        ({"last_seen_up": utcnow() - timedelta(days=1)}, ("down", "nova-compute is down")),
    ],
)
def test_the_service_decides_whether_a_host_is_enabled(heard, new_host, cell, change, said):
    host = new_host()
    cell.update("services", {"host": host}, **change)
    report = heard.until(host, lambda report: not report.enabled)
    assert (report.outage, report.disabled_reason) == said

    cell.update(
        "services", {"host": host}, disabled=False, forced_down=False, last_seen_up=utcnow()
    )
    heard.until(host, lambda report: report.enabled)


def test_an_old_service_does_not_promise_the_owner_trait(heard, new_host, cell):
    host = new_host()
    cell.update("services", {"host": host}, version=72)
    assert heard.until(host, lambda report: marks.DECLARES_OWNER not in report.facts.traits).enabled


def test_a_deleted_node_is_removed(heard, new_host, cell):
    host = new_host()
    cell.update("compute_nodes", {"host": host}, deleted=1, deleted_at=utcnow(), updated_at=None)
    wait_until(lambda: host not in heard.reports)


def test_a_malformed_node_costs_only_itself(heard, new_host, cell):
    for column in ("numa_topology", "stats", "pci_stats", "metrics", "supported_instances"):
        cell.add_node(f"bad-syntax-{column}", **{column: "{"})
        cell.add_node(f"bad-shape-{column}", **{column: "[1]"})
    new_host()
    assert not any(host.startswith("bad-") for host in heard.reports)


def test_only_what_changes_is_read_and_published(heard, new_host, cell, providers, proxy):
    quiet, busy = new_host(), new_host()
    # Only a listing of the providers finds this, and it deals with the quiet host's arrival too.
    providers.set(busy, "traits", [])
    heard.until(busy, lambda report: "OWNER_NOVA" not in report.facts.traits)
    del heard.published[:], proxy.calls[:]

    for used in range(1, 7):
        cell.update("services", {"host": quiet}, last_seen_up=utcnow())
        save_usage(cell, busy, used)
        heard.until(busy, lambda report, used=used: report.usage.vcpus_used == used)

    assert quiet not in heard.published
    assert "model" in heard.entries[busy]["kept"]
    assert not [call for call in proxy.calls if uuid_of(quiet) in call]
    assert [call for call in proxy.calls if uuid_of(busy) in call]


def test_a_worker_that_asks_gets_every_node_and_aggregate(heard, new_host, api):
    host = new_host()
    aggregate = api.insert("aggregates", uuid=uuid_of("rack"), name="rack")
    api.insert("aggregate_hosts", aggregate_id=aggregate, host=host)
    api.insert("aggregate_metadata", aggregate_id=aggregate, key="rack", value="r7")
    everything, heard.reports = set(heard.reports), {}

    heard.ask_for_everything()

    wait_until(lambda: heard.reports.keys() == everything and heard.aggregates)
    expected = {
        "uuid": uuid_of("rack"),
        "name": "rack",
        "hosts": [host],
        "metadata": {"rack": "r7"},
    }
    assert heard.aggregates == [expected | {"id": aggregate}]


def test_cells_are_still_published_while_placement_is_down(heard, new_host, cell, providers, proxy):
    host, healthy = new_host(), proxy.intercept
    proxy.intercept = lambda *_: (503, b"")
    try:
        save_usage(cell, host, 3)
        assert heard.until(host, lambda report: report.usage.vcpus_used).inventories["VCPU"].total
        providers.set(host, "traits", ["HW_CPU_X86_AVX"])
    finally:
        proxy.intercept = healthy
    heard.until(host, lambda report: "HW_CPU_X86_AVX" in report.facts.traits)


def test_a_cell_may_come_be_disabled_and_go(heard, new_host, add_cell, api):
    cell_uuid, database = add_cell()
    host = new_host(to=database)
    assert heard.until(host).facts.cell_uuid == cell_uuid

    api.update("cell_mappings", {"uuid": cell_uuid}, disabled=True)
    assert heard.until(host, lambda report: report.facts.cell_disabled).enabled

    api.execute("DELETE FROM cell_mappings WHERE disabled")
    wait_until(lambda: host not in heard.reports)


def test_a_cell_is_followed_to_a_new_url(heard, new_host, add_cell, api, cloud):
    cell_uuid, database = add_cell()
    host = new_host(to=database)
    name = api.rows("cell_mappings", uuid=cell_uuid)[0].name
    url = cloud.new_sqlite("moved", like=name)

    api.update("cell_mappings", {"uuid": cell_uuid}, database_connection=url)
    save_usage(Database(url), host, 5)

    heard.until(host, lambda report: report.usage.vcpus_used == 5)


def test_a_dead_cell_affects_only_its_own_hosts(bridge, heard, new_host, add_cell, cell):
    _, database = add_cell()
    doomed, safe = new_host(to=database), new_host()
    with socket.create_server((LOOPBACK, 0)) as never_answers:
        add_cell(f"mysql+pymysql://nova@{LOOPBACK}:{never_answers.getsockname()[1]}/nova")
        database.execute("ALTER TABLE compute_nodes RENAME TO lost")

        assert "cell" in heard.until(doomed, lambda report: not report.enabled).disabled_reason
        save_usage(cell, safe, 1)
        heard.until(safe, lambda report: report.usage.vcpus_used and report.enabled)

    assert "cannot read this schema, which has no table compute_nodes" in bridge.log
    database.execute("ALTER TABLE lost RENAME TO compute_nodes")
    heard.until(doomed, lambda report: report.enabled)


def test_a_nodes_zones_are_those_of_its_aggregates_in_placement(heard, new_host, api, providers):
    listed, member = new_host(), new_host()
    zone = api.insert("aggregates", uuid=uuid_of("metal"), name="metal")
    api.insert("aggregate_metadata", aggregate_id=zone, key="availability_zone", value="metal")
    api.insert("aggregate_hosts", aggregate_id=zone, host=listed)
    providers.set(member, "aggregates", [uuid_of("metal")])

    facts = heard.until(member, lambda report: report.facts.placement_zones).facts

    assert (facts.placement_zones, facts.placement_aggregates) == ({"metal"}, {uuid_of("metal")})
    assert heard.until(listed).facts.placement_zones == frozenset()


def test_a_storm_of_refusals_shares_refreshes_that_find_what_no_poll_has(
    cloud, bridge, start_bridge, cell, providers, proxy
):
    """This bridge would not look by itself for an hour."""
    slow = {"nova_bridge": {"poll_interval": 3600, "cell_timeout": 3600}}
    request = {"vcpus": 1, "memory_mb": 1024, "force_hosts": ["busy"]}
    providers.add("busy", traits=["OWNER_NOVA"])
    cell.add_node("busy")
    instance = providers.allocate(cell.add_instance("busy"), busy={"MEMORY_MB": 16384})
    bridge.stop()
    with (
        start_bridge("bridge-slow", slow),
        cloud.daemon("scheduler-worker", "stormy"),
        Client(cloud.transport_url) as client,
    ):
        wait_until(lambda: client.show_host("busy"), ignore=InvalidRequest)
        del proxy.calls[:]
        began = time.monotonic()
        with ThreadPoolExecutor(20) as pool:
            calls = [pool.submit(client.select, **request) for _ in range(60)]
        assert all(isinstance(call.exception(), NoValidHost) for call in calls)
        most = 1 + (time.monotonic() - began) / refresh.SHORTEST_PAUSE
        assert 0 < proxy.calls.count("GET /resource_providers") <= most

        cell.update("instances", {"uuid": instance}, vm_state="deleted")
        providers.api("DELETE", f"/allocations/{instance}")
        assert client.select(**request)
    bridge.start()


def test_a_build_that_outlasts_its_claim_keeps_its_group_until_it_fails(cloud, new_host, cell, api):
    host, slow = new_host(), str(uuid.uuid4())
    request = {"vcpus": 1, "memory_mb": 1024, "group": Group("pair", "anti-affinity")}
    request["ignore_hosts"] = [row.host for row in cell.rows("compute_nodes") if row.host != host]
    config = {"ledger": {"claim_ttl": 0.5}, "host_cache": {"stale_after": 3600}}
    with (
        cloud.daemon("scheduler-worker", "patient", config) as worker,
        Client(cloud.transport_url) as client,
    ):

        def select(**more):
            """On a busy machine the bridge or its cell may fall silent for a moment."""
            return wait_until(lambda: client.select(**request, **more), ignore=SchedulerUnavailable)

        def assert_is_renewed():
            since = time.time()
            wait_until(lambda: client.list_claims()[0]["expires_at"] > since + 1, "a renewal")
            with pytest.raises(NoValidHost):
                select()

        wait_until(lambda: client.show_host(host), ignore=InvalidRequest)
        # Until it has heard a heartbeat, a worker lets so short a claim expire without asking.
        wait_until(lambda: client.status()["has_bridge"], "the bridge's heartbeat")
        api.insert("build_requests", instance_uuid=slow, project_id=PROJECT)
        select(instance_uuids=[slow])
        assert_is_renewed()

        # The conductor hands it to the host, where it waits for its turn.
        cell.add_instance(None, uuid=slow, vm_state="building")
        mapping = {"cell_id": api.rows("cell_mappings", name="cell1")[0].id, "project_id": PROJECT}
        api.insert("instance_mappings", instance_uuid=slow, **mapping)
        api.execute("DELETE FROM build_requests")
        assert_is_renewed()

        cell.update("instances", {"uuid": slow}, vm_state="error")
        worker.wait_for_log(f"The claim of instance {slow} on host {host!r} has expired")
        assert select()[0].host == host


def test_a_second_bridge_agrees_and_discovers_hosts(heard, new_host, start_bridge, cell):
    host = new_host(mapped=0)
    assert "not mapped" in heard.until(host).disabled_reason
    other = new_host()
    before = heard.reports.pop(other)

    second = start_bridge("bridge-a", {"scheduler": {"discover_hosts_in_cells_interval": 1}})

    heard.until(host, lambda report: report.enabled)
    heard.until(other)
    assert replace(heard.reports[other], timestamp=before.timestamp) == before
    wait_until(lambda: cell.rows("compute_nodes", host=host, mapped=1))
    assert second.stop() == 0


def test_the_service_record_beats_only_while_a_worker_answers(cloud, bridge, cell, add_cell):
    def record():
        rows = cell.rows("services", host="bridge-b", binary="nova-scheduler", topic="scheduler")
        return rows[0] if rows else None

    def is_complaining():
        return bridge.log.rfind("unless a worker answers") > bridge.log.rfind("Able to keep")

    # As with no super-conductor: the conductors' records are in another database than ours.
    _, other = add_cell()
    for host, version in (("retired", 57), ("current", 61)):
        other.insert(
            "services", host=host, binary="nova-conductor", version=version, report_count=0
        )
    wait_until(is_complaining)
    assert record() is None

    with cloud.daemon("scheduler-worker", "worker") as worker:
        first = wait_until(record)
        assert first.version == 61
        wait_until(lambda: record().last_seen_up > first.last_seen_up, "a second heartbeat")

        # Frozen, it still has its connections and is the queue's consumer.
        worker.send_signal(signal.SIGSTOP)
        wait_until(is_complaining)
        other.update("services", {"host": "current"}, version=66)
        worker.send_signal(signal.SIGCONT)

        wait_until(lambda: record().version == 66, "a heartbeat after the upgrade")


def test_with_heartbeats_in_memcached_the_table_does_not_count(
    bridge, heard, new_host, start_bridge, cell
):
    alive, silent = new_host(), new_host()
    cell.update("services", {"host": alive}, last_seen_up=utcnow() - timedelta(days=1))
    heard.until(alive, lambda report: not report.enabled)
    bridge.stop()
    with Memcached() as memcached:
        config = {
            "DEFAULT": CONFIG["DEFAULT"] | {"servicegroup_driver": "mc"},
            "cache": memcached.cache_options(),
        }
        conf = load_conf(config, oslo_cache.configure)
        region = oslo_cache.configure_cache_region(conf, oslo_cache.create_region())
        region.set(f"compute:{alive}", utcnow())

        other = start_bridge("bridge-mc", config)

        heard.until(alive, lambda report: report.enabled)
        heard.until(silent, lambda report: not report.enabled)
        region.delete(f"compute:{alive}")
        heard.until(alive, lambda report: not report.enabled)
        other.stop()
    bridge.start()


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ({"DEFAULT": {"log_file": "/dev/null/bridge.log"}}, "cannot set up log"),
        ({"DEFAULT": {"servicegroup_driver": "mc"}}, "servicegroup_driver: mc needs [cache]"),
        (
            {"api_database": {"connection": "sqlite://"}},
            "[api_database] connection: cannot read this schema, which has no table cell_mappings",
        ),
    ],
)
def test_a_bad_setting_stops_it_with_one_line(cloud, config, fault):
    with contextlib.closing(cloud.daemon("scheduler-nova-bridge", "faulty", config)) as bridge:
        assert bridge.start(wait=False).wait_exit() == 1
        assert bridge.log.splitlines()[-1].startswith(f"scheduler-nova-bridge: {fault}")
