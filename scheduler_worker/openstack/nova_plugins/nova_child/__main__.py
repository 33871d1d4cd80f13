"""Imports Nova, and answers the worker's questions: a line of JSON each, on stdin and stdout.

The answers come from a fork. One that hangs or dies is thus replaced in milliseconds, where
importing Nova again would keep other requests waiting for seconds.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import json
import logging
import os
import signal
import sys
import threading
import traceback
from typing import Any

# The exit status of a fork that has no worker to serve any more.
_HUNG_UP = 75


class Channel(logging.Handler):
    """Takes stdin and stdout out of the plug-ins' reach. Their log goes to the worker's."""

    def __init__(self) -> None:
        super().__init__()
        self.questions, self._answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        self._sending = threading.Lock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def send(self, **message: Any) -> None:
        # The first newline ends whatever a dead fork has left half said.
        line = f"\n{json.dumps(message)}\n".encode()
        with self._sending:
            self._answers.write(line)
            self._answers.flush()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # as logging does with a bad format
            self.send(log=[record.name, record.levelno, self.format(record)])


def load_nova(arguments: list[str]) -> Any:
    # Nova finds a default for `my_ip`, which no scheduler uses, by probing a route.
    netutils: Any = importlib.import_module("oslo_utils.netutils")
    netutils.get_my_ipv4, netutils.get_my_ipv6 = lambda: "127.0.0.1", lambda: "::1"
    # Nothing is patched for eventlet, which oslo.service would take. Older ones have no choice.
    with contextlib.suppress(ImportError, ValueError):
        backend = importlib.import_module("oslo_service.backend")
        backend.init_backend(backend.BackendType.THREADING)
    importlib.import_module("nova.objects").register_all()
    config = importlib.import_module("nova.config")
    config.parse_args(["nova-scheduler", *arguments], default_config_files=[])
    logging.root.setLevel(logging.DEBUG if config.CONF.debug else logging.INFO)
    return importlib.import_module("nova_answers")


def serve(channel: Channel, answers: Any) -> None:
    # The alarm's default action ends even a plug-in that is stuck in C. First say where it is.
    faulthandler.register(signal.SIGALRM, chain=True)
    for line in channel.questions:
        try:
            number, seconds, method, arguments = json.loads(line)
        except ValueError:  # a dead fork has read the start of it
            continue
        signal.setitimer(signal.ITIMER_REAL, seconds or 0)
        try:
            outcome = {"result": getattr(answers, method)(**arguments)}
        except BaseException as error:
            outcome = {"error": [type(error).__name__, str(error), traceback.format_exc()]}
        signal.setitimer(signal.ITIMER_REAL, 0)
        channel.send(number=number, **outcome)


def main() -> None:
    channel = Channel()
    # What Nova's libraries say on being imported is no news to an operator.
    logging.captureWarnings(True)
    logging.root.handlers = [logging.NullHandler()]
    try:
        answers = load_nova(sys.argv[1:])
    except Exception as error:
        channel.send(ended=f"could not load Nova: {error!r}")
        return
    logging.root.handlers = [channel]
    gc.freeze()
    while True:
        if os.fork() == 0:
            with contextlib.suppress(ConnectionError):
                serve(channel, answers)
            os._exit(_HUNG_UP)
        status = os.wait()[1]
        if os.WIFEXITED(status) and os.WEXITSTATUS(status) == _HUNG_UP:
            return
        is_late = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGALRM
        channel.send(ended="ran out of time" if is_late else "lost its process")


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        main()
    os._exit(0)  # Nova's own shutdown takes a second
