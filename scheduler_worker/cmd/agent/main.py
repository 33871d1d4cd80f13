"""scheduler-agent: publishes reports of the compute host that it runs on."""

import logging
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from oslo_config import cfg

from scheduler_worker import conf as config
from scheduler_worker.bus.rpc import transport
from scheduler_worker.client import ConfigError, Publisher
from scheduler_worker.cmd import lifecycle, systemd
from scheduler_worker.cmd.agent.machine import read_machine
from scheduler_worker.cmd.agent.reporter import Reporter
from scheduler_worker.cmd.agent.settings import AgentSettings, read_settings
from scheduler_worker.cmd.config_check import log_findings

LOG = logging.getLogger(__name__)

# A worker's request for a report is queued with the signals, under a number that no signal has.
_RESYNC = 0
_WATCHDOG_SECONDS = 10


def main() -> int:
    return lifecycle.run("scheduler-agent", _serve)


def _serve(argv: Sequence[str], signals: lifecycle.Signals) -> None:
    conf = _load(argv)
    lifecycle.set_up_logging(conf)
    log_findings(conf)
    with Publisher(conf) as publisher:
        reporter = Reporter(_settings(conf), publisher, lambda: signals.put(_RESYNC))
        LOG.info("Reporting as %r", conf.host)
        reporter.poll()
        systemd.notify("READY=1")
        while (received := _wait(signals, reporter.poll_interval)) in (
            None,
            _RESYNC,
            signal.SIGHUP,
        ):
            if received == signal.SIGHUP:
                _reload(reporter, argv)
            reporter.poll(force=received == _RESYNC)
        systemd.notify("STOPPING=1")


def _wait(signals: lifecycle.Signals, seconds: float) -> int | None:
    """Returns the next signal, or None after `seconds`.

    systemd's watchdog is notified only from here, so it restarts an agent whose poll hangs.
    """
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        systemd.notify("WATCHDOG=1")
        if (received := lifecycle.next_signal(signals, min(left, _WATCHDOG_SECONDS))) is not None:
            return received
    return None


def _load(argv: Sequence[str]) -> cfg.ConfigOpts:
    return config.load(argv, transport.check_config, _settings)


def _settings(conf: cfg.ConfigOpts) -> AgentSettings:
    try:
        return read_settings(conf, read_machine(Path("/")))
    except OSError as error:
        raise ConfigError(f"cannot measure this machine: {error}") from None


def _reload(reporter: Reporter, argv: Sequence[str]) -> None:
    systemd.notify_reloading()
    try:
        conf = _load(argv)
        reporter.reload(_settings(conf))
    except ConfigError as error:
        LOG.error("Reload failed; keeping the old settings: %s", error)
    else:
        log_findings(conf)
        LOG.info("Reloaded the settings")
    systemd.notify("READY=1")
