"""Plans on random fleets, against a checker and a brute force that share no code with them."""

import functools
import os
import random

import pytest

from scheduler_worker.client import Group
from scheduler_worker.client.request import to_arguments
from scheduler_worker.cmd.manage.inputs.fleets import read_export
from scheduler_worker.cmd.manage.plans import mover_for
from scheduler_worker.filters.server_groups import by_aggregate
from scheduler_worker.planning import goals, levelling, repairing
from scheduler_worker.planning.groups import Groups
from scheduler_worker.wire.listing import plain
from scheduler_worker.wire.request import RequestReader
from tests.support.builders import load_conf
from tests.support.plan_checker import random_request, random_world

# Set $PLAN_ROUNDS for a longer run.
ROUNDS = int(os.environ.get("PLAN_ROUNDS", 1))

conf = functools.cache(load_conf)


def plan(world, goal, *arguments, max_moves=None):
    mover = mover_for(conf(), read_export({"hosts": world.reports()}))
    mover.max_moves = max_moves or mover.max_moves
    return plain(goal(mover, *arguments))


def drain(mover, hosts):
    return goals.drain(mover, [node for host in hosts for node in mover.fleet.named(host)])


def room(mover, request):
    group = request.get("group") and Group(**request["group"])
    return goals.room(mover, RequestReader().read(**to_arguments(request | {"group": group})))


def repair(mover):
    return repairing.repair(mover, Groups(mover, by_aggregate(conf())))


def test_a_drain_is_as_calm_as_brute_force_finds():
    with_bystanders = 0
    for seed in range(200 * ROUNDS):
        rng = random.Random(seed)
        world, _ = random_world(rng, rng.randint(3, 5), rng.randint(8, 18))
        best = world.cheapest(lambda w=world: not w.on("h0"), closed=["h0"])
        with_bystanders += bool(best and best[0] > len(world.on("h0")))

        found = plan(world, drain, ["h0"])
        world.carry_out(found, closed=["h0"])

        assert sorted(each["instance"] for each in found["stuck"]) == sorted(world.on("h0")), seed
        assert not best or (world.cost(found), found["stuck"]) == (best, []), seed
    assert with_bystanders >= 10


def test_room_is_made_as_calmly_as_brute_force_finds():
    lengths = set()
    for seed in range(150 * ROUNDS):
        rng = random.Random(seed)
        world, groups = random_world(rng, rng.randint(3, 4), rng.randint(10, 16))
        request = random_request(rng, groups) | {"memory_mb": 1024 * rng.randint(5, 10)}

        def fits(world=world, request=request):
            return not all(world.objection("new", request, host) for host in world.hosts)

        best, found = world.cheapest(fits), plan(world, room, request)
        world.carry_out(found)
        lengths.add(best and best[0])

        assert fits() == (not found["stuck"]), seed
        assert not (found["stuck"] and found["moves"]), seed
        assert not best or (world.cost(found), found["stuck"]) == (best, []), seed
    assert lengths == {None, 0, 1, 2, 3}


@pytest.mark.parametrize("goal", [drain, repair, levelling.consolidate, levelling.balance])
def test_a_plan_breaks_no_rule_and_leaves_nothing_to_plan(goal):
    moves = 0
    for seed in range(10 * ROUNDS):
        rng = random.Random(seed)
        world, _ = random_world(rng, rng.randint(6, 16), rng.randint(15, 50), careless=0.4)
        closed = ["h0", "h1"] if goal is drain else []
        arguments = [closed] if closed else []
        breaches, in_use = set(world.breaches()), sum(map(bool, map(world.on, world.hosts)))
        short = plan(world, goal, *arguments, max_moves=2)
        type(world)(world.reports()).carry_out(short, closed)
        assert len(short["moves"]) <= 2, seed

        found = plan(world, goal, *arguments)
        world.carry_out(found, closed)
        moves += len(found["moves"])

        assert set(world.breaches()) <= breaches, seed
        if goal is repair:
            assert bool(found["stuck"]) == any(world.breaches()), seed
        if goal is levelling.consolidate and found["moves"]:
            assert sum(map(bool, map(world.on, world.hosts))) < in_use, seed
        assert plan(world, goal, *arguments)["moves"] == [], seed
    assert moves > 10  # or these fleets test nothing
