"""The aggregates, and which nodes they hold."""

import json
import logging
import math
from collections.abc import Iterable, Iterator

import msgspec

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.records import Aggregate, RecordKey
from scheduler_worker.state.columns.index import Index
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import HostState

LOG = logging.getLogger(__name__)

MAX_ID_LENGTH = 255
# Within what MariaDB takes in one statement.
MAX_AGGREGATE_BYTES = 12 << 20


class AggregateBook:
    """Versions arrive by fanout, in snapshots and from the ledger; the latest wins."""

    def __init__(self, fleet: Fleet, unsaved: set[RecordKey]) -> None:
        self._fleet = fleet
        self._unsaved = unsaved
        self._by_id: dict[str, Aggregate] = {}
        self._by_member: Index[str, str] = Index()
        self._deleted_at: dict[str, float] = {}
        self._synced_at = -math.inf

    def __iter__(self) -> Iterator[Aggregate]:
        return iter(self._by_id.values())

    def __len__(self) -> int:
        return len(self._by_id)

    def get(self, aggregate_id: str) -> Aggregate | None:
        return self._by_id.get(aggregate_id)

    def listing(self, *names: str) -> tuple[Aggregate, ...]:
        """The aggregates that list any of these host or node names, exactly."""
        ids = {id: None for name in names for id in self._by_member[name.lower()]}
        found = (self._by_id[id] for id in ids)
        return tuple(each for each in found if not each.hosts.isdisjoint(names))

    def check_spelling(self, node: HostState) -> None:
        """For a node that has just reported for the first time."""
        for aggregate_id in self._by_member[node.host.lower()]:
            _warn_of_near_miss(self._by_id[aggregate_id], node)

    def update(self, aggregate: Aggregate, now: float) -> None:
        check_limits(aggregate)
        ours = self.get(aggregate.id)
        if ours and ours.as_of > now:  # dated by a worker whose clock is ahead
            now = math.nextafter(ours.as_of, math.inf)
        self._set(aggregate.id, msgspec.structs.replace(aggregate, as_of=now))
        self._unsaved.add((Aggregate, aggregate.id))

    def delete(self, aggregate_id: str, now: float) -> None:
        check_limits(Aggregate(aggregate_id))
        self._set(aggregate_id, None)
        self._deleted_at[aggregate_id] = now
        self._unsaved.add((Aggregate, aggregate_id))

    def replace_all(
        self, aggregates: Iterable[Aggregate], taken_at: float, now: float, has_gaps: bool = False
    ) -> None:
        """Apply a snapshot, except where a fanout has told us more since it was taken.

        One that `has_gaps` deletes nothing.
        """
        snapshot = {aggregate.id: aggregate for aggregate in aggregates}
        taken_at = min(taken_at, now)
        if taken_at < self._synced_at:
            return
        self._synced_at = taken_at
        self._deleted_at = {key: at for key, at in self._deleted_at.items() if at > taken_at}
        ids = snapshot.keys() | (() if has_gaps else self._by_id)
        for aggregate_id in ids - self._deleted_at.keys():
            ours, theirs = self.get(aggregate_id), snapshot.get(aggregate_id)
            if ours and ours.as_of > taken_at:
                continue
            if theirs is None:
                self.delete(aggregate_id, taken_at)
            elif ours is None or ours != msgspec.structs.replace(theirs, as_of=ours.as_of):
                self.update(theirs, taken_at)

    def absorb(self, aggregate_id: str, theirs: Aggregate | None) -> None:
        """Take in what another worker wrote."""
        ours, key = self.get(aggregate_id), (Aggregate, aggregate_id)
        known_at = ours.as_of if ours else self._deleted_at.get(aggregate_id, -math.inf)
        if theirs is None:
            if key not in self._unsaved:
                self._set(aggregate_id, None)
        elif theirs.as_of >= known_at:
            self._set(aggregate_id, theirs)
            self._unsaved.discard(key)
        else:
            self._unsaved.add(key)  # an older version has overwritten ours

    def _set(self, aggregate_id: str, new: Aggregate | None) -> None:
        old = self._by_id.pop(aggregate_id, None)
        self._deleted_at.pop(aggregate_id, None)
        if new:
            self._by_id[aggregate_id] = new
        if old == new:
            return
        old_names = {name.lower() for name in old.hosts} if old else set()
        new_names = {name.lower() for name in new.hosts} if new else set()
        for name in old_names - new_names:
            self._by_member.remove(name, aggregate_id)
        for name in new_names - old_names:
            self._by_member.add(name, aggregate_id)

        fleet = self._fleet
        for name in old_names | new_names:
            for node in fleet.named(name):
                node.look_up_aggregates(fleet.aggregates_listing)
                fleet.changes.record(node.row, Change.FACTS)
                if new and name not in old_names:
                    _warn_of_near_miss(new, node)


def check_limits(aggregate: Aggregate) -> Aggregate:
    """A record that the database refused would fail every turn from then on."""
    if len(aggregate.id) > MAX_ID_LENGTH:
        raise InvalidRequest(f"aggregate: its id is longer than {MAX_ID_LENGTH} characters")
    if len(json.dumps([list(aggregate.hosts), aggregate.metadata])) > MAX_AGGREGATE_BYTES:
        raise InvalidRequest(f"aggregate: it is over the limit of {MAX_AGGREGATE_BYTES} bytes")
    return aggregate


def _warn_of_near_miss(aggregate: Aggregate, node: HostState) -> None:
    if aggregate.hosts.isdisjoint(node.key):
        LOG.warning(
            "Aggregate %r lists host %r in another letter case, so the host is not a member",
            aggregate.name,
            node.host,
        )
