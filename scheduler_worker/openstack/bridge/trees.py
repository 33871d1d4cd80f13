"""When to read which node's providers again."""

import heapq
import time
from collections.abc import Iterable, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.openstack.bridge.backlog import Backlog
from scheduler_worker.openstack.bridge.memberships import Memberships
from scheduler_worker.openstack.bridge.providers import Providers, Tree

NODES_PER_UPDATE = 50
# Nodes with many providers take long, and the bridge must go on beating.
SECONDS_PER_UPDATE = 2.0
READERS = 4
# Listing the providers is the one cost that grows with the cloud. It gets this share of the time.
SCAN_SHARE = 0.05
LONGEST_PAUSE = 30.0


@dataclass
class _Followed:
    instances: Set[str] = frozenset()
    changed_at: float = 0.0
    tree: Tree | None = None
    fields: dict[str, Any] = field(default_factory=dict)


class Trees:
    """Placement's part of each node's report, by the node's UUID."""

    def __init__(self, providers: Providers, interval: float, audit_interval: float) -> None:
        self.scan_seconds = 0.0
        self._providers = providers
        self._interval = interval
        self._audit_interval = audit_interval
        self._readers = ThreadPoolExecutor(READERS)
        self._followed: dict[str, _Followed] = {}
        self._backlog = Backlog()
        self._memberships = Memberships(providers, interval)
        self._unsettled: dict[str, float] = {}
        self._next_scan = 0.0
        self._next_audit = time.time() + audit_interval
        self._is_failing = False
        # The nodes that a refresh waits for. None until it has had its scan.
        self._awaited: set[str] | None = set()

    @property
    def is_refreshed(self) -> bool:
        return self._awaited == set()

    @property
    def has_backlog(self) -> bool:
        return (bool(self._backlog) or self._memberships.is_in_round) and not self._is_failing

    def refresh(self) -> None:
        """Find whatever has changed until now."""
        self._awaited, self._next_scan = None, 0.0

    def watch(self, aggregate_uuids: Iterable[str]) -> None:
        """These are Nova's aggregates, which any node may join in Placement alone."""
        self._memberships.watch(aggregate_uuids)

    def follow(self, uuid: str, instances: Set[str]) -> None:
        """The node is new, or its usage has changed."""
        followed = self._followed.setdefault(uuid, _Followed())
        followed.instances, followed.changed_at = instances, time.time()
        self._backlog.add([uuid], urgent=followed.tree is not None)

    def forget(self, uuid: str) -> None:
        self._followed.pop(uuid, None)
        self._strike_off(uuid)

    def describe(self, uuid: str) -> tuple[dict[str, Any], float] | None:
        """The fields, and the time at which they were known to be true. None until first read."""
        followed = self._followed[uuid]
        if followed.tree is None:
            return None
        is_in_doubt = uuid in self._backlog.urgent or uuid in self._unsettled
        checked_at = 0.0 if is_in_doubt else self._providers.scanned_at
        return followed.fields, max(followed.tree.read_at, checked_at)

    def update(self) -> set[str]:
        """Do a portion of the reading. Returns the nodes that have changed."""
        changed: set[str] = set()
        if self._is_failing and time.time() < self._next_scan:
            return changed
        try:
            self._plan(time.time())
            uuids, began_at = self._backlog.peek(NODES_PER_UPDATE), time.monotonic()
            for uuid, tree in zip(uuids, self._readers.map(self._read, uuids), strict=True):
                if self._take(uuid, tree):
                    changed.add(uuid)
                if time.monotonic() - began_at > SECONDS_PER_UPDATE:
                    break
            self._is_failing = False
        except SchedulerUnavailable:
            self._is_failing = True
            self._next_scan = time.time() + self._interval
            self._backlog.postpone_first()
        return changed

    def _plan(self, now: float) -> None:
        if now >= self._next_scan:
            for uuid in self._providers.scan() & self._followed.keys():
                self.follow(uuid, self._followed[uuid].instances)
            self.scan_seconds = time.time() - now
            pause = min(self.scan_seconds / SCAN_SHARE, LONGEST_PAUSE)
            self._next_scan = now + max(pause, self._interval)
        if self._memberships.is_due:
            trees = (each.tree for each in self._followed.values() if each.tree)
            self._doubt(self._memberships.check(trees), urgent=True)
        if self._awaited is None:
            self._awaited = self._plan_refresh()
        self._backlog.add(
            [uuid for uuid, due in self._unsettled.items() if due <= now], urgent=False
        )
        if now >= self._next_audit:
            self._doubt(self._followed.keys(), urgent=False)
            self._next_audit = now + self._audit_interval

    def _doubt(self, uuids: Set[str], *, urgent: bool) -> None:
        """Read these nodes' own providers again, even if they have the same generation."""
        for uuid in uuids & self._followed.keys():
            followed = self._followed[uuid]
            followed.tree = followed.tree and followed.tree.doubted()
            self._backlog.add([uuid], urgent=urgent)

    def _plan_refresh(self) -> set[str]:
        """Of the unsettled nodes only the latest: a cloud may have leftovers on all of them."""
        nodes = self._followed
        latest = heapq.nlargest(NODES_PER_UPDATE, self._unsettled, lambda x: nodes[x].changed_at)
        self._backlog.add(latest, urgent=True)
        return {*self._backlog.urgent, *(uuid for uuid in nodes if nodes[uuid].tree is None)}

    def _strike_off(self, uuid: str) -> None:
        self._backlog.discard(uuid)
        self._unsettled.pop(uuid, None)
        if self._awaited:
            self._awaited.discard(uuid)

    def _read(self, uuid: str) -> Tree:
        return self._providers.read(uuid, self._followed[uuid].tree)

    def _take(self, uuid: str, tree: Tree) -> bool:
        followed = self._followed[uuid]
        fields = self._providers.describe(tree)
        has_changed = fields != followed.fields
        followed.tree, followed.fields = tree, fields
        self._strike_off(uuid)

        # A claim, a migration or a leftover may be deleted at any time, and that leaves no trace
        # in Placement or in the cell. Look again, less often the longer it has been there.
        if not tree.consumers <= followed.instances:
            pause = min(4 * (tree.read_at - followed.changed_at), LONGEST_PAUSE)
            self._unsettled[uuid] = tree.read_at + max(pause, self._interval)
        return has_changed
