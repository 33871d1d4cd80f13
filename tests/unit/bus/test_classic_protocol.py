"""Versions 2.x and 3.x over RPC, against a worker on the in-process broker."""

import contextlib
import json
import threading
import uuid

import oslo_messaging
import pytest
from oslo_config import cfg

from scheduler_worker.cmd.worker.daemon import Worker
from scheduler_worker.conf import load
from tests.support.builders import new_uuids, report
from tests.support.classic import BARE_METAL, LIBVIRT, XENAPI
from tests.support.processes import write_config
from tests.support.waiting import DEADLINE, wait_until

FLAVOR = {"id": 5, "name": "m1.medium", "memory_mb": 8192, "vcpus": 2, "root_gb": 40}
SMALL = {"id": 1, "memory_mb": 1024, "vcpus": 1, "root_gb": 1}


class ClassicCloud:
    """A worker, and what an old compute host and an old conductor would send it."""

    def __init__(self, worker):
        self._worker = worker
        target = oslo_messaging.Target(topic=worker.conf.scheduler.topic)
        self._client = oslo_messaging.get_rpc_client(worker.transport, target, timeout=30)

    def call(self, method, version, namespace=None, **arguments):
        client = self._client.prepare(version=version, namespace=namespace)
        return client.call({}, method, **arguments)

    def status(self):
        return self.call("status", "1.0", "worker")

    def cast(self, host, capabilities, service_name="compute"):
        version = "2.4" if isinstance(capabilities, list) else "2.0"
        self._client.prepare(fanout=True, version=version).cast(
            {},
            "update_service_capabilities",
            service_name=service_name,
            host=host,
            capabilities=capabilities,
        )

    def announce(self, host, capabilities):
        """Returns when the worker has one more node for each report."""
        added = len(capabilities) if isinstance(capabilities, list) else 1
        expected = self.status()["hosts"] + added
        self.cast(host, capabilities)
        wait_until(lambda: self.status()["hosts"] == expected)

    def node(self, name):
        return self._worker.assembly.scheduler.owner.run(
            lambda cache, now: cache.fleet.named(name)[0]
        )

    def destinations(self, count=1, version="2.7", method="select_destinations", **parts):
        """`properties` is the filter_properties; the rest goes in the request_spec."""
        properties = parts.pop("properties", {})
        spec = {"instance_uuids": new_uuids(count), "instance_type": SMALL} | parts
        return self.call(method, version, request_spec=spec, filter_properties=properties)

    def hosts(self, count=1, **parts):
        return self.destinations(count, "2.6", "select_hosts", **parts)

    def failure(self, *args, **parts):
        with pytest.raises(oslo_messaging.RemoteError) as caught:
            self.destinations(*args, **parts)
        return f"{caught.value.exc_type}: {caught.value.value}"


@pytest.fixture
def start(tmp_path):
    """Keyword arguments are options of `[DEFAULT]`, as in an old nova.conf."""
    with contextlib.ExitStack() as stack:

        def started(*reports, host_cache=None, **options):
            topic = uuid.uuid4().hex
            bus = {"transport_url": "kombu+memory://", "scheduler_topic": topic}
            sections = {
                "DEFAULT": {"state_path": tmp_path, **bus, **options},
                "host_cache": {"warmup_time": 0, "report_topic": f"{topic}-reports"}
                | (host_cache or {}),
            }
            conf = load(["--config-file", str(write_config(tmp_path / "nova.conf", sections))])
            cloud = ClassicCloud(stack.enter_context(Worker(conf)))
            if reports:
                cloud.announce("any", list(reports))
            return cloud

        yield started


def test_two_fit_the_overcommitted_host_and_three_do_not(start):
    cloud = start(
        scheduler_default_filters="RamFilter,ServerGroupAffinityFilter", ram_allocation_ratio=1.5
    )
    cloud.announce("kvm1", LIBVIRT)
    request = {
        "instance_type": FLAVOR | {"flavorid": "3", "swap": 0, "extra_specs": {}},
        "instance_properties": {
            "project_id": "p1",
            "os_type": "linux",
            "availability_zone": None,
            "system_metadata": {"image_architecture": "x86_64"},
        },
        "image": {"properties": {"architecture": "x86_64"}},
        "filter": None,
        "properties": {
            "scheduler_hints": {},
            "ignore_hosts": [],
            "force_hosts": [],
            "force_nodes": [],
            "retry": {"num_attempts": 1, "hosts": [["kvm9", "kvm9.example.org"]]},
            "group_updated": True,
            "group_policies": ["affinity"],
            "group_hosts": [],
        },
    }
    assert cloud.failure(3, **request).startswith("NoValidHost: No valid host was found. ")
    assert cloud.status()["claims"] == 0
    assert cloud.destinations(2, **request) == 2 * [
        {"host": "kvm1", "nodename": "kvm1.example.org", "limits": {"memory_mb": 49152.0}}
    ]


def test_xenapi_bytes_are_converted_and_its_false_is_false(start):
    cloud = start()
    cloud.announce("xen1", [XENAPI | {"enabled": "false"}])
    node = cloud.node("xs1")
    assert (node.total_usable_ram_mb, node.free_ram_mb) == (65536, 49152)
    assert (node.total_usable_disk_gb, node.free_disk_mb) == (1024, 768 * 1024)
    assert "ComputeFilter removed the last host" in cloud.failure()

    cloud.announce("xen2", [XENAPI])
    assert cloud.hosts(instance_type=SMALL | {"vcpus": 500}) == ["xen2"]


def test_triples_are_compared_field_by_field(start):
    cloud = start(
        report("a", supported_instances=[["x86_64", "xen", "hvm"]]),
        scheduler_default_filters="ComputeFilter",
    )

    def instance(**metadata):
        return {"instance_properties": {"system_metadata": metadata}}

    assert cloud.hosts(**instance(image_architecture="x86_64")) == ["a"]
    assert "ComputeFilter" in cloud.failure(**instance(image_architecture="armv7l"))
    assert "ComputeFilter" in cloud.failure(**instance(image_vm_mode="xen"))


@pytest.mark.parametrize("spread_first, expected", [(False, "abcab"), (True, "aabbc")])
def test_the_base_scheduler_deals_instances_in_turn(start, spread_first, expected):
    cloud = start(
        *map(report, "cab"),
        scheduler_driver="nova.scheduler.base_scheduler.BaseScheduler",
        spread_first=spread_first,
    )
    assert cloud.hosts(5) == list(expected)


@pytest.mark.parametrize("weight, expected", [(-1.0, "aab"), (1.0, "bbb")])
def test_fill_first_spreads_or_packs(start, weight, expected):
    cloud = start(
        report("a", memory_mb=4096),
        report("b", memory_mb=3072),
        least_cost_functions="nova.scheduler.least_cost.compute_fill_first_cost_fn",
        compute_fill_first_cost_fn_weight=weight,
    )
    assert cloud.hosts(3) == list(expected)


def test_every_version_is_served_on_one_topic(start):
    cloud = start(report("a"))
    wrapped = {"nova_object.name": "Flavor", "nova_object.data": SMALL}
    expected = [{"host": "a", "nodename": "a", "limits": {}}]
    for version in ("2.7", "2.9", "3.0", "4.0"):
        assert cloud.destinations(version=version) == expected
    assert cloud.destinations(version="3.1", instance_type=wrapped) == expected
    assert "UnsupportedVersion" in cloud.failure(version="3.2")
    assert "NoSuchMethod" in cloud.failure(version="3.0", method="select_hosts")


def test_only_version_2_counts_the_attempt(start):
    cloud = start(report("a"))

    def attempts(number, **more):
        return {"properties": {"retry": {"num_attempts": number, "hosts": []}, **more}}

    assert cloud.destinations(version="2.7", **attempts(2))
    assert "Exceeded max scheduling attempts 3" in cloud.failure(version="2.7", **attempts(3))
    assert cloud.destinations(version="3.0", **attempts(3))
    assert "Exceeded max scheduling attempts 3" in cloud.failure(version="3.0", **attempts(4))
    assert cloud.destinations(version="2.7", **attempts(9, force_hosts=["a"]))


def test_a_request_may_bring_its_own_filters(start):
    cloud = start(report("a", enabled=False))
    for keeps_the_configured in (None, [], ""):
        assert "ComputeFilter" in cloud.failure(filter=keeps_the_configured)
    assert "ComputeFilter" in cloud.failure(
        properties={"scheduler_hints": {"filter": "AllHostsFilter"}}
    )
    assert cloud.hosts(filter="nova.scheduler.filters.AllHostsFilter") == ["a"]
    assert cloud.failure(filter=["Nope", "RamFilter", "os.system"]) == (
        "SchedulerHostFilterNotFound: Scheduler Host Filter Nope, os.system could not be found."
    )


def test_the_filters_of_2011_read_xenapi_reports(start):
    cloud = start(ram_allocation_ratio=1.5)  # or the always-on check would refuse first
    cloud.announce("xen1", XENAPI)
    too_large = {"memory_mb": 50_000, "local_gb": 10}
    for name in ("InstanceTypeFilter", "JsonFilter"):
        assert cloud.hosts(filter=name, instance_type={"memory_mb": 64, "local_gb": 10}) == ["xen1"]
        assert f"{name} removed" in cloud.failure(filter=name, instance_type=too_large)
    query = json.dumps([">=", "$compute.host_memory_free", 50 << 30])
    hints = {"scheduler_hints": {"query": query}}
    assert cloud.hosts(filter="JsonFilter", properties=hints) == ["xen1"]


def test_select_hosts_gives_all_the_names_or_none(start):
    cloud = start()
    second = BARE_METAL | {"hypervisor_hostname": "second"}
    cloud.announce("bm1", [BARE_METAL, second])
    assert cloud.failure(3, "2.6", "select_hosts").startswith("NoValidHost")
    assert cloud.hosts(2) == ["bm1", "bm1"]
    assert "vacancy" in cloud.failure()


def test_a_report_in_an_unknown_dialect_is_kept_with_a_warning(start, caplog):
    cloud = start()
    cloud.announce("odd", {"ram_bytes": 1 << 34, "vcpus": 4})
    wait_until(lambda: "Kept a report of host 'odd'" in caplog.text)
    assert "RAM (memory_mb or host_memory_total), disk (local_gb or disk_total)," in caplog.text
    assert "vacancy removed" in cloud.failure()


def test_other_services_are_ignored_and_null_is_an_empty_report(start):
    cloud = start()
    cloud.cast("storage", LIBVIRT, service_name="volume")
    cloud.cast("silent", None)
    wait_until(lambda: cloud.status()["hosts"])
    assert (cloud.status()["hosts"], cloud.node("silent").total_usable_ram_mb) == (1, 0)


def test_swap_is_charged(start):
    cloud = start(report("a", local_gb=5), scheduler_default_filters="DiskFilter")
    swapping = SMALL | {"swap": 2048}
    assert cloud.hosts(instance_type=swapping) == ["a"]
    assert "DISK_GB removed" in cloud.failure(instance_type=swapping)


def test_limits_do_not_linger_into_the_next_request(start):
    cloud = start(report("a"))
    assert cloud.destinations(filter="RamFilter")[0]["limits"] == {"memory_mb": 16384}
    assert cloud.destinations()[0]["limits"] == {}


def test_the_base_scheduler_filters_a_request_with_no_flavor(start):
    cloud = start(report("a", enabled=False), report("b"), scheduler_driver="BaseScheduler")
    assert cloud.hosts(2, instance_type=None, instance_properties=SMALL) == ["b", "b"]


class OldComputeHost:
    target = oslo_messaging.Target(version="2.27")

    def __init__(self):
        self.was_asked = threading.Event()

    def publish_service_capabilities(self, context):
        self.was_asked.set()


def test_a_worker_that_starts_asks_old_compute_hosts_to_report(start, request):
    host, target = OldComputeHost(), oslo_messaging.Target("nova", "compute", server="kvm1")
    transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), "kombu+memory://")
    server = oslo_messaging.get_rpc_server(transport, target, [host])
    server.start()
    for step in (transport.cleanup, server.wait, server.stop):
        request.addfinalizer(step)

    start(host_cache={"resync_topics": "compute"})
    assert host.was_asked.wait(DEADLINE)
