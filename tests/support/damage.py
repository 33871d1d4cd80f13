"""Damaged reports, requests and files, and what must hold of each.

A `choose(n)` gives a number below n. Hypothesis is behind it in the tests, and atheris in
`tests.fuzz`.
"""

import contextlib
import copy
import json
import math

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.cmd.manage.inputs.fleets import read_fleet
from scheduler_worker.cmd.manage.inputs.requests import read_requests
from scheduler_worker.cmd.manage.simulate import to_events
from scheduler_worker.model.errors import InvalidRequest, NoValidHost, PluginFailed, SchedulerError
from scheduler_worker.model.limits import MAX_MESSAGE_LENGTH
from scheduler_worker.planning.simulation.replay import Replay
from scheduler_worker.service.api.nova_api import SchedulerApi
from scheduler_worker.service.api.reports import ReportApi
from tests.support import wire
from tests.support.builders import report, spec
from tests.support.domains import GROUP_FILTERS, RULE_FILTERS, cloud_of, profile, under
from tests.support.wire import as_sent


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


JUNK = [
    *(None, True, -1, 0, 2**53, 10**30, 10**500, 1.5, 1e-320, math.nan, math.inf),
    *("", "x", "-1", "1e999", "²", "\ud800", "a\x00\x1b[2J\n", "x" * 2000, "9" * 5000),
    *("0001-01-01T00:00:00+14:00", "9999-12-31T23:59:59.999999", '{"a": [1e999]}'),
    *([], [None], [[]], ["x", "x"], {}, {"x": []}, {"nova_object.data": 1}, nested(150)),
]
BYTES = [b"", b",", b";", b'"', b"\n", b"\r", b"\x00", b"\xff", b"[", b"}", b"-", b"e9", b"\\ud800"]

FULL_REPORT = report(
    "a",
    hypervisor_hostname="a.example.org",
    timestamp="2026-01-01T00:00:00Z",
    cpu_allocation_ratio=2.0,
    disabled_reason="none",
    supported_instances=[["x86_64", "kvm", "hvm"]],
    cpu_info={"vendor": "Intel"},
    stats={"failed_builds": 0},
    metrics={"cpu.percent": 12},
    traits=["CUSTOM_A"],
    labels={"rack": "r1", "availability_zone": "nova", "ram_weight_multiplier": "1"},
    inventories={"PCPU": {"total": 2, "allocation_ratio": 1.0}, "VCPU": {"total": 4, "used": 1}},
    instances=["x", {"uuid": "y", "flavor_id": 5, "image_properties": {"os_distro": "debian"}}],
    consumers=["x"],
    numa_cells=[
        {"id": 0, "memory": 4096, "cpuset": [1], "pcpuset": [0], "siblings": [[0, 1]]}
        | {"mempages": [{"size_kb": 4, "total": 2**20}]}
    ],
    pci_device_pools=[{"vendor_id": "8086", "product_id": "10fb", "count": 2, "tags": {"a": "b"}}],
    colour="red",
)
REPORTS = [
    FULL_REPORT,
    {"host": "a", "host_memory_total": 8192, "host_memory_free": 4096, "disk_total": 100},
    report("a", candidate_host_types={"gv": [profile(8, 8192, 100)]}),
]
_PINNED = {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "^0", "hw:mem_page_size": "4"}
_BY_CELL = {"hw:numa_nodes": "1", "hw:numa_cpus.0": "0", "hw:numa_mem.0": "1024"}
_HINTS = {"query": [">", "$free_ram_mb", 1], "same_host": ["x"], "group_scope": "rack"}
CALLS = [
    *map(wire.arguments, ["numa", "pci", "anti_affinity", "resize", "traits", "granular", "v4_0"]),
    {"spec_obj": spec(2, extra_specs=_PINNED | {"resources:VGPU": "0", "colour": "<in> red"})},
    {"spec_obj": spec(extra_specs=_BY_CELL, image={"hw_architecture": "x86_64"}, num_instances=1)},
    {"spec_obj": spec(instance_group={"policy": "affinity"}, **under("rack-affinity", **_HINTS))},
]
FLEET_TABLE = "host,vcpus,ram,cpu_allocation_ratio,enabled,Rack\n{},8,8192,1.5,yes,r1\n"
_CLAIM = {"id": "c", "instance_uuid": "i", "host": "a", "node": "a.example.org", "created_at": 1}
FLEETS = [
    FULL_REPORT,
    {
        "taken_at": 2,
        "hosts": REPORTS[::2],
        "aggregates": [{"name": "all", "hosts": ["a"], "metadata": {"rack": "r2"}}],
        "claims": [_CLAIM | {"expires_at": 3, "resources": {"VCPU": 1}, "groups": {"g": "rack"}}],
        "host_types": [{"id": "a", "host": "a", "node": "a", "type": "gv"}],
    },
]
REQUEST_TABLE = "vcpus,ram,group,policy,scope,trait:CUSTOM_A\n1,512,g,affinity,rack,required\n"
REQUEST_LINES = [
    [
        {"name": "n", "vcpus": 1, "ram": 1, "count": 2, "group": "g", "policy": "affinity"}
        | {"members": ["x"], "hints": {"same_host": "x"}, "extra_specs": {"a": "b"}}
        | {"force_hosts": ["a"], "is_bfv": True, "image_properties": {"os": "x"}},
        {"delete": "n"},
        {"spec": spec(instance_uuid="i", scheduler_hints={}), "hints": {"a": "b"}},
    ]
]
_ARGUMENTS = ("spec_obj", "instance_uuids", "request_spec", "filter_properties", "return_objects")
_FILTERS = [
    *("ComputeFilter", "ComputeCapabilitiesFilter", "ImagePropertiesFilter", "JsonFilter"),
    *("SameHostFilter", "NUMATopologyFilter", "PciPassthroughFilter", "DynamicAggregateFilter"),
    *GROUP_FILTERS,
    *RULE_FILTERS,
]


def one_of(choose, options):
    return options[choose(len(options))]


def _places(value):
    """Each container and key, but for those that nothing reads."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        if key == "nova_object.data" or not str(key).startswith(("nova_object.", "security_")):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from _places(value[key])


def damaged(choose, samples, junk=JUNK):
    """A sample in which a few values are junk, lost, or under a key that is junk."""
    value = copy.deepcopy(one_of(choose, samples))
    places = list(_places(value))
    for _ in range(1 + choose(3)):
        holder, key = one_of(choose, places)
        thing, how = copy.deepcopy(one_of(choose, junk)), choose(6)
        if how < 4 or isinstance(holder, list):
            holder[key] = thing
        elif (lost := holder.pop(key, None)) and how == 5:
            holder[str(thing)] = lost
    return value


def damaged_text(choose, text, junk=BYTES):
    data = text.encode()
    for _ in range(1 + choose(3)):
        at = choose(len(data) + 1)
        data = data[:at] + one_of(choose, junk) + data[at + choose(3) :]
    return data


def as_received(value):
    return json.loads(json.dumps(value))


@contextlib.contextmanager
def clear_errors(*kinds, starting=""):
    try:
        yield
    except PluginFailed:
        raise
    except kinds as error:
        if isinstance(error, InvalidRequest):
            assert str(error).isprintable() and 0 < len(str(error)) <= MAX_MESSAGE_LENGTH
            assert str(error).startswith(starting)


class Target:
    """A scheduler with most filters on. Each check leaves it as it was."""

    def __init__(self, directory):
        self.path = directory / "input"
        hosts = [FULL_REPORT | {"host": f"compute{n}", "memory_mb": 2**20} for n in (1, 2, 3)]
        self.cloud = cloud_of(*hosts, enabled_filters=_FILTERS, weight_classes=["all_weighers"])
        self.nodes = {node.key for node in self.cloud.cache.fleet.nodes}

    def check_report(self, given):
        """Its neighbours arrive. If it does too, it can be listed, read again and placed on."""
        cloud = self.cloud
        cast = as_received([report("first"), given, report("last", memory_mb=2**40)])
        api = ReportApi(cloud.scheduler)
        api.update_service_capabilities({}, "compute", "a", cast)
        assert cloud.node("first").total_usable_ram_mb == 16384
        assert cloud.select(memory_mb=2**39, ignore_hosts=self._others("last")) == ["last"]
        for node in cloud.cache.fleet.nodes[len(self.nodes) :]:
            listed = json.loads(json.dumps(as_sent(node.own_report), allow_nan=False))
            given = {name: value for name, value in listed.items() if value is not None}
            assert as_sent(read_report(listed, None)) == given
        for extra_specs in {}, {"hw:numa_nodes": "1", "cpu_info:vendor": "Intel"}:
            with clear_errors(NoValidHost):
                cloud.select(extra_specs=extra_specs)
        self._reset()

    def check_call(self, arguments):
        """It gets one of our errors and claims nothing, or it makes small claims."""
        cloud, reply = self.cloud, []
        api = SchedulerApi(cloud.scheduler, cloud.selector, cloud.reader, True)
        known = {name: value for name, value in arguments.items() if name in _ARGUMENTS}
        with clear_errors(SchedulerError):
            reply = api.select_destinations({}, **as_received(known))
            assert json.dumps(reply, allow_nan=False) != "[]"
        claims = list(cloud.cache.claims)
        assert len(claims) <= len(reply)
        assert all(len(json.dumps(plain(claim))) < 5000 for claim in claims)
        self._reset()

    def check_fleet(self, data):
        """The error names the file, or the fleet takes requests. Returns its reports."""
        self.path.write_bytes(data)
        with clear_errors(InvalidRequest, starting=str(self.path)):
            fleet = read_fleet(str(self.path))
            self._replay(fleet, REQUEST_TABLE.encode())
            return [node.report for node in fleet.nodes]

    def check_requests(self, data):
        self.path.write_text(json.dumps(FULL_REPORT))
        fleet = read_fleet(str(self.path))
        with clear_errors(InvalidRequest, starting=str(self.path)):
            self._replay(fleet, data)

    def _replay(self, fleet, requests):
        self.path.write_bytes(requests)
        events = list(to_events(read_requests(str(self.path)), self.cloud.reader))
        cache = fleet.restore(self.cloud.cache.fleet.settings)
        replay = Replay(self.cloud.scheduler.engine, cache, fleet.taken_at)
        assert not events or list(replay.run(events))[-1].events == len(events)

    def _others(self, host):
        return [node.host for node in self.cloud.cache.fleet.nodes if node.host != host]

    def _reset(self):
        cache = self.cloud.cache
        cache.claims.end(list(cache.claims))
        cache.remove_nodes({node.key for node in cache.fleet.nodes} - self.nodes)
