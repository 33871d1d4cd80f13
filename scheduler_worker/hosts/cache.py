"""The host cache: everything that a decision reads, and every way that it changes."""

from collections.abc import Iterable

import msgspec

from scheduler_worker.hosts.aggregates import AggregateBook
from scheduler_worker.hosts.announcements import Announcements
from scheduler_worker.hosts.claims import ClaimBook
from scheduler_worker.hosts.derived import Change
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.hosts.pool import Pool
from scheduler_worker.hosts.settings import CacheSettings
from scheduler_worker.hosts.state import HostState
from scheduler_worker.model import limits
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.records import (
    Aggregate,
    Changes,
    Claim,
    HostType,
    News,
    Record,
    RecordKey,
)
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.value import NodeKey


class HostCache:
    """Not thread-safe, and does no I/O. The time is always passed in."""

    def __init__(self, settings: CacheSettings) -> None:
        # Records that differ from what the ledger holds.
        self.unsaved: set[RecordKey] = set()
        self.fleet = Fleet(settings)
        self.claims = ClaimBook(self.fleet, self.unsaved)
        self.aggregates = AggregateBook(self.fleet, self.unsaved)
        self.announcements = Announcements(self.fleet, self.claims)
        self.pool = Pool(self.fleet, self.claims, self.aggregates, self.unsaved)
        self.fleet.aggregates_listing = self.aggregates.listing

    def configure(self, settings: CacheSettings) -> None:
        if settings != self.fleet.settings:
            self.fleet.settings = settings
            for node in self.fleet.nodes:
                node.settings = settings
                report = node.own_report
                self.pool.enrol(node, report, self.pool.profiles_for(report, node))
                self.claims.recount(node, Change.FACTS)

    # What hosts tell us

    def apply_report(self, report: HostReport, now: float) -> bool:
        """Says whether the report was taken. It is not if the cache holds a later, live one."""
        node = self.fleet.get(report.key)
        if node and self._is_outdated(report, node, now):
            return False
        self._check_limits(report, is_new=node is None)
        profiles = self.pool.profiles_for(report, node)
        if node is None:
            node = self.fleet.add(report)
            self.aggregates.enrol(node)
            old, change = HostReport(*report.key), Change.FACTS
        else:
            old = node.own_report
            change = _change_between(old, report)

        self.pool.enrol(node, _sharing_with(old, report), profiles)
        node.reported_at = now
        if report.workload.failed_builds > old.workload.failed_builds:
            node.failed_at = now
        if report.instances is None:
            node.announced = self.announcements.on(node)
        self.claims.review(node, now, change)
        if report.instances and node.report.instances is not old.instances:
            self.claims.follow(report.instances.keys() - (old.instances or ()), node, now)
        if node.spare:
            self.pool.review(node)
        return True

    def delete_instance(self, host: str, instance_uuid: str) -> None:
        self.claims.end([c for c in self.claims.of_instance(instance_uuid) if c.host == host])
        self.announcements.delete(host, instance_uuid)

    def remove_nodes(self, keys: Iterable[NodeKey]) -> None:
        """Forget nodes. Their unconfirmed claims run out as usual, in case they come back."""
        for key in keys:
            if node := self.fleet.get(key):
                self.fleet.remove(node)
                if not self.fleet.nodes_of(node.host):
                    self.announcements.forget(node.host)
            self.claims.end([claim for claim in self.claims.on_node(key) if claim.is_confirmed])

    def forget_silent_nodes(self, now: float) -> None:
        settings = self.fleet.settings
        cutoff = now - max(settings.forget_after, settings.stale_after)
        # Disabled nodes pass the first test too.
        suspects = (self.fleet.figures.alive_at < cutoff).nonzero()[0].tolist()
        nodes = self.fleet.nodes
        self.remove_nodes([nodes[row].key for row in suspects if nodes[row].reported_at < cutoff])

    def is_stale(self, node: HostState, now: float) -> bool:
        return now - node.reported_at > self.fleet.settings.stale_after

    def _is_outdated(self, report: HostReport, node: HostState, now: float) -> bool:
        cached = node.report.timestamp
        if report.timestamp is None or cached is None:
            return False
        return report.timestamp < cached and not self.is_stale(node, now)

    def _check_limits(self, report: HostReport, is_new: bool) -> None:
        if is_new and len(self.fleet) >= limits.MAX_NODES:
            raise InvalidRequest(f"the cache is full: it holds {limits.MAX_NODES} nodes")
        known = self.fleet.resource_classes
        added = [resource for resource in report.inventories if resource not in known]
        if added and len(known) + len(added) > limits.MAX_RESOURCE_CLASSES:
            raise InvalidRequest(
                f"inventories: more than {limits.MAX_RESOURCE_CLASSES} resource classes in all"
            )

    # What the ledger tells us, and what we tell it

    def absorb(self, news: News, now: float) -> None:
        """Catch up with the other workers, then let claims expire."""
        changes = news.changes
        if news.is_complete:
            changes = dict.fromkeys((type(each), each.id) for each in self.records()) | changes
        for (kind, record_id), record in changes.items():
            if kind is Claim and isinstance(record, Claim | None):
                self.claims.absorb(record_id, record, now)
            elif kind is Aggregate and isinstance(record, Aggregate | None):
                self.aggregates.absorb(record_id, record)
            elif kind is HostType and isinstance(record, HostType | None):
                self.pool.absorb(record_id, record)
        self.claims.expire(now)
        self.pool.release_empty(now)
        self.pool.follow_aggregates()

    def records(self) -> list[Record]:
        """All that the ledger should hold."""
        return [*self.claims, *self.aggregates, *self.pool]

    def take_unsaved(self) -> Changes:
        """What the ledger must be told. Put the keys back in `unsaved` if that fails."""
        books: dict[type, ClaimBook | AggregateBook | Pool] = {
            Claim: self.claims,
            Aggregate: self.aggregates,
            HostType: self.pool,
        }
        changes: Changes = {(kind, id): books[kind].get(id) for kind, id in self.unsaved}
        self.unsaved.clear()
        return changes


def _change_between(old: HostReport, new: HostReport) -> Change:
    if (
        old.facts != new.facts
        or old.extra != new.extra
        or old.inventories.keys() != new.inventories.keys()
    ):
        return Change.FACTS
    # A change of the hardware itself is noticed once the claims have been fitted on it.
    if (
        old.usage.cpu_allocation_ratio != new.usage.cpu_allocation_ratio
        or old.usage.ram_allocation_ratio != new.usage.ram_allocation_ratio
    ):
        return Change.HARDWARE
    return Change.USAGE


def _sharing_with(old: HostReport, new: HostReport) -> HostReport:
    """Keep the names, and an unchanged instance list: the indexes hold those strings already."""
    instances = old.instances if new.instances == old.instances else new.instances
    return msgspec.structs.replace(new, host=old.host, node=old.node, instances=instances)
