"""Growable numpy storage: one contiguous column per figure, one row per node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.float64]
Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]


class Table:
    def __init__(self, width: int, dtype: Any = np.float64) -> None:
        self.cells: NDArray[Any] = np.zeros((width, 0), dtype)

    def reserve(self, rows: int) -> None:
        """Make room for at least this many rows. New ones are zero."""
        width, room = self.cells.shape
        if rows > room:
            grown = np.zeros((width, max(rows, 2 * room, 16)), self.cells.dtype)
            grown[:, :room] = self.cells
            self.cells = grown

    def write(self, row: int, values: Sequence[Any] | float) -> None:
        self.cells[:, row] = values
