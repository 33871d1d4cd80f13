"""Growable numpy storage: one contiguous column per figure, one row per item."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.float64]
Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]


class Table:
    def __init__(self, width: int, dtype: Any = np.float64) -> None:
        self.data: NDArray[Any] = np.zeros((width, 0), dtype)

    def reserve(self, rows: int) -> None:
        """Make room for at least this many rows. New ones are zero."""
        width, room = self.data.shape
        if rows > room:
            grown = np.zeros((width, max(rows, 2 * room, 16)), self.data.dtype)
            grown[:, :room] = self.data
            self.data = grown

    def head(self, rows: int) -> NDArray[Any]:
        """The first rows of each column, to read but not to write."""
        view = self.data[:, :rows]
        view.flags.writeable = False
        return view

    def write(self, row: int, values: Sequence[Any] | float) -> None:
        self.data[:, row] = values
