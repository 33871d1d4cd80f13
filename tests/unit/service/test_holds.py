"""A hold's life: its slots are made, taken, freed, followed and moved."""

import pytest

from scheduler_worker.cmd.manage.snapshots import mover_for
from scheduler_worker.model.errors import InvalidRequest, NoValidHost, SchedulerUnavailable
from scheduler_worker.planning.moves.goals import drain
from scheduler_worker.planning.moves.groups import Groups
from scheduler_worker.planning.moves.repairing import repair
from scheduler_worker.service.scheduler import RefusedDecision
from scheduler_worker.state.snapshot import Snapshot
from tests.support.builders import group, instance, new_uuids, running
from tests.support.hardware import cell, devices, pool
from tests.support.holds import GB, MOVE, Site, hint, host, member, rule


def test_a_slot_counts_once_as_a_slot_and_then_as_its_instance():
    site = Site(host("a"))
    shown = site.holds.create("h", member(count=3))
    assert [(x["member"], x["host"], x["node"]) for x in shown["slots"]] == [("vm", "a", "a")] * 3
    assert (site.room(), site.room(**hint("h")), site.scheduler.status()["claims"]) == (1, 3, 0)

    (uuid,) = new_uuids(1)
    for _ in range(2):  # the same call again takes no second slot
        site.select(uuids=[uuid], **hint("h"))
        assert (site.room(), site.room(**hint("h"))) == (1, 2)
    site.report(host("a", uuid))
    assert (site.room(), site.room(**hint("h"))) == (1, 2)

    site.holds.delete("h")
    assert site.room() == 3


@pytest.mark.parametrize("end", ["deleted", "released", "expired"])
def test_a_slot_is_free_again_before_anybody_else_can_have_its_room(end):
    site = Site(host("a", gigabytes=1))
    site.holds.create("h", member())
    (uuid,) = new_uuids(1)
    site.select(uuids=[uuid], **hint("h"))
    assert "no free slot" in site.refusal(**hint("h"))

    if end == "deleted":
        site.report(host("a", uuid, gigabytes=1))
    elif end == "released":
        site.scheduler.release([uuid])
    else:
        site.clock.now += 301
    site.report(host("a", gigabytes=1))

    assert "MEMORY_MB" in site.refusal()
    assert site.select(**hint("h")) == ["a"]


def test_a_hold_is_made_whole_or_not_at_all_and_a_dry_run_holds_nothing():
    site = Site(host("a"))
    with pytest.raises(NoValidHost, match="instance 5 of 5"):
        site.holds.create("h", member(count=5))
    assert site.holds.create("h", member(count=4), dry_run=True)["free"] == 4
    assert site.holds.create("h", member("x"), member("y"), dry_run=True)["free"] == 2
    assert (site.room(), site.holds.names()) == (4, [])


def test_a_hold_ends_at_its_time_and_outlives_its_worker_until_then(tmp_path):
    url = f"sqlite:///{tmp_path}/ledger"
    first = Site(host("a"), ledger_url=url)
    first.holds.create("h", member(count=3), until=first.clock() + 1000)
    second = Site(clock=first.clock, ledger_url=url)
    second.wait(999)
    second.report(host("a"))
    assert second.select(**hint("h")) == ["a"]
    assert second.room() == 1

    second.wait(2)
    assert (second.room(), second.holds.names()) == (3, [])


def test_a_request_with_no_project_is_told_that_this_keeps_it_out_of_a_hold():
    site = Site(host("a"))
    site.holds.create("sale", member(), project_id="shop")
    assert "The request has no project" in site.refusal(project_id=None, **hint("sale"))
    assert "The project has no hold" in site.refusal(project_id="other", **hint("sale"))


def test_a_tenant_learns_nothing_of_another_projects_hold_but_an_operator_does():
    site = Site(host("a"))
    unknown = site.refusal(**hint("secret"))
    site.holds.create("secret", member(count=4), project_id="other")

    assert site.refusal(**hint("secret")) == unknown
    with pytest.raises(RefusedDecision) as refusal:
        site.select()
    assert "secret" not in str(refusal.value)
    assert refusal.value.decision.holds == ("secret",)
    inspector = site.holds.inspector
    assert inspector.explain(site.request()).holds == ["secret"]
    assert inspector.explain(site.request(memory_mb=5 * GB)).holds == []
    assert inspector.explain(site.request(project_id="other", **hint("secret"))).selected == ["a"]
    assert inspector.capacity(site.request()).held == 4


def test_an_open_hold_is_used_first_with_no_hint():
    site = Site(host("a", gigabytes=2), host("b", gigabytes=8))
    site.holds.create("h", member(count=2, force_hosts=["a"]), project_id="project", open=True)

    assert site.select(project_id="other") == ["b"]
    assert site.select(memory_mb=2 * GB) == ["b"]
    assert site.room() == 7
    assert site.select(count=3) == ["a", "a", "b"]
    assert site.select() == ["b"]


def test_a_request_takes_the_smallest_slot_that_is_large_enough_or_the_one_it_names():
    site = Site(host("a", gigabytes=8), host("b"))
    sizes = member("db", memory_mb=4 * GB), member("web"), member("cache", memory_mb=2 * GB)
    site.holds.create("h", *sizes)

    def taken():
        return [x["member"] for x in site.holds.show("h")["slots"] if x["instance"]]

    assert "large enough" in site.refusal(memory_mb=5 * GB, **hint("h"))
    assert "no member 'dns'" in site.refusal(**hint("h", "dns"))
    site.select(**hint("h"))
    assert taken() == ["web"]
    site.select(**hint("h", "db"))
    assert taken() == ["db", "web"]
    assert "hold removed" in site.refusal(count=2, **hint("h"))


def test_a_slot_is_taken_only_on_a_node_that_passes_the_requests_filters():
    names = [f"cn-{n:02}" for n in range(40)]
    site = Site(*(host(name, gigabytes=1) for name in names))
    site.holds.create("h", member(count=40))
    apart = group("anti-affinity", hosts=names[:-1])

    assert site.select(instance_group=apart, **hint("h")) == names[-1:]
    assert "AntiAffinity" in site.refusal(instance_group=apart, **hint("h"))
    assert site.select(ignore_hosts=names[1:], **hint("h")) == names[:1]


def test_a_slot_keeps_cpus_and_devices_and_is_no_build():
    filters = ["NUMATopologyFilter", "PciPassthroughFilter", "IoOpsFilter"]
    hardware = {"numa_cells": [cell(dedicated=4, memory=16 * GB)], "pci_device_pools": [pool(1)]}
    site = Site(host("a", gigabytes=16, **hardware), enabled_filters=filters, max_io_ops_per_host=3)
    device = {"pci_requests": [devices()]}
    site.holds.create("h", member("pinned", **pinned(3)), member("card", **device), member(count=9))

    assert site.refusal(**pinned(3))
    assert site.refusal(**device)
    site.select(**device, **hint("h"))
    site.select(**pinned(3), **hint("h"))
    assert site.holds.show("h")["taken"] == 2
    assert {x["state"] for x in site.holds.show("h")["slots"][2:]} == {"free"}


def pinned(vcpus):
    return {"vcpus": vcpus, "extra_specs": {"hw:cpu_policy": "dedicated"}}


def with_cells(*cpus, packs):
    cells = [cell(id, dedicated=count) for id, count in enumerate(cpus)]
    return Site(
        host("a", gigabytes=16, numa_cells=cells),
        enabled_filters=["NUMATopologyFilter"],
        config={"compute": {"packing_host_numa_cells_allocation_strategy": packs}},
    )


@pytest.mark.parametrize("packs", [False, True])
def test_nobody_goes_to_a_host_that_would_choose_a_slots_cell_for_it(packs):
    site = with_cells(4, 2, packs=packs)
    site.holds.create("h", member(**pinned(4)))
    if packs:
        site.select(**pinned(2))
    else:
        assert "held hardware" in site.refusal(**pinned(2))
    assert site.select(**pinned(4), **hint("h")) == ["a"]


def test_a_slot_is_taken_though_its_neighbours_would_fit_badly_without_it():
    site = with_cells(6, 6, packs=True)
    site.holds.create("h", member("large", 2, **pinned(3)), member("small", 3, **pinned(2)))
    for vcpus in 3, 3, 2, 2, 2:
        assert site.select(**pinned(vcpus), **hint("h")) == ["a"]


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_held_instance_moves_with_no_free_slot_and_keeps_its_stacks_rules(is_gone):
    racks = {"a": "r1", "b": "r2", "c": "r2", "d": "r1"}
    site = Site(*(host(name, rack=rack) for name, rack in racks.items()))
    site.holds.create("h", member(count=2), rules=[rule("anti-affinity", "vm", scope="rack")])
    (uuid, source), (_, other) = site.build(**hint("h")), site.build(**hint("h"))
    assert (source, other) == ("a", "b")
    if is_gone:
        site.holds.delete("h")

    move = {"uuids": [uuid], **MOVE, **hint("h")}
    assert "anti-affinity by rack" in site.refusal(ignore_hosts=["a", "d"], **move)
    assert site.select(memory_mb=2 * GB, ignore_hosts=["a"], **move) == ["d"]
    site.report(host("d", uuid, rack="r1"), host("a", rack="r1"))
    assert "anti-affinity by rack" in site.refusal(ignore_hosts=["a", "d"], **move)
    if not is_gone:
        assert site.holds.hosts("h", "taken") == ["d", "b"]
        site.report(host("d", rack="r1"))
        assert site.holds.hosts("h") == ["d"]


def test_a_slot_follows_an_instance_that_moves_behind_the_schedulers_back():
    site = Site(host("a"), host("b"))
    site.holds.create("h", member())
    uuid, _ = site.build(**hint("h"))
    site.report(host("b", uuid), host("a"))
    assert site.holds.hosts("h", "taken") == ["b"]


def test_an_instance_that_was_given_two_slots_keeps_only_the_one_where_it_runs():
    site = Site(host("a", gigabytes=1), host("b", gigabytes=1))
    site.holds.create("h", member(count=2))
    asked = {"uuids": new_uuids(1), **hint("h")}
    assert site.select(**asked) + site.select(ignore_hosts=["a"], **asked) == ["a", "b"]
    site.report(host("b", *asked["uuids"], gigabytes=1))
    assert (site.holds.hosts("h"), site.holds.hosts("h", "taken")) == (["a"], ["b"])


def test_an_unshelve_takes_a_slot_if_there_is_one_and_needs_none():
    site = Site(host("a"))
    site.holds.create("h", member())
    for name, taken in ("h", 1), ("h", 1), ("gone", 1):
        assert site.select(**MOVE, **hint(name)) == ["a"]
        assert site.holds.show("h")["taken"] == taken


@pytest.mark.parametrize(
    "fault",
    [{"enabled": False}, {"traits": ["COMPUTE_STATUS_DISABLED"]}, {"used": 4}, "silent", "removed"],
)
def test_a_free_slot_leaves_a_node_that_fails_it_or_else_is_short(fault):
    site = Site(host("a"), host("b", used=4))
    site.holds.create("h", member(count=2))
    if fault == "silent":
        site.clock.now += 181
    elif fault == "removed":
        site.scheduler.owner.run(lambda cache, now: cache.remove_nodes([("a", "a")]))
    else:
        site.report(host("a", **fault))

    for used, short in (4, 2), (3, 1), (2, 0):
        site.report(host("b", used=used))
        site.wait(1)
        assert site.scheduler.owner.summary.slots == (2 - short, 0, short)
        assert site.room() == 0
    assert site.select(count=2, **hint("h")) == ["b", "b"]


def test_a_short_slot_is_in_the_way_of_no_other_and_has_the_first_call_on_its_node():
    site = Site(host("a"))
    site.holds.create("g", member(count=2))
    site.holds.create("h", member(count=2))
    site.report(host("a", used=1))
    free = {name: len(site.holds.hosts(name)) for name in "gh"}
    assert sum(free.values()) == 3
    for name in "gh":
        for _ in range(free[name]):
            site.select(**hint(name))

    site.report(host("a"))
    assert site.room() == 0
    assert site.select(**hint(min(free, key=free.get))) == ["a"]


def test_the_free_slots_of_an_affinity_move_together():
    site = Site(host("a", gigabytes=8), host("b", gigabytes=1, rack="a"), host("c", gigabytes=3))
    members = member("y", memory_mb=2 * GB), member("x", ignore_hosts=["a"])
    site.holds.create("h", *members, rules=[rule("affinity", "x", "y", scope="rack")])
    assert site.holds.hosts("h") == ["a", "b"]
    site.report(host("a", enabled=False))
    assert site.holds.hosts("h") == ["c", "c"]


@pytest.mark.parametrize("has_spare_rack", [False, True])
def test_a_slot_that_has_come_to_break_a_rule_is_not_taken(has_spare_rack):
    site = Site(host("a"), host("b"))
    site.holds.create("h", member(count=2), rules=[rule("anti-affinity", "vm", scope="rack")])
    site.report(host("b", rack="a"), host("c", enabled=has_spare_rack))
    if has_spare_rack:
        assert sorted(site.select(count=2, **hint("h"))) == ["a", "c"]
    else:
        assert site.refusal(count=2, **hint("h"))
        assert site.holds.show("h")["short"] == 1


def test_the_policy_of_a_plain_request_binds_its_slots_and_their_instances():
    site = Site(host("a"), host("b"))
    site.holds.create("h", member(count=2, instance_group=group("anti-affinity", "db")))
    assert "AntiAffinity" in site.refusal(instance_group=group("anti-affinity", "db"))
    uuid, source = site.build(**hint("h"))
    assert "hold's anti-affinity" in site.refusal(uuids=[uuid], ignore_hosts=[source])
    site.select(instance_group=group("anti-affinity", "db"), **hint("h"))


def test_a_worker_whose_report_is_behind_neither_refuses_the_owner_nor_moves_the_slot(tmp_path):
    url, full = f"sqlite:///{tmp_path}/ledger", host("a", used=4, timestamp="2027-01-01T00:00:00")
    ahead = Site(host("a", timestamp="2027-01-01T00:00:01"), ledger_url=url)
    behind = Site(full, clock=ahead.clock, ledger_url=url)
    ahead.holds.create("h", member())

    assert behind.holds.hosts("h") == ["a"]
    with pytest.raises(SchedulerUnavailable):
        behind.select(**hint("h"))


@pytest.mark.parametrize(
    ("members", "more", "fault"),
    [
        ([], {}, "members"),
        ([member(), member()], {}, "'vm' is named twice"),
        ([member(count=0)], {}, "count"),
        ([member(memory_mb="much")], {}, "member 'vm': flavor.memory_mb"),
        ([member(**hint("other"))], {}, "can name no hold"),
        ([member("a", 500), member("b")], {}, "500 instances at most"),
        ([member()], {"rules": [rule("affinity", "db")]}, "no member is named 'db'"),
        ([member()], {"rules": [rule("soft-affinity", "vm")]}, "policy"),
        ([member()], {"open": True}, "needs a project"),
        ([member()], {"until": 1}, "in the past"),
        ([member()], {"name": "first"}, "already"),
    ],
)
def test_a_bad_hold_gets_a_clear_error(members, more, fault):
    site = Site(host("a"))
    site.holds.create("first", member())
    more = {"name": "h"} | more
    with pytest.raises(InvalidRequest, match=fault):
        site.holds.create(more.pop("name"), *members, **more)
    assert site.room() == 3


@pytest.mark.parametrize("members", [[member(count=2)], [member("x"), member("y")]])
def test_a_refused_hold_names_the_hold_in_its_way(members):
    site = Site(host("a"))
    site.holds.create("first", member(count=3))
    with pytest.raises(NoValidHost, match=r"kept by hold first\.$"):
        site.holds.create("second", *members)
    with pytest.raises(NoValidHost) as refusal:
        site.holds.create("second", member("huge", count=5))
    assert "first." not in str(refusal.value)


def test_a_stacks_broken_rule_is_listed_and_repaired():
    site = Site(*(running(name, labels={"rack": name[0]}) for name in ("a1", "a2", "b1")))
    site.holds.create("h", member(count=2), rules=[rule("anti-affinity", "vm", scope="rack")])
    uuids = new_uuids(2)
    placed = dict(zip(site.select(uuids=uuids, **hint("h")), uuids, strict=True))
    for name, uuid in placed.items():
        site.report(running(name, instance(uuid), labels={"rack": name[0]}))
    # Somebody moves one into the other's rack, with no word to the scheduler.
    (beside,) = {"a1", "a2"} - placed.keys()
    site.report(running(beside, instance(placed["b1"]), labels={"rack": "a"}))
    site.report(running("b1", labels={"rack": "b"}))

    mover = mover_for(site.conf, Snapshot.of(site.cache, site.clock()))
    groups = Groups(mover, None)
    assert [(len(each.members), each.is_broken) for each in groups] == [(2, True)]
    plan = repair(mover, groups)
    assert ([move.target for move in plan.moves], plan.stuck) == (["b1"], [])


def test_a_ledger_file_that_is_deleted_is_written_again(tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.sqlite"
    site = Site(host("a"), ledger_url=url)
    site.holds.create("h", member())
    for path in tmp_path.iterdir():
        path.unlink()

    site.scheduler.sync()

    assert Site(host("a"), ledger_url=url).holds.names() == ["h"]


def test_a_plan_names_the_hold_in_the_way_of_another_holds_instance():
    site, (uuid,) = Site(running("a", memory_mb=GB)), new_uuids(1)
    site.holds.create("h", member())
    site.select(uuids=[uuid], **hint("h"))
    site.report(
        running("a", instance(uuid, hints={"hold": "h"}), memory_mb=GB), running("b", memory_mb=GB)
    )
    site.holds.create("big", member())

    mover = mover_for(site.conf, Snapshot.of(site.cache, site.clock()))
    (stuck,) = drain(mover, mover.fleet.named("a")).stuck

    assert stuck.reason.endswith("kept by hold big.")


def test_a_plain_holds_refusal_speaks_of_no_stack():
    site = Site(host("a"), host("b"))
    apart = {"uuid": "g", "policy": "anti-affinity"}
    site.holds.create("h", member(count=2, instance_group=apart))
    with pytest.raises(NoValidHost, match="hold rules removed"):
        site.holds.set("h", count=3)
