"""What keeps plug-ins off the request path: no node is looked at unless it has changed."""

import gc
import json
import random
from collections import Counter
from unittest import mock

import pytest

from scheduler_worker.engine.catalogue import FILTERS, entry_points
from scheduler_worker.plugin import Search
from scheduler_worker.state.columns import tally
from scheduler_worker.state.fleet.fleet import Change
from tests.support.builders import Cloud, group, report


class Watched(list):
    """The fleet's nodes, noting which of them are asked for."""

    def __init__(self, nodes):
        super().__init__(nodes)
        self.asked = set()

    def __getitem__(self, row):
        node = super().__getitem__(row)
        self.asked.add(node.host)
        return node

    def __iter__(self):
        return (self[row] for row in range(len(self)))


def host(name, **fields):
    return report(
        name,
        host_ip="192.0.2.1",
        hypervisor_version=8000000,
        supported_instances=[["x86_64", "kvm", "hvm"]],
        cpu_info={"features": ["aes"]},
        labels={"tier": "9"},
        metrics={"load": 1},
        instances=[{"uuid": name, "flavor_id": 1, "image_properties": {"os_distro": "d1"}}],
        **fields,
    )


def shape(n):
    """A request that differs from every other in all that a tenant can choose."""
    query = ["or", [">", "$free_ram_mb", n], ["=", "$host", f"x{n}", f"$stats.s{n}", f"$host.p{n}"]]
    return {
        "project_id": f"project{n}",
        "flavor": {"name": f"flavor{n}"},
        "extra_specs": {
            "tier": f">= {n}",
            "capabilities:free_ram_mb": f">= {n}",
            "capabilities:cpu_info:features": f"s!= {n}",
        },
        "image": {
            "hw_architecture": "x86_64",
            "img_hv_requested_version": f">={n}",
            "os_distro": f"d{n}",
            f"custom{n}": "x",
        },
        "scheduler_hints": {
            "query": json.dumps(query),
            "build_near_host_ip": f"192.0.2.{n}",
            "different_host": f"instance{n}",
        },
        "retry": {"hosts": [f"gone{n}"]},
    }


def test_a_new_request_shape_looks_only_at_nodes_that_changed(monkeypatch):
    monkeypatch.setattr(
        "scheduler_worker.engine.ranking._EXTRA_NODES", 0
    )  # more than this fleet has
    # The rest refuse these hosts, or belong to features with tests of their own.
    modules = ("aggregates", "capabilities", "compute", "image", "load", "neighbours", "query")
    names = [
        name
        for name, entry in entry_points(FILTERS).items()
        if entry.module.rpartition(".")[2] in (*modules, "resources")
        and not name.startswith(("Exact", "InstanceType"))
    ]
    cloud = Cloud(
        *map(host, "abcd"),
        enabled_filters=names,
        image_props_weight_multiplier=1,
        config={"metrics": {"weight_setting": "load=1"}},
    )
    assert cloud.passing(**shape(1)) == list("abcd")
    cloud.report(host("b", memory_mb_used=1024))
    fleet = cloud.cache.fleet
    watched = fleet.nodes = fleet.items = Watched(fleet.nodes)

    assert "JsonFilter" in cloud.refusal(**shape(2) | {"scheduler_hints": {"query": '["or"]'}})
    for key in ("unheard_of", "capabilities:unheard_of"):
        assert "unheard_of" in cloud.refusal(extra_specs={key: "1"})
    chosen = cloud.select(**shape(3))
    assert watched.asked == {"b", *chosen}


def projects(instance):
    return [instance.project_id]


@pytest.mark.parametrize("seed", range(3))
def test_a_tally_follows_reports_claims_and_removals(seed, monkeypatch):
    monkeypatch.setattr(tally, "KEPT_COUNTS", 2)
    rng, cloud = random.Random(seed), Cloud(report("stays", memory_mb=1 << 20, local_gb=10_000))
    fleet = cloud.cache.fleet
    for step in range(150):
        name, chance = rng.choice("abcde"), rng.random()
        if chance < 0.3:
            cloud.cache.remove_nodes([(name, name)])
        elif chance < 0.4:
            cloud.select(project_id=rng.choice("xyz"))
        else:
            listed = [{"uuid": f"{step}.{n}", "project_id": rng.choice("xyz")} for n in range(3)]
            cloud.report(report(name, instances=listed[: rng.randrange(4)]))
        if rng.random() < 0.6:
            project = rng.choice("xyz")
            counts = [
                Counter(each.project_id for each in n.instances.values()) for n in fleet.nodes
            ]
            column = fleet.tally(projects).count(project)
            assert column.tolist() == [count[project] for count in counts]


def stat_names(node):
    return node.stats


def test_a_vocabulary_has_every_name_in_use_and_forgets_the_rest_in_time(monkeypatch):
    monkeypatch.setattr(tally, "UNUSED_NAMES", 5)
    cloud = Cloud(report("steady", stats={"kept": 1}))
    vocabulary = tally.Vocabulary(stat_names, Change.USAGE)
    for number in range(50):
        cloud.report(report("fickle", stats={f"name{number}": 1}))
        names = cloud.cache.fleet.view("names", lambda: vocabulary).names
        assert {"kept", f"name{number}"} <= names
        assert len(names) <= 10


@pytest.mark.parametrize("policy", [None, "affinity", "soft-anti-affinity"])
def test_a_decision_leaves_nothing_for_the_garbage_collector(policy):
    cloud = Cloud(*(report(name, labels={"rack": "r1"}) for name in "abc"))
    fields = {
        "instance_group": policy and group(policy),
        "scheduler_hints": {"group_scope": "rack"},
    }
    cloud.select(**fields)
    gc.collect()

    with mock.patch.object(Search, "__del__", create=True) as freed:
        gc.disable()
        try:
            for _ in range(3):
                cloud.select(**fields)
        finally:
            gc.enable()
        assert freed.call_count == 3
