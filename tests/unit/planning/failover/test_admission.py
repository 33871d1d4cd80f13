"""What the step `failover` refuses, what it lets through, and what it tells whom."""

import logging

import pytest
from prometheus_client import generate_latest

from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.planning import capacity
from scheduler_worker.plugin import HostFilter
from scheduler_worker.service import reserve_upkeep
from scheduler_worker.service.listings import Listings
from scheduler_worker.service.monitoring.metrics import Metrics
from scheduler_worker.service.scheduler import RefusedDecision
from tests.support.builders import (
    Service,
    group,
    instance,
    load_conf,
    new_uuids,
    seeded_configuration,
)
from tests.support.failing_fleet import FailingFleet, Host
from tests.support.hardware import devices
from tests.support.holds import GB, Site, hint, member, rule
from tests.support.plans import host
from tests.support.waiting import wait_until

NO_ROOM = "There are not enough hosts available."
APART = {"instance_group": group("anti-affinity")}
PINNED = {"extra_specs": {"hw:cpu_policy": "dedicated"}}


def site(*reports, scope="host", enforce=True, config=None, **options):
    failover = {"failover": {"scope": scope, "enforce": enforce}}
    return Site(*reports, config=failover | (config or {}), **options)


def small(name, count=0, **fields):
    """A host of 4 GB with so many instances of 1 GB."""
    instances = (instance(f"{name}{number}") for number in range(count))
    return host(name, *instances, **{"memory_mb": 4 * GB} | fields)


def fill(cloud, **request):
    """Returns how many fit, and the step that refused the next."""
    for count in range(1000):
        try:
            cloud.select(**request)
        except RefusedDecision as refusal:
            return count, refusal.decision.steps[-1].name
    raise AssertionError("it never refused")


def status(cloud):
    Service.of(cloud.scheduler).keep_up()
    return cloud.scheduler.reserve.status


def test_without_a_scope_no_room_is_kept():
    cloud = Site(*map(small, "abc"))
    assert fill(cloud) == (12, "MEMORY_MB")
    assert status(cloud) is None
    assert all(claim.spec is None for claim in cloud.cache.claims)


@pytest.mark.parametrize(("scope", "fitting"), [("host", 20), ("HOST", 20), ("rack", 16)])
def test_the_room_of_one_domain_is_kept(scope, fitting):
    cloud = site(*(small(x, rack=f"r{n // 2}") for n, x in enumerate("abcdef")), scope=scope)
    assert fill(cloud) == (fitting, "failover")


@pytest.mark.parametrize("driver", ["filter_scheduler", "solver_scheduler", "base_scheduler"])
def test_a_request_for_many_gets_all_or_none_under_each_driver(driver):
    cloud = site(*map(small, "abc"), config={"scheduler": {"driver": driver}})
    assert cloud.refusal(9) == NO_ROOM
    assert len(cloud.select(8)) == 8


def test_while_there_is_plenty_of_room_the_weighers_choose_as_without_it():
    reports = [host(name, memory_mb=(16 + n) * GB) for n, name in enumerate("abcdef")]
    kept, plain = site(*reports), Site(*reports)
    assert [kept.select() for _ in range(30)] == [plain.select() for _ in range(30)]


def test_the_reserve_makes_way_for_a_request_that_names_its_host():
    cloud = site(small("a"), small("b", 4), small("c"))
    assert cloud.select(4, force_hosts=["a"]) == ["a"] * 4
    assert cloud.refusal(force_hosts=["c"]) == NO_ROOM


def test_no_alternate_is_in_the_reserve():
    cloud = site(small("a"), small("b", 4), small("c"), small("d"))
    ((*choices,),) = cloud.decide(alternates=True).selections
    assert [each.host for each in choices] == ["c", "d"]


def test_it_goes_by_whole_instances():
    """The small hosts have 12 GB free between them, which is of no use to the large instance."""
    large = host("a", instance("large", 8 * GB), memory_mb=8 * GB)
    cloud = site(large, host("b", memory_mb=8 * GB), *map(small, "cde"))
    assert cloud.refusal(force_hosts=["b"]) == NO_ROOM
    assert fill(cloud) == (12, "failover")


@pytest.mark.parametrize(
    ("theirs", "request_"),
    [
        ({"zone": "west"}, {"availability_zone": "west"}),
        ({"traits": ["CUSTOM_X"]}, {"extra_specs": {"trait:CUSTOM_X": "required"}}),
        ({"cell_uuid": "two"}, {"ignore_hosts": ["a", "b"]}),
        ({"hypervisor_type": "other"}, {"ignore_hosts": ["a", "b"]}),
    ],
)
def test_only_the_hosts_that_would_take_an_instance_are_room_for_it(theirs, request_):
    common = {"cell_uuid": "one", "hypervisor_type": "QEMU"}
    cloud = site(*(small(x, **common) for x in "ab"), *(small(x, **common | theirs) for x in "cd"))
    assert fill(cloud, **request_) == (4, "failover")
    assert fill(cloud, ignore_hosts=["c", "d"])[0] >= 4


def test_a_limit_on_instances_and_an_aggregates_ratio_count():
    limited = site(
        *map(small, "abc"), enabled_filters="NumInstancesFilter", max_instances_per_host=2
    )
    assert fill(limited) == (4, "failover")
    doubled = site(*map(small, "abc"), enabled_filters="AggregateRamFilter")
    doubled.aggregate("dense", "abc", ram_allocation_ratio="2")
    assert fill(doubled) == (16, "failover")


def test_an_anti_affinity_group_must_leave_one_domain_free():
    assert fill(site(*map(small, "abc")), **APART) == (2, "failover")
    racks = [small(x, rack=f"r{n // 2}") for n, x in enumerate("abcdef")]
    by_rack = APART | {"scheduler_hints": {"group_scope": ["rack"]}}
    assert fill(site(*racks, scope="rack"), **by_rack) == (2, "failover")
    # If only a host may fail, a member can be built again in its own rack.
    assert fill(site(*racks), **by_rack) == (3, "ServerGroupAntiAffinityFilter")


def test_a_group_that_fills_every_host_already_keeps_nobody_else_out():
    apart = {"id": "group", "policy": "anti-affinity"}
    cloud = site(*(host(x, instance(x, group=apart), memory_mb=4 * GB) for x in "abc"))
    assert (status(cloud).unrebuildable, status(cloud).short_domains) == (3, 0)
    assert fill(cloud) == (6, "failover")


@pytest.mark.parametrize(
    ("hardware", "asked", "fitting"),
    [({"pins": 3}, PINNED | {"vcpus": 2}, 4), ({"devices": 2}, {"pci_requests": [devices()]}, 4)],
)
def test_cells_and_devices_are_kept_too(hardware, asked, fitting):
    fleet = FailingFleet([*(Host(x, x, **hardware) for x in "abc"), Host("d", "d")], "host")
    booted = 0
    while fleet.boot(**asked):
        booted += 1
        fleet.publish()
    fleet.restart()
    assert (booted, fleet.boot(**asked)) == (fitting, None)
    assert fleet.boot()


@pytest.mark.parametrize(
    "request_",
    [
        {"extra_specs": {"trait:CUSTOM_ONLY_HERE": "required"}},
        {"memory_mb": 6 * GB},
        {"instance_group": group("affinity")},
        {"extra_specs": {"hw:tpm_version": "2.0"}},
    ],
)
def test_an_instance_that_could_never_be_rebuilt_is_not_refused_for_that(request_):
    tpm = [
        "COMPUTE_SECURITY_TPM_2_0",
        "COMPUTE_SECURITY_TPM_TIS",
        "COMPUTE_SECURITY_TPM_SECRET_SECURITY_USER",
    ]
    only = host("a", memory_mb=8 * GB, traits=[*tpm, "CUSTOM_ONLY_HERE"])
    # The other host is full of instances that Nova will not evacuate.
    tied = (instance(f"b{n}", entry={"features": ["encrypted_volume"]}) for n in range(4))
    cloud = site(only, host("b", *tied, memory_mb=4 * GB, traits=tpm))

    assert cloud.select(**request_) == ["a"]
    assert (status(cloud).unrebuildable, status(cloud).short_domains) == (5, 0)
    assert cloud.refusal() == NO_ROOM


def test_an_instance_that_could_never_be_rebuilt_may_not_take_the_room_of_others():
    cloud = site(small("a", 4), small("b"))
    assert cloud.refusal(instance_group=group("affinity")) == NO_ROOM


def test_a_larger_size_is_refused_and_a_smaller_is_not():
    cloud = site(
        host("a", instance("vm", 2 * GB), instance("other", 2 * GB), memory_mb=4 * GB), small("b")
    )
    assert cloud.refusal(uuids=["vm"], memory_mb=3 * GB, root_gb=0) == NO_ROOM
    assert cloud.select(uuids=["vm"], memory_mb=GB, root_gb=0) == ["b"]


def test_what_a_port_adds_to_a_request_does_not_make_a_migration_a_larger_size():
    bandwidth = {"inventories": {"NET_BW_EGR_KILOBIT_PER_SEC": {"total": 100}}}
    cloud = site(small("a", 3, **bandwidth), small("b", 3, **bandwidth))
    port = [{"requester_id": "port", "resources": {"NET_BW_EGR_KILOBIT_PER_SEC": 10}}]
    assert status(cloud).short_domains == 2
    assert cloud.select(uuids=["a0"], ignore_hosts=["a"], root_gb=0, requested_resources=port) == [
        "b"
    ]


@pytest.mark.parametrize(
    "state", [{"enabled": False}, {"outage": "down"}, {"traits": ["COMPUTE_STATUS_DISABLED"]}, None]
)
def test_only_a_move_off_a_host_that_is_out_of_service_may_use_the_room(state):
    cloud, move = (
        site(small("a", 3), small("b", 3), small("c", 2)),
        {"ignore_hosts": ["a"], "root_gb": 0},
    )
    assert cloud.refusal(uuids=["a0"], **move) == NO_ROOM

    if state is None:  # It goes stale.
        cloud.clock.now += 1000
    cloud.report(small("b", 3), small("c", 2), *([small("a", 3, **state)] if state else []))

    assert cloud.refusal() == NO_ROOM
    assert sorted(cloud.select(uuids=[f"a{n}"], **move)[0] for n in range(3)) == ["b", "c", "c"]


def test_a_worker_that_never_heard_of_the_dead_host_lets_its_instances_in():
    cloud = site(small("b", 2), small("c", 2))
    assert cloud.refusal(ignore_hosts=["b"]) == NO_ROOM
    assert cloud.select(ignore_hosts=["dead"])


def test_an_evacuation_leaves_the_largest_instance_its_room():
    """The weighers would put the small one on b, after which the large one would fit nowhere."""
    dead = host("a", instance("small"), instance("large", 4 * GB), outage="down")
    cloud = site(dead, small("b"), small("c", 3))
    assert cloud.select(uuids=["small"], root_gb=0) == ["c"]
    assert cloud.select(uuids=["large"], memory_mb=4 * GB, root_gb=0) == ["b"]


def test_while_the_reserve_is_short_only_the_hosts_that_it_could_use_are_closed():
    west = [
        host(x, instance(x, 3 * GB, availability_zone="west"), memory_mb=4 * GB, zone="west")
        for x in "ab"
    ]
    cloud = site(*west, small("c"), small("d"))

    assert cloud.refusal(availability_zone="west") == NO_ROOM
    assert cloud.select()[0] in "cd"
    rebuild = {"scheduler_hints": {"_nova_check_type": ["rebuild"]}, "force_hosts": ["a"]}
    assert cloud.select(uuids=["a"], **rebuild) == ["a"]
    cloud.report(small("b", zone="west"))
    assert cloud.select(availability_zone="west")


def test_a_hold_is_refused_whole_and_its_slots_never_are():
    cloud = site(*map(small, "abc"))
    with pytest.raises(NoValidHost, match="failover removed the last"):
        cloud.holds.create("large", member(count=9))
    cloud.holds.create("batch", member(count=7))
    with pytest.raises(NoValidHost, match="failover removed the last"):
        cloud.holds.set("batch", count=9)
    with pytest.raises(NoValidHost, match="failover refuses it"):
        cloud.holds.create("stack", member(count=2), rules=[rule("anti-affinity", "vm")])

    assert fill(cloud) == (1, "failover")
    assert len([cloud.select(**hint("batch")) for _ in range(7)]) == 7


def test_unless_it_is_enforced_it_only_tells():
    cloud = site(*map(small, "abc"), enforce=False)
    assert fill(cloud) == (12, "MEMORY_MB")
    assert (status(cloud).short_domains, status(cloud).short_instances) == (3, 4)


def test_a_tenant_hears_only_that_there_is_no_room_and_an_operator_why(caplog):
    cloud = site(small("a", 3), small("b", 3), small("c", 2))
    with caplog.at_level(logging.INFO), pytest.raises(NoValidHost) as refusal:
        cloud.selector.select(cloud.request())
    explanation = cloud.holds.inspector.explain(cloud.request(), "c")

    assert str(refusal.value) == f"No valid host was found. {NO_ROOM}"
    needs = "failover removed the last 3 hosts (needs room to be left for any one host to fail)."
    assert needs in caplog.text and needs in explanation.refusal
    assert [each.step for each in explanation.relaxations] == ["failover"]
    assert [each.step for each in explanation.named[0].reasons] == ["failover"]


def test_a_refusal_by_another_step_does_not_show_the_tenant_this_one():
    cloud = site(small("a"), small("b", 4), small("c"), small("d"))
    with pytest.raises(RefusedDecision) as refusal:
        cloud.select(2, memory_mb=3 * GB, instance_group=group("affinity"))
    assert "failover 2" in str(refusal.value.decision.refusal)
    assert "Hosts left" in str(refusal.value) and "failover" not in str(refusal.value)


def test_explain_does_not_rank_a_host_that_would_be_vetoed():
    large = host("a", instance("large", 8 * GB), memory_mb=8 * GB)
    cloud = site(large, host("b", memory_mb=8 * GB), small("c", 1), small("d", 1))
    explanation = cloud.holds.inspector.explain(cloud.request(), "b")
    assert [each.host for each in explanation.ranking] == ["c", "d"]
    assert "could not all be built again" in explanation.named[0].reasons[0].reason


def test_explain_offers_no_remedy_that_only_keeps_an_instance_out_of_its_group():
    cloud = site(small("a"), small("b"))
    cloud.select(**APART)
    explanation = cloud.holds.inspector.explain(cloud.request(**APART), "")
    steps = [each.step for each in explanation.relaxations]
    assert "failover" in steps and "group scope" not in steps


def test_capacity_and_host_show_say_how_much_is_reserved():
    cloud = site(small("a"), small("b", 3), small("c", 1))
    counted = cloud.holds.inspector.capacity(cloud.request())
    (shown,) = Listings(cloud.scheduler, cloud.holds.inspector).host("a")

    assert (counted.instances, counted.zones, counted.without_reserve) == (4, {"nova": 4}, 8)
    assert counted.reserve.reserved == shown["failover_reserve"] == {"MEMORY_MB": 3 * GB, "VCPU": 3}
    assert fill(cloud)[0] == 4


def test_capacity_that_has_no_time_to_place_gives_an_estimate(monkeypatch):
    cloud = site(*(host(x, vcpus=64, memory_mb=64 * GB) for x in "abc"))
    assert cloud.holds.inspector.capacity(cloud.request()).instances == 128
    monkeypatch.setattr(capacity, "_SECONDS_WITH_RESERVE", 0)
    counted = cloud.holds.inspector.capacity(cloud.request())
    assert (counted.instances, counted.is_exact, counted.without_reserve) == (128, False, 192)
    assert counted.is_estimate


def test_the_metrics_and_the_log_say_by_how_much_it_is_short(caplog):
    caplog.set_level(logging.INFO, reserve_upkeep.LOG.name)
    cloud = site(small("a", 4), small("b", 2), small("c", 3), host("d", "bare", memory_mb=0))
    status(cloud)
    metrics = generate_latest(Metrics(cloud.scheduler).registry).decode()

    for line in (
        "short_domains 3.0",
        "short_instances 1.0",
        f"short_memory_bytes {2.0**30:.9e}",
        'unprotected_instances{reason="unknown"} 1.0',
    ):
        assert f"\nscheduler_worker_failover_{line}\n" in metrics
    assert (
        "if host c failed, there would be no room for 1 of its instances, with 1 GiB" in caplog.text
    )
    cloud.report(small("e"))
    assert status(cloud).short_domains == 0 and "is whole again" in caplog.text


def test_hosts_that_lack_the_key_fail_alone_and_are_warned_of(caplog):
    cloud = site(*map(small, "abc"), scope="Rack")
    assert fill(cloud) == (8, "failover")
    assert status(cloud).nodes_without_key == 3
    assert "have no 'Rack', so each counts as failing alone. Did you mean 'rack'" in caplog.text


def test_it_follows_hosts_that_come_go_and_change_their_rack():
    cloud = site(small("a", 4, rack="r1"), small("b", rack="r2"), scope="rack")
    assert cloud.room() == 0
    cloud.report(small("c", rack="r3"))
    assert cloud.room() == 4
    cloud.report(small("c", rack="r1"))
    assert cloud.room() == 0
    cloud.report(small("d", rack="r4"))
    cloud.scheduler.owner.run(lambda cache, now: cache.remove_nodes([("b", "b")]))
    assert (status(cloud).short_domains, cloud.room()) == (0, 0)
    cloud.aggregate("r1", ["d"], rack="r1")
    assert status(cloud).unrebuildable == 4


def test_it_follows_a_host_that_loses_a_trait_however_many_kinds_there_are(monkeypatch):
    # A busy machine gets next to nothing done in a round's usual few milliseconds.
    monkeypatch.setattr(reserve_upkeep, "_TIDYING_SECONDS", 1)
    special = {"extra_specs": {"trait:CUSTOM_X": "required"}}
    sizes = [instance(f"vm{n}", 1 + n, vcpus=0, **special) for n in range(150)]
    able = {"traits": ["CUSTOM_X"]}
    cloud = site(host("a", *sizes, **able), host("b", **able), host("c", memory_mb=GB, **able))
    assert status(cloud).short_domains == 0

    cloud.report(host("b"))

    wait_until(lambda: status(cloud).short_instances > 100 and "b" not in reserving(cloud))


def reserving(cloud):
    reserved = cloud.cache.failover_reserve.reserved
    return [node.host for node in cloud.cache.fleet.nodes if reserved.on(node)]


def test_a_reload_turns_it_on_and_off():
    cloud = Site(*map(small, "abc"))
    cloud.scheduler.reconfigure(seeded_configuration(load_conf({"failover": {"scope": "host"}})))
    assert fill(cloud) == (8, "failover") and status(cloud)
    cloud.scheduler.reconfigure(seeded_configuration(load_conf()))
    assert fill(cloud) == (4, "MEMORY_MB") and not status(cloud)


def test_a_call_waits_outside_the_lock_for_a_reserve_that_is_far_behind(monkeypatch):
    monkeypatch.setattr(reserve_upkeep, "PIECE_SECONDS", 0)
    cloud, waits = site(*(small(x, 2) for x in "abcd")), []
    wait_for = cloud.scheduler.reserve.wait_for
    monkeypatch.setattr(
        cloud.scheduler.reserve, "wait_for", lambda *x: waits.append(x) or wait_for(*x)
    )
    assert fill(cloud) == (4, "failover")
    assert waits


def test_a_claim_tells_other_workers_its_zone_but_no_secret(tmp_path):
    reports = [small(x, zone="west" if x in "ab" else "east") for x in "abcd"]
    one, other = (site(*reports, ledger_url=f"sqlite:///{tmp_path}/ledger") for _ in range(2))
    secrets = {"scheduler_hints": {"token": ["hunter2"]}, "image": {"password": "hunter2"}}

    one.select(uuids=new_uuids(4), availability_zone="west", metadata={"key": "hunter2"}, **secrets)

    assert other.refusal(availability_zone="west") == NO_ROOM
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.iterdir())


class FailsOnLargeOnes(HostFilter):
    def host_passes(self, host, request):
        return 1 / (request.flavor.memory_mb < 2 * GB)


def test_a_plug_in_that_fails_on_a_running_instance_keeps_no_other_from_booting():
    path = f"{__name__}.FailsOnLargeOnes"
    odd = host("a", instance("odd", 2 * GB))
    cloud = site(odd, small("b"), available_filters=path, enabled_filters="FailsOnLargeOnes")
    assert cloud.select()
    assert status(cloud).unknown == 1
