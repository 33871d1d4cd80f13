"""Every decision with its request and its reasons, kept in the ledger's database."""

from scheduler_worker.history.archive import Query
from scheduler_worker.history.recorder import History

__all__ = ["History", "Query"]
