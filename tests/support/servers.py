"""What private servers share: a free loopback port and a directory that goes with them."""

import abc
import glob
import os
import random
import shutil
import socket
import tempfile
from pathlib import Path

from tests.support.processes import Process

LOOPBACK = "127.0.0.1"
# Below the ports of outgoing connections, one of which could take ours during a restart.
_PORTS = range(16000, 32000)
_ports_given = set()


class NotInstalled(Exception):
    """A program that the test needs is not on this machine."""


class NotWanted(NotInstalled):
    """The program is an extra that this run was not given, so even CI may skip the test."""


def find_program(name, *folders):
    """Look in `folders`, which may be patterns, and then on PATH."""
    places = [match for folder in folders for match in sorted(glob.glob(folder), reverse=True)]
    path = shutil.which(name, path=os.pathsep.join([*places, *os.get_exec_path()]))
    if path is None:
        raise NotInstalled(f"{name} is not installed")
    return path


def free_port():
    for port in random.SystemRandom().sample(_PORTS, 200):
        if port not in _ports_given and _can_bind(port):
            _ports_given.add(port)
            return port
    raise RuntimeError("found no free port")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _can_bind(port):
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


class Server(Process, abc.ABC):
    """Keeps its port and data across `stop`, `kill` and `start`. `close` deletes the data."""

    def __init__(self):
        self.port = free_port()
        self.directory = Path(tempfile.mkdtemp(prefix=f"{type(self).__name__.lower()}-"))
        try:
            command, options = self.install()
        except BaseException:
            shutil.rmtree(self.directory)
            raise
        super().__init__(command, self.directory / "output.log", cwd=self.directory, **options)

    @abc.abstractmethod
    def install(self):
        """Fill the directory. Return the command, and further arguments for `Process`."""

    def close(self):
        super().close()
        shutil.rmtree(self.directory, ignore_errors=True)
