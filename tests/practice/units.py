"""Runs the shipped systemd units in a folder that stands for `/`, with no systemd."""

import contextlib
import re
import shlex
import signal

from tests.support.processes import Process, Service, script
from tests.support.systemd import command_of


class Refused(Exception):
    """A command of the operator's has failed, for this reason."""


class Units(contextlib.ExitStack):
    def __init__(self, root, nova_scheduler):
        super().__init__()
        self._root = root
        self._processes = {
            "nova-scheduler": nova_scheduler,
            "scheduler-nova": Service([], root / "nova/scheduler-nova.log", process_group=0),
            "scheduler-relieve": Process([], root / "nova/scheduler-relieve.log"),
        }
        for process in self._processes.values():
            self.callback(process.close)

    def start(self, unit):
        process = self._process(unit)
        if process is not self._processes["nova-scheduler"]:
            self._read_unit_file(unit.removesuffix(".service"), process)
        failure = Refused(f"{unit} has failed. See: journalctl --unit {unit}")
        try:
            process.start()
        except RuntimeError:
            raise failure from None
        if process is self._processes["scheduler-relieve"] and process.wait_exit():
            raise failure

    def stop(self, unit):
        if (process := self._process(unit)).is_running:
            process.stop()

    def restart(self, unit):
        self.stop(unit)
        self.start(unit)

    def reload(self, unit):
        if not (process := self._process(unit)).is_running:
            raise Refused(f"{unit} is not running.")
        process.send_signal(signal.SIGHUP)

    def stop_all(self):
        for unit in self._processes:
            self.stop(unit)

    def is_active(self, unit):
        return self._process(unit).is_running

    def log(self, unit):
        return self._process(unit).log

    def _process(self, unit):
        if process := self._processes.get(unit.removesuffix(".service")):
            return process
        raise Refused(f"The practice cloud has no {unit}, only {', '.join(self._processes)}.")

    def _read_unit_file(self, unit, process):
        """Give the process its unit's command and variables, and those of /etc/default."""
        own = {}
        with contextlib.suppress(FileNotFoundError):
            text = (self._root / "etc/default" / unit).read_text()
            for name, value in re.findall(r"^(\w+)=(.*)$", text, re.M):
                own[name] = " ".join(shlex.split(value))
        (program, *words), variables = command_of(unit, own)
        words = [f"{self._root}{word}" if word.startswith("/etc/") else word for word in words]
        process.command = [str(script(program)), *words]
        process.env |= variables
