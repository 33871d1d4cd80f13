"""What every long-running command does at its start."""

import logging
import queue
import signal
import sys
from collections.abc import Callable, Sequence

from oslo_config import cfg
from oslo_log import log

from scheduler_worker.conf import PROJECT
from scheduler_worker.model.errors import ConfigError

Signals = queue.SimpleQueue[int]


def run(command: str, serve: Callable[[Sequence[str], Signals], None]) -> int:
    """Serve until told to stop, and return the exit status. Bad settings give one line."""
    # A handler interrupts the main thread anywhere, so all that it does is leave a note.
    signals: Signals = queue.SimpleQueue()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: signals.put(received))
    try:
        serve(sys.argv[1:], signals)
    except ConfigError as error:
        print(f"{command}: {error}", file=sys.stderr)
        return 1
    return 0


def next_signal(signals: Signals, seconds: float) -> int | None:
    try:
        return signals.get(timeout=seconds)
    except queue.Empty:
        return None


def set_up_logging(conf: cfg.ConfigOpts) -> None:
    try:
        log.setup(conf, PROJECT)
        logging.getLogger("alembic").setLevel(logging.WARNING)
    except (OSError, ValueError, cfg.Error, log.LogConfigError) as error:
        raise ConfigError(f"cannot set up logging: {error}") from None
