"""Finds the providers that have joined or left an aggregate in Placement.

Such a change does not raise the provider's generation if it is made with a microversion below 1.19,
as it is in Nova's manual. The bridge therefore lists the members of every aggregate in rounds,
which takes far fewer calls than asking about every node.
"""

import time
from collections import defaultdict
from collections.abc import Iterable

from oslo_utils.uuidutils import is_uuid_like

from scheduler_worker.openstack.bridge.providers import Providers, ProviderTree

# Rounds take this share of the time, unless they would then begin over
# LONGEST_PERIOD seconds apart.
TIME_SHARE = 0.05
LONGEST_PERIOD = 20.0
# Refreshes wait while a part of a round is done, so the parts are short.
SECONDS_PER_PART = 0.1


class AggregateMemberScanner:
    def __init__(self, providers: Providers, shortest_period: float) -> None:
        self._providers = providers
        self._shortest_period = shortest_period
        self.watched: set[str] = set()
        # The aggregates that this round has yet to list, each with the nodes thought to be in it.
        self._unlisted: dict[str, set[str]] = {}
        # Only the nodes that had been read when the round began have memberships to compare with.
        self._known: set[str] = set()
        self._began_at = self._next_round = 0.0

    @property
    def is_in_round(self) -> bool:
        return bool(self._unlisted)

    @property
    def is_due(self) -> bool:
        return self.is_in_round or time.monotonic() >= self._next_round

    def watch(self, aggregate_uuids: Iterable[str]) -> None:
        """Sets the aggregates to list even while no node is known to be in them."""
        self.watched = set(filter(is_uuid_like, aggregate_uuids))

    def check(self, trees: Iterable[ProviderTree]) -> set[str]:
        """Does a part of a round, and returns the UUIDs of the nodes that should be read again.

        If Placement fails meanwhile, the next round finds the same differences again.
        """
        if not self.is_in_round:
            return self._begin_round(trees)
        differing: set[str] = set()
        deadline = time.monotonic() + SECONDS_PER_PART
        while self._unlisted and time.monotonic() < deadline:
            aggregate, expected = self._unlisted.popitem()
            differing |= self._providers.members_of(aggregate) ^ expected
        self._plan_next_round()
        return differing & self._known

    def _begin_round(self, trees: Iterable[ProviderTree]) -> set[str]:
        self._began_at = time.monotonic()
        differing = self._providers.scan_shared()
        members = defaultdict(set, {aggregate: set[str]() for aggregate in self.watched})
        self._known = set()
        for tree in trees:
            self._known.add(tree.root_uuid)
            for aggregate in tree.aggregates:
                members[aggregate].add(tree.root_uuid)
        self._unlisted = dict(members)
        self._plan_next_round()
        return differing

    def _plan_next_round(self) -> None:
        period = min((time.monotonic() - self._began_at) / TIME_SHARE, LONGEST_PERIOD)
        self._next_round = self._began_at + max(period, self._shortest_period)
