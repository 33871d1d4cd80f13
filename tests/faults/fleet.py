"""The hosts of a fault run, which obey every reply, and the audit of those replies."""

import contextlib
import dataclasses
import datetime
import threading
import time
from collections import Counter

from scheduler_worker.model.errors import SchedulerUnavailable
from tests.support.builders import report

RACKS = {f"host-{number}": f"rack-{number % 4}" for number in range(12)}
GIGABYTES_PER_HOST = 8
GIGABYTES = len(RACKS) * GIGABYTES_PER_HOST


@dataclasses.dataclass(frozen=True)
class Placed:
    uuid: str
    host: str
    gigabytes: int
    group: object = None


class Fleet:
    def __init__(self, publisher, describes_instances=False):
        # Each reply as (+1, placed), and each end of an instance as (-1, placed), in order.
        self.history = []
        self._publisher = publisher
        self._describes_instances = describes_instances
        self._running = {host: {} for host in RACKS}
        # When each instance that is being built will run.
        self._building = {}
        # The seconds by which each host's clock is fast, and the most by which any has been.
        self._clock_errors = dict.fromkeys(RACKS, 0)
        self._fastest = 0
        self.disabled = set()
        # These hosts send no reports, and keep their instances.
        self.powered_off = set()
        self._lock = threading.Lock()

    def promise(self, placements):
        self.history.extend([(+1, placed) for placed in placements])

    def build(self, placed, seconds=0):
        """The instance is in each report that is measured `seconds` from now or later."""
        with self._lock:
            self._building[placed] = time.monotonic() + seconds
        self.publish([placed.host])

    def remove(self, placed):
        """The history hears first, as it does last of a reply, so it never sees a false overlap."""
        self.history.append((-1, placed))
        with self._lock:
            self._building.pop(placed, None)
            self._running[placed.host].pop(placed.uuid, None)
        self.publish([placed.host])

    def step_clocks(self, hosts, seconds):
        with self._lock:
            for host in hosts:
                self._clock_errors[host] += seconds
            self._fastest = max(self._fastest, *self._clock_errors.values())
        self.publish(hosts)

    def catch_clocks_up(self):
        """No report from now on looks older than an earlier one."""
        with self._lock:
            self._clock_errors = dict.fromkeys(RACKS, self._fastest)

    def publish(self, hosts=tuple(RACKS)):
        """Callers race to send their reports, so these arrive out of order, or are lost."""
        with self._lock:
            self._finish_builds()
            reports = [self._measure(host) for host in hosts if host not in self.powered_off]
        with contextlib.suppress(SchedulerUnavailable):
            self._publisher.publish(reports)

    def running_on(self, hosts):
        """The UUIDs of their instances."""
        with self._lock:
            return {uuid for host in hosts for uuid in self._running[host]}

    def promised(self):
        """The instances that have been placed and have not ended, whether or not they run yet."""
        counts = Counter()
        for sign, placed in self.history:
            counts[placed] += sign
        return list(+counts)

    def free_gigabytes(self):
        taken = sum(sign * placed.gigabytes for sign, placed in self.history)
        return GIGABYTES - taken

    def _finish_builds(self):
        now = time.monotonic()
        for placed in [placed for placed, due in self._building.items() if due <= now]:
            del self._building[placed]
            self._running[placed.host][placed.uuid] = placed

    def _measure(self, host):
        clock = time.time() + self._clock_errors[host]
        return report(
            host,
            timestamp=datetime.datetime.fromtimestamp(clock, datetime.UTC).isoformat(),
            memory_mb=1024 * GIGABYTES_PER_HOST,
            memory_mb_used=1024 * sum(each.gigabytes for each in self._running[host].values()),
            enabled=host not in self.disabled,
            instances=list(map(self._entry, self._running[host].values())),
            labels={"rack": RACKS[host]},
        )

    def _entry(self, placed):
        if not self._describes_instances:
            return placed.uuid
        return {"uuid": placed.uuid, "request": {"vcpus": 1, "memory_mb": 1024 * placed.gigabytes}}


def reserve_violations(history):
    """Name each reply that left less free than one host has. Some host could not then fail."""
    free = GIGABYTES
    for sign, placed in history:
        free -= sign * placed.gigabytes
        if sign > 0 and free < GIGABYTES_PER_HOST:
            yield f"{placed} leaves only {free} GB for a host to fail"


def violations(history):
    """Replay the history, and name each reply that overbooked a host or broke a group's rule."""
    hosts, members = {}, {}
    for sign, placed in history:
        gigabytes = hosts.setdefault(placed.host, Counter())
        gigabytes[placed.uuid] += sign * placed.gigabytes
        if sign > 0 and gigabytes.total() > GIGABYTES_PER_HOST:
            yield f"{placed} overbooks its host, which has {dict(+gigabytes)}"
        if group := placed.group:
            places = members.setdefault(group.id, Counter())
            places[RACKS[placed.host] if group.scope else placed.host] += sign
            occupied = (+places).values()
            spread = len(occupied) if group.policy == "affinity" else max(occupied, default=0)
            if sign > 0 and spread > 1:
                yield f"{placed} breaks its group's rule"
