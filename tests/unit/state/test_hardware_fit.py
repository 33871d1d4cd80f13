"""One guest on one host: what fits, what it takes, and why not."""

import itertools
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler_worker.model.hardware import FitRules
from scheduler_worker.state.hardware import consume, fit, reasons, search
from scheduler_worker.state.hardware.fit import choose_cells, count_guests
from scheduler_worker.state.hardware.search import Minimum, first_assignment
from tests.support.hardware import cell, devices, guest, host_hardware, pool

RULES = FitRules(cpu_allocation_ratio=2.0, ram_allocation_ratio=1.0)
PAGES = {4: 1024, 2048: 2048, 1048576: 1024}


def pinned(vcpus=2, memory=64, **others):
    return guest(vcpus, memory, cpu_policy="dedicated", **others)


def cells_of(host, demand, rules=RULES):
    return choose_cells(host, demand.topology, demand.pci, rules)


def same_sets(**others):
    """Four cores of two threads, on a host that keeps no separate set of shared CPUs."""
    return cell(dedicated=8, threads=2, cpuset=list(range(8)), **others)


def wired(id, *physnets, tunneled=False, **others):
    return cell(id, network_metadata={"physnets": physnets, "tunneled": tunneled}, **others)


# The host's cells, the guest, how many such guests fit, and why the next does not.
CASES = {
    "no cells": ([], pinned(), 0, "has 0 NUMA cells, but the instance needs 1"),
    "too few cells": (
        [cell(shared=8)],
        guest(numa_nodes=2),
        0,
        "has 1 NUMA cell, but the instance needs 2",
    ),
    "shared CPUs are overcommitted": (
        [cell(shared=4)],
        guest(4, numa_nodes=1),
        2,
        "NUMA cell 0 has too few vCPUs within the allocation ratio (0 of the 4 needed)",
    ),
    "a guest is not overcommitted against itself": (
        [cell(shared=4)],
        guest(5, numa_nodes=1),
        0,
        "NUMA cell 0 has too few shared CPUs (4 of the 5 needed)",
    ),
    "memory ratio": (
        [cell(shared=8, memory=2500)],
        guest(1, numa_nodes=1),
        2,
        "NUMA cell 0 has 452 MiB within the allocation ratio, but the instance needs 1 GiB",
    ),
    "pins do not span cells": (
        [cell(0, dedicated=5), cell(1, dedicated=4, pinned=[0, 1])],
        pinned(3),
        1,
        "NUMA cell 0 has too few free dedicated CPUs (2 of the 3 needed); "
        "NUMA cell 1 has too few free dedicated CPUs (2 of the 3 needed)",
    ),
    "pinned guests get real memory": (
        [cell(dedicated=8, memory=2500)],
        pinned(1, 1024),
        2,
        "NUMA cell 0 has 452 MiB of free small pages, but the instance needs 1 GiB",
    ),
    "no siblings reported": (
        [cell(dedicated=4, siblings=[])],
        pinned(),
        2,
        "NUMA cell 0 has too few free dedicated CPUs (0 of the 2 needed)",
    ),
    "the emulator takes a CPU in the first cell only": (
        [cell(0, dedicated=2), cell(1, dedicated=3)],
        pinned(4, numa_nodes=2, emulator_threads_policy="isolate"),
        1,
        "NUMA cell 0 has too few free dedicated CPUs (0 of the 3 needed); "
        "NUMA cell 1 has too few free dedicated CPUs (0 of the 3 needed)",
    ),
    "prefer makes do with stray threads": (
        [cell(dedicated=8, threads=2, pinned=[0, 2, 4, 6])],
        pinned(4),
        1,
        "NUMA cell 0 has too few free dedicated CPUs (0 of the 4 needed)",
    ),
    "require does not": (
        [cell(dedicated=8, threads=2, pinned=[0, 2, 4])],
        pinned(cpu_thread_policy="require"),
        1,
        "NUMA cell 0 has too few free sibling threads (0 of the 2 needed)",
    ),
    "require needs SMT": (
        [cell(dedicated=8)],
        pinned(cpu_thread_policy="require"),
        0,
        "has one thread per core, and the thread policy is 'require'",
    ),
    "isolate takes whole cores": (
        [same_sets(pinned=[0])],
        pinned(1, cpu_thread_policy="isolate"),
        3,
        "NUMA cell 0 has too few whole free cores (0 of the 1 needed)",
    ),
    "an isolated emulator can have the rest of a used core": (
        [same_sets(pinned=[0])],
        pinned(3, cpu_thread_policy="isolate", emulator_threads_policy="isolate"),
        1,
        "NUMA cell 0 has too few free dedicated CPUs (0 of the 4 needed)",
    ),
    "isolate refuses SMT hosts with a dedicated set": (
        [cell(dedicated=8, threads=2)],
        pinned(cpu_thread_policy="isolate"),
        0,
        "NUMA cell 0 has too few whole free cores (0 of the 2 needed)",
    ),
    **{
        f"{size} pages of {memory} MiB": (
            [cell(shared=8, pages=PAGES)],
            guest(1, memory, mem_page_size=size),
            count,
            "NUMA cell 0 has 0 MiB of free pages that it can use, but the instance needs "
            + {512: "512 MiB", 1024: "1 GiB"}[memory],
        )
        for size, memory, count in [
            ("small", 1024, 1),
            ("2MB", 1024, 2),
            ("2048", 1024, 2),
            ("1GB", 1024, 1),
            ("1GB", 512, 0),
            ("16MB", 1024, 0),
            ("large", 1024, 3),
            ("large", 512, 4),
            ("any", 1024, 4),
        ]
    },
    "a network's cell is full": (
        [wired(0, "physnet0", dedicated=2), cell(1, dedicated=8)],
        pinned(networks={"physnets": ["physnet0", "not tied to a cell"]}),
        1,
        "the NUMA cells with room are not next to all of the instance's networks",
    ),
    "networks are on different cells": (
        [wired(0, "physnet0", dedicated=2), wired(1, tunneled=True, dedicated=2)],
        pinned(networks={"physnets": ["physnet0"], "tunneled": True}),
        0,
        "the NUMA cells with room are not next to all of the instance's networks",
    ),
}


@pytest.mark.parametrize(("cells", "demand", "count", "reason"), CASES.values(), ids=CASES)
def test_guests_fit_until(cells, demand, count, reason):
    host = host_hardware(*cells)
    for _ in range(count):
        host = consume(host, demand, RULES)
    assert consume(host, demand, RULES) is None
    assert reasons.why_no_cells(host, demand.topology, demand.pci, RULES) == reason


@pytest.mark.parametrize(
    ("policy", "reached"),
    [
        ("required", {"own cell"}),
        ("socket", {"own cell", "own socket"}),
        ("legacy", {"own cell", "no cell"}),
        ("preferred", {"own cell", "own socket", "no cell", "other socket"}),
    ],
)
def test_a_pci_policy_sets_how_far_a_device_may_be(policy, reached):
    cells = cell(0, dedicated=2, socket=0), cell(1, socket=0), cell(2, socket=1)
    places = {"own cell": 0, "own socket": 1, "other socket": 2, "no cell": None}
    demand = pinned(pci=[devices(1, policy)])
    hosts = {name: host_hardware(*cells, pools=[pool(1, node)]) for name, node in places.items()}
    assert {name for name, host in hosts.items() if consume(host, demand, RULES)} == reached


@pytest.mark.parametrize(
    "tags", [{"dev_type": "type-PF"}, {"dev_type": "vdpa"}, {"remote_managed": "True"}]
)
def test_special_devices_go_only_to_those_who_ask(tags):
    host = host_hardware(pools=[pool(**tags)])
    assert consume(host, guest(pci=[devices()]), RULES) is None
    assert consume(host, guest(pci=[devices(**tags)]), RULES).pools[0].count == 0


def test_requests_of_one_guest_compete_for_devices():
    host, demand = host_hardware(pools=[pool(3)]), guest(pci=[devices(2), devices(2)])
    assert consume(host, demand, RULES) is None
    assert reasons.why_no_devices(host, demand.pci).endswith("compete for the same devices")


def test_a_cell_with_devices_is_kept_for_guests_that_want_one():
    host = host_hardware(cell(0, dedicated=8), cell(1, dedicated=4), pools=[pool(1, 0)])
    assert cells_of(host, pinned()) == (1,)
    assert cells_of(host, pinned(pci=[devices(1, "preferred")])) == (0,)


@pytest.mark.parametrize(("pack", "chosen"), [(False, 1), (True, 0)])
def test_guests_are_spread_or_packed_across_cells(pack, chosen):
    host = host_hardware(cell(0, dedicated=8, pinned=[0]), cell(1, dedicated=8))
    assert cells_of(host, pinned(), FitRules(1.0, 1.0, pack)) == (chosen,)


def test_a_small_guest_cell_gives_way_to_a_large_one():
    host = host_hardware(cell(0, dedicated=4), cell(1, dedicated=1))
    layout = {"numa_cpus_0": "0", "numa_cpus_1": "1-4", "numa_mem_0": 32, "numa_mem_1": 32}
    assert cells_of(host, pinned(5, numa_nodes=2, **layout)) == (1, 0)


def test_a_mixed_guest_with_nothing_to_pin_in_one_cell_fits_an_empty_host():
    """Launchpad bug 1994526."""
    host = host_hardware(cell(0, shared=2, dedicated=2), cell(1, shared=2, dedicated=2))
    demand = guest(4, numa_nodes=2, cpu_policy="mixed", cpu_dedicated_mask="0-1")
    after = consume(host, demand, RULES)
    assert [(len(each.pinned_cpus), each.cpu_usage) for each in after.cells] == [(2, 0), (0, 2)]


def sixteen_cells(roomy=16, pools=None, **others):
    cells = (cell(id, dedicated=8 if id < roomy else 0, **others) for id in range(16))
    return host_hardware(*cells, pools=pools)


def eight_unequal_cells(**others):
    layout = {f"numa_cpus_{i}": i for i in range(8)} | {f"numa_mem_{i}": i + 1 for i in range(8)}
    return pinned(8, 36, numa_nodes=8, **layout, **others)


A_DEVICE_PER_CELL = [pool(1, id) for id in range(16)]
A_NETWORK_PER_CELL = host_hardware(*(wired(id, f"net{id}", dedicated=8) for id in range(16)))


def networks(ids):
    return {"physnets": [f"net{id}" for id in ids]}


@pytest.mark.parametrize(
    ("host", "others", "chosen"),
    [
        (sixteen_cells(), {}, range(8)),
        (sixteen_cells(roomy=7), {}, None),
        (sixteen_cells(pools=A_DEVICE_PER_CELL), {"pci": [devices(9, "required")]}, None),
        (sixteen_cells(pools=A_DEVICE_PER_CELL), {"pci": [devices(1, "required")] * 9}, None),
        (A_NETWORK_PER_CELL, {"networks": networks(range(7, 16))}, None),
        (A_NETWORK_PER_CELL, {"networks": networks(range(8, 16))}, range(8, 16)),
    ],
    ids=["fits", "a cell short", "a device short", "a port short", "a network short", "last cells"],
)
def test_eight_cells_on_sixteen_do_not_try_every_permutation(host, others, chosen):
    """Launchpad bug 1978372."""
    with (
        mock.patch.object(fit, "unmet_requirement", wraps=fit.unmet_requirement) as pair_checks,
        mock.patch.object(search, "_can_match", wraps=search._can_match) as steps,
    ):
        assert cells_of(host, eight_unequal_cells(**others)) == (chosen and tuple(chosen))
    assert 0 < pair_checks.call_count <= 128
    assert 0 < steps.call_count <= 128


def test_a_search_that_nothing_guides_gives_up():
    accepts = mock.Mock(return_value=False)
    assert first_assignment([range(32)] * 16, accepts=accepts) is None
    assert 0 < accepts.call_count <= search.MAX_DEAD_ENDS


CELL_IDS = st.integers(0, 5)


@given(
    st.lists(st.lists(CELL_IDS, unique=True, min_size=1), min_size=1, max_size=4),
    st.lists(
        st.builds(Minimum, st.integers(0, 3), st.dictionaries(CELL_IDS, CELL_IDS)), max_size=3
    ),
    st.integers(2, 4),
)
def test_the_search_finds_what_brute_force_finds_first(options, minimums, divisor):
    def accepts(cells):
        return sum(cells) % divisor != 0

    def is_good(cells):
        filled = (sum(q.by_cell.get(id, 0) for id in cells) >= q.amount for q in minimums)
        return len(set(cells)) == len(cells) and all(filled) and accepts(cells)

    expected = next(filter(is_good, itertools.product(*options)), None)
    assert first_assignment(options, minimums, accepts) == expected


def test_counting_stops_at_the_limit():
    host = host_hardware(cell(dedicated=8))
    assert [count_guests(host, pinned(), RULES, limit) for limit in (3, 4, 5)] == [3, 4, 4]
