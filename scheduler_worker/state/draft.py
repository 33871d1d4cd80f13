"""The one way to try something on the cache: change it, look, and keep or undo the change."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from scheduler_worker.model.records import Claim
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.spec import Spec
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.claims.tracked import TrackedClaim
from scheduler_worker.state.departure import without
from scheduler_worker.state.fleet.state import HostState


class _Unlisted(NamedTuple):
    node: HostState
    report_before: HostReport


class Draft:
    """Changes to the claims, which every filter sees at once and the ledger only once kept.

    As a context manager it undoes whatever was not kept. No report may be applied meanwhile.
    """

    def __init__(self, cache: HostCache, now: float) -> None:
        self.cache = cache
        self.now = now
        # Each claim that was added, and each that was removed, as it was being counted.
        self._log: list[Claim | TrackedClaim | _Unlisted] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.roll_back(0)

    def add(self, claims: list[Claim]) -> None:
        self._log += claims
        self.cache.claims.add(claims)

    def remove(self, claims: Iterable[Claim]) -> None:
        self._log += self.cache.claims.swap(claim.id for claim in claims)

    def lift(self, instance_uuid: str, node: HostState, spec: Spec) -> None:
        """Take an instance off a node, be it claimed there or listed. `spec` gives its size.

        If that is kept, it lasts until the node's next report.
        """
        claims = self.cache.claims.of_instance(instance_uuid)
        self.remove(claim for claim in claims if claim.node_key == node.key)
        if instance_uuid in ((report := node.own_report).instances or ()):
            resources = node.resources_for(spec.demand)
            self.suppose(node, without(report, instance_uuid, spec, resources))

    def suppose(self, node: HostState, report: HostReport) -> None:
        """Count on a report that the node has not sent, in place of its own."""
        self._log.append(_Unlisted(node, node.own_report))
        self.cache.suppose(node, report)

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Whatever the block changes is undone at its end."""
        savepoint = self.savepoint()
        try:
            yield
        finally:
            self.roll_back(savepoint)

    def savepoint(self) -> int:
        return len(self._log)

    def roll_back(self, savepoint: int) -> None:
        # The first entry of each claim or node tells how it stood at the savepoint.
        first, reports = {}, {}
        for entry in reversed(self._log[savepoint:]):
            if isinstance(entry, _Unlisted):
                reports[entry.node] = entry.report_before
            else:
                first[_claim(entry).id] = entry
        del self._log[savepoint:]
        for node, report in reports.items():
            self.cache.suppose(node, report)
        if first:
            removed = [each for each in reversed(first.values()) if isinstance(each, TrackedClaim)]
            self.cache.claims.swap(first, removed)

    def keep(self) -> None:
        claims = [_claim(entry) for entry in self._log if not isinstance(entry, _Unlisted)]
        self._log = []
        self.cache.claims.save(claims)
        # The node may show some of a claim already, as when a finished build is selected again.
        seen = (each for each in claims if each.in_place or each.resources_seen_at is not None)
        self.cache.claims.confirm(seen, self.now)
        self.cache.holds.settle(self.now)


def _claim(entry: Claim | TrackedClaim) -> Claim:
    return entry if isinstance(entry, Claim) else entry.claim
