"""Keeps the metric of each flavor's room up to date, without holding up a call.

Counting can take seconds, and a thread would share the interpreter with the calls. So a child
process of the lowest priority counts, on an export that is sent to it a few hosts at a time.
"""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

import msgspec
from oslo_config import cfg
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from scheduler_worker import conf as config
from scheduler_worker.cmd.worker.assembly import Assembly
from scheduler_worker.cmd.worker.periodic import ROUND_SECONDS, PeriodicTask
from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.model.text import how_it_ended
from scheduler_worker.service.monitoring.metrics import PREFIX

Room = dict[str, dict[str, int]]

# After a count there is a pause of so many times its length, which limits its share of a CPU.
_PAUSE_FACTOR = 20
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10, 900
_LONGEST_COUNT_SECONDS = 1800
# A part of this size is written in a fraction of a millisecond. Calls run in the nap after it.
_PART_BYTES, _NAP_SECONDS = 8_000, 0.001
_LOWEST_PRIORITY = 19


class RoomTask(PeriodicTask, Collector):
    def __init__(
        self, assembly: Assembly, conf: Callable[[], cfg.ConfigOpts], is_warm: threading.Event
    ) -> None:
        super().__init__()
        self._assembly, self._conf, self._is_warm = assembly, conf, is_warm
        self._room: Room = {}
        self._room_as_of = self._due_at = 0.0
        self._is_failing = False
        # A reload replaces this object, and the room is then counted again at once.
        self._counted_under: cfg.ConfigOpts | None = None
        self._child: subprocess.Popen[bytes] | None = None
        assembly.journal.metrics.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        if not self._conf().capacity.flavors_file:
            return
        room = GaugeMetricFamily(
            f"{PREFIX}_room_instances",
            "How many more instances of a flavor fit in a zone, besides holds and the reserve.",
            labels=["flavor", "zone"],
        )
        for flavor, zones in self._room.items():
            for zone, count in zones.items():
                room.add_metric([flavor, zone], count)
        yield room
        if self._room:
            age = time.monotonic() - self._room_as_of
            yield GaugeMetricFamily(f"{PREFIX}_room_age_seconds", "The age of that count.", age)
        meaning = "1 if the last count of the flavors' room failed."
        yield GaugeMetricFamily(f"{PREFIX}_room_count_failing", meaning, self._is_failing)

    def stop(self, timeout: float) -> bool:
        self._stopping.set()
        if child := self._child:
            child.kill()
        return super().stop(timeout)

    def _do_round(self) -> float:
        conf, began_at = self._conf(), time.monotonic()
        has_hosts = self._is_warm.is_set() and self._assembly.scheduler.status()["hosts"]
        is_due = began_at >= self._due_at or conf is not self._counted_under
        if not (conf.capacity.flavors_file and conf.prometheus.listen and has_hosts):
            self._room, self._counted_under = {}, None
        elif is_due:
            self._try_to_count(conf)
            pause = _PAUSE_FACTOR * (time.monotonic() - began_at)
            pause = min(max(pause, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            self._due_at, self._counted_under = time.monotonic() + pause, conf
        return ROUND_SECONDS

    def _try_to_count(self, conf: cfg.ConfigOpts) -> None:
        began_at = time.monotonic()
        try:
            self._room, self._room_as_of, self._is_failing = self._count(conf), began_at, False
        except (SchedulerError, OSError, subprocess.TimeoutExpired) as error:
            # An old figure would pass for a present one, so none is given.
            self._room, self._is_failing = {}, True
            if not self._stopping.is_set():
                message = "Cannot count the room of [capacity] flavors_file: %s"
                self._throttle.warn("count", message, error)

    def _count(self, conf: cfg.ConfigOpts) -> Room:
        # With -P, a package in the working directory cannot take the place of ours.
        module = "scheduler_worker.cmd.room_counter"
        command = [sys.executable, "-P", "-m", module, *config.file_arguments(conf)]
        pipe = subprocess.PIPE
        self._child = child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        with child:
            try:
                _keep_out_of_the_way(child.pid)
                self._send_export(child)
                out, err = child.communicate(timeout=_LONGEST_COUNT_SECONDS)
            finally:
                child.kill()
        if child.returncode:
            last_words = err.decode(errors="replace").strip().rpartition("\n")[2]
            raise SchedulerError(last_words or f"its process {how_it_ended(child.returncode)}")
        return msgspec.json.decode(out.rpartition(b"\n")[2], type=Room)

    def _send_export(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stdin
        # If the child has given up, its last words will say why.
        with contextlib.suppress(BrokenPipeError):
            for part in self._assembly.exports.parts(_PART_BYTES):
                child.stdin.write(part + b"\n")
                child.stdin.flush()
                if self._stopping.wait(_NAP_SECONDS):
                    raise SchedulerError("the worker is stopping")


def _keep_out_of_the_way(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, _LOWEST_PRIORITY)
        # The child would inherit the one CPU that the worker's threads keep to.
        os.sched_setaffinity(pid, os.sched_getaffinity(os.getpid()))
