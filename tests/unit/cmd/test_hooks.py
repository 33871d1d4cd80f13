"""The programs of --exec and --gate: none of their processes outlives a command that is stopped."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from scheduler_worker.cmd.manage.maintenance import hooks
from tests.support.waiting import DEADLINE, wait_until

# This stands for scheduler-manage. Its standard input becomes its controlling terminal.
COMMAND = """
import fcntl, signal, sys, termios
from scheduler_worker.cmd.manage.maintenance import hooks
signal.signal(signal.SIGINT, signal.default_int_handler)
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
sys.exit(hooks.run(["sh", "-c", sys.argv[1]]))
"""
CHILD = "sh -c 'echo $$; exec sleep 600'"
CTRL_C = b"\x03"


class Command:
    def __init__(self, script, stack):
        self.keyboard, terminal = pty.openpty()
        stack.callback(os.close, self.keyboard)
        self.process = subprocess.Popen(
            [sys.executable, "-c", COMMAND, script],
            stdin=terminal,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        os.close(terminal)
        self._stack = stack
        stack.enter_context(self.process)
        stack.callback(self.process.kill)

    def child(self):
        """The process that has printed its id."""
        child = psutil.Process(int(self.process.stdout.readline()))
        self._stack.callback(lambda: has_ended(child) or child.kill())
        return child


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda script: Command(script, stack)


STOPS = {
    "SIGKILL": lambda command: command.process.kill(),
    "SIGTERM": lambda command: command.process.terminate(),
    "SIGKILL for the job": lambda command: os.killpg(command.process.pid, signal.SIGKILL),
    "Ctrl-C": lambda command: os.write(command.keyboard, CTRL_C),
}


@pytest.mark.parametrize("how", STOPS)
def test_a_command_that_is_stopped_takes_the_programs_children_along(start, how):
    # The hang-up of the terminal must not do the work. The second child is an orphan, in a session
    # of its own.
    command = start(f"trap '' HUP; {CHILD} & (setsid {CHILD} &); wait")
    children = command.child(), command.child()
    STOPS[how](command)
    wait_until(lambda: all(map(has_ended, children)))


def test_a_child_that_ignores_sigterm_is_killed(start):
    command = start(f"trap '' HUP TERM; {CHILD} & wait")
    child = command.child()
    command.process.kill()
    wait_until(lambda: has_ended(child))


def test_a_program_may_clean_up(start):
    command = start(f"trap '' HUP; trap 'sleep 0.1 && echo tidied; exit' TERM; {CHILD} & wait")
    command.child()
    command.process.kill()
    assert command.process.stdout.readline() == b"tidied\n"


@pytest.mark.parametrize("status", [0, 3])
def test_only_a_program_that_succeeds_may_leave_something_running(start, status):
    command = start(f"trap '' HUP; {CHILD} & read answer </dev/tty; exit $answer")
    child = command.child()
    os.write(command.keyboard, b"%d\n" % status)
    assert command.process.wait(DEADLINE) == status
    assert has_ended(child) == bool(status)


def test_the_end_of_a_program_sends_no_hangup_to_the_commands_group(start):
    """The command leads its own session, as under systemd or cron."""
    command = start(f"{CHILD} & read answer </dev/tty")
    child = command.child()
    child.suspend()
    wait_until(lambda: child.status() == psutil.STATUS_STOPPED)
    os.write(command.keyboard, b"\n")
    assert command.process.wait(DEADLINE) == 0
    assert child.status() == psutil.STATUS_STOPPED


def test_programs_that_run_at_once_can_each_be_waited_for():
    with hooks.start(["sh", "-c", "kill -9 $$"]) as killed, hooks.start(["true"]) as sound:
        assert (killed.wait(), sound.wait()) == (-9, 0)


def test_a_program_that_cannot_be_started_raises_the_reason(tmp_path):
    with pytest.raises(FileNotFoundError):
        hooks.start([str(tmp_path / "absent")])
