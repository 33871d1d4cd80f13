"""Taking back allocations that no instance will use.

An attempt undoes only what it wrote itself, and only at the consumer generation that its write
made. If anybody has written since, their allocations are left alone. What cannot be settled at once
is stored as a `Watch`, which every worker checks until one of them ends it.
"""

import contextlib
import dataclasses
import functools
import logging
import secrets
import threading
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from scheduler_worker.model.errors import AllocationUpdateFailed, SchedulerUnavailable
from scheduler_worker.model.records import Claim, OwnedAllocation, Watch
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.placement.api import Allocations, Consumer, Placement, Refused
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft

LOG = logging.getLogger(__name__)

# The seconds between looks at a write that may still be on its way. They outlast a claim.
PAUSES = (1, 1, 2, 2, 4, 4, 8, 8, 15, 15, 30, 60, 120, 120)
# A caller waits while no more allocations than this are given back.
_FEW_ALLOCATIONS = 50
# A worker leaves another's watch alone for this long, so that they seldom undo the same write.
HEAD_START_SECONDS = 10.0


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
    def allocations(self) -> Allocations:
        return self.consumer.allocations

    @property
    def generation(self) -> int:
        """The consumer generation that Placement shows once this write has arrived."""
        return (self.consumer.generation or 0) + 1

    @property
    def owned(self) -> OwnedAllocation:
        before = self.replaces.before if self.replaces else self.before
        return OwnedAllocation(self.allocations, self.generation, before)

    @property
    def is_on_several_nodes(self) -> bool:
        return len({self.nodes.get(uuid) for uuid in self.allocations} - {None}) > 1


def is_latest(write: Write | OwnedAllocation | Watch, found: Consumer) -> bool:
    """Whether Placement shows that write, and none since."""
    return (found.generation, found.allocations) == (write.generation, write.allocations)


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


@dataclasses.dataclass
class _Pace:
    """How often this worker has looked at a watch, and when it will next."""

    looks: int = 0
    due: float = 0.0


class Cleanup:
    def __init__(self, placement: Placement, scheduler: Scheduler) -> None:
        self._placement = placement
        self._scheduler = scheduler
        self._lock = threading.Lock()
        self._is_looking = False
        self._paces: dict[str, _Pace] = {}

    def undo(self, writes: Iterable[Write], now: bool) -> None:
        """Undo the writes of an attempt that has failed. With `now`, try before returning."""
        self._begin([_watch_of(write) for write in writes], now)

    def give_back(self, unused: Iterable[Claim], now: bool) -> None:
        """Undo what was allocated to our own client for these claims, which have ended unused.

        An allocation that was made for a conductor is left alone, as it may be a live server's.
        """
        watches = [
            Watch(
                secrets.token_hex(16),
                claim.instance_uuid,
                claim.node_key,
                owned.allocations,
                owned.generation,
                owned.before,
                has_arrived=True,
            )
            for claim in unused
            if (owned := claim.owned_allocation) and claim.is_allocated
        ]
        self._begin(watches, now and len(watches) <= _FEW_ALLOCATIONS)

    def trim(self, writes: Iterable[Write]) -> None:
        """These writes allocate on several nodes. Once a report shows one in use, free the rest."""
        self._begin([replace(_watch_of(x), has_succeeded=True) for x in writes], now=False)

    def start(self) -> None:
        """Look at the stored watches in the background, until none is left."""
        with self._lock:
            if not self._is_looking and self._stored():
                self._is_looking = True
                threading.Thread(target=self._keep_looking, name="cleanup", daemon=True).start()

    def look(self) -> None:
        """Check the stored watches that are due, and delete those that have ended."""
        with self._lock:
            watches, later = self._stored(), time.monotonic() + HEAD_START_SECONDS
            paces = self._paces = {x.id: self._paces.get(x.id, _Pace(due=later)) for x in watches}
        if ended := self._look_at(watches, paces):
            self._store(dict.fromkeys(ended))

    def _begin(self, watches: list[Watch], now: bool) -> None:
        paces = {watch.id: _Pace() for watch in watches}
        ended = self._look_at(watches, paces) if now else set()
        if left := {watch.id: watch for watch in watches if watch.id not in ended}:
            self._store(left)
            with self._lock:
                self._paces = self._paces | paces
            self.start()

    def _stored(self) -> list[Watch]:
        return self._scheduler.owner.run(_watches_on_known_nodes)

    def _store(self, changes: Mapping[str, Watch | None]) -> None:
        self._scheduler.committer.write_later(functools.partial(_write_watches, changes))
        self._scheduler.committer.store_pending_writes()

    def _keep_looking(self) -> None:
        while True:
            try:
                self.look()
            except Exception:
                LOG.exception("Cannot check for unused allocations")
            time.sleep(PAUSES[0])
            with self._lock:
                if not self._stored():
                    self._is_looking = False
                    return

    def _look_at(self, watches: list[Watch], paces: Mapping[str, _Pace]) -> set[str]:
        """Check those that are due. Returns the ids of those that need no other check."""
        ended = set()
        # An outage has been logged already, and a check that fails does not count.
        with contextlib.suppress(SchedulerUnavailable):
            for watch in watches:
                if (pace := paces[watch.id]).due > time.monotonic():
                    continue
                if self._settle(watch) or pace.looks == len(PAUSES):
                    ended.add(watch.id)
                else:
                    pace.due = time.monotonic() + PAUSES[pace.looks]
                    pace.looks += 1
        return ended

    def _settle(self, watch: Watch) -> bool:
        """Correct the allocations if they need it. Returns whether the watch can end."""
        uuid = watch.instance_uuid
        found = self._placement.consumer(uuid)
        if not is_latest(watch, found):
            return watch.has_arrived or (found.generation or 0) >= watch.generation

        nodes = whereabouts(self._scheduler, uuid)
        if watch.has_succeeded:
            held, in_use = found.allocations, nodes.listed & set(watch.nodes.values())
            if not in_use:
                return False
        elif watch.node_key in nodes.listed | nodes.claimed:
            # Another attempt has the same node. Keep watching for as long as that one may fail.
            return watch.node_key in nodes.listed | nodes.answered
        else:
            held, in_use = watch.before, nodes.listed | nodes.claimed
        wanted = {x: held[x] for x in held if watch.nodes.get(x) in (None, *in_use)}
        if wanted == found.allocations:
            return True
        try:
            self._placement.write({uuid: replace(found, allocations=wanted)})
        except (Refused, AllocationUpdateFailed) as error:
            LOG.warning("Cannot take back the allocation of %s: %s", uuid, error)
            return False
        LOG.info("Took back an unused allocation of %s", uuid)
        return True


def _watch_of(write: Write) -> Watch:
    return Watch(
        secrets.token_hex(16),
        write.instance_uuid,
        write.node,
        write.allocations,
        write.generation,
        write.before,
        dict(write.nodes),
    )


# The rest runs on the owner's thread.


def _watches_on_known_nodes(cache: HostCache, now: float) -> list[Watch]:
    """Until a node has reported, a worker cannot tell whether the instance has been built there."""
    return [watch for watch in cache.watches if all(map(cache.fleet.get, watch.node_keys))]


def _write_watches(changes: Mapping[str, Watch | None], cache: HostCache) -> None:
    cache.watches.write(changes)
