"""Writing one attempt's allocations to Placement, and remembering them so as to undo them."""

import functools
from collections.abc import Iterable

from scheduler_worker.model.errors import AllocationUpdateFailed, SchedulerUnavailable
from scheduler_worker.model.request import Request
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.placement.api import Candidate, Consumer, Placement, allocations_of
from scheduler_worker.openstack.placement.retry import through_outage
from scheduler_worker.service.nova.cleanup import Write, is_latest, whereabouts
from scheduler_worker.service.nova.shared_writes import SharedWrites
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache

# Each try but the first reads what the instance holds, which another attempt may be changing.
_TRIES_PER_WRITE = 4
# Placement's own stand-in for an unknown project or user.
_NOBODY = "00000000-0000-0000-0000-000000000000"


class AllocationWriter:
    """A write raises Refused if a provider lacks the room, or AllocationUpdateFailed in a race."""

    def __init__(
        self, placement: Placement, shared: SharedWrites, scheduler: Scheduler, request: Request
    ) -> None:
        self.written: list[Write] = []
        # Placement did not answer these writes, which may have arrived or may yet arrive.
        self.in_doubt: list[Write] = []
        self._placement = placement
        self._shared = shared
        self._scheduler = scheduler
        self._request = request

    def write_many(self, choices: Iterable[tuple[str, NodeKey, Candidate]]) -> None:
        """Allocate to all of these instances or to none. It fails if any has allocations."""
        self._write([self._prepare(*choice, Consumer()) for choice in choices])

    def write_one(self, uuid: str, node: NodeKey, candidate: Candidate) -> None:
        # Assume that the instance holds nothing yet, which saves a round trip.
        held = Consumer()
        for tries_left in reversed(range(_TRIES_PER_WRITE)):
            write = self._prepare(uuid, node, candidate, held)
            try:
                return self._write([write])
            except AllocationUpdateFailed:
                if not tries_left:
                    raise
            found = self._placement.consumer(uuid, self._request.request_id)
            # A claim on a deleted provider leaves an empty consumer, which shows no generation.
            is_hidden = found.generation is None and held.generation is None
            held = Consumer(generation=0) if is_hidden else found

    def _write(self, writes: list[Write]) -> None:
        # If the caller named no instances, nobody could ever delete their allocations.
        if not self._request.is_anonymous:
            through_outage(functools.partial(self._send, writes))
            self.written += writes

    def _send(self, writes: list[Write]) -> None:
        request_id = self._request.request_id
        # The failure of a shared write may be another call's fault, so the next try is made alone.
        writer = self._placement if self.in_doubt else self._shared
        try:
            writer.write({each.instance_uuid: each.consumer for each in writes}, request_id)
        except SchedulerUnavailable:
            self.in_doubt += [write for write in writes if write not in self.in_doubt]
            raise
        except AllocationUpdateFailed:
            # The conflict may be with the very same write, whose answer was lost.
            for write in writes:
                if write not in self.in_doubt or not is_latest(
                    write, self._placement.consumer(write.instance_uuid, request_id)
                ):
                    raise

    def _prepare(self, uuid: str, node: NodeKey, candidate: Candidate, held: Consumer) -> Write:
        """The write that gives an instance the candidate, and keeps what it must of `held`.

        It keeps the source of an evacuation, and any other attempt's node that still has a claim.
        """
        request = self._request
        nodes, kept, owned = {}, {}, None
        if before := held.allocations:
            where = whereabouts(self._scheduler, uuid)
            nodes = self._trees_of({*before, *allocations_of(candidate)}, where.listed)
            owned = next(
                (owned for owned in where.owned_allocations if is_latest(owned, held)), None
            )
            others = (None, *where.claimed - {node})
            kept = {
                provider: before[provider] for provider in before if nodes.get(provider) in others
            }
        owner = request.project_id or _NOBODY, request.user_id or _NOBODY
        consumer = Consumer(allocations_of(candidate) | kept, held.generation, *owner)
        return Write(uuid, node, consumer, before, nodes, owned)

    def _trees_of(self, providers: set[str], listed: set[NodeKey]) -> dict[str, NodeKey]:
        """The node of each provider, for the nodes that the instance cannot be coming from."""
        roots = self._scheduler.owner.run(self._roots_among, providers, listed)
        return {
            provider["uuid"]: key
            for key, root in roots.items()
            for provider in self._placement.providers(in_tree=root)
        }

    def _roots_among(
        self, cache: HostCache, now: float, providers: set[str], listed: set[NodeKey]
    ) -> dict[NodeKey, str]:
        ignored = {host.lower() for host in self._request.ignore_hosts}
        return {
            node.key: node.uuid
            for node in cache.fleet.nodes
            if node.uuid
            and node.uuid in providers
            and node.report.enabled
            and node.host.lower() not in ignored
            and node.key not in listed
        }
