"""Tracks the workers' requests for a refresh: a reading of everything that has changed by now.

All the requests that are waiting share one refresh. It reads the cells first and then Placement,
because a change in a cell tells which providers to read.
"""

import math
import time
from collections.abc import Iterable

from scheduler_worker.openstack.bridge.cell import CellUpdate
from scheduler_worker.openstack.bridge.publisher import RefreshRequest

# After a refresh the bridge pauses for as long as it took, within these bounds. The load on Nova
# therefore does not grow with the number of requests that workers refuse.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.25, 2.0


class RefreshTracker:
    def __init__(self) -> None:
        self.cells_are_read = False
        # These map each worker to the time in its latest request, for the next refresh and for the
        # one in progress.
        self._waiting: dict[str, float] = {}
        self._answering: dict[str, float] = {}
        self._began_at = math.inf
        self._next_at = 0.0
        # For each cell that was polled since the refresh began,
        # this has the hosts still to be read.
        self._unread: dict[str, frozenset[str]] = {}

    @property
    def due_in(self) -> float:
        """The seconds until a refresh should begin. It is infinite if none is wanted yet."""
        is_wanted = self._waiting and not self._answering
        return max(self._next_at - time.monotonic(), 0) if is_wanted else math.inf

    def add_request(self, request: RefreshRequest) -> None:
        earlier = self._waiting.get(request.asker, -math.inf)
        self._waiting[request.asker] = max(earlier, request.asked_at)

    def begin(self) -> None:
        self._answering, self._waiting = self._waiting, {}
        self._began_at, self._unread = time.monotonic(), {}

    def note_cell_update(self, update: CellUpdate) -> None:
        if update.began_at >= self._began_at:
            unread = self._unread.get(update.cell_uuid, update.unread)
            self._unread[update.cell_uuid] = unread & update.unread

    def finish_cell_phase(self, cell_uuids: Iterable[str]) -> bool:
        """Returns True once for each refresh, when all of these cells have been read."""
        if self.cells_are_read or not self._answering:
            return False
        self.cells_are_read = all(self._unread.get(uuid) == frozenset() for uuid in cell_uuids)
        return self.cells_are_read

    def finish(self) -> dict[str, float]:
        """Ends the refresh, and returns the requests that it answers, for `Heartbeat.answers`."""
        now = time.monotonic()
        self._next_at = now + min(max(now - self._began_at, SHORTEST_PAUSE), LONGEST_PAUSE)
        answers, self._answering = self._answering, {}
        self._began_at, self.cells_are_read = math.inf, False
        return answers
