"""Child processes with a log, and the project's own daemons run as systemd would run them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from tests.support.waiting import DEADLINE, wait_until


def script(name):
    """The path of a command that is installed beside this Python."""
    return Path(sys.executable).with_name(name)


def program(name, release=None):
    """The words that run a command of this checkout, or of another release."""
    return release.program(name) if release else [script(name)]


def write_config(path, *layers):
    """Write {section: {option: value}} layers as one file. Later layers win.

    A list is joined by commas, a tuple repeats the option, and None leaves it out.
    """
    sections = {}
    for layer in layers:
        for section, options in layer.items():
            sections.setdefault(section, {}).update(options)
    lines = []
    for section, options in sections.items():
        lines.append(f"[{section}]")
        for name, value in options.items():
            for item in value if isinstance(value, tuple) else [value]:
                if item is not None:
                    text = ",".join(map(str, item)) if isinstance(item, list) else item
                    lines.append(f"{name} = {text}")
    path.write_text("\n".join(lines) + "\n")
    return path


class Process:
    """A command that can be started, ended and started again. Its output goes to one log."""

    stop_signal = signal.SIGTERM

    def __init__(self, command, log_path, env=None, **popen_options):
        self.command = [str(word) for word in command]
        self.log_path = Path(log_path)
        self.env = dict(env or {})
        self._popen_options = {"stdin": subprocess.DEVNULL} | popen_options
        self._child = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info):
        self.close()

    @property
    def pid(self):
        return self._child.pid

    @property
    def is_running(self):
        return self._child is not None and self._child.poll() is None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def is_ready(self):
        return True

    def start(self, *, wait=True):
        """Start the command, unless it is running."""
        if not self.is_running:
            self._spawn()
        if wait:
            self.wait_ready()
        return self

    def wait_ready(self):
        self._wait_for(self.is_ready, "readiness", timeout=3 * DEADLINE)

    def wait_for_log(self, text):
        self._wait_for(lambda: text in self.log, f"{text!r} in the log")

    def wait_exit(self):
        return self._child.wait(DEADLINE)

    def send_signal(self, number):
        self._child.send_signal(number)

    def stop(self):
        """Ask the command to end, and return its exit status."""
        self.send_signal(self.stop_signal)
        return self.wait_exit()

    def kill(self):
        """End the command and all its children with no warning."""
        if not self.is_running:
            return
        # Frozen first, so that it forks no more children.
        self.send_signal(signal.SIGSTOP)
        children = psutil.Process(self.pid).children(recursive=True)
        for process in [*children, self._child]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait_exit()
        wait_until(lambda: not any(map(is_alive, children)), "the children's end")

    def restart(self):
        self.stop()
        return self.start()

    def close(self):
        self.kill()

    def _spawn(self):
        with self.log_path.open("ab") as log:
            self._child = subprocess.Popen(
                self.command,
                env=os.environ | {name: str(value) for name, value in self.env.items()},
                stdout=log,
                stderr=subprocess.STDOUT,
                **self._popen_options,
            )

    def _wait_for(self, condition, what, timeout=DEADLINE):
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: condition() or not self.is_running, timeout=timeout)
        if not condition():
            state = "still runs" if self.is_running else f"exited with {self._child.returncode}"
            raise RuntimeError(f"no {what}: {self.command[0]} {state}\n{self.log[-5000:]}")


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def hurry_descendants():
    """Gives all descendants the priority of this process, which only root may do.

    A worker counts the room at the lowest priority, which beside other tests takes many minutes.
    """
    own = psutil.Process()
    for process in own.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.nice(own.nice())


class NotifySocket:
    """The socket on which systemd hears a service's READY=1, WATCHDOG=1 and the like."""

    def __init__(self):
        # Not under the test's directory, whose path may be too long for a socket.
        self._directory = tempfile.TemporaryDirectory(prefix="notify-")
        self.path = str(Path(self._directory.name, "socket"))
        self.lines = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self.path)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def close(self):
        if self._listener.is_alive():
            self._socket.sendto(b"", self.path)
            self._listener.join()
        self._socket.close()
        self._directory.cleanup()

    def _listen(self):
        while message := self._socket.recv(4096):
            self.lines.extend(message.decode().splitlines())


class Service(Process):
    """A command that is ready when it says READY=1."""

    def __init__(self, command, log_path, env=None, **popen_options):
        self._notify = NotifySocket()
        env = {"NOTIFY_SOCKET": self._notify.path, **(env or {})}
        super().__init__(command, log_path, env, **popen_options)

    @property
    def notifications(self):
        """What the command has told systemd since it was last started."""
        return list(self._notify.lines)

    def is_ready(self):
        return "READY=1" in self.notifications

    def close(self):
        super().close()
        self._notify.close()

    def _spawn(self):
        self._notify.lines.clear()
        super()._spawn()


class Daemon(Service):
    """One of the project's commands on a config file of its own."""

    def __init__(
        self,
        command,
        directory,
        transport_url,
        config=None,
        *,
        args=(),
        env=None,
        release=None,
        **popen_options,
    ):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.config_path = self.directory / f"{command}.conf"
        self._layers = [
            {
                "DEFAULT": {
                    "transport_url": transport_url,
                    "host": self.directory.name,
                    "state_path": self.directory,
                },
                "host_cache": {"warmup_time": 0},
            }
        ]
        self.configure(config or {})
        super().__init__(
            [*program(command, release), *args, "--config-file", self.config_path],
            self.directory / f"{command}.log",
            env,
            **popen_options,
        )

    def configure(self, config):
        """Lay more options over the config file."""
        self._layers.append(config)
        write_config(self.config_path, *self._layers)

    def reload(self, config):
        self.configure(config)
        self.send_signal(signal.SIGHUP)
