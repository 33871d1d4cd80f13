"""Runs the operator's programs, those of --exec and --gate. No shell is involved."""

import argparse
import contextlib
import ctypes
import functools
import itertools
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterable, Sequence

from scheduler_worker.model import progress

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.5


def command_line(text: str) -> list[str]:
    """Splits a command into words, and checks that its program exists before a host is emptied."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"cannot be split into words: {error}") from None
    if not words or not shutil.which(words[0]):
        raise argparse.ArgumentTypeError(f"{''.join(words[:1])!r} is not a program that can be run")
    return words


def start(words: Sequence[str]) -> subprocess.Popen[bytes]:
    """Starts a program that writes where we do, and that gets SIGTERM if we are killed.

    Otherwise it might reboot its host after the next command has put servers there again.
    """
    prctl = ctypes.CDLL(None).prctl
    end_with_parent = functools.partial(prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
    return subprocess.Popen(words, stdin=subprocess.DEVNULL, preexec_fn=end_with_parent)


def run(words: Sequence[str]) -> int:
    """Runs a program to its end, with the terminal to itself, and returns its exit status."""
    with progress.hidden():
        return start(words).wait()


def wait_briefly(programs: Iterable[subprocess.Popen[bytes]]) -> None:
    """Returns when the first of the programs has ended, or after a moment."""
    for program in itertools.islice(programs, 1):
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(_POLL_SECONDS)
