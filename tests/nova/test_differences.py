"""Where a filter deliberately differs from Nova's: both verdicts, on one host."""

import json

import pytest

from scheduler_worker.service.scheduler import RefusedDecision
from tests.nova import oracle
from tests.support.builders import Cloud, report

HOST = report(
    "a",
    host_ip="192.0.2.1",
    hypervisor_version=6002000,
    supported_instances=[["x86_64", "xen", "hvm"]],
    cpu_info={"vendor": "Intel", "maxphysaddr": {"bits": 46}},
    stats={"speed": "fast"},
)
SIZES = {"vcpus": 1, "memory_mb": 512, "root_gb": 1}


def extra_spec(key, value):
    return "ComputeCapabilitiesFilter", {"flavor": SIZES | {"extra_specs": {key: value}}}


def image(**properties):
    return "ImagePropertiesFilter", {"image": {"img_hv_type": "xen", **properties}}


def query(*terms):
    return "JsonFilter", {"scheduler_hints": {"query": [json.dumps(terms)]}}


def near(address, cidr):
    hints = {"build_near_host_ip": [address], "cidr": [cidr]}
    return "SimpleCIDRAffinityFilter", {"scheduler_hints": hints}


CASES = {
    "a word against a number": (*extra_spec("speed", ">= 4"), "ValueError", False),
    "a bare <or>": (*extra_spec("speed", "<or>"), "IndexError", False),
    "a key of the report": (*extra_spec("capabilities:memory_mb", ">= 1"), False, True),
    "a triple's fields": (*image(hw_vm_mode="xen"), True, False),
    "address bits": (*image(hw_maxphysaddr_bits=42), "AttributeError", True),
    "an unknown operator": (*query("!=", 1, 2), "KeyError", False),
    "a missing value": (*query(">", "$nothing", 2, 1), True, False),
    "a nested not": (*query("and", ["not", True]), True, False),
    "text against a number": (*query(">", "$host", 1), "TypeError", False),
    "a path into cpu_info": (*query("=", "$cpu_info.vendor", "Intel"), "AttributeError", True),
    "a prefix with no slash": (*near("192.0.2.2", "24"), False, True),
    "a bad network": (*near("192.0.2.2", "/40"), "AddrFormatError", False),
}


@pytest.mark.parametrize(("name", "fields", "novas", "ours"), CASES.values(), ids=CASES)
def test_verdicts(name, fields, novas, ours):
    spec = oracle.request_spec(**{"flavor": SIZES, **fields})
    config = {"filter_scheduler": {"enabled_filters": name}}
    with oracle.nova_host_manager(config) as manager:
        try:
            verdict = bool(manager.get_filtered_hosts([oracle.host_state(HOST)], spec))
        except Exception as error:
            verdict = type(error).__name__
    assert verdict == novas

    cloud = Cloud(HOST, config=config)
    try:
        verdict = bool(cloud.scheduler.select(cloud.reader.read(oracle.as_sent(spec))).selections)
    except RefusedDecision:
        verdict = False
    assert verdict == ours
