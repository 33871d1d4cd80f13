"""scheduler-nova: a worker and a bridge as one command, which stands in for nova-scheduler."""

import contextlib
import faulthandler
import functools
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from oslo_config import cfg

from scheduler_worker import conf as config
from scheduler_worker.bus.rpc import transport
from scheduler_worker.cmd import lifecycle
from scheduler_worker.cmd.bridge_process import BridgeProcess
from scheduler_worker.model.errors import ConfigError, OptionFault


def main() -> int:
    name = Path(sys.argv[0]).name
    # Probes look for the name of the link. The kernel sets that, unless a shell started Python.
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)
    # Nova's services answer this signal with a report of their threads, and do not die of it.
    faulthandler.register(signal.SIGUSR2)
    return lifecycle.run(name, _serve)


def _serve(argv: Sequence[str], signals: lifecycle.Signals) -> None:
    conf = config.load(argv, transport.check_config, _check_ledger_is_named, like_nova=True)
    with BridgeProcess(conf, signals) as bridge:
        lifecycle.set_up_logging(conf)
        # While these are imported, the bridge is already at work.
        from scheduler_worker.cmd.worker import main as worker
        from scheduler_worker.cmd.worker.tables import set_up_tables

        load = functools.partial(worker.load_config, argv, _check_ledger_is_named, like_nova=True)
        conf = load()
        while not set_up_tables(conf):
            if (received := lifecycle.next_signal(signals, 0)) == signal.SIGHUP:
                conf = load()
            elif received:
                return
        worker.serve(conf, load, signals, bridge)


def _check_ledger_is_named(conf: cfg.ConfigOpts) -> None:
    if not conf.ledger.connection:
        problem = (
            "must be set, to a database that all replicas share, "
            "since a container's disk does not last"
        )
        raise ConfigError(OptionFault("ledger", "connection", problem))
