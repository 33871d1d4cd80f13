"""Claiming in Placement what the scheduler has chosen. No lock is held while Placement works."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Mapping

from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.model.decision import Decision, Selection
from scheduler_worker.model.errors import AllocationUpdateFailed, NoValidHost, SchedulerUnavailable
from scheduler_worker.model.request import Request
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.candidates import Candidates, needs_candidates
from scheduler_worker.openstack.placement import (
    Allocations,
    Candidate,
    Consumer,
    Placement,
    Refused,
    allocations_of,
)
from scheduler_worker.openstack.strays import Strays, Write
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.wire.reply import allocation_request

LOG = logging.getLogger(__name__)

INSTANCES_PER_WRITE = 50
# After so many the cache is evidently wrong about this request, and asking is the quicker way.
REFUSALS_BEFORE_ASKING = 10
# Placement's own stand-in for an unknown project or user.
_NOBODY = "00000000-0000-0000-0000-000000000000"

Choices = dict[str, tuple[Selection, ...]]


class PlacementClaims:
    """Selects as the scheduler does, and returns only what Placement has accepted too."""

    def __init__(self, conf: cfg.ConfigOpts, placement: Placement, scheduler: Scheduler) -> None:
        self.conf = conf
        self.placement = placement
        self.scheduler = scheduler
        self.strays = Strays(placement, self._is_in_use)

    def select(self, request: Request) -> Decision:
        if request.is_rebuild:
            return self.scheduler.select(request)
        attempt = _Attempt(self, request)
        try:
            return attempt.run()
        except Exception:
            attempt.abandon()
            raise

    def _is_in_use(self, write: Write) -> bool:
        with self.scheduler.reading() as cache:
            return any(node.key == write.node for node in cache.fleet.holding(write.instance_uuid))


class _Attempt:
    """One request: decide, claim, and decide again for the instances that were refused."""

    def __init__(self, claims: PlacementClaims, request: Request) -> None:
        self._placement, self._scheduler = claims.placement, claims.scheduler
        self._strays = claims.strays
        self._request = request
        # These rules may leave only a few hosts, which a limited answer is likely to miss.
        is_picky = request.group or request.hints.keys() & {"same_host", "different_host"}
        self._limit = None if is_picky else claims.conf.scheduler.max_placement_results
        self._candidates: Candidates | None = None
        self._refused: set[NodeKey] = set()
        self._has_decided = False
        self._placed: Choices = {}
        self._written: list[Write] = []
        self._in_doubt: list[Write] = []

    def run(self) -> Decision:
        uuids = self._request.instance_uuids
        with self._scheduler.reading() as cache:
            # The bridge reports no node without Placement, so an empty cache may mean an outage.
            must_ask = not cache.fleet or needs_candidates(self._request, cache.fleet)
        while pending := tuple(uuid for uuid in uuids if uuid not in self._placed):
            if not self._candidates and (must_ask or len(self._refused) >= REFUSALS_BEFORE_ASKING):
                self._candidates = Candidates(self._placement, self._request, self._limit)
            decision = self._decide(pending)
            choices = iter(zip(pending, decision.selections, strict=True))
            while batch := dict(itertools.islice(choices, INSTANCES_PER_WRITE)):
                self._claim(batch)
        self._strays.forget(uuids)
        return replace(decision, selections=self._selections())

    def abandon(self) -> None:
        if self._has_decided:
            with contextlib.suppress(SchedulerUnavailable):  # then the claims run out by themselves
                self._scheduler.release(self._request.instance_uuids)
        if self._in_doubt:
            self._strays.watch([*self._in_doubt, *self._written])
        else:
            self._strays.undo(self._written)

    # Deciding

    def _decide(self, uuids: tuple[str, ...]) -> Decision:
        request = replace(
            self._request, instance_uuids=uuids, refused_nodes=frozenset(self._refused)
        )
        candidates = self._candidates
        try:
            decision = self._scheduler.select(candidates.steer(request) if candidates else request)
        except NoValidHost:
            if candidates is None or candidates.is_complete:
                raise
            self._candidates = Candidates(self._placement, self._request, limit=None)
            return self._decide(uuids)
        self._has_decided = True
        if candidates and request.hardware:
            with self._scheduler.reading() as cache:
                for key in {each.node_key for each in itertools.chain(*decision.selections)}:
                    if node := cache.fleet.get(key):
                        candidates.prefer_reachable_devices(node, request)
        return decision

    def _candidate_for(self, selection: Selection) -> Candidate | None:
        uuid = selection.node_uuid
        if uuid is None or selection.node_key in self._refused:
            return None
        if self._candidates:
            return self._candidates.first_on(uuid)
        return allocation_request(selection)

    def _selections(self) -> tuple[tuple[Selection, ...], ...]:
        """Alternates are named early, so some may have been refused or chosen since."""
        chosen = {selections[0].node_key for selections in self._placed.values()}

        def still_open(alternates: Iterable[Selection]) -> Iterable[Selection]:
            for alternate in alternates:
                candidate = self._candidate_for(alternate)
                if candidate and alternate.node_key not in chosen:
                    yield replace(alternate, allocation_request=candidate)

        in_order = (self._placed[uuid] for uuid in self._request.instance_uuids)
        return tuple((first, *still_open(alternates)) for first, *alternates in in_order)

    # Claiming

    def _claim(self, batch: Choices) -> None:
        """One write nearly always does it. If not, find out which instances are the trouble."""
        offers = {uuid: self._candidate_for(selections[0]) for uuid, selections in batch.items()}
        complete = {uuid: candidate for uuid, candidate in offers.items() if candidate}
        if len(complete) == len(batch) > 1:
            with contextlib.suppress(Refused, AllocationUpdateFailed):
                return self._write(batch, complete)
        for uuid, selections in batch.items():
            self._claim_one(uuid, selections)

    def _claim_one(self, uuid: str, selections: tuple[Selection, ...]) -> None:
        first = selections[0]
        while candidate := self._candidate_for(first):
            try:
                try:
                    # Assume that the instance holds nothing yet, which saves a round trip.
                    return self._write({uuid: selections}, {uuid: candidate})
                except AllocationUpdateFailed:
                    return self._write({uuid: selections}, {uuid: candidate}, self._held_by(uuid))
            except Refused as refusal:
                LOG.info("Placement refused %s on %s: %r", uuid, first.node, str(refusal))
                if self._candidates is None:
                    break
                self._candidates.drop(first.node_uuid or "", candidate, str(refusal))
        self._refused.add(first.node_key)

    def _write(
        self, batch: Choices, candidates: Mapping[str, Candidate], held: Consumer | None = None
    ) -> None:
        request, held = self._request, held or Consumer()
        owner = request.project_id or _NOBODY, request.user_id or _NOBODY
        writes = []
        for uuid, selections in batch.items():
            allocations = allocations_of(candidates[uuid]) | held.allocations
            consumer = Consumer(allocations, held.generation, *owner)
            writes.append(Write(uuid, selections[0].node_key, consumer, held.allocations))

        if not request.is_anonymous:
            try:
                consumers = {write.instance_uuid: write.consumer for write in writes}
                self._placement.write(consumers, request.request_id)
            except SchedulerUnavailable:
                self._in_doubt = writes
                raise
            self._written += writes
        for uuid, (first, *alternates) in batch.items():
            self._placed[uuid] = replace(first, allocation_request=candidates[uuid]), *alternates

    def _held_by(self, instance_uuid: str) -> Consumer:
        found = self._placement.consumer(instance_uuid, self._request.request_id)
        kept = found.allocations and self._to_keep(instance_uuid, found.allocations)
        # A claim on a deleted provider leaves an empty consumer, which shows no generation.
        return Consumer(kept, found.generation or 0)

    def _to_keep(self, instance_uuid: str, held: Allocations) -> Allocations:
        """An evacuation keeps its source. What an earlier try of this request took is dropped."""
        ignored = {host.lower() for host in self._request.ignore_hosts}
        with self._scheduler.reading() as cache:
            abandoned = [
                node.report.facts.uuid
                for node in cache.fleet.nodes
                if node.report.facts.uuid in held
                and node.report.enabled
                and node.host.lower() not in ignored
                and instance_uuid not in (node.report.instances or ())
            ]
        dropped = {
            provider["uuid"]
            for root in abandoned
            for provider in self._placement.providers(in_tree=root)
        }
        return {uuid: resources for uuid, resources in held.items() if uuid not in dropped}
