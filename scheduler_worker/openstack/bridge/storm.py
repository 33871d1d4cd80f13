"""Puts off reading the nodes that a storm of boots keeps changing, to leave Placement to the boots.

Nothing is lost by that. Workers count their own claims, Placement refuses a claim that others have
left no room for, and a node is read anyway when its cell changes or a refresh is wanted.
"""

import math
import time
from collections.abc import Callable, Collection, Mapping

from scheduler_worker.openstack.bridge.providers import ProviderTree

# If one scan finds more nodes changed than this, a storm is the likely cause.
FEW_CHANGES = 10
# The seconds for which a change may go unchecked.
LONGEST_DELAY = 20.0
# Summaries of this many nodes cost Placement as much as reading one in full.
_SUMMARIES_PER_READ = 50


class PutOffNodes:
    """`summarise` returns Placement's summaries of the nodes that have the given UUIDs."""

    def __init__(self, summarise: Callable[[Collection[str]], Mapping[str, ProviderTree]]) -> None:
        self._summarise = summarise
        # Each node as it was last seen, in full or in a summary.
        self._last_seen: dict[str, ProviderTree] = {}
        self._due = math.inf

    def __contains__(self, uuid: object) -> bool:
        return uuid in self._last_seen

    def add(self, tree: ProviderTree, unchanged_at: float) -> None:
        if not self._last_seen:
            self._due = unchanged_at + LONGEST_DELAY
        self._last_seen.setdefault(tree.root_uuid, tree)

    def discard(self, uuid: str) -> None:
        self._last_seen.pop(uuid, None)

    def take_all(self) -> set[str]:
        uuids, self._last_seen = set(self._last_seen), {}
        return uuids

    def take_due(self, node_count: int) -> set[str]:
        """Returns the nodes to read now. One that has only taken more instances waits again."""
        if (now := time.time()) < self._due:
            return set()
        if len(self._last_seen) * _SUMMARIES_PER_READ <= node_count:
            return self.take_all()
        before, summaries = self._last_seen, self._summarise(self._last_seen.keys())
        self._last_seen = {
            uuid: tree for uuid, tree in summaries.items() if _has_only_filled(before[uuid], tree)
        }
        self._due = now + LONGEST_DELAY
        return before.keys() - self._last_seen.keys()


def _has_only_filled(old: ProviderTree, new: ProviderTree) -> bool:
    if _offer(old) != _offer(new):
        return False
    growth = [
        provider.used(name) - old.providers[uuid].used(name)
        for uuid, provider in new.providers.items()
        for name in provider.inventories
    ]
    return any(growth) and min(growth) >= 0


def _offer(tree: ProviderTree) -> object:
    return {uuid: (each.traits, each.capacities()) for uuid, each in tree.providers.items()}
