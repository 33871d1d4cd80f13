"""The changes that publishers send, and the whole reports that a worker must ask them for."""

import threading

from scheduler_worker.bus.wire.changes import Address, ChangeReader, Entry
from scheduler_worker.model.report import HostReport


class ChangeInbox:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader = ChangeReader()
        self._wanted: dict[Address, set[str]] = {}

    def read(self, entry: Entry, sender: Address) -> HostReport | None:
        """Returns the whole report, or notes that it is wanted. Raises InvalidRequest."""
        with self._lock:
            if not (report := self._reader.read(entry, sender)):
                self._wanted.setdefault(sender, set()).add(entry.host)
            return report

    def take_wanted(self) -> dict[Address, set[str]]:
        """Returns the hosts that each publisher should be asked for, and forgets them."""
        with self._lock:
            wanted, self._wanted = self._wanted, {}
        return wanted
