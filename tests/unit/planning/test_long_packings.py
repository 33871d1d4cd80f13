"""`plan consolidate` on fleets with so many guests that a packing is mended, and not made again."""

import collections
import random

import pytest

from scheduler_worker.planning.moves import repacking
from scheduler_worker.planning.moves.moving import Mover
from tests.support.builders import instance
from tests.support.plan_checker import HARD, SOFT, random_world
from tests.support.plans import host, run_on_fleet
from tests.unit.planning.test_plan_properties import Consolidate, seeds

GB = 1024


@pytest.fixture
def calls(monkeypatch):
    """Counts the moves that are made in the draft, and how often some are undone."""
    counts = collections.Counter()

    def count(name):
        method = getattr(Mover, name)

        def counted(*args, **kwargs):
            counts[name] += 1
            return method(*args, **kwargs)

        monkeypatch.setattr(Mover, name, counted)

    count("move")
    count("undo_from")
    return counts


def test_a_mended_packing_breaks_no_rule_and_leaves_no_host_to_empty(tmp_path, monkeypatch, calls):
    monkeypatch.setattr(repacking, "SHORT_PACKING", 4)
    monkeypatch.setattr(repacking, "_BATCH", 2)
    for seed in seeds(12):
        rng = random.Random(seed)
        world, groups = random_world(rng, 24, 60, 0.1, HARD * 2 + SOFT, 0.3)
        goal = Consolidate(rng, groups)

        _, _, after = goal.plan(tmp_path, world)

        assert set(after.breaches()) <= set(world.breaches()), seed
        assert goal.holds(after), seed
    assert calls["undo_from"]


def test_a_large_fleet_is_packed_in_about_one_pass_with_no_move_wasted(tmp_path, calls):
    """A host of 16 GiB holds five guests of 3 GiB, so more are needed than the totals suggest."""
    hosts = [
        host(f"h{number:03}", *(instance(f"vm{number}-{n}", 3 * GB) for n in range(2)))
        for number in range(500)
    ]

    status, plan = run_on_fleet(tmp_path, hosts, "plan", "consolidate")

    sources, targets = ({move[end] for move in plan["moves"]} for end in ("from", "to"))
    assert (status, len(sources), len(plan["moves"])) == (0, 300, 600)
    assert not sources & targets
    assert calls["move"] < 2 * 600
