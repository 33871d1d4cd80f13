"""One run of a list of requests, under one set of options."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scheduler_worker.engine.driver import Driver
from scheduler_worker.hosts.cache import HostCache
from scheduler_worker.hosts.trial import Trial
from scheduler_worker.model.errors import NoValidHost, UnsupportedPolicyException
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, VCPU
from scheduler_worker.model.request import Request
from scheduler_worker.plugin import Mask

RESOURCES = (VCPU, MEMORY_MB, DISK_GB)
SAMPLES = 100
# Room is stranded where none of this many of the commonest flavors fits.
PROBED_FLAVORS = 50


class Deletion(NamedTuple):
    instance_uuids: tuple[str, ...]


class Event(NamedTuple):
    # Where it stands in its file.
    line: int
    action: Request | Deletion


class Sample(NamedTuple):
    """The state after a number of events. Shares are of the up hosts' limits, by resource."""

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
    """The clock stands still, so no host goes stale and no claim runs out."""

    def __init__(
        self,
        driver: Driver,
        cache: HostCache,
        now: float,
        prefilter: Callable[[Request, HostCache], Request],
    ) -> None:
        self._driver = driver
        self._cache = cache
        self._now = now
        self._prefilter = prefilter
        # These count instances.
        self._placed = self._refused = 0
        self.first_refusal: Refused | None = None

    def run(self, events: Sequence[Event]) -> Iterator[Sample]:
        """Yields a sample at the start, at the end, and evenly between."""
        probes = _commonest_flavors(events)
        stride = max(len(events) // SAMPLES, 1)
        yield self._sample(0, probes)
        for done, (line, action) in enumerate(events, 1):
            if isinstance(action, Deletion):
                self._cache.claims.drop(self._cache.claims.unconfirmed(action.instance_uuids))
            elif (reason := self._place(action)) is None:
                self._placed += len(action.instance_uuids)
            else:
                self._refused += len(action.instance_uuids)
                self.first_refusal = self.first_refusal or Refused(line, reason)
            if done % stride == 0 or done == len(events):
                yield self._sample(done, probes)

    def _place(self, request: Request) -> str | None:
        """Returns the reason, if it is refused."""
        try:
            with Trial(self._cache, self._prefilter(request, self._cache), self._now) as trial:
                refusal = self._driver.decide(trial).refusal
                if refusal is None:
                    trial.keep()
                return refusal
        except (NoValidHost, UnsupportedPolicyException) as error:
            return str(error)

    def _sample(self, events: int, probes: Sequence[Request]) -> Sample:
        fleet = self._cache.fleet
        is_up = fleet.is_up(self._now)
        is_full = np.logical_and.reduce([is_up, *(~self._fitting(probe) for probe in probes)])
        used, stranded = {}, {}
        for resource in RESOURCES:
            stocks = fleet.stocks(resource)
            limits = stocks.usable * stocks.ratio
            counted = is_up & np.isfinite(limits)
            if total := limits[counted].sum():
                used[resource] = float(stocks.used[counted].sum() / total)
                free = np.maximum(limits - stocks.used, 0)
                stranded[resource] = float(free[counted & is_full].sum() / total)
        in_use = int(np.count_nonzero(fleet.figures.num_instances))
        return Sample(events, self._placed, self._refused, in_use, used, stranded)

    def _fitting(self, request: Request) -> Mask:
        search = self._driver.search(Trial(self._cache, request, self._now))
        try:
            self._driver.funnel(request).narrow(search)
        except NoValidHost:
            return search.fleet.mask_of([])
        return search.candidates


def _commonest_flavors(events: Sequence[Event]) -> list[Request]:
    """A lone instance of each, free of groups, hints and zones."""
    requests = [action for _, action in events if isinstance(action, Request)]
    shapes = [repr((request.flavor, request.demand)) for request in requests]
    by_shape = dict(zip(shapes, requests, strict=True))
    return [
        Request(("probe",), like.flavor, like.demand, like.granular, like.hardware, like.image)
        for shape, _ in collections.Counter(shapes).most_common(PROBED_FLAVORS)
        for like in [by_shape[shape]]
    ]
