"""Replays a list of requests and deletions under one set of options."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scheduler_worker.engine.engine import Engine
from scheduler_worker.model import progress
from scheduler_worker.model.errors import NoValidHost, UnsupportedPolicyException
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, VCPU
from scheduler_worker.model.request import Request
from scheduler_worker.planning.failover.check import current_reserve
from scheduler_worker.planning.failover.status import ReserveStatus, status_of
from scheduler_worker.plugin import Mask
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.pools import pooled_classes, totals_of

RESOURCES = (VCPU, MEMORY_MB, DISK_GB)
SAMPLES = 100
# A node's free room counts as stranded if none of this many of the commonest flavors fits there.
PROBED_FLAVORS = 50
# All calls share one attempt id, so an instance that is placed again gives up its earlier claim.
_ONLY_ATTEMPT = "simulation"


class Deletion(NamedTuple):
    instance_uuids: tuple[str, ...]
    # This gives the size of an instance that a host lists, so that its room can be freed.
    request: Request | None = None


class Event(NamedTuple):
    # The event is on this line of its file.
    line: int
    action: Request | Deletion
    # This many of the latest instances are still being built. It is None if the file does not say.
    open_claims: int | None = None


class Sample(NamedTuple):
    """The state after some events. `used` and `stranded` are shares of the up hosts' limits."""

    events: int
    placed: int
    refused: int
    hosts_in_use: int
    used: dict[str, float]
    stranded: dict[str, float]


class Refused(NamedTuple):
    line: int
    reason: str


class Replay:
    """One replay. Its clock stands still, so no host goes stale and no claim expires."""

    def __init__(self, engine: Engine, cache: HostCache, now: float) -> None:
        self._engine = engine
        self._cache = cache
        self._now = now
        # These count instances, not requests.
        self._placed = self._refused = 0
        self.first_refusal: Refused | None = None
        self._building = collections.deque(sorted(cache.claims.open(), key=lambda c: c.created_at))

    def run(self, events: Sequence[Event]) -> Iterator[Sample]:
        """Yields a sample at the start, at the end, and evenly between."""
        probes = _commonest_flavors(events, pooled_classes(self._cache.fleet))
        stride = max(len(events) // SAMPLES, 1)
        yield self._sample(0, probes)
        in_turn = progress.over(events, "Replaying the requests")
        for done, (line, action, open_claims) in enumerate(in_turn, 1):
            if open_claims is not None:
                self._finish_builds(open_claims)
            if isinstance(action, Deletion):
                self._delete(action)
            elif (reason := self._place(action)) is None:
                self._placed += len(action.instance_uuids)
                self._building += self._cache.claims.unconfirmed(action.instance_uuids)
            else:
                self._refused += len(action.instance_uuids)
                self.first_refusal = self.first_refusal or Refused(line, reason)
            if done % stride == 0 or done == len(events):
                yield self._sample(done, probes)

    def reserve_status(self) -> ReserveStatus | None:
        if not (reserve := current_reserve(self._engine, Draft(self._cache, self._now))):
            return None
        reserve.retry_short(self._now)
        return status_of(reserve)

    def _delete(self, deletion: Deletion) -> None:
        with Draft(self._cache, self._now) as draft:
            for uuid in deletion.instance_uuids:
                draft.remove(self._cache.records_of(uuid))
                if deletion.request:
                    for node in self._cache.fleet.locate(uuid):
                        draft.free_pools(node, deletion.request)
                        draft.lift(uuid, node, deletion.request)
            draft.keep()

    def _finish_builds(self, keep: int) -> None:
        while len(self._building) > keep:
            self._cache.claims.finish_build(self._building.popleft().id)

    def _place(self, request: Request) -> str | None:
        """Places the request and returns None, or else returns why it is refused."""
        try:
            with Draft(self._cache, self._now) as draft:
                refusal = self._engine.place(draft, request, _ONLY_ATTEMPT).refusal
                draft.keep()
        except UnsupportedPolicyException as error:
            return str(error)
        return None if refusal is None else str(refusal)

    def _sample(self, events: int, probes: Sequence[Request]) -> Sample:
        fleet = self._cache.fleet
        is_up = fleet.is_up(self._now)
        is_full = np.logical_and.reduce([is_up, *(~self._fitting(probe) for probe in probes)])
        used, stranded = {}, {}
        for resource in RESOURCES:
            counted = is_up & np.isfinite(fleet.resource_usage(resource).limit)
            totals = totals_of(fleet, resource, counted, is_full)
            if totals.limit:
                used[resource] = totals.used / totals.limit
                stranded[resource] = totals.stranded / totals.limit
        in_use = int(np.count_nonzero(fleet.figures.num_instances))
        return Sample(events, self._placed, self._refused, in_use, used, stranded)

    def _fitting(self, request: Request) -> Mask:
        try:
            return self._engine.candidates(Draft(self._cache, self._now), request)
        except NoValidHost:
            return self._cache.fleet.mask_of([])


def _commonest_flavors(events: Sequence[Event], pooled: set[str]) -> list[Request]:
    """Returns a request for one instance of each common flavor, with no group, hint or zone."""
    requests = [action for _, action, _ in events if isinstance(action, Request)]
    shapes = [repr((request.flavor, request.demand)) for request in requests]
    by_shape = dict(zip(shapes, requests, strict=True))
    return [
        Request(
            instance_uuids=("probe",),
            flavor=like.flavor,
            demand=like.demand,
            granular=like.granular,
            hardware=like.hardware,
            image=like.image,
            pooled_classes=tuple(filter(like.demand.resources.get, sorted(pooled))),
            is_prefiltered=True,
        )
        for shape, _ in collections.Counter(shapes).most_common(PROBED_FLAVORS)
        for like in [by_shape[shape]]
    ]
