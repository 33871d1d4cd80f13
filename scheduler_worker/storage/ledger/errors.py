"""How the ledger fails."""

import sqlalchemy as sa

from scheduler_worker.model.errors import SchedulerUnavailable

# A database may quote a whole record.
_LONGEST_DETAIL = 1000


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


class LedgerInService(LedgerUnavailable):
    """A shadow's claims would take room from the workers that serve."""

    def __init__(self) -> None:
        super().__init__(
            "Serving workers use this ledger, or have. A shadow needs one of its own: "
            "give it an empty database, or another SQLite file."
        )


def detail_of(error: Exception) -> str:
    """All that the driver says, on one line, without the statement that SQLAlchemy adds."""
    cause: BaseException = error
    if isinstance(error, sa.exc.DBAPIError) and error.orig:
        cause = error.orig
        # Cleaning up after a failure tends to fail too, for a reason that helps nobody.
        while cause.__context__ and _package(cause.__context__) == _package(cause):
            cause = cause.__context__
    # This one would quote what it could not encode, which may be part of a password.
    words = cause.reason if isinstance(cause, UnicodeEncodeError) else str(cause)
    return " ".join([f"{type(cause).__name__}:", *words.split()])[:_LONGEST_DETAIL]


def _package(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]
