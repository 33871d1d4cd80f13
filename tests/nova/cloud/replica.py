"""scheduler-nova as an image starts it: through a link named nova-scheduler, with no arguments."""

import contextlib
import urllib.error
import urllib.request

import psutil

from tests.support.processes import NotifySocket, Process, script, write_config
from tests.support.servers import LOOPBACK


class Replica(Process):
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
        self._notify = NotifySocket()
        env = {"HOME": self.home, "NOTIFY_SOCKET": self._notify.path}
        super().__init__([link], self.home / "log", env)

    @property
    def bridge(self):
        (child,) = psutil.Process(self.pid).children()
        return child

    def is_ready(self):
        return "READY=1" in self._notify.lines

    def close(self):
        super().close()
        self._notify.close()

    def _spawn(self):
        self._notify.lines.clear()
        super()._spawn()


def health(port):
    """What /healthz says, or None if nothing listens."""
    with contextlib.suppress(urllib.error.URLError):
        try:
            return urllib.request.urlopen(f"http://{LOOPBACK}:{port}/healthz").read().decode()
        except urllib.error.HTTPError as unhealthy:
            return f"{unhealthy.code} {unhealthy.read().decode()}"
    return None
