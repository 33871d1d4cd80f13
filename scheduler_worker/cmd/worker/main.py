"""scheduler-worker: the RPC server, as a process that systemd can manage."""

import functools
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence

from oslo_config import cfg

from scheduler_worker import conf as config
from scheduler_worker.bus.rpc import transport
from scheduler_worker.cmd import garbage, lifecycle, systemd
from scheduler_worker.cmd.bridge_process import BridgeProcess
from scheduler_worker.cmd.worker import affinity
from scheduler_worker.cmd.worker.assembly import CONFIG_CHECKS, check_ledger
from scheduler_worker.cmd.worker.daemon import Worker
from scheduler_worker.model.errors import ConfigError

LOG = logging.getLogger(__name__)

_WATCHDOG_SECONDS = 0.5
_GATHER_SECONDS = 2.0
# A call that arrives waits this long for a busy thread to let it in. Python would take 5 ms.
_TURN_SECONDS = 0.0005
# This leaves time to answer the accepted calls, and is less than systemd's units allow.
_STOP_SECONDS = 40.0
# The last part of that time is for writing out the log.
_LOG_SECONDS = 0.5


def main() -> int:
    return lifecycle.run("scheduler-worker", _serve)


def _serve(argv: Sequence[str], signals: lifecycle.Signals) -> None:
    conf = load_config(argv)
    lifecycle.set_up_logging(conf)
    serve(conf, functools.partial(load_config, argv), signals)


def load_config(
    argv: Sequence[str], *checks: Callable[[cfg.ConfigOpts], object], like_nova: bool = False
) -> cfg.ConfigOpts:
    return config.load(
        argv, transport.check_config, check_ledger, *CONFIG_CHECKS, *checks, like_nova=like_nova
    )


def serve(
    conf: cfg.ConfigOpts,
    load_again: Callable[[], cfg.ConfigOpts],
    signals: lifecycle.Signals,
    bridge: BridgeProcess | None = None,
) -> None:
    """Runs a worker until a signal stops it. If its own `bridge` ends, raises ConfigError."""
    signals = _limiting_the_stop(signals)
    worker = Worker(conf, bridge)
    gc.collect()
    gc.freeze()  # Walking the imported modules would stall calls for a tenth of a second.
    gc.set_threshold(*garbage.IN_A_WORKER)
    sys.setswitchinterval(_TURN_SECONDS)
    worker.start(wait=False)
    is_ready, pause, gather_at, failure = False, 0.0, 0.0, None
    while (received := lifecycle.next_signal(signals, pause)) in (None, signal.SIGHUP):
        if bridge and (failure := bridge.why_ended()):
            _start_time_limit(status=1)
            LOG.error("Cannot go on: %s", failure)
            break
        if received:
            _reload(worker, load_again, is_ready)
        if received and bridge:
            bridge.reload()
        if not is_ready and worker.wait_until_ready(_WATCHDOG_SECONDS):
            # A worker that stands by counts as started, or no change of ledger could be rolled out.
            is_ready, pause = True, _WATCHDOG_SECONDS
            systemd.notify("READY=1")
        if time.monotonic() >= gather_at and worker.conf.scheduler.keep_to_one_cpu:
            gather_at = time.monotonic() + _GATHER_SECONDS
            affinity.gather_threads()
        if worker.is_alive:
            systemd.notify("WATCHDOG=1")
    LOG.info("Stopping")
    systemd.notify("STOPPING=1")
    has_stopped = worker.stop()
    if bridge:  # It has run until now, as the last calls may have needed a refresh.
        bridge.stop()
    if not has_stopped:
        _exit_at_once(status=1 if failure else 0)
    if failure:
        raise ConfigError(failure)


def _limiting_the_stop(signals: lifecycle.Signals) -> lifecycle.Signals:
    """Passes the signals on, and starts the time limit at the first that stops the worker.

    This has a thread of its own, as the main thread may be stuck already, for example in the log.
    """
    passed_on = lifecycle.Signals()

    def pass_on() -> None:
        while (received := signals.get()) == signal.SIGHUP:
            passed_on.put(received)
        _start_time_limit(status=0)
        passed_on.put(received)

    threading.Thread(target=pass_on, name="signals", daemon=True).start()
    return passed_on


def _start_time_limit(status: int) -> None:
    """A library or a plug-in may wait for ever for a server that goes away just now."""
    time_limit = threading.Timer(_STOP_SECONDS - _LOG_SECONDS, _exit_at_once, [status])
    time_limit.daemon = True
    time_limit.start()


def _exit_at_once(status: int) -> None:
    """Python's own exit would wait for the threads that are stuck, and for a log that is."""
    try:
        closing_log = threading.Thread(target=logging.shutdown, daemon=True)
        closing_log.start()
        closing_log.join(_LOG_SECONDS)
    finally:  # No thread can be started once Python has begun its own exit.
        os._exit(status)


def _reload(worker: Worker, load_again: Callable[[], cfg.ConfigOpts], is_ready: bool) -> None:
    if is_ready:
        systemd.notify_reloading()
    try:
        worker.reload(load_again())
    except Exception as error:
        is_explained = isinstance(error, ConfigError)
        LOG.error("Reload failed; keeping the old settings: %s", error, exc_info=not is_explained)
    else:
        logging.root.setLevel(logging.DEBUG if worker.conf.debug else logging.INFO)
        if not worker.conf.scheduler.keep_to_one_cpu:
            affinity.release_threads()
        LOG.info("Reloaded the settings")
    if is_ready:
        systemd.notify("READY=1")
