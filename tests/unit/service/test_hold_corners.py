"""Slots and memberships where a commit is lost, a node is removed, or a move is undone."""

import contextlib

import pytest
import sqlalchemy

from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.planning.holds import reconciler
from scheduler_worker.state.draft import Draft
from tests.support.builders import group, instance, new_uuids, report, running
from tests.support.domains import cloud_of, of_type, profile, spare, under
from tests.support.hardware import cell
from tests.support.holds import GB, MOVE, Desk, Site, hint, host, member

APART = {"instance_group": group("anti-affinity", "apart")}
GV = {"extra_specs": of_type("gv")}


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger"


def states(desk, name="h"):
    shown = desk.show(name)
    return shown["free"], shown["taken"], shown["short"]


@contextlib.contextmanager
def lost_commit(is_stored=False):
    commit = sqlalchemy.Connection.commit

    def fail(connection):
        if is_stored:
            commit(connection)
        raise sqlalchemy.exc.OperationalError("COMMIT", None, OSError("connection lost"))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SchedulerUnavailable):
        patch.setattr(sqlalchemy.Connection, "commit", fail)
        yield


def let_claims_end(site, *reports):
    for _ in range(10):
        site.report(*reports)
        site.wait(100)
    assert not site.cache.claims


def searches_in_idle_rounds(cloud, monkeypatch):
    for _ in range(3):
        cloud.wait(1)
    calls, find_nodes = [], reconciler.find_nodes
    monkeypatch.setattr(reconciler, "find_nodes", lambda *x: calls.append(x) or find_nodes(*x))
    for _ in range(5):
        cloud.wait(1)
    return len(calls)


# Reading the whole ledger again


def test_a_slot_that_came_free_while_the_ledger_was_down_keeps_its_room(url):
    site = Site(host("a", gigabytes=1), ledger_url=url)
    site.holds.create("h", member())
    uuid, _ = site.build(**hint("h"))
    let_claims_end(site, host("a", uuid, gigabytes=1))
    site.report(host("a", gigabytes=1))
    with lost_commit():
        site.scheduler.sync()
    site.refusal()


def test_a_node_that_was_removed_while_the_ledger_was_down_gives_up_its_slot(url):
    site = Site(host("a"), ledger_url=url)
    site.holds.create("h", member())
    uuid, _ = site.build(**hint("h"))
    let_claims_end(site, host("a", uuid), host("b"))
    site.scheduler.updates.remove_nodes([("a", "a")])
    with lost_commit():
        site.scheduler.sync()
    assert site.holds.hosts("h") == ["b"]


def test_an_evacuated_member_stays_in_its_group_if_the_commit_that_ends_its_claim_fails(url):
    site = Site(host("a"), ledger_url=url)
    uuid, _ = site.build(**APART)
    let_claims_end(site, host("a", uuid), host("b"))
    site.select(uuids=[uuid], ignore_hosts=["a"], **APART, **MOVE)
    site.report(host("b", uuid))
    site.wait(1)
    site.clock.now += 1000
    site.report(host("b", uuid))
    with lost_commit():
        site.scheduler.sync()
    site.refusal(**APART)


# hold set


def test_a_failed_change_does_not_undo_a_later_one_that_succeeded(url):
    site = Site(host("a"), ledger_url=url)
    other = Site(host("a"), clock=site.clock, ledger_url=url)
    site.holds.create("h", member(), until=site.clock() + 10)
    other.wait(1)
    with lost_commit():
        site.holds.set("h", count=3, until=site.clock() + 100)
    other.holds.set("h", count=3, until=site.clock() + 100)
    site.wait(1)
    other.wait(1)
    assert states(other.holds) == (3, 0, 0)


def test_a_failed_shrink_gives_no_room_away(url):
    site = Site(host("a"), ledger_url=url)
    site.holds.create("h", member(count=4))
    with lost_commit(is_stored=True):
        site.holds.set("h", count=1)
    site.refusal(count=3)


# The order of NUMA fits


def numa_host():
    cells = [cell(0, dedicated=4), cell(1, dedicated=6)]
    return report("a", numa_cells=cells, inventories={"PCPU": {"total": 10}})


def pinned(vcpus):
    return {"vcpus": vcpus, "extra_specs": {"hw:cpu_policy": "dedicated"}}


def pins(site):
    node = site.node("a")
    return {x.id: len(x.pinned_cpus) for x in node.hardware.cells}, node.hardware_overbooked


def test_a_worker_that_reads_claims_fits_them_as_the_one_that_made_them(tmp_path):
    for turn in range(12):  # The ledger gives a transaction's records in any order.
        url = f"sqlite:///{tmp_path}/{turn}"
        site = Site(numa_host(), ledger_url=url)
        other = Site(numa_host(), clock=site.clock, ledger_url=url)
        other.wait(1)
        site.scheduler.select_many([site.request(**pinned(vcpus)) for vcpus in (4, 3)])
        other.wait(1)
        assert pins(other) == pins(site)


@pytest.mark.parametrize("seconds_between", [0, -5])
def test_guests_are_fitted_in_the_order_of_their_placing_whatever_the_clock_says(seconds_between):
    site, patient = Site(numa_host()), Site(numa_host())
    for vcpus, uuid in zip((4, 3), reversed(new_uuids(2)), strict=True):
        for each, seconds in (site, seconds_between), (patient, 1):
            each.scheduler.select(each.request(uuids=[uuid], **pinned(vcpus)))
            each.clock.now += seconds
    assert pins(site) == pins(patient)


def test_slots_of_holds_that_were_made_at_one_time_are_fitted_in_the_order_of_their_placing():
    def pins_after(seconds_between):
        site = Site(numa_host())
        for name, vcpus in ("first", 4), ("second", 3):
            site.holds.create(name, member(**pinned(vcpus)))
            site.clock.now += seconds_between
        return pins(site)

    # The ids of holds are random, and must not decide.
    assert [pins_after(0) for _ in range(12)] == [pins_after(1)] * 12


def test_a_draft_that_is_undone_leaves_the_cells_as_they_were():
    site = Site(numa_host())
    site.holds.create("h", member(**pinned(4)))
    site.clock.now += 1
    site.holds.create("later", member(**pinned(3)))
    before = pins(site)
    with Draft(site.cache, site.clock()) as draft:
        draft.remove(site.cache.slots.of_hold(site.cache.holds.named("h").id))
    assert pins(site) == before


# Spares


def test_a_report_of_a_spare_confirms_the_claim_of_the_instance_that_it_lists():
    empty = spare("u", gv=profile(2, 2 * GB, 100))
    cloud, (uuid,) = cloud_of(empty), new_uuids(1)
    cloud.select(uuids=[uuid], **GV)
    cloud.report(empty | {"instances": [uuid], "vcpus_used": 1, "memory_mb_used": GB})
    assert (cloud.cache.claims.open_count, cloud.passing(**GV)) == (0, ["u"])


# The reconciler


def test_a_short_slot_on_a_spare_is_not_searched_for_in_every_round(monkeypatch):
    empty = spare("u", gv=profile(2, 2 * GB, 100))
    cloud = cloud_of(empty, spare("v", nv=profile(2, 2 * GB, 100)), report("w"))
    desk = Desk(cloud.scheduler, cloud.reader)
    desk.create("h", member(**GV))
    cloud.report(empty | {"enabled": False})
    assert searches_in_idle_rounds(cloud, monkeypatch) == 0


def test_a_move_that_cannot_be_stored_is_not_found_again_in_every_round(monkeypatch):
    site = Site(host("a", gigabytes=3), host("b", gigabytes=1))
    site.holds.create("h", member("big", memory_mb=3 * GB), member("small"))
    site.report(host("a", gigabytes=3, used=1), host("b", enabled=False))
    assert searches_in_idle_rounds(site, monkeypatch) == 0


def test_an_exclusive_hold_is_whole_again_when_its_host_comes_back():
    cloud = cloud_of(report("a"))
    desk = Desk(cloud.scheduler, cloud.reader)
    desk.create("h", member(count=9, **under("host-exclusivity")))
    cloud.report(report("a", enabled=False))
    cloud.wait(1)
    for _ in range(5):
        cloud.report(report("a"))
        cloud.wait(100)
    assert states(desk) == (9, 0, 0)


def test_a_free_slot_leaves_a_host_that_a_member_of_its_server_group_was_forced_onto():
    site = Site(host("a"))
    site.holds.create("h", member(**APART))
    site.report(host("b"))
    site.build(force_hosts=["a"], **APART)
    site.wait(1)
    assert site.select(**APART, **hint("h")) == ["b"]


# Slots that stay taken, or come free, wrongly


def test_the_slot_of_an_open_claim_on_a_removed_node_comes_free():
    site = Site(host("a"))
    site.holds.create("h", member())
    site.select(**hint("h"))
    site.scheduler.updates.remove_nodes([("a", "a")])
    let_claims_end(site, host("b"))
    assert states(site.holds) == (1, 0, 0)


def test_the_last_report_of_a_dead_host_takes_no_slot():
    def hinted(uuid):
        return instance(uuid, root_gb=10, hints={"hold": "h"})

    site, (first, second) = Site(running("a")), new_uuids(2)
    site.holds.create("h", member(count=2))
    site.select(uuids=[first], **hint("h"))
    site.report(running("a", hinted(first)))
    let_claims_end(site, running("b"))
    site.select(uuids=[first], **MOVE)
    let_claims_end(site, running("b", hinted(first)))
    site.report(running("b"))
    assert site.holds.hosts("h") == ["b", "b"]

    site.select(uuids=[second], **hint("h"))
    let_claims_end(site, running("b", hinted(second)))
    assert states(site.holds) == (1, 1, 0)


def test_an_instance_keeps_its_slot_when_its_resize_is_reverted():
    site = Site(host("a"))
    site.holds.create("h", member())
    uuid, _ = site.build(**hint("h"))
    let_claims_end(site, host("a", uuid), host("b"))
    site.select(uuids=[uuid], ignore_hosts=["a"], **MOVE)
    site.report(host("b", uuid), host("a"))
    site.wait(10)
    site.report(host("a", uuid), host("b"))
    assert site.holds.hosts("h", "taken") == ["a"]


def test_a_slot_follows_an_unscheduled_move_that_the_source_announces():
    site = Site(host("a"))
    site.holds.create("h", member())
    uuid, _ = site.build(**hint("h"))
    site.report(host("b", uuid))
    site.scheduler.updates.delete_instance("a", uuid)
    site.report(host("a"))
    assert site.holds.hosts("h", "taken") == ["b"]
