"""The ranking's short cuts give exactly what plain arithmetic gives."""

import random
from collections import Counter

import numpy as np
import pytest

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.guard import applicable
from scheduler_worker.engine.ranking import Ranking
from scheduler_worker.plugin import Weigher
from scheduler_worker.state.draft import Draft
from tests.support.builders import Cloud, group, report
from tests.support.domains import POOL_FILTERS, of_type, profile, racked, spare


def random_cloud(rng, size):
    names = [f"h{number}" for number in rng.sample(range(1000), size)]
    cloud = Cloud(
        *(
            report(
                name,
                memory_mb=rng.choice([4096, 8192, 16384]),
                memory_mb_used=rng.choice([0, 0, 2048, 9000]),
                ram_allocation_ratio=1.5,
                vcpus_used=rng.choice([0, 0, 7]),
                hypervisor_version=rng.choice([8002000, 9000000]),
                stats={
                    "io_workload": rng.choice([0, 0, 3]),
                    "failed_builds": rng.choice([0, 0, 1]),
                },
                enabled=rng.random() < 0.8,
            )
            for name in names
        ),
        ram_weight_multiplier=rng.choice([1, -1]),
        num_instances_weight_multiplier=rng.choice([0, 2]),
    )
    if rng.random() < 0.5:
        cloud.aggregate("heavy", names[::3], cpu_weight_multiplier="3")
    return cloud


def plain_scores(weighers, search):
    nodes = list(search.candidate_hosts())
    scores = dict.fromkeys(nodes, 0.0)
    for weigher in weighers if len(nodes) > 1 else ():
        column, multipliers = weigher.weigh(search), weigher.multipliers(search)
        values = [column[node.row] for node in nodes]
        low = min(values) if weigher.minval is None else weigher.minval
        for node, value in zip(nodes, values, strict=True):
            if max(values) > low:
                multiplier = (
                    multipliers if isinstance(multipliers, float) else multipliers[node.row]
                )
                scores[node] += multiplier * (max(value, low) - low) / (max(values) - low)
    return scores


@pytest.mark.parametrize("seed", range(24))
def test_an_updated_ranking_equals_a_new_one_and_plain_arithmetic(seed):
    rng = random.Random(seed)
    cloud = random_cloud(rng, rng.choice([5, 20, 150]))
    policy = rng.choice([None, "anti-affinity", "soft-affinity", "soft-anti-affinity"])
    request = cloud.request(25, memory_mb=2048, instance_group=policy and group(policy))
    driver = cloud.scheduler.engine.driver
    with Booking(Draft(cloud.cache, cloud.clock()), request) as attempt:
        search, chain = attempt.search(), driver.chain(request)
        weighers = applicable(driver.weighers, request)
        chain.narrow(search)
        while search.candidates.any() and len(search.picks) < 25:
            running, fresh = Ranking.of(weighers, search), Ranking(weighers).update(search)
            assert running.scores.tolist() == fresh.scores.tolist()
            expected = plain_scores(weighers, search)
            assert fresh.scores.tolist() == pytest.approx(list(expected.values()), abs=1e-8)

            scores = dict(zip(expected, fresh.scores.tolist(), strict=True))
            order = sorted(scores, key=lambda node, scores=scores: (-scores[node], node.key))
            assert running.best(1) == order[:1]
            assert running.best(3) == order[:3]
            assert running.alternates(2, None, order[::2]) == order[1::2][:2]
            assert running.alternates(2, None, order[:20]) == order[20:22]
            assert running.leaders(5) == fresh.leaders(5)

            node = rng.choice(order[:2])
            attempt.place([attempt.claim_for(search.instance_uuid, node)])
            search.picks.append(node)
            chain.narrow(search)
    assert search.picks


@pytest.mark.parametrize("seed", range(24))
def test_a_ranking_kept_between_requests_equals_a_new_one(seed):
    rng = random.Random(seed)
    cloud = random_cloud(rng, rng.choice([3, 8, 40]))
    driver, names = cloud.scheduler.engine.driver, [node.host for node in cloud.cache.fleet.nodes]
    versions = {name: cloud.node(name).hypervisor_version for name in names}
    for _ in range(80):
        for name in rng.choices(names, k=rng.choice([0, 1, 1, 3, 200] * 4 + [1] * 20)):
            cloud.report(
                report(
                    name,
                    memory_mb_used=rng.choice([0, 0, 2048, 16000, 20000]),
                    vcpus_used=rng.choice([0, 7, 70]),
                    hypervisor_version=versions[name],
                    stats={"failed_builds": rng.choice([0, 0, 0, 1, 2])},
                    pci_device_pools=[{"count": rng.choice([0, 0, 0, 4])}],
                )
            )
        if rng.random() < 0.05:
            cloud.cache.remove_nodes([(name, name) for name in rng.sample(names, 1)])
        with Booking(Draft(cloud.cache, cloud.clock()), cloud.request()) as attempt:
            search, share = attempt.search(), rng.choice([0.05, 0.3, 0.9, 1, 1])
            search.candidates &= [rng.random() < share for _ in search.fleet.nodes]
            weighers = applicable(driver.weighers, attempt.request)

            kept, fresh = Ranking.of(weighers, search), Ranking(weighers).update(search)

            assert kept.scores.tolist() == fresh.scores.tolist()
            expected = list(plain_scores(weighers, search).values())
            assert kept.scores.tolist() == pytest.approx(expected, abs=1e-8)
            assert kept.leaders(5) == fresh.leaders(5)


@pytest.mark.parametrize("multiplier", [1, -1])
def test_the_best_nodes_that_are_kept_in_order_are_those_of_a_new_ranking(multiplier):
    """Two nodes fix the ends of the scale, so that only the nodes that change are scored again."""
    rng, names = random.Random(multiplier), [f"h{number}" for number in range(60)]
    ends = report("full", memory_mb_used=16384), report("empty", memory_mb_used=0)
    cloud = Cloud(
        *ends,
        *(report(name, memory_mb_used=8000) for name in names),
        weight_classes=["RAMWeigher"],
        ram_weight_multiplier=multiplier,
    )
    driver = cloud.scheduler.engine.driver
    masks = [[True, True, *(rng.random() < share for _ in names)] for share in (0.2, 0.7, 1)]
    mask, best = masks[0], []
    for _ in range(300):
        for name in rng.choices(names, k=2) + [node.host for node in best[1:2]]:
            if name in names:
                cloud.report(report(name, memory_mb_used=1000 * rng.randint(1, 15)))
        mask = rng.choice(masks) if rng.random() < 0.2 else mask
        search = Booking(Draft(cloud.cache, cloud.clock()), cloud.request()).search()
        search.candidates &= mask

        best = Ranking.of(driver.weighers, search).best(6)

        assert best == Ranking(driver.weighers).update(search).best(6)


class EnoughRamWeigher(Weigher):
    """The ends of its scale depend on the request."""

    def weigh(self, search):
        self.maxval = 8 * search.request.flavor.memory_mb
        return search.figures.free_ram_mb


class CandidatesOnlyWeigher(Weigher):
    """Gives multipliers as a weigher written for Nova does: for the candidates, by their state."""

    def weigh(self, search):
        return search.figures.free_ram_mb

    def multipliers(self, search):
        return search.candidates * (1 + search.figures.num_instances)


class OneBufferWeigher(Weigher):
    buffer = np.zeros(100)

    def weigh(self, search):
        values = search.memo.setdefault(self, self.buffer[: len(search.fleet)])
        return np.add(search.figures.vcpus_used, np.arange(len(values)) % 3, out=values)


@pytest.mark.parametrize("plugin", [EnoughRamWeigher, CandidatesOnlyWeigher, OneBufferWeigher])
@pytest.mark.parametrize("seed", range(3))
def test_every_ranking_of_real_decisions_equals_a_new_one(monkeypatch, plugin, seed):
    rng, kept_ranking, compared = random.Random(seed), Ranking.of, []

    def checked(weighers, search):
        kept = kept_ranking(weighers, search)
        compared.append(kept.scores.tolist() == Ranking(weighers).update(search).scores.tolist())
        return kept

    monkeypatch.setattr(Ranking, "of", checked)
    cloud = Cloud(
        *(racked(f"t{n}", "r1", rng.choice([6, 12]), labels={"gv": "true"}) for n in range(4)),
        *(spare(f"u{n}", gv=profile(99, 8192 * n, 9999)) for n in range(1, 12)),
        enabled_filters=POOL_FILTERS,
        weight_classes=["all_weighers", f"{__name__}.{plugin.__name__}"],
    )
    cloud.aggregate("gv", [], gv="true", ram_weight_multiplier=rng.choice(["1", "-2"]))
    for _ in range(20):
        cloud.select(
            rng.randint(1, 3), memory_mb=rng.choice([512, 2048]), extra_specs=of_type("gv")
        )
        if rng.random() < 0.1:
            cloud.scheduler.release([claim.instance_uuid for claim in cloud.cache.claims][-3:])

    assert any(node.host_type for node in cloud.cache.fleet.nodes)
    assert set(compared) == {True}


def first_choices(cloud, times):
    picks = Counter()
    for _ in range(times):
        picks.update(cloud.select(uuids=["vm"]))
        cloud.scheduler.release(["vm"])
    return picks


EQUAL_THEN_SMALLER = [report("c"), report("a"), report("b"), report("d", memory_mb=8192)]


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({}, "a"),
        ({"host_subset_size": 2}, "ab"),
        ({"host_subset_size": 9}, "abcd"),
        ({"shuffle_best_same_weighed_hosts": True}, "abc"),
        ({"shuffle_best_same_weighed_hosts": True, "host_subset_size": 2}, "abc"),
        ({"shuffle_best_same_weighed_hosts": True, "host_subset_size": 4}, "abcd"),
    ],
)
def test_who_may_be_chosen(options, chosen):
    assert sorted(first_choices(Cloud(*EQUAL_THEN_SMALLER, **options), 60)) == list(chosen)
