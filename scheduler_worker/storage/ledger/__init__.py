"""The ledger: the records that workers share, and that outlive them, in an SQL database."""

from scheduler_worker.storage.ledger.errors import (
    LedgerConflict,
    LedgerInService,
    LedgerUnavailable,
    MigrationUnderWay,
    UnreadableRecord,
)
from scheduler_worker.storage.ledger.store import FarBehind, Ledger, LedgerTransaction

__all__ = [
    "FarBehind",
    "Ledger",
    "LedgerConflict",
    "LedgerInService",
    "LedgerTransaction",
    "LedgerUnavailable",
    "MigrationUnderWay",
    "UnreadableRecord",
]
