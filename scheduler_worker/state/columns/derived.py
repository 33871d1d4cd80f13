"""Views that hold one value for each item.

Python code is slow beside numpy, so it runs only for the rows that have changed since the last
read, and a test of a value runs only once for each distinct value.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from scheduler_worker.state.columns.changes import View
from scheduler_worker.state.columns.memo import Memo
from scheduler_worker.state.columns.table import Mask, Rows, Table

T = TypeVar("T")
V = TypeVar("V", bound=Hashable)


class DerivedColumn(View[T]):
    """A column with one number for each item. With a `width`, each item has that many numbers."""

    def __init__(self, value_of: Callable[[T], Any], on: int, dtype: Any, width: int | None):
        self.on = on
        self._value_of = value_of
        self._part = 0 if width is None else slice(None)
        self._table = Table(width or 1, dtype)
        self.values: NDArray[Any] = self._table.head(0)[self._part]

    def _update(self, items: Sequence[T], rows: Rows) -> None:
        self._table.reserve(len(items))
        if rows.size:
            fresh = [self._value_of(items[row]) for row in rows.tolist()]
            self._table.data[:, rows] = np.array(fresh, self._table.data.dtype).T
        # While the length stays the same, so does the array: a reader that holds it sees updates.
        if self.values.shape[-1] != len(items):
            self.values = self._table.head(len(items))[self._part]


class Categories(View[T], Generic[T, V]):
    """One property of the items, dictionary-encoded like a categorical column in pandas.

    `values` lists the distinct values, and item `i` has `values[codes[i]]`. Ten thousand hosts may
    have only five distinct sets of traits, so a test of traits need run only five times. `values`
    may still list a value that no item has any more.
    """

    def __init__(self, value_of: Callable[[T], V], on: int, verdicts: Memo) -> None:
        self.on = on
        self._value_of = value_of
        self._verdicts = verdicts
        # The version rises whenever `codes` changes, which makes cached verdicts out of date.
        self._version = 0
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._refreshed_at = -1
        self.values: list[V] = []
        self.codes: Rows = np.zeros(0, np.intp)
        self._code_of: dict[V, int] = {}
        # Verdicts are cached by code. This token is part of their key, so that none is reused after
        # the values have been numbered again.
        self._numbering = object()

    def _update(self, items: Sequence[T], rows: Rows) -> None:
        # Once most of the values belong to no item any more, the rest are numbered again.
        if len(self.values) > 2 * len(items) + 64:
            self._start_afresh()
            rows = np.arange(len(items))
        fresh = [self._encode(self._value_of(items[row])) for row in rows.tolist()]
        if len(self.codes) != len(items) or self.codes[rows].tolist() != fresh:
            # np.resize makes a copy, so a reader that holds the old codes sees no change.
            self.codes = np.resize(self.codes, len(items))
            self.codes[rows] = fresh
            self._version += 1

    def _encode(self, value: V) -> int:
        code = self._code_of.setdefault(value, len(self.values))
        if code == len(self.values):
            self.values.append(value)
        return code

    def among(self, wanted: Iterable[V]) -> Mask:
        """Return which items have one of the wanted values, without testing each distinct value."""
        codes = [self._code_of[value] for value in wanted if value in self._code_of]
        if len(set(codes)) == len(self.values):
            return np.ones(len(self.codes), np.bool_)
        if len(codes) == 1:
            return np.equal(self.codes, codes[0])
        by_code = np.zeros(len(self.values), np.bool_)
        by_code[codes] = True
        return by_code[self.codes]

    def judge(
        self, question: Hashable, verdict_on: Callable[[V], Any], dtype: Any = np.bool_
    ) -> NDArray[Any]:
        """Return `verdict_on(value)` for each item, calling it once for each distinct value.

        The verdicts are cached for later requests, with `question` as the key. So `question` must
        include everything, other than the value, that a verdict depends on. The result is
        read-only.
        """
        verdicts = self._verdicts.fetch((self._numbering, question), lambda: _Verdicts(dtype))
        if verdicts.version != self._version:
            unjudged = [verdict_on(value) for value in self.values[len(verdicts.by_code) :]]
            verdicts.by_code = np.append(verdicts.by_code, np.array(unjudged, dtype))
            verdicts.by_row = verdicts.by_code[self.codes]
            verdicts.by_row.flags.writeable = False
            verdicts.version = self._version
        return verdicts.by_row


class _Verdicts:
    """The cached answers to one question, for each distinct value and for each item."""

    def __init__(self, dtype: Any) -> None:
        self.by_code: NDArray[Any] = np.zeros(0, dtype)
        self.by_row = self.by_code
        self.version = -1
