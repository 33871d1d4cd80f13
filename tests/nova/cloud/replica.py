"""scheduler-nova as an image starts it: through a link named nova-scheduler, with no arguments."""

import contextlib
import urllib.error
import urllib.request

import psutil

from tests.support.processes import Service, script, write_config
from tests.support.servers import LOOPBACK


class Replica(Service):
    """Its only file is a nova.conf in its home directory, which is one place where Nova looks."""

    def __init__(self, cloud, host, *config):
        self.home = cloud.directory / host
        (self.home / ".nova").mkdir(parents=True)
        own = {"DEFAULT": {"host": host}}
        self.conf_path = write_config(
            self.home / ".nova/nova.conf", *cloud.conf_layers, own, *config
        )
        link = self.home / "nova-scheduler"
        link.symlink_to(script("scheduler-nova"))
        super().__init__([link], self.home / "log", {"HOME": self.home})

    @property
    def bridge(self):
        (child,) = psutil.Process(self.pid).children()
        return child


def health(port):
    """What /healthz says, or None if nothing listens."""
    with contextlib.suppress(urllib.error.URLError):
        try:
            return urllib.request.urlopen(f"http://{LOOPBACK}:{port}/healthz").read().decode()
        except urllib.error.HTTPError as unhealthy:
            return f"{unhealthy.code} {unhealthy.read().decode()}"
    return None
