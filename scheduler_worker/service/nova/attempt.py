"""One attempt at a call: decide, allocate in Placement, and decide again for what it refuses."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future

from msgspec.structs import replace

from scheduler_worker.bus.wire.reply import allocation_request, within_message_limit
from scheduler_worker.engine.booking import new_attempt_id
from scheduler_worker.model.decision import Decision, Selection
from scheduler_worker.model.errors import AllocationUpdateFailed, NoValidHost
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.request import Request
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.placement.api import Candidate, Placement, Refused
from scheduler_worker.service.nova.allocations import AllocationWriter
from scheduler_worker.service.nova.candidates import Candidates
from scheduler_worker.service.nova.cleanup import Cleanup
from scheduler_worker.service.nova.shared_writes import SharedWrites
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.claims.attempts import Allocated

LOG = logging.getLogger(__name__)

INSTANCES_PER_WRITE = 50
# Once Placement has refused so many nodes, the cache is evidently wrong about this request, and it
# is quicker to ask Placement for candidates.
REFUSALS_BEFORE_ASKING = 10

# By instance UUID, the chosen node and then its alternates.
Choices = dict[str, tuple[Selection, ...]]


class ChoseDisabledNode(Exception):
    """The attempt was abandoned. `nodes` are all that the next one must avoid."""

    def __init__(self, nodes: frozenset[NodeKey]) -> None:
        self.nodes = nodes


class Attempt:
    """`disabled` will have the UUIDs of the disabled providers. No node in `avoided` is chosen."""

    def __init__(
        self,
        placement: Placement,
        shared: SharedWrites,
        scheduler: Scheduler,
        cleanup: Cleanup,
        request: Request,
        max_results: int,
        disabled: Future[set[str]],
        avoided: frozenset[NodeKey],
    ) -> None:
        self._placement, self._scheduler, self._cleanup = placement, scheduler, cleanup
        self._id = new_attempt_id()
        self._request = request
        self._writer = AllocationWriter(placement, shared, scheduler, request)
        # These rules may leave only a few hosts, which a limited answer is likely to miss.
        is_picky = request.group or request.hints.keys() & {"same_host", "different_host"}
        self._limit = None if is_picky else max_results
        # None until Placement has been asked for candidates, which most attempts never do.
        self._candidates: Candidates | None = None
        self._refused: set[NodeKey] = set()
        self._disabled, self._avoided = disabled, avoided
        self._has_decided = False
        self._placed: Choices = {}

    def run(self) -> Decision:
        """If it raises, the attempt's claims have ended and its allocations are being undone."""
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
                self._allocate(batch)
        self._check_for_disabled()
        decision = within_message_limit(replace(decision, selections=self._selections()))
        self._scheduler.note_allocations(self._id, self._allocated())
        self._cleanup.trim(write for write in self._writer.written if write.is_on_several_nodes)
        return decision

    def _abandon(self) -> None:
        if self._has_decided:
            self._scheduler.withdraw(self._id, self._request.instance_uuids)
        in_doubt = self._writer.in_doubt
        self._cleanup.undo([*in_doubt, *self._writer.written], now=not in_doubt)

    def _check_for_disabled(self) -> None:
        disabled = self._disabled.result()
        chosen = {
            first.node_key for first, *_ in self._placed.values() if first.node_uuid in disabled
        }
        if chosen and not self._avoided:
            raise ChoseDisabledNode(self._scheduler.owner.run(_nodes_of, disabled) | chosen)

    def _allocated(self) -> dict[str, Allocated]:
        request, written = self._request, self._writer.written
        owned_allocations = {
            each.instance_uuid: each.owned for each in written if request.is_from_client
        }
        return {
            uuid: Allocated(
                first.allocation_request, not request.is_anonymous, owned_allocations.get(uuid)
            )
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
            decision = self._scheduler.select(steered, self._id, detect_contention=True)
        except NoValidHost:
            if not (candidates and candidates.widen()):
                raise
            return self._decide(uuids)
        self._has_decided = True
        self._prefer_reachable_devices(itertools.chain(*decision.selections))
        return decision

    def _prefer_reachable_devices(self, selections: Iterable[Selection]) -> None:
        if self._candidates and self._request.hardware:
            keys = {each.node_key for each in selections}
            self._scheduler.owner.run(_sort_candidates, self._candidates, keys, self._request)

    def _candidate_for(self, selection: Selection) -> Candidate | None:
        uuid = selection.node_uuid
        if uuid is None or selection.node_key in self._refused:
            return None
        if self._candidates and not selection.allocation_request:
            return self._candidates.first_on(uuid)
        return allocation_request(selection)

    def _selections(self) -> tuple[tuple[Selection, ...], ...]:
        chosen = {selections[0].node_key for selections in self._placed.values()}
        in_order = (self._placed[uuid] for uuid in self._request.instance_uuids)
        return tuple((first, *self._still_open(others, chosen)) for first, *others in in_order)

    def _still_open(
        self, alternates: Iterable[Selection], chosen: set[NodeKey]
    ) -> Iterator[Selection]:
        """Alternates are named early, so some may have been refused or chosen since."""
        disabled = self._disabled.result()
        for alternate in alternates:
            candidate = self._candidate_for(alternate)
            is_free = alternate.node_key not in chosen and alternate.node_uuid not in disabled
            if candidate and is_free:
                yield replace(alternate, allocation_request=candidate)

    # Allocating

    def _allocate(self, batch: Choices) -> None:
        """One write nearly always allocates the batch. If not, each instance is tried alone."""
        offers = {uuid: self._candidate_for(selections[0]) for uuid, selections in batch.items()}
        complete = {uuid: candidate for uuid, candidate in offers.items() if candidate}
        if len(complete) == len(batch) > 1:
            with contextlib.suppress(Refused, AllocationUpdateFailed):
                self._writer.write_many(
                    (uuid, batch[uuid][0].node_key, complete[uuid]) for uuid in batch
                )
                return self._note_placed(batch, complete)
        for uuid, selections in batch.items():
            self._allocate_one(uuid, selections)

    def _allocate_one(self, uuid: str, selections: tuple[Selection, ...]) -> None:
        first = selections[0]
        is_placed = self._try_candidates(uuid, selections) or (
            self._ask_about(first) and self._try_candidates(uuid, selections)
        )
        if not is_placed:
            self._refused.add(first.node_key)

    def _try_candidates(self, uuid: str, selections: tuple[Selection, ...]) -> bool:
        """Returns whether Placement accepted one of the candidates on the chosen node."""
        first = selections[0]
        while candidate := self._candidate_for(first):
            try:
                self._writer.write_one(uuid, first.node_key, candidate)
                self._note_placed({uuid: selections}, {uuid: candidate})
                return True
            except Refused as refusal:
                LOG.info("Placement refused %s on %s: %r", uuid, first.node, str(refusal))
                if self._candidates is None or first.allocation_request:
                    break
                self._candidates.drop(first.node_uuid or "", candidate, str(refusal))
        return False

    def _ask_about(self, selection: Selection) -> bool:
        """Ask Placement for more candidates on the node, if that can help. Returns if it did."""
        key = selection.node_key
        if not self._candidates or selection.allocation_request or key in self._refused:
            return False
        report = self._scheduler.owner.run(_report_of, key)
        if not (report and report.facts.uuid):
            return False
        self._candidates.ask_about(report)
        self._prefer_reachable_devices([selection])
        return True

    def _note_placed(self, batch: Choices, candidates: Mapping[str, Candidate]) -> None:
        for uuid, (first, *alternates) in batch.items():
            self._placed[uuid] = replace(first, allocation_request=candidates[uuid]), *alternates


# The rest runs on the owner's thread.


def _nodes_of(cache: HostCache, now: float, uuids: set[str]) -> frozenset[NodeKey]:
    return frozenset(node.key for node in cache.fleet.nodes if node.uuid in uuids)


def _report_of(cache: HostCache, now: float, key: NodeKey) -> HostReport | None:
    node = cache.fleet.get(key)
    return node.report if node else None


def _sort_candidates(
    cache: HostCache, now: float, candidates: Candidates, keys: set[NodeKey], request: Request
) -> None:
    for node in filter(None, map(cache.fleet.get, keys)):
        candidates.prefer_reachable_devices(node, request)
