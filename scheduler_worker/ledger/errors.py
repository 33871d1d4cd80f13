"""How the ledger fails."""

from scheduler_worker.model.errors import SchedulerUnavailable


class LedgerUnavailable(SchedulerUnavailable):
    """The database did not do what it was asked.

    The text goes to callers. `detail` holds the database's own words, which may name its
    address and are for operators only.
    """

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail

    def for_operators(self) -> str:
        return f"{self} {self.detail}".rstrip()


class LedgerConflict(LedgerUnavailable):
    """The turn lost a race or found its connection dead. Another try may well succeed."""
