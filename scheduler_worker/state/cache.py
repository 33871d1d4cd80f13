"""The host cache: everything that a decision reads, and every way that it changes."""

from collections.abc import Callable, Iterable

import msgspec

from scheduler_worker.model import limits
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.holds import Hold
from scheduler_worker.model.records import (
    Aggregate,
    Changes,
    Claim,
    FleetSize,
    HostType,
    Record,
    RecordKey,
    Update,
)
from scheduler_worker.model.report import HOST_STATES, HostReport, Listing
from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.claims.book import ClaimBook
from scheduler_worker.state.fleet.announcements import Announcements
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.settings import CacheSettings
from scheduler_worker.state.fleet.state import HostState, Sighting
from scheduler_worker.state.holds.book import HoldBook
from scheduler_worker.state.spares.pool import Pool
from scheduler_worker.state.topology.aggregates import AggregateBook

# More workers than this hardly start within the seconds for which a ticket matters.
_MAX_TICKETS = 32


class HostCache:
    """Not thread-safe, and does no I/O. The time is always passed in."""

    def __init__(self, settings: CacheSettings) -> None:
        # Records that differ from what the ledger holds.
        self.unsaved: set[RecordKey] = set()
        self.fleet = Fleet(settings)
        self.claims = ClaimBook(self.fleet, self.unsaved)
        self.holds = HoldBook(self.fleet, self.claims, self.unsaved)
        self.aggregates = AggregateBook(self.fleet, self.unsaved)
        self.announcements = Announcements(self.fleet, self.claims.recount)
        self.pool = Pool(self.fleet, self.claims, self.aggregates, self.unsaved)
        self.fleet.aggregates_listing = self.aggregates.listing
        self.fleet_size = FleetSize(0)
        # How often the ledger has turned out to be replaced or set back.
        self.rewinds = 0

    def configure(self, settings: CacheSettings) -> None:
        if settings != self.fleet.settings:
            self.fleet.settings = settings
            for node in self.fleet.nodes:
                node.settings = settings
                report = node.own_report
                self.pool.enrol(node, report, self.pool.profiles_for(report, node))
                self.claims.recount(node, Change.FACTS)

    # What hosts tell us

    def apply_report(self, report: HostReport, now: float) -> float:
        """Returns 0, or the seconds by which it is older than a live report, and so was dropped."""
        node = self.fleet.get(report.key)
        if node and (behind := self._seconds_behind(report, node, now)):
            self._note_sightings(report, node, now)
            return behind
        if node is None:
            self._check_room_for(report.host)
        profiles = self.pool.profiles_for(report, node)
        if node is None:
            node = self.fleet.add(report)
            self.aggregates.check_spelling(node)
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
        self.pool.review(node)
        return 0

    def suppose(self, node: HostState, report: HostReport) -> None:
        """For a draft: count on a report that the node has not sent, which confirms nothing."""
        self.pool.enrol(node, report, self.pool.profiles_for(report, node))
        self.claims.recount(node)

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
            for claim in self.claims.on_node(key):  # a retry need not wait for this node
                self.claims.amend(msgspec.structs.replace(claim, request_digest=None))

    def forget_silent_nodes(self, now: float) -> None:
        settings = self.fleet.settings
        cutoff = now - max(settings.forget_after, settings.stale_after)
        # Disabled nodes pass the first test too.
        suspects = (self.fleet.figures.alive_at < cutoff).nonzero()[0].tolist()
        nodes = self.fleet.nodes
        self.remove_nodes([nodes[row].key for row in suspects if nodes[row].reported_at < cutoff])

    def is_stale(self, node: HostState, now: float) -> bool:
        return now - node.reported_at > self.fleet.settings.stale_after

    def state_of(self, node: HostState, now: float) -> str:
        """One of `HOST_STATES`."""
        return "stale" if self.is_stale(node, now) else HOST_STATES[node.condition]

    def _seconds_behind(self, report: HostReport, node: HostState, now: float) -> float:
        cached = node.report.timestamp
        if report.timestamp is None or cached is None or self.is_stale(node, now):
            return 0
        return max(cached - report.timestamp, 0)

    def _note_sightings(self, dropped: HostReport, node: HostState, now: float) -> None:
        listed, cached = dropped.instances or {}, node.report.instances or {}
        fresh = {
            uuid: Sighting(each, now) for uuid, each in listed.items() if cached.get(uuid) != each
        }
        if fresh or node.sightings:
            oldest = now - self.fleet.settings.stale_after
            node.sightings = {u: s for u, s in node.sightings.items() if s.at >= oldest} | fresh
            self.claims.confirm(self.claims.on_node(node.key)[:1], now)

    def _check_room_for(self, host: str) -> None:
        nodes, most = len(self.fleet), limits.MAX_NODES_PER_HOST
        if nodes >= limits.MAX_NODES:
            raise InvalidRequest(f"the cache is full: it holds {limits.MAX_NODES} nodes")
        if nodes >= most and len(self.fleet.named(host)) >= most:
            raise InvalidRequest(f"the host has {most} nodes already")

    # What the ledger tells us, and what we tell it

    def absorb(self, update: Update, now: float) -> None:
        """Catch up with the other workers."""
        changes = update.changes
        self.rewinds += update.is_rewound
        if update.is_complete:
            missing = {(type(each), each.id) for each in self.records()} - changes.keys()
            if update.is_rewound:  # a claim too many errs on the safe side
                self.unsaved |= missing
            else:
                changes = dict.fromkeys(missing) | changes
        claims: dict[str, Claim | None] = {}
        for (kind, record_id), record in changes.items():
            if kind is Claim and (record is None or isinstance(record, Claim)):
                claims[record_id] = record
            elif kind is Aggregate and isinstance(record, Aggregate | None):
                self.aggregates.absorb(record_id, record)
            elif kind is HostType and isinstance(record, HostType | None):
                self.pool.absorb(record_id, record)
            elif kind is Hold and isinstance(record, Hold | None):
                self.holds.absorb(record_id, record)
            elif isinstance(record, FleetSize):
                self.fleet_size = record
        self.claims.absorb(claims, now)
        self.pool.follow_aggregates()

    def expire(self, now: float) -> None:
        """Only with the ledger locked and read, as another worker may have renewed a claim."""
        self.claims.expire(now, self.fleet_size.has_bridge)
        self.holds.expire(now)
        self.holds.settle(now)
        self.pool.release_empty(now)

    def record_fleet_size(self, hosts_up: int | None = None, has_bridge: bool = False) -> None:
        old = self.fleet_size
        hosts_up = old.hosts_up if hosts_up is None else hosts_up
        self.fleet_size = msgspec.structs.replace(
            old, hosts_up=hosts_up, has_bridge=has_bridge or old.has_bridge
        )
        if self.fleet_size != old:
            self.unsaved.add((FleetSize, self.fleet_size.id))

    def record_ticket(self, ticket: str) -> None:
        """Only with the ledger locked and read, or another worker's ticket could be lost."""
        tickets = (*self.fleet_size.tickets, ticket)[-_MAX_TICKETS:]
        self.fleet_size = msgspec.structs.replace(self.fleet_size, tickets=tickets)
        self.unsaved.add((FleetSize, self.fleet_size.id))

    def records(self) -> list[Record]:
        """The claims, aggregates, host types and holds."""
        return [*self.claims, *self.aggregates, *self.pool, *self.holds]

    def take_unsaved(self) -> Changes:
        """What the ledger must be told. Put the keys back in `unsaved` if that fails."""
        getters: dict[type, Callable[[str], Record | None]] = {
            Claim: self.claims.get,
            Aggregate: self.aggregates.get,
            HostType: self.pool.get,
            Hold: self.holds.get,
            FleetSize: lambda id: self.fleet_size,
        }
        changes: Changes = {(kind, id): getters[kind](id) for kind, id in self.unsaved}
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
    """Keep the names, and the instances that are unchanged: the indexes hold those already."""
    instances = old.instances if new.instances == old.instances else new.instances
    is_shared = instances is old.instances or isinstance(instances, Listing)
    if instances and old.instances and not is_shared:
        known = {each: each for each in old.instances.items()}
        instances = dict(known.get(each, each) for each in instances.items())
    return msgspec.structs.replace(new, host=old.host, node=old.node, instances=instances)
