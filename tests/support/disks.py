"""A really small file system, which nothing outside the test can see or is left with."""

from pathlib import Path

from tests.support.processes import Process
from tests.support.servers import NotInstalled, find_program


class SmallDisk(Process):
    """A tmpfs in a mount namespace of its own, which ends with this process."""

    def __init__(self, mount_point, megabytes):
        mount_point.mkdir()
        self.mount_point = mount_point
        script = f'mount -t tmpfs -o size={megabytes}m small "$0" && echo ready && exec sleep 1h'
        command = [find_program("unshare"), "--mount", "sh", "-c", script, mount_point]
        super().__init__(command, mount_point.with_suffix(".log"))

    def is_ready(self):
        if not self.is_running:
            raise NotInstalled(f"only root can mount a small disk: {self.log}")
        return "ready" in self.log

    @property
    def entering(self):
        """The words to put before a command, for it to find the disk at `mount_point`."""
        return [find_program("nsenter"), "--mount", f"--target={self.pid}", "--wd"]

    @property
    def from_outside(self):
        """Where other processes find its files. SQLite cannot open them by this path."""
        return Path(f"/proc/{self.pid}/root{self.mount_point}")
