"""`--apply`, which plans again after each wave, with a real scheduler and a stand-in for Nova."""

import io
import json

import pytest

from scheduler_worker.model.maintenance import TURN_SECONDS

APART = {"id": "db", "policy": "anti-affinity"}


def drain(cloud, *flags):
    return cloud.manage("plan", "drain", "a", "--apply", "--yes", *flags)


def evacuate(cloud, *flags):
    return cloud.manage("plan", "evacuate", "a", "--apply", "--yes", *flags)


def once(cloud, change):
    def at_pause():
        cloud.at_pause = lambda: None
        change()

    cloud.at_pause = at_pause


def test_it_shows_the_first_plan_and_does_nothing_without_a_yes(live_cloud, monkeypatch):
    cloud = live_cloud("ab", x="a")
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    status, out, _ = cloud.manage("plan", "drain", "a", "--apply")
    assert (status, cloud.disabled, cloud.migrations) == (1, set(), [])
    assert "1 x 2 GiB a b vm-x shop empties a" in " ".join(out.split())


def test_progress_gives_the_memory_left_and_an_estimate(live_cloud):
    cloud = live_cloud("ab", x="a", y="a", z="a")
    status, out, err = drain(cloud)
    assert (status, err, cloud.disabled, cloud.on("a")) == (0, "", {"a"}, [])
    assert "[0/3] vm-x (x) a -> b: moving [6 GiB left to copy in all]" in out
    # Each move takes ten seconds here.
    assert "[1/3] vm-x (x) a -> b: done [4 GiB left to copy in all, about 20 s to go]" in out
    assert out.endswith("Made 3 moves.\nNova lists no server on a.\n")


@pytest.mark.parametrize(("limit", "sizes"), [(1, [1, 1, 1]), (2, [2, 1]), (0, [3])])
def test_a_host_sends_as_many_at_once_as_nova_allows(live_cloud, limit, sizes):
    cloud = live_cloud("abcd", x="a", y="a", z="a")
    cloud.config["DEFAULT"]["max_concurrent_live_migrations"] = limit
    assert (drain(cloud).status, list(map(len, cloud.batches))) == (0, sizes)


def test_boots_and_deletions_on_the_way_are_ordinary(live_cloud):
    cloud = live_cloud("ab", x="a", y="a")
    once(cloud, lambda: (cloud.add("late", "a"), cloud.servers.pop("y")))
    assert (drain(cloud).status, cloud.on("b")) == (0, ["x", "late"])


@pytest.mark.parametrize("newcomers", ["", "vw"])
def test_it_says_once_if_its_moves_differ_from_the_plan_that_it_showed(live_cloud, newcomers):
    cloud = live_cloud("ab", x="a", y="a")
    once(cloud, lambda: [cloud.add(each, "a") for each in newcomers])
    status, out, _ = drain(cloud)
    assert (status, out.count("will differ from the plan above")) == (0, bool(newcomers))


def test_a_server_that_is_deleted_as_it_moves_does_not_stop_the_others(live_cloud):
    def delete():
        cloud.migrations[0]["status"] = "error"
        cloud.add("x", "a", "ERROR", "deleting")
        once(cloud, lambda: cloud.servers.pop("x"))

    cloud = live_cloud("ab", x="a", y="a")
    once(cloud, delete)
    assert (drain(cloud).status, cloud.on("b")) == (0, ["y"])


def test_a_server_that_shows_its_host_only_at_the_last_check_is_moved_too(live_cloud):
    cloud = live_cloud("ab")
    cloud.add("new", None, "BUILD", "scheduling")
    once(cloud, lambda: cloud.add("new", "a"))
    assert (drain(cloud).status, cloud.on("b")) == (0, ["new"])


@pytest.mark.parametrize("busy", [("BUILD", "spawning"), ("ACTIVE", "image_uploading")])
def test_a_busy_server_is_waited_for_but_not_for_ever(live_cloud, busy):
    cloud = live_cloud("ab")
    cloud.add("x", "a", *busy)
    status, out, _ = drain(cloud)
    assert (status, out.count("Waiting for vm-x")) == (1, 1) and 600 <= cloud.monotonic() < 900

    once(cloud, lambda: cloud.add("x", "a"))
    assert (drain(cloud).status, cloud.on("b")) == (0, ["x"])


def test_after_a_failed_move_another_target_is_tried(live_cloud):
    cloud = live_cloud("abc", x="a", other="c")
    cloud.outcomes["x", "b"] = "error"
    status, out, _ = drain(cloud)
    assert (status, cloud.host_of("x"), len(cloud.migrations)) == (0, "c", 2)
    assert "FAILED" in out and "Plan again" not in out


def test_the_only_target_is_tried_again(live_cloud):
    cloud = live_cloud("ab", x="a")
    cloud.outcomes["x"] = "error"
    cloud.at_pause = lambda: len(cloud.migrations) == 2 and cloud.outcomes.clear()
    assert (drain(cloud).status, cloud.host_of("x")) == (0, "b")


def test_a_server_is_given_up_after_three_tries_and_holds_up_no_other(live_cloud):
    cloud = live_cloud("abc", x="a", y="a")
    cloud.outcomes["x"] = "error"
    status, out, _ = drain(cloud)
    assert (status, cloud.on("a"), len(cloud.migrations)) == (1, ["x"], 4)
    assert "NOT DRAINED: a\n  vm-x (x) is on a: it is stuck: its last move failed" in out


def test_a_move_that_ruins_its_server_stops_it(live_cloud):
    cloud = live_cloud("ab", x="a", y="a")
    cloud.outcomes["x"] = "ruin"
    status, out, _ = drain(cloud)
    assert (status, cloud.batches) == (1, [["x"]]) and "no more were started" in out
    assert "it is ERROR on a (Disk full)" in out and "service set --enable" in out


def test_a_balance_is_not_reached_by_giving_up_its_servers(live_cloud):
    cloud = live_cloud("ab", x="a", y="a")
    cloud.outcomes |= dict.fromkeys("xy", "error")
    status, out, _ = cloud.manage("plan", "balance", "--apply", "--yes")
    assert status == 1 and "NOT reached" in out and "is on a: its last move failed" in out

    cloud.outcomes.clear()
    status, out, _ = cloud.manage("plan", "balance", "--apply", "--yes")
    assert (status, len(cloud.on("b")), cloud.disabled) == (0, 1, set())
    assert out.endswith("Made 1 move.\nThe goal is reached.\n")


def test_room_is_made_for_a_request_on_standard_input(live_cloud, monkeypatch):
    cloud, request = live_cloud("ab", x="a", y="b"), b'{"vcpus": 1, "memory_mb": 16384}'
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(request)))
    status, out, err = cloud.manage("plan", "room", "--request", "-", "--apply", "--yes")
    assert (status, cloud.host_of("x")) == (0, cloud.host_of("y")), out + err


def test_a_saved_roll_is_not_taken_for_a_plan(live_cloud):
    cloud = live_cloud("ab", x="a")
    (plan := cloud.folder / "plan").write_text(cloud.manage("plan", "roll", "-f", "json").out)
    status, _, err = cloud.manage("plan", "apply", plan, "--yes")
    assert (status, cloud.migrations) == (1, []) and "`maintenance run`" in err


def test_max_moves_counts_the_moves_of_every_wave(live_cloud):
    cloud = live_cloud("ab", x="a", y="a", z="a")
    status, out, _ = drain(cloud, "--max-moves", 2)
    assert (status, len(cloud.migrations)) == (1, 2) and "--max-moves would help" in out


def test_with_json_the_moves_that_were_made_are_all_that_is_on_stdout(live_cloud):
    status, out, err = drain(live_cloud("ab", x="a"), "-f", "json")
    assert (status, [each["to"] for each in json.loads(out)["moves"]]) == (0, ["b"])
    assert "Disabled a." in err


@pytest.mark.parametrize("flags", [("--fleet", "file"), ("--ratio", "VCPU=8")])
def test_a_made_up_fleet_is_not_applied(live_cloud, flags):
    cloud = live_cloud("ab", x="a")
    status, _, err = drain(cloud, *flags)
    assert (status, cloud.disabled) == (1, set()) and "goes by the real cloud" in err


# The turn


def test_a_cold_migration_that_an_earlier_command_left_is_confirmed_and_a_strangers_is_not(
    live_cloud,
):
    def interrupt():
        raise KeyboardInterrupt

    cloud = live_cloud("abc")
    cloud.add("ours", "a", "SHUTOFF")
    cloud.add("theirs", "b", "SHUTOFF")
    once(cloud, interrupt)
    assert drain(cloud).status == 130
    cloud.begin_migration("theirs", "c", "migration")

    assert drain(cloud).status == 0
    statuses = [cloud.servers[each]["status"] for each in ("ours", "theirs")]
    assert statuses == ["SHUTOFF", "VERIFY_RESIZE"]


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("is_alive", [False, True])
def test_a_command_gets_the_turn_only_if_its_holder_has_died(live_cloud, is_alive, is_saved):
    cloud = live_cloud("ab", x="a")
    (plan := cloud.folder / "plan").write_text(cloud.manage("plan", "drain", "a", "-f", "json").out)
    cloud.workers.take_turn("other", "`plan balance` (process 7 of ops on jump-1)", None)
    calls = []

    def let_time_pass(method):
        calls.append(method)
        if method == "take_turn" and calls.count(method) == 2:
            cloud.scheduler.clock.now += TURN_SECONDS
            if is_alive:
                cloud.workers.renew_turn("other")

    cloud.before_call = let_time_pass
    status, out, err = cloud.manage("plan", "apply", plan, "--yes") if is_saved else drain(cloud)
    assert (status, cloud.host_of("x")) == ((1, "a") if is_alive else (0, "b"))
    assert "taken by `plan balance` (process 7 of ops on jump-1)" in out
    assert ("Wait for `plan balance`" in err) == is_alive == (not cloud.disabled)


def test_a_command_that_has_lost_its_turn_starts_no_more_moves(live_cloud):
    def take_over():
        cloud.scheduler.clock.now += TURN_SECONDS
        cloud.workers.take_turn("other", "`plan balance`", None)

    cloud = live_cloud("ab", x="a", y="a")
    once(cloud, take_over)
    status, _, err = drain(cloud)
    assert (status, len(cloud.migrations)) == (1, 1) and "has lost its turn" in err


# Evacuation


@pytest.fixture
def dead(live_cloud):
    cloud = live_cloud("abc", x="a")
    cloud.services["a"]["state"] = "down"
    return cloud


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("state", "is_forced", "flags", "said"),
    [
        ("down", True, [], None),
        ("down", False, ["--fenced"], None),
        ("down", False, [], "may still be running its servers"),
        ("up", False, ["--fenced"], "is up|is not down"),
    ],
)
def test_an_evacuation_starts_only_on_a_host_that_is_off(
    dead, state, is_forced, flags, said, is_saved
):
    (plan := dead.folder / "plan").write_text(
        dead.manage("plan", "evacuate", "a", "-f", "json").out
    )
    dead.services["a"] |= {"state": state, "forced_down": is_forced}
    words = ["plan", "apply", plan] if is_saved else ["plan", "evacuate", "a", "--apply"]
    status, out, err = dead.manage(*words, "--yes", *flags)
    if said:
        assert (status, dead.migrations) == (1, [])
        assert any(each in out + err for each in said.split("|"))
    else:
        assert (status, dead.on("a"), dead.servers["x"]["status"]) == (0, [], "ACTIVE")
    assert dead.disabled == set()


def test_no_more_evacuations_start_once_the_host_is_heard_again(dead):
    dead.add("y", "a")
    once(dead, lambda: dead.services["a"].update(state="up"))
    status, out, _ = evacuate(dead, "--fenced", "--parallel", 1)
    assert (status, dead.on("a")) == (1, ["y"]) and "Nova says that a is up" in out


def test_a_dead_hosts_servers_leave_together_and_one_that_fails_is_tried_elsewhere(dead):
    dead.add("y", "a", "SHUTOFF", power_state=4)
    dead.outcomes["y", "c"] = "ruin"
    status, out, _ = evacuate(dead, "--fenced")
    assert (status, dead.batches) == (0, [["x", "y"], ["y"]]), out
    assert [dead.servers[each]["status"] for each in "xy"] == ["ACTIVE", "SHUTOFF"]


def test_a_server_whose_task_keeps_nova_from_evacuating_it_comes_with_the_next_step(dead):
    dead.servers["x"]["task"] = "rebooting"
    dead.fault = lambda call: call.startswith("POST") and 409
    status, out, _ = evacuate(dead, "--fenced")
    assert status == 1 and "`openstack server set --state error x`" in out.splitlines()[-1]


def test_an_evacuation_that_ends_between_two_questions_has_not_failed(dead):
    def finish_before_the_record_is_read(call):
        if call.endswith("/os-migrations") and dead.migrations:
            dead.migrations[0]["status"] = "done"
            dead.servers["x"]["host"] = dead.migrations[0]["dest_compute"]

    def end_the_task_only():
        dead.migrations[0]["status"], dead.servers["x"]["task"] = "pre-migrating", None
        dead.fault = finish_before_the_record_is_read

    once(dead, end_the_task_only)
    status, out, _ = evacuate(dead, "--fenced")
    assert status == 0 and "FAILED" not in out and "Made 1 move." in out


def test_a_server_that_somebody_else_is_evacuating_is_left_to_them(dead):
    dead.begin_migration("x", "c", "evacuation")
    assert (evacuate(dead, "--fenced").status, len(dead.migrations)) == (0, 1)


def test_a_server_that_no_host_may_take_is_named_and_not_put_in_error(dead):
    for uuid, host in zip("xyz", "abc", strict=True):
        dead.add(uuid, host, group=APART)
    status, out, _ = evacuate(dead, "--fenced")
    assert (status, dead.migrations) == (1, []) and "NOT EVACUATED: a\n  vm-x (x) is on a" in out
