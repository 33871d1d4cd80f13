"""The placement of a batch as an optimisation problem on plain arrays. A row is a node."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# An array of Ints holds counts of instances, row numbers or codes.
Ints = NDArray[np.intp]
Floats = NDArray[np.float64]

# Prices are scaled to at most 1 and compared to this many decimals, so that rounding errors do
# not break what should be a tie.
DECIMALS = 12


class Quotas(NamedTuple):
    """Limits that rows share, such as anti-affinity's limit on the instances in one rack.

    Each row counts against exactly one quota. These have nothing to do with a project's quotas.
    """

    # `of_row[i]` is the number of row i's quota, and quota q allows `limits[q]` instances.
    of_row: Ints
    limits: Ints

    @classmethod
    def unlimited(cls, rows: int, count: int) -> Self:
        return cls(np.zeros(rows, np.intp), np.array([count]))


@dataclasses.dataclass(frozen=True)
class Problem:
    """Divide `count` instances among the rows cheaply, with at most `caps[i]` on row i.

    The k-th instance on row i costs `base[i] + slope * k`. A positive slope spreads instances and a
    negative one packs them. Every cost has this form, so no table of prices is needed.
    """

    count: int
    caps: Ints
    base: Floats
    slope: float
    quotas: Quotas
    # For affinity, this gives each row's domain, such as its rack. All the instances must then go
    # to the rows of one domain.
    domains: Ints | None = None

    def __len__(self) -> int:
        return len(self.caps)

    def price(self, counts: Ints) -> float:
        """Return the total cost of giving each row its number in `counts`."""
        return float(self.base @ counts + self.slope * (counts @ (counts + 1)) / 2)

    def scaled(self) -> Self:
        """Return the same problem, scaled so that every price is between -1 and 1."""
        scale = float(np.abs(self.base).max(initial=0)) + abs(self.slope) * self.count or 1.0
        return dataclasses.replace(self, base=self.base / scale, slope=self.slope / scale)

    def only(self, rows: Ints) -> Self:
        """Return the problem restricted to the given rows."""
        return dataclasses.replace(
            self,
            caps=self.caps[rows],
            base=self.base[rows],
            quotas=Quotas(self.quotas.of_row[rows], self.quotas.limits),
            domains=None if self.domains is None else self.domains[rows],
        )
