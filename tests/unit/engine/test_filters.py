"""Each filter's verdict on one host, and the reason that it gives the operator."""

import json
from typing import NamedTuple

import msgspec
import pytest

from scheduler_worker.engine.booking import Booking
from scheduler_worker.state.draft import Draft
from tests.support.builders import Cloud, report


class Case(NamedTuple):
    """`reason` is None if the host passes."""

    filter: str
    reason: str | None
    host: dict = {}
    request: dict = {}
    metadata: list = []
    options: dict = {}


def specs(name, key, spec, reason=None, metadata=(), **host):
    return Case(name, reason, host, {"extra_specs": {key: spec}}, list(metadata))


def capability(*args, **host):
    return specs("ComputeCapabilitiesFilter", *args, **host)


def aggregate_spec(key, spec, metadata, reason=None, **host):
    return specs("AggregateInstanceExtraSpecsFilter", key, spec, reason, metadata, **host)


def image(properties, reason=None, options=None, **host):
    host.setdefault("supported_instances", [["x86_64", "xen", "hvm"]])
    return Case("ImagePropertiesFilter", reason, host, {"image": properties}, [], options or {})


def hinted(name, hints, reason=None, **host):
    return Case(name, reason, host, {"scheduler_hints": hints})


def near(address, cidr, host_ip, reason=None):
    hints = {"build_near_host_ip": address, "cidr": cidr}
    return hinted("SimpleCIDRAffinityFilter", hints, reason, host_ip=host_ip)


def query(value, reason=None, **host):
    return hinted("JsonFilter", {"query": json.dumps(value)}, reason, **host)


def isolated(image_id, hosts, reason=None, restrict=True):
    options = {
        "isolated_images": "secret",
        "isolated_hosts": hosts,
        "restrict_isolated_hosts_to_isolated_images": restrict,
    }
    return Case("IsolatedHostsFilter", reason, {}, {"image_id": image_id}, [], options)


CPU = {"vendor": "Intel", "features": ["aes", "avx"], "maxphysaddr": {"bits": 46}}
KVM = [["x86_64", "kvm", "hvm"]]
FAILS = "fails the query: "

CASES = {
    "all hosts": Case("AllHostsFilter", None, {"enabled": False}),
    "the zone of a host in none": Case(
        "AvailabilityZoneFilter", None, request={"availability_zone": "nova"}
    ),
    # ComputeFilter
    "a disabled host": Case(
        "ComputeFilter", "is disabled: new disk", {"enabled": False, "disabled_reason": "new disk"}
    ),
    "system metadata that the host supports": Case(
        "ComputeFilter",
        None,
        {"supported_instances": KVM},
        {"system_metadata": {"image_architecture": "amd64"}},
    ),
    "system metadata that it does not": Case(
        "ComputeFilter",
        "supports x86_64/kvm/hvm, but the instance needs architecture armv7l",
        {"supported_instances": KVM},
        {"system_metadata": {"image_architecture": "armv7l"}},
    ),
    "system metadata, and a host with no triples": Case(
        "ComputeFilter",
        "does not report what it supports, and the instance needs vm_mode hvm",
        request={"system_metadata": {"image_vm_mode": "hvm"}},
    ),
    # ComputeCapabilitiesFilter
    "a figure": capability("free_ram_mb", ">= 16384"),
    "a figure too small": capability(
        "free_ram_mb", ">= 16385", "has free_ram_mb 16384, which does not match '>= 16385'"
    ),
    "a figure as text": capability("capabilities:vcpus_total", "16"),
    "a figure against a word": capability(
        "vcpus_total", ">= many", "has vcpus_total 16, which does not match '>= many'"
    ),
    "a word against a number": capability(
        "speed", ">= 4", "has speed 'fast', which does not match '>= 4'", stats={"speed": "fast"}
    ),
    "a path": capability("capabilities:cpu_info:features", "<all-in> aes avx", cpu_info=CPU),
    "a path into JSON text": capability("capabilities:fw:v", "2", stats={"fw": '{"v": 2}'}),
    "a path into a word": capability(
        "capabilities:cpu_info:vendor", "Intel", "reports no cpu_info:vendor", cpu_info="a cpu"
    ),
    "a path into a figure": capability(
        "capabilities:free_ram_mb:x", "1", "reports no free_ram_mb:x"
    ),
    "a metric": capability("capabilities:metrics:cpu.percent", "<= 20", metrics={"cpu.percent": 9}),
    "a path into a metric": capability(
        "capabilities:metrics:load:x", "1", "reports no metrics:load:x", metrics={"load": 1}
    ),
    "an unknown key of the report": capability("capabilities:gpu:count", "= 2", gpu={"count": 4}),
    "a known key of the report": capability("capabilities:memory_mb", "== 16384"),
    "an unscoped key that the host lacks": capability("ssd", "true"),
    "an unscoped key of the report, which Nova would not read": capability("enabled", "no"),
    "a scoped key that it lacks": capability("capabilities:ssd", "true", "reports no ssd"),
    "an attribute with no value": capability("host_ip", "192.0.2.1", "reports no host_ip"),
    "another filter's scope": capability("quota:free_ram_mb", "0"),
    "address bits": capability("hw:maxphysaddr_bits", "46", cpu_info=CPU),
    "too few address bits": capability(
        "hw:maxphysaddr_bits",
        "48",
        "has cpu_info:maxphysaddr:bits 46, which does not match '>= 48'",
        cpu_info=CPU,
    ),
    # InstanceTypeFilter
    "a capability equal to the spec": specs("InstanceTypeFilter", "gpu", "fermi", gpu="fermi"),
    "a capability is not compared by operators": specs(
        "InstanceTypeFilter", "gpus", ">= 1", "has gpus 2, which does not match '>= 1'", gpus=2
    ),
    "a missing capability": specs("InstanceTypeFilter", "gpu", "fermi", "reports no gpu"),
    "a flavor that fits only by overcommit": Case(
        "InstanceTypeFilter",
        "has 384 MiB of RAM free, but the instance needs 1 GiB",
        {"memory_mb_used": 16000, "ram_allocation_ratio": 2},
    ),
    "a flavor on a disabled host": Case("InstanceTypeFilter", "is disabled", {"enabled": False}),
    # ImagePropertiesFilter
    "an image that asks nothing": image({}, supported_instances=[]),
    "old spellings": image({"architecture": "AMD64", "hypervisor_type": "xapi", "vm_mode": "hv"}),
    "a host's old spellings": image(
        {"hw_architecture": "i686"}, supported_instances=[["i386", "xapi", "pv"]]
    ),
    "a triple is compared field by field": image(
        {"hw_vm_mode": "xen"}, "supports x86_64/xen/hvm, but the instance needs vm_mode xen"
    ),
    "an architecture that nobody knows": image(
        {"hw_architecture": "z80"},
        "supports x86_64/xen/hvm, but the instance needs architecture z80",
    ),
    "a version in range": image(
        {"img_hv_type": "xen", "img_hv_requested_version": ">=6.2, <8"}, hypervisor_version=6002000
    ),
    "a version out of range": image(
        {"img_hv_type": "xen", "img_hv_requested_version": ">=6.2"},
        "has hypervisor version 6.1.9, not >=6.2",
        hypervisor_version=6001009,
    ),
    "a host with no version": image({"img_hv_type": "xen", "img_hv_requested_version": ">=6.2"}),
    "an image's address bits": image(
        {"img_hv_type": "xen", "hw_maxphysaddr_bits": 48},
        "has 46 address bits, but the image needs 48",
        cpu_info=CPU,
    ),
    "a host with no address bits": image({"img_hv_type": "xen", "hw_maxphysaddr_bits": 48}),
    # IsolatedHostsFilter
    "an isolated image on its host": isolated("secret", "a"),
    "an isolated image elsewhere": isolated(
        "secret", "b", "is not in isolated_hosts, and the image is isolated"
    ),
    "another image on an isolated host": isolated("other", "a", "is kept for isolated_images"),
    "no image on an isolated host": isolated(None, "a", "is kept for isolated_images"),
    "an unrestricted isolated host": isolated("other", "a", restrict=False),
    # Aggregate metadata
    "one of a list": aggregate_spec("tier", "gold", [{"tier": "silver, gold"}]),
    "one of two aggregates": aggregate_spec("tier", ">= 2", [{"tier": "fast"}, {"tier": "2"}]),
    "a label": aggregate_spec("aggregate_instance_extra_specs:a:b", "1", [], labels={"a:b": 1}),
    "an aggregate outranks a label": aggregate_spec(
        "ssd",
        "yes",
        [{"ssd": "no"}],
        "has ssd 'no', which does not match 'yes'",
        labels={"ssd": "yes"},
    ),
    "a key that no aggregate has": aggregate_spec("ssd", "yes", [], "is in no aggregate with ssd"),
    "a spec of another scope": aggregate_spec("quota:cpu_shares", "1", []),
    "an image for the aggregate": Case(
        "AggregateImagePropertiesIsolation",
        None,
        request={"image": {"os_distro": "rhel"}},
        metadata=[{"os_distro": "windows,rhel"}],
    ),
    "an image not for it": Case(
        "AggregateImagePropertiesIsolation",
        "has os_distro 'windows', which does not match 'rhel'",
        request={"image": {"os_distro": "rhel"}},
        metadata=[{"os_distro": "windows"}],
    ),
    "a property outside the namespace": Case(
        "AggregateImagePropertiesIsolation",
        None,
        request={"image": {"os_distro": "rhel"}},
        metadata=[{"os_distro": "windows"}],
        options={"aggregate_image_properties_isolation_namespace": "site"},
    ),
    "a project in a second key": Case(
        "AggregateMultiTenancyIsolation",
        None,
        metadata=[{"filter_tenant_id": "red", "filter_tenant_id2": "blue, project"}],
    ),
    "another project's host": Case(
        "AggregateMultiTenancyIsolation",
        "is kept for projects 'blue', 'red'",
        metadata=[{"filter_tenant_id": "red,blue"}],
    ),
    "a host for any flavor": Case("AggregateTypeAffinityFilter", None),
    "a host for other flavors": Case(
        "AggregateTypeAffinityFilter",
        "has instance_type 'large', 'medium', which does not match 'small'",
        request={"flavor": {"name": "small"}},
        metadata=[{"instance_type": "medium, large"}],
    ),
    # Load
    "room for one more operation": Case("IoOpsFilter", None, {"stats": {"io_workload": 7}}),
    "too many operations": Case(
        "IoOpsFilter",
        "has 8 I/O operations, and max_io_ops_per_host is 8",
        {"stats": {"io_workload": "8"}},
        metadata=[{"max_io_ops_per_host": "20"}],
    ),
    "the smallest of two ceilings": Case(
        "AggregateIoOpsFilter",
        "has 3 I/O operations, and max_io_ops_per_host is 3",
        {"stats": {"io_workload": 3}},
        metadata=[{"max_io_ops_per_host": "20"}, {"max_io_ops_per_host": "3"}],
    ),
    "too many instances": Case(
        "NumInstancesFilter",
        "has 2 instances, and max_instances_per_host is 2",
        {"instances": ["x", "y"]},
        options={"max_instances_per_host": 2},
    ),
    "a ceiling that is not a number": Case(
        "AggregateNumInstancesFilter",
        "has 50 instances, and max_instances_per_host is 50",
        {"stats": {"num_instances": 50}},
        metadata=[{"max_instances_per_host": "lots"}],
    ),
    "a missing metric": Case(
        "MetricsFilter",
        "reports no heat",
        {"metrics": {"load": 0}},
        options={"config": {"metrics": {"weight_setting": "load=1, heat=-1"}}},
    ),
    # Exact sizes
    "exactly the free RAM": Case("ExactRamFilter", None, {"memory_mb_used": 15360}),
    "more RAM": Case(
        "ExactRamFilter", "has 16 GiB of RAM free, but the instance needs exactly 1 GiB of RAM"
    ),
    "exactly the free vCPUs": Case("ExactCoreFilter", None, {"vcpus_used": 15}),
    "unknown vCPUs": Case(
        "ExactCoreFilter",
        "has 0 vCPUs free, but the instance needs exactly 1 vCPU",
        {"vcpus": None},
    ),
    "exactly the free disk": Case(
        "ExactDiskFilter", None, {"local_gb": 13}, {"flavor": {"ephemeral_gb": 2, "swap": 1024}}
    ),
    "a volume is no root disk": Case(
        "ExactDiskFilter", None, {"local_gb": 2}, {"flavor": {"ephemeral_gb": 2}, "is_bfv": True}
    ),
    # Earlier attempts and neighbours
    "a node that failed": Case(
        "RetryFilter",
        "failed an earlier attempt at this build",
        {},
        {"retry": {"hosts": [["a", "a"]]}},
    ),
    "another node of its host": Case("RetryFilter", None, {}, {"retry": {"hosts": [["a", "n2"]]}}),
    "a host that failed": Case(
        "RetryFilter", "failed an earlier attempt at this build", {}, {"retry": {"hosts": ["a"]}}
    ),
    "beside one of two": hinted("SameHostFilter", {"same_host": ["x", "y"]}, instances=["y"]),
    "beside none": hinted(
        "SameHostFilter", {"same_host": "x"}, "runs no instance in the same_host hint"
    ),
    "an empty hint": hinted("SameHostFilter", {"same_host": ""}),
    "apart": hinted("DifferentHostFilter", {"different_host": "x"}, instances=["y"]),
    "not apart": hinted(
        "DifferentHostFilter", {"different_host": ["x", "y"]}, "runs y", instances=["y"]
    ),
    "the default prefix": near("192.0.2.1", None, "192.0.2.200"),
    "a prefix with no slash": near("192.0.2.1", "16", "192.0.9.1"),
    "another network": near(
        "192.0.2.1", "/25", "192.0.2.200", "has host_ip 192.0.2.200, which is not in 192.0.2.0/25"
    ),
    "an IPv6 network": near("2001:db8::1", "/64", "2001:db8::ffff:1"),
    "another IP version": near("::", "/0", "0.0.0.1", "has host_ip 0.0.0.1, which is not in ::/0"),
    "no address": near("0.0.0.0", "/0", None, "has host_ip unset, which is not in 0.0.0.0/0"),
    "the same flavor, and one unknown": Case(
        "TypeAffinityFilter", None, {"instances": [{"uuid": "x", "flavor_id": 1}, "y"]}
    ),
    "another flavor": Case(
        "TypeAffinityFilter",
        "runs instances of flavor 2",
        {"instances": [{"uuid": "x", "flavor_id": 1}, {"uuid": "y", "flavor_id": 2}]},
    ),
    # JsonFilter
    "an empty query": query([]),
    "the first against all others": query(["<", 1, "$vcpus_total", "$free_ram_mb"]),
    "against one that fails": query(["<", 20, 30, "$vcpus_total"], FAILS + "$vcpus_total is 16"),
    "in": query(["in", "$host", "b", 3, "a"]),
    "the report": query(["=", "$capabilities.gpu.model", "t4"], gpu={"model": "t4"}),
    "the report, as in 2011": query([">=", "$compute.disk_available", 9], disk_available=9),
    "a flag": query(["and", "$capabilities.enabled", ["not", "$service.disabled"]]),
    "zero is a value": query(["=", "$num_instances", 0]),
    "a missing value does not shift the others": query(
        [">", "$capabilities.gpus", 2, 1], FAILS + "$capabilities.gpus is missing"
    ),
    "an unknown attribute": query(["=", "$nope", "$nope"], FAILS + "$nope is missing"),
    "not is true if any is false": query(["not", True, False]),
    "not gives a boolean": query(["or", ["not", True]], FAILS + "it is never true"),
    "text against a number": query([">", "$host", 1], FAILS + "$host is 'a'"),
    "a number too large for a float": query(["<", 1, 10**400], FAILS + "it is never true"),
}


def cloud_for(case):
    cloud = Cloud(report("a", **case.host), enabled_filters=[case.filter], **case.options)
    for number, metadata in enumerate(case.metadata):
        cloud.aggregate(f"aggregate{number}", ["a"], **metadata)
    return cloud


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_verdict_and_reason(case):
    cloud = cloud_for(case)
    if case.reason is None:
        assert cloud.passing(**case.request) == ["a"]
    else:
        assert cloud.why_not("a", **case.request) == f"{case.filter}: {case.reason}"
        assert f"{case.filter} removed the last host (needs " in cloud.refusal(**case.request)


@pytest.mark.parametrize(
    ("name", "metadata", "fields"),
    [
        ("AggregateMultiTenancyIsolation", {"filter_tenant_id": "secret"}, {}),
        ("AggregateTypeAffinityFilter", {"instance_type": "secret"}, {}),
        ("AggregateImagePropertiesIsolation", {"os_type": "secret"}, {"image": {"os_type": "x"}}),
        ("AggregateInstanceExtraSpecsFilter", {"tier": "secret"}, {"extra_specs": {"tier": "1"}}),
        ("RetryFilter", {}, {"retry": {"hosts": ["secret"]}}),
        ("IsolatedHostsFilter", {}, {}),
    ],
)
def test_a_refusal_tells_the_tenant_nothing_of_hosts_or_other_tenants(name, metadata, fields):
    cloud = Cloud(report("secret"), enabled_filters=[name], isolated_hosts="secret")
    cloud.aggregate("secret", ["secret"], **metadata)
    refusal = cloud.refusal(**fields)
    assert name in refusal
    assert "secret" not in refusal


def bad_query(text):
    return "JsonFilter", {"scheduler_hints": {"query": text}}


def bad_image(key, value):
    return "ImagePropertiesFilter", {"image": {"img_hv_type": "kvm", key: value}}


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        (*bad_query("free_ram_mb > 1"), "it is not JSON"),
        (*bad_query("[" * 100_000), "it is not JSON"),
        (*bad_query('{"and": 1}'), "it is not a list"),
        (*bad_query('["and", ["!=", 1, 2]]'), "'!=' is not one of = < > <= >= in and or not"),
        (*bad_query('[["and"], 1]'), "['and'] is not one of"),
        (*bad_query('["not", ' * 33 + "1" + "]" * 33), "nested more than 32 deep"),
        (*bad_query(json.dumps(["in", *range(1001)])), "more than 1000 terms"),
        (*bad_query(json.dumps(["or", *(f"${n}" for n in range(33))])), "more than 32 variables"),
        (*bad_image("img_hv_requested_version", "6.2"), "is '6.2', not a test such as"),
        (*bad_image("img_hv_requested_version", ">=new"), "is '>=new', not a test such as"),
        (*bad_image("hw_maxphysaddr_bits", "wide"), "is 'wide', not a whole number"),
        (
            "SimpleCIDRAffinityFilter",
            {"scheduler_hints": {"build_near_host_ip": "192.0.2.1", "cidr": "/40"}},
            "give '192.0.2.1/40', which is not a network",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_value_in_a_request_is_named(name, fields, reason):
    cloud = Cloud(report("a", supported_instances=KVM), enabled_filters=[name])
    assert reason in cloud.refusal(**fields)


def test_a_named_json_filter_with_no_query_asks_whether_the_flavor_fits():
    cloud = Cloud(report("a", memory_mb_used=16000, ram_allocation_ratio=2), report("b"))
    request = msgspec.structs.replace(cloud.request(), filter_names=("JsonFilter",))
    steps = cloud.scheduler.select(request).steps
    assert (steps[-1].name, steps[-1].before, steps[-1].after) == ("JsonFilter", 2, 1)


def test_hints_see_claims_and_every_node_of_a_host():
    nodes = [report(name[0], hypervisor_hostname=name) for name in ("a1", "a2", "b1")]
    cloud = Cloud(*nodes, enabled_filters=["SameHostFilter", "DifferentHostFilter"])
    assert cloud.select(uuids=["first"]) == ["a1"]
    assert cloud.passing(scheduler_hints={"same_host": "first"}) == ["a1", "a2"]
    assert cloud.passing(scheduler_hints={"different_host": "first"}) == ["b1"]


@pytest.mark.parametrize(
    "fields",
    [
        {"extra_specs": {"capabilities:metrics:load": "!= 5"}},
        {"scheduler_hints": {"query": '["and", "$metrics.load"]'}},
        {"scheduler_hints": {"query": '["<", "$metrics.load", 5]'}},
    ],
)
def test_a_metric_that_only_other_hosts_report_is_missing(fields):
    hosts = report("a", metrics={"load": -1}), report("b")
    cloud = Cloud(*hosts, enabled_filters=["ComputeCapabilitiesFilter", "JsonFilter"])
    assert cloud.passing(**fields) == ["a"]


def test_type_affinity_counts_claims():
    cloud = Cloud(report("a"), report("b"), enabled_filters=["TypeAffinityFilter"])
    assert cloud.select(flavor={"id": 1}) == ["a"]
    assert cloud.passing(flavor={"id": 2}) == ["b"]


@pytest.mark.parametrize(
    ("name", "metadata", "room"),
    [
        ("IoOpsFilter", {}, 8),
        ("AggregateIoOpsFilter", {"max_io_ops_per_host": "3"}, 3),
        ("NumInstancesFilter", {}, 5),
        ("AggregateNumInstancesFilter", {"max_instances_per_host": "2"}, 2),
        ("RamFilter", {"ram_allocation_ratio": "0.5"}, 16),
        ("AggregateRamFilter", {"ram_allocation_ratio": "0.5"}, 8),
        ("AggregateRamFilter", {"ram_allocation_ratio": "1.5"}, 24),
        ("AggregateRamFilter", {"ram_allocation_ratio": "plenty"}, 16),
        ("AggregateCoreFilter", {"cpu_allocation_ratio": "0.25"}, 4),
        ("AggregateDiskFilter", {"disk_allocation_ratio": "0.07"}, 7),
        ("InstanceTypeFilter", {}, 16),
    ],
)
def test_capacity_is_what_can_really_be_placed(name, metadata, room):
    cloud = Cloud(report("a"), enabled_filters=[name], max_instances_per_host=5)
    cloud.aggregate("all", ["a"], **metadata)
    driver = cloud.scheduler.engine.driver
    with Booking(Draft(cloud.cache, cloud.clock()), cloud.request()) as attempt:
        assert driver.filters[0].capacity(attempt.search()).tolist() == [room]
    assert f"for instance {room + 1} of {room + 1}" in cloud.refusal(room + 1)


@pytest.mark.parametrize(
    ("names", "host", "limits"),
    [
        (["ComputeFilter"], {}, (None, None, None)),
        (
            ["RamFilter", "CoreFilter", "DiskFilter"],
            {"ram_allocation_ratio": 1.5},
            (24576, 64, 1000),
        ),
        (
            ["AggregateRamFilter", "AggregateCoreFilter", "AggregateDiskFilter"],
            {},
            (32768, 64, 500),
        ),
        (["CoreFilter"], {"vcpus": None}, (None, None, None)),
        (
            ["ExactRamFilter", "ExactCoreFilter", "ExactDiskFilter"],
            {"memory_mb": 1024, "vcpus": 1, "local_gb": 10},
            (1024, 1, 10),
        ),
    ],
)
def test_limits(names, host, limits):
    cloud = Cloud(report("a", **host), enabled_filters=names)
    cloud.aggregate("all", ["a"], ram_allocation_ratio="2", disk_allocation_ratio="0.5")
    ((chosen,),) = cloud.decide().selections
    assert (chosen.limits.memory_mb, chosen.limits.vcpu, chosen.limits.disk_gb) == limits


@pytest.mark.parametrize("name", ["DiskFilter", "AggregateDiskFilter", "InstanceTypeFilter"])
def test_a_volume_backed_instance_needs_no_root_disk(name):
    cloud = Cloud(report("a", local_gb=5), enabled_filters=[name])
    assert cloud.select(3, root_gb=100, is_bfv=True) == ["a"] * 3


def test_a_plain_filter_holds_a_host_to_its_own_ratio_beside_the_aggregate_form():
    cloud = Cloud(
        report("a", memory_mb_used=16000), enabled_filters=["AggregateRamFilter", "RamFilter"]
    )
    cloud.aggregate("all", ["a"], ram_allocation_ratio="2")
    assert cloud.why_not("a") == "RamFilter: has 384 MiB free, but the instance needs 1 GiB of RAM"
    assert "RamFilter removed the last host (needs 1 GiB of RAM)" in cloud.refusal()
