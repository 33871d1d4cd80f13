"""Our NUMA and PCI fit beside Nova's, on generated hosts and guests."""

import contextlib
import json
import random
from collections import Counter

import numpy as np
import pytest
from nova import exception, objects
from nova.conf import CONF
from nova.scheduler.filters import numa_topology_filter
from nova.scheduler.utils import ResourceRequest
from nova.virt import hardware as nova_hardware

from scheduler_worker.bus.wire.hardware import numa_limits_primitive, parse_hardware_demand
from scheduler_worker.bus.wire.host_hardware import parse_host_hardware
from scheduler_worker.engine.filters.numa import NUMATopologyFilter
from scheduler_worker.engine.filters.pci import PciPassthroughFilter
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.hardware import FitRules, HardwareDemand, Networks, NumaLimits
from scheduler_worker.model.numa_specs import cpu_split
from scheduler_worker.model.records import Claim
from scheduler_worker.model.report import FlatUsage, HostReport
from scheduler_worker.model.request import Request
from scheduler_worker.model.spec import Demand, Flavor, Image
from scheduler_worker.model.usage import Usage
from scheduler_worker.plugin import Search
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.fleet.settings import CacheSettings
from scheduler_worker.state.hardware import consume
from scheduler_worker.state.hardware.fit import count_guests
from tests.nova.hardware_cases import (
    Guest,
    nova_numa_topology,
    nova_pci_stats,
    random_guest,
    random_hardware,
    sound_nova_search,
)

PACK = "packing_host_numa_cells_allocation_strategy"


@pytest.fixture(params=[False, True], ids=["spread", "pack"])
def pack(request):
    CONF.set_override(PACK, request.param, group="compute")
    yield request.param
    CONF.clear_override(PACK, group="compute")


def flavor_and_image(guest):
    flavor = Flavor(guest.vcpus, guest.memory_mb, extra_specs=guest.extra_specs)
    return flavor, Image(properties=guest.image_properties)


def demand_as_nova_sends_it(guest):
    spec = {key: value and value.obj_to_primitive() for key, value in guest.nova_fields().items()}
    return parse_hardware_demand(json.loads(json.dumps(spec)), *flavor_and_image(guest))


class NovaHost:
    """The part of a HostState that Nova's NUMA and PCI code reads and changes."""

    def __init__(self, report, rules):
        self.numa_topology = nova_numa_topology(report)
        self.pci_stats = nova_pci_stats(report)
        self.pools = list(self.pci_stats.pools)
        self.rules = rules

    def consume(self, guest):
        asked = guest.nova_fields()
        requests = asked["pci_requests"].requests
        fitted = None
        if asked["numa_topology"]:
            fitted = self.fit(guest, asked)
            if fitted is None:
                return False
        elif not self.pci_stats.support_requests(requests, None):
            return False
        self.numa_topology = nova_hardware.numa_usage_from_instance_numa(self.numa_topology, fitted)
        self.pci_stats.apply_requests(requests, None, fitted and fitted.cells)
        return True

    def fit(self, guest, asked):
        specs = guest.extra_specs, guest.image_properties
        if not numa_topology_filter.NUMATopologyFilter()._satisfies_cpu_policy(self, *specs):
            return None
        limits = objects.NUMATopologyLimits(
            cpu_allocation_ratio=self.rules.cpu_allocation_ratio,
            ram_allocation_ratio=self.rules.ram_allocation_ratio,
        )
        if guest.networks:
            limits.network_metadata = asked["network_metadata"]
        requests = asked["pci_requests"].requests
        return nova_hardware.numa_fit_instance_to_host(
            self.numa_topology, asked["numa_topology"], None, limits, requests, self.pci_stats
        )

    def usage(self):
        # Nova drops a pool as it takes the last device.
        left = [pool["count"] * any(pool is p for p in self.pci_stats.pools) for pool in self.pools]
        return cell_usage(self.numa_topology.cells if self.numa_topology else ()), left


def cell_usage(cells):
    """Which thread of a core is pinned makes no difference to later guests; how many does."""
    return [
        (
            cell.memory_usage,
            cell.cpu_usage,
            [pages.used for pages in cell.mempages],
            [len(core.intersection(cell.pinned_cpus)) for core in cell.siblings],
        )
        for cell in cells
    ]


def features(guest):
    demand = demand_as_nova_sends_it(guest)
    yield from (f"pci {request.numa_policy}" for request in demand.pci)
    if topology := demand.topology:
        first = topology.cells[0]
        yield from (first.cpu_policy, first.thread_policy, f"pages {first.page_size}")
        yield from (f"{len(topology.cells)} cells", f"{first.emulator_cpus} emulator CPUs")
        yield "networks" if topology.networks else "no networks"


def compare_sequences(seed, hosts, pack, accepts=lambda guest: True):
    """Fills each host with guests. Returns how often each feature passed and failed."""
    rng = random.Random(seed)
    seen = Counter()
    for _ in range(hosts):
        report = random_hardware(rng)
        rules = FitRules(rng.choice([1.0, 1.5, 4.0]), rng.choice([0.9, 1.0, 1.5]), pack)
        ours, theirs = parse_host_hardware(**report), NovaHost(report, rules)
        for guest in filter(accepts, [random_guest(rng) for _ in range(10)]):
            after = consume(ours, demand_as_nova_sends_it(guest), rules)
            assert (after is not None) == theirs.consume(guest), (ours, guest, rules)
            ours = after or ours
            usage = cell_usage(ours.cells), [pool.count for pool in ours.pools]
            assert usage == theirs.usage(), (report, guest, rules)
            seen.update((feature, after is not None) for feature in features(guest))
    return seen


def test_verdicts_and_usage_equal_novas_after_each_guest(pack):
    with sound_nova_search():
        seen = compare_sequences(f"any guest {pack}", 120, pack)
    names = {feature for feature, _ in seen}
    assert len(names) == 24
    assert [name for name in names if min(seen[name, True], seen[name, False]) < 2] == []


def test_single_cell_guests_equal_nova_as_shipped(pack):
    def leaves_novas_search_sound(guest):
        topology = demand_as_nova_sends_it(guest).topology
        cells = topology.cells if topology else ()
        return len(cells) <= 1 and not any(isinstance(cell.page_size, str) for cell in cells)

    seen = compare_sequences(f"one cell {pack}", 80, pack, leaves_novas_search_sound)
    assert min(seen["1 cells", True], seen["1 cells", False]) > 50


def report_random_hardware(rng, cache, host):
    usage = FlatUsage(cpu_allocation_ratio=rng.choice([1, 1.5, 4]), ram_allocation_ratio=1.1)
    report = random_hardware(rng)
    for cell in report["numa_cells"] or ():
        if rng.random() < 0.1:  # which Nova's hosts never do
            del cell[rng.choice(["siblings", "mempages"])]
    hardware = parse_host_hardware(**report)
    cache.apply_report(HostReport(host, host, usage=usage, hardware=hardware), now=0)


def stir(rng, cache, demands):
    """Changes a few nodes or many: reports, claims that may not fit, removals, new nodes."""
    for _ in range(rng.choice([0, 1, 2, 10])):
        node, event = rng.choice(cache.fleet.nodes), rng.randrange(4)
        name = f"{rng.getrandbits(64):x}"
        if event == 0:
            cache.claims.amend(
                Claim(name, name, *node.key, 0, 9, Usage(hardware=rng.choice(demands)))
            )
        elif event == 1:
            cache.remove_nodes([node.key])
        else:
            report_random_hardware(rng, cache, node.host if event == 2 else name)


def test_the_filters_columns_equal_fitting_host_by_host(pack):
    rng = random.Random(f"columns {pack}")
    cache = HostCache(CacheSettings(pack_numa_cells=pack))
    for index in range(60):
        report_random_hardware(rng, cache, f"host{index}")
    demands, seen = [], Counter()
    for _ in range(150):
        if not demands or rng.random() < 0.5:
            demands.append(demand_as_nova_sends_it(random_guest(rng)))
        demand = rng.choice(demands[-2:])
        stir(rng, cache, demands)
        request = Request(
            instance_uuids=("instance",), flavor=Flavor(1, 1), demand=Demand(), hardware=demand
        )
        search = Search(request, cache.fleet, cache.claims, 0, np.ones(len(cache.fleet), bool))
        for plugin, judged in [
            (NUMATopologyFilter(CONF), demand),
            (PciPassthroughFilter(CONF), HardwareDemand(pci=demand.pci)),
        ]:
            if not plugin.applies(request):
                continue
            expected = [
                count_guests(node.hardware, judged, node.fit_rules, limit=1000)
                * (not node.hardware_overbooked)
                for node in cache.fleet.nodes
            ]
            assert plugin.mask(search).tolist() == [count > 0 for count in expected], demand
            assert plugin.capacity(search).tolist() == expected, demand
            for node, count in zip(cache.fleet.nodes, expected, strict=True):
                assert count or plugin.why_not(node, search)
                seen[plugin.name, "overbooked" if node.hardware_overbooked else min(count, 2)] += 1
    assert len(seen) == 8
    assert min(seen.values()) > 20


def plain_cell(id, cpus, pages):
    cpuset = list(range(id * 8, id * 8 + cpus))
    return {
        "id": id,
        "socket": 0,
        "cpuset": cpuset,
        "pcpuset": [],
        "pinned_cpus": [],
        "siblings": [[cpu] for cpu in cpuset],
        "cpu_usage": 0,
        "memory": sum(size * total for size, total in pages.items()) // 1024,
        "memory_usage": 0,
        "mempages": [{"size_kb": size, "total": n, "used": 0} for size, n in pages.items()],
        "network_metadata": {"physnets": [], "tunneled": False},
    }


def test_we_keep_asking_for_large_pages_where_nova_sticks_to_the_first_size_it_tried():
    cells = [plain_cell(0, 1, {4: 256, 1048576: 4}), plain_cell(1, 4, {4: 256, 2048: 1024})]
    report = {"numa_cells": cells, "pci_device_pools": []}
    guest = Guest(2, 1024, {"hw:mem_page_size": "large"})
    rules = FitRules(1.0, 1.0)
    assert not NovaHost(report, rules).consume(guest)
    with sound_nova_search():
        assert NovaHost(report, rules).consume(guest)
    assert consume(parse_host_hardware(**report), demand_as_nova_sends_it(guest), rules)


def test_topologies_from_extra_specs_equal_those_of_novas_api():
    rng = random.Random("valid specs")
    for _ in range(500):
        guest = random_guest(rng)
        guest.pci_requests, guest.networks = [], None
        assert parse_hardware_demand({}, *flavor_and_image(guest)) == demand_as_nova_sends_it(guest)


SPECS = {
    "cpu_policy": ["shared", "dedicated", "dedicated", "mixed", "pinned"],
    "cpu_thread_policy": ["prefer", "isolate", "require", "avoid"],
    "mem_page_size": ["small", "large", "any", "2MB", "1GiB", "2048", "huge"],
    "numa_nodes": ["1", "2", "3", "-1", "two"],
    "cpu_realtime_mask": ["^0", "1-2", "0-9", "^0-3"],
}
FLAVOR_ONLY_SPECS = {
    "hw:cpu_dedicated_mask": ["0", "^0", "1-3,^2", "3-1", "7", "x"],
    "hw:emulator_threads_policy": ["share", "isolate", "own"],
    "hw:cpu_realtime": ["true", "no"],
    "hw:pmem": ["4GB"],
}


def test_arbitrary_extra_specs_are_read_and_refused_as_novas_api_does():
    rng = random.Random("any specs")
    outcomes = Counter()
    for _ in range(2000):
        choices = {**{f"hw:{key}": values for key, values in SPECS.items()}, **FLAVOR_ONLY_SPECS}
        specs = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.3}
        image = {f"hw_{key}": rng.choice(SPECS[key]) for key in SPECS if rng.random() < 0.1}
        guest = Guest(4, 4096, specs, image)
        theirs = ours = "refused"
        with contextlib.suppress(exception.NovaException, ValueError):
            theirs = demand_as_nova_sends_it(guest)
        with contextlib.suppress(InvalidRequest):
            ours = parse_hardware_demand({}, *flavor_and_image(guest))
        # Real-time masks are read only where they decide what is pinned.
        if theirs != "refused" or specs.get("hw:cpu_realtime") != "true":
            assert ours == theirs, guest
            outcomes[type(ours)] += 1
    assert len(outcomes) == 3
    assert min(outcomes.values()) > 50


def test_cpu_split_equals_what_nova_asks_of_placement():
    rng = random.Random("split")
    for _ in range(200):
        guest = random_guest(rng)
        flavor = objects.Flavor(
            vcpus=guest.vcpus, memory_mb=1, root_gb=0, ephemeral_gb=0, swap=0, name="flavor"
        )
        flavor.extra_specs = guest.extra_specs
        image = objects.ImageMeta.from_dict({"properties": guest.image_properties})
        spec = objects.RequestSpec(flavor=flavor, image=image, is_bfv=False)
        asked = ResourceRequest.from_request_spec(spec).merged_resources()
        split = cpu_split(*flavor_and_image(guest)) or (guest.vcpus, 0)
        assert split == (asked.get("VCPU", 0), asked.get("PCPU", 0))


def test_nova_reads_our_limits():
    primitive = numa_limits_primitive(NumaLimits(4.0, 1.5, Networks(frozenset("ab"), True)))
    limits = objects.NUMATopologyLimits.obj_from_primitive(json.loads(json.dumps(primitive)))
    assert (limits.cpu_allocation_ratio, limits.ram_allocation_ratio) == (4.0, 1.5)
    assert (limits.network_metadata.physnets, limits.network_metadata.tunneled) == (
        {"a", "b"},
        True,
    )
