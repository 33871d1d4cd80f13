"""Turns the CPU times of the host and its guests into the `load` of a report."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import psutil

from scheduler_worker.cmd.agent.settings import AgentSettings

# An average over fewer seconds than this says little, unless the options ask for less.
_SHORTEST_SPAN = 30


class Counters(NamedTuple):
    """The seconds of CPU time that had been used by one moment."""

    at: float
    host: float
    guests: Mapping[str, float]


def read_counters(guests: Mapping[str, float]) -> Counters:
    # `user` and `nice` include the time in guests. A CPU that waits for a disk is not busy.
    times = psutil.cpu_times()
    busy = times.user + times.nice + times.system + times.irq + times.softirq + times.steal
    return Counters(time.monotonic(), busy, guests)


class LoadMeter:
    """Keeps the counters of the last minutes."""

    def __init__(self) -> None:
        self._samples: deque[Counters] = deque()

    def add(self, counters: Counters, average_over: float) -> None:
        self._samples.append(counters)
        while len(self._samples) > 2 and self._samples[1].at <= counters.at - average_over:
            self._samples.popleft()

    def load(self, settings: AgentSettings) -> dict[str, Any] | None:
        """Returns the averages, or None if the agent has only just started."""
        first, last = self._samples[0], self._samples[-1]
        if last.at - first.at < min(
            _SHORTEST_SPAN, settings.report_interval, settings.average_over
        ):
            return None
        guests = ((uuid, self._of_guest(uuid)) for uuid in self._recent_guests())
        return {
            "cpu": round(max(last.host - first.host, 0) / (last.at - first.at), 2),
            "instances": {uuid: round(cpus, 2) for uuid, cpus in guests if cpus is not None},
            # The agent keeps no earlier average, so heat counts from when a worker hears of it.
            "previous_cpu": 0,
        }

    def _recent_guests(self) -> list[str]:
        """A guest that has left is still part of the host's average, so it is reported too."""
        return sorted(set().union(*(each.guests for each in self._samples)))

    def _of_guest(self, uuid: str) -> float | None:
        """Averages over the time for which the guest has run here, since it last started."""
        seen = [(each.at, each.guests[uuid]) for each in self._samples if uuid in each.guests]
        restarts = [index for index in range(1, len(seen)) if seen[index][1] < seen[index - 1][1]]
        (start, used_then), (end, used_now) = seen[max(restarts, default=0)], seen[-1]
        return (used_now - used_then) / (end - start) if end > start else None
