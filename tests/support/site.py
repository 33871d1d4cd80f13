"""Embedded workers, callers and hosts on a real broker."""

import json

import kombu

from scheduler_worker import conf
from scheduler_worker.client import Client, Publisher
from scheduler_worker.cmd.worker.daemon import Worker
from tests.support.processes import write_config

SMALL = {"vcpus": 1, "memory_mb": 1024}
AS_JSON = {"content_type": "application/json", "content_encoding": "utf-8"}


class Site:
    """Workers, callers and hosts that share a broker and, unless told otherwise, a ledger."""

    def __init__(self, transport_url, state_path, stack):
        self.url = transport_url
        self._stack = stack
        self._config_path = state_path / "site.conf"
        self.options = {
            "DEFAULT": {"transport_url": transport_url, "state_path": state_path},
            "host_cache": {"warmup_time": 0},
            "oslo_messaging_rabbit": {"rabbit_interval_max": 1},
        }

    def conf(self, **sections):
        path = write_config(self._config_path, self.options, sections)
        return conf.load(["--config-file", str(path)])

    def worker(self, wait=True, **sections):
        worker = Worker(self.conf(**sections))
        self._stack.callback(worker.stop)
        return worker.start(wait=wait)

    def client(self):
        return self._stack.enter_context(Client(self.conf()))

    def hosts(self, *reports):
        """They report only when asked, and the list that is returned may be changed."""
        publisher, fleet = self.publisher(), list(reports)
        publisher.on_resync(lambda: publisher.publish(fleet))
        return fleet

    def publisher(self):
        return self._stack.enter_context(Publisher(self.conf()))

    def channel(self):
        connection = kombu.Connection(self.url.replace("rabbit", "amqp", 1))
        return self._stack.enter_context(connection).channel()


def status(worker):
    return worker.describe().status


def envelope(method, version, arguments, **more):
    message = {"method": method, "version": version, "args": arguments, **more}
    return json.dumps({"oslo.version": "2.0", "oslo.message": json.dumps(message)})
