"""The bridge's reader of load, against a real Prometheus."""

import threading

import pytest

from scheduler_worker.openstack.bridge.load import LoadReader
from tests.nova.cloud.web import WebServer, reply
from tests.support.builders import instance, load_conf, running
from tests.support.prometheus import PASSWORD, Exporters, as_in_kolla, scraping
from tests.support.servers import LOOPBACK, free_port
from tests.support.waiting import wait_until

GUESTS = {
    "kolla": {"uuid-of-k1": 3, "uuid-of-k2": 0.5},
    "atmosphere": {"uuid-of-a1": 2},
    "other-network": {"uuid-of-o1": 1},
    "twice": {"uuid-of-t1": 2},
    "empty": {},
}
TARGETS = [
    *as_in_kolla("kolla", "192.0.2.1"),
    *((("atmosphere", exporter, "atmosphere")) for exporter in ("node", "libvirt")),
    *as_in_kolla("other-network", "[2001:db8::7]"),
    *as_in_kolla("twice", "twice.example") * 2,
    *as_in_kolla("empty", "192.0.2.5"),
    ("controller", "node", "192.0.2.9:9100"),
]
ADDRESSES = {"kolla": "192.0.2.1", "empty": "192.0.2.5"}


@pytest.fixture(scope="module")
def exporters():
    return Exporters(8, lambda host: GUESTS.get(host, {}))


@pytest.fixture(scope="module")
def prometheus(exporters):
    with scraping(exporters, TARGETS) as server:
        Bridge(server.options()).wait_for(lambda loads: len(loads) == len(GUESTS))
        yield server


class Bridge:
    """A reader, with the nodes that a bridge would give it, and a publisher that keeps the last."""

    def __init__(self, options, guests=GUESTS):
        self.reader = LoadReader(load_conf({"load": options}), self)
        self._reports = [
            running(
                host,
                *(instance(uuid, vcpus=4) for uuid in uuids),
                vcpus=8,
                enabled=True,
                hypervisor_hostname=f"{host}.example",
                host_ip=ADDRESSES.get(host),
            )
            for host, uuids in guests.items()
        ]

    def publish_load(self, entries):
        self._loads = {each["host"]: each["load"] for each in entries}

    def poll(self):
        self.reader.read_soon(lambda: self._reports)
        self.reader.poll()
        return self._loads

    def wait_for(self, condition):
        return wait_until(lambda: condition(loads := self.poll()) and loads, "the load")


def near(cpus):
    return pytest.approx(cpus, abs=0.3)


def test_each_host_is_found_by_its_address_its_name_or_its_guests(prometheus, exporters):
    exporters.own["kolla"], exporters.waiting["empty"] = 1, 7
    bridge = Bridge(prometheus.options())
    expected = {
        host: {"cpu": cpus, "previous_cpu": cpus, "instances": near(guests)}
        for host, guests in GUESTS.items()
        for cpus in [near(sum(guests.values()) + exporters.own[host])]
    }
    assert bridge.wait_for(lambda loads: loads == expected)
    assert bridge.reader.fault == ""


def test_a_host_whose_scrapes_stop_or_begin_never_seems_busy(prometheus, exporters):
    # With `rate`, the part of this long window that has no samples would count as busy.
    bridge, seen = Bridge(prometheus.options() | {"average_over": 300}), []

    def has_it(loads):
        seen.append(loads.get("atmosphere", {}).get("cpu", 0))
        return "atmosphere" in loads

    exporters.down.add("atmosphere")
    bridge.wait_for(lambda loads: "kolla" in loads and not has_it(loads))
    assert "has no load of" in bridge.reader.fault
    exporters.down.clear()
    bridge.wait_for(has_it)
    assert max(seen) == near(2)


def test_counters_that_stand_still_are_not_taken_for_a_full_host(prometheus, exporters):
    # In this long window, the average would take minutes to show that the counters have stopped.
    bridge = Bridge(prometheus.options() | {"average_over": 300})
    exporters.frozen.add("twice")
    try:
        bridge.wait_for(lambda loads: "kolla" in loads and "twice" not in loads)
    finally:
        exporters.frozen.clear()


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"prometheus_password": "battery-staple"}, "refuses the login"),
        ({"prometheus_ca_file": None}, "fails TLS"),
        ({"prometheus_ca_file": "/no/such/file"}, "prometheus_ca_file cannot be read"),
        ({"prometheus_url": "admin:battery-staple@prometheus"}, "is not like https://"),
        ({"host_query": "sum(("}, "host_query with: invalid parameter"),
        ({"host_query": "1"}, "no vector of samples"),
        ({"host_query": "no_such_series"}, "nothing for [load] host_query"),
        ({"host_query": "up * 0 / 0"}, "nothing for [load] host_query"),
        ({"host_query": "max by (instance) (up) / 8"}, "must give a number of CPUs, and no share"),
        ({"host_query": "vector(3)"}, "names no compute host"),
        ({"host_query": "max by (instance) (up) * 95"}, "is said to have 95 busy CPUs, of 8"),
    ],
)
def test_a_bad_setting_gives_no_load_and_is_named(prometheus, changes, fault, caplog):
    bridge = Bridge(prometheus.options() | changes)
    wait_until(lambda: not bridge.poll() and fault in bridge.reader.fault, "the fault")
    assert fault in caplog.text
    assert not [secret for secret in (PASSWORD, "battery-staple") if secret in caplog.text]


def test_guests_in_nanoseconds_are_not_believed(prometheus):
    bridge = Bridge(
        prometheus.options() | {"instance_query": "1e9 * libvirt_domain_openstack_info"}
    )
    bridge.wait_for(lambda loads: list(loads) == ["empty"])
    assert "a server of 4 vCPUs that is said to use 1e+09 CPUs" in bridge.reader.fault


def test_an_exporter_that_names_no_host_is_joined_by_uuid(prometheus):
    query = "max by (instance_id) (libvirt_domain_openstack_info)"
    loads = Bridge(prometheus.options() | {"instance_query": query}).wait_for(
        lambda x: "kolla" in x
    )
    assert loads["kolla"]["instances"] == {"uuid-of-k1": 1, "uuid-of-k2": 1}


def test_without_the_libvirt_exporter_hosts_have_load_and_the_lack_is_named(prometheus):
    bridge = Bridge(prometheus.options() | {"instance_query": "no_such_series"})
    assert bridge.wait_for(lambda loads: "kolla" in loads)["kolla"]["instances"] == {}
    assert "so no host can be relieved" in bridge.reader.fault


def test_another_clouds_prometheus_is_not_believed_though_its_hosts_have_our_names(prometheus):
    bridge = Bridge(prometheus.options(), {"kolla": ["ours"], "empty": []})
    assert bridge.poll() == {}
    assert "Is it another's Prometheus?" in bridge.reader.fault


def test_a_prometheus_that_is_absent_slow_or_something_else():
    def fault_of(url, **options):
        bridge = Bridge({"prometheus_url": url} | options)
        assert bridge.poll() == {}
        return bridge.reader.fault

    def answer(environ, start_response):
        if environ["PATH_INFO"].startswith("/slow"):
            is_over.wait()
        return reply(start_response, 502, b"<html>")

    is_over = threading.Event()
    with WebServer(answer) as server:
        assert "does not answer within" in fault_of(f"{server.url}/slow", prometheus_timeout=0.1)
        is_over.set()
        assert "status 502" in fault_of(server.url)
    assert "cannot be reached" in fault_of(f"http://{LOOPBACK}:{free_port()}")
