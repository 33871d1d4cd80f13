"""A list of items, and the views of it that are in use."""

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
    """Item `i` is row `i` of every column. Whoever changes an item records that in `changes`."""

    def __init__(self, levels: int) -> None:
        self.items: list[T] = []
        self.changes = ChangeLog(levels)
        self.memo = Memo(KEPT_COLUMNS)
        self._verdicts = Memo(KEPT_VERDICTS)

    def __len__(self) -> int:
        return len(self.items)

    def view(self, key: Hashable, make: Callable[[], W]) -> W:
        """The view that is kept under this key, up to date."""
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
        """A number for each item, computed again only after a change of the level `on`."""
        column = self.view((DerivedColumn, key), lambda: DerivedColumn(value_of, on, dtype, width))
        return column.values

    def categories(
        self, key: Hashable, value_of: Callable[[T], V], on: int = 0
    ) -> Categories[T, V]:
        """The items sorted by a hashable property, ready to be judged."""
        return self.view((Categories, key), lambda: Categories(value_of, on, self._verdicts))
