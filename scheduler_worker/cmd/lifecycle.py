"""Signal handling and logging set-up, which every long-running program needs at its start."""

import importlib.util
import logging
import queue
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

import oslo_messaging
from oslo_config import cfg
from oslo_log import log

from scheduler_worker.bus.rpc.transport import check_brokers_by_default, is_worth_logging
from scheduler_worker.cmd.safe_log import SafeFormatter
from scheduler_worker.conf import PROJECT, file_arguments
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.model.text import printable

LOG = logging.getLogger(__name__)

Signals = queue.SimpleQueue[int]


def run(command: str, serve: Callable[[Sequence[str], Signals], None]) -> int:
    """Calls `serve` with the command line and a queue of signals, and returns the exit status.

    A ConfigError is printed as one line, without a traceback, and added to an open log file.
    """
    # A handler can interrupt the main thread anywhere, so it only queues the signal's number.
    signals: Signals = queue.SimpleQueue()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: signals.put(received))
    try:
        serve(sys.argv[1:], signals)
    except ConfigError as error:
        if any(isinstance(each, logging.FileHandler) for each in _handlers_of(LOG)):
            LOG.error("Exiting: %s", error)
        print(printable(f"{command}: {error}"), file=sys.stderr)
        return 1
    return 0


def next_signal(signals: Signals, seconds: float) -> int | None:
    """Returns the next signal's number, or None if none arrives within `seconds`."""
    try:
        return signals.get(timeout=seconds)
    except queue.Empty:
        return None


def set_up_logging(conf: cfg.ConfigOpts) -> None:
    """Sets up oslo.log, and wraps every formatter in a `SafeFormatter`. Raises ConfigError."""
    # oslo's `publish_errors` handler and `routing` notifier read the global `cfg.CONF`, so the same
    # files are loaded into that too.
    cfg.CONF(file_arguments(conf), project=PROJECT)
    check_brokers_by_default(cfg.CONF)
    oslo_messaging.set_transport_defaults(conf.control_exchange)
    if conf.use_journal and not importlib.util.find_spec("systemd"):
        # A nova.conf may ask for the journal although only Nova's environment has the Python
        # bindings. Under systemd, standard error reaches the journal anyway.
        conf.set_override("use_journal", False)
        conf.set_override("use_stderr", True)
    try:
        log.setup(conf, PROJECT)
    except Exception as error:  # A logging file is evaluated, so it may raise anything.
        raise ConfigError(f"cannot set up logging: {error}") from None
    if conf.log_config_append:
        for ours in ("scheduler_worker", PROJECT):  # oslo.log sends uncaught errors to PROJECT.
            _inherit_nova_logging(logging.getLogger(ours))
    logging.getLogger("alembic").setLevel(logging.WARNING)
    loggers = map(logging.getLogger, (None, *logging.root.manager.loggerDict))
    for handler in {handler for logger in loggers for handler in logger.handlers}:
        handler.addFilter(is_worth_logging)
        handler.setFormatter(SafeFormatter(handler.formatter))


def _inherit_nova_logging(ours: logging.Logger) -> None:
    """Gives our logger the handlers and level of nova-scheduler's, unless it has its own.

    A logging file that was written for Nova often discards the output of every other logger.
    """
    if ours.handlers or ours.level:
        return
    nova_logger = logging.getLogger("nova.scheduler")
    ours.handlers = list(_handlers_of(nova_logger)) or [logging.StreamHandler()]
    ours.propagate = False
    ours.setLevel(nova_logger.getEffectiveLevel())


def _handlers_of(logger: logging.Logger) -> Iterator[logging.Handler]:
    yield from (each for each in logger.handlers if not isinstance(each, logging.NullHandler))
    if logger.propagate and logger.parent:
        yield from _handlers_of(logger.parent)
