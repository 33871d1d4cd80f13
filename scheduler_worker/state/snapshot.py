"""A cache's contents as plain values, from which slow work can build a cache of its own."""

from collections.abc import Mapping
from typing import Self

from msgspec.structs import replace

from scheduler_worker.model import progress
from scheduler_worker.model.records import Record, Update
from scheduler_worker.model.report import HostReport, Instance
from scheduler_worker.model.value import Value
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.fleet.settings import CacheSettings
from scheduler_worker.state.fleet.state import HostState


class NodeSnapshot(Value, frozen=True):
    """One node's report, and what the worker knows of the node besides."""

    report: HostReport
    reported_at: float
    failed_at: float = 0.0
    announced: Mapping[str, Instance] = {}


class Snapshot(Value, frozen=True):
    nodes: list[NodeSnapshot]
    records: list[Record]
    taken_at: float

    @classmethod
    def of(cls, cache: HostCache, now: float) -> Self:
        """Takes a snapshot.

        This is quick, as reports and records are immutable and are not copied.
        """
        nodes = [
            NodeSnapshot(_with_load(node), node.reported_at, node.failed_at, node.announced)
            for node in cache.fleet.nodes
        ]
        return cls(nodes, list(cache.records), now)

    def restore(self, settings: CacheSettings) -> HostCache:
        cache = HostCache(settings)
        for node in progress.over(self.nodes, "Loading the hosts"):
            report = node.report
            cache.apply_report(report, node.reported_at)
            if node.failed_at and (restored := cache.fleet.get(report.key)):
                restored.failed_at = node.failed_at
                cache.charges.recount(restored)
            if node.announced:
                instances = {uuid: (each, report.node) for uuid, each in node.announced.items()}
                cache.announcements.update(report.host, instances)
        changes = {(type(record), record.id): record for record in self.records}
        cache.absorb(Update({**changes}), self.taken_at)
        cache.expire(self.taken_at)
        return cache


def _with_load(node: HostState) -> HostReport:
    return replace(node.own_report, load=node.load) if node.load else node.own_report
