"""The host cache: everything that a decision reads, and every way in which it changes."""

import os
from collections.abc import Iterable
from typing import Any

import msgspec

from scheduler_worker.model import limits
from scheduler_worker.model.clock import Reading
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.groups import Group, Membership
from scheduler_worker.model.records import Claim, FleetSize, RecordKey, Update
from scheduler_worker.model.report import HOST_STATES, HostReport
from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.book import RecordTable
from scheduler_worker.state.charges import Charges
from scheduler_worker.state.claims.book import ClaimBook
from scheduler_worker.state.fleet.announcements import Announcements
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.settings import CacheSettings
from scheduler_worker.state.fleet.state import HostState, Sighting
from scheduler_worker.state.fleet_size import FleetSizeBook
from scheduler_worker.state.groups.book import GroupBook
from scheduler_worker.state.groups.members import MemberIndex, MemberRecord
from scheduler_worker.state.groups.memberships import MembershipBook
from scheduler_worker.state.holds.book import HoldBook
from scheduler_worker.state.holds.settling import Settler
from scheduler_worker.state.holds.slots import SlotBook
from scheduler_worker.state.loads import LoadTracker
from scheduler_worker.state.maintenance import Maintenance
from scheduler_worker.state.spares.pool import Pool
from scheduler_worker.state.topology.aggregates import AggregateBook
from scheduler_worker.state.watches import WatchBook


class HostCache:
    """The nodes as they have reported, and the records of the ledger.

    It is not thread-safe, and does no I/O. The time is always passed in.
    """

    def __init__(self, settings: CacheSettings) -> None:
        self.fleet = fleet = Fleet(settings)
        self.charges = charges = Charges(fleet)
        self.members = members = MemberIndex()
        self.announcements = Announcements(fleet, charges)

        unsaved: set[RecordKey] = set()
        self.aggregates = AggregateBook(unsaved, fleet)
        self.pool = Pool(unsaved, fleet, charges, self.aggregates)
        self.claims = ClaimBook(unsaved, fleet, charges, members)
        self.loads = LoadTracker(fleet, self.claims)
        self.memberships = MembershipBook(unsaved, members)
        self.groups = GroupBook(unsaved, members)
        self.holds = HoldBook(unsaved, self.groups)
        self.slots = SlotBook(unsaved, fleet, charges, members)
        self.fleet_sizes = FleetSizeBook(unsaved)
        self.maintenance = Maintenance(unsaved, fleet)
        self.watches = WatchBook(unsaved)
        # Groups come last, because whether one may be deleted depends on the others.
        self.records = RecordTable(
            unsaved,
            *(self.fleet_sizes, self.aggregates, self.pool, self.watches, *self.maintenance.books),
            *(self.holds, self.slots, self.claims, self.memberships, self.groups),
        )
        self.settler = Settler(fleet, self.holds, self.slots, members)
        # `planning/failover` keeps its `Reserve` here, which it derives from all of the above.
        self.failover_reserve: Any = None
        # This counts the times that the ledger has turned out to be replaced or
        # restored from a backup.
        self.rewinds = 0
        # After a step of the clock, the time that is passed in may be ahead by this many seconds.
        self._clock_doubt = 0.0

    def configure(self, settings: CacheSettings) -> None:
        if settings != self.fleet.settings:
            self.fleet.settings = settings
            for node in self.fleet.nodes:
                node.settings = settings
                report = node.own_report
                self.pool.set_report(node, report, self.pool.profiles_for(report, node))
                self.charges.recount(node, Change.FACTS)

    @property
    def fleet_size(self) -> FleetSize:
        return self.fleet_sizes.current

    def records_of(self, instance_uuid: str) -> list[MemberRecord]:
        """The instance's membership, if it has one, and then its claims."""
        membership = self.memberships.get(instance_uuid)
        claims = self.claims.of_instance(instance_uuid)
        return [membership, *claims] if membership else [*claims]

    def is_reported_running(self, instance_uuid: str, now: float) -> bool:
        nodes = self.fleet.locate(instance_uuid)
        return any(instance_uuid in x.listed and not self.is_stale(x, now) for x in nodes)

    def _lists_instances(self, key: NodeKey) -> bool:
        node = self.fleet.get(key)
        return node is not None and node.report.instances is not None

    # What hosts tell us

    def apply_report(self, report: HostReport, now: float) -> float:
        """Stores a node's report, and updates the claims and memberships on that node.

        Returns 0, unless the report is older than the live one that we have. It is then dropped,
        and the result is how many seconds older it is.
        """
        node = self.fleet.get(report.key)
        if node and (behind := self._seconds_behind(report, node, now)):
            self._note_sightings(report, node, now)
            return behind
        if node is None:
            self._check_room_for(report.host)
        profiles = self.pool.profiles_for(report, node)
        old = node.own_report if node else HostReport(*report.key)
        new = _sharing_with(old, report)
        # It is None for a report that only repeats the last.
        change: Change | None
        if node is None:
            node, change = self.fleet.add(report), Change.FACTS
            self.aggregates.check_spelling(node)
        else:
            change = None if self._only_repeats(new, node) else _change_between(old, new)

        self.pool.set_report(node, new, profiles)
        node.note_report(now, has_failed=report.workload.failed_builds > old.workload.failed_builds)
        if report.instances is None:
            node.announced = self.announcements.on(node)
        self.loads.review(node, report.load, old.instances, now)
        left: list[MemberRecord] = [*self.claims.review(node, now)]
        left += self.memberships.review(report)
        if change is None:
            self.fleet.write_sign_of_life(node)
        else:
            self.charges.recount(node, change)
        for record in left:
            self._follow_if_moved(record, now)
        if (
            self.claims.open_count
            and report.instances
            and node.report.instances is not old.instances
        ):
            self.claims.follow(report.instances.keys() - (old.instances or ()), node, now)
        self.pool.review(node)
        return 0

    def _only_repeats(self, report: HostReport, node: HostState) -> bool:
        """Whether the report can change nothing but the node's load and when it was last heard.

        A later timestamp can end a claim, and a spare's figures depend on more than its report.
        """
        old = node.report
        if node.spare or self.claims.on_node(node.key):
            return False
        return old == msgspec.structs.replace(report, timestamp=old.timestamp)

    def suppose(self, node: HostState, report: HostReport) -> None:
        """For a draft, gives a node a report that it has not sent. That confirms no claim."""
        self.pool.set_report(node, report, self.pool.profiles_for(report, node))
        self.charges.recount(node)

    def delete_instance(self, host: str, instance_uuid: str, now: float) -> None:
        """The host says that it no longer has the instance. It may have moved, or be deleted."""
        left = [record for record in self.records_of(instance_uuid) if record.host == host]
        self.records.keep(self.records.apply({(type(x), x.id): None for x in left}))
        self.announcements.delete(host, instance_uuid)
        for record in left:
            self._follow_if_moved(record, now)

    def remove_nodes(self, keys: Iterable[NodeKey]) -> None:
        """Removes nodes that are gone for good, with their instances.

        Their slots lose their node.
        """
        for key in keys:
            self._forget(key)
            claims = self.claims.on_node(key)
            memberships = self.memberships.on_node(key)
            # An open claim runs out as usual, but no report will come to say what became of it.
            self.claims.write(
                {
                    x.id: None if x.is_confirmed else msgspec.structs.replace(x, slot_id=None)
                    for x in claims
                }
            )
            self.memberships.end(memberships)
            self.watches.write({x.id: None for x in self.watches if key in x.node_keys})
            slot_ids = [x.slot_id for x in claims] + [x.slot_id for x in memberships]
            slots = (*self.slots.charged_to(key), *map(self.slots.get, filter(None, slot_ids)))
            self.slots.write({x.id: msgspec.structs.replace(x, node_key=None) for x in slots if x})

    def forget_silent_nodes(self, now: float) -> None:
        """Drops the nodes that have not reported for `forget_after`.

        Such a node may come back with its instances, so their memberships and slots are kept.
        """
        settings = self.fleet.settings
        cutoff = now - self._clock_doubt - max(settings.forget_after, settings.stale_after)
        # `alive_at` is minus infinity for a disabled node, so the time of its last report is
        # checked too.
        suspects = (self.fleet.figures.alive_at < cutoff).nonzero()[0].tolist()
        for node in [self.fleet.nodes[row] for row in suspects]:
            if node.reported_at < cutoff:
                self._store_reported_members(node)
                self._forget(node.key)

    def _store_reported_members(self, node: HostState) -> None:
        """Of some members only the node's report knows, and that is about to be dropped."""
        labels = node.report.facts.labels
        for uuid, instance in node.listed.items():
            # An instance that has a record, or is listed by a second node, may have been evacuated.
            if (
                not (given := instance.group)
                or self.records_of(uuid)
                or len(self.fleet.locate(uuid)) > 1
            ):
                continue
            group = self.groups.get(given.id) or Group(
                given.id, given.policy, given.scope or "", given.max_server_per_host
            )
            in_scope = {key: value for key, value in labels.items() if key == group.scope}
            self.memberships.write({uuid: Membership(uuid, *node.key, (group.id,), in_scope)})
            self.groups.write({group.id: group})

    def _forget(self, key: NodeKey) -> None:
        """Takes a node out of the fleet. Its open claims expire as usual, in case it comes back."""
        if node := self.fleet.get(key):
            self.fleet.remove(node)
            if not self.fleet.nodes_of(node.host):
                self.announcements.forget(node.host)
        for claim in self.claims.on_node(key):
            # Without its digest, the claim does not make a repeated call wait
            # for this node to report.
            if not claim.is_confirmed:
                self.claims.amend(msgspec.structs.replace(claim, request_digest=None))
        self.slots.to_judge.update(slot.id for slot in self.slots.charged_to(key))

    def _follow_if_moved(self, left: MemberRecord, now: float) -> None:
        """An instance that was moved behind the scheduler's back keeps its groups and its slot."""
        uuid = left.instance_uuid
        if not (left.group_ids or left.hold_id) or self.records_of(uuid):
            return
        for node in self.fleet.locate(uuid):
            if not (self.is_stale(node, now) or _may_be_old_news(node, left)):
                claim = self.claim_of_running(
                    uuid, node, now, left.group_ids, left.hold_id, left.slot_id
                )
                self.claims.amend(claim)
                self.claims.confirm([claim], now)
                return

    def claim_of_running(
        self,
        instance_uuid: str,
        node: HostState,
        now: float,
        group_ids: tuple[str, ...],
        hold_id: str | None,
        slot_id: str | None,
    ) -> Claim:
        """Returns a claim that takes no room, and only says what a running instance belongs to.

        A membership would not do, as another worker's older report of the node would end that.
        """
        expires_at = now + self.fleet.settings.claim_ttl
        return Claim(
            *(os.urandom(16).hex(), instance_uuid, node.host, node.nodename, now, expires_at),
            group_ids=group_ids,
            hold_id=hold_id,
            slot_id=slot_id,
        )

    def is_stale(self, node: HostState, now: float) -> bool:
        return now - node.reported_at > self.fleet.settings.stale_after

    def state_of(self, node: HostState, now: float) -> str:
        """Returns the node's state, which is one of `HOST_STATES`."""
        return "stale" if self.is_stale(node, now) else HOST_STATES[node.condition]

    def _seconds_behind(self, report: HostReport, node: HostState, now: float) -> float:
        cached = node.report.timestamp
        if report.timestamp is None or cached is None or self.is_stale(node, now):
            return 0
        # A bridge that starts must not replace the detail that a running one keeps current. That
        # one repeats itself three times in `stale_after`, so a summary counts as older than that.
        handicap = (
            self.fleet.settings.stale_after / 2 * (report.is_summary - node.report.is_summary)
        )
        return max(cached - report.timestamp + handicap, 0)

    def _note_sightings(self, dropped: HostReport, node: HostState, now: float) -> None:
        """Remembers the instances that only a dropped report lists, so that their claims are kept.

        If a host's clock is set back, its new reports look old and are dropped, though they are
        true.
        """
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

    # What the ledger and the clock tell us

    def absorb(self, update: Update, now: float) -> None:
        """Catch up with the other workers."""
        self.rewinds += update.is_rewound
        self.records.absorb(update, now)
        self.pool.follow_aggregates()

    def note_clock(self, reading: Reading) -> None:
        self._clock_doubt = reading.doubt
        # The clock was set back. Reports now dated in the future are moved back too, or their nodes
        # would go stale late.
        if reading.step < 0:
            self.loads.forget_future_readings(reading.now)
            for node in self.fleet.nodes:
                if node.reported_at > reading.now:
                    node.reported_at += reading.step
                    self.fleet.write(node, Change.USAGE)

    def expire(self, now: float) -> None:
        """Ends the claims and holds whose time is over, and frees whatever only they were using.

        Call it only with the ledger locked and read, as another worker may have renewed a claim.
        """
        certain = now - self._clock_doubt
        if overdue := self.claims.overdue(certain, self.fleet_size.has_bridge):
            for claim in sorted(overdue, key=lambda claim: claim.created_at):
                if self._needs_membership(claim):
                    self.memberships.take_over(claim)
            self.claims.lapse(overdue)
        self.holds.expire(certain)
        self.settler.settle(now)
        self.groups.delete_unused()
        self.pool.release_empty(now)

    def _needs_membership(self, claim: Claim) -> bool:
        """Whether the instance must be remembered as a member once its claim has ended."""
        if claim.is_confirmed:
            return claim.belongs_to_anything
        # A node that lists no instances can never confirm a claim. Its slot is taken all the same.
        return claim.slot_id is not None and not self._lists_instances(claim.node_key)


def _may_be_old_news(node: HostState, left: MemberRecord) -> bool:
    """A host that the instance has left goes on listing it until its next report."""
    if node.key == left.node_key:
        return True
    if not (isinstance(left, Claim) and node.host.lower() in left.origins):
        return False
    return left.confirmed_at is None or node.reported_at <= left.confirmed_at


def _change_between(old: HostReport, new: HostReport) -> Change:
    """Says how much a new report changes, and so which cached columns must be computed again."""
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
    """Returns the new report, reusing the old one's objects for names and an unchanged listing.

    The fleet's indexes hold those objects already, and compare them by identity. The load is left
    out, as the node keeps that itself.
    """
    instances = old.instances if new.instances == old.instances else new.instances
    return msgspec.structs.replace(
        new, host=old.host, node=old.node, instances=instances, load=None
    )
