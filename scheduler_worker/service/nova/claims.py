"""Claiming in Placement what the scheduler has chosen. Nobody else waits while Placement works."""

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.bus.rpc import arrival
from scheduler_worker.bus.wire.reply import allocation_request, within_message_limit
from scheduler_worker.engine.booking import new_attempt_id
from scheduler_worker.model.decision import Decision, Selection
from scheduler_worker.model.errors import AllocationUpdateFailed, NoValidHost, SchedulerUnavailable
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import Request
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.placement.api import (
    Candidate,
    Consumer,
    Placement,
    Refused,
    allocations_of,
)
from scheduler_worker.openstack.placement.retry import retrying, through_outage
from scheduler_worker.service.nova.audit import Audit
from scheduler_worker.service.nova.candidates import Candidates
from scheduler_worker.service.nova.cleanup import Cleanup, Write, is_latest, whereabouts
from scheduler_worker.service.scheduler import Contended, Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.claims.attempts import Allocated

LOG = logging.getLogger(__name__)

INSTANCES_PER_WRITE = 50
# After so many the cache is evidently wrong about this request, and asking is the quicker way.
REFUSALS_BEFORE_ASKING = 10
# How long a call waits for the outcome of other attempts that hold the room that it needs.
CONTENTION_SECONDS = 5.0
# Each try but the first reads what the instance holds, which another attempt may be changing.
_TRIES_PER_WRITE = 4
# As many as calls have threads by default, so that none waits for another's listing.
_LISTERS = 64
# Placement's own stand-in for an unknown project or user.
_NOBODY = "00000000-0000-0000-0000-000000000000"

Choices = dict[str, tuple[Selection, ...]]


class PlacementClaims:
    """Selects as the scheduler does, and returns only what Placement has accepted too."""

    def __init__(self, conf: cfg.ConfigOpts, placement: Placement, scheduler: Scheduler) -> None:
        self.conf = conf
        self.placement = placement
        self.scheduler = scheduler
        self.cleanup = Cleanup(placement, scheduler)
        self.audit = Audit(placement, scheduler)
        self._listers = ThreadPoolExecutor(_LISTERS, "disabled")
        self._listing: tuple[float, Future[set[str]]] = -math.inf, Future()
        scheduler.allocator = self

    def select(self, request: Request) -> Decision:
        work = self.scheduler.select if request.is_rebuild else self._attempt
        # It holds nothing while it waits, or two calls might wait for each other.
        return retrying(functools.partial(work, request), Contended, CONTENTION_SECONDS)

    def give_back(self, unused: list[Claim]) -> None:
        self.cleanup.give_back(unused, now=True)

    def keep_up(self, expired: list[Claim]) -> None:
        self.cleanup.give_back(expired, now=False)
        self.audit.start()

    def _attempt(self, request: Request) -> Decision:
        """Nova may have disabled a host just now. That is rare, so it is asked beside the claim."""
        disabled = self._list_disabled(request)
        try:
            return _Attempt(self, request, disabled).run()
        except NoValidHost:
            disabled.result()  # an outage is no refusal
            raise
        except _ChoseDisabledNode as error:
            return _Attempt(self, request, disabled, error.nodes).run()

    def _list_disabled(self, request: Request) -> Future[set[str]]:
        """Any listing will do that began after the call arrived."""
        began_at, listing = self._listing
        if began_at < arrival.of_this_call():
            began_at = time.monotonic()
            listing = self._listers.submit(self.placement.disabled, request.request_id)
            self._listing = began_at, listing
        return listing


class _ChoseDisabledNode(Exception):
    def __init__(self, nodes: frozenset[NodeKey]) -> None:
        self.nodes = nodes


class _Attempt:
    """One call: decide, allocate, and decide again for the instances that were refused."""

    def __init__(
        self,
        claims: PlacementClaims,
        request: Request,
        disabled: Future[set[str]],
        avoided: frozenset[NodeKey] = frozenset(),
    ) -> None:
        self._placement, self._scheduler = claims.placement, claims.scheduler
        self._cleanup = claims.cleanup
        self._id = new_attempt_id()
        self._request = request
        # These rules may leave only a few hosts, which a limited answer is likely to miss.
        is_picky = request.group or request.hints.keys() & {"same_host", "different_host"}
        self._limit = None if is_picky else claims.conf.scheduler.max_placement_results
        self._candidates: Candidates | None = None
        self._refused: set[NodeKey] = set()
        self._disabled, self._avoided = disabled, avoided
        self._has_decided = False
        self._placed: Choices = {}
        self._written: list[Write] = []
        self._in_doubt: list[Write] = []

    def run(self) -> Decision:
        try:
            return self._place_all()
        except Exception:
            self._abandon()
            raise

    def _place_all(self) -> Decision:
        uuids = self._request.instance_uuids
        owner, must_ask = self._scheduler.owner, self._request.spans_providers
        while pending := tuple(uuid for uuid in uuids if uuid not in self._placed):
            if not self._candidates and (must_ask or len(self._refused) >= REFUSALS_BEFORE_ASKING):
                self._candidates = Candidates(self._placement, owner, self._request, self._limit)
            decision = self._decide(pending)
            choices = iter(zip(pending, decision.selections, strict=True))
            while batch := dict(itertools.islice(choices, INSTANCES_PER_WRITE)):
                self._claim(batch)
        self._check_for_disabled()
        decision = within_message_limit(replace(decision, selections=self._selections()))
        self._scheduler.note_allocations(self._id, self._allocated())
        self._cleanup.trim(write for write in self._written if write.is_on_several_nodes)
        return decision

    def _abandon(self) -> None:
        if self._has_decided:
            self._scheduler.withdraw(self._id, self._request.instance_uuids)
        self._cleanup.undo([*self._in_doubt, *self._written], now=not self._in_doubt)

    def _check_for_disabled(self) -> None:
        disabled = self._disabled.result()
        chosen = {
            first.node_key for first, *_ in self._placed.values() if first.node_uuid in disabled
        }
        if chosen and not self._avoided:
            others = self._scheduler.owner.run(lambda cache, now: _nodes_of(disabled, cache))
            raise _ChoseDisabledNode(others | chosen)

    def _allocated(self) -> dict[str, Allocated]:
        request = self._request
        loans = {each.instance_uuid: each.loan for each in self._written if request.is_from_client}
        return {
            uuid: Allocated(first.allocation_request, not request.is_anonymous, loans.get(uuid))
            for uuid, (first, *_) in self._placed.items()
        }

    # Deciding

    def _decide(self, uuids: tuple[str, ...]) -> Decision:
        request = replace(
            self._request, instance_uuids=uuids, refused_nodes=self._avoided | self._refused
        )
        candidates = self._candidates
        try:
            steered = candidates.steer(request) if candidates else request
            decision = self._scheduler.select(steered, self._id)
        except NoValidHost:
            if not (candidates and candidates.widen()):
                raise
            return self._decide(uuids)
        self._has_decided = True
        self._prefer_reachable_devices(itertools.chain(*decision.selections))
        return decision

    def _prefer_reachable_devices(self, selections: Iterable[Selection]) -> None:
        if (candidates := self._candidates) and self._request.hardware:
            keys = {each.node_key for each in selections}

            def sort(cache: HostCache, now: float) -> None:
                for node in filter(None, map(cache.fleet.get, keys)):
                    candidates.prefer_reachable_devices(node, self._request)

            self._scheduler.owner.run(sort)

    def _candidate_for(self, selection: Selection) -> Candidate | None:
        uuid = selection.node_uuid
        if uuid is None or selection.node_key in self._refused:
            return None
        if self._candidates and not selection.allocation_request:
            return self._candidates.first_on(uuid)
        return allocation_request(selection)

    def _selections(self) -> tuple[tuple[Selection, ...], ...]:
        """Alternates are named early, so some may have been refused or chosen since."""
        chosen = {selections[0].node_key for selections in self._placed.values()}
        disabled = self._disabled.result()

        def still_open(alternates: Iterable[Selection]) -> Iterable[Selection]:
            for alternate in alternates:
                candidate = self._candidate_for(alternate)
                if (
                    candidate
                    and alternate.node_key not in chosen
                    and alternate.node_uuid not in disabled
                ):
                    yield replace(alternate, allocation_request=candidate)

        in_order = (self._placed[uuid] for uuid in self._request.instance_uuids)
        return tuple((first, *still_open(alternates)) for first, *alternates in in_order)

    # Allocating

    def _claim(self, batch: Choices) -> None:
        """One write nearly always does it. If not, find out which instances are the trouble."""
        offers = {uuid: self._candidate_for(selections[0]) for uuid, selections in batch.items()}
        complete = {uuid: candidate for uuid, candidate in offers.items() if candidate}
        if len(complete) == len(batch) > 1:
            with contextlib.suppress(Refused, AllocationUpdateFailed):
                writes = [self._write_of(uuid, batch[uuid][0], complete[uuid]) for uuid in batch]
                return self._write(writes, batch, complete)
        for uuid, selections in batch.items():
            self._claim_one(uuid, selections)

    def _claim_one(self, uuid: str, selections: tuple[Selection, ...]) -> None:
        first = selections[0]
        is_placed = self._try_candidates(uuid, selections) or (
            self._ask_about(first) and self._try_candidates(uuid, selections)
        )
        if not is_placed:
            self._refused.add(first.node_key)

    def _try_candidates(self, uuid: str, selections: tuple[Selection, ...]) -> bool:
        first = selections[0]
        while candidate := self._candidate_for(first):
            try:
                self._allocate(uuid, selections, candidate)
                return True
            except Refused as refusal:
                LOG.info("Placement refused %s on %s: %r", uuid, first.node, str(refusal))
                if self._candidates is None or first.allocation_request:
                    break
                self._candidates.drop(first.node_uuid or "", candidate, str(refusal))
        return False

    def _ask_about(self, selection: Selection) -> bool:
        """Says whether Placement was asked for more candidates on the node."""
        key = selection.node_key
        if not self._candidates or selection.allocation_request or key in self._refused:
            return False
        report = self._scheduler.owner.run(
            lambda cache, now: (x := cache.fleet.get(key)) and x.report
        )
        if not (report and report.facts.uuid):
            return False
        self._candidates.ask_about(report)
        self._prefer_reachable_devices([selection])
        return True

    def _allocate(self, uuid: str, selections: tuple[Selection, ...], candidate: Candidate) -> None:
        # Assume that the instance holds nothing yet, which saves a round trip.
        held = Consumer()
        for tries_left in reversed(range(_TRIES_PER_WRITE)):
            write = self._write_of(uuid, selections[0], candidate, held)
            try:
                return self._write([write], {uuid: selections}, {uuid: candidate})
            except AllocationUpdateFailed:
                if not tries_left:
                    raise
            found = self._placement.consumer(uuid, self._request.request_id)
            # A claim on a deleted provider leaves an empty consumer, which shows no generation.
            is_hidden = found.generation is None and held.generation is None
            held = Consumer(generation=0) if is_hidden else found

    def _write(
        self, writes: list[Write], batch: Choices, candidates: Mapping[str, Candidate]
    ) -> None:
        if not self._request.is_anonymous:
            through_outage(functools.partial(self._send, writes))
            self._written += writes
        for uuid, (first, *alternates) in batch.items():
            self._placed[uuid] = replace(first, allocation_request=candidates[uuid]), *alternates

    def _send(self, writes: list[Write]) -> None:
        request_id = self._request.request_id
        try:
            self._placement.write(
                {each.instance_uuid: each.consumer for each in writes}, request_id
            )
        except SchedulerUnavailable:
            self._in_doubt += [write for write in writes if write not in self._in_doubt]
            raise
        except AllocationUpdateFailed:
            # The conflict may be with the very same write, whose answer was lost.
            for write in writes:
                if write not in self._in_doubt or not is_latest(
                    write, self._placement.consumer(write.instance_uuid, request_id)
                ):
                    raise

    def _write_of(
        self, uuid: str, selection: Selection, candidate: Candidate, held: Consumer | None = None
    ) -> Write:
        """An evacuation keeps its source, and any other answer stands while its claim does."""
        request, node, held = self._request, selection.node_key, held or Consumer()
        nodes, kept, loan = {}, {}, None
        if before := held.allocations:
            where = whereabouts(self._scheduler, uuid)
            nodes = self._trees_of({*before, *allocations_of(candidate)}, where.listed)
            loan = next((loan for loan in where.loans if is_latest(loan, held)), None)
            others = (None, *where.claimed - {node})
            kept = {
                provider: before[provider] for provider in before if nodes.get(provider) in others
            }
        owner = request.project_id or _NOBODY, request.user_id or _NOBODY
        consumer = Consumer(allocations_of(candidate) | kept, held.generation, *owner)
        return Write(uuid, node, consumer, before, nodes, loan)

    def _trees_of(self, providers: set[str], listed: set[NodeKey]) -> dict[str, NodeKey]:
        """The node of each provider, for the nodes that the instance cannot be coming from."""
        ignored = {host.lower() for host in self._request.ignore_hosts}
        roots = self._scheduler.owner.run(
            lambda cache, now: {
                node.key: node.uuid
                for node in cache.fleet.nodes
                if node.uuid
                and node.uuid in providers
                and node.report.enabled
                and node.host.lower() not in ignored
                and node.key not in listed
            }
        )
        return {
            provider["uuid"]: key
            for key, root in roots.items()
            for provider in self._placement.providers(in_tree=root)
        }


def _nodes_of(uuids: set[str], cache: HostCache) -> frozenset[NodeKey]:
    return frozenset(node.key for node in cache.fleet.nodes if node.uuid in uuids)
