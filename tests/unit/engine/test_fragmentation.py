"""FragmentationWeigher, and its counts against those of `capacity`."""

import random

import pytest

from scheduler_worker.engine.rehearsal import rehearse
from scheduler_worker.engine.weighers import fragmentation
from scheduler_worker.planning.capacity import by_arithmetic
from scheduler_worker.planning.explain.explanation import explain
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.hardware.footprints import CapacityLosses, CapacityTable, Footprint
from tests.support.builders import Cloud, new_uuids, report
from tests.support.hardware import cell, devices, pool

FILTERS = ["NUMATopologyFilter", "PciPassthroughFilter"]
GPU = {"vcpus": 4, "memory_mb": 4096, "extra_specs": {"resources:PGPU": "1"}}


def cloud_of(*reports, **options):
    return Cloud(
        *reports, enabled_filters=FILTERS, weight_classes=["FragmentationWeigher"], **options
    )


def gpu_fleet(**plain):
    """Packing and spreading would each put a small instance on a host with GPUs."""
    gpus = {"inventories": {"PGPU": {"total": 4}}}
    return [
        report("a-gpus", memory_mb=8192, **gpus),
        report("b-gpus", memory_mb=16384, **gpus),
        report("plain", memory_mb=12288, **plain),
    ]


def test_it_keeps_the_room_that_earlier_requests_have_shown_to_be_scarce():
    cloud = cloud_of(*gpu_fleet())
    assert len(set(cloud.weights().values())) == 1

    cloud.select(**GPU)

    assert cloud.select(3) == 3 * ["plain"]


def test_after_a_restart_it_knows_the_mix_from_reports():
    running = [{"uuid": uuid, "request": GPU} for uuid in new_uuids(1)]
    assert cloud_of(*gpu_fleet(instances=running)).select() == ["plain"]


def test_after_a_restart_it_knows_the_mix_from_the_ledger(tmp_path):
    ledger = f"sqlite:///{tmp_path}/db"
    cloud_of(*gpu_fleet(), ledger_url=ledger).select(**GPU)
    assert cloud_of(*gpu_fleet(), ledger_url=ledger).select() == ["plain"]


def test_a_rehearsal_teaches_it_nothing():
    cloud = cloud_of(*gpu_fleet())
    rehearse(cloud.scheduler.engine, [cloud.request(**GPU)], cloud.cache, cloud.clock())
    assert len(set(cloud.weights().values())) == 1


def test_a_question_or_a_refusal_teaches_it_nothing():
    cloud = cloud_of(*gpu_fleet())
    request = cloud.request(2, **GPU)
    explain(cloud.scheduler.engine, Draft(cloud.cache, cloud.clock()), request)
    by_arithmetic(cloud.scheduler.engine, Draft(cloud.cache, cloud.clock()), request)
    assert "instance 7 of 9" in cloud.refusal(9, **GPU)
    assert len(set(cloud.weights().values())) == 1


def test_it_learns_from_what_other_workers_place(tmp_path):
    ours, theirs = (cloud_of(*gpu_fleet(), ledger_url=f"sqlite:///{tmp_path}/db") for _ in "ab")
    assert len(set(ours.weights().values())) == 1
    theirs.select(**GPU)
    assert ours.select(3) == 3 * ["plain"]


def test_it_follows_a_bounded_number_of_the_latest_footprints(monkeypatch):
    monkeypatch.setattr(fragmentation, "MAX_FOOTPRINTS", 2)
    monkeypatch.setattr(fragmentation, "REMEMBERED", 6)
    cloud = cloud_of(report("a"), report("b"))
    for memory_mb in (1, 2, 3, 4, 5, 6, 7, 7, 7, 8, 8, 8, 8):
        cloud.select(memory_mb=memory_mb)

    followed = cloud.cache.fleet.memo[fragmentation._RequestMix]._room.footprints
    assert sorted(dict(each.resources)["MEMORY_MB"] for each in followed) == [7, 8]


@pytest.mark.parametrize("seed", range(20))
def test_room_and_loss_are_what_capacity_says_before_and_after(seed):
    rng = random.Random(seed)
    cells = [
        cell(id, rng.randint(2, 8), rng.randint(2, 8), memory=1024 * rng.randint(4, 12))
        for id in range(2)
    ]
    pinnable = {"PCPU": {"total": sum(len(each["pcpuset"]) for each in cells)}}
    hardware = {"numa_cells": cells, "pci_device_pools": [pool(rng.randint(1, 4))]}
    cloud = cloud_of(report("a", inventories=pinnable, traits=["CUSTOM_A"], **hardware))
    kinds = [
        {},
        {"pci_requests": [devices()]},
        {"extra_specs": {"hw:numa_nodes": "1"}},
        {"extra_specs": {"hw:numa_nodes": "2"}},
        {"extra_specs": {"hw:cpu_policy": "dedicated"}},
        {"extra_specs": {"trait:CUSTOM_A": "required"}},
        {"extra_specs": {"trait:CUSTOM_B": "required"}},
    ]
    requests = [cloud.request(vcpus=2, memory_mb=2048 * rng.randint(1, 2), **x) for x in kinds]
    cache, fleet = cloud.cache, cloud.cache.fleet
    room, guest = CapacityTable(list(map(Footprint.of_request, requests))), rng.choice(requests[:5])

    def capacities():
        return [
            by_arithmetic(cloud.scheduler.engine, Draft(cache, cloud.clock()), each).instances
            for each in requests
        ]

    losses, before = CapacityLosses(fleet, room, Footprint.of_request(guest)), capacities()
    losses.refresh(fleet.nodes, fleet.changes)
    with Draft(cache, cloud.clock()) as draft:
        assert cloud.scheduler.engine.place(draft, guest, "guest").refusal is None
        after = capacities()

    assert room.totals(fleet.is_up(cloud.clock())).tolist() == before
    assert (before - losses.by_footprint[:, 0]).tolist() == after
