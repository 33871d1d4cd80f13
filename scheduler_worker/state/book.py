"""The records of the ledger, as this worker has them: one table, with a book for each kind."""

import abc
from collections.abc import Iterator, Mapping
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
        # The versions that our unsaved changes have replaced. The ledger has one of them.
        self._replaced: dict[str, list[R | None]] = {}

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

    def keep(self, before: Mapping[str, R | None]) -> None:
        """Makes these records final as they are now. `before` is what `apply` returned."""
        for id, old in before.items():
            self._replaced.setdefault(id, []).append(old)
            self._unsaved.add((self.kind, id))
            self._note_final(id)

    def write(self, changes: Mapping[str, R | None]) -> None:
        """Applies and keeps changes at once.

        This is for changes that are made outside any draft.
        """
        if changes:
            self.keep(self.apply(changes))

    def absorb(self, theirs: Mapping[str, R | None], now: float) -> dict[str, R | None]:
        """Takes in what other workers wrote, and returns the changes that were applied.

        Where our own version is preferred, it is marked to be stored again.
        """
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

    def forget_stored_changes(self) -> None:
        if self._replaced:
            self._replaced = {id: old for id, old in self._replaced.items() if self.is_unsaved(id)}

    def _has_replaced(self, id: str, theirs: R | None) -> bool:
        """After a reconnection the whole ledger is read again, so an old version is no news."""
        return self.is_unsaved(id) and theirs in self._replaced.get(id, ())

    @abc.abstractmethod
    def _reindex(self, changes: list[tuple[R | None, R | None]]) -> None:
        """Updates the subclass's indexes, given each record as it was and as it is now.

        This is also called when a draft is undone, with the two swapped.
        """

    def _note_final(self, id: str) -> None:
        """Called when a record's present state, or its deletion, can no longer be undone."""

    def _prefers_own(self, id: str, theirs: R | None) -> bool:
        """Whether our version of a record should overwrite the ledger's, which differs from it.

        By default another worker's change wins, unless it would delete a record of ours that has
        yet to be stored.
        """
        return self._has_replaced(id, theirs) or (theirs is None and self.is_unsaved(id))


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
        """Applies the changes, and returns the changes that would undo them."""
        return {
            (kind, id): old
            for kind, of_kind in _by_kind(changes).items()
            for id, old in self._books[kind].apply(of_kind).items()
        }

    def keep(self, before: Changes) -> None:
        for kind, of_kind in _by_kind(before).items():
            self._books[kind].keep(of_kind)

    def absorb(self, update: Update, now: float) -> None:
        """Takes in what other workers wrote."""
        for book in self._books.values():
            book.forget_stored_changes()
        changes = update.changes
        if update.is_complete:
            missing = {(type(record), record.id) for record in self} - changes.keys()
            # The ledger may have lost these records. Storing them again is safe, as an extra claim
            # only wastes room.
            if update.is_rewound:
                self.unsaved |= missing
            else:
                changes = dict.fromkeys(missing) | changes
        if by_kind := _by_kind(changes):
            for kind, book in self._books.items():
                if kind in by_kind:
                    book.absorb(by_kind[kind], now)

    def take_unsaved(self) -> Changes:
        """Returns the changes to store. If storing fails, put their keys back in `unsaved`."""
        changes = {key: self.get(key) for key in self.unsaved}
        self.unsaved.clear()
        return changes


def _by_kind(changes: Changes) -> dict[type[Record], dict[str, Record | None]]:
    by_kind: dict[type[Record], dict[str, Record | None]] = {}
    for (kind, id), record in changes.items():
        by_kind.setdefault(kind, {})[id] = record
    return by_kind
