"""What a shadow does to the cache for one call: decide, compare, and follow Nova's choice.

Where a method takes `calls`, the first is the one in question and the rest came after it.
"""

import contextlib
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
from scheduler_worker.openstack.nova_plugins.process import once_plugins_run
from scheduler_worker.service.scheduler import RefusedDecision, Scheduler
from scheduler_worker.service.shadow.call import Call
from scheduler_worker.service.shadow.differences import Difference, claim_on, differences
from scheduler_worker.service.shadow.rewind import is_given, rewind
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft

Verdict = Literal["same", "tied", "different", "unknown"]
Comparison = tuple[Verdict, list[Difference]]

_DIFFERENCES_PER_CALL = 20
# These read a node's pinned CPUs and devices, which `rewind` cannot free.
_HARDWARE_PLUGINS = frozenset({"NUMATopologyFilter", "PciPassthroughFilter", "PCIWeigher"})


class Judge:
    def __init__(self, conf: cfg.ConfigOpts, scheduler: Scheduler) -> None:
        self._subset_size: int = conf.filter_scheduler.host_subset_size
        self._scheduler = scheduler

    def decide(self, calls: Sequence[Call], request: Request) -> Decision:
        """Decide as a worker that serves would, but claim nothing. Raises NoValidHost."""
        decision = once_plugins_run(lambda: self._scheduler.owner.run(self._decide, calls, request))
        if decision.refusal is not None:
            raise RefusedDecision(decision)
        return decision

    def compare(self, calls: Sequence[Call], theirs: ChosenNodes) -> Comparison:
        """Judge Nova's answer, `theirs`, against our own. No nodes mean that Nova refused."""
        call, ours = calls[0], calls[0].ours
        if ours is None:
            return "unknown", []
        hosts, uuid = [first.host for first, *_ in ours.selections], call.request.instance_uuids[0]
        their_host = theirs[0][0] if theirs else None
        if call.has_failed:
            reason = f"The shadow could not handle the call: {ours.refusal}"
            return "different", [Difference(uuid, None, their_host, reason)]
        agrees, group = sorted(hosts) == sorted(host for host, _ in theirs), call.request.group
        # Agreeing proves nothing under a hard rule: we too may have chosen before we knew where
        # Nova put an earlier member of the group.
        if agrees and not (theirs and group and group.policy.is_hard):
            return "same", []
        try:
            if theirs:
                return self._scheduler.owner.run(self._compare_picks, calls, theirs, agrees)
            if self._scheduler.owner.run(self._would_refuse, calls):
                return "same", []
        except SchedulerError as error:
            return "different", [Difference(uuid, None, their_host, str(error))]
        reason = f"Nova refused the request, but no filter of the shadow refuses {hosts[0]}."
        return "different", [Difference(uuid, hosts[0], None, reason)]

    def follow(self, call: Call, theirs: ChosenNodes) -> None:
        """Claim what Nova chose, until the hosts report it."""
        if theirs:
            self._scheduler.committer.run(self._follow, call, theirs)

    # On the owner's thread

    def _decide(
        self, cache: HostCache, now: float, calls: Sequence[Call], request: Request
    ) -> Decision:
        with _before(calls, cache, now) as draft:
            started = time.perf_counter()
            try:
                decision = self._scheduler.engine.decide(draft, request)
                return replace(decision, open_claims=cache.claims.open_count)
            finally:
                calls[0].seconds = time.perf_counter() - started

    def _would_refuse(self, cache: HostCache, now: float, calls: Sequence[Call]) -> bool:
        with _before(calls, cache, now) as draft:
            return self._scheduler.engine.decide(draft, calls[0].request).refusal is not None

    def _compare_picks(
        self, cache: HostCache, now: float, calls: Sequence[Call], theirs: ChosenNodes, agrees: bool
    ) -> Comparison:
        engine, request = self._scheduler.engine, calls[0].request
        is_reported = any(
            uuid in node.listed and is_given(node, uuid, request)
            for uuid in request.instance_uuids
            for node in cache.fleet.locate(uuid)
        )
        with _before(calls, cache, now) as draft:
            request = engine.prefilter(request, cache)
            found = differences(engine, draft, request, theirs, self._subset_size)
            listed = [each for each in found if each.breaks_hard_rule or not agrees]
        del listed[_DIFFERENCES_PER_CALL:]
        if not listed:
            return "same" if agrees else "tied", []
        # The instance itself may be what now takes the CPUs or the devices of Nova's node.
        if is_reported and request.hardware and any(x.plugins & _HARDWARE_PLUGINS for x in listed):
            return "unknown", []
        return "different", [each.difference for each in listed]

    def _follow(self, draft: Draft, call: Call, theirs: ChosenNodes) -> None:
        cache, engine = draft.cache, self._scheduler.engine
        draft.remove(cache.claims.unconfirmed(call.request.instance_uuids))
        booking = Booking(draft, call.request, call.id)
        # The claims are dated back, as reports that show the instances may have been made since.
        made_at = min(call.began_at, draft.now)
        with draft.trial():
            rewind(draft, [call])
            for uuid, key in zip(call.request.instance_uuids, theirs, strict=True):
                if node := cache.fleet.get(key):
                    claim = claim_on(node, uuid, engine, booking)
                    booking.place([replace(claim, created_at=made_at)])
        draft.add(booking.claims)
        draft.keep()
        cache.claims.confirm(booking.claims, draft.now)


@contextlib.contextmanager
def _before(calls: Sequence[Call], cache: HostCache, now: float) -> Iterator[Draft]:
    """A draft in which none of the calls has been answered."""
    with Draft(cache, now) as draft:
        rewind(draft, calls)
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
