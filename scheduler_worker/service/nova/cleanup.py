"""Taking back allocations that no instance will use.

An attempt undoes only what it wrote itself, and only at the consumer generation that its write
made. If anybody has written since, their allocations are left alone.
"""

import dataclasses
import logging
import threading
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from scheduler_worker.model.errors import AllocationUpdateFailed, SchedulerUnavailable
from scheduler_worker.model.records import Claim, OwnedAllocation
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.placement.api import Allocations, Consumer, Placement, Refused
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.draft import Draft

LOG = logging.getLogger(__name__)

# The seconds between looks at a write that may still be on its way. They outlast a claim.
PAUSES = (1, 1, 2, 2, 4, 4, 8, 8, 15, 15, 30, 60, 120, 120, 120)
# A caller waits while no more allocations than this are given back.
_FEW_LOANS = 50


class Write(NamedTuple):
    """One instance's allocations as an attempt wrote them, which may or may not have arrived."""

    instance_uuid: str
    node: NodeKey
    consumer: Consumer
    # What the instance held already: an evacuation's source, or another attempt's answer.
    before: Allocations = {}
    # The node of each provider that is held only for the sake of a claim.
    nodes: Mapping[str, NodeKey] = {}
    # If `before` was itself an allocation of ours to take back, this is its record.
    replaces: OwnedAllocation | None = None

    @property
    def generation(self) -> int:
        """The consumer generation that Placement shows once this write has arrived."""
        return (self.consumer.generation or 0) + 1

    @property
    def owned(self) -> OwnedAllocation:
        before = self.replaces.before if self.replaces else self.before
        return OwnedAllocation(self.consumer.allocations, self.generation, before)

    @property
    def is_on_several_nodes(self) -> bool:
        return len({self.nodes.get(uuid) for uuid in self.consumer.allocations} - {None}) > 1


def is_latest(write: Write | OwnedAllocation, found: Consumer) -> bool:
    """Whether Placement shows that write, and none since."""
    written = write if isinstance(write, OwnedAllocation) else write.consumer
    return (found.generation, found.allocations) == (write.generation, written.allocations)


class Whereabouts(NamedTuple):
    """The nodes of one instance."""

    listed: set[NodeKey]
    claimed: set[NodeKey]
    # Those of `claimed` that a caller may have been told of.
    answered: set[NodeKey]
    owned_allocations: list[OwnedAllocation]


def whereabouts(scheduler: Scheduler, instance_uuid: str) -> Whereabouts:
    """Ask under the ledger's lock, to know of every attempt that can have written to Placement."""
    return scheduler.committer.run(_whereabouts, instance_uuid)


def _whereabouts(draft: Draft, instance_uuid: str) -> Whereabouts:
    claims, nodes = draft.cache.claims.of_instance(instance_uuid), draft.cache.fleet.locate
    return Whereabouts(
        {node.key for node in nodes(instance_uuid) if instance_uuid in node.listed}
        | {claim.node_key for claim in claims if claim.is_confirmed},
        {claim.node_key for claim in claims},
        {claim.node_key for claim in claims if claim.allocation or not claim.attempts},
        [claim.owned_allocation for claim in claims if claim.owned_allocation],
    )


@dataclasses.dataclass(eq=False)
class _Watch:
    """A write that is checked again and again, until it is certain that nothing is left over."""

    write: Write
    has_failed: bool
    may_be_on_its_way: bool = True
    looks: int = 0
    due: float = 0.0


class Cleanup:
    def __init__(self, placement: Placement, scheduler: Scheduler) -> None:
        self._placement = placement
        self._scheduler = scheduler
        self._lock = threading.Lock()
        self.watches: list[_Watch] = []
        self._is_looking = False

    def undo(self, writes: Iterable[Write], now: bool) -> None:
        """Undo the writes of an attempt that has failed. With `now`, try before returning."""
        watches = [_Watch(write, has_failed=True) for write in writes]
        self._watch(self.look(watches) if now else watches)

    def give_back(self, unused: Iterable[Claim], now: bool) -> None:
        """Undo what was allocated to our own client for these claims, which have ended unused.

        An allocation that was made for a conductor is left alone, as it may be a live server's.
        """
        watches = []
        for claim in unused:
            if (owned := claim.owned_allocation) and claim.is_allocated:
                consumer = Consumer(owned.allocations, owned.generation - 1)
                write = Write(claim.instance_uuid, claim.node_key, consumer, owned.before)
                watches.append(_Watch(write, has_failed=True, may_be_on_its_way=False))
        self._watch(self.look(watches) if now and len(watches) <= _FEW_LOANS else watches)

    def trim(self, writes: Iterable[Write]) -> None:
        """These writes allocate on several nodes. Once a report shows one in use, free the rest."""
        self._watch([_Watch(write, has_failed=False) for write in writes])

    def look(self, watches: list[_Watch]) -> list[_Watch]:
        """Check the watches that are due. Returns all that will need another check."""
        try:
            for watch in watches:
                if watch.due <= time.monotonic():
                    is_over = self._settle(watch)
                    watch.due = time.monotonic() + PAUSES[watch.looks]
                    watch.looks = len(PAUSES) if is_over else watch.looks + 1
        except SchedulerUnavailable:
            pass  # The outage has been logged already, and a failed check does not count.
        return [watch for watch in watches if watch.looks < len(PAUSES)]

    def _watch(self, watches: list[_Watch]) -> None:
        with self._lock:
            self.watches = [*self.watches, *watches]
            if self.watches and not self._is_looking:
                self._is_looking = True
                self._start_looking()

    def _start_looking(self) -> None:
        threading.Thread(target=self._keep_looking, name="cleanup", daemon=True).start()

    def _keep_looking(self) -> None:
        while True:
            with self._lock:
                watches = self.watches = [w for w in self.watches if w.looks < len(PAUSES)]
                self._is_looking = bool(watches)
            if not watches:
                return
            try:
                self.look(watches)
            except Exception:
                LOG.exception("Cannot check for unused allocations")
            time.sleep(PAUSES[0])

    def _settle(self, watch: _Watch) -> bool:
        """Correct the allocations if they need it. Returns whether the watch can end."""
        write = watch.write
        found = self._placement.consumer(write.instance_uuid)
        if not is_latest(write, found):
            return not watch.may_be_on_its_way or (found.generation or 0) >= write.generation

        nodes = whereabouts(self._scheduler, write.instance_uuid)
        if not watch.has_failed:
            held, in_use = found.allocations, nodes.listed & set(write.nodes.values())
            if not in_use:
                return False
        elif write.node in nodes.listed | nodes.claimed:
            # Another attempt has the same node. Keep watching for as long as that one may fail.
            return write.node in nodes.listed | nodes.answered
        else:
            held, in_use = write.before, nodes.listed | nodes.claimed
        wanted = {uuid: held[uuid] for uuid in held if write.nodes.get(uuid) in (None, *in_use)}
        if wanted == found.allocations:
            return True
        try:
            self._placement.write({write.instance_uuid: replace(found, allocations=wanted)})
        except (Refused, AllocationUpdateFailed) as error:
            LOG.warning("Cannot take back the allocation of %s: %s", write.instance_uuid, error)
            return False
        LOG.info("Took back an unused allocation of %s", write.instance_uuid)
        return True
