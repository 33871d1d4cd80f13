"""The Prometheus metrics. No label takes its value from a request or a host."""

from collections.abc import Iterator, Sequence

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from scheduler_worker.model.refusal import Step
from scheduler_worker.model.report import DISK_GB, HOST_STATES, MEMORY_MB, PCPU, VCPU
from scheduler_worker.model.request import Request
from scheduler_worker.planning.failover.status import ReserveStatus
from scheduler_worker.service.scheduler import Scheduler

PREFIX = "scheduler_worker"

_RESULTS = ("placed", "refused", "unavailable", "error")
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 60)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        self._seconds = Histogram(
            f"{PREFIX}_decision_seconds",
            "Time to decide and claim, waiting for the ledger and Placement included.",
            buckets=_BUCKETS,
            registry=registry,
        )
        decisions = Counter(
            f"{PREFIX}_decisions", "Requests by their result.", ["result"], registry=registry
        )
        self._decisions = {result: decisions.labels(result) for result in _RESULTS}
        self._refusals = Counter(
            f"{PREFIX}_refusals",
            "Refused requests by the step that removed the last hosts.",
            ["step"],
            registry=registry,
        )
        registry.register(_SchedulerState(scheduler))
        ProcessCollector(registry=registry)

    def decided(self, result: str, seconds: float) -> None:
        self._seconds.observe(seconds)
        self._decisions[result].inc()

    def refused(self, request: Request, steps: Sequence[Step], seconds: float) -> None:
        self.decided("refused", seconds)
        step = steps[-1].name if steps else "none"
        # A check is named after its resource class, and a flavor may make one up.
        if step in request.demand.resources and step not in (VCPU, PCPU, MEMORY_MB, DISK_GB):
            step = "other resource"
        self._refusals.labels(step).inc()


class _SchedulerState(Collector):
    """These metrics are worked out when Prometheus asks, so they cost a decision nothing."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        summary = scheduler.summary
        ages, stale_after = scheduler.clock() - summary.alive_at, summary.stale_after
        is_enabled = np.isfinite(ages)
        is_stale = is_enabled & (ages > stale_after)
        states = np.where(is_stale, HOST_STATES.index("stale"), summary.condition)
        hosts = GaugeMetricFamily(f"{PREFIX}_hosts", "Nodes in the cache.", labels=["state"])
        for number, state in enumerate(HOST_STATES):
            hosts.add_metric([state], int(np.count_nonzero(states == number)))
        yield hosts

        age = GaugeMetricFamily(
            f"{PREFIX}_report_age_seconds",
            "Time since the last report, over the enabled nodes.",
            labels=["of"],
        )
        if (known := ages[is_enabled]).size:
            for name, pick in ("newest", np.min), ("median", np.median), ("oldest", np.max):
                age.add_metric([name], float(pick(known)))
        yield age

        bridges = scheduler.bridges
        if bridges.are_expected:
            is_heard = not bridges.are_silent
            yield GaugeMetricFamily(f"{PREFIX}_bridge_up", "1 if a Nova bridge is heard.", is_heard)
        cells = GaugeMetricFamily(
            f"{PREFIX}_cell_silent", "1 for each cell that the bridge cannot read.", labels=["cell"]
        )
        for cell_uuid in sorted(bridges.silent_cells):
            cells.add_metric([cell_uuid], 1)
        yield cells

        slots = GaugeMetricFamily(f"{PREFIX}_hold_slots", "Slots of all holds.", labels=["state"])
        for state, count in zip(("free", "taken", "short"), summary.slots, strict=True):
            slots.add_metric([state], count)
        yield slots

        if reserve := scheduler.reserve.status:
            yield from _reserve_metrics(reserve)

        if load := scheduler.load_status():
            by_load = GaugeMetricFamily(
                f"{PREFIX}_load_hosts", "Nodes that are up, by measured load.", labels=["state"]
            )
            for state, count in load["hosts"].items():
                by_load.add_metric([state], count)
            yield by_load
            meaning = "1 if a bridge cannot read Prometheus, or does not believe all of its answer."
            yield GaugeMetricFamily(f"{PREFIX}_load_source_failing", meaning, bool(load["faults"]))

        claims = summary.open_claims
        yield GaugeMetricFamily(f"{PREFIX}_claims", "Claims that no report has confirmed.", claims)
        yield CounterMetricFamily(
            f"{PREFIX}_claims_expired",
            "Claims that ran out before a report confirmed them.",
            scheduler.expired_claims,
        )
        yield CounterMetricFamily(
            f"{PREFIX}_conflicts",
            "Ledger transactions that were lost and retried.",
            scheduler.committer.conflicts,
        )


def _reserve_metrics(status: ReserveStatus) -> Iterator[Metric]:
    prefix, reserved = f"{PREFIX}_failover", status.reserved
    for name, meaning, value in (
        (
            "reserved_memory_bytes",
            "RAM that is kept for a failure.",
            reserved.get(MEMORY_MB, 0) << 20,
        ),
        (
            "reserved_cpus",
            "Shared and dedicated CPUs that are kept for a failure.",
            reserved.get(VCPU, 0) + reserved.get(PCPU, 0),
        ),
        ("short_domains", "Domains whose instances would not all find room.", status.short_domains),
        (
            "short_instances",
            "Instances with no room if the worst of them fails.",
            status.short_instances,
        ),
        ("short_memory_bytes", "The RAM of those instances.", status.short_memory_mb << 20),
        ("nodes_without_key", "Nodes that lack the key of the scope.", status.nodes_without_key),
    ):
        yield GaugeMetricFamily(f"{prefix}_{name}", meaning, value)
    unprotected = GaugeMetricFamily(
        f"{prefix}_unprotected_instances", "Instances for which no room is kept.", labels=["reason"]
    )
    unprotected.add_metric(["unrebuildable"], status.unrebuildable)
    unprotected.add_metric(["unknown"], status.unknown)
    yield unprotected
