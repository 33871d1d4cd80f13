"""What a node's last reading means now, when instances may have come and gone since."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from scheduler_worker.model.load import DIGITS, Load, LoadSettings
from scheduler_worker.model.report import PCPU, HostReport, Instance
from scheduler_worker.state.columns.table import Column, Mask


class Busy(NamedTuple):
    """How many of a node's shared CPUs are busy."""

    # This is the reading, less the instances that have left. It rests on no estimate, so it says
    # whether the node is hot.
    present: float = 0.0
    # This adds what young instances will use, so it says whether the node can take more.
    expected: float = 0.0


def busy_cpus(load: Load, report: HostReport) -> Busy:
    if (listed := report.instances) is None:
        return Busy(load.cpu, load.cpu)
    measured = load.instances
    # This differs from `load.cpu` for some minutes after a move, until that average has caught up.
    whole = load.own + math.fsum(measured[uuid] for uuid in measured.keys() & listed.keys())
    pinned = _on_dedicated_cpus(measured, listed) if PCPU in report.inventories else 0
    unmeasured = sum(
        max(arrival.cpus - measured.get(uuid, 0), 0)
        for uuid, arrival in load.arrivals.items()
        if uuid in listed
    )
    return Busy(max(min(whole, load.cpu) - pinned, 0), max(whole - pinned, 0) + unmeasured)


def shared_cpus(load: Load, uuid: str, instance: Instance, has_pcpu: bool) -> float | None:
    """The shared CPUs that one instance is measured to keep busy, or None if it is not measured."""
    cpus = load.instances.get(uuid)
    return max(cpus - len(instance.pinned_cpus), 0) if cpus and has_pcpu else cpus


def _on_dedicated_cpus(measured: Mapping[str, float], listed: Mapping[str, Instance]) -> float:
    """`vcpus` leaves dedicated CPUs out, so their work must be left out too."""
    pins = ((uuid, len(each.pinned_cpus)) for uuid, each in listed.items() if each.pinned_cpus)
    return sum(min(measured.get(uuid, count), count) for uuid, count in pins)


class Loads(NamedTuple):
    """Every node's load, as a share of its vCPUs. `present` and `expected` are as in `Busy`."""

    # This is 0 for a node that has never had a reading.
    measured_at: Column
    present: Column
    # This counts claims too. For a node that has no reading, it is only theirs.
    expected: Column
    # One busy CPU adds this share. It is 0 for a node that has no shared CPUs, and so no load.
    per_cpu: Column

    def are_known(self, settings: LoadSettings, now: float) -> Mask:
        return self.measured_at >= settings.oldest_known(now)

    def are_hot(self, settings: LoadSettings, now: float) -> Mask:
        return self.are_known(settings, now) & (self.present > settings.hot)

    def with_more(self, cpus: float) -> Column:
        """Each node's `expected` load with so many more busy CPUs. It may not be a known one."""
        return (self.expected + cpus * self.per_cpu).round(DIGITS)
