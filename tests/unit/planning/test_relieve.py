"""`plan relieve`, and what measured load means for the other goals."""

import itertools
import math
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler_worker.cmd.manage.snapshots import mover_for
from scheduler_worker.planning.moves.relieving import relieve
from scheduler_worker.planning.moves.shedding import Burden, to_shed
from scheduler_worker.state.snapshot import Snapshot
from tests.support.builders import Cloud
from tests.support.measured import GB, busy, measured
from tests.support.plans import manage_fleet, run_on_fleet

APART = {"id": "db", "policy": "anti-affinity"}
SOFT = {"id": "web", "policy": "soft-anti-affinity"}


@pytest.fixture
def plan(tmp_path):
    def run(hosts, *words, goal="relieve", config=None):
        """Returns the exit status, the target of each instance, and what is stuck."""
        status, result = run_on_fleet(tmp_path, hosts, "plan", goal, *words, config=config)
        stuck = " ".join(each["reason"] for each in result["stuck"])
        return status, {move["instance"]: move["to"] for move in result["moves"]}, stuck

    return run


def plan_on(cloud):
    mover = mover_for(cloud.conf, Snapshot.of(cloud.cache, cloud.clock()))
    return relieve(mover, mover.fleet.nodes)


@pytest.mark.parametrize(
    ("guests", "expected"),
    [
        pytest.param([(20, 8), (16, 2), (9, 1), (9, 1)], [1], id="one move before two, least RAM"),
        pytest.param([(11, 1), (15, 2), (30, 4)], [1], id="the margin before RAM"),
        pytest.param([(10, 1), (12, 2), (9, 1)], [0], id="no second move for the margin"),
        pytest.param([(9, 8), (8, 1), (7, 2), (7, 1)], [1, 3], id="the pair with the least RAM"),
        pytest.param([(15, 2), (20, 2)], [1], id="of equal RAM, the busier"),
    ],
)
def test_it_moves_the_fewest_and_the_least_ram(plan, guests, expected):
    hot = measured("a", 90, *(busy(str(n), *each) for n, each in enumerate(guests)))
    assert plan([hot, measured("b", 10)]) == (0, {str(n): "b" for n in expected}, "")


def test_a_reason_gives_the_figures(tmp_path):
    hosts = [measured("a", 90.5, busy("x", 20)), measured("b", 40), measured("c", 30)]
    _, result = run_on_fleet(tmp_path, hosts, "plan", "relieve")
    assert [move["reason"] for move in result["moves"]] == [
        "uses 20.0 CPUs of a (at 90.5%); the plan leaves that at 70.5%, and c at 50%"
    ]


def test_a_host_at_the_line_is_not_hot(plan):
    hosts = [measured("a", 80, busy("x", 20)), measured("b", 0)]
    assert plan(hosts) == (0, {}, "")
    assert plan(hosts, config={"load": {"hot_percent": 70}}) == (0, {"x": "b"}, "")


@pytest.mark.parametrize(("target", "moves"), [(56, {"x": "b"}), (56.1, {})])
def test_a_target_keeps_a_margin(plan, target, moves):
    status, made, stuck = plan([measured("a", 90, busy("x", 20)), measured("b", target)])
    assert (status, made) == (int(not moves), moves)
    assert moves or stuck == (
        "a stays hot, at 90% CPU. 70.0 of its busy CPUs are not those of any measured instance. "
        "x (20.0 busy CPUs) stays: it needs a host that stays at or under 76% CPU with it."
    )


def test_two_hot_hosts_do_not_both_count_on_one_target(plan):
    hot = measured("a", 85, busy("x", 15)), measured("b", 95, busy("y", 20))
    assert plan([*hot, measured("c", 50)])[:2] == (1, {"y": "c"})


def test_a_host_that_has_been_cooled_can_take_the_guest_of_another(plan):
    glued = {"entry": {"movable": False}}
    a = measured("a", 95, busy("x", 20, group=APART))
    b = measured("b", 85, busy("y", 45))
    c = measured("c", 10, busy("member", 1, group=APART, **glued))
    assert plan([a, b, c]) == (0, {"y": "c", "x": "b"}, "")


def test_guests_that_add_up_to_more_than_their_host_are_believed(plan):
    stays = busy("stays", 66.1, entry={"movable": False})
    hot = measured("a", 90, stays, busy("small", 10), busy("large", 14, 2))
    assert plan([hot, measured("b", 0)]) == (0, {"large": "b"}, "")


def test_a_host_that_cannot_be_cooled_sheds_what_is_worth_a_move(plan):
    guests = busy("giant", 85), busy("useful", 5), busy("trifle", 1)
    status, made, stuck = plan([measured("a", 95, *guests), measured("b", 10)])
    assert (status, made) == (1, {"useful": "b"})
    assert stuck.startswith("a stays hot, at 90% CPU. giant (85.0 busy CPUs) stays")


def test_unknown_load_is_neither_a_target_nor_a_success(plan):
    unknown = measured("b", 0, load=None)
    status, made, stuck = plan([measured("a", 90, busy("x", 20)), unknown])
    assert (status, made) == (1, {}) and "The load of b is not known." in stuck
    assert plan([measured("a", 10), unknown], "a") == (0, {}, "")


def test_a_host_that_may_be_off_needs_no_load_unless_it_is_named(plan):
    hosts = [measured("a", 10), measured("b", 0, load=None, enabled=False)]
    assert (plan(hosts)[0], plan(hosts, "b")[0]) == (0, 1)


def test_a_disabled_host_is_cooled_and_takes_nothing(plan):
    hosts = [measured("a", 90, busy("x", 20), enabled=False), measured("b", 0, enabled=False)]
    assert plan([*hosts, measured("c", 50)]) == (0, {"x": "c"}, "")


@pytest.mark.parametrize(
    ("details", "why"),
    [
        ({"entry": {"may_relieve": False}}, "it has scheduler:relieve=false"),
        ({"extra_specs": {"scheduler:relieve": "False"}}, "its flavor has scheduler:relieve=false"),
        ({"entry": {"moved_at": 600}}, "it moved 10 min ago, and cool_down is 60 min"),
        ({"entry": {"movable": "it is glued on"}}, "it is glued on"),
        ({"group": APART}, "ServerGroupAntiAffinityFilter"),
    ],
)
def test_what_must_stay_is_passed_over_or_named(plan, details, why):
    if age := details.get("entry", {}).get("moved_at"):
        details = {"entry": {"moved_at": time.time() - age}}
    best, cool = busy("best", 20, **details), measured("b", 10, busy("member", 1, group=APART))
    assert plan([measured("a", 90, best, busy("other", 20, 8)), cool]) == (0, {"other": "b"}, "")
    status, made, stuck = plan([measured("a", 90, best), cool])
    assert (status, made) == (1, {}) and why in stuck


def test_an_instance_that_opted_out_is_still_drained(plan):
    hosts = [measured("a", 90, busy("x", 20, entry={"may_relieve": False})), measured("b", 10)]
    assert plan(hosts, "a", goal="drain") == (0, {"x": "b"}, "")


def test_the_flags_of_every_goal(plan):
    hosts = [
        measured("a", 90, busy("x", 20, entry={"project_id": "shop"}), zone="east", rack="r1"),
        measured("b", 50, zone="east", rack="r1"),
        measured("c", 40, zone="east", rack="r2"),
        measured("d", 10, zone="west", rack="r2"),
    ]
    assert plan(hosts) == (0, {"x": "c"}, "")
    assert plan(hosts, "--cross-zones") == (0, {"x": "d"}, "")
    assert plan(hosts, "--where", "rack=r1") == (0, {"x": "b"}, "")
    assert plan(hosts, "--where", "rack=r2") == plan(hosts, "b") == (0, {}, "")
    assert "--exclude-project" in plan(hosts, "--exclude-project", "shop")[2]
    assert "--max-fill" in plan(hosts, "--max-fill", "1")[2]
    assert "--cross-zones would help" in plan([hosts[0], hosts[3]])[2]


def test_a_budget_goes_to_the_hottest_first(plan):
    hot = measured("a", 85, busy("x", 15)), measured("b", 95, busy("y", 20))
    status, made, stuck = plan([*hot, measured("c", 0)], "--max-moves", "1")
    assert (status, made) == (1, {"y": "c"})
    assert stuck.startswith("a stays hot") and stuck.endswith("as --max-moves allows.")


def test_a_budget_that_is_too_small_is_spent_on_small_guests_all_the_same(plan):
    hot = measured("a", 95, *(busy(f"x{n}", 1) for n in range(20)))
    status, made, stuck = plan([hot, measured("b", 0)], "--max-moves", "10")
    assert (status, len(made)) == (1, 10) and "--max-moves" in stuck


def test_the_reason_is_load_if_only_another_cell_is_cool(plan):
    hosts = measured("a", 90, busy("x", 20), cell_uuid="1"), measured("b", 70, cell_uuid="1")
    assert "stays at or under 76%" in plan([*hosts, measured("c", 0, cell_uuid="2")])[2]


def test_of_equal_plans_it_takes_one_that_keeps_a_soft_group(plan):
    hot = measured("a", 90, busy("member", 20, group=SOFT), busy("other", 20, 2))
    assert plan([hot, measured("b", 10, busy("y", 1, group=SOFT))])[1] == {"other": "b"}


def test_heat_must_last_and_an_instance_that_has_just_moved_stays():
    x, patient = busy("x", 20), {"host_cache": {"stale_after": 1e6}}
    cloud = Cloud(measured("a", 50, x), measured("b", 10), config=patient)

    def plan_after(seconds, *reports):
        cloud.wait(seconds)
        cloud.report(*reports)
        result = plan_on(cloud)
        return " ".join(each.reason for each in (*result.moves, *result.stuck))

    hot = measured("a", 90, x), measured("b", 10)
    assert "until it has been hot for 5 min" in plan_after(60, *hot)
    assert "until it has been hot for" in plan_after(300)
    assert "of a (at 90%, hot for 5 min); the plan" in plan_after(0, *hot)
    # The averages are still those from before the move.
    assert plan_after(0, measured("a", 0, load=None), measured("b", 0, x, load=None)) == ""
    hot = measured("a", 10), measured("b", 90, x)
    for _ in range(11):
        reasons = plan_after(300, *hot)
    assert "it moved 55 min ago" in reasons
    assert "uses 20.0 CPUs of b" in plan_after(300, *hot)


@pytest.mark.parametrize(("previous", "moves"), [(85, 1), (80, 0)])
def test_a_new_worker_is_told_whether_the_heat_has_lasted(previous, moves):
    hot = measured("a", 90, busy("x", 20))
    hot["load"]["previous_cpu"] = previous
    assert len(plan_on(Cloud(hot, measured("b", 10))).moves) == moves


def test_a_new_worker_takes_off_an_instance_that_nova_says_has_just_left():
    cloud = Cloud(measured("a", 0, busy("y", 20), load=None))
    cloud.report(measured("b", 10, busy("x", 20, entry={"moved_at": cloud.clock() - 60})))
    cloud.report(measured("a", 0, busy("y", 20), load={"cpu": 90, "instances": {"x": 20, "y": 20}}))
    assert plan_on(cloud).moves == []


def test_it_waits_for_a_move_that_is_under_way():
    cloud = Cloud(measured("a", 90, busy("x", 20), busy("y", 20)), measured("b", 10))
    cloud.select(uuids=["x"], ignore_hosts=["a"])
    result = plan_on(cloud)
    assert not result.moves and "An instance is moving" in result.stuck[0].reason


def test_an_estimate_never_makes_a_host_hot():
    cloud = Cloud(measured("a", 75, busy("x", 20)), measured("b", 10))
    cloud.select(vcpus=60, force_hosts=["a"])
    result = plan_on(cloud)
    assert (result.moves, result.stuck) == ([], [])


@pytest.mark.parametrize(
    ("load", "warning"),
    [
        (0.9, "ignoring load. Write busy CPUs"),
        ({"cpu": "90%"}, "ignoring load.cpu: Expected `float`"),
        ({"cpu": 930}, "it is a number of busy CPUs, and no percentage"),
        ({"cpu": 9, "instance": {}}, "did you mean instances"),
        ({"cpu": 9, "instances": {"y": 1}}, "names the instance 'y', which the host does not list"),
    ],
)
def test_a_slip_in_a_typed_load_is_named(tmp_path, load, warning):
    assert warning in manage_fleet(tmp_path, [measured("a", 0, load=load)], "plan", "relieve").err


def test_its_chart_is_of_measured_load(tmp_path):
    pytest.importorskip("matplotlib")
    hosts = [measured("a", 90, busy("x", 20)), measured("b", 0), measured("c", 0, load=None)]
    manage_fleet(tmp_path, hosts, "plan", "relieve", "--chart", tmp_path / "load.svg")
    drawn = (tmp_path / "load.svg").read_text()
    assert "Before: 1 hot, and 1 not known" in drawn and "After: 0 hot" in drawn


sizes = st.tuples(st.integers(1, 9), st.sampled_from([1, 2, 4, 8]))


@given(st.lists(sizes, min_size=1, max_size=8), st.integers(1, 25), st.integers(0, 4))
def test_the_set_to_shed_is_as_good_as_any(guests, excess, margin):
    burdens = [Burden(str(n), *each) for n, each in enumerate(sorted(guests, reverse=True))]

    def rank(chosen):
        cpus = sum(each.cpus for each in chosen)
        ram = sum(each.ram for each in chosen)
        return cpus < excess, len(chosen), cpus < excess + margin, ram, -cpus

    counts = range(1, len(burdens) + 1)
    best = min(rank(each) for count in counts for each in itertools.combinations(burdens, count))
    chosen = to_shed(burdens, excess, margin, 0, math.inf)
    assert chosen == burdens if best[0] else rank(chosen) == best


@pytest.mark.parametrize("seed", range(15))
def test_a_plan_makes_no_host_hot_breaks_no_group_and_needs_no_second(seed):
    rng, on = random.Random(seed), {}
    for name in "abcdefgh":
        on[name] = [
            busy(f"{name}{n}", rng.randint(1, 14), rng.choice([4, 16, 28]), **grouped)
            for n in range(rng.randint(4, 9))
            for grouped in [{"group": APART | {"id": f"g{n}"}} if rng.random() < 0.3 else {}]
        ]

    def load(name):
        return 10 + sum(cpus for _, cpus in on[name])

    cloud = Cloud(*(measured(name, load(name), *on[name]) for name in on))
    before, result = {name: load(name) for name in on}, plan_on(cloud)
    for move in result.moves:
        (guest,) = (each for each in on[move.source] if each[0]["uuid"] == move.instance)
        on[move.source].remove(guest)
        on[move.target].append(guest)
        requests = [entry["request"] for entry, _ in on[move.target]]
        groups = [each["group"]["id"] for each in requests if "group" in each]
        assert before[move.source] > 80 and load(move.target) <= 76
        assert len(groups) == len(set(groups)) and sum(x["memory_mb"] for x in requests) <= 256 * GB
    assert {each.host for each in result.stuck} == {name for name in on if load(name) > 80}
    cloud.report(*(measured(name, 0, *on[name], load=None) for name in on))
    assert plan_on(cloud).moves == []


# The other goals


def test_a_drain_keeps_hosts_cool_though_the_weighers_prefer_the_hot_one(plan):
    source = measured("a", 40, busy("x", 20), busy("y", 20))
    fuller = [measured(name, cpu, busy(name, 1, 200)) for name, cpu in (("c", 50), ("d", 55))]
    status, made, _ = plan([source, measured("b", 70), *fuller], "a", goal="drain")
    assert (status, sorted(made.values())) == (0, ["c", "d"])


def test_a_drain_prefers_a_cool_host_to_an_unknown_one_and_that_to_a_hot_one(plan):
    source, unknown = measured("a", 20, busy("x", 20)), measured("b", 0, load=None)
    for cpu, target in (50, "c"), (70, "b"):
        assert plan([source, unknown, measured("c", cpu)], "a", goal="drain")[1] == {"x": target}


def test_a_drain_does_not_pile_onto_a_host_of_unknown_load(plan):
    source = measured("a", 96, *(busy(name, 24) for name in "wxyz"))
    _, made, _ = plan([source, measured("b", 62), measured("d", 0, load=None)], "a", goal="drain")
    assert sorted(made.values()) == ["b", "d", "d", "d"]


def test_a_drain_that_must_make_a_host_hot_does_so_and_says_so(tmp_path):
    hosts = [measured("a", 20, busy("x", 20)), measured("b", 75), measured("c", 70)]
    status, _, err = manage_fleet(tmp_path, hosts, "plan", "drain", "a")
    assert status == 0 and "These moves leave c hot, at up to 90% CPU." in err


def test_a_roll_would_rather_move_an_instance_twice_than_make_a_host_hot(tmp_path):
    loads = {"a": 45, "b": 45, "c": 5, "d": 5}
    hosts = [measured(name, cpu, busy(f"on-{name}", cpu)) for name, cpu in loads.items()]
    status, result = run_on_fleet(tmp_path, hosts, "plan", "roll")
    cpus = {f"on-{name}": cpu for name, cpu in loads.items()}
    for move in (move for each in result["rounds"] for move in each["moves"]):
        loads[move["from"]] -= cpus[move["instance"]]
        loads[move["to"]] += cpus[move["instance"]]
        assert loads[move["to"]] <= 80
    assert (status, len(result["rounds"])) == (0, 4)


@pytest.mark.parametrize("goal", ["balance", "consolidate"])
def test_levelling_makes_no_host_hot(plan, goal):
    source = measured("a", 40, busy("x", 20, 60), busy("y", 20, 60))
    assert plan([source, measured("b", 35, busy("z", 35))], goal=goal)[1]
    assert plan([source, measured("b", 65, busy("z", 65))], goal=goal) == (0, {}, "")
