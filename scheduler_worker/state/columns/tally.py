"""Indexes for questions that callers make up, where a column each would mean a full scan each."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from scheduler_worker.state.columns.changes import View
from scheduler_worker.state.columns.memo import Memo
from scheduler_worker.state.columns.table import Column, Rows

T = TypeVar("T")
M = TypeVar("M", bound=Hashable)

KEPT_COUNTS = 64
# Room for names that no item has any more, over and above twice those in use.
UNUSED_NAMES = 1024


class Vocabulary(View[T]):
    """The names that any item has, and perhaps some that one had lately."""

    def __init__(self, names_of: Callable[[T], Iterable[str]], on: int) -> None:
        self.on = on
        self.names: set[str] = set()
        self._names_of = names_of
        self._room = -1

    def _update(self, items: Sequence[T], rows: Rows) -> None:
        if len(self.names) > self._room:
            self.names = {name for item in items for name in self._names_of(item)}
            self._room = 2 * len(self.names) + UNUSED_NAMES
        else:
            self.names.update(name for row in rows.tolist() for name in self._names_of(items[row]))


class Tally(View[T]):
    """How many of each item's members bear each tag. A changed mapping must be a new object."""

    def __init__(
        self,
        members_of: Callable[[T], Mapping[str, M]],
        tags_of: Callable[[M], Iterable[Hashable]],
        on: int,
    ) -> None:
        self.on = on
        self._members_of = members_of
        self._tags_of = tags_of
        self._counted: list[Mapping[str, Any]] = []
        self._by_tag: dict[Hashable, dict[int, int]] = {}
        self._columns = Memo(KEPT_COUNTS)

    def count(self, tag: Hashable) -> Column:
        """A column that later changes will alter: read it at once."""

        def spread() -> Column:
            column, counts = np.zeros(len(self._counted)), self._by_tag.get(tag, {})
            column[np.fromiter(counts, np.intp)] = np.fromiter(counts.values(), np.float64)
            return column

        return self._columns.fetch(tag, spread)

    def _update(self, items: Sequence[T], rows: Rows) -> None:
        if (size := len(items)) != len(self._counted):
            self._columns.clear()
            for row in range(size, len(self._counted)):
                self._recount(row, {})
            self._counted[size:] = [{}] * (size - len(self._counted))
        for row in rows.tolist():
            self._recount(row, self._members_of(items[row]))

    def _recount(self, row: int, members: Mapping[str, Any]) -> None:
        if members is self._counted[row]:
            return
        difference = Counter(members.values())
        difference.subtract(Counter(self._counted[row].values()))
        self._counted[row] = members
        for member, more in difference.items():
            for tag in self._tags_of(member) if more else ():
                self._add(tag, row, more)

    def _add(self, tag: Hashable, row: int, more: int) -> None:
        counts = self._by_tag.setdefault(tag, {})
        if total := counts.pop(row, 0) + more:
            counts[row] = total
        elif not counts:
            del self._by_tag[tag]
        if tag in self._columns:
            self._columns[tag][row] = total
