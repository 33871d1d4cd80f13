"""The writes to Placement that `service/nova/cleanup.py` has yet to finish checking."""

from scheduler_worker.model.records import Watch
from scheduler_worker.state.book import Book


class WatchBook(Book[Watch]):
    kind = Watch

    def _reindex(self, changes: list[tuple[Watch | None, Watch | None]]) -> None:
        """Watches are few, and are always read together, so they need no index."""
