"""Growable numpy storage, and the names of the kinds of array that are used everywhere."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A Column has a number for each row, and a Mask has a boolean for each row.
Column = NDArray[np.float64]
Mask = NDArray[np.bool_]
# Rows is a list of row numbers, or of other positions in an array.
Rows = NDArray[np.intp]


class Table:
    """A fixed number of columns that grow together. A value is at `data[column, row]`.

    Each column is contiguous in memory. `data` may have more rows than are in use, and is replaced
    by a larger array when the table grows.
    """

    def __init__(self, width: int, dtype: Any = np.float64) -> None:
        self.data: NDArray[Any] = np.zeros((width, 0), dtype)

    def reserve(self, rows: int) -> None:
        """Grow the table to at least this many rows. New rows are zero."""
        width, capacity = self.data.shape
        if rows > capacity:
            grown = np.zeros((width, max(rows, 2 * capacity, 16)), self.data.dtype)
            grown[:, :capacity] = self.data
            self.data = grown

    def head(self, rows: int) -> NDArray[Any]:
        """Return the first rows of each column as a read-only numpy view, not as a copy."""
        view = self.data[:, :rows]
        view.flags.writeable = False
        return view

    def write(self, row: int, values: Sequence[Any] | float) -> None:
        self.data[:, row] = values
