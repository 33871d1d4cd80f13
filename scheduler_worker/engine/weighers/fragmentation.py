"""Least loss: go where the instance costs the least room for the requests that are to come.

A node's room for a footprint is how many more of it fit. Each unit of room has a price: the
footprint's share of the requests, over the room that the whole fleet has left for it.
"""

import math
from collections import Counter

import cachetools
import numpy as np

from scheduler_worker.engine.weighers.base import ConfiguredWeigher
from scheduler_worker.model.records import Claim
from scheduler_worker.plugin import Column, Search
from scheduler_worker.state.claims.book import RECENT_CLAIMS
from scheduler_worker.state.columns.memo import Memo
from scheduler_worker.state.hardware.footprints import CapacityLosses, CapacityTable, Footprint

MAX_FOOTPRINTS = 32
# The latest so many instances are remembered. All the reported ones count as no more than that.
REMEMBERED = 10_000
_RECOUNT_SECONDS = 10


class FragmentationWeigher(ConfiguredWeigher):
    multiplier_key = "fragmentation_weight_multiplier"

    def weigh(self, search: Search) -> Column:
        # Kept with the fleet, so that a reload forgets nothing and a snapshot has its own.
        return search.fleet.memo.fetch(_Mix, lambda: _Mix(search)).gains(search)


class _Mix:
    """What the cloud has taken on. A draft that is not kept, as for `explain`, teaches nothing."""

    def __init__(self, search: Search) -> None:
        self._latest = cachetools.FIFOCache[str, Footprint](REMEMBERED)
        # By instance, with the traits that its claim does not tell.
        self._weighed = cachetools.FIFOCache[str, Footprint](RECENT_CLAIMS)
        self._seen: Counter[Footprint] = Counter()
        self._reported: dict[Footprint, float] = {}
        self._counted_at = -math.inf
        self._follow(())
        for claim in search.cache.claims:
            self._note(claim)

    def gains(self, search: Search) -> Column:
        fleet, asked = search.fleet, Footprint.of_request(search.request)
        has_newcomer = False
        while search.cache.claims.recent:
            has_newcomer |= self._note(search.cache.claims.recent.popleft())
        self._weighed[search.instance_uuid] = asked
        if abs(search.now - self._counted_at) >= _RECOUNT_SECONDS:
            self._count_reported(search)
            self._choose_footprints()
        elif has_newcomer:
            self._choose_footprints()
        losses = self._losses.fetch(asked, lambda: CapacityLosses(fleet, self._room, asked))
        losses.refresh(fleet.nodes, fleet.changes)
        shares = np.array(list(map(self._count, self._room.footprints)), np.float32)
        prices = shares / (self._room.totals(fleet.is_up(search.now)) + 1)
        gains: Column = -(prices @ losses.by_footprint).astype(np.float64)
        return gains

    def _count(self, footprint: Footprint) -> float:
        return self._seen[footprint] + self._reported.get(footprint, 0)

    def _note(self, claim: Claim) -> bool:
        """Says whether it has a footprint that is not being followed."""
        uuid, usage = claim.instance_uuid, claim.usage
        if uuid in self._latest or not usage.resources:
            return False
        if len(self._latest) == REMEMBERED:
            self._seen[self._latest.popitem()[1]] -= 1
        footprint = self._weighed.pop(uuid, None) or Footprint.of(usage.resources, usage.hardware)
        self._latest[uuid] = footprint
        self._seen[footprint] += 1
        return footprint not in self._room.footprints

    def _count_reported(self, search: Search) -> None:
        counts: Counter[Footprint] = Counter()
        for shape, count in search.fleet.shapes.items():
            if shape.spec:
                counts[Footprint.of_request(shape.spec)] += count
        scale = REMEMBERED / max(counts.total(), REMEMBERED)
        self._reported = {footprint: count * scale for footprint, count in counts.items()}
        self._seen, self._counted_at = +self._seen, search.now

    def _choose_footprints(self) -> None:
        """A change costs a look at every node, so a newcomer must be twice as common."""
        followed = set(self._room.footprints)
        ranked = sorted(
            (each for each in {**self._reported, **self._seen} if self._count(each)),
            key=lambda each: -self._count(each) * (2 if each in followed else 1),
        )
        if not followed.issuperset(commonest := ranked[:MAX_FOOTPRINTS]):
            self._follow(tuple(commonest))

    def _follow(self, footprints: tuple[Footprint, ...]) -> None:
        self._room = CapacityTable(footprints)
        self._losses = Memo(MAX_FOOTPRINTS)
