"""What a shadow does to the cache for one call: decide, compare, and follow Nova's choice.

Where a method takes `calls`, the first is the one in question and the rest came after it.
"""

import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.engine.booking import Booking
from scheduler_worker.model.bridge import ChosenNodes
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.model.request import Request
from scheduler_worker.service.scheduler import Refused, Scheduler
from scheduler_worker.service.shadow.call import Call
from scheduler_worker.service.shadow.differences import BREACH, Difference, claim_on, differences
from scheduler_worker.service.shadow.rewind import is_given, rewound
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft

Verdict = Literal["same", "tied", "different", "unknown"]
Finding = tuple[Verdict, list[Difference]]

_DIFFERENCES_PER_CALL = 20
_BY_HARDWARE = re.compile(r"(NUMATopology|PciPassthrough)\w+ refuses|PCIWeigher")


class Judge:
    def __init__(self, conf: cfg.ConfigOpts, scheduler: Scheduler) -> None:
        self._subset_size: int = conf.filter_scheduler.host_subset_size
        self._scheduler = scheduler

    def decide(self, calls: Sequence[Call], request: Request) -> Decision:
        """As a worker that serves would, but it claims nothing. Raises NoValidHost."""

        def decide(cache: HostCache, now: float) -> Decision:
            with _before(calls, cache, now) as draft:
                started = time.perf_counter()
                try:
                    return replace(
                        self._decide(draft, request), open_claims=cache.claims.open_count
                    )
                finally:
                    calls[0].seconds = time.perf_counter() - started

        decision = self._scheduler.owner.run(decide)
        if decision.refusal is not None:
            raise Refused(decision)
        return decision

    def compare(self, calls: Sequence[Call], theirs: ChosenNodes) -> Finding:
        call, ours = calls[0], calls[0].ours
        if ours is None:
            return "unknown", []
        hosts, uuid = [first.host for first, *_ in ours.selections], call.request.instance_uuids[0]
        our_host, their_host = next(iter(hosts), None), theirs[0][0] if theirs else None
        if call.has_failed:
            return "different", [Difference(uuid, None, their_host, f"We fail: {ours.refusal}")]
        agrees, group = sorted(hosts) == sorted(host for host, _ in theirs), call.request.group
        # We too may have chosen before we knew where Nova put an earlier member.
        if agrees and not (theirs and group and group.policy.is_hard):
            return "same", []

        def compare(cache: HostCache, now: float) -> Finding:
            is_reported = any(
                each in node.listed and is_given(node, each, call.request)
                for each in call.request.instance_uuids
                for node in cache.fleet.locate(each)
            )
            with _before(calls, cache, now) as draft:
                if not theirs:
                    if self._decide(draft, call.request).refusal is not None:
                        return "same", []
                    reason = f"Nova refused, and none of our steps refuses {our_host}."
                    return "different", [Difference(uuid, our_host, None, reason)]
                request = self._scheduler.engine.prefilter(call.request, cache)
                engine = self._scheduler.engine
                found = differences(engine, draft, request, theirs, self._subset_size)
                listed = [x for x in found if BREACH in x.reason or not agrees]
                del listed[_DIFFERENCES_PER_CALL:]
            if not listed:
                return "same" if agrees else "tied", []
            # Its own guest may be what takes the CPUs or the devices of Nova's node.
            if (
                is_reported
                and request.hardware
                and any(_BY_HARDWARE.search(x.reason) for x in listed)
            ):
                return "unknown", []
            return "different", listed

        try:
            return self._scheduler.owner.run(compare)
        except SchedulerError as error:
            return "different", [Difference(uuid, None, their_host, str(error))]

    def follow(self, call: Call, theirs: ChosenNodes) -> None:
        """Claim what Nova chose, until the hosts report it."""

        def follow(draft: Draft) -> None:
            cache, engine = draft.cache, self._scheduler.engine
            draft.remove(cache.claims.unconfirmed(call.request.instance_uuids))
            booking = Booking(draft, call.request, call.id)
            with rewound(cache, [call]):
                for uuid, key in zip(call.request.instance_uuids, theirs, strict=True):
                    if node := cache.fleet.get(key):
                        # Dated back, as reports that show it may have been made meanwhile.
                        made_at = min(call.began_at, draft.now)
                        claim = replace(claim_on(node, uuid, engine, booking), created_at=made_at)
                        booking.place([claim])
            draft.keep()
            cache.claims.confirm(booking.claims, draft.now)

        if theirs:
            self._scheduler.transactions.run(follow)

    def _decide(self, draft: Draft, request: Request) -> Decision:
        return self._scheduler.engine.decide(draft, request)


@contextlib.contextmanager
def _before(calls: Sequence[Call], cache: HostCache, now: float) -> Iterator[Draft]:
    """A draft in which none of the calls has been answered."""
    with rewound(cache, calls), Draft(cache, now) as draft:
        draft.remove(
            [
                claim
                for call in calls
                for uuid in call.request.instance_uuids
                for claim in cache.claims.of_instance(uuid)
                if call.id in claim.attempts
            ]
        )
        yield draft
