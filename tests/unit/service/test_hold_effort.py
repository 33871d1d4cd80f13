"""Holds cause work only when something has changed for them, and search with the ledger free."""

import contextlib
import sqlite3

import pytest

from scheduler_worker.planning.holds.search import StackSearch
from scheduler_worker.state.holds.slots import SlotBook
from scheduler_worker.storage.ledger import Ledger
from tests.support.builders import group
from tests.support.holds import Site, hint, host, member, rule


@pytest.fixture
def searched(monkeypatch, tmp_path):
    """The name of the hold of each search. A search fails the test if the ledger is locked."""
    names, run = [], StackSearch.run

    def run_unlocked(search, *arguments):
        with contextlib.closing(sqlite3.connect(tmp_path / "ledger", timeout=0)) as database:
            database.executescript("BEGIN IMMEDIATE; ROLLBACK")
        names.append(search._hold.name)
        return run(search, *arguments)

    return lambda: monkeypatch.setattr(StackSearch, "run", run_unlocked) or names


@pytest.fixture
def short_site(tmp_path):
    """Ten small holds and a large one are short, as their only host is disabled."""
    site = Site(
        host("a", gigabytes=12), host("b", used=4), ledger_url=f"sqlite:///{tmp_path}/ledger"
    )
    for number in range(10):
        site.holds.create(f"small-{number}", member())
    site.holds.create("large", member(memory_mb=2048))
    site.report(host("a", gigabytes=12, enabled=False))
    return site


def settle(site):
    """A round may leave some searches to the next."""
    for _ in range(15):
        site.wait(1)


def test_short_holds_are_searched_for_again_only_when_a_node_gains_room(short_site, searched):
    site, names = short_site, searched()
    settle(site)
    assert len(names) == len(set(names)) == 11

    names.clear()
    site.report(host("b", used=4))
    settle(site)
    assert "no free slot" in site.refusal(**hint("small-0"))
    assert names == []

    site.report(host("b", used=3))
    settle(site)
    assert site.scheduler.summary.slots == (1, 0, 10)
    assert "large" not in names


def test_a_refused_boot_mends_only_its_own_hold(short_site, searched):
    names = searched()
    short_site.report(host("b", used=3))
    assert short_site.select(**hint("small-7")) == ["b"]
    assert names == ["small-7"]


def test_a_large_stack_with_a_disabled_host_is_not_searched_for_again_and_again(tmp_path, searched):
    site = Site(*(host(f"cn-{n}") for n in range(30)), ledger_url=f"sqlite:///{tmp_path}/ledger")
    site.holds.create("h", member(count=30), rules=[rule("anti-affinity", "vm")])
    names = searched()
    site.report(host("cn-0", enabled=False))
    site.wait(1)
    assert site.scheduler.summary.slots == (29, 0, 1)
    assert names

    names.clear()
    site.select(count=29, **hint("h"))
    site.wait(1)
    assert "no free slot" in site.refusal(**hint("h"))
    settle(site)
    assert names == []


def test_listing_and_showing_holds_is_true_and_takes_no_lock(short_site, monkeypatch):
    monkeypatch.setattr(Ledger, "transaction", lambda *arguments: pytest.fail("it took the lock"))
    assert [hold["short"] for hold in short_site.holds.list()] == [1] * 11
    assert short_site.holds.show("large")["slots"][0]["state"] == "short"


@pytest.mark.parametrize(
    ("count", "affinity_host", "is_placed"),
    [(1, "cn-199", True), (2, None, True), (3, None, False), (1, "outside", False)],
)
def test_a_boot_with_an_affinity_group_touches_few_slots_of_a_large_hold(
    monkeypatch, count, affinity_host, is_placed
):
    site = Site(*(host(f"cn-{n:03}", gigabytes=2) for n in range(200)))
    site.holds.create("h", member(count=400))
    site.report(host("outside"))
    site.wait(1)
    touched, apply = set(), SlotBook.apply
    monkeypatch.setattr(SlotBook, "apply", lambda book, x: touched.update(x) or apply(book, x))
    together = group("affinity", hosts=[affinity_host] if affinity_host else [])
    asked = {"count": count, "instance_group": together, **hint("h")}

    if is_placed:
        (name,) = set(site.select(**asked))
        assert name == (affinity_host or name)
    else:
        assert site.refusal(**asked)
    assert len(touched) <= 6
