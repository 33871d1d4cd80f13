"""`plan relieve --apply`, with a real scheduler and a stand-in for Nova."""

import pytest

from scheduler_worker.cmd.manage.turn import taking_turn

RELIEVE = "plan", "relieve", "--apply", "--yes"


@pytest.fixture
def cloud(live_cloud):
    """The host a is at 94%, and either of two servers would cool it."""
    cloud = live_cloud("abc", x="a", y="a")
    hot = {"cpu": 15, "instances": {"x": 4, "y": 3}}
    cloud.loads = {"a": hot, "b": {"cpu": 1}, "c": {"cpu": 2}}
    return cloud


def test_it_moves_one_though_the_average_still_has_it_and_then_nothing(cloud):
    status, out, _ = cloud.manage(*RELIEVE)
    assert (status, cloud.on("b"), len(cloud.migrations)) == (0, ["x"], 1), out

    cloud.before_call = lambda method: method == "take_turn" and pytest.fail("it took the turn")
    assert cloud.manage(*RELIEVE)[:2] == (0, "No moves.\nThe goal is reached.\n")


def test_after_a_failed_move_it_tries_another_target_and_then_another_server(cloud):
    cloud.outcomes["x"] = "error"
    status, out, _ = cloud.manage(*RELIEVE)
    assert cloud.on("a") == ["x"] and status == 0, out


def test_it_fails_if_the_host_stays_hot(cloud):
    cloud.outcomes = {"x": "error", "y": "error"}
    status, out, _ = cloud.manage(*RELIEVE)
    assert status == 1 and "vm-x is on a: its last move failed" in out


@pytest.mark.parametrize("flags", [("--gate", "false"), ("--where", "rack=c", "--exec", "false")])
def test_it_stands_aside_for_a_maintenance_run_that_has_not_finished(cloud, flags):
    assert cloud.run(*flags, "--yes").status == 1
    status, _, err = cloud.manage(*RELIEVE)
    assert (status, cloud.migrations) == (1, []) and "maintenance run 'patch' has not" in err
    assert cloud.manage(*RELIEVE, "--during-maintenance").status == 0


def test_it_gives_way_to_a_command_that_asks_for_the_turn(cloud):
    cloud.outcomes["x", "b"] = "error"
    cloud.at_pause = lambda: cloud.workers.take_turn("operator", "`plan drain`", None, False)
    status, out, _ = cloud.manage(*RELIEVE)
    assert (status, len(cloud.migrations)) == (1, 1) and "It has given way" in out


def test_another_command_waits_for_it_and_is_not_turned_away(cloud):
    workers, said, calls = cloud.workers, [], []
    workers.take_turn("timer", "`plan relieve`", None, True)

    def as_the_timer(method):
        if method == "take_turn":
            calls.append(method)
            cloud.scheduler.clock.now += 1
            (workers.renew_turn if len(calls) < 3 else workers.end_turn)("timer")

    cloud.before_call = as_the_timer
    with taking_turn(workers, "plan drain", said.append):
        assert len(calls) == 3 and said[-1].startswith("That command will give way")
