"""Taking back allocations that no reply has told the conductor about."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from scheduler_worker.model.errors import AllocationUpdateFailed, SchedulerUnavailable
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.placement import Allocations, Consumer, Placement, Refused

LOG = logging.getLogger(__name__)

# A write that timed out may still be waiting somewhere. These are the seconds between looks.
# They outlast the request's own claim, which hides the write if it could not be released.
PAUSES = (1, 1, 2, 2, 4, 4, 8, 8, 15, 15, 30, 60, 120, 120, 120)


class Write(NamedTuple):
    """One instance's claim in Placement, which may or may not have arrived."""

    instance_uuid: str
    node: NodeKey
    consumer: Consumer
    # The part of the allocations that the instance held already: an evacuation's source.
    kept: Allocations


@dataclass
class _Watch:
    write: Write
    looks: int = 0
    due: float = 0.0


class Strays:
    def __init__(self, placement: Placement, is_in_use: Callable[[Write], bool]) -> None:
        self._placement = placement
        # Says whether a later request, on any worker, has put the instance on the same node.
        self._is_in_use = is_in_use
        self._lock = threading.Lock()
        self._watches: dict[str, _Watch] = {}
        self._is_looking = False

    def undo(self, writes: Iterable[Write]) -> None:
        """Take back writes that arrived: at once or, in an outage, when Placement returns."""
        remaining = list(writes)
        try:
            while remaining:
                self._take_back(remaining[-1], lambda _: False)
                remaining.pop()
        except SchedulerUnavailable:
            self.watch(remaining)

    def watch(self, writes: Iterable[Write]) -> None:
        """Take back writes whenever they turn out to have arrived."""
        with self._lock:
            self._watches |= {write.instance_uuid: _Watch(write) for write in writes}
            if self._watches and not self._is_looking:
                self._is_looking = True
                threading.Thread(target=self._keep_looking, name="strays", daemon=True).start()

    def forget(self, instance_uuids: Iterable[str]) -> None:
        """Their allocations have been replaced by wanted ones."""
        with self._lock:
            for instance_uuid in instance_uuids:
                self._watches.pop(instance_uuid, None)

    def _keep_looking(self) -> None:
        while watches := self._open_watches():
            try:
                for watch in watches:
                    self._look(watch)
            except SchedulerUnavailable:
                pass  # it is in the log already, and a look that fails does not count
            except Exception:
                LOG.exception("Cannot check for stray allocations")
            time.sleep(PAUSES[0])

    def _open_watches(self) -> list[_Watch]:
        with self._lock:
            self._watches = {k: w for k, w in self._watches.items() if w.looks < len(PAUSES)}
            self._is_looking = bool(self._watches)
            return list(self._watches.values())

    def _look(self, watch: _Watch) -> None:
        if watch.due <= time.monotonic():
            is_over = self._take_back(watch.write, self._is_in_use)
            watch.due = time.monotonic() + PAUSES[watch.looks]
            watch.looks = len(PAUSES) if is_over else watch.looks + 1

    def _take_back(self, write: Write, is_in_use: Callable[[Write], bool]) -> bool:
        """Says whether the write was there to take back. Anyone else's allocation is left alone."""
        found = self._placement.consumer(write.instance_uuid)
        if found.allocations != write.consumer.allocations or is_in_use(write):
            return False
        try:
            self._placement.write({write.instance_uuid: replace(found, allocations=write.kept)})
        except (Refused, AllocationUpdateFailed) as error:
            LOG.warning("Cannot take back the allocation of %s: %s", write.instance_uuid, error)
            return False
        LOG.info("Took back the allocation of %s, whose request failed", write.instance_uuid)
        return True
