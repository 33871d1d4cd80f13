"""scheduler-nova-bridge: publishes the hosts and aggregates of a Nova cloud."""

import signal
import sys
import threading

from oslo_log import log

from scheduler_worker import conf as config
from scheduler_worker.client import Publisher
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.openstack.nova_runtime import load_nova
from scheduler_worker.rpc import transport
from scheduler_worker.service import systemd


def main() -> int:
    try:
        _run()
    except ConfigError as error:
        print(f"scheduler-nova-bridge: {error}", file=sys.stderr)
        return 1
    return 0


def _run() -> None:
    conf = config.load(sys.argv[1:], transport.check_config)
    load_nova(conf, needs_database=True)
    log.setup(conf, "scheduler-nova-bridge")
    from scheduler_worker.openstack.bridge.bridge import Bridge  # only now can Nova be imported

    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    # Cells and hosts are followed as they change, so there is nothing to reload.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    Bridge(conf, Publisher(conf)).start()
    systemd.notify("READY=1")
    stopping.wait()
