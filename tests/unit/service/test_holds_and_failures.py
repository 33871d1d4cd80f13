"""Groups, slots and stack rules outlast silent hosts, wrong clocks and restored ledgers."""

import shutil

import pytest

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.service.holds.upkeep import HoldUpkeep
from tests.support.builders import Service, group, instance, new_uuids, running
from tests.support.holds import GB, MOVE, Site, hint, host, member, rule

DAY = 86_400
APART = {"instance_group": group("anti-affinity", "apart")}


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger"


def states(site, name="h"):
    shown = site.holds.show(name)
    return shown["free"], shown["taken"], shown["short"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_host_that_is_off_for_days_comes_back_with_its_groups_slots_and_rules(url, restarts):
    site = Site(host("a"), host("b", used=4), ledger_url=url)
    apart, held = new_uuids(2)
    site.select(uuids=[apart], **APART)
    site.report(host("a", apart), host("b", used=3))
    site.holds.create("h", member(count=2), rules=[rule("anti-affinity", "vm")])
    site.select(uuids=[held], force_hosts=["a"], **hint("h"))
    site.report(host("a", apart, held))

    for _ in range(3):
        site.wait(2 * DAY)
        site = Site(clock=site.clock, ledger_url=url) if restarts else site
        site.report(host("b", used=3))
        site.wait(1)
    assert not site.cache.fleet.named("a")
    assert states(site) == (1, 1, 0)
    site.report(host("a", apart, held))

    assert "AntiAffinity" in site.refusal(ignore_hosts=["b"], **APART)
    other, _ = site.build(**hint("h"))
    assert "no free slot" in site.refusal(**hint("h"))
    assert "hold's anti-affinity" in site.refusal(uuids=[other], ignore_hosts=["b"], **MOVE)


@pytest.mark.parametrize("days", [2, 20])
def test_nothing_is_deleted_on_the_word_of_a_clock_that_has_just_stepped(url, days):
    site = Site(host("a"), host("b"), ledger_url=url)
    site.holds.create("h", member(count=2), until=site.clock() + DAY)
    running_uuid, name = site.build(**APART, **hint("h"))
    site.select()
    before = {(type(each), each.id) for each in site.cache.records}

    site.clock.step(days * DAY)
    for _ in range(12):
        site.wait(1)
    assert len(site.cache.fleet) == 2
    site.clock.step(-days * DAY)
    site.wait(1)

    other = Site(host("a"), host("b"), clock=site.clock, ledger_url=url)
    other.report(host(name, running_uuid))
    other.wait(1)
    assert {(type(each), each.id) for each in other.cache.records} == before
    assert states(site) == states(other) == (1, 1, 0)


def test_a_step_that_lasts_is_believed():
    site = Site(host("a"))
    site.holds.create("h", member(), until=site.clock() + DAY)
    site.clock.step(2 * DAY)
    site.wait(1)
    assert site.holds.names() == ["h"]
    site.wait(3600)
    assert site.holds.names() == []


def test_a_node_that_reported_while_the_clock_was_ahead_still_goes_stale():
    site = Site()
    site.clock.step(DAY)
    site.report(host("a"))
    site.clock.step(-DAY)
    assert site.select() == ["a"]
    site.wait(200)
    assert "ComputeFilter" in site.refusal()


@pytest.mark.parametrize("is_taken", [False, True])
@pytest.mark.parametrize("has_room", [False, True])
def test_the_slot_of_a_removed_node_moves_or_is_short(url, has_room, is_taken):
    reports = host("a"), host("b", used=4)
    site = Site(*reports, ledger_url=url)
    site.scheduler.updates.record_fleet_size(2)
    site.holds.create("h", member())
    if is_taken:
        site.build(**hint("h"))
    site.wait(1)

    site.report(host("b", used=4 - has_room))
    site.scheduler.updates.remove_nodes([("a", "a")])

    assert site.holds.hosts("h") == ["b"] * has_room
    assert states(site) == (has_room, 0, not has_room)
    if has_room:
        assert site.select(**hint("h")) == ["b"]
    else:
        assert "no free slot" in site.refusal(**hint("h"))


def test_a_hold_whose_group_allows_no_member_is_refused(url):
    site = Site(host("a"), ledger_url=url)
    none = group("affinity", rules={"max_server_per_host": 0})
    with pytest.raises(InvalidRequest, match="max_server_per_host: must be at least 1"):
        site.holds.create("h", member(instance_group=none))
    assert Site(host("a"), ledger_url=url).room() == 4


def unlisting(used=0, **fields):
    """A host whose reports have no list of instances."""
    return {
        key: value for key, value in host("a", used=used, **fields).items() if key != "instances"
    }


@pytest.mark.parametrize("end", ["forget", "fanout", "empty host", "list"])
@pytest.mark.parametrize("listed_at_first", [False, True])
def test_a_slot_stays_taken_on_a_host_that_lists_no_instances(listed_at_first, end):
    site, (uuid,) = Site(unlisting()), new_uuids(1)
    site.holds.create("h", member())
    site.select(uuids=[uuid], **hint("h"))
    if listed_at_first:
        site.report(host("a", uuid))
    for _ in range(10):
        site.report(unlisting(used=1))
        site.wait(100)
    assert (states(site), site.room()) == ((0, 1, 0), 3)

    assert not site.scheduler.release([uuid])  # as a caller does after any call that fails
    if end == "forget":
        assert site.scheduler.forget_instances([uuid]) == {uuid: "forgotten"}
    elif end == "fanout":
        site.scheduler.updates.delete_instance("a", uuid)
    else:
        site.report(host("a") if end == "list" else unlisting(stats={"num_instances": 0}))
    assert states(site) == (1, 0, 0)


def hinted(uuid, **request):
    return instance(uuid, root_gb=10, hints={"hold": "h"}, **request)


def test_after_a_restore_an_instances_hint_brings_its_slot_and_its_rule_back(url, tmp_path):
    site = Site(running("a"), running("b"), ledger_url=url)
    site.holds.create("h", member(count=2), rules=[rule("anti-affinity", "vm")])
    site.scheduler.close()
    shutil.copy(tmp_path / "ledger", tmp_path / "backup")
    site, (uuid,) = Site(running("a"), running("b"), ledger_url=url), new_uuids(1)
    site.select(uuids=[uuid], force_hosts=["b"], **hint("h"))

    restored = Site(
        running("a"), running("b", hinted(uuid)), ledger_url=f"sqlite:///{tmp_path}/backup"
    )

    assert (restored.holds.hosts("h"), restored.holds.hosts("h", "taken")) == (["a"], ["b"])
    assert "hold's anti-affinity" in restored.refusal(uuids=[uuid], ignore_hosts=["b"], **MOVE)
    restored.report(running("b"))
    assert restored.holds.hosts("h") == ["a", "b"]


def test_the_hint_of_an_earlier_hold_or_of_another_project_takes_no_slot():
    earlier, stranger = new_uuids(2)
    site = Site(running("a", hinted(earlier)))
    site.holds.create("h", member(count=2), project_id="project")
    theirs = hinted(stranger, entry={"project_id": "other"})
    for _ in range(5):
        site.report(running("a", hinted(earlier), theirs))
        site.wait(170)
    assert states(site) == (2, 0, 0)


def test_a_group_follows_an_instance_that_moves_behind_the_schedulers_back():
    site = Site(host("a"), host("b", used=4))
    uuid, _ = site.build(**APART)
    site.wait(1000)
    site.report(host("b", uuid, gigabytes=8), host("a"))
    assert site.select(**APART) == ["a"]
    assert "AntiAffinity" in site.refusal(**APART)


def test_a_stack_that_must_move_whole_is_searched_for_on_a_snapshot():
    site = Site(host("a", gigabytes=20), host("b", gigabytes=1, rack="a"))
    members = member("y", 19, root_gb=0), member("x", root_gb=0, ignore_hosts=["a"])
    site.holds.create("h", *members, rules=[rule("affinity", "x", "y", scope="rack")])
    site.report(host("b", enabled=False), host("c", gigabytes=20))
    assert site.holds.hosts("h") == ["c"] * 20
    assert site.room(memory_mb=GB, root_gb=0) == 20


def test_a_slot_that_one_worker_shows_as_free_can_be_taken_on_another(url):
    site = Site(host("a"), ledger_url=url)
    behind = Site(host("a"), clock=site.clock, ledger_url=url)
    site.holds.create("h", member())
    site.build(**hint("h"))
    site.wait(1)
    site.report(host("a"))

    assert states(site) == (1, 0, 0)
    assert behind.select(**hint("h")) == ["a"]


def test_a_refusal_does_not_stand_if_its_cause_has_passed_by_the_time_it_is_looked_into(
    monkeypatch,
):
    site = Site(host("a"))
    site.holds.create("h", member())
    site.wait(1)
    site.report(host("a", used=4))
    mend_for = HoldUpkeep.mend_for
    monkeypatch.setattr(
        HoldUpkeep, "mend_for", lambda *given: site.report(host("a")) or mend_for(*given)
    )

    assert site.select(**hint("h")) == ["a"]


def test_a_member_that_only_a_report_names_stays_one_while_its_host_is_off(url):
    listed = instance("db-1", group={"id": "db", "policy": "anti-affinity", "scope": "rack"})
    site = Site(running("a", listed, labels={"rack": "r1"}), ledger_url=url)
    site.wait(2 * DAY)
    assert not site.cache.fleet

    restarted = Site(host("b", rack="r1"), clock=site.clock, ledger_url=url)
    assert "AntiAffinity" in restarted.refusal(instance_group=group("anti-affinity", "db"))
    restarted.report(running("a", labels={"rack": "r1"}))
    assert restarted.select(instance_group=group("anti-affinity", "db"))


def test_an_instance_can_be_forgotten_as_soon_as_its_host_is_stale():
    site = Site(host("a"))
    site.holds.create("h", member())
    uuid, _ = site.build(**hint("h"))
    assert site.scheduler.forget_instances([uuid, "x"]) == {uuid: "running", "x": "unknown"}

    site.wait(200)
    site.report(host("b"))
    assert site.scheduler.forget_instances([uuid]) == {uuid: "forgotten"}
    assert site.holds.hosts("h") == ["b"]


def test_a_report_that_outruns_the_ledger_does_not_send_a_boot_to_a_larger_members_slot(url):
    hosts = host("a", gigabytes=5), host("b", gigabytes=6)
    first = Site(*hosts, ledger_url=url)
    second = Site(*hosts, ledger_url=url, clock=first.clock)
    members = member("db", memory_mb=6 * GB), member("web"), member("app", 2, memory_mb=2 * GB)
    first.holds.create("h", *members)
    upkeep = Service.of(second.scheduler).upkeep
    second.wait(0)

    # The second worker hears of the instance before it has read that the instance has a slot.
    first.select(uuids=["web-1"], **hint("h"))
    second.report(host("a", "web-1", gigabytes=5))
    upkeep.judge()
    assert [x.member for x in second.cache.slots if second.cache.slots.state_of(x) == "short"] == [
        "app"
    ]

    assert second.select(count=2, memory_mb=2 * GB, **hint("h")) == ["a", "a"]
    assert second.select(memory_mb=6 * GB, **hint("h")) == ["b"]
