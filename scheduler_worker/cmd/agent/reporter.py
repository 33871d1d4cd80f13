"""Measures the host, and decides whether to publish a report."""

import datetime
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from scheduler_worker.client import InvalidRequest, Publisher, SchedulerUnavailable
from scheduler_worker.cmd.agent.background import in_background
from scheduler_worker.cmd.agent.disks import DiskUsageReader
from scheduler_worker.cmd.agent.hypervisor import HypervisorUnreachable, read_hypervisor
from scheduler_worker.cmd.agent.load import LoadMeter, read_counters
from scheduler_worker.cmd.agent.machine import read_machine
from scheduler_worker.cmd.agent.report import build_report
from scheduler_worker.cmd.agent.settings import AgentSettings, libvirt_is_unread

LOG = logging.getLogger(__name__)

Report = dict[str, Any]

# This limit on one measurement is well under the time that systemd's watchdog allows.
MEASURE_TIMEOUT_SECONDS = 30


def measure(
    settings: AgentSettings,
    disk_reader: DiskUsageReader | None = None,
    meter: LoadMeter | None = None,
) -> Report:
    """Returns the report without its load. The `meter` is given the CPU times for that."""
    hypervisor = (
        read_hypervisor(settings.libvirt_uri, disk_reader) if settings.libvirt_uri else None
    )
    if meter:
        meter.add(
            read_counters(hypervisor.cpu_seconds if hypervisor else {}), settings.average_over
        )
    machine = read_machine(settings.instances_path)
    # libvirt may have been installed since the agent started.
    if settings.assumes_no_libvirt and machine.sign_of_libvirt:
        raise HypervisorUnreachable(libvirt_is_unread(f"{machine.sign_of_libvirt} exists"))
    return build_report(settings, machine, hypervisor)


class Reporter:
    """Publishes a report when it differs from the last, when one is due, or on request.

    `on_resync` is called on another thread when a worker asks all hosts to report.
    """

    def __init__(
        self,
        settings: AgentSettings,
        publisher: Publisher,
        on_resync: Callable[[], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings = settings
        self._publisher = publisher
        self._on_resync = on_resync
        self._clock = clock
        self._is_listening = False
        self._disk_reader = DiskUsageReader()
        self._meter = LoadMeter()
        self._measuring: Future[Report] | None = None
        self._measured: Report = {}
        self._published: Report | None = None
        self._published_at = -math.inf
        self._errors: dict[str, str | None] = {}

    @property
    def poll_interval(self) -> float:
        """The seconds that the caller should leave between two calls of `poll`."""
        return min(self._settings.poll_interval, self._settings.report_interval)

    def reload(self, settings: AgentSettings) -> None:
        """Uses these settings from the next poll on."""
        self._settings = settings

    def poll(self, *, force: bool = False) -> None:
        """Measures the host once. With `force`, even an unchanged report is published."""
        # The time is read first, so that the report is at least as recent as it claims to be.
        timestamp = datetime.datetime.now(datetime.UTC)
        report = self._measure()
        is_due = self._clock() - self._published_at >= self._settings.report_interval
        if report == self._published and not is_due and not force:
            return
        # Forgetting the last report makes every poll try again until one is published.
        self._published = None
        try:
            if not self._is_listening:
                self._publisher.on_resync(self._on_resync, name=self._settings.host)
                self._is_listening = True
            self._publisher.publish(report | {"timestamp": timestamp} | self._load())
        except (InvalidRequest, SchedulerUnavailable) as error:
            self._log_change("publish", str(error))
        else:
            self._published, self._published_at = report, self._clock()
            self._log_change("publish", None)

    def _load(self) -> Report:
        """Load is never the same twice, so it only goes with a report that is sent anyway."""
        load = None if self._errors["measure"] else self._meter.load(self._settings)
        return {"load": load} if load else {}

    def _measure(self) -> Report:
        try:
            self._measured = self._measure_with_timeout()
        except (HypervisorUnreachable, OSError) as error:
            self._log_change("measure", str(error))
            # The guests may still be running, so the host is disabled but keeps its last usage.
            reason = f"the agent cannot measure this host: {error}"
            disabled = {"host": self._settings.host, "enabled": False, "disabled_reason": reason}
            return self._measured | disabled
        self._log_change("measure", None)
        return self._measured

    def _measure_with_timeout(self) -> Report:
        """Raises TimeoutError if this measurement takes too long, or an earlier one still hangs.

        The result of a late measurement is out of date, so it is never used.
        """
        if self._measuring is None or self._measuring.done():
            self._measuring = in_background(
                lambda: measure(self._settings, self._disk_reader, self._meter)
            )
            if wait([self._measuring], MEASURE_TIMEOUT_SECONDS).done:
                return self._measuring.result()
        raise TimeoutError("libvirt or the file system of instances_path does not answer")

    def _log_change(self, job: str, error: str | None) -> None:
        """Logs when a job's error appears, changes or clears, and not at every poll."""
        if error != self._errors.get(job):
            if error:
                LOG.warning("Cannot %s, and will keep trying: %s", job, error)
            else:
                LOG.info("Able to %s again", job)
        self._errors[job] = error
