"""The joint search, against brute force that knows nothing of the scheduler."""

import itertools
import random
from collections import Counter

import pytest

from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.service.holds import operations
from tests.support.builders import Cloud, report
from tests.support.hardware import devices, pool
from tests.support.holds import Desk, member, rule

GB = 1024


def desk(*reports, **options):
    cloud = Cloud(*reports, **options)
    return Desk(cloud.scheduler, cloud.reader)


def random_case(rng):
    hosts = {
        f"cn-{n}": {
            "size": (rng.choice([4, 6, 8]), rng.choice([4, 6, 8]), rng.choice([0, 1, 2])),
            "rack": f"r{rng.randrange(3)}",
            "row": f"w{rng.randrange(2)}",
        }
        for n in range(rng.randint(2, 4))
    }
    has_devices = rng.random() < 0.3
    members = {
        name: (
            rng.randint(1, 2),
            (rng.randint(1, 4), rng.randint(1, 4), rng.randint(0, has_devices)),
        )
        for name in "abc"[: rng.randint(2, 3)]
    }
    rules = [
        rule(
            rng.choice(["affinity", "anti-affinity"]),
            *rng.sample(sorted(members), rng.randint(1, 2)),
            scope=rng.choice(["host", "rack", "row"]),
            max_server_per_host=rng.choice([1, 1, 2]),
        )
        for _ in range(rng.randint(0, 3))
    ]
    return hosts, members, rules


def is_valid(placement, hosts, members, rules):
    for name, host in hosts.items():
        sizes = [members[each][1] for each, where in placement if where == name]
        if any(sum(asked) > has for has, *asked in zip(host["size"], *sizes, strict=True)):
            return False
    for each in rules:
        own = (where for name, where in placement if name in each["members"])
        counts = Counter(hosts[where].get(each["scope"], where) for where in own)
        if each["policy"] == "affinity":
            if len(counts) > 1:
                return False
        elif max(counts.values()) > each["max_server_per_host"]:
            return False
    return True


@pytest.mark.parametrize("on_a_snapshot", [False, True])
@pytest.mark.long
def test_a_stack_is_placed_whenever_brute_force_can_place_it(on_a_snapshot, monkeypatch):
    if on_a_snapshot:
        monkeypatch.setattr(operations, "brief_effort", lambda slots: 0)
    cloud, outcomes = Cloud(enabled_filters=["PciPassthroughFilter"]), Counter()
    calls = Desk(cloud.scheduler, cloud.reader)
    for seed in range(200):
        hosts, members, rules = case = random_case(random.Random(2 * seed + on_a_snapshot))
        cloud.scheduler.owner.run(lambda c, now: c.remove_nodes([n.key for n in c.fleet.nodes]))
        for name, host in hosts.items():
            vcpus, gigabytes, cards = host["size"]
            fields = {"vcpus": vcpus, "cpu_allocation_ratio": 1, "memory_mb": gigabytes * GB}
            labels = {"rack": host["rack"], "row": host["row"]}
            cloud.report(report(name, labels=labels, pci_device_pools=[pool(cards)], **fields))
        names = [name for name, (count, _) in members.items() for _ in range(count)]
        placements = itertools.product(hosts, repeat=len(names))
        can = any(is_valid(list(zip(names, each, strict=True)), *case) for each in placements)
        stack = [
            member(name, count, vcpus=v, memory_mb=gb * GB, pci_requests=[devices()] * cards)
            for name, (count, (v, gb, cards)) in members.items()
        ]
        outcomes[can] += 1
        if can:
            slots = calls.create("h", *stack, rules=rules, dry_run=True)["slots"]
            assert is_valid([(each["member"], each["host"]) for each in slots], *case), seed
        else:
            with pytest.raises(NoValidHost, match="No other arrangement fits either"):
                calls.create("h", *stack, rules=rules)
    assert min(outcomes.values()) > 50


def racked(count, per_rack, **fields):
    return [
        report(f"cn-{n:03}", labels={"rack": f"r{n // per_rack}"}, **fields) for n in range(count)
    ]


def test_it_prefers_what_the_weighers_prefer():
    fleet = report("large", memory_mb=64 * GB), report("small", memory_mb=8 * GB)
    for multiplier, best in (5, "large"), (-5, "small"):
        shown = desk(*fleet, ram_weight_multiplier=multiplier).create("h", member("a"), member("b"))
        assert [slot["host"] for slot in shown["slots"]] == [best] * 2


def test_it_leaves_a_zone_that_weighs_best_but_has_too_few_racks():
    fleet = [
        report(
            f"cn-{n:03}",
            memory_mb=(32 if n < 100 else 16) * GB + n,
            labels={
                "availability_zone": f"z{n // 100}",
                "rack": f"r{n // (50 if n < 100 else 20)}",
            },
        )
        for n in range(200)
    ]
    rules = [
        rule("anti-affinity", "db", scope="rack"),
        rule("affinity", "db", "web", scope="availability_zone"),
    ]
    stack = member("web", 30, memory_mb=2 * GB), member("db", 3)
    assert (
        min(x["host"] for x in desk(*fleet).create("h", *stack, rules=rules)["slots"]) >= "cn-100"
    )


@pytest.mark.parametrize(
    ("members", "rules", "words"),
    [
        ([member("a"), member("b", memory_mb=99 * GB)], [], "member 'b': MEMORY_MB removed"),
        ([member("a"), member("b", 5, memory_mb=9 * GB)], [], "only 4 slots of member 'b'"),
        (
            [member("a", 2), member("b")],
            [rule("anti-affinity", "a", "b", scope="rack")],
            "the anti-affinity by rack of a, b",
        ),
        ([member("a")], [rule("affinity", "a", scope="rakc")], "the affinity by rakc of a"),
    ],
)
def test_a_refusal_names_the_member_or_the_rule(members, rules, words):
    with pytest.raises(NoValidHost, match=f"{words}.* No other arrangement fits either"):
        desk(*racked(4, 2)).create("h", *members, rules=rules)


def test_a_search_that_runs_out_of_effort_says_so(monkeypatch):
    monkeypatch.setattr(operations, "EFFORT", 100)
    fleet = [report(f"cn-{n}", memory_mb=16 * GB + n) for n in range(20)]
    stack = member("a", 10, memory_mb=10 * GB), member("b", 11, memory_mb=9 * GB)
    with pytest.raises(NoValidHost, match=r"member 'b'.* An arrangement may still exist"):
        desk(*fleet).create("h", *stack)
