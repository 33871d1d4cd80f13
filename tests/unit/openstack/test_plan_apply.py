"""`plan apply` against a stand-in for Nova's API, for what a real cloud does not do on demand."""

import io
import json

import pytest
import yaml

from tests.nova.cloud.web import WebServer
from tests.support.fake_nova import FakeNova
from tests.support.manage import manage

MOVES = [("x", "a", "c", 1), ("y", "a", "d", 1), ("z", "b", "e", 1), ("last", "b", "c", 2)]


@pytest.fixture
def nova(tmp_path, monkeypatch):
    nova = FakeNova("abcde", {uuid: source for uuid, source, *_ in MOVES})
    moves = [dict(zip(("instance", "from", "to", "wave"), each, strict=True)) for each in MOVES]
    nova.plan, nova.file = {"moves": moves, "drain": ["a"]}, tmp_path / "plan"

    def apply(*flags):
        text = nova.plan if isinstance(nova.plan, str) else json.dumps(nova.plan)
        nova.file.write_text(text)
        return manage("plan", "apply", nova.file, "--os-token", "t", *flags)

    nova.apply = apply
    monkeypatch.setattr("scheduler_worker.openstack.compute.retry.time", nova)
    with WebServer(nova) as server:
        monkeypatch.setenv("OS_AUTH_TYPE", "admin_token")
        monkeypatch.setenv("OS_ENDPOINT", f"{server.url}/v2.1")
        yield nova


def stop(nova, kind):
    nova.servers["x"]["status"], nova.plan["moves"][0]["kind"] = "SHUTOFF", kind


@pytest.mark.parametrize("answer", ["", "n\n"])
def test_it_shows_the_plan_and_does_nothing_without_a_yes(nova, monkeypatch, answer):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    status, out, _ = nova.apply()
    assert (status, nova.disabled, nova.batches) == (1, set(), [])
    assert "4 moves in 2 waves" in out


def test_a_host_sends_one_at_a_time_and_waves_run_in_order(nova, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    status, out, err = nova.apply()
    assert (status, nova.disabled) == (0, {"a"}) and err.startswith("Go ahead? [y/N] ")
    assert "cannot tell whether another command is moving servers" in err
    assert nova.batches == [["x", "z"], ["y"], ["last"]]
    assert out.endswith("4 of 4 moves are done.\nNova lists no server on a.\n")


def test_ctrl_c_says_what_is_under_way_and_the_next_run_waits_for_it(nova):
    def interrupt():
        nova.at_pause = lambda: None
        raise KeyboardInterrupt

    nova.at_pause = interrupt
    status, out, _ = nova.apply("--yes")
    assert status == 130 and "0 of 4 moves are done, 0 failed and 2 under way" in out
    assert nova.apply("--yes").status == 0
    assert nova.batches == [["x", "z"], ["y"], ["last"]]


@pytest.mark.parametrize("text", ["", "{}", '{"moves": [{"instance": "x"}]}', "No moves."])
def test_a_file_that_is_no_plan_is_refused(nova, text):
    nova.plan = text
    status, _, err = nova.apply("--yes")
    assert (status, nova.disabled) == (1, set()) and str(nova.file) in err


# Exit 0 means that the goal is true


def test_a_server_that_arrived_after_the_plan_is_named(nova):
    nova.add("late", "a")
    status, out, _ = nova.apply("--yes")
    assert status == 1 and "4 of 4 moves are done.\nNOT DRAINED: a" in out
    assert "vm-late (late) is on a: it arrived after the plan was made" in out


def test_a_stuck_server_fails_a_drain_for_as_long_as_it_is_there(nova):
    nova.add("gpu", "a")
    nova.plan["stuck"] = [{"instance": "gpu", "reason": "no other host has one"}]
    status, out, _ = nova.apply("--yes")
    assert status == 1 and "vm-gpu (gpu) is on a: it is stuck: no other host has one" in out
    del nova.servers["gpu"]
    assert nova.apply("--yes").status == 0


def test_a_stuck_server_fails_any_other_goal(nova):
    nova.plan |= {"drain": [], "stuck": [{"instance": "db", "reason": "no room"}]}
    status, out, _ = nova.apply("--yes")
    assert status == 1 and "NOT reached.\n  db is stuck: no room" in out


def test_a_server_that_went_back_meanwhile_fails_any_other_goal(nova):
    nova.plan["drain"] = []
    nova.at_pause = lambda: nova.servers["last"]["task"] and nova.add("x", "a")
    status, out, _ = nova.apply("--yes")
    assert status == 1 and "vm-x (x) is on a, not on c." in out


def test_a_server_on_its_way_to_a_drained_host_is_named(nova):
    nova.add("incoming", "e")
    nova.outcomes["incoming"] = "endless"
    nova.begin_migration("incoming", "a")
    status, out, _ = nova.apply("--yes")
    assert status == 1 and "The move of vm-incoming (incoming) from e to a has not ended." in out


def test_a_record_that_was_never_closed_does_not_fail_a_drain(nova):
    nova.begin_migration("last", "a")["status"] = "queued"
    nova.servers["last"]["task"] = None
    assert nova.apply("--yes").status == 0


@pytest.mark.parametrize(
    ("lands_on", "status", "said"),
    [("a", 1, "vm-new (new) is on a"), ("e", 0, "no server on a"), (None, 1, "has no host yet")],
)
def test_a_server_that_was_scheduled_before_the_drain_is_waited_for(nova, lands_on, status, said):
    nova.add("new", None, "BUILD", "scheduling")
    nova.at_pause = lambda: nova.monotonic() > 60 and nova.servers["new"].update(host=lands_on)
    result = nova.apply("--yes")
    assert result.status == status and said in result.out


def test_a_host_that_was_enabled_meanwhile_is_not_drained(nova):
    nova.at_pause = lambda: nova.services["a"].update(status="enabled")
    status, out, _ = nova.apply("--yes")
    assert status == 1 and "a has been enabled again" in out


def test_a_cell_that_goes_down_does_not_make_its_host_look_empty(nova):
    nova.at_pause = lambda: nova.servers["last"]["task"] and nova.services.pop("a")
    status, out, err = nova.apply("--yes")
    assert status == 1 and "cannot say what runs there" in err and "no server" not in out


def test_a_cloud_that_knows_none_of_the_servers_is_left_alone(nova):
    nova.servers.clear()
    status, out, err = nova.apply("--yes")
    assert (status, out, nova.disabled) == (1, "", set())
    assert "none of the plan's servers" in err and "region" in err


def test_a_cloud_whose_hosts_only_have_the_same_names_is_left_alone(nova):
    nova.plan = {"moves": [], "drain": ["e"], "node_uuids": ["of-another-region"]}
    status, _, err = nova.apply("--yes")
    assert (status, nova.disabled) == (1, set()) and "but are different hosts" in err
    nova.plan["node_uuids"] = ["node-e"]
    assert nova.apply("--yes").status == 0


def test_a_node_that_cannot_be_disabled_is_not_called_drained(nova):
    nova.plan |= {"drain": [], "drain_nodes": ["a-1"]}
    status, out, _ = nova.apply("--yes")
    assert status == 1 and "the node a-1 may be given new servers" in out


def test_a_cloud_that_lacks_a_host_is_left_alone(nova):
    del nova.services["e"]
    status, _, err = nova.apply("--yes")
    assert (status, nova.disabled) == (1, set()) and "no host named e" in err


# One move's trouble is its own


def test_the_others_go_on_after_a_failure_and_a_second_run_tries_it_again(nova):
    nova.outcomes["x"] = "error"
    status, out, _ = nova.apply("--yes")
    assert (status, nova.batches) == (1, [["x", "z"], ["y"], ["last"]])
    assert "its migration is error" in out and "3 of 4 moves are done, 1 failed" in out
    assert "vm-x (x) is on a: its move is not done" in out

    del nova.outcomes["x"], nova.servers["y"]
    status, out, _ = nova.apply("--yes")
    assert (status, nova.batches[3:]) == (0, [["x"]])
    assert "y a -> d: done: the server has been deleted" in out


def test_a_move_that_ruins_its_server_stops_the_run_but_not_the_next(nova):
    nova.outcomes["x"] = "ruin"
    status, out, _ = nova.apply("--yes")
    assert (status, nova.batches) == (1, [["x", "z"]]) and "no more were started" in out
    assert (nova.apply("--yes").status, nova.batches[1:]) == (1, [["y"], ["last"]])


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ({"status": "SUSPENDED"}, "`openstack server resume x`"),
        ({"status": "VERIFY_RESIZE"}, "`openstack server resize confirm x`"),
        ({"host": None}, "Nova does not show its host"),
        ({"status": "SHUTOFF"}, "it is SHUTOFF now, and a live move was planned"),
        ({"task": "image_uploading"}, "after 2 min, Nova is busy with it (image_uploading)"),
    ],
)
def test_a_server_that_has_changed_since_the_plan_holds_up_no_other(nova, state, advice):
    nova.plan["moves"][0]["kind"] = "live"
    nova.servers["x"] |= state
    status, out, _ = nova.apply("--yes", "--move-timeout", 100)
    assert (status, nova.batches) == (1, [["y", "z"], ["last"]]) and advice in out


def test_a_busy_server_moves_once_it_is_free(nova):
    nova.servers["x"]["task"] = "image_uploading"
    nova.at_pause = lambda: nova.monotonic() == 50 and nova.add("x", "a")
    assert (nova.apply("--yes").status, nova.batches) == (0, [["y", "z"], ["x"], ["last"]])


@pytest.mark.parametrize(
    ("host", "change", "advice"),
    [
        ("c", {"status": "disabled"}, "its target c is disabled now"),
        ("a", {"state": "down"}, "`scheduler-manage plan evacuate a`"),
    ],
)
def test_a_move_is_checked_against_its_hosts_as_they_are(nova, host, change, advice):
    nova.services[host] |= change
    status, out, _ = nova.apply("--yes")
    assert (status, nova.host_of("x"), nova.host_of("z")) == (1, "a", "e") and advice in out


def test_a_server_that_somebody_else_moved_matters_only_if_the_goal_says_where(nova):
    nova.add("y", "e")
    assert nova.apply("--yes").status == 0
    nova.plan["drain"] = []
    status, out, _ = nova.apply("--yes")
    assert status == 1 and "it is on e now" in out


def test_a_migration_that_does_not_end_shows_progress_and_is_given_up(nova):
    nova.outcomes["x"] = "endless"
    status, out, _ = nova.apply("--yes", "--move-timeout", 100)
    assert (status, nova.host_of("y"), nova.host_of("last")) == (1, "d", "c")
    assert "after 30 s, its migration is running, with 512 MiB of memory left" in out
    assert "FAILED: after 2 min" in out and "It may yet end" in out


def test_a_server_that_stays_migrating_after_its_record_has_ended_is_given_up(nova):
    nova.outcomes["x"] = "abandoned"
    status, out, _ = nova.apply("--yes")
    assert (status, nova.host_of("y")) == (1, "d") and nova.monotonic() < 200
    assert "its migration is error, but its task is still migrating" in out


@pytest.mark.parametrize("spoiled", range(0, 40, 3))
def test_one_503_at_any_point_changes_nothing(nova, spoiled):
    stop(nova, "cold")
    answers = iter([None] * spoiled + [503])
    nova.fault = lambda call: next(answers, None)
    status, out, err = nova.apply("--yes")
    assert (status, list(answers)) == (0, []) and "FAILED" not in out, out + err
    assert sorted(each["status"] for each in nova.migrations) == ["completed"] * 3 + ["confirmed"]


def test_a_target_that_the_scheduler_now_refuses_calls_for_a_new_plan(nova):
    nova.fault = lambda call: call == "POST /v2.1/servers/x/action" and 400
    status, out, _ = nova.apply("--yes")
    assert status == 1 and "400: on demand. Plan again" in out and "Run this again" not in out


def test_a_plan_may_be_saved_as_yaml(nova):
    nova.plan = yaml.safe_dump(nova.plan)
    assert (nova.apply("--yes").status, nova.host_of("last")) == (0, "c")


def test_a_start_whose_answer_was_lost_is_not_repeated(nova):
    def lose_the_answer(call):
        if call == "POST /v2.1/servers/x/action":
            nova.begin_migration("x", "c")
            return 504

    nova.fault = lose_the_answer
    assert (nova.apply("--yes").status, len(nova.migrations)) == (0, 4)


@pytest.mark.parametrize("call", ["POST /v2.1/servers/y/action", "GET /v2.1/servers/y"])
def test_a_server_that_nova_always_fails_on_holds_up_no_other(nova, call):
    nova.fault = lambda each: each == call and 500
    status, out, _ = nova.apply("--yes")
    assert status == 1 and "3 of 4 moves are done, 1 failed" in out


def test_an_outage_that_lasts_ends_the_run_with_what_is_under_way(nova):
    nova.fault = lambda call: nova.migrations and 503
    status, out, err = nova.apply("--yes")
    assert status == 1 and "0 failed and 1 under way" in out and "503" in err


@pytest.mark.parametrize(("kind", "host"), [("cold", "c"), (None, "a")])
def test_a_stopped_server_with_a_vtpm_moves_only_if_the_plan_has_checked_that(nova, kind, host):
    stop(nova, kind)
    nova.servers["x"]["specs"] = {"hw:tpm_version": "2.0"}
    assert (nova.apply("--yes").status, nova.host_of("x")) == (int(host == "a"), host)


def test_a_plan_that_names_no_kinds_moves_a_plain_stopped_server_cold(nova):
    stop(nova, None)
    assert (nova.apply("--yes").status, nova.servers["x"]["status"]) == (0, "SHUTOFF")
