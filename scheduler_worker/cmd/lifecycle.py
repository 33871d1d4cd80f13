"""What every long-running command does at its start."""

import importlib.util
import logging
import queue
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

import oslo_messaging
from oslo_config import cfg
from oslo_log import log

from scheduler_worker.bus.rpc.transport import is_worth_logging
from scheduler_worker.cmd.safe_log import SafeFormatter
from scheduler_worker.conf import PROJECT, file_arguments
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.model.text import printable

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
        print(printable(f"{command}: {error}"), file=sys.stderr)
        return 1
    return 0


def next_signal(signals: Signals, seconds: float) -> int | None:
    try:
        return signals.get(timeout=seconds)
    except queue.Empty:
        return None


def set_up_logging(conf: cfg.ConfigOpts) -> None:
    # `publish_errors` and the `routing` notifier read the global options, whatever they are given.
    cfg.CONF(file_arguments(conf), project=PROJECT)
    oslo_messaging.set_transport_defaults(conf.control_exchange)
    if conf.use_journal and not importlib.util.find_spec("systemd"):
        # Nova's environment has the bindings. Under systemd, standard error goes there too.
        conf.set_override("use_journal", False)
        conf.set_override("use_stderr", True)
    try:
        log.setup(conf, PROJECT)
    except Exception as error:  # a logging file may name any class, and is evaluated
        raise ConfigError(f"cannot set up logging: {error}") from None
    if conf.log_config_append:
        for ours in ("scheduler_worker", PROJECT):  # the second has uncaught exceptions
            _log_as_nova_would(logging.getLogger(ours))
    logging.getLogger("alembic").setLevel(logging.WARNING)
    loggers = map(logging.getLogger, (None, *logging.root.manager.loggerDict))
    for handler in {handler for logger in loggers for handler in logger.handlers}:
        handler.addFilter(is_worth_logging)
        handler.setFormatter(SafeFormatter(handler.formatter))


def _log_as_nova_would(ours: logging.Logger) -> None:
    """A logging file that was written for Nova often discards every logger but Nova's."""
    if ours.handlers or ours.level:
        return
    novas = logging.getLogger("nova.scheduler")
    ours.handlers = list(_handlers_of(novas)) or [logging.StreamHandler()]
    ours.propagate = False
    ours.setLevel(novas.getEffectiveLevel())


def _handlers_of(logger: logging.Logger) -> Iterator[logging.Handler]:
    yield from (each for each in logger.handlers if not isinstance(each, logging.NullHandler))
    if logger.propagate and logger.parent:
        yield from _handlers_of(logger.parent)
