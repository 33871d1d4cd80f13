"""A Nova bridge as the child of a worker's process, for scheduler-nova.

It is a process of its own so that it never holds up a decision, and so that the worker opens none
of Nova's databases. It is forked, which gives it its parent's name and command line.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from typing import Self

from oslo_config import cfg

from scheduler_worker.cmd import lifecycle, nova_bridge
from scheduler_worker.model.bridge import Heartbeat
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.model.text import how_it_ended

_FORK = multiprocessing.get_context("fork")
_STOP_SECONDS = 3.0


class BridgeProcess:
    """Enter it before this process has any threads. The child has its own copy of `signals`."""

    def __init__(self, conf: cfg.ConfigOpts, signals: lifecycle.Signals) -> None:
        # Both processes share this memory, and `time.monotonic` is the same in both.
        self._silent_at = _FORK.RawValue(
            "d", time.monotonic() + Heartbeat(interval=0).longest_silence
        )
        # The child's ConfigError comes this way, so that only the parent prints a line.
        self._faults: multiprocessing.SimpleQueue[str] = _FORK.SimpleQueue()
        self._process = _FORK.Process(target=self._run, args=[conf, signals])

    def __enter__(self) -> Self:
        self._process.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    @property
    def is_silent(self) -> bool:
        return bool(time.monotonic() > self._silent_at.value)

    def why_ended(self) -> str | None:
        """Returns None for as long as the bridge runs."""
        if (status := self._process.exitcode) is None:
            return None
        if not self._faults.empty():
            return self._faults.get()
        return f"the bridge {how_it_ended(status)}"

    def reload(self) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, signal.SIGHUP)

    def stop(self) -> None:
        self._process.terminate()
        self._process.join(_STOP_SECONDS)
        self._process.kill()
        self._process.join()

    # The rest runs in the child.

    def _run(self, conf: cfg.ConfigOpts, signals: lifecycle.Signals) -> None:
        threading.Thread(target=_end_with_parent, daemon=True).start()
        try:
            lifecycle.set_up_logging(conf)
            nova_bridge.start(conf, self._note_beat)
        except ConfigError as error:
            self._faults.put(str(error))
            sys.exit(1)
        nova_bridge.wait_until_stopped(signals)
        # The bridge has nothing to save, and Python would wait for its calls to Placement.
        os._exit(0)

    def _note_beat(self, beat: Heartbeat) -> None:
        self._silent_at.value = time.monotonic() + beat.longest_silence


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
