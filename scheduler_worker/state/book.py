"""The records of the ledger, as this worker has them: one table, with a book for each kind."""

import abc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from scheduler_worker.model.records import Changes, Record, RecordKey, Update

R = TypeVar("R", bound=Record)


class Book(abc.ABC, Generic[R]):
    """The records of one kind, by id. A subclass adds its indexes, and its rules for conflicts.

    A change has two halves. `apply` makes it visible to decisions, and a draft may still undo it.
    `keep` makes it final, so that the next ledger transaction stores it.
    """

    kind: ClassVar[type[Record]]

    def __init__(self, unsaved: set[RecordKey]) -> None:
        self._by_id: dict[str, R] = {}
        self._unsaved = unsaved

    def __iter__(self) -> Iterator[R]:
        return iter(self._by_id.values())

    def __len__(self) -> int:
        return len(self._by_id)

    def get(self, id: str) -> R | None:
        return self._by_id.get(id)

    def apply(self, changes: Mapping[str, R | None]) -> dict[str, R | None]:
        """Set each record, or delete it where the value is None. Returns what they were before."""
        before = {}
        for id, new in changes.items():
            before[id] = self._by_id.pop(id, None)
            if new is not None:
                self._by_id[id] = new
        self._reindex([(before[id], new) for id, new in changes.items()])
        return before

    def keep(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._unsaved.add((self.kind, id))
            self._note_final(id)

    def write(self, changes: Mapping[str, R | None]) -> None:
        """Both halves at once, for a change that is made outside any draft."""
        if changes:
            self.apply(changes)
            self.keep(changes)

    def absorb(self, theirs: Mapping[str, R | None], now: float) -> dict[str, R | None]:
        """Take in what other workers wrote. Returns the part of it that changed anything."""
        taken = {
            id: record
            for id, record in theirs.items()
            if record != self.get(id) and not self._prefers_own(id, record)
        }
        self.apply(taken)
        for id in taken:
            self._unsaved.discard((self.kind, id))
            self._note_final(id)
        self._unsaved.update(
            (self.kind, id) for id, record in theirs.items() if record != self.get(id)
        )
        return taken

    def is_unsaved(self, id: str) -> bool:
        return (self.kind, id) in self._unsaved

    @abc.abstractmethod
    def _reindex(self, changes: list[tuple[R | None, R | None]]) -> None:
        """Each is a record as it was, and as it is now. A draft may undo it the same way."""

    def _note_final(self, id: str) -> None:
        """The record's present state, or its absence, is not going to be undone."""

    def _prefers_own(self, id: str, theirs: R | None) -> bool:
        """Whether our version should overwrite the ledger's, which differs from it.

        By default the ledger wins, unless all that it says is that it lacks a record of ours that
        has not been stored yet.
        """
        return theirs is None and self.is_unsaved(id)


class RecordTable:
    """Every record by its kind and id. Drafts and the ledger know the books only through this."""

    def __init__(self, unsaved: set[RecordKey], *books: Book[Any]) -> None:
        """Other workers' changes reach the books in the order in which they are given here."""
        # The keys of the records that differ from what the ledger holds.
        self.unsaved = unsaved
        self._books = {book.kind: book for book in books}

    def __iter__(self) -> Iterator[Record]:
        return (record for book in self._books.values() for record in book)

    def get(self, key: RecordKey) -> Record | None:
        kind, id = key
        record: Record | None = self._books[kind].get(id)
        return record

    def apply(self, changes: Changes) -> Changes:
        """Returns the changes that would undo these."""
        return {
            (kind, id): old
            for kind, of_kind in _by_kind(changes).items()
            for id, old in self._books[kind].apply(of_kind).items()
        }

    def keep(self, keys: Iterable[RecordKey]) -> None:
        for kind, id in keys:
            self._books[kind].keep([id])

    def absorb(self, update: Update, now: float) -> None:
        changes = update.changes
        if update.is_complete:
            missing = {(type(record), record.id) for record in self} - changes.keys()
            if update.is_rewound:  # a claim too many errs on the safe side
                self.unsaved |= missing
            else:
                changes = dict.fromkeys(missing) | changes
        if by_kind := _by_kind(changes):
            for kind, book in self._books.items():
                if kind in by_kind:
                    book.absorb(by_kind[kind], now)

    def take_unsaved(self) -> Changes:
        """What the ledger must be told. Put the keys back in `unsaved` if that fails."""
        changes = {key: self.get(key) for key in self.unsaved}
        self.unsaved.clear()
        return changes


def _by_kind(changes: Changes) -> dict[type[Record], dict[str, Record | None]]:
    by_kind: dict[type[Record], dict[str, Record | None]] = {}
    for (kind, id), record in changes.items():
        by_kind.setdefault(kind, {})[id] = record
    return by_kind
