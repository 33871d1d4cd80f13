"""Caches Placement's part of each node's report, and decides when to read a node again."""

import heapq
import time
from collections.abc import Collection, Iterable, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.openstack.bridge import storm
from scheduler_worker.openstack.bridge.backlog import Backlog
from scheduler_worker.openstack.bridge.memberships import AggregateMemberScanner
from scheduler_worker.openstack.bridge.providers import Providers, ProviderTree
from scheduler_worker.openstack.bridge.summaries import read_summaries, with_largest_units
from scheduler_worker.openstack.placement.api import Placement

NODES_PER_UPDATE = 50
# Nodes with many providers are slow to read, so an update is cut short to let beats go out.
SECONDS_PER_UPDATE = 2.0
READERS = 4
# Listing all providers costs more as the cloud grows, so it is held to this share of the time.
SCAN_SHARE = 0.05
LONGEST_PAUSE = 30.0
_SUMMARY_WAIT_SECONDS = 0.05


@dataclass
class _TrackedNode:
    instances: Set[str] = frozenset()
    totals: Mapping[str, int] = field(default_factory=dict)
    changed_at: float = 0.0
    tree: ProviderTree | None = None
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def has_detail(self) -> bool:
        return self.tree is not None and not self.tree.is_summary


class ProviderCache:
    """Placement's part of each node's report, by the node's UUID.

    Call `load` until it returns True, and from then on `update`.
    """

    def __init__(self, placement: Placement, interval: float, audit_interval: float) -> None:
        self.scan_seconds = 0.0
        self._placement = placement
        self._providers = providers = Providers(placement)
        self._interval = interval
        self._audit_interval = audit_interval
        self._readers = ThreadPoolExecutor(READERS)
        self._nodes: dict[str, _TrackedNode] = {}
        self._backlog = Backlog()
        self._summaries: Future[dict[str, ProviderTree]] | None = None
        self._memberships = AggregateMemberScanner(providers, interval)
        # This says when to read each node that has an allocation without a matching instance.
        self._recheck_at: dict[str, float] = {}
        self._put_off = storm.PutOffNodes(self._summarise)
        self._next_scan = 0.0
        self._next_audit = time.time() + audit_interval
        self._is_failing = False
        # A refresh waits for these nodes. It is None until the refresh has scanned Placement.
        self._awaited: set[str] | None = set()

    @property
    def is_refreshed(self) -> bool:
        return self._awaited == set()

    @property
    def has_backlog(self) -> bool:
        return (bool(self._backlog) or self._memberships.is_in_round) and not self._is_failing

    def refresh(self) -> None:
        """Starts to read everything that has changed by now.

        `is_refreshed` tells when it is done.
        """
        self._awaited, self._next_scan = None, 0.0

    def watch(self, aggregate_uuids: Iterable[str]) -> None:
        """Takes the UUIDs of Nova's aggregates, which a node may join in Placement alone."""
        self._memberships.watch(aggregate_uuids)

    def follow(self, uuid: str, instances: Set[str], totals: Mapping[str, int]) -> None:
        """Queues a node that is new or has changed, with the instances and totals in its cell."""
        node = self._nodes.setdefault(uuid, _TrackedNode())
        node.instances, node.totals = instances, totals
        self._note_change(uuid)

    def forget(self, uuid: str) -> None:
        self._nodes.pop(uuid, None)
        self._dequeue(uuid)

    def describe(self, uuid: str) -> tuple[dict[str, Any], float] | None:
        """Returns the report's fields, and the time when they were last known to be true.

        It returns None until the node has been read once.
        """
        node = self._nodes[uuid]
        if node.tree is None:
            return None
        may_be_outdated = any(
            uuid in each for each in (self._backlog.urgent, self._recheck_at, self._put_off)
        )
        checked_at = 0.0 if may_be_outdated else self._providers.scanned_at
        # A node that has just joined a pool lacks its inventory until it has been read again.
        pools = self._providers.pools.of_node(uuid, node.fields["inventories"])
        fields = node.fields | {"shared_pools": plain(pools)} if pools else node.fields
        return fields, max(node.tree.read_at, checked_at)

    def load(self) -> bool:
        """Does a portion of the first reading. Returns whether every node can be described.

        Raises SchedulerUnavailable while Placement is down.
        """
        try:
            summaries = self._wait_for_summaries()
        except TimeoutError:
            return False
        unknown = [uuid for uuid, node in self._nodes.items() if node.tree is None]
        for uuid in summaries.keys() & unknown:
            node = self._nodes[uuid]
            node.tree = with_largest_units(summaries.pop(uuid), node.totals)
            node.fields = self._providers.describe(node.tree)
        left_out = [uuid for uuid in unknown if self._nodes[uuid].tree is None]
        self._read_portion(left_out[:NODES_PER_UPDATE], set())
        return all(node.tree for node in self._nodes.values())

    def update(self) -> set[str]:
        """Does a portion of the reading, and returns the UUIDs of the nodes that have changed."""
        changed: set[str] = set()
        if self._is_failing and time.time() < self._next_scan:
            return changed
        try:
            self._queue_due_reads(time.time())
            self._read_portion(self._backlog.peek(NODES_PER_UPDATE), changed)
            self._is_failing = False
        except SchedulerUnavailable:
            self._is_failing = True
            self._next_scan = time.time() + self._interval
            self._backlog.postpone_first()
        return changed | self._providers.pools.take_messengers(self._is_described)

    def _is_described(self, uuid: str) -> bool:
        return uuid in self._nodes and self._nodes[uuid].tree is not None

    def _wait_for_summaries(self) -> dict[str, ProviderTree]:
        """Raises TimeoutError after a moment, so that the bridge's heartbeats go on meanwhile."""
        if self._summaries is None:
            # The scan comes first, so that the next one finds whatever a summary has missed.
            roots, aggregates = self._scan(), self._memberships.watched
            self._summaries = ThreadPoolExecutor(1).submit(self._summarise, roots, aggregates)
        return self._summaries.result(_SUMMARY_WAIT_SECONDS)

    def _summarise(
        self, roots: Collection[str], aggregates: Collection[str] = ()
    ) -> dict[str, ProviderTree]:
        try:
            return read_summaries(self._placement, roots, aggregates, self._readers)
        except SchedulerUnavailable:
            return {}  # The answer may have taken too long. The nodes are then read one by one.

    def _read_portion(self, uuids: list[str], changed: set[str]) -> None:
        """Adds to `changed` as it goes, since Placement may fail halfway."""
        began_at = time.monotonic()
        for uuid, tree in zip(uuids, self._readers.map(self._read, uuids), strict=True):
            if self._store(uuid, tree):
                changed.add(uuid)
            if time.monotonic() - began_at > SECONDS_PER_UPDATE:
                break

    def _note_change(self, uuid: str) -> None:
        node = self._nodes[uuid]
        node.changed_at = time.time()
        self._backlog.add([uuid], urgent=node.tree is not None)

    def _scan(self) -> set[str]:
        began_at = time.time()
        changed = self._providers.scan()
        self.scan_seconds = time.time() - began_at
        pause = min(self.scan_seconds / SCAN_SHARE, LONGEST_PAUSE)
        self._next_scan = began_at + max(pause, self._interval)
        return changed

    def _queue_due_reads(self, now: float) -> None:
        if now >= self._next_scan:
            self._queue_scanned_changes()
        if self._awaited is None:
            self._backlog.add(self._put_off.take_all(), urgent=True)
        self._backlog.add(self._put_off.take_due(len(self._nodes)), urgent=True)
        if self._memberships.is_due:
            trees = (each.tree for each in self._nodes.values() if each.tree)
            self._invalidate(self._memberships.check(trees), urgent=True)
        if self._awaited is None:
            self._awaited = self._queue_refresh()
        self._backlog.add(
            [uuid for uuid, due in self._recheck_at.items() if due <= now], urgent=False
        )
        if now >= self._next_audit:
            self._invalidate(self._nodes.keys(), urgent=False)
            self._next_audit = now + self._audit_interval

    def _queue_scanned_changes(self) -> None:
        unchanged_at = self._providers.scanned_at
        changed = self._scan() & self._nodes.keys()
        for uuid in changed:
            node = self._nodes[uuid]
            if node.tree and len(changed) > storm.FEW_CHANGES:
                node.changed_at = time.time()
                self._put_off.add(node.tree, unchanged_at)
                self._recheck_at.pop(uuid, None)
            else:
                self._note_change(uuid)

    def _invalidate(self, uuids: Set[str], *, urgent: bool) -> None:
        """Queues these nodes' root providers to be read in full, whatever their generations."""
        for uuid in uuids & self._nodes.keys():
            node = self._nodes[uuid]
            node.tree = node.tree and node.tree.invalidated()
            self._backlog.add([uuid], urgent=urgent)

    def _queue_refresh(self) -> set[str]:
        """Returns the nodes that a refresh must wait for.

        A refusal must not rest on a summary, so those are all the nodes that have only one. Of the
        nodes that are due a recheck it takes only those that changed last, because a cloud may have
        leaked allocations on every node.
        """
        nodes = self._nodes
        latest = heapq.nlargest(NODES_PER_UPDATE, self._recheck_at, lambda x: nodes[x].changed_at)
        self._backlog.add(latest, urgent=True)
        return {*self._backlog.urgent, *(uuid for uuid in nodes if not nodes[uuid].has_detail)}

    def _dequeue(self, uuid: str) -> None:
        self._backlog.discard(uuid)
        self._recheck_at.pop(uuid, None)
        self._put_off.discard(uuid)
        if self._awaited:
            self._awaited.discard(uuid)

    def _read(self, uuid: str) -> ProviderTree:
        return self._providers.read(uuid, self._nodes[uuid].tree)

    def _store(self, uuid: str, tree: ProviderTree) -> bool:
        """Keeps a tree that was just read, and returns whether the report's fields have changed."""
        node = self._nodes[uuid]
        fields = self._providers.describe(tree)
        has_changed = fields != node.fields
        node.tree, node.fields = tree, fields
        self._dequeue(uuid)

        # An allocation without an instance belongs to a claim or a migration, or was leaked.
        # Deleting it changes no generation and no row in the cell, so the node is read again, less
        # often the longer the allocation has been there.
        if not tree.consumers <= node.instances:
            pause = min(4 * (tree.read_at - node.changed_at), LONGEST_PAUSE)
            self._recheck_at[uuid] = tree.read_at + max(pause, self._interval)
        return has_changed
