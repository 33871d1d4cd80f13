"""scheduler-nova-bridge: publishes the hosts and aggregates of a Nova cloud."""

import logging
import signal
from collections.abc import Callable, Sequence

from oslo_config import cfg

from scheduler_worker import conf as config
from scheduler_worker.bus.rpc import transport
from scheduler_worker.cmd import lifecycle, systemd
from scheduler_worker.cmd.config_check import log_findings
from scheduler_worker.model.bridge import Heartbeat
from scheduler_worker.model.errors import ConfigError

LOG = logging.getLogger(__name__)


def main() -> int:
    return lifecycle.run("scheduler-nova-bridge", _serve)


def _serve(argv: Sequence[str], signals: lifecycle.Signals) -> None:
    conf = config.load(argv, transport.check_config)
    lifecycle.set_up_logging(conf)
    log_findings(conf)
    start(conf)
    systemd.notify("READY=1")
    wait_until_stopped(signals)


def start(conf: cfg.ConfigOpts, on_beat: Callable[[Heartbeat], None] = lambda beat: None) -> None:
    """Starts the bridge's threads. `on_beat` is given each heartbeat that has been sent."""
    try:
        from scheduler_worker.openstack.bridge import tasks
    except ModuleNotFoundError as error:
        raise ConfigError(f"needs scheduler-worker[openstack] installed: {error}") from None
    for task in tasks.assemble(conf, on_beat):
        task.start()


def wait_until_stopped(signals: lifecycle.Signals) -> None:
    while signals.get() == signal.SIGHUP:
        LOG.info("The bridge keeps its options until a restart")
