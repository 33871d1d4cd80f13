"""Tests the reading of NUMA and PCI data, as hosts report it and as callers ask for it."""

import json

import msgspec
import pytest

from scheduler_worker.bus.wire.guest_pci import parse_pci_aliases
from scheduler_worker.bus.wire.hardware import numa_limits_primitive, parse_hardware_demand
from scheduler_worker.bus.wire.host_hardware import parse_host_hardware
from scheduler_worker.model.errors import ConfigError, InvalidRequest
from scheduler_worker.model.hardware import (
    GuestCell,
    GuestTopology,
    HardwareDemand,
    HostHardware,
    NumaLimits,
    PciRequest,
)
from scheduler_worker.model.numa_specs import cpu_split
from scheduler_worker.model.spec import Flavor, Image
from tests.support import wire
from tests.support.hardware import cell, devices, guest, pool

PLAIN = Flavor(4, 2048), Image()
CARD = '{"name": "card", "vendor_id": "8086", "product_id": "1520", "device_type": "type-PCI"}'


def recorded_request(name):
    spec = wire.fields(wire.arguments(name)["spec_obj"])
    given = wire.fields(spec["flavor"])
    return spec, Flavor(given["vcpus"], given["memory_mb"], extra_specs=given["extra_specs"])


def test_a_recorded_numa_request():
    spec, flavor = recorded_request("numa")
    alike = {"memory": 1024, "dedicated_cpus": 2, "page_size": 2048, "cpu_policy": "dedicated"}
    expected = HardwareDemand(
        GuestTopology((GuestCell(emulator_cpus=1, **alike), GuestCell(**alike)))
    )
    assert parse_hardware_demand(spec, flavor, Image()) == expected
    assert parse_hardware_demand({}, flavor, Image()) == expected
    assert cpu_split(flavor, Image()) == (0, 5)


def test_a_recorded_pci_request():
    spec, flavor = recorded_request("pci")
    card = ("dev_type", "type-pci"), ("product_id", "1520"), ("vendor_id", "8086")
    expected = HardwareDemand(pci=(PciRequest(1, (card,)),))
    assert parse_hardware_demand(spec, flavor, Image()) == expected
    assert parse_hardware_demand({}, flavor, Image(), parse_pci_aliases([CARD])) == expected


def test_a_recorded_plain_request_asks_for_nothing():
    spec, flavor = recorded_request("boot")
    assert parse_hardware_demand(spec, flavor, Image()) is None
    assert cpu_split(flavor, Image()) is None


def test_limits_are_those_that_nova_sent():
    limits = wire.fields(wire.fields(wire.result("numa")[0][0])["limits"])["numa_topology"]
    del limits["nova_object.changes"]
    assert numa_limits_primitive(NumaLimits(4.0, 1.0)) == limits


@pytest.mark.parametrize("name", ["numa", "pci"])
def test_old_callers_send_json_text(name):
    spec, flavor = recorded_request(name)
    as_text = {key: json.dumps(spec[key]) for key in ("numa_topology", "pci_requests")}
    expected = parse_hardware_demand(spec, flavor, Image())
    assert parse_hardware_demand(as_text, flavor, Image()) == expected


def test_old_callers_list_pinned_vcpus_as_cpuset():
    topology = {"cells": [{"id": 0, "cpuset": [0, 1], "memory": 512, "cpu_policy": "dedicated"}]}
    demand = parse_hardware_demand({"numa_topology": topology}, *PLAIN)
    assert demand == guest(2, 512, cpu_policy="dedicated")


def test_a_null_topology_is_the_callers_last_word():
    _, flavor = recorded_request("numa")
    assert parse_hardware_demand({"numa_topology": None}, flavor, Image()) is None


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ({"resources:PCPU": "4"}, {}),
        (
            {"resources:PCPU": "4", "trait:HW_CPU_HYPERTHREADING": "forbidden"},
            {"cpu_thread_policy": "isolate"},
        ),
    ],
)
def test_placement_style_specs_pin_too(specs, expected):
    demand = parse_hardware_demand({}, Flavor(4, 2048, extra_specs=specs), Image())
    assert demand == guest(4, 2048, cpu_policy="dedicated", **expected)


def test_an_image_may_list_its_cells():
    image = {"hw_numa_nodes": 2, "hw_numa_cpus": [[0], [1, 2]], "hw_numa_mem": [256, 768]}
    assert guest(3, image=image).topology.cells == (GuestCell(256, 1), GuestCell(768, 2))


def test_a_demand_survives_the_ledger():
    demand = guest(
        cpu_policy="dedicated",
        mem_page_size="large",
        pci=[devices(2, "socket", physical_network=None)],
        networks={"physnets": ["a"], "tunneled": True},
    )
    stored = msgspec.json.decode(msgspec.json.encode(demand), type=HardwareDemand)
    assert (stored, hash(stored)) == (demand, hash(demand))


def one_cell(**fields):
    return {"numa_topology": {"cells": [{"memory": 1, **fields}]}}


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"numa_topology": "{"}, "numa_topology"),
        ({"numa_topology": 7}, "numa_topology"),
        ({"numa_topology": {"cells": [3]}}, "numa_topology.cells"),
        ({"numa_topology": {"cells": [{"memory": 1}] * 129}}, "numa_topology.cells"),
        (one_cell(memory=-1), "memory"),
        (one_cell(pagesize=-4), "pagesize"),
        (one_cell(cpu_policy="fast"), "cpu_policy"),
        ({**one_cell(), "network_metadata": {"physnets": 1}}, "network_metadata.physnets"),
        ({"pci_requests": [{"count": 1}]}, "spec"),
        ({"pci_requests": [devices("many")]}, "pci_requests.count"),
        ({"pci_requests": [devices(1, "near")]}, "pci_requests.numa_policy"),
        ({"pci_requests": [devices()] * 257}, "pci_requests"),
    ],
)
def test_a_malformed_request_names_the_field(spec, named):
    with pytest.raises(InvalidRequest, match=named):
        parse_hardware_demand(spec, *PLAIN)


ONE_CELL = {"numa_nodes": 1, "numa_cpus_0": "0-1", "numa_mem_0": 1024}


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"numa_nodes": "two"}, "hw:numa_nodes: Expected `int`"),
        ({"numa_nodes": 0}, "hw:numa_nodes: Expected `int` >= 1"),
        ({"numa_nodes": 3}, "do not divide by 3"),
        ({"numa_nodes": 1, "image": {"hw_numa_nodes": 1}}, "cannot override"),
        ({"numa_nodes": 1, "vcpus": 10**9}, "at most 16384"),
        ({**ONE_CELL, "numa_nodes": 2}, "must each describe 2 cells"),
        ({**ONE_CELL, "numa_cpus_0": "0"}, "exactly one cell"),
        ({**ONE_CELL, "numa_cpus_0": "0-999999999"}, "not a CPU number"),
        ({**ONE_CELL, "numa_mem_0": 1}, "add up to the flavor's 1024 MiB"),
        ({**ONE_CELL, "numa_mem_0": "lots"}, "hw:numa_mem"),
        ({"cpu_policy": "Dedicated"}, "hw:cpu_policy"),
        ({"cpu_policy": "shared", "image": {"hw_cpu_policy": "dedicated"}}, "of the image"),
        ({"cpu_policy": "mixed"}, "needs either"),
        ({"cpu_policy": "mixed", "cpu_dedicated_mask": "2"}, "some of the vCPUs 0-1"),
        ({"cpu_thread_policy": "require"}, "needs hw:cpu_policy"),
        ({"mem_page_size": "huge"}, "'huge' is not small, large, any or a size"),
        ({"mem_page_size": "9" * 400 + "GB"}, "is not small, large, any or a size"),
        ({"image": {"hw_mem_page_size": "2MB"}}, "needs hw:mem_page_size=large or any"),
    ],
)
def test_a_bad_extra_spec_says_what_is_wrong(specs, message):
    with pytest.raises(InvalidRequest, match=message):
        guest(**specs)


def by_alias(entries, *lines, **specs):
    flavor = Flavor(1, 1, extra_specs={"pci_passthrough:alias": entries, **specs})
    return parse_hardware_demand({}, flavor, Image(), parse_pci_aliases(lines)).pci


def test_aliases_of_one_name_are_alternatives_and_the_flavors_policy_wins():
    policy = {"hw:pci_numa_affinity_policy": "socket"}
    (request,) = by_alias(" card : 2 ", CARD, CARD.replace("1520", "10fb"), **policy)
    assert [dict(spec)["product_id"] for spec in request.specs] == ["1520", "10fb"]
    assert (request.count, request.numa_policy) == (2, "socket")


@pytest.mark.parametrize(
    ("entries", "message"),
    [("gpu:1", "does not define 'gpu'"), ("card", "like card:1"), ("card:x", "like card:1")],
)
def test_a_bad_alias_in_a_flavor(entries, message):
    with pytest.raises(InvalidRequest, match=message):
        by_alias(entries, CARD)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["card"], "JSON is malformed"),
        (['{"name": "card"}'], "needs vendor_id and product_id"),
        ([CARD.replace("8086", "intel")], "vendor_id"),
        ([CARD.replace("device_type", "type")], "unknown field `type`"),
        ([CARD, CARD.replace("}", ', "numa_policy": "required"}')], "numa_policy"),
    ],
)
def test_a_bad_alias_in_the_config(lines, message):
    with pytest.raises(ConfigError, match=message):
        parse_pci_aliases(lines)


def test_a_host_without_either_key_has_no_hardware():
    assert parse_host_hardware(None, None) == parse_host_hardware([], []) == HostHardware()


def test_hosts_share_what_is_equal():
    def parsed(pinned):
        return parse_host_hardware([cell(dedicated=8, threads=2, pinned=pinned)], [pool(2)])

    first, again, other = parsed([0]), parsed([0]), parsed([1])
    assert again is first
    assert other != first
    assert other.cells[0].pcpuset is first.cells[0].pcpuset
    assert other.cells[0].siblings is first.cells[0].siblings
    assert other.pools is first.pools


@pytest.mark.parametrize(
    ("cells", "pools", "named"),
    [
        ("two", None, "numa_cells"),
        ([{"id": 0}], None, "memory"),
        ([cell(memory=-1)], None, r"numa_cells\[0\].memory"),
        ([cell(memory=10**30)], None, r"numa_cells\[0\].memory"),
        ([cell(), cell()], None, "same id"),
        ([cell(id) for id in range(129)], None, "numa_cells"),
        ([cell(siblings=[[0, 1], [1, 2]])], None, "two cores"),
        ([cell(pages={3: 1})], None, "powers of two"),
        ([cell(mempages=[{"size_kb": 0, "total": 1}])], None, "powers of two"),
        (None, [pool(-1)], r"pci_device_pools\[0\].count"),
        (None, [pool(speed=[1])], "tags"),
    ],
)
def test_malformed_hardware_names_the_field(cells, pools, named):
    with pytest.raises(ValueError, match=named):
        parse_host_hardware(cells, pools)
