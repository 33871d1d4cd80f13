"""The aggregates, and which nodes they hold."""

import json
import logging
import math
from collections.abc import Iterable

import msgspec

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.records import Aggregate, RecordKey
from scheduler_worker.state.book import Book
from scheduler_worker.state.fleet.aggregate_index import lower_names
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import HostState

LOG = logging.getLogger(__name__)

MAX_ID_LENGTH = 255
# MariaDB must be able to take an aggregate in one statement.
MAX_AGGREGATE_BYTES = 12 << 20


class AggregateBook(Book[Aggregate]):
    """The aggregates.

    Of the versions from fanouts, snapshots and the ledger, the latest one wins.
    """

    kind = Aggregate

    def __init__(self, unsaved: set[RecordKey], fleet: Fleet) -> None:
        super().__init__(unsaved)
        self._fleet = fleet
        # An older version that arrives late must not bring a deleted aggregate back.
        self._deleted_at: dict[str, float] = {}
        self._synced_at = -math.inf

    def check_spelling(self, node: HostState) -> None:
        """Warn if an aggregate lists a node that is new to us, but in another letter case."""
        for aggregate in self._fleet.aggregates.listing_in_any_case(node.host):
            _warn_of_near_miss(aggregate, node)

    def update(self, aggregate: Aggregate, now: float) -> None:
        check_limits(aggregate)
        ours = self.get(aggregate.id)
        if ours and ours.as_of > now:  # Our version was dated by a worker whose clock is ahead.
            now = math.nextafter(ours.as_of, math.inf)
        self.write({aggregate.id: msgspec.structs.replace(aggregate, as_of=now)})

    def delete(self, aggregate_id: str, now: float) -> None:
        check_limits(Aggregate(aggregate_id))
        self.write({aggregate_id: None})
        self._deleted_at[aggregate_id] = now

    def replace_all(
        self, aggregates: Iterable[Aggregate], taken_at: float, now: float, has_gaps: bool = False
    ) -> None:
        """Applies a snapshot of all aggregates, except to those that have changed since.

        `has_gaps` says that some entries could not be read, so no aggregate is deleted for being
        absent.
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

    def _prefers_own(self, id: str, theirs: Aggregate | None) -> bool:
        if theirs is None:
            return self.is_unsaved(id)
        ours = self.get(id)
        return theirs.as_of < (ours.as_of if ours else self._deleted_at.get(id, -math.inf))

    def _reindex(self, changes: list[tuple[Aggregate | None, Aggregate | None]]) -> None:
        fleet = self._fleet
        for old, new in changes:
            fleet.aggregates.replace(old, new)
            if new:
                self._deleted_at.pop(new.id, None)
            old_names = lower_names(old)
            for name in old_names | lower_names(new) if old != new else ():
                for node in fleet.named(name):
                    node.look_up_aggregates(fleet.aggregates.listing)
                    fleet.changes.record(node.row, Change.FACTS)
                    if new and name not in old_names:
                        _warn_of_near_miss(new, node)


def check_limits(aggregate: Aggregate) -> Aggregate:
    """Raises InvalidRequest for an aggregate that is too large to store.

    A record that the database refused would fail every ledger transaction from then on.
    """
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
