"""The workers' requests to read everything that has changed. All that are waiting share one.

A refresh reads the cells and then Placement, as a change in a cell tells which providers to read.
"""

import math
import time
from collections.abc import Iterable

from scheduler_worker.openstack.bridge.cell import CellUpdate
from scheduler_worker.openstack.bridge.link import Question

# After each it rests for as long as that one took, within these bounds. So the load on Nova does
# not depend on how many requests are refused.
SHORTEST_REST, LONGEST_REST = 0.25, 2.0


class Refreshes:
    def __init__(self) -> None:
        self.has_left_cells = False
        self._waiting: dict[str, float] = {}
        self._answering: dict[str, float] = {}
        self._began_at = math.inf
        self._next_at = 0.0
        # For each cell that has been polled since, the hosts that it has yet to read.
        self._unread: dict[str, frozenset[str]] = {}

    @property
    def due_in(self) -> float:
        """Seconds until one should begin."""
        is_wanted = self._waiting and not self._answering
        return max(self._next_at - time.monotonic(), 0) if is_wanted else math.inf

    def ask(self, question: Question) -> None:
        earlier = self._waiting.get(question.asker, -math.inf)
        self._waiting[question.asker] = max(earlier, question.asked_at)

    def begin(self) -> None:
        self._answering, self._waiting = self._waiting, {}
        self._began_at, self._unread = time.monotonic(), {}

    def hear(self, update: CellUpdate) -> None:
        if update.began_at >= self._began_at:
            unread = self._unread.get(update.cell_uuid, update.unread)
            self._unread[update.cell_uuid] = unread & update.unread

    def leave_cells(self, cell_uuids: Iterable[str]) -> bool:
        """True once for each refresh: when these cells have all been read."""
        if self.has_left_cells or not self._answering:
            return False
        self.has_left_cells = all(self._unread.get(uuid) == frozenset() for uuid in cell_uuids)
        return self.has_left_cells

    def finish(self) -> dict[str, float]:
        """Returns the answers for a beat."""
        now = time.monotonic()
        self._next_at = now + min(max(now - self._began_at, SHORTEST_REST), LONGEST_REST)
        answers, self._answering = self._answering, {}
        self._began_at, self.has_left_cells = math.inf, False
        return answers
