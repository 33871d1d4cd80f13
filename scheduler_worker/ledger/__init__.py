"""What must outlive a process or be shared between workers, in an SQL database."""

from scheduler_worker.ledger.errors import LedgerConflict, LedgerUnavailable
from scheduler_worker.ledger.store import Ledger, Turn

__all__ = ["Ledger", "LedgerConflict", "LedgerUnavailable", "Turn"]
