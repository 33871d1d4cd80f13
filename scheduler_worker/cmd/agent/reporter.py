"""When to measure and when to publish."""

import datetime
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from scheduler_worker.client import InvalidRequest, Publisher, SchedulerUnavailable
from scheduler_worker.cmd.agent.background import in_background
from scheduler_worker.cmd.agent.disks import DiskGauge
from scheduler_worker.cmd.agent.hypervisor import HypervisorUnreachable, read_hypervisor
from scheduler_worker.cmd.agent.machine import read_machine
from scheduler_worker.cmd.agent.report import build_report
from scheduler_worker.cmd.agent.settings import AgentSettings

LOG = logging.getLogger(__name__)

Report = dict[str, Any]

# How long a measurement may take. It is well under the time that systemd's watchdog allows.
PATIENCE_SECONDS = 30


def measure(settings: AgentSettings, gauge: DiskGauge | None = None) -> Report:
    hypervisor = read_hypervisor(settings.libvirt_uri, gauge) if settings.libvirt_uri else None
    return build_report(settings, read_machine(settings.instances_path), hypervisor)


class Reporter:
    """Publishes a report when it differs from the last, when one is due, and when asked."""

    def __init__(
        self,
        settings: AgentSettings,
        publisher: Publisher,
        on_resync: Callable[[], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.settings = settings
        self._publisher = publisher
        self._on_resync = on_resync
        self._clock = clock
        self._is_listening = False
        self._gauge = DiskGauge()
        self._measuring: Future[Report] | None = None
        self._measured: Report = {}
        self._published: Report | None = None
        self._published_at = -math.inf
        self._troubles: dict[str, str | None] = {}

    def poll(self, *, was_asked: bool = False) -> None:
        # Taken first, so that the report is at least as recent as it claims to be.
        timestamp = datetime.datetime.now(datetime.UTC)
        report = self._measure()
        is_due = self._clock() - self._published_at >= self.settings.report_interval
        if report == self._published and not is_due and not was_asked:
            return
        # Until this one is out, every poll tries again.
        self._published = None
        try:
            if not self._is_listening:
                self._publisher.on_resync(self._on_resync, name=self.settings.host)
                self._is_listening = True
            self._publisher.publish(report | {"timestamp": timestamp})
        except (InvalidRequest, SchedulerUnavailable) as error:
            self._note("publish", str(error))
        else:
            self._published, self._published_at = report, self._clock()
            self._note("publish", None)

    def _measure(self) -> Report:
        try:
            self._measured = self._measure_in_time()
        except (HypervisorUnreachable, OSError) as error:
            self._note("measure", str(error))
            # The guests may well be running, so the last figures and instances stand.
            reason = f"the agent cannot measure this host: {error}"
            disabled = {"host": self.settings.host, "enabled": False, "disabled_reason": reason}
            return self._measured | disabled
        self._note("measure", None)
        return self._measured

    def _measure_in_time(self) -> Report:
        """A measurement that ends late is out of date, so it is dropped and another is taken."""
        if self._measuring is None or self._measuring.done():
            self._measuring = in_background(lambda: measure(self.settings, self._gauge))
            if wait([self._measuring], PATIENCE_SECONDS).done:
                return self._measuring.result()
        raise TimeoutError("libvirt or the file system of instances_path does not answer")

    def _note(self, job: str, trouble: str | None) -> None:
        """Log the start and the end of a trouble, not every poll in between."""
        if trouble != self._troubles.get(job):
            if trouble:
                LOG.warning("Cannot %s, and will keep trying: %s", job, trouble)
            else:
                LOG.info("Able to %s again", job)
        self._troubles[job] = trouble
