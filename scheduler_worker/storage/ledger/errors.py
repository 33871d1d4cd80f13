"""How the ledger fails."""

import sqlalchemy as sa

from scheduler_worker.model.errors import SchedulerUnavailable

# A database may quote a whole record in its error, and an id may be thousands of letters long.
_LONGEST_DETAIL = 1000
_LONGEST_ID = 100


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
    """The transaction lost a race, or found its connection dead. Another try may succeed."""


class MigrationUnderWay(LedgerUnavailable):
    """Another process has been creating or changing the tables for as long as we would wait."""

    def __init__(self) -> None:
        super().__init__("Another process is still setting up the ledger's tables.")


class LedgerInService(LedgerUnavailable):
    """A shadow was given the serving workers' ledger, where its claims would take real room."""

    def __init__(self) -> None:
        super().__init__(
            "Serving workers use this ledger, or have. A shadow needs one of its own: "
            "give it an empty database, or another SQLite file."
        )


class UnreadableRecord(LedgerUnavailable):
    """A stored record is damaged, or of an unknown kind.

    A worker that skipped it would give away the room that it may keep, so the worker stops
    deciding until the record is mended or discarded.
    """

    def __init__(self, kind: str, record_id: str, reason: str) -> None:
        name = name_of(kind, record_id)
        super().__init__(
            f"The ledger's {name} cannot be read, so nothing is placed. Restore a backup, "
            "or run 'scheduler-manage db sync', which shows the record and how to discard it.",
            f"{name}: {reason}"[:_LONGEST_DETAIL],
        )


def name_of(kind: str, record_id: str) -> str:
    """How a message names a record."""
    return f"{kind} record {record_id[:_LONGEST_ID]!a}"


def detail_of(error: Exception) -> str:
    """All that the driver says, on one line, without the statement that SQLAlchemy adds."""
    cause: BaseException = error
    if isinstance(error, sa.exc.DBAPIError) and error.orig:
        cause = error.orig
        # A driver's clean-up after an error tends to fail too. The first error is the useful one.
        while cause.__context__ and _package(cause.__context__) == _package(cause):
            cause = cause.__context__
    # A UnicodeEncodeError quotes what it could not encode, which may be part of a password.
    words = cause.reason if isinstance(cause, UnicodeEncodeError) else str(cause)
    return " ".join([f"{type(cause).__name__}:", *words.split()])[:_LONGEST_DETAIL]


def _package(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]
