"""The one record in which the workers of a ledger tell each other about the cloud as a whole."""

from msgspec.structs import replace

from scheduler_worker.model.records import FleetSize
from scheduler_worker.state.book import Book

_NOTHING_KNOWN = FleetSize(0)
# A ticket matters for only a few seconds, and this many workers hardly start in that time.
_MAX_TICKETS = 32


class FleetSizeBook(Book[FleetSize]):
    kind = FleetSize

    @property
    def current(self) -> FleetSize:
        return self._by_id.get(_NOTHING_KNOWN.id, _NOTHING_KNOWN)

    def note_hosts_up(self, count: int) -> None:
        self._set(replace(self.current, hosts_up=count))

    def note_bridge(self) -> None:
        self._set(replace(self.current, has_bridge=True))

    def add_ticket(self, ticket: str) -> None:
        """Call it only with the ledger locked and read, or another worker's ticket is lost."""
        self._set(replace(self.current, tickets=(*self.current.tickets, ticket)[-_MAX_TICKETS:]))

    def _set(self, record: FleetSize) -> None:
        if record != self.current:
            self.write({record.id: record})

    def _prefers_own(self, id: str, theirs: FleetSize | None) -> bool:
        return theirs is None

    def _reindex(self, changes: list[tuple[FleetSize | None, FleetSize | None]]) -> None:
        """There is only one record, so it needs no index."""
