"""Decisions that wait to be stored."""

import collections
import threading

from scheduler_worker.storage.history.archive import Row

# This is room for some twenty thousand ordinary decisions.
MAX_WAITING_BYTES = 32 << 20


class Backlog:
    """A queue in which no project can crowd out or delay the others. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: dict[int, collections.deque[Row]] = collections.defaultdict(collections.deque)
        self._bytes: collections.Counter[int] = collections.Counter()
        self._total = 0

    def add(self, row: Row) -> bool:
        """Returns False if there is no room. A project may use only as much as it leaves free."""
        with self._lock:
            if self._bytes[row.project] > MAX_WAITING_BYTES - self._total:
                return False
            self._rows[row.project].append(row)
            self._bytes[row.project] += row.size
            self._total += row.size
            return True

    def take(self, most_bytes: int) -> list[Row]:
        """Take at least one row, if any waits. Projects that have little waiting come first."""
        taken: list[Row] = []
        with self._lock:
            for project in sorted(self._rows, key=self._bytes.__getitem__):
                rows = self._rows[project]
                while rows:
                    size = rows[0].size
                    if taken and size > most_bytes:
                        return taken
                    taken.append(rows.popleft())
                    most_bytes -= size
                    self._bytes[project] -= size
                    self._total -= size
                del self._rows[project], self._bytes[project]
        return taken
