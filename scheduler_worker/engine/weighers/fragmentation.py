"""Prefers the node where an instance takes the least room from the requests that are to come.

A *footprint* is a size of instance, and a node's room for it is how many more of that size fit.
Each unit of room has a price: the footprint's share of the requests, divided by the room that the
whole fleet has left for it.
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
# This many of the latest claims are remembered. The reported instances are scaled down so that
# together they count for no more than that.
REMEMBERED = 10_000
_RECOUNT_SECONDS = 10


class FragmentationWeigher(ConfiguredWeigher):
    multiplier_key = "fragmentation_weight_multiplier"

    def weigh(self, search: Search) -> Column:
        # The mix is kept with the fleet, so that a reload forgets nothing and a
        # snapshot has its own.
        return search.fleet.memo.fetch(_RequestMix, lambda: _RequestMix(search)).gains(search)


class _RequestMix:
    """How common each footprint is, among recent claims and reported instances.

    Only claims that were kept count, so a dry run such as `explain` does not change the mix.
    """

    def __init__(self, search: Search) -> None:
        self._latest = cachetools.FIFOCache[str, Footprint](REMEMBERED)
        # This has the footprints of the instances lately weighed. They include traits, which a
        # claim lacks.
        self._weighed = cachetools.FIFOCache[str, Footprint](RECENT_CLAIMS)
        self._seen: Counter[Footprint] = Counter()
        self._reported: dict[Footprint, float] = {}
        self._counted_at = -math.inf
        self._track(())
        for claim in search.cache.claims:
            self._note(claim)

    def gains(self, search: Search) -> Column:
        """Returns, for each node, minus the price of the room that the instance would use up."""
        fleet, asked = search.fleet, Footprint.of_request(search.request)
        has_new_footprint = False
        while search.cache.claims.recent:
            has_new_footprint |= self._note(search.cache.claims.recent.popleft())
        self._weighed[search.instance_uuid] = asked
        if abs(search.now - self._counted_at) >= _RECOUNT_SECONDS:
            self._count_reported(search)
            self._choose_footprints()
        elif has_new_footprint:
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
        """Counts a claim. Returns True if its footprint is not among those that are tracked."""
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
        """Tracks the commonest footprints.

        Changing them means looking at every node, so a new one displaces only one that is half as
        common.
        """
        tracked = set(self._room.footprints)
        ranked = sorted(
            (each for each in {**self._reported, **self._seen} if self._count(each)),
            key=lambda each: -self._count(each) * (2 if each in tracked else 1),
        )
        if not tracked.issuperset(commonest := ranked[:MAX_FOOTPRINTS]):
            self._track(tuple(commonest))

    def _track(self, footprints: tuple[Footprint, ...]) -> None:
        self._room = CapacityTable(footprints)
        self._losses = Memo(MAX_FOOTPRINTS)
