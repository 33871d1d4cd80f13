"""Views that answer for any name that a request may bring, such as an image property.

A derived column for each name would scan every item whenever a request brought a new name. These
views index all the names at once.
"""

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
# A vocabulary is rebuilt when it has grown to twice its size at the last rebuild,
# plus this many names.
UNUSED_NAMES = 1024


class Vocabulary(View[T]):
    """The set of names that occur on any item.

    Names are removed only now and then, so the set may include some that no item has any more.
    """

    def __init__(self, names_of: Callable[[T], Iterable[str]], on: int) -> None:
        self.on = on
        self.names: set[str] = set()
        self._names_of = names_of
        self._rebuild_above = -1

    def _update(self, items: Sequence[T], rows: Rows) -> None:
        if len(self.names) > self._rebuild_above:
            self.names = {name for item in items for name in self._names_of(item)}
            self._rebuild_above = 2 * len(self.names) + UNUSED_NAMES
        else:
            self.names.update(name for row in rows.tolist() for name in self._names_of(items[row]))


class Tally(View[T]):
    """Counts, for each item, how many of its members have each tag.

    In the fleet an item is a node, its members are its instances, and a tag is, for example, an
    image property with its value. When an item's members change, `members_of` must return a new
    mapping: the old one is kept to work out the difference.
    """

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
        # For each tag, this maps a row to its count, and leaves out the rows whose count is zero.
        self._by_tag: dict[Hashable, dict[int, int]] = {}
        self._columns = Memo(KEPT_COUNTS)

    def count(self, tag: Hashable) -> Column:
        """Return each item's count for the tag. Later refreshes change the column in place."""

        def to_column() -> Column:
            column, counts = np.zeros(len(self._counted)), self._by_tag.get(tag, {})
            column[np.fromiter(counts, np.intp)] = np.fromiter(counts.values(), np.float64)
            return column

        return self._columns.fetch(tag, to_column)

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
        for member, change in difference.items():
            for tag in self._tags_of(member) if change else ():
                self._add(tag, row, change)

    def _add(self, tag: Hashable, row: int, change: int) -> None:
        counts = self._by_tag.setdefault(tag, {})
        if total := counts.pop(row, 0) + change:
            counts[row] = total
        elif not counts:
            del self._by_tag[tag]
        if tag in self._columns:
            self._columns[tag][row] = total
