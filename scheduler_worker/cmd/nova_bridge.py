"""scheduler-nova-bridge: publishes the hosts and aggregates of a Nova cloud."""

import signal
from collections.abc import Sequence

from scheduler_worker import conf as config
from scheduler_worker.bus.rpc import transport
from scheduler_worker.cmd import lifecycle, systemd
from scheduler_worker.cmd.config_check import log_findings
from scheduler_worker.model.errors import ConfigError


def main() -> int:
    return lifecycle.run("scheduler-nova-bridge", _serve)


def _serve(argv: Sequence[str], signals: lifecycle.Signals) -> None:
    conf = config.load(argv, transport.check_config)
    lifecycle.set_up_logging(conf)
    log_findings(conf)
    try:
        from scheduler_worker.openstack.bridge import tasks
    except ModuleNotFoundError as error:
        raise ConfigError(f"needs scheduler-worker[openstack] installed: {error}") from None
    for task in tasks.assemble(conf):
        task.start()
    systemd.notify("READY=1")
    # Cells and hosts are followed as they change, so there is nothing to reload.
    while signals.get() == signal.SIGHUP:
        pass
