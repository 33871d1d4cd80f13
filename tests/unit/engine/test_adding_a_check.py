"""A check that is listed in `always_on.CHECKS`, and nowhere else, holds on every path."""

import pytest

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.engine import always_on
from scheduler_worker.engine.filters.base import Check, CountingFilter
from scheduler_worker.model.errors import NoValidHost
from tests.support import plans
from tests.support.builders import instance
from tests.support.holds import Site, hint, host, member

QUARANTINED = {"traits": ["CUSTOM_QUARANTINE"]}


class QuarantineCheck(Check):
    name = "quarantine"
    objection = "is in quarantine"

    def mask(self, search):
        return search.fleet.by_traits.judge(self.name, lambda x: "CUSTOM_QUARANTINE" not in x)


class TwoPerHostCheck(Check, CountingFilter):
    name = "two per host"
    once_per_request = False

    def capacity(self, search):
        return (2 - search.figures.num_instances).clip(min=0)


@pytest.fixture(autouse=True)
def added_checks(monkeypatch):
    checks = (*always_on.CHECKS, QuarantineCheck(), TwoPerHostCheck())
    monkeypatch.setattr(always_on, "CHECKS", checks)


@pytest.fixture(params=["filter_scheduler", "solver_scheduler", "base_scheduler"])
def site(request):
    """Without the checks, the large host would be chosen first, and the other would take four."""
    hosts = host("large", gigabytes=16, **QUARANTINED), host("small")
    return Site(*hosts, config={"scheduler": {"driver": request.param}})


def test_calls_honour_it(site):
    assert "quarantine removed the last host" in site.refusal(force_hosts=["large"])
    assert "two per host" in site.refusal(3)
    assert site.select(2) == ["small", "small"]


def test_explain_gives_its_objection(site):
    explanation = plain(site.holds.inspector.explain(site.request(memory_mb=8192), None))
    reasons = {
        miss["host"]: [each["reason"] for each in miss["reasons"]]
        for miss in explanation["nearest_misses"]
    }
    assert reasons["large"] == ["is in quarantine"]


def test_capacity_counts_under_it(site):
    assert site.room() == 2


@pytest.mark.parametrize("names", [["vm"], ["web", "db"]], ids=["plain", "stack"])
def test_holds_honour_it(site, names):
    with pytest.raises(NoValidHost):
        site.holds.create("large", *(member(name, 3) for name in names))
    site.holds.create("launch", *(member(name, 2 // len(names)) for name in names))
    assert site.holds.hosts("launch") == ["small", "small"]
    assert "two per host" in site.refusal()
    assert site.select(**hint("launch", names[0])) == ["small"]


def test_a_slot_leaves_a_node_that_comes_to_fail_it(site):
    site.holds.create("launch", member())
    site.report(host("small", **QUARANTINED), host("other"))
    assert site.holds.hosts("launch") == ["other"]


def test_plans_honour_it(tmp_path):
    hosts = [
        plans.host("a", instance("one"), instance("two")),
        plans.host("b", **QUARANTINED),
        plans.host("c", instance("resident")),
    ]
    status, plan = plans.run_on_fleet(tmp_path, hosts, "plan", "drain", "a")
    assert (status, [move["to"] for move in plan["moves"]], len(plan["stuck"])) == (1, ["c"], 1)


class AvoidCheck(Check):
    name = "avoid"
    hints = ("avoid",)

    def mask(self, search):
        return ~search.fleet.mask_of(search.fleet.named(search.request.hint("avoid") or ""))


def test_a_hold_keeps_the_hints_that_a_check_reads(monkeypatch):
    monkeypatch.setattr(always_on, "CHECKS", (*always_on.CHECKS, AvoidCheck()))
    site = Site(host("large", gigabytes=16), host("small"))
    site.holds.create("launch", member(scheduler_hints={"avoid": ["large"]}))
    assert site.holds.hosts("launch") == ["small"]
