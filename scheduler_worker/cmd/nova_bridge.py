"""scheduler-nova-bridge: publishes the hosts and aggregates of a Nova cloud."""

import signal
from collections.abc import Sequence

from scheduler_worker import conf as config
from scheduler_worker.client import Publisher
from scheduler_worker.cmd import lifecycle
from scheduler_worker.openstack.nova_runtime import load_nova
from scheduler_worker.rpc import transport
from scheduler_worker.service import systemd


def main() -> int:
    return lifecycle.run("scheduler-nova-bridge", _serve)


def _serve(argv: Sequence[str], signals: lifecycle.Signals) -> None:
    conf = config.load(argv, transport.check_config)
    load_nova(conf, needs_database=True)
    lifecycle.set_up_logging(conf)
    from scheduler_worker.openstack.bridge.bridge import Bridge  # only now can Nova be imported

    Bridge(conf, Publisher(conf)).start()
    systemd.notify("READY=1")
    # Cells and hosts are followed as they change, so there is nothing to reload.
    while signals.get() == signal.SIGHUP:
        pass
