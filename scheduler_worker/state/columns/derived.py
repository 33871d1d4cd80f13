"""Columns computed from the items on demand, and kept until those items change.

Python looks only at rows that changed since the last look, and judges each distinct value once.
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
    """One value per item. With a `width`, that many columns."""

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
        if self.values.shape[-1] != len(items):  # or it stays the same array, for readers to follow
            self.values = self._table.head(len(items))[self._part]


class Categories(View[T], Generic[T, V]):
    """The distinct values of one property of the items, and which of them each item has."""

    def __init__(self, value_of: Callable[[T], V], on: int, verdicts: Memo) -> None:
        self.on = on
        self._value_of = value_of
        self._verdicts = verdicts
        self._version = 0
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._seen = -1
        self.values: list[V] = []
        self.codes: Rows = np.zeros(0, np.intp)
        self._code_of: dict[V, int] = {}
        # Verdicts are kept by code, so they must not outlive this numbering.
        self._numbering = object()

    def _update(self, items: Sequence[T], rows: Rows) -> None:
        if len(self.values) > 2 * len(items) + 64:  # most values are of no item any more
            self._start_afresh()
            rows = np.arange(len(items))
        fresh = [self._encode(self._value_of(items[row])) for row in rows.tolist()]
        if len(self.codes) != len(items) or self.codes[rows].tolist() != fresh:
            self.codes = np.resize(self.codes, len(items))  # a copy: readers may hold the old one
            self.codes[rows] = fresh
            self._version += 1

    def _encode(self, value: V) -> int:
        code = self._code_of.setdefault(value, len(self.values))
        if code == len(self.values):
            self.values.append(value)
        return code

    def among(self, wanted: Iterable[V]) -> Mask:
        """Which items have one of these values. Costs no more for having many distinct ones."""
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
        """Each item's verdict, asked once per value.

        `question` must hold everything, other than the value, that the verdict depends on.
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
    def __init__(self, dtype: Any) -> None:
        self.by_code: NDArray[Any] = np.zeros(0, dtype)
        self.by_row = self.by_code
        self.version = -1
