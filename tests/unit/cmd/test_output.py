"""Tables that fit the terminal, what `survive` says in them, and progress bars."""

import contextlib
import io
import os
import pty
import select
import subprocess
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler_worker.cmd.manage import progress_bars
from scheduler_worker.cmd.manage.tables import fitted
from scheduler_worker.model import progress
from tests.support.builders import instance
from tests.support.plans import host, manage_fleet, run_on_fleet
from tests.support.processes import script, write_config
from tests.support.waiting import DEADLINE, wait_until

GB = 1024
ROWS = [
    ("host", "vms", "why"),
    ("cn-1", 12, "a fan is being replaced, " * 2 + "again"),
    ("b", 3, ""),
]
CELLS = st.text("ab- ", max_size=60)
# This takes two seconds at least, and then waits until the test closes its standard input.
SLOW_FILTER = """
import functools, sys, time
from scheduler_worker.plugin import HostFilter

@functools.cache
def wait():
    time.sleep(2)
    sys.stdin.read()

class SlowFilter(HostFilter):
    def host_passes(self, host, request):
        return wait() is None
"""


def test_the_last_column_is_wrapped_in_place_or_else_goes_under_its_row():
    assert list(fitted(ROWS, "<><", 45)) == [
        "host  vms  why",
        "cn-1   12  a fan is being replaced, a fan is",
        "           being replaced, again",
        "b       3",
    ]
    assert list(fitted(ROWS, "<><", 36)) == [
        "host  vms",
        "cn-1   12",
        "    why: a fan is being replaced, a",
        "    fan is being replaced, again",
        "b       3",
    ]


def test_wide_letters_and_control_codes_keep_the_columns_straight():
    assert list(fitted([("東京", 1), ("a\n", 2)], "<>", 80, False)) == ["東京  1", r"a\n   2"]


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1), st.integers(10, 150))
def test_a_table_fits_any_width_and_loses_nothing(rows, width):
    lines = list(fitted(rows, "<><", width, has_heading=False))
    assert all(len(line) <= width for line in lines)
    letters = "".join(cell for row in rows for cell in row).replace(" ", "")
    assert "".join(lines).replace(" ", "").replace(";", "") == letters


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        pytest.param([], "more than 16 GiB, even when empty", id="all are too small"),
        pytest.param(
            [host("odd", memory_mb=16 * GB + 288)],
            "more than 16672 MiB, even when empty",
            id="a size is not rounded down",
        ),
        pytest.param(
            [host("off", memory_mb=64 * GB, enabled=False)],
            "more than 16 GiB, even when empty",
            id="a large one is disabled",
        ),
        pytest.param(
            [host("busy", instance("x", vcpus=4), memory_mb=64 * GB, vcpus=1)],
            "more than 16 GiB free",
            id="a large one has no vCPU left",
        ),
        pytest.param(
            [host("used", instance("x", 44 * GB - 288), memory_mb=64 * GB)],
            "more than 20768 MiB free",
            id="what is free is not rounded down",
        ),
    ],
)
def test_survive_tells_hosts_that_are_too_small_from_full_ones(tmp_path, others, cause):
    hosts = [host("big", instance("db", 32 * GB), memory_mb=64 * GB), host("small"), *others]
    config = {"DEFAULT": {"cpu_allocation_ratio": 4}}
    _, (row,) = run_on_fleet(tmp_path, hosts, "survive", "--where", "host=big", config=config)
    assert f"no host that it may use has {cause} (step MEMORY_MB)" in row["why"]


@pytest.mark.parametrize("key", ["state", "State"])
def test_a_typed_report_may_give_its_state_as_a_table_does(tmp_path, key):
    states = ["disabled", "down", "stale", "up"]
    hosts = [host(each) | {key: each.title()} for each in states]
    status, out, err = manage_fleet(tmp_path, hosts, "host", "list", "-f", "value", "-c", "state")
    assert (status, out.split(), err) == (0, states, "")


def test_survive_lists_only_what_cannot_be_lost_with_why_and_how_much(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    large = [instance(f"db-{n}", 12 * GB, vcpus=2) for n in range(3)]
    hosts = [
        host("big", *large, instance("small"), rack="r1", memory_mb=64 * GB),
        host("b", instance("web", 2 * GB), rack="r2"),
        host("c", instance("app", 6 * GB), rack="r3"),
    ]
    status, out, _ = manage_fleet(tmp_path, hosts, "survive", "--scope", "rack")
    assert status == 1
    assert [" ".join(line.split()) for line in out.splitlines()] == [
        "domain runs homeless room lacking why",
        "r1 4 2 4 vCPUs, 24 GiB of RAM It needs 12 GiB of RAM, and no host that it may use has "
        "more than 9 GiB free (step MEMORY_MB). That goes for all 2.",
        "",
        "1 of 3 racks cannot be lost: r1.",
        "If rack r1 failed, 2 of its 4 instances could not be built again.",
    ]
    _, rows = run_on_fleet(tmp_path, hosts, "survive", "--scope", "rack")
    assert [row["lacking"] for row in rows] == [{"VCPU": 4, "MEMORY_MB": 24 * GB}, {}, {}]
    status, out, _ = manage_fleet(
        tmp_path, hosts, "survive", "--scope", "rack", "--where", "host=b"
    )
    assert status == 0
    assert out == "If rack r2 failed, all of its instances could be built again elsewhere.\n"


def test_survive_does_not_call_a_lack_of_facts_a_loss(tmp_path):
    hosts = [{"host": x, "memory_mb": 16384, "memory_mb_used": 9000} for x in "ab"]
    status, out, _ = manage_fleet(tmp_path, hosts, "survive")
    assert (status, "cannot be lost" in out) == (1, False)
    assert out.endswith("For 2 of 2 hosts, too little is known to tell: a, b.\n")


def test_survive_says_that_it_leaves_no_room_for_the_instances_of_a_host_that_is_down(tmp_path):
    """Either instance would fit on c, but not both. The empty host is no room either."""
    down = {"enabled": False, "outage": "down"}
    hosts = [host("a", instance("x", 12 * GB), **down), host("b", instance("y", 12 * GB))]
    hosts += [host("empty", **down)]
    assert "2 of 3 hosts cannot be lost: a, b." in manage_fleet(tmp_path, hosts, "survive").out
    out = manage_fleet(tmp_path, [*hosts, host("c")], "survive").out
    assert (
        "These hosts are down already, and gave no room: a, empty. They have 1 instance still to "
        "evacuate. The loss of any other host was tried without leaving room for that."
    ) in " ".join(out.split())


@pytest.mark.parametrize("outage", ["down", "stale"])
def test_survive_does_not_evacuate_again_what_a_dead_host_still_lists(tmp_path, outage):
    hosts = [host("a", instance("x", 12 * GB), enabled=False, outage=outage)]
    hosts += [host("b", instance("x", 12 * GB))]
    _, rows = run_on_fleet(tmp_path, hosts, "survive")
    assert [(row["running"], row["homeless"]) for row in rows] == [(0, 0), (1, 1)]
    assert "still to evacuate" not in manage_fleet(tmp_path, hosts, "survive").out


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_bars_come_only_after_a_while_and_make_way_for_output(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal, threads = Terminal(), set(threading.enumerate())
    monkeypatch.setattr(progress_bars, "DELAY_SECONDS", 3600)
    with progress_bars.ProgressBars(terminal).watching(), progress.task("quick"):
        pass
    assert terminal.getvalue() == ""

    monkeypatch.setattr(progress_bars, "DELAY_SECONDS", 0)
    with progress_bars.ProgressBars(terminal).watching():
        for number in progress.over(range(1000), "[bold]Trying"):
            if number == 412:
                wait_until(lambda: "412 of 1,000" in terminal.getvalue())
                with progress.hidden():
                    # The last thing written has erased the bar's line.
                    assert terminal.getvalue().endswith("\x1b[2K")
    assert "[bold]Trying" in terminal.getvalue()
    wait_until(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_command_shows_progress_only_on_a_terminal(tmp_path, is_terminal):
    (tmp_path / "fleet.csv").write_text("host,memory_mb\na,1024\n")
    (tmp_path / "slow_filter.py").write_text(SLOW_FILTER)
    filters = {"available_filters": "slow_filter.SlowFilter", "enabled_filters": "SlowFilter"}
    config = write_config(tmp_path / "conf", {"filter_scheduler": filters})
    (tmp_path / "boots.csv").write_text("vcpus,ram\n1,512\n")
    ours, theirs = pty.openpty() if is_terminal else os.pipe()
    words = (
        "--config-file",
        config,
        "simulate",
        "fleet.csv",
        "boots.csv",
        "-f",
        "value",
        "-c",
        "placed",
    )
    with subprocess.Popen(
        [script("scheduler-manage"), *words],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "TERM": "xterm", "COLUMNS": "80"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=theirs,
    ) as command:
        os.close(theirs)
        shown = b""
        while (
            is_terminal and b"simulate" not in shown and select.select([ours], [], [], DEADLINE)[0]
        ):
            shown += os.read(ours, 1000)
        command.stdin.close()
        with contextlib.suppress(OSError):  # A terminal raises this at its end.
            while more := os.read(ours, 1000):
                shown += more
        assert command.stdout.read() == b"1\n"
    os.close(ours)
    assert (b"simulate" in shown, b"\x1b" in shown) == (is_terminal, is_terminal)
