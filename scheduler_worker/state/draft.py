"""The one way to try something on the cache: change it, look, and keep or undo the change."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from scheduler_worker.model.records import Changes, Claim, Record
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.spec import Spec
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.departure import with_pools_freed, without
from scheduler_worker.state.fleet.state import HostState


class _EarlierReport(NamedTuple):
    node: HostState
    report: HostReport


class Draft:
    """Changes to records of any kind. Filters see them at once, and the ledger only if kept.

    As a context manager it undoes whatever was not kept. No report may be applied while it is open.
    """

    def __init__(self, cache: HostCache, now: float) -> None:
        self.cache = cache
        self.now = now
        # The log has, for each change in order, the records or the report that it replaced.
        self._log: list[Changes | _EarlierReport] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.roll_back(0)

    def add(self, records: Iterable[Record]) -> None:
        """Adds records. Each replaces any record of its kind that has the same id."""
        self._apply({(type(record), record.id): record for record in records})

    def remove(self, records: Iterable[Record]) -> None:
        self._apply({(type(record), record.id): None for record in records})

    def _apply(self, changes: Changes) -> None:
        if changes:
            self._log.append(self.cache.records.apply(changes))

    def suppose(self, node: HostState, report: HostReport) -> None:
        """Gives a node a report that it has not sent. If kept, that lasts until its next report."""
        self._log.append(_EarlierReport(node, node.own_report))
        self.cache.suppose(node, report)

    def lift(self, instance_uuid: str, node: HostState, spec: Spec) -> None:
        """Takes an instance off a node that has a claim for it or lists it.

        `spec` gives its size.
        """
        self.remove(x for x in self.cache.records_of(instance_uuid) if x.node_key == node.key)
        if instance_uuid in ((report := node.own_report).instances or ()):
            self.suppose(
                node, without(report, instance_uuid, spec, node.resources_for(spec.demand))
            )

    def free_pools(self, node: HostState, spec: Spec) -> None:
        """Gives back what an instance that the node has reported takes from shared pools.

        `lift` does not, as an instance that is to be evacuated keeps that room until it has moved.
        """
        if (report := node.own_report).shared_pools:
            self.suppose(node, with_pools_freed(report, node.resources_for(spec.demand)))

    def cancel(self, claims: list[Claim]) -> None:
        """Remove claims as if they had failed, so that the slots which they took are free again."""
        self.remove(claims)
        slots = filter(None, (self.cache.slots.get(claim.slot_id or "") for claim in claims))
        self.add(filter(None, [self.cache.settler.settled(slot, self.now) for slot in slots]))

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Whatever the block changes is undone at its end."""
        savepoint = self.savepoint()
        try:
            yield
        finally:
            self.roll_back(savepoint)

    def savepoint(self) -> int:
        """Returns a mark to which `roll_back` can return."""
        return len(self._log)

    def roll_back(self, savepoint: int) -> None:
        # The first entry about each record or node tells how it stood at the savepoint.
        records: Changes = {}
        reports = {}
        while len(self._log) > savepoint:
            if isinstance(entry := self._log.pop(), _EarlierReport):
                reports[entry.node] = entry.report
            else:
                records.update(entry)
        for node, report in reports.items():
            self.cache.suppose(node, report)
        if records:
            self.cache.records.apply(records)

    def keep(self) -> None:
        """Make the changes final, so that the present or the next transaction stores them."""
        cache, log, self._log = self.cache, self._log, []
        before: Changes = {}
        for entry in reversed(log):
            if not isinstance(entry, _EarlierReport):
                before.update(entry)
        # A record that was added and then removed again need not be stored.
        changed = {
            key: old for key, old in reversed(before.items()) if old or cache.records.get(key)
        }
        cache.records.keep(changed)
        # The node may show some of a claim already, as when a finished build is selected again.
        claims = filter(None, (cache.claims.get(id) for kind, id in changed if kind is Claim))
        seen = [x for x in claims if x.in_place or x.resources_seen_at is not None]
        cache.claims.confirm(seen, self.now)
        cache.settler.settle(self.now)
