"""How many requests FragmentationWeigher places before the first refusal, against plain packing.

PACKING_DATA names a directory with the "Dataset for Topology-Aware VM Placement" (CC0, by GitHub
user mdl1104, at its commit 28c01120) as `huawei-topo-hosts.csv.gz` and
`huawei-topo-requests.csv.gz`. Without it, only the made-up fleet is tried.
"""

import csv
import gzip
import itertools
import os
import random
import statistics
from pathlib import Path

from benchmarks.measure import Result
from scheduler_worker.state.draft import Draft
from tests.support.builders import Cloud, report
from tests.support.hardware import cell

OPTIONS = {"enabled_filters": ["ComputeFilter", "NUMATopologyFilter"]}
PLAIN = {"ram_weight_multiplier": -1, "cpu_weight_multiplier": -1}
LEAST_LOSS = {"weight_classes": ["FragmentationWeigher"]}
NO_OVERCOMMIT = {"cpu_allocation_ratio": 1.0, "ram_allocation_ratio": 1.0}


def placed(fleet, requests, options, leaving=0.0):
    """After each arrival, a running instance leaves with the chance `leaving`."""
    cloud, rng, running = Cloud(*fleet, **OPTIONS, **options), random.Random(0), []
    for count, sizes in enumerate(requests):
        request = cloud.request(**sizes)
        with Draft(cloud.cache, cloud.clock()) as draft:
            if cloud.scheduler.engine.place(draft, request, "packing").refusal:
                return count
            running += request.instance_uuids
            if rng.random() < leaving:
                draft.remove(
                    cloud.cache.claims.of_instance(running.pop(rng.randrange(len(running))))
                )
            draft.keep()
    raise RuntimeError("the fleet took every request")


def gain(work, target, fleet, orders, leaving=0.0):
    gains = [
        100 * (placed(fleet, order, LEAST_LOSS, leaving) / placed(fleet, order, PLAIN, leaving) - 1)
        for order in orders
    ]
    detail = f"from {min(gains):.1f} to {max(gains):.1f} in {len(gains)} runs"
    mean = statistics.mean(gains) if min(gains) >= 0 else min(gains)
    return Result(f"More requests placed, {work}", mean, target, "%", detail, True)


def published(directory):
    def rows(name):
        with gzip.open(Path(directory, f"huawei-topo-{name}.csv.gz"), "rt") as file:
            return list(csv.DictReader(file))

    fleet, sequences = [], {}
    for number, row in enumerate(rows("hosts")):
        sizes = [(int(row[f"CPU{side}"]), 1024 * int(row[f"RAM{side}"])) for side in (1, 2)]
        cells = [cell(id, cpus, memory=mb) for id, (cpus, mb) in enumerate(sizes) if cpus]
        vcpus, memory_mb = map(sum, zip(*sizes, strict=True))
        figures = {"vcpus": vcpus, "memory_mb": memory_mb, "numa_cells": cells, **NO_OVERCOMMIT}
        fleet.append(report(f"host-{number}", **figures))
    for row in rows("requests"):
        sizes = {"vcpus": int(row["flavor_vcpus"]), "memory_mb": 1024 * int(row["flavor_ram"])}
        sequences.setdefault(row["sequence"], []).append(
            sizes | {"root_gb": 0, "extra_specs": {"hw:numa_nodes": row["numa"]}}
        )
    pairs = [one + other for one, other in itertools.combinations(sequences.values(), 2)]
    shuffled = [random.Random(seed).sample(pair, len(pair)) for seed, pair in enumerate(pairs)]
    yield gain("shuffled pairs of sequences", 7, fleet, shuffled)
    yield gain("pairs as published", 0, fleet, pairs[::4])
    yield gain("with departures", 0, fleet, [2 * order for order in shuffled[::4]], leaving=0.4)


def with_gpus():
    """A third of the hosts have GPUs, which are of no use once their CPUs or RAM are gone."""
    rng, fleet = random.Random(0), []
    for number in range(300):
        vcpus, gigabytes, gpus = rng.choice([(64, 256, 0), (96, 384, 0), (64, 512, 8)])
        figures = {"vcpus": vcpus, "memory_mb": 1024 * gigabytes, **NO_OVERCOMMIT}
        inventories = {"PGPU": {"total": gpus}} if gpus else {}
        fleet.append(report(f"host-{number}", inventories=inventories, **figures))
    shares = {(2, 8, 0): 30, (4, 8, 0): 25, (8, 32, 0): 20, (16, 32, 0): 10}
    shares |= {(4, 32, 1): 8, (12, 96, 2): 5, (32, 256, 4): 2}
    flavors = [
        {"vcpus": vcpus, "memory_mb": 1024 * gigabytes, "root_gb": 0}
        | {"extra_specs": {"resources:PGPU": str(gpus)} if gpus else {}}
        for vcpus, gigabytes, gpus in shares
    ]
    orders = [rng.choices(flavors, list(shares.values()), k=10_000) for _ in range(3)]
    yield gain("made-up fleet with GPUs", 0, fleet, orders)


def packing(broker):
    yield from with_gpus()
    if directory := os.environ.get("PACKING_DATA"):
        yield from published(directory)
