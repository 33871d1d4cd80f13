"""Runs the operator's programs, those of --exec and --gate. No shell is involved."""

import argparse
import contextlib
import itertools
import multiprocessing
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import Self

from scheduler_worker.cmd.manage.maintenance import keeper
from scheduler_worker.model import progress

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


class Program:
    """A running program, under a `keeper` process. The end of a `with` block waits for it.

    Unless it has succeeded by then, all its processes are ended, as they are if we are killed.
    Otherwise one might reboot its host after the next command has put servers there again.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self._status: int | None = None
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # With -P, the files beside the script cannot hide the modules that it imports.
            script = [sys.executable, "-P", keeper.__file__]
            self._keeper = subprocess.Popen([*script, *words], stdin=theirs.fileno())
        try:
            with contextlib.suppress(EOFError):  # `wait` will tell how the keeper has ended.
                if error := self._connection.recv():
                    raise error
        except BaseException:
            self._close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is KeyboardInterrupt:
                self.poll(_POLL_SECONDS)  # The program has had the Ctrl-C too, and may act on it.
            elif self.wait() == 0:
                # What it has left running is meant to run, as a shared ssh connection is.
                with contextlib.suppress(ConnectionError):
                    self._connection.send(True)
        finally:
            self._close()

    def wait(self) -> int:
        status = self.poll(None)
        assert status is not None
        return status

    def poll(self, seconds: float | None = 0) -> int | None:
        """Returns the exit status, or None if the program is still running after `seconds`."""
        if self._status is None and self._connection.poll(seconds):
            try:
                self._status = self._connection.recv()
            except EOFError:
                self._status = self._keeper.wait() or 1
        return self._status

    def _close(self) -> None:
        self._connection.close()
        self._keeper.wait()


def start(words: Sequence[str]) -> Program:
    """Starts a program that writes where we do. Raises OSError."""
    return Program(words)


def run(words: Sequence[str]) -> int:
    """Runs a program to its end, with the terminal to itself, and returns its exit status."""
    with progress.hidden(), start(words) as program:
        return program.wait()


def wait_briefly(programs: Iterable[Program]) -> None:
    """Returns when the first of the programs has ended, or after a moment."""
    for program in itertools.islice(programs, 1):
        program.poll(_POLL_SECONDS)
