"""`maintenance run`, with a real scheduler and a stand-in for Nova."""

import io
import itertools
import json
import shlex

import pytest

from scheduler_worker.cmd.manage.maintenance import hooks
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.maintenance import TURN_SECONDS
from scheduler_worker.openstack.compute.api import CloudApi
from tests.support.holds import Desk, member
from tests.support.live_cloud import GB, Killed

HOSTS = ["a1", "a2", "b1", "b2"]


@pytest.fixture
def make(live_cloud, monkeypatch):
    """Makes a cloud in which a test fails if a hook is started for a host that is in use."""

    def make_cloud(hosts=HOSTS, **homes):
        def start_if_empty(words):
            if (host := words[-1]) in cloud.services:
                cloud.before_call("hook")
                cloud.hooks_saw.append((host, cloud.on(host), set(cloud.disabled)))
            return start(words)

        cloud = live_cloud(hosts, **homes)
        cloud.hooks_saw = []
        made.append(cloud)
        monkeypatch.setattr(hooks, "start", start_if_empty)
        return cloud

    start, made = hooks.start, []
    yield make_cloud
    for host, servers, disabled in (seen for cloud in made for seen in cloud.hooks_saw):
        assert not servers and host in disabled


@pytest.fixture
def cloud(make):
    return make(x="a1", y="a2", z="b1", w="b2")


def test_each_host_is_emptied_hooked_and_enabled_in_turn(cloud):
    status, out, err = cloud.run()
    assert (status, err, sorted(cloud.hooked), cloud.disabled) == (0, "", HOSTS, set())
    assert [disabled for *_, disabled in cloud.hooks_saw] == [{host} for host in cloud.hooked]
    assert "2 of 4 hosts are done, with about" in out and out.endswith("4 of 4 hosts are done.\n")
    # Only the first host's server has to move twice.
    assert len(cloud.migrations) == 5

    status, out, _ = cloud.run()
    assert (status, len(cloud.hooked)) == (0, 4) and "This run is over" in out


def test_a_round_is_a_whole_rack(cloud):
    assert cloud.run("--by", "rack").status == 0
    racks = [{"a1", "a2"}] * 2 + [{"b1", "b2"}] * 2
    assert [disabled for *_, disabled in cloud.hooks_saw] == racks


def test_a_run_keeps_to_the_hosts_that_it_was_started_with(cloud):
    assert cloud.run("--where", "rack=b", "--gate", "false").status == 1
    status, _, err = cloud.run()
    assert status == 1 and "was started with --where rack=b" in err
    assert (cloud.run("--where", "rack=b").status, sorted(cloud.hooked)) == (0, ["b1", "b2"])


def test_a_host_that_was_disabled_before_stays_so(cloud):
    cloud.services["a2"] |= {"status": "disabled", "disabled_reason": "bad fan"}
    assert (cloud.run().status, sorted(cloud.hooked), cloud.disabled) == (0, HOSTS, {"a2"})
    assert cloud.services["a2"]["disabled_reason"] == "bad fan"


def test_a_host_that_cannot_be_emptied_is_skipped_and_tried_again_by_the_next_command(cloud):
    cloud.servers["y"]["status"] = "SUSPENDED"
    assert (cloud.run("--by", "rack").status, cloud.disabled) == (1, set())
    shown = json.loads(cloud.manage("maintenance", "show", "patch", "-f", "json").out)
    reason = "vm-y (y): it is suspended: `openstack server resume y`."
    assert shown["hosts"][1] == {"host": "a2", "state": "skipped", "reason": reason}
    assert (shown["name"], sorted(cloud.hooked)) == ("patch", ["a1", "b1", "b2"])

    cloud.servers["y"]["status"] = "ACTIVE"
    assert (cloud.run("--by", "rack").status, cloud.hooked[3:]) == (0, ["a2"])


@pytest.mark.parametrize("flags", [[], ["--by", "rack"]])
def test_a_host_whose_moves_fail_is_skipped_and_enabled_again(cloud, flags):
    cloud.outcomes["x"] = "error"
    status, out, _ = cloud.run(*flags)
    assert (status, cloud.disabled, sorted(cloud.hooked)) == (1, set(), HOSTS[1:])
    assert "a1 is SKIPPED" in out and "3 of 4 hosts are done; 1 skipped." in out


def test_a_holds_slot_moves_from_host_to_host_and_is_never_short(make):
    cloud = make(["a", "b", "c"], x="a", y="b")
    cloud.publish()
    desk, seen = Desk(cloud.scheduler.scheduler, cloud.scheduler.reader), []
    desk.create("big", member(memory_mb=14 * GB))

    def look_after_the_workers_upkeep(method):
        cloud.publish()
        seen.append(desk.hosts("big"))

    cloud.before_call = look_after_the_workers_upkeep
    assert cloud.run().status == 0
    assert all(seen) and len({host for (host,) in seen}) > 1


def test_a_host_that_is_down_is_skipped(make):
    cloud = make()
    cloud.services["b1"]["state"] = "down"
    assert (cloud.run().status, cloud.states()["b1"], len(cloud.hooked)) == (1, "skipped", 3)


def test_a_server_that_is_being_built_does_not_split_a_round(cloud):
    cloud.add("new", "a1", "BUILD", "spawning")
    cloud.at_pause = lambda: cloud.servers["new"]["status"] == "BUILD" and cloud.add("new", "a1")
    cloud.add("more", "b1")
    cloud.add("most", "b1")
    assert cloud.run("--by", "rack").status == 0
    assert cloud.hooks_saw[0][2] == {"a1", "a2"}


@pytest.mark.parametrize("flags", [["--by", "rack"], []])
def test_hosts_that_failed_in_different_rounds_are_not_tried_again_together(make, flags):
    cloud = make()
    for host in "a1", "b1":
        (cloud.folder / host).touch()
    assert cloud.run(*flags).status == cloud.run(*flags, "--skip", "a1").status == 1
    assert cloud.disabled == {"a1", "b1"}

    for host in "a1", "b1":
        (cloud.folder / host).unlink()
    status, out, _ = cloud.run(*flags)
    assert status == 0 and "Next round: a1. " in out and "Next round: b1. " in out


def test_a_move_that_ruins_its_server_stops_the_run(cloud):
    cloud.outcomes["x"] = "ruin"
    assert (cloud.run().status, cloud.hooked, cloud.disabled) == (1, [], {"a1"})


def test_a_command_that_fails_stops_the_run_and_leaves_its_host_disabled(cloud):
    (cloud.folder / "a1").touch()
    status, out, _ = cloud.run("--by", "rack")
    assert (status, cloud.disabled) == (1, {"a1"}) and "exited with status 1" in out
    assert cloud.states() == {"a1": "failed", "a2": "done", "b1": "waiting", "b2": "waiting"}
    (row,) = json.loads(cloud.manage("maintenance", "list", "-f", "json").out)
    assert (row["name"], row["done"], row["failed"], row["command"]) == ("patch", 1, 1, None)

    (cloud.folder / "a1").unlink()
    assert (cloud.run("--by", "rack").status, cloud.disabled) == (0, set())
    assert sorted(cloud.hooked) == ["a1", *HOSTS]


def test_a_host_that_nova_still_calls_up_is_not_back_until_it_is_heard(cloud):
    cloud.silent.add("a1")
    status, out, _ = cloud.run("--up-timeout", 100)
    assert (status, cloud.disabled, cloud.states()["a1"]) == (1, {"a1"}, "failed")
    assert "was not up" in out

    cloud.silent.clear()
    assert (cloud.run().status, sorted(cloud.hooked)) == (0, HOSTS)


def test_a_run_can_go_on_without_a_host_that_never_comes_back(cloud):
    cloud.silent.add("a1")
    assert cloud.run().out.endswith("To go on without what has failed, add --skip a1\n")

    status, out, _ = cloud.run("--skip", "a1", "--skip", "b2")
    assert (status, cloud.disabled) == (1, {"a1"}) and "These hosts stay disabled: a1" in out
    assert cloud.states() == {"a1": "failed", "a2": "done", "b1": "done", "b2": "skipped"}

    cloud.silent.clear()
    assert (cloud.run().status, sorted(cloud.hooked), cloud.disabled) == (0, HOSTS, set())


def test_ctrl_c_says_what_is_left_disabled(cloud):
    def interrupt():
        raise KeyboardInterrupt

    cloud.at_pause = interrupt
    status, out, _ = cloud.run()
    assert status == 130 and "stay disabled: a1\nThe run has been interrupted. To go on" in out


def test_no_round_starts_while_the_gate_is_shut(cloud):
    # It is open until the first host has been hooked.
    gate = "--gate", shlex.join(["test", "!", "-s", str(cloud.folder / "hooked")])
    status, out, _ = cloud.run(*gate)
    assert (status, cloud.hooked, cloud.disabled) == (1, ["a1"], set()) and "The gate exited" in out

    is_open = cloud.folder / "open"
    cloud.at_pause = is_open.touch
    assert cloud.run("--gate", f"test -e {is_open}", "--gate-timeout", 600).status == 0


def test_no_round_starts_after_the_time_but_one_that_has_started_ends(cloud, monkeypatch):
    monkeypatch.setattr("scheduler_worker.cmd.manage.maintenance.rounds.time", cloud)
    cloud.time = lambda: 0 if not cloud.migrations else 2e9
    status, out, _ = cloud.run("--until", "2030-01-01")
    assert (status, cloud.hooked, cloud.disabled) == (1, ["a1"], set()) and "past --until" in out


@pytest.mark.long
def test_a_run_that_is_killed_at_any_step_is_finished_by_the_same_command(make, monkeypatch):
    def step(name=""):
        if next(steps) >= last_step:
            raise Killed

    def counting(method):
        return lambda *given, **more: step() or method(*given, **more)

    for name in "disable", "enable", "migrate", "confirm":
        monkeypatch.setattr(CloudApi, name, counting(getattr(CloudApi, name)))
    for killed_at in itertools.count():
        cloud = make(["a", "b"], x="a", y="b")
        cloud.servers["x"]["status"] = "SHUTOFF"
        steps, last_step = itertools.count(), killed_at
        # A snapshot changes nothing, so to be killed there is to be killed at the step before.
        cloud.before_call = lambda method: method == "export" or step()
        try:
            assert cloud.run().status == 0
            break
        except Killed:
            last_step = float("inf")
        cloud.scheduler.clock.now += TURN_SECONDS
        status, out, err = cloud.run()
        assert (status, cloud.disabled) == (0, set()), f"step {killed_at}:\n{out}{err}"
        assert set(cloud.hooked) == {"a", "b"} and len(cloud.hooked) <= 3
        assert cloud.servers["x"]["status"] == "SHUTOFF"
    assert killed_at > 30


def test_it_outlasts_an_outage_of_the_workers(cloud):
    def fail_for_a_while(method):
        if cloud.migrations and cloud.monotonic() < 100:
            raise SchedulerUnavailable("No worker answered in time.")

    cloud.before_call = fail_for_a_while
    assert (cloud.run().status, sorted(cloud.hooked)) == (0, HOSTS)


def test_the_host_is_one_argument_and_no_shell_reads_it(make):
    cloud = make(["a;touch${IFS}pwned"])
    assert (cloud.run().status, cloud.hooked) == (0, ["a;touch${IFS}pwned"])


@pytest.mark.parametrize("command", ["", "no-such-program --flag", "echo 'unclosed"])
def test_a_command_that_cannot_be_run_is_refused_before_any_host_is_emptied(cloud, command):
    cloud.hook = command
    with pytest.raises(SystemExit):
        cloud.run()
    assert (cloud.disabled, cloud.workers.list_maintenance()) == (set(), [])


@pytest.mark.parametrize("flags", [("--by", "rakc"), ("--skip", "a9"), ("--until", "2020-01-01")])
def test_a_mistaken_flag_makes_no_run(cloud, flags):
    status, _, err = cloud.run(*flags)
    assert (status, cloud.workers.list_maintenance()) == (1, []) and err.startswith(flags[0])


def test_at_a_terminal_a_new_run_is_shown_first(cloud, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdin", Terminal("n\n"))
    status, out, _ = cloud.run("--by", "rack")
    assert (status, out) == (1, "4 hosts in 2 rounds, with 6 moves of 4 instances.\n")
    assert cloud.workers.list_maintenance() == []


def test_a_run_can_be_deleted_only_when_no_command_is_at_work_on_it(cloud):
    refusals = []
    (cloud.folder / "a1").touch()
    cloud.at_pause = lambda: refusals.append(cloud.manage("maintenance", "delete", "patch"))
    cloud.run()
    assert refusals[0].status == 1 and "First stop `maintenance run patch`" in refusals[0].err

    status, out, _ = cloud.manage("maintenance", "delete", "patch")
    assert status == 0 and "may still be disabled: a1" in out
    assert "No maintenance run is named" in cloud.manage("maintenance", "show", "patch").err
