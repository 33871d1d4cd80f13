"""Reads the hosts' load from Prometheus, and publishes as much of it as can be believed.

It has a thread of its own, so that a slow Prometheus holds up no report. A host whose figures are
missing or implausible gets no reading, and so its load soon counts as unknown.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from oslo_config import cfg

from scheduler_worker.client import Publisher
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.text import counted
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.bridge.cell import Report
from scheduler_worker.openstack.bridge.periodic import PeriodicTask
from scheduler_worker.openstack.bridge.plausibility import check_totals, why_implausible
from scheduler_worker.openstack.bridge.prometheus import Prometheus, Series
from scheduler_worker.openstack.bridge.targets import TargetMatcher
from scheduler_worker.state.fleet.state import BARE_METAL_HYPERVISORS

LOG = logging.getLogger(__name__)

_DIGITS = 2


class LoadReader:
    def __init__(self, conf: cfg.ConfigOpts, publisher: Publisher) -> None:
        # This says what was wrong with the last reading, or is empty. Any thread may read it.
        self.fault = ""
        self.task = PeriodicTask("publish load", self.poll, conf.load.poll_interval)
        self._options = conf.load
        self._prometheus = Prometheus(conf)
        self._publisher = publisher
        self._matcher = TargetMatcher()
        self._reports: Callable[[], list[Report]] = list
        self._has_new_worker = False

    def read_soon(self, reports: Callable[[], list[Report]]) -> None:
        """Says that a worker has just been sent all of these nodes, and may have no load yet."""
        self._reports, self._has_new_worker = reports, True
        self.task.wake()

    def poll(self) -> float:
        """Publishes one reading, and returns the seconds until the next."""
        is_first, self._has_new_worker = self._has_new_worker, False
        reports = {
            (each["host"], each["hypervisor_hostname"]): each
            for each in self._reports()
            if each.get("hypervisor_type") not in BARE_METAL_HYPERVISORS
        }
        try:
            entries, fault = self._read(reports, is_first) if reports else ([], "")
        except SchedulerUnavailable as error:
            entries, fault = [], str(error)
            self._has_new_worker |= is_first
        if fault != self.fault:
            LOG.warning("%s", fault or "The load from Prometheus is in order again")
        self.fault = fault
        self._publisher.publish_load(entries)
        return float(self._options.poll_interval)

    def _read(
        self, reports: Mapping[NodeKey, Report], is_first: bool
    ) -> tuple[list[dict[str, Any]], str]:
        """Returns the entries to publish, and what is wrong with the rest."""
        if not (hosts := self._prometheus.query("host_query")):
            raise SchedulerUnavailable("Prometheus has nothing for [load] host_query.")
        guests = self._guests(reports)
        node_of = self._matcher.match(reports, guests, [each.target for each in hosts])
        if not (cpus := _by_node(hosts, node_of)):
            raise SchedulerUnavailable(
                f"[load] host_query names no compute host, but {hosts[0].target[:100]!r}."
            )
        # A worker that has just started cannot know by itself whether a host's heat has lasted.
        earlier = self._prometheus.query("host_query", self._options.hot_for) if is_first else []
        previous, measured = _by_node(earlier, node_of), _instances(reports, guests, node_of)
        entries, doubts = list[dict[str, Any]](), list[str]()
        for key, values in cpus.items():
            if doubt := why_implausible(reports[key], values, measured[key]):
                doubts.append(f"{key[0]} {doubt}")
                continue
            load = {
                "cpu": _rounded(min(values)),
                "instances": {uuid: _rounded(each) for uuid, each in measured[key].items()},
                "previous_cpu": _rounded(min(previous.get(key, [0]))),
            }
            entries.append({"host": key[0], "hypervisor_hostname": key[1], "load": load})
        loads = [each["load"] for each in entries]
        check_totals(sum(x["cpu"] for x in loads), sum(sum(x["instances"].values()) for x in loads))
        return entries, " ".join(_faults(reports, cpus, guests, doubts))

    def _guests(self, reports: Mapping[NodeKey, Report]) -> dict[str, dict[str, float]]:
        """Returns the busy CPUs of each target's guests, by UUID."""
        guests: dict[str, dict[str, float]] = defaultdict(dict)
        for target, uuid, value in self._prometheus.query("instance_query"):
            # The counter of a guest that has been restarted falls, and says nothing for a while.
            if uuid and value >= 0:
                guests[target][uuid] = max(value, guests[target].get(uuid, 0))
        shown = {uuid for each in guests.values() for uuid in each}
        if shown and (running := set(_running(reports))) and shown.isdisjoint(running):
            raise SchedulerUnavailable(
                "No server of [load] instance_query runs in this cloud. Is it another's Prometheus?"
            )
        return guests


def _by_node(
    series: Iterable[Series], node_of: Mapping[str, NodeKey]
) -> dict[NodeKey, list[float]]:
    values = defaultdict(list)
    for each in series:
        if key := node_of.get(each.target):
            values[key].append(each.value)
    return values


def _instances(
    reports: Mapping[NodeKey, Report],
    guests: Mapping[str, Mapping[str, float]],
    node_of: Mapping[str, NodeKey],
) -> dict[NodeKey, dict[str, float]]:
    """Returns each node's guests. One that has just moved is on both of its nodes."""
    measured: dict[NodeKey, dict[str, float]] = defaultdict(dict)
    homeless: dict[str, float] = {}
    for target, cpus in guests.items():
        (measured[node_of[target]] if target in node_of else homeless).update(cpus)
    # Some exporters, such as Ceilometer's, do not say on which host a server is.
    for key, report in reports.items() if homeless else ():
        uuids = (each["uuid"] for each in report["instances"])
        measured[key] = {x: homeless[x] for x in uuids if x in homeless} | measured[key]
    return measured


def _running(reports: Mapping[NodeKey, Report]) -> Iterator[str]:
    entries = (entry for report in reports.values() for entry in report["instances"])
    return (entry["uuid"] for entry in entries if "state" not in entry)


def _faults(
    reports: Mapping[NodeKey, Report],
    found: Container[NodeKey],
    guests: Mapping[str, object],
    doubts: list[str],
) -> Iterator[str]:
    in_use = (key for key, each in reports.items() if each.get("enabled") and each.get("vcpus"))
    if missing := [key[0] for key in in_use if key not in found]:
        yield f"Prometheus has no load of {counted(len(missing), 'host')}, such as {min(missing)}."
    if doubts:
        yield f"Prometheus is not believed for {counted(len(doubts), 'host')}: {min(doubts)}."
    if not guests and any(_running(reports)):
        yield "Prometheus has nothing for [load] instance_query, so no host can be relieved."


def _rounded(cpus: float) -> float:
    # An idle host's figure may come out just below zero.
    return round(cpus, _DIGITS) if cpus > 0 else 0
