"""`plan apply` against a stand-in for Nova's API, for what a real cloud does not do on demand."""

import io
import json
import types

import pytest

from scheduler_worker.openstack import migrations
from tests.nova.cloud.web import WebServer, read_body, reply
from tests.support.manage import manage

MOVES = [("x", "a", "c", 1), ("y", "a", "d", 1), ("z", "b", "e", 1), ("last", "b", "c", 2)]


class Nova:
    """Migrations end whenever the command pauses, each as `outcomes` says."""

    def __init__(self):
        self.hosts = {uuid: source for uuid, source, *_ in MOVES}
        self.moving, self.outcomes, self.disabled, self.batches = {}, {}, set(), []

    def __call__(self, environ, start_response):
        _, kind, name, *_ = f"{environ['PATH_INFO']}/".split("/")
        body, status, answer = json.loads(read_body(environ) or "{}"), 200, {}
        subject = environ["QUERY_STRING"].rpartition("=")[2]
        if kind == "os-migrations":
            answer = {"migrations": [{"status": self.outcomes.get(subject, "completed")}]}
        elif kind == "os-services":
            self.disabled |= {name} if body else set()
            state = "disabled" if subject in self.disabled else "enabled"
            answer = {"services": [{"id": subject, "status": state, "state": "up"}]}
        elif name not in self.hosts:
            status = 404
        elif body:
            assert "a" in self.disabled and "force" not in body["os-migrateLive"]
            self.moving[name] = body["os-migrateLive"]["host"]
        else:
            task = "migrating" if name in self.moving else None
            where = {"OS-EXT-SRV-ATTR:host": self.hosts[name], "OS-EXT-STS:task_state": task}
            answer = {"server": {"status": "ACTIVE", **where}}
        return reply(start_response, status, json.dumps(answer).encode())

    def pause(self, seconds):
        if self.outcomes.pop("interrupt", None):
            raise KeyboardInterrupt
        self.batches.append(sorted(self.moving))
        self.hosts |= {uuid: to for uuid, to in self.moving.items() if uuid not in self.outcomes}
        self.moving = {}


@pytest.fixture
def nova(tmp_path, monkeypatch):
    moves = [dict(zip(("instance", "from", "to", "wave"), each, strict=True)) for each in MOVES]
    nova = Nova()
    nova.plan = tmp_path / "plan"
    nova.plan.write_text(json.dumps({"moves": moves, "drain": ["a"]}))
    monkeypatch.setattr(migrations, "time", types.SimpleNamespace(sleep=nova.pause))
    with WebServer(nova) as server:
        monkeypatch.setenv("OS_AUTH_TYPE", "admin_token")
        monkeypatch.setenv("OS_ENDPOINT", server.url)
        nova.apply = lambda *flags: manage("plan", "apply", nova.plan, "--os-token", "t", *flags)
        yield nova


@pytest.mark.parametrize("answer", ["", "n\n"])
def test_it_shows_the_plan_and_does_nothing_without_a_yes(nova, monkeypatch, answer):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    status, out, _ = nova.apply()
    assert (status, nova.disabled, nova.batches) == (1, set(), [])
    assert "4 moves in 2 waves" in out


def test_a_host_sends_one_at_a_time_and_waves_run_in_order(nova, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert nova.apply().status == 0
    assert nova.batches == [["x", "z"], ["y"], ["last"]]


def test_after_a_failure_it_starts_no_more_and_can_go_on(nova):
    nova.outcomes["x"] = "error"
    status, out, _ = nova.apply("--yes")
    assert (status, nova.batches) == (1, [["x", "z"]])
    assert "its migration is error" in out and "1 of 4 moves are done, 1 failed" in out

    del nova.outcomes["x"], nova.hosts["y"]
    status, out, _ = nova.apply("--yes")
    assert (status, nova.batches[1:]) == (0, [["x"], ["last"]])
    assert "y a -> d: deleted" in out


def test_ctrl_c_says_what_is_under_way_and_the_next_run_waits_for_it(nova):
    nova.outcomes["interrupt"] = True
    status, out, _ = nova.apply("--yes")
    assert status == 130 and "0 of 4 moves are done, 0 failed and 2 under way" in out
    assert nova.apply("--yes").status == 0
    assert nova.batches == [["x", "z"], ["y"], ["last"]]


def test_a_move_is_checked_against_the_cloud_as_it_is(nova):
    nova.hosts["y"] = "elsewhere"
    assert "it is on elsewhere now" in nova.apply("--yes").out
    nova.hosts["y"], nova.disabled = "a", {"c"}
    assert "c is disabled" in nova.apply("--yes").out
    assert nova.batches == []


@pytest.mark.parametrize("text", ["", "{}", '{"moves": [{"instance": "x"}]}', "No moves."])
def test_a_file_that_is_no_plan_is_refused(nova, text):
    nova.plan.write_text(text)
    status, _, err = nova.apply("--yes")
    assert (status, nova.disabled) == (1, set()) and str(nova.plan) in err
