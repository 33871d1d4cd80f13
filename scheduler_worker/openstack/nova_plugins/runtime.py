"""The child process in which Nova's own code runs. `nova_child` is its program."""

import contextlib
import itertools
import json
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

_PROGRAM = Path(__file__).with_name("nova_child")
# The child ends a late plug-in by itself. If it has not done so this much later, it is stuck too.
_GRACE_SECONDS = 1
# The child starts its clock once it has read the question, which it does faster than this.
_BYTES_PER_SECOND = 2e6


class ChildEnded(Exception):
    """The child died or hung. The text, such as "ran out of time", says which."""


class ChildRaised(Exception):
    """Nova's code raised an exception. `str` of this is the traceback."""

    def __init__(self, kind: str, text: str, traceback: str) -> None:
        super().__init__(traceback)
        self.kind, self.text, self.summary = kind, text, f"{kind}({text!r})"


class NovaProcess:
    """Not thread-safe. If `python` is None, the child is this interpreter, with its `sys.path`."""

    def __init__(self, python: str | None, arguments: Sequence[str]) -> None:
        self._command = [python or sys.executable, str(_PROGRAM), *arguments]
        self._environment = {} if python else {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._numbers = itertools.count()
        self._socket: socket.socket | None = None
        self._received = bytearray()
        self._is_new = True

    def is_new(self) -> bool:
        """Spawn a child if none runs. Returns whether it has yet to be asked anything.

        It does not wait for the child to import Nova. Raises OSError.
        """
        while self._socket and self._has_spoken():  # Read what it said unasked.
            with contextlib.suppress(ChildEnded):
                self._receive(time.monotonic() + _GRACE_SECONDS)
        if not self._socket:
            self._start()
        return self._is_new

    def ask(self, method: str, seconds: float | None, **arguments: Any) -> Any:
        """Call a function of `nova_answers`, after `is_new`."""
        assert self._socket
        number, deadline, self._is_new = next(self._numbers), None, False
        question = json.dumps([number, seconds, method, arguments], default=msgspec.to_builtins)
        if seconds:
            patience = seconds + _GRACE_SECONDS + len(question) / _BYTES_PER_SECOND
            deadline = time.monotonic() + patience
        with contextlib.suppress(OSError):  # Reading the answer will tell why.
            self._socket.settimeout(deadline and patience)
            self._socket.sendall(f"\n{question}\n".encode())
        while (answer := self._receive(deadline)).get("number") != number:
            pass
        if "error" in answer:
            raise ChildRaised(*answer["error"])
        return answer["result"]

    def stop(self) -> None:
        if self._socket:
            self._end()
        self._socket, self._is_new = None, True
        self._received.clear()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            child = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=os.environ | self._environment,
                start_new_session=True,
            )
        with contextlib.suppress(OSError):  # The child would inherit this thread's one CPU.
            os.sched_setaffinity(child.pid, os.sched_getaffinity(os.getpid()))
        self._socket, self._end = ours, weakref.finalize(self, _kill, child, ours)

    def _has_spoken(self) -> bool:
        return b"\n" in self._received or self._is_readable(0)

    def _is_readable(self, seconds: float | None) -> bool:
        assert self._socket
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(seconds and max(seconds, 0) * 1000))

    def _receive(self, deadline: float | None) -> dict[str, Any]:
        """The next message, or an empty one for a line that is none."""
        message: dict[str, Any] = {}
        with contextlib.suppress(ValueError, TypeError):
            message.update(json.loads(self._read_line(deadline)))
        if "log" in message:
            name, level, text = message["log"]
            logging.getLogger(name).log(level, "%s", text)
        if "ended" in message:
            self._is_new = True
            raise ChildEnded(message["ended"])
        return message

    def _read_line(self, deadline: float | None) -> bytearray:
        assert self._socket
        while b"\n" not in self._received:
            is_in_time, data = self._is_readable(deadline and deadline - time.monotonic()), b""
            with contextlib.suppress(OSError):
                data = self._socket.recv(1 << 20) if is_in_time else b""
            if not data:
                self.stop()
                self._start()  # Starting now shortens the next request's wait.
                raise ChildEnded("lost its process" if is_in_time else "ran out of time")
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        return line


def _kill(child: subprocess.Popen[bytes], connection: socket.socket) -> None:
    connection.close()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
