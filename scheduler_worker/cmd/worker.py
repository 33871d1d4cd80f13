"""scheduler-worker: the RPC server, as a process that systemd can manage."""

import logging
import queue
import signal
import sys
from collections.abc import Sequence

from oslo_config import cfg
from oslo_log import log

from scheduler_worker import conf as config
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.rpc import transport
from scheduler_worker.service import systemd
from scheduler_worker.service.assembly import CONFIG_CHECKS
from scheduler_worker.service.daemon import Worker

LOG = logging.getLogger(__name__)

_WATCHDOG_SECONDS = 0.5


def main() -> int:
    # A handler interrupts the main thread anywhere, so all that it does is leave a note.
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: signals.put(received))
    try:
        _serve(sys.argv[1:], signals)
    except ConfigError as error:
        print(f"scheduler-worker: {error}", file=sys.stderr)
        return 1
    return 0


def _serve(argv: Sequence[str], signals: queue.SimpleQueue[int]) -> None:
    conf = _load(argv)
    _set_up_logging(conf)
    worker = Worker(conf).start(wait=False)
    is_ready = False
    while (received := _next_signal(signals, wait=is_ready)) in (None, signal.SIGHUP):
        if received:
            _reload(worker, argv, is_ready)
        if not is_ready and (is_ready := worker.wait_until_ready(_WATCHDOG_SECONDS)):
            systemd.notify("READY=1")
        if worker.is_consuming:
            systemd.notify("WATCHDOG=1")
    LOG.info("Stopping")
    systemd.notify("STOPPING=1")
    worker.stop()


def _next_signal(signals: queue.SimpleQueue[int], *, wait: bool) -> int | None:
    try:
        return signals.get(wait, _WATCHDOG_SECONDS)
    except queue.Empty:
        return None


def _load(argv: Sequence[str]) -> cfg.ConfigOpts:
    return config.load(argv, transport.check_config, *CONFIG_CHECKS)


def _set_up_logging(conf: cfg.ConfigOpts) -> None:
    try:
        log.setup(conf, config.PROJECT)
        logging.getLogger("alembic").setLevel(logging.WARNING)
    except (OSError, ValueError, cfg.Error, log.LogConfigError) as error:
        raise ConfigError(f"cannot set up logging: {error}") from None


def _reload(worker: Worker, argv: Sequence[str], is_ready: bool) -> None:
    if is_ready:
        systemd.notify_reloading()
    try:
        worker.reload(_load(argv))
    except Exception as error:
        is_explained = isinstance(error, ConfigError)
        LOG.error("Reload failed; keeping the old settings: %s", error, exc_info=not is_explained)
    else:
        logging.root.setLevel(logging.DEBUG if worker.conf.debug else logging.INFO)
        LOG.info("Reloaded the settings")
    if is_ready:
        systemd.notify("READY=1")
