"""Runs a case in a process of its own, and measures that process and the worker."""

import contextlib
import ctypes
import logging
import os
import re
import resource
import select
import shlex
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.bus import processes
from benchmarks.cases import CASES, Command, name_of
from benchmarks.scene import Scene
from tests.support.processes import script

_SAMPLE_SECONDS = 0.01
_QUIET_PERCENT = 10
_libc = ctypes.CDLL(None)


class Run(NamedTuple):
    """The start and end are on the monotonic clock, which all processes share."""

    start: float
    end: float
    own_cpu: float
    worker_cpu: float


class CaseFailed(Exception):
    pass


class OutOfTime(Exception):
    pass


def cpu_seconds(pid):
    """psutil counts in hundredths of a second, which is longer than most calls take."""
    clock = ctypes.c_int()
    if error := _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


class Runner(contextlib.ExitStack):
    """`run` runs the case once. The memory figures are the peaks of all runs, in bytes."""

    def __init__(self, case, scene, worker, limit, is_remote):
        super().__init__()
        self._is_remote = is_remote
        self.case, self.scene, self._worker, self._limit = case, scene, worker, limit
        self._worker_at_first = worker.memory_info().rss
        self.own_memory = self.worker_rise = 0

    def _watch(self, pid, is_over):
        """`is_over` waits for at most the seconds that it is given."""
        if self._is_remote:
            # Sampling its memory would hold up the probe, which is a thread of this process.
            _use_only_idle_cpus(pid)
            if is_over(self._limit):
                return
            raise OutOfTime
        deadline = time.monotonic() + self._limit
        while time.monotonic() < deadline:
            self.own_memory = max(self.own_memory, _peak_memory(pid))
            rise = self._worker.memory_info().rss - self._worker_at_first
            self.worker_rise = max(self.worker_rise, rise)
            if is_over(_SAMPLE_SECONDS):
                return
        raise OutOfTime


class CommandRunner(Runner):
    def run(self):
        case, scene = self.case, self.scene
        case.before(scene)
        arguments = case.arguments.format(instances=" ".join(scene.instances))
        words = ["--config-file", scene.config, *shlex.split(f"{case.subject} {arguments}")]
        out, err = scene.folder / "stdout", scene.folder / "stderr"
        start, own, workers = time.monotonic(), _children_cpu(), cpu_seconds(self._worker.pid)
        with out.open("w") as stdout, err.open("w") as stderr:
            command = subprocess.Popen(
                [script("scheduler-manage"), *words],
                cwd=scene.folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        try:
            self._watch(command.pid, lambda seconds: _has_ended(command, seconds))
        finally:
            command.kill()
            command.wait()
        workers = cpu_seconds(self._worker.pid) - workers
        run = Run(start, time.monotonic(), _children_cpu() - own, workers)
        self._check(command.returncode, out.read_text(), err.read_text())
        case.after(scene)
        return run

    def _check(self, status, out, err):
        is_expected = status == 0 or (status == 1 and self.case.may_say_no)
        if not (is_expected and re.search(self.case.prints, out)):
            raise CaseFailed(f"exit status {status}, output {out[-300:]!r}, errors {err[-600:]!r}")


class CallRunner(Runner):
    """The caller's process lasts for all runs, so that its imports are not counted."""

    def __enter__(self):
        self._pipe, theirs = processes.Pipe()
        arguments = CASES.index(self.case), self.scene.address, self._worker.pid, theirs
        self._caller = processes.Process(target=_call_when_asked, args=arguments, daemon=True)
        self._caller.start()
        theirs.close()
        self.callback(self._caller.join)
        self.callback(self._caller.kill)
        return self

    def run(self):
        self._pipe.send("go")
        self._receive()
        self._watch(self._caller.pid, self._pipe.poll)
        run = self._receive()
        self._receive()
        return run

    def _receive(self):
        if isinstance(message := self._pipe.recv(), CaseFailed):
            raise message
        return message


def wait_for_quiet(worker):
    """The worker may go on with what a killed case asked, and the next case must not pay for it."""
    while worker.cpu_percent(interval=0.3) > _QUIET_PERCENT:
        pass


def _use_only_idle_cpus(pid):
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))


def runner_for(case, scene, worker, limit, is_remote=False):
    """A case that `is_remote` takes no CPU from the other programs, as if on another machine."""
    kind = CommandRunner if isinstance(case, Command) else CallRunner
    return kind(case, scene, worker, limit, is_remote)


def _call_when_asked(index, address, worker_pid, pipe):
    logging.getLogger("oslo.messaging").setLevel(logging.ERROR)  # its advice on queue types
    case, scene = CASES[index], Scene(*address)
    # The first call opens the connection, which a program does only once.
    scene.client.status()
    while pipe.recv():
        try:
            case.before(scene)
            pipe.send("prepared")
            start, own, workers = time.monotonic(), time.process_time(), cpu_seconds(worker_pid)
            if not (answer := case.act(scene)):
                raise CaseFailed(f"{name_of(case)} gave {answer!r}")
            own, workers = time.process_time() - own, cpu_seconds(worker_pid) - workers
            pipe.send(Run(start, time.monotonic(), own, workers))
            case.after(scene)
            pipe.send("tidied")
        except Exception as error:
            pipe.send(CaseFailed(repr(error)))


def _has_ended(command, seconds):
    with open(os.pidfd_open(command.pid), "rb") as ending:
        return bool(select.select([ending], [], [], seconds)[0])


def _peak_memory(pid):
    """Unlike psutil's figure, this has any peak between two samples. It is 0 after the end."""
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) << 10 if peak else 0


def _children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
