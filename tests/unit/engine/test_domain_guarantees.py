"""No hard rule is broken, and none refuses needlessly: against brute force, and in races."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_worker.model.errors import NoValidHost
from tests.support.builders import group
from tests.support.domains import cloud_of, of_type, profile, racked, spare, under

# A rule here is a test of the new members' domains, given the old members' and the strangers'.


def together(new, old, strangers):
    anchors = [frozenset().union(*old)] if old else new
    return all(new) and any(all(each <= anchor for each in new) for anchor in anchors)


def at_most(limit, needs_domain=True):
    def holds(new, old, strangers):
        counts = Counter(itertools.chain(*new, *old))
        is_within = all(counts[domain] <= limit for domain in itertools.chain(*new))
        return is_within and (all(new) or not needs_domain)

    return holds


def quorum(new, old, strangers):
    return at_most(max((len(new) + len(old) - 1) // 2, 1))(new, old, strangers)


def exclusive(new, old, strangers):
    closed = frozenset().union(*strangers) - frozenset().union(*old)
    return all(each and not each & closed for each in new)


def amounts(policy, scope, **fields):
    return {"instance_group": group(policy, **fields), "scheduler_hints": {"group_scope": scope}}


CASES = {
    "aggregate-affinity": ({"instance_group": group("aggregate-affinity")}, "rack", together),
    "aggregate-anti-affinity": (
        {"instance_group": group("aggregate-anti-affinity")},
        "rack",
        at_most(1, needs_domain=False),
    ),
}
for level in ("host", "rack"):
    two = {"max_server_per_host": 2}
    CASES |= {
        f"affinity by {level}": (amounts("affinity", level), level, together),
        f"anti-affinity by {level}": (amounts("anti-affinity", level), level, at_most(1)),
        f"two by {level}": (amounts("anti-affinity", level, rules=two), level, at_most(2)),
        f"{level}-affinity": (under(f"{level}-affinity"), level, together),
        f"{level}-diversity": (under(f"{level}-diversity"), level, at_most(1)),
        f"{level}-quorum": (under(f"{level}-quorum-diversity"), level, quorum),
        f"{level}-exclusivity": (under(f"{level}-exclusivity"), level, exclusive),
    }

RACKS = ("r1", "r2", "r3")
NODES = st.lists(
    st.fixed_dictionaries(
        {
            "host": st.sampled_from("abcde"),
            "rack": st.frozensets(st.sampled_from(RACKS), max_size=2),
            "slots": st.integers(1, 4),
            "has_stranger": st.booleans(),
            "is_spare": st.booleans(),
        }
    ),
    min_size=1,
    max_size=5,
)
BATCHES = st.lists(st.integers(1, 5), min_size=1, max_size=3)


class SmallCloud:
    """The scheduler, and beside it our own account of what is where."""

    def __init__(self, cloud, nodes):
        self.cloud = cloud
        self.nodes = {f"n{number}": node for number, node in enumerate(nodes)}
        self.free = {name: node["slots"] for name, node in self.nodes.items()}
        self.members = []
        self.strangers = [n for n, node in self.nodes.items() if node["has_stranger"]]
        cloud.report(*itertools.starmap(self._report, self.nodes.items()))
        for rack in RACKS:
            inside = [name for name, node in self.nodes.items() if rack in node["rack"]]
            cloud.aggregate(rack, inside, rack=rack)
        cloud.report(racked("unusable", "r1", enabled=False))  # so that `rack` is a known key

    @staticmethod
    def _report(name, node):
        fields = {"hypervisor_hostname": name, "instances": [name] * node["has_stranger"]}
        if node["is_spare"] and not node["has_stranger"]:
            return spare(node["host"], None, fields, gv=profile(99, 1024 * node["slots"], 999))
        return racked(node["host"], None, node["slots"], labels={"gv": "true"}, **fields)

    def allows(self, placement, cases):
        def domains(names, level):
            nodes = [self.nodes[name] for name in names]
            return [node["rack"] if level == "rack" else {node["host"]} for node in nodes]

        return all(self.free[name] >= count for name, count in Counter(placement).items()) and all(
            holds(*(domains(each, level) for each in (placement, self.members, self.strangers)))
            for _, level, holds in cases
        )

    def select(self, count, fields):
        try:
            return self.cloud.select(count, extra_specs=of_type("gv"), **fields)
        except NoValidHost:
            return None

    def note(self, placement):
        self.members += placement
        for name in placement:
            self.free[name] -= 1


STACKING_SOLVER = {
    "scheduler": {"driver": "solver_scheduler"},
    "solver_scheduler": {"scheduler_host_solver": "ExactSolver", "ram_cost_multiplier": -1},
}


@pytest.fixture(scope="module", params=[None, STACKING_SOLVER], ids=["filters", "solver"])
def small_cloud(request):
    """Options take longer to load than a case to run, so one scheduler is emptied for each."""
    cloud = cloud_of(config=request.param, weight_classes=["RAMWeigher"], ram_weight_multiplier=-1)

    def build(nodes):
        cloud.cache.claims.end(list(cloud.cache.claims))
        cloud.cache.remove_nodes([node.key for node in cloud.cache.fleet.nodes])
        return SmallCloud(cloud, nodes)

    return build


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=60, deadline=None)
@given(nodes=NODES, batches=BATCHES)
def test_one_rule_is_kept_and_refuses_only_if_nothing_fits(small_cloud, name, nodes, batches):
    model, case = small_cloud(nodes), CASES[name]
    for count in batches:
        placement = model.select(count, case[0])
        if placement:
            assert model.allows(placement, [case])
            model.note(placement)
        else:
            every = itertools.combinations_with_replacement(model.nodes, count)
            assert not any(model.allows(each, [case]) for each in every)
        assert model.cloud.scheduler.status()["claims"] == len(model.members)


NAMED = [name for name, (fields, _, _) in CASES.items() if "instance_group" not in fields]


@settings(max_examples=120, deadline=None)
@given(st.sets(st.sampled_from(NAMED), min_size=2, max_size=3), NODES, BATCHES)
def test_several_rules_are_all_kept(small_cloud, names, nodes, batches):
    model, cases = small_cloud(nodes), [CASES[name] for name in names]
    rules = [fields["scheduler_hints"]["valet_groups"] for fields, _, _ in cases]
    for count in batches:
        if placement := model.select(count, under(*rules)):
            assert model.allows(placement, cases)
            model.note(placement)


# Two workers on one ledger


def race(workers, requests):
    """Send one request to each worker at the same moment. None stands for a refusal."""
    start = threading.Barrier(len(workers))

    def send(worker, fields):
        start.wait(60)
        try:
            return worker.select(**fields)
        except NoValidHost:
            return None

    with ThreadPoolExecutor(len(workers)) as threads:
        return list(threads.map(send, workers, requests))


def two_workers(tmp_path, *reports):
    url = f"sqlite:///{tmp_path}/ledger"
    return [cloud_of(*reports, ledger_url=url, weight_classes=["RAMWeigher"]) for _ in range(2)]


def test_two_workers_never_give_one_spare_two_types(tmp_path):
    roomy = profile(64, 65536, 1000)
    workers = two_workers(tmp_path, spare("u", gv=roomy, nv=roomy))
    for _ in range(50):
        types = ("gv", "nv")
        results = race(workers, [{"uuids": [each], "extra_specs": of_type(each)} for each in types])
        assert Counter(map(bool, results)) == {True: 1, False: 1}
        winner = types[results.index(["u"])]
        for worker in workers:
            worker.scheduler.sync()
            assert worker.node("u").host_type == winner
        workers[0].scheduler.release(types)


@pytest.mark.parametrize(("policy", "racks"), [("anti-affinity", 4), ("affinity", 1)])
def test_racing_requests_never_break_a_rack_rule(tmp_path, policy, racks):
    hosts = [racked(rack + number, rack, 100) for rack in "abcd" for number in "12"]
    workers = two_workers(tmp_path, *hosts)
    # Left to themselves, the two workers would break either rule.
    if policy == "affinity":
        workers[1].report(*(host | {"memory_mb": 10**6} for host in hosts[-2:]))
    for number in range(15):
        fields = {"count": 2, **amounts(policy, "rack", uuid=f"group{number}")}
        first, second = race(workers, [fields, fields])
        assert len({host[0] for host in first + second}) == racks


def test_racing_requests_never_share_an_exclusive_rack(tmp_path):
    workers = two_workers(tmp_path, racked("a1", "a"), racked("a2", "a"), racked("b1", "b", 1))
    for _ in range(30):
        results = race(workers, [{"uuids": ["x"], **under("rack-exclusivity")}, {"uuids": ["y"]}])
        assert sorted(results) == [["a1"], ["b1"]]
        workers[1].scheduler.release(["x", "y"])
