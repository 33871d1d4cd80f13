"""Plans on random fleets, against a checker and a brute force that share no code with them."""

import abc
import collections
import os
import random

import pytest

from tests.support.plan_checker import HARD, SOFT, random_request, random_world
from tests.support.plans import run_on_fleet

# Set $PLAN_ROUNDS for a longer run.
ROUNDS = int(os.environ.get("PLAN_ROUNDS", 1))


class Goal(abc.ABC):
    """A plan command, and what the checker takes its exit 0 to mean."""

    # The hosts that may be given nothing.
    closed = ()

    def __init__(self, rng, groups):
        self.arguments = []

    @abc.abstractmethod
    def holds(self, world):
        """Whether the goal is true of this world."""

    def distance(self, world):
        """A plan is as good as another if this is no higher."""
        return not self.holds(world)

    def rivals(self, world, moves):
        """The world after each plan that the planner is expected to have thought of."""
        return world.after_any(len(moves), self.closed) if len(moves) <= 3 else ()

    def hosts_that_matter(self, world):
        """Without news of these, it cannot be known whether the goal holds."""
        return world.hosts

    def is_known_to_hold(self, world):
        outages = (world.hosts[host].get("outage") for host in self.hosts_that_matter(world))
        return "stale" not in outages and self.holds(world)

    def plan(self, folder, world, *flags):
        """The exit status, the plan, and the world after it. Each move is checked on the way."""
        name = type(self).__name__.lower()
        flags += ("--cross-zones",) * world.may_cross_zones
        status, plan = run_on_fleet(folder, world.reports(), "plan", name, *self.arguments, *flags)
        world.may_go_home = name == "repair"
        after = world.copy()
        after.carry_out(plan, self.closed)
        assert status == bool(plan["stuck"])
        return status, plan, after


class Drain(Goal):
    def __init__(self, rng, groups):
        self.arguments = self.closed = ["h0", "h1"] if len(groups) > 2 else ["h0"]

    def holds(self, world):
        return not self.distance(world)

    def distance(self, world):
        return sum(len(world.on(host)) for host in self.closed)

    def hosts_that_matter(self, world):
        return self.closed


class Room(Goal):
    def __init__(self, rng, groups):
        self.request = random_request(rng, groups) | {"memory_mb": 1024 * rng.randint(5, 10)}
        request, group = self.request, self.request.get("group", {})
        flags = {
            "--vcpus": request["vcpus"],
            "--ram": request["memory_mb"],
            "--availability-zone": request.get("availability_zone"),
            "--property": request.get("extra_specs") and "trait:CUSTOM_SSD=required",
            "--group": group.get("id"),
            "--policy": group.get("policy"),
            "--scope": group.get("scope"),
            "--max-per-host": group.get("max_server_per_host"),
        }
        self.arguments = [word for pair in flags.items() if pair[1] for word in pair]

    def holds(self, world):
        return world.fits(self.request)

    def hosts_that_matter(self, world):
        return ()


class Repair(Goal):
    def holds(self, world):
        return not any(world.breaches())


class Consolidate(Goal):
    def holds(self, world):
        return not any(map(world.can_empty, world.in_use()))

    def distance(self, world):
        return len(world.in_use())

    def rivals(self, world, moves):
        """It moves nobody off a host that stays in use."""
        homes = dict(world.places)
        for other in super().rivals(world, moves):
            if not any(
                other.on(*home) for uuid, home in homes.items() if home != other.places[uuid]
            ):
                yield other


class Balance(Goal):
    def holds(self, world):
        return not any(world.can_relieve(host) for host in world.hosts if world.is_up(host))

    def distance(self, world):
        return sorted(map(world.load, filter(world.is_up, world.hosts)), reverse=True)

    def rivals(self, world, moves):
        """It looks only one move ahead, so these are the plans that differ in one move."""
        return world.after_one_change([(move["instance"], move["to"]) for move in moves])


GOALS = [Drain, Room, Repair, Consolidate, Balance]


def seeds(count):
    return range(count * ROUNDS)


@pytest.mark.parametrize("kind", GOALS)
def test_a_plan_ends_breaks_no_rule_and_exits_0_only_if_its_goal_holds(kind, tmp_path):
    seen = collections.Counter()
    for seed in seeds(25 if kind is Room else 15):
        rng = random.Random(seed)
        hosts = rng.randint(3, 5) if kind is Room else rng.randint(4, 10)
        crowding = rng.randint(3, 5) if kind is Room else rng.randint(2, 4)
        world, groups = random_world(rng, hosts, hosts * crowding, 0.5, HARD * 2 + SOFT, 0.4)
        goal = kind(rng, groups)

        status, plan, after = goal.plan(tmp_path, world)
        assert set(after.breaches()) <= set(world.breaches()), seed
        assert (status == 0) == goal.is_known_to_hold(after), seed
        # A plan has moves only if they help, and leaves none that would.
        if plan["moves"] and kind is not Repair:
            assert goal.distance(after) < goal.distance(world), seed
        assert goal.plan(tmp_path, after)[1]["moves"] == [], seed
        seen["moves"] += bool(plan["moves"])

        if plan["moves"]:
            most = rng.randrange(len(plan["moves"]))
            status, short, after = goal.plan(tmp_path, world, "--max-moves", most)
            assert len(short["moves"]) <= most, seed
            assert status == 1 or goal.is_known_to_hold(after), seed
            seen["cut short"] += status
    assert seen["moves"] >= 3 and seen["cut short"] >= 3  # or these fleets test nothing


@pytest.mark.parametrize("kind", GOALS)
def test_a_plan_breaks_a_soft_rule_only_if_every_equal_plan_does(kind, tmp_path):
    members_moved = 0
    for seed in seeds(40):
        rng = random.Random(seed)
        tries = rng.randint(10, 16) if kind is Room else rng.randint(5, 10)
        world, groups = random_world(rng, rng.randint(3, 5), tries, 0.5, SOFT, grouped=0.6)
        if kind is Repair:  # a soft rule needs no repair, so give it instances in the wrong zone
            for uuid in list(world.entries)[:2]:
                world.request(uuid)["availability_zone"] = rng.choice(["east", "west"])
        goal = kind(rng, groups)
        _, plan, after = goal.plan(tmp_path, world)
        members_moved += any("group" in world.request(move["instance"]) for move in plan["moves"])

        for other in goal.rivals(world, plan["moves"]) if after.strain() > world.strain() else ():
            is_as_good = goal.distance(other) <= goal.distance(after)
            assert not (is_as_good and other.strain() < after.strain() and goal.holds(other)), seed
    assert members_moved >= 3


@pytest.mark.parametrize("kind", [Drain, Room, Repair])
def test_a_reason_names_the_flag_for_zones_just_where_that_helps(kind, tmp_path):
    helped = 0
    for seed in seeds(25):
        rng = random.Random(seed)
        world, groups = random_world(rng, rng.randint(3, 5), rng.randint(10, 18), 0.4)
        goal, world.may_cross_zones = kind(rng, groups), False
        status, plan, _ = goal.plan(tmp_path, world)
        if status:
            world.may_cross_zones = True
            is_named = any("--cross-zones" in each["reason"] for each in plan["stuck"])
            stuck_even_so = goal.plan(tmp_path, world)[1]["stuck"]
            assert is_named or stuck_even_so, seed
            assert not is_named or len(stuck_even_so) < len(plan["stuck"]), seed
            helped += is_named
    assert helped


@pytest.mark.long
def test_a_drain_is_as_calm_as_brute_force_finds(tmp_path):
    with_bystanders = 0
    for seed in seeds(200):
        rng = random.Random(seed)
        world, groups = random_world(rng, rng.randint(3, 5), rng.randint(8, 18))
        best = world.cheapest(lambda w=world: not w.on("h0"), closed=["h0"])
        with_bystanders += bool(best and best[0] > len(world.on("h0")))

        _, found, after = Drain(rng, groups).plan(tmp_path, world)

        named = [each["instance"] for each in found["stuck"] if each["instance"]]
        assert sorted(named) == sorted(after.on("h0")), seed
        assert not best or (world.cost(found), named) == (best, []), seed
    assert with_bystanders >= 5


@pytest.mark.long
def test_room_is_made_as_calmly_as_brute_force_finds(tmp_path):
    lengths = set()
    for seed in seeds(150):
        rng = random.Random(seed)
        world, groups = random_world(rng, rng.randint(3, 4), rng.randint(10, 16))
        goal = Room(rng, groups)
        best = world.cheapest(lambda w=world, goal=goal: goal.holds(w))
        lengths.add(best and best[0])

        status, found, after = goal.plan(tmp_path, world)

        assert goal.holds(after) == (status == 0), seed
        assert not (status and found["moves"]), seed
        assert not best or (world.cost(found), status) == (best, 0), seed
    assert lengths == {None, 0, 1, 2, 3}
