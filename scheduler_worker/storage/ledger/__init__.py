"""What must outlive a process or be shared between workers, in an SQL database."""

from scheduler_worker.storage.ledger.errors import (
    LedgerConflict,
    LedgerInService,
    LedgerUnavailable,
)
from scheduler_worker.storage.ledger.store import FarBehind, Ledger, LedgerTransaction

__all__ = [
    "FarBehind",
    "Ledger",
    "LedgerConflict",
    "LedgerInService",
    "LedgerTransaction",
    "LedgerUnavailable",
]
