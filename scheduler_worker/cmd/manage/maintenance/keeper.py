"""A process that runs one of the operator's programs, and outlives scheduler-manage to end it.

A process group of its own would not do for the program. It could not ask at the terminal, as ssh
does for a passphrase, and children such as `timeout` and Ansible's leave their group. So it stays
in the group of scheduler-manage, and the keeper finds its processes as descendants of its own.

Standard input is a connection to `hooks.Program`. The keeper sends None or the error of starting
the program, and later the exit status. This file is run as a script and imports nothing of ours, so
that it starts quickly.
"""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# This is well under the time for which a killed command keeps its turn to move servers.
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.02


def main(words: Sequence[str]) -> None:
    """Ends all the program's processes when the connection closes, unless a message came first."""
    command = Connection(sys.stdin.fileno())
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    is_released = False
    try:
        with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
            _start(words, command)
            is_released = command.recv()
    finally:
        if not is_released:
            _end_descendants()


def _start(words: Sequence[str], command: Connection) -> None:
    prctl = ctypes.CDLL(None).prctl
    # A process whose parent ends now becomes our child, so it can still be found.
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    end_with_keeper = functools.partial(prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
    try:
        program = subprocess.Popen(words, stdin=subprocess.DEVNULL, preexec_fn=end_with_keeper)
    except OSError as error:
        command.send(error)
        return
    # The keeper alone leaves the group, so that Ctrl-C or a kill of the whole job spares it. It
    # leaves the session too, or the kernel would take the program's end for the orphaning of its
    # group, and hang up on a group that has a stopped process.
    os.setsid()
    command.send(None)
    threading.Thread(target=_reap, args=[program, command], daemon=True).start()


def _reap(program: subprocess.Popen[bytes], command: Connection) -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == program.pid:
                program.returncode = os.waitstatus_to_exitcode(status)
                with contextlib.suppress(OSError):
                    command.send(program.returncode)


def _end_descendants() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    deadline = time.monotonic() + _GRACE_SECONDS
    # A process that Ctrl-Z has stopped acts on SIGTERM only once it goes on.
    _signal(_descendants(), signal.SIGTERM, signal.SIGCONT)
    while _descendants() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    # A process may start another just before it is killed.
    killed: set[psutil.Process] = set()
    while left := [each for each in _descendants() if each not in killed]:
        _signal(left, signal.SIGKILL)
        killed.update(left)


def _descendants() -> list[psutil.Process]:
    """Parents come first, so that no script sees one step end and goes on to the next."""
    return psutil.Process().children(recursive=True)


def _signal(processes: Sequence[psutil.Process], *numbers: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            for number in numbers:
                process.send_signal(number)


if __name__ == "__main__":
    main(sys.argv[1:])
