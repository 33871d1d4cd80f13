"""A list of items, with a cache of the views that have been computed from it."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from scheduler_worker.state.columns.changes import ChangeLog, View
from scheduler_worker.state.columns.derived import Categories, DerivedColumn
from scheduler_worker.state.columns.memo import Memo

T = TypeVar("T")
V = TypeVar("V", bound=Hashable)
W = TypeVar("W", bound=View[Any])

KEPT_COLUMNS = 128
KEPT_VERDICTS = 512


class Store(Generic[T]):
    """Item `i` is row `i` of every column.

    Code that changes an item must record that in `changes`, or the views will not notice.

    A view is cached under a key that the caller chooses, and the function that computes it is used
    only if the key is new. So one key must always stand for the same function. Callers often pass
    the function itself as the key.
    """

    def __init__(self, levels: int) -> None:
        self.items: list[T] = []
        self.changes = ChangeLog(levels)
        self.memo = Memo(KEPT_COLUMNS)
        self._verdicts = Memo(KEPT_VERDICTS)

    def __len__(self) -> int:
        return len(self.items)

    def view(self, key: Hashable, make: Callable[[], W]) -> W:
        """Return the up-to-date view that is cached under the key. `make` builds a missing one."""
        view = self.memo.fetch(key, make)
        view.refresh(self.items, self.changes)
        return view

    def derive(
        self,
        key: Hashable,
        value_of: Callable[[T], Any],
        on: int = 0,
        dtype: Any = np.float64,
        width: int | None = None,
    ) -> NDArray[Any]:
        """Return `value_of(item)` for each item. `on` is the level of change that can alter it."""
        column = self.view((DerivedColumn, key), lambda: DerivedColumn(value_of, on, dtype, width))
        return column.values

    def categories(
        self, key: Hashable, value_of: Callable[[T], V], on: int = 0
    ) -> Categories[T, V]:
        """Return the items grouped by `value_of(item)`, which a change of level `on` can alter."""
        return self.view((Categories, key), lambda: Categories(value_of, on, self._verdicts))
