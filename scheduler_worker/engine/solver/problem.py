"""A batch to be placed, as plain arrays."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# Counts of instances, row numbers or codes.
Ints = NDArray[np.intp]
Floats = NDArray[np.float64]

# Prices are scaled to at most 1 and compared to this many decimals, so that rounding errors do
# not break what should be a tie.
DECIMALS = 12


class Quotas(NamedTuple):
    """Caps that rows share, as the nodes of a rack may. Each row draws on one."""

    of_row: Ints
    # For each quota, how many instances it allows.
    room: Ints

    @classmethod
    def unlimited(cls, rows: int, count: int) -> Self:
        return cls(np.zeros(rows, np.intp), np.array([count]))


@dataclasses.dataclass(frozen=True)
class Problem:
    """Give `count` instances to the rows. The k-th on row i costs `base[i] + slope * k`.

    Every cost is of this form, with one slope for all rows, so no table is needed to hold them.
    """

    count: int
    caps: Ints
    base: Floats
    slope: float
    quotas: Quotas
    # If given, all the instances go to rows of one team. Rows with the same code are a team.
    teams: Ints | None = None

    def __len__(self) -> int:
        return len(self.caps)

    def price(self, counts: Ints) -> float:
        """The total cost of giving each row this many."""
        return float(self.base @ counts + self.slope * (counts @ (counts + 1)) / 2)

    def scaled(self) -> Self:
        """The same problem, with no price of one instance above 1."""
        scale = float(np.abs(self.base).max(initial=0)) + abs(self.slope) * self.count or 1.0
        return dataclasses.replace(self, base=self.base / scale, slope=self.slope / scale)

    def only(self, rows: Ints) -> Self:
        return dataclasses.replace(
            self,
            caps=self.caps[rows],
            base=self.base[rows],
            quotas=Quotas(self.quotas.of_row[rows], self.quotas.room),
            teams=None if self.teams is None else self.teams[rows],
        )
